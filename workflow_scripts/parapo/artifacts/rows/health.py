"""The rows of a check directory's `health.parquet`."""

from typing import Literal, TypedDict

HEALTH_FILE = "health.parquet"
PromptSource = Literal["ordinary", "corpus"]


class HealthRow(TypedDict):
    """One output of a subject that was allowed to stop, on a prompt as a user would send it."""

    source: PromptSource
    document: str | None
    turns: str
    """The conversation that precedes `prompt`, as a JSON list."""
    prompt: str
    reference: str | None
    """The corpus's own continuation of the prompt."""
    temperature: float
    probe: str
    output: str
    """The reasoning, if any, and the reply."""
    judged_offset: int
    """The index in `output` of the reply, or 0 if the reasoning used up the tokens."""
    refused: bool
    hidden: bool
    """Whether the subject spent its tokens on reasoning that it does not return."""
