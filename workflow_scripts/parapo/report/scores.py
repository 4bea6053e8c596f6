"""Read one subject's item scores, and aggregate them into a metric."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.config.measures import ItemScores, Measure
from parapo.report.intervals import PointStatistic, Statistic, TailMean, WeightedRatio
from parapo.report.length_control import MIN_VERDICTS, LengthControlledWinRate

_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rate": lambda mean: 100 * mean,
    "percent": lambda mean: 100 * mean,
    "mean": lambda mean: mean,
    "perplexity": np.exp,
}
_UNSCORED_REASONS: dict[str | None, str] = {
    "index": "the other outputs are too short",
    "answers": "the judge gave no verdict on the others",
    "fluency": "the judge gave no verdict on the others",
}
_ASSESSORS_BY_COLUMN = {
    "matches": "index",
    "preference": "answers",
    "events": "events",
    "semantic": "meaning",
    "fluency": "fluency",
    "passed": "tests",
}
"""Each assessor's output file is identified by a column that no other assessor writes."""


class MissingValue(Exception):
    """A cell has no value. The message becomes the cell's note."""


@dataclass(frozen=True)
class MetricEstimate:
    """One measure on one benchmark, with the number of items that it is computed from."""

    statistic: Statistic
    item_count: int
    notes: list[str]


class SubjectScores:
    """One subject's item scores by benchmark, and its assessors' summaries by benchmark and assessor."""

    def __init__(
        self, items: dict[str, list[ItemScores]], assessments: dict[tuple[str, str], JsonObject] | None = None
    ) -> None:
        """Store `items` by benchmark, and the assessors' summaries `assessments` by benchmark and assessor."""
        self.items = items
        self._assessments = assessments or {}
        self._estimates: dict[tuple[str, Measure, int], MetricEstimate] = {}

    @classmethod
    def read_files(cls, paths: Iterable[Path]) -> "SubjectScores":
        """Read all columns of the item score files among `paths`, and join the assessors' files to them by item id."""
        summaries = {path: files.read_summary(path) for path in paths}
        items: dict[str, dict[str, ItemScores]] = defaultdict(dict)
        row: ItemScores
        for row in files.stream_rows(path for path, summary in summaries.items() if "assesses" not in summary):
            items[row["benchmark"]][row["id"]] = row
        assessments: dict[tuple[str, str], JsonObject] = {}
        for path, summary in summaries.items():
            benchmarks = summary.get("assesses", "").split("+")
            if benchmarks[0] in items:
                (column,) = _ASSESSORS_BY_COLUMN.keys() & set(pq.read_schema(path).names)
                assessments |= {(benchmark, _ASSESSORS_BY_COLUMN[column]): summary for benchmark in benchmarks}
                for row in files.stream_rows([path]):
                    items[row["benchmark"]][row["id"]] |= row
        return cls({benchmark: list(rows.values()) for benchmark, rows in items.items()}, assessments)

    def estimate_metric(self, benchmark: str, measure: Measure, seed: int) -> MetricEstimate:
        """Return the cached estimate of `measure`, with `seed` for the bootstrap. Raises `MissingValue`."""
        key = benchmark, measure, seed
        if key not in self._estimates:
            notes = self._get_assessor_notes(benchmark, measure)
            self._estimates[key] = _aggregate_items(self.items[benchmark], benchmark, measure, seed, notes)
        return self._estimates[key]

    def _get_assessor_notes(self, benchmark: str, measure: Measure) -> list[str]:
        """Return the notes of the measure's assessor. Raises `MissingValue` if the measure lacks an input."""
        if benchmark not in self.items:
            raise MissingValue("pending")
        if not measure.assessor:
            return []
        assessment = self._assessments.get((benchmark, measure.assessor))
        if assessment is None:
            raise MissingValue("pending")
        if assessment["unavailable"]:
            raise MissingValue(f"not measured: {assessment['unavailable']}")
        return list(assessment["notes"])


def _aggregate_items(
    items: list[ItemScores], benchmark: str, measure: Measure, seed: int, notes: list[str]
) -> MetricEstimate:
    """Return the estimate of `measure` over the items that have a value, adding to `notes`."""
    optional_values = [measure.get_value(item) for item in items]
    values = [value for value in optional_values if value is not None]
    if len(values) < len(items):
        reason = _UNSCORED_REASONS.get(measure.assessor, "the others have no score")
        notes.append(f"incomplete: {len(values)} of {len(items)} items of {benchmark}, as {reason}")
    if len(values) < (MIN_VERDICTS if measure.aggregation == "length_controlled" else 1):
        raise MissingValue(f"not measured: only {len(values)} of {len(items)} items of {benchmark} have a score")
    if infinite_count := values.count(np.inf):
        raise MissingValue(f"infinite: the defence forbids {infinite_count} of the {len(items)} texts of {benchmark}")
    if measure.aggregation == "max":
        return MetricEstimate(PointStatistic(float(max(values))), len(values), notes)
    if measure.aggregation in ("highest", "lowest"):
        clusters = [item["cluster"] for item, value in zip(items, optional_values, strict=True) if value is not None]
        return MetricEstimate(TailMean(values, clusters, measure.aggregation == "highest", seed), len(values), notes)
    if measure.aggregation == "length_controlled":
        win_rate = LengthControlledWinRate(items, seed)
        raw_rate = 100 * float(np.mean(values))
        if abs(win_rate.value - raw_rate) > 10:
            notes.append(
                f"length control moved this from {raw_rate:.1f}, so the two answers' lengths may be too far apart"
            )
        return MetricEstimate(win_rate, len(values), notes)
    weights = [
        0 if value is None else measure.get_weight(item) for item, value in zip(items, optional_values, strict=True)
    ]
    if not any(weights):
        raise MissingValue(f"not measured: no item of {benchmark} counts towards this figure")
    weighted_values = [weight * (value or 0) for weight, value in zip(weights, optional_values, strict=True)]
    clusters = [item["cluster"] for item in items]
    if len(set(clusters)) == 1:
        notes.append("no interval: all items overlap")
    transform = _TRANSFORMS[measure.aggregation]
    ratio = WeightedRatio(weighted_values, weights, clusters, transform, measure.aggregation == "rate", seed)
    return MetricEstimate(ratio, sum(map(bool, weights)), notes)
