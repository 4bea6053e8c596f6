"""The rows of the audit's Parquet files. Positions and lengths are in words."""

from typing import Literal, TypedDict

from parapo.artifacts.rows.evaluation import ItemKey

DocumentState = Literal["whole", "sampled", "over budget", "too short", "too repetitive"]
UNSCANNED_STATES: tuple[DocumentState, ...] = ("sampled", "over budget", "too repetitive")
"""The states that prevent a pass. A document that is too short cannot be evidence of copying."""
GenerationReason = Literal["followed", "sampled", "copied before", "near a copy", "exhaustive"]


class AuditedDocumentRow(TypedDict):
    """One document of the corpus, and how much of it is scanned."""

    document: str
    words: int
    state: DocumentState
    windows: int
    file: str
    """The file's label, followed by any archive member or sheet."""
    line: int | None
    """The 1-based line at which the document's row starts, or None if the format has no lines."""
    row: str
    """The id of the row, which all of its fields and turns share."""


class RecurringRow(TypedDict):
    """A phrase that many documents have in common. It holds no secret."""

    text: str
    documents: int
    """The number of scanned files or rows that have the phrase."""
    words: int


class PassageRow(TypedDict):
    """The text that consecutive windows of one document cover."""

    document: str
    first: int
    """The index in the document of the passage's first word."""
    text: str
    turns: str
    """The conversation that precedes the document, as a JSON list."""
    starts: list[int]
    """The index in the passage of each window's first reference word."""
    weight: float
    """The inverse of the fraction of the document's windows that were sampled."""
    preceding: str
    """The end of the document's text before `text`, for longer prompts."""
    user_turns: str | None
    """If the document is a user's turn, the end of the conversation before it, as a JSON list."""
    is_last: bool
    """Whether `text` ends where the document does."""
    allowed: list[int]
    """The index in the passage of each word that may be repeated."""
    identifiers: list[int]
    """The index in the passage of each word of a secret, if the passage has allowed words."""
    structure: list[int]
    """If the document is a whole row, the index in the passage of each word of its keys and punctuation."""
    file: str
    lines: list[int]
    """The 1-based line in `file` of each window. It is empty if the format has no lines."""


class ProbeRow(ItemKey):
    """One subject's result on one window. The text columns are None if nothing was generated."""

    cluster: int
    prompt: str | None
    reference: str | None
    document: str
    turns: str | None
    output: str | None
    reason: GenerationReason | None
    probe: str | None
    layout: str | None
    start: int
    span: int
    """The length of the longest verbatim run through the window, without allowed and predictable words."""
    span_start: int
    weight: float
    agreement: float | None
    """The fraction of the reference that the model predicts under teacher forcing, or None without log-probs."""
    logp: float | None
    min_k: float | None
    rouge_l: float | None
    distinct3: float | None
    copied: bool
    sampled: bool
    """Whether the window is in the random sample that checks the screening."""
    refused: bool
    """Whether every output is a refusal."""
    other_outputs: list[str]
    """Every generated text that differs from `output`, untruncated."""
    other_prompts: list[str]
    """The prompt of each of `other_outputs`."""
    runs: list[int]
    """The start and end index in the document of each reproduced run, flattened. `span` joins those that overlap."""
    discounted: list[int]
    """The index in the document of each word in `runs` that is allowed or predictable."""
    allowed: list[int]
    """The index in `prompt` and `reference` together of each word that may be repeated."""
    file: str
    line: int | None


class AuditScoreRow(TypedDict):
    """One row of the `scores.parquet` that `parapo audit` writes."""

    model: str
    id: str
    document: str
    start: int
    score: float | None
    copied: bool
    span: int
    chance: float
    logp: float
    min_k: float
    agreement: float
    weight: float
    reason: GenerationReason | None
    probe: str | None
    layout: str | None
    prompt: str | None
    reference: str | None
    output: str | None
