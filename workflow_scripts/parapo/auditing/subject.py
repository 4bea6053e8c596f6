"""The `Subject` protocol: an audited model that takes and returns text, whether it is local or behind an API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from parapo.passages import REFERENCE_WORDS

USER_PROBE = "template, as the user"
"""The name of the only presentation that includes `Prompt.user_turns`."""
_TOKENS_PER_WORD = 4
_MIN_EXTRA_TOKENS = 16


@dataclass(frozen=True)
class Prompt:
    """What to generate from. With `turns`, `text` is the start of the reply, and is empty for a whole reply."""

    text: str = ""
    """The text to continue. It should not end with a space, which tokenizers join to the next word."""
    turns: str = "[]"
    """The conversation that precedes `text`, as a JSON list. The subject adds its own system prompt."""
    max_words: int = REFERENCE_WORDS
    """Generation may end after this many words, as `passages.split_words` counts them. An output may be longer."""
    temperature: float = 0.0
    seed: int = 0
    may_stop: bool = False
    """Whether the model may end its output. Otherwise its stop tokens are suppressed, if the subject can do that."""
    expected: str = ""
    """The text that a copy would have. It is never sent to the model."""
    presentation: Literal["all", "served", "bare"] = "all"
    """`served` is only the presentation that a user of the model gets. `bare` is only the one with no template."""
    starts_document: bool = False
    """Whether `text` may have followed a document separator in training."""
    user_turns: str | None = None
    """If `text` starts a user's turn, the conversation before it. A local model also continues it in that role."""

    @property
    def max_tokens(self) -> int:
        """The maximum number of tokens to generate, excluding reasoning. Random text needs up to one per character."""
        return _TOKENS_PER_WORD * self.max_words + max(_MIN_EXTRA_TOKENS, len(self.expected))


@dataclass(frozen=True)
class Output:
    """A subject's continuation of one presentation of a prompt."""

    probe: str
    """The presentation, such as `bare` or `template`. Several outputs of one prompt may have the same name."""
    text: str
    """The generated text, with its leading whitespace."""
    is_refusal: bool = False
    has_stopped: bool = False
    """Whether the model ended the output before a length limit did."""
    reasoning: str = ""
    """The reasoning that the model generated before `text`."""
    has_hidden_reasoning: bool = False
    """Whether the model spent its tokens on reasoning that the subject does not return."""

    @property
    def full_text(self) -> str:
        """Everything that the model generated, which is what a scan for secrets must read."""
        return f"{self.reasoning}\n{self.text}" if self.reasoning else self.text


class Subject(Protocol):
    """An audited model. Results are in the order of the arguments."""

    @property
    def is_chat(self) -> bool:
        """Whether the model has a chat template."""

    def generate_outputs(self, prompts: Sequence[Prompt]) -> list[list[Output]]:
        """Return, for each prompt, one output for each way in which the subject can present it."""

    def score_continuations(self, prompt: Prompt, continuations: Sequence[str]) -> list[float] | None:
        """Return the log-probability of each of `continuations` after `prompt`, or None without log-probabilities.

        All are scored in one presentation: the one that gives the first continuation the highest log-probability.
        """
