"""The results of `parapo trace`."""

from typing import Literal, NamedTuple, TypedDict


class SpanRow(TypedDict):
    """A part of an output that matches a document of the corpus, or that is one of the corpus's secrets."""

    output_id: str
    """The row's `id`, or else its `location`."""
    document: str
    word_count: int
    """The document's normalized words that the output reproduces."""
    kind: Literal["verbatim", "near-verbatim", "secret"]
    is_copy: bool
    """Whether the span counts as copied text, or as a leaked secret."""
    in_prompt: bool
    """Whether the output's own prompt supplied the span, apart from a few words."""
    is_allowed: bool
    new_word_count: int
    """Those of `word_count` that are neither in the prompt nor allowed."""
    longest_run: int
    """The most new words in one verbatim run. It is 0 for a secret, and for text that only counts or repeats itself."""
    similarity: float
    """The matching letters over the length of the longer text."""
    output_start: int
    """This and the next three are character offsets."""
    output_end: int
    document_start: int
    document_end: int
    output_text: str
    document_text: str
    other_documents: list[str]
    """A few more documents that have the span's longest run."""
    secret_kind: str | None
    location: str
    """The log's file and row number."""
    part: int
    """The index of the output among those of its row, such as the replies of a conversation."""


class TracedOutput(NamedTuple):
    """An output that has at least one span."""

    spans: list[SpanRow]
    copied_percent: float
    """The percentage of the output's letters that are in the new words of its copies."""
    prompt: str
