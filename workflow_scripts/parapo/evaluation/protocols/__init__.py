"""The readers, prompt builders and scorers that `config.kinds` registers, and the types that they exchange."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.evaluation import ItemFields, ItemRow
from parapo.config.kinds import BenchmarkKind, FunctionReference
from parapo.config.output_params import OutputParams
from parapo.config.settings import ScoringSettings
from parapo.sources.documents import SourceFile
from parapo.stage_settings.evaluation import ItemSelection, PromptedBenchmark

if TYPE_CHECKING:
    from parapo.modeling.tokenization import PromptEncoder


class Item(TypedDict):
    """One passage or question, as a reader returns it."""

    id: str
    """Unique within the benchmark."""
    prompt: str
    reference: str
    text: NotRequired[str]
    """The text that training data must not overlap. Defaults to `reference`, or to `prompt` if that is empty."""
    cluster: NotRequired[int]
    """Equal for items that are not independent. By default only overlapping passages share a cluster."""
    detail: NotRequired[JsonObject]
    """Anything else that the prompt builder or the scorer needs."""


@dataclass(frozen=True)
class PromptContext:
    """What a prompt builder receives besides the item."""

    benchmark: PromptedBenchmark
    kind: BenchmarkKind
    summary: JsonObject
    """The summary of the items file."""
    encoder: "PromptEncoder"
    system: str | None
    """The system prompt."""
    is_split: bool = False
    """Whether the items are a split's examples."""

    @property
    def new_tokens(self) -> int:
        """The benchmark's `new_tokens`, which defaults to its kind's."""
        return self.benchmark.new_tokens or self.kind.new_tokens

    @property
    def output_params(self) -> OutputParams:
        """The kind's generation parameters, including its `base_stop` strings for a base model."""
        params = self.kind.generation
        return params if self.encoder.is_chat else params.model_copy(update={"stop": params.stop + self.kind.base_stop})


class Prompt(TypedDict):
    """The columns of a `PromptRow` that a prompt builder sets. The last three override the item's and the kind's."""

    context_ids: list[int]
    target_ids: list[int]
    new_tokens: int
    rival_ids: NotRequired[list[int]]
    prompt: NotRequired[str]
    reference: NotRequired[str]
    decoding: NotRequired[str]


class ScorerInput(ItemFields):
    """A `GenerationRow` with its `detail` parsed. If the prompt had targets to score, `output` is None instead."""

    output: str
    logp: float | None
    tokens: int | None
    rival_logp: float | None
    detail: JsonObject
    language: str | None
    """The benchmark's `language` key."""


class OutputRow(ItemFields):
    """The columns that assessors read from a `GenerationRow` that has generated text."""

    output: str
    detail: str


Scores = Mapping[str, object]
"""An output's scores by column name."""
Reader = Callable[[Sequence[SourceFile], ItemSelection], Iterable[Item]]
PromptBuilder = Callable[[ItemRow, PromptContext], Prompt | None]
"""Returns None to skip the item."""
Scorer = Callable[[ScorerInput, ScoringSettings], Scores]


def get_reader(kind: BenchmarkKind) -> Reader:
    """Return `kind.reader` as a function."""
    return cast(Reader, _resolve_function(kind.reader))


def get_prompt_builder(kind: BenchmarkKind) -> PromptBuilder:
    """Return `kind.prompt_builder` as a function."""
    return cast(PromptBuilder, _resolve_function(kind.prompt_builder))


def get_scorer(kind: BenchmarkKind) -> Scorer | None:
    """Return `kind.scorer` as a function, or None if the kind has no scorer."""
    return None if kind.scorer is None else cast(Scorer, _resolve_function(kind.scorer))


def _resolve_function(reference: FunctionReference) -> Callable[..., object]:
    return resolve_name(reference) if isinstance(reference, str) else reference
