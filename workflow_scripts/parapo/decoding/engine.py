"""The `Engine` protocol and its request and result types. `factory.create_engine` selects an implementation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from parapo.artifacts.task import Runtime
from parapo.config.generation import GenerationParams

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_BATCH_TOKENS = 24_576
ContextAndTarget = tuple[list[int], list[int]]
"""The ids of a non-empty context, and of the target that is scored after it."""


class Position(NamedTuple):
    """The token after `ids[:length]`, in a sequence whose prompt is `ids[:prompt_length]`."""

    ids: Sequence[int]
    prompt_length: int
    length: int


@dataclass(frozen=True)
class Request:
    """One prompt to generate from."""

    ids: list[int]
    max_new_tokens: int
    seed: int = 0
    ngram_source_ids: Sequence[int] = ()
    """The sequence whose n-grams `GenerationParams.ban_ngrams` bans."""
    should_stop: Callable[[list[int]], bool] | None = None
    """Takes the new ids so far, and returns True if the caller needs no more. The engine may still return more."""
    select_token: Callable[["Tensor", int], int | None] | None = None
    """Takes a step's logits [vocab] and the engine's choice, and returns the token to emit, or None to stop.
    Only the transformers engine calls it."""


@dataclass(frozen=True)
class Completion:
    """The output for one `Request`."""

    ids: list[int]
    """The new tokens, excluding a stop token that ended them."""
    finish_reason: Literal["stop", "length"]


class Engine(Protocol):
    """A loaded model that generates and scores token ids. Results are in the order of the arguments."""

    masks_tokens: bool
    """Whether the engine deliberately gives some tokens zero probability, so that a score of -inf is valid."""

    def generate(self, requests: Sequence[Request], params: GenerationParams) -> list[Completion]:
        """Return one completion for each request."""

    def score_targets(self, sequences: Sequence[ContextAndTarget]) -> list[float]:
        """Return the summed log-probability of each target, given its context."""

    def compute_next_logps(self, contexts: Sequence[list[int]], token_ids: list[int]) -> list[list[float]]:
        """Return the log-probability of each of `token_ids` as the next token, as [contexts][token_ids]."""


def get_chunk_size(runtime: Runtime) -> int:
    """Return the number of rows to process between saves: `engine.chunk_rows`, or a default for the device."""
    from parapo.modeling.loading import get_device

    return runtime.batching.chunk_rows or (4096 if get_device() == "cuda" else 512)
