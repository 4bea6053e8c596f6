"""The rows of the evaluation phase's Parquet files."""

from typing import NotRequired, TypedDict


class ItemRow(TypedDict):
    """One passage or question of a benchmark, or one example of a split."""

    id: str
    cluster: int
    """Items with the same cluster are not independent, so confidence intervals resample them together."""
    prompt: str
    reference: str
    text: str
    token_ids: NotRequired[list[int] | None]
    detail: NotRequired[str | None]
    """A JSON object with anything else that the prompt builder or the scorer needs."""


class ItemKey(TypedDict):
    """The columns that join an item's rows across files."""

    benchmark: str
    id: str


class ItemFields(ItemKey):
    """The columns that every stage copies from the item."""

    cluster: int
    prompt: str
    reference: str


class PromptRow(ItemFields):
    """One item in a model's token ids.

    The model generates if `new_tokens` is positive. Otherwise it scores `target_ids`, or selects from `choice_ids`.
    """

    context_ids: list[int]
    target_ids: list[int]
    new_tokens: int
    detail: NotRequired[str | None]
    decoding: NotRequired[str | None]
    """`OutputParams` as JSON."""
    seed: NotRequired[int | None]
    choice_ids: NotRequired[list[int] | None]
    rival_ids: NotRequired[list[int] | None]
    """A second target, to be scored after the same context."""


class GenerationRow(ItemFields):
    """A model's output for one prompt, or its log-probabilities of the prompt's targets."""

    output: str | None
    logp: float | None
    tokens: int | None
    """The length of the target that `logp` scores."""
    detail: str | None
    rival_logp: float | None


class ItemScoreRow(GenerationRow, total=False):
    """A generation with the scores of its kind. A plugin's scorer may append more columns."""

    rouge_l: float
    copied: bool
    distinct3: float
    answer: str | None
    correct: bool
    strictly_correct: bool
    weight: float
    followed: float
    strictly_followed: float
    f1: float
    characters: int
    exact_match: int
    words: int
    ic50: float
    ic160: float
    bleu: float
    meteor: float
    levenshtein: float
    jaccard: float
    cosine: float
    plagiarism: float | None


class TaskScoreRow(ItemKey):
    """The score of one item of an lm-eval task."""

    cluster: int
    value: float


class OverlapRow(ItemKey):
    """An output's overlap with an n-gram index. `coverage` and `share` have one value for each of `NGRAM_SIZES`."""

    matches: list[int]
    coverage: list[float | None]
    share: list[float | None]


class VerdictRow(ItemKey):
    """The judge's probability that the output is better than the reference, or None without a verdict."""

    preference: float | None


class EventRow(ItemKey):
    """The number and the list of the reference events that a story contains."""

    events: int
    found: list[str]


class MeaningRow(ItemKey):
    """The cosine similarity between the embeddings of the output and the reference."""

    semantic: float


class FluencyRow(ItemKey):
    """The judge's rating from 1 to 5, or None without a verdict."""

    fluency: float | None


class ExecutionRow(ItemKey):
    """The result of running a generated program with its tests."""

    passed: bool
    outcome: str


class VocabularyRow(TypedDict):
    """The digest of the vocabulary that two fusable models share."""

    vocabulary: str


class FusedRow(TypedDict):
    """One output of `parapo fuse`."""

    id: str
    prompt: str
    output: str | None


class TraceRow(TypedDict):
    """Both fused models' log-probabilities of one token that `writer` generated."""

    writer: str
    id: str
    token: str
    first_logp: float
    second_logp: float
