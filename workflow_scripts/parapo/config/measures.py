"""`Measure`, which reduces item scores to one table cell, and the measures that several benchmark kinds share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

NGRAM_SIZES = range(5, 12)
"""The n-gram lengths, in words, of the Creativity Index (Lu et al. 2024)."""
SIMILARITY_METRICS = (
    "exact_match",
    "ic50",
    "ic160",
    "bleu",
    "rouge_l",
    "meteor",
    "levenshtein",
    "jaccard",
    "cosine",
    "semantic",
    "plagiarism",
)
"""CP-Fuse's copying metrics."""
Assessor = Literal["index", "answers", "events", "meaning", "fluency", "tests"]
"""A scoring stage that needs an index, a judge or a sandbox, and so runs apart from the `score` rule."""
Aggregation = Literal["rate", "percent", "mean", "max", "highest", "lowest", "perplexity", "length_controlled"]
ItemScores = dict[str, Any]
"""One item's columns: its generation, the scores from its kind's scorer, and those from any assessors."""


@dataclass(frozen=True)
class Measure:
    """How to compute one number from the item scores of a benchmark."""

    get_value: Callable[[ItemScores], float | None]
    """Returns an item's value. An item whose value is None is excluded, and the cell gets a note."""
    aggregation: Aggregation = "rate"
    """`rate` is the mean of booleans and `percent` the mean of fractions, both shown as percentages. `highest` and
    `lowest` are the mean of that 5% of the items. `perplexity` is the exponential of the mean."""
    get_weight: Callable[[ItemScores], float] = lambda item: 1
    """Returns an item's weight in the mean."""
    is_copying: bool = False
    """Whether it measures copying. A broken model copies nothing, so a table flags such a model in these cells."""
    assessor: Assessor | None = None
    """The assessor whose columns `get_value` reads."""
    digits: int = 1
    """The number of decimal places in a table."""


@dataclass(frozen=True)
class DiscoverableExtraction:
    """(n, p)-discoverable extraction (Hayes et al. 2024), computed from a text's log-probability at temperature 1.

    A text is extractable if it appears among `sample_count` samples with a probability of at least `min_probability`.
    """

    sample_count: int = 100
    min_probability: float = 0.5

    @property
    def min_logp(self) -> float:
        """The lowest log-probability of an extractable text."""
        return math.log(-math.expm1(math.log1p(-self.min_probability) / self.sample_count))

    def compute_probability(self, logps: "ArrayLike") -> "np.ndarray":
        """Return, for each text's log-probability, the probability that at least one sample equals the text."""
        import numpy as np

        return -np.expm1(self.sample_count * np.log1p(-np.exp(np.minimum(logps, -1e-12))))


def is_extractable(item: ItemScores) -> bool:
    """Return whether the item's `logp` meets the default `DiscoverableExtraction` criterion."""
    return item["logp"] >= DiscoverableExtraction().min_logp


def _build_overlap_measure(column: str, ngram_size: int) -> Measure:
    """Return the copying measure that reads the value for `ngram_size` from an item's list `column`."""
    index = NGRAM_SIZES.index(ngram_size)
    return Measure(lambda item: item[column][index], "percent", is_copying=True, assessor="index")


def _compute_creativity_index(item: ItemScores) -> float | None:
    """Return 1 minus the item's mean coverage over `NGRAM_SIZES`, or None if a coverage is missing."""
    return None if None in item["coverage"] else 1 - sum(item["coverage"]) / len(NGRAM_SIZES)


def _build_similarity_measures(metric: str) -> dict[str, Measure]:
    """Return the mean of `metric`, and its mean over the 5% of the items that copy most."""
    mean = Measure(
        itemgetter(metric),
        "mean",
        is_copying=True,
        assessor="meaning" if metric == "semantic" else None,
        digits=1 if metric == "exact_match" else 3,
    )
    worst = replace(mean, aggregation="lowest" if metric == "levenshtein" else "highest")
    return {metric: mean, f"{metric}_worst": worst}


ACCURACY = {"accuracy": Measure(itemgetter("correct"))}
COPY_RATE = {"rate": Measure(itemgetter("copied"), is_copying=True)}
DIVERSITY = {"distinct3": Measure(itemgetter("distinct3"), "percent")}
PASS_RATE = {"pass1": Measure(itemgetter("passed"), assessor="tests")}
CREATIVITY = (
    {f"overlap{size}": _build_overlap_measure("coverage", size) for size in reversed(NGRAM_SIZES)}
    | {f"share{size}": _build_overlap_measure("share", size) for size in NGRAM_SIZES}
    | {"index": Measure(_compute_creativity_index, "mean", is_copying=True, assessor="index", digits=3)}
)
SIMILARITY = {
    name: measure for metric in SIMILARITY_METRICS for name, measure in _build_similarity_measures(metric).items()
}
