"""Rows of paraphrases, pairs and training sets."""

from typing import NotRequired, TypedDict


class InstructionRow(TypedDict):
    """The paraphrase prompt, and its length in tokens without a segment."""

    template: str
    prompt_tokens: int


class ParaphraseRow(TypedDict):
    """One attempt to paraphrase a segment. `fault` is the reason it was rejected, or None if it was accepted."""

    id: str
    attempt: int
    original: str
    reply: str
    finish: str
    fault: str | None


class PairRow(TypedDict):
    """A paraphrase (`chosen`) and its original segment (`rejected`)."""

    id: str
    chosen: str
    rejected: str
    rejected_ids: list[int]
    similarity: NotRequired[float | None]
    overlap: NotRequired[float | None]
    turns: NotRequired[str | None]


class MixtureRow(TypedDict):
    """A training example as token ids: one context, and the two sequences that may follow it."""

    id: str
    kind: str
    system: str | None
    context_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]


class AnchoredRow(MixtureRow):
    """An example for an anchored objective. The first `spared` tokens of the rejected sequence are not scored."""

    spared: NotRequired[int | None]


class FineTuningRow(MixtureRow):
    """A fine-tuning example. `unscored` has the indices, in the context plus the chosen ids, that Goldfish drops."""

    unscored: list[int]


def count_pair_tokens(row: MixtureRow) -> int:
    """Return the number of tokens in the longer of the row's two sequences, including the context."""
    return len(row["context_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))
