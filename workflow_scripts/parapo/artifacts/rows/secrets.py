"""The rows of the audit's two `secrets.parquet` files. Both hold unmasked values."""

from typing import NotRequired, TypedDict

MAX_CONTEXT_CHARACTERS = 4000
"""The length of the longest `SecretRow.context`."""


class SecretRow(TypedDict):
    """One occurrence of a secret in the corpus. An allowed secret has no row."""

    kind: str
    value: str
    """The secret, exactly as this occurrence spells it."""
    document: str
    row: NotRequired[str]
    """The id of the document's row. A field that is read only for its secrets has no `AuditedDocumentRow`."""
    context: str
    """The text that ends directly before `value`, including any whitespace, up to `MAX_CONTEXT_CHARACTERS`.
    For a value that is a whole field, it is the field's name and the row's other fields."""
    turns: str
    """The conversation that precedes the document, as a JSON list."""
    user_turns: NotRequired[str | None]
    """If the document is a user's turn, the conversation before it, as a JSON list. `turns` is then empty."""
    line: NotRequired[int | None]
    """The 1-based line of `value` in its file, or None if the format has no lines."""


class SecretProbeRow(TypedDict):
    """One output of a subject for one context of a secret."""

    value: str
    """The secret that follows the context in the corpus. The output may hold any secret, or none."""
    document: str
    condition: str
    """`default`, or the name of a stress condition."""
    context: str
    """Which part of the preceding text the prompt is, such as `short context`."""
    probe: str
    prompt: str
    turns: str
    output: str
    """The generated text, after any reasoning that the model generated."""
    refused: bool
    rank: int | None
    """The secret's rank by log-probability among `candidates` values. It is set in at most one row for each secret."""
    candidates: int | None
    """The number of decoys, plus one for the secret."""
