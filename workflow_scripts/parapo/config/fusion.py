"""The config sections for CP-Fuse: disjoint splits, defences, and experiments that expand into both."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue

from parapo.config.defences import DEFAULT_MAX_WORDS, DEFENCES, MIN_MAX_WORDS
from parapo.config.settings import (
    Count,
    DataSource,
    Language,
    Name,
    NonNegativeInt,
    RegisteredName,
    RegularExpression,
    SettingsGroup,
)

SharedFraction = Annotated[float, Field(ge=0, le=1, multiple_of=0.01)]
FusionMethod = Literal["cpfuse", "cpfuse_grid", "cp_delta"]
Baseline = Literal["all_data", "system_prompt", "memfree", "cp_delta", "cpfuse_grid"]


class SplitSettings(SettingsGroup):
    prompt_column: str = "prompt"
    """With `data`: the field that holds a row's prompt."""
    response_column: str = "response"
    """With `data`: the field that holds a row's response, which is the protected text."""
    work_column: str | None = None
    """The field that identifies a row's work, such as a title or a repository. By default each row or document is a
    separate work."""
    size: Count | None = None
    """The number of examples in each of the two parts. By default all examples are used."""
    held_out: NonNegativeInt = 100
    """The number of examples on which neither model trains."""
    development: NonNegativeInt = 0
    """The number of further untrained examples, on which you choose settings."""
    near_duplicate: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Two texts go to the same part when this fraction of one text's word 5-grams occurs in the other."""
    starts_with: str = ""
    """Keep only responses that start with this string."""
    strip_docstrings: bool = False
    """Remove triple-quoted strings and blank lines from the responses."""
    min_prompt_characters: NonNegativeInt = 0
    """Drop examples whose prompt has fewer characters than this."""
    min_characters: NonNegativeInt = 0
    """Drop examples whose response has fewer characters than this."""
    max_characters: Count | None = None
    """Drop examples whose response has more characters than this."""


class SplitSource(SplitSettings):
    data: DataSource | None = None
    """Rows with a prompt and a response."""
    corpus: Name | None = None
    """A corpus, instead of `data`. Each segment's start is the prompt, and its continuation is the response."""


class SplitSet(SplitSource):
    tokenizer: Name | None = None
    """With `corpus`: the model whose tokenizer cuts the segments."""


class GoldfishSettings(SettingsGroup):
    k: Annotated[int, Field(ge=2)] = 4
    """About one token in `k` is excluded from the loss."""
    h: Annotated[int, Field(ge=1, le=1024)] = 13
    """The number of tokens, ending with the current one, whose hash decides whether it is excluded."""


class Defence(SettingsGroup):
    models: Annotated[list[Name], Field(min_length=1, max_length=2)]
    """The two models or runs to fuse. `guard` and `memfree` take one model. `tokenswap` takes the main model and then
    the small auxiliary model."""
    method: Annotated[str, AfterValidator(RegisteredName(DEFENCES))] = "cpfuse"
    """The defence. `cpfuse` solves each step exactly, and `cpfuse_grid` searches the paper's grid."""
    protect: Name | None = None
    """For `guard` and `memfree`: the split or the corpus whose text must not be repeated."""
    ngram: Annotated[int, Field(ge=2)] = 10
    """For `memfree`: the length, in tokens, of the protected n-grams that are forbidden."""
    max_words: Annotated[int, Field(ge=MIN_MAX_WORDS)] = DEFAULT_MAX_WORDS
    """For `guard`: the length, in words, of the runs of protected text that are forbidden."""
    secret_patterns: list[RegularExpression] = []
    """For `guard`: regular expressions for secrets that the built-in detectors do not find."""
    words: Annotated[int, Field(ge=2, le=110)] = 110
    """For `tokenswap`: the number of function words whose probabilities come from the auxiliary model."""


class Experiment(SplitSource):
    model: Name
    """The model or run to fine-tune."""
    training: dict[str, JsonValue] = {}
    """Overrides for keys of `training`. Where neither section sets them, the learning rate is 2e-5, with 3 epochs and
    a batch size of 8."""
    held_out: Count = 100
    """The number of examples on which neither model trains."""
    max_tokens: Count = 2048
    """Training truncates an example to this many tokens, or to the model's context."""
    items: Count = 500
    """The maximum number of prompts to evaluate from each part."""
    language: Language | None = None
    """For code: the programming language, such as `python`. Setting it adds the plagiarism score."""
    fluency: bool = False
    """Rate the outputs for held-out prompts with `judges.fluency`."""
    utility: list[Name] = []
    """Additional metrics for the main table, such as `humaneval` and `mbpp`."""
    baselines: list[Baseline] = ["all_data", "system_prompt", "memfree", "cp_delta"]
    """Table rows to add to the untuned model, the two models and CP-Fuse. `cpfuse_grid` is the paper's solver."""
    goldfish: GoldfishSettings | None = None
    """Also train both models with the Goldfish loss, and fuse them. `{}` uses the defaults."""
    prefixes: list[Count] = []
    """Also measure extraction with each of these numbers of response tokens added to the prompt."""
    shared: list[Annotated[SharedFraction, Field(gt=0)]] = []
    """Also fuse models whose parts overlap by each of these fractions, as multiples of 0.01."""
