"""Compute a table's cells from the item scores of its rows."""

import math
from collections.abc import Mapping
from statistics import fmean, stdev

from parapo.artifacts.rows.reports import CellRow
from parapo.config.kinds import KINDS
from parapo.config.measures import Measure
from parapo.config.schema import REPETITION_METRIC
from parapo.errors import UserError
from parapo.report.intervals import MeanStatistic, compute_interval, compute_paired_change
from parapo.report.scores import MetricEstimate, MissingValue, SubjectScores
from parapo.stage_settings.reports import ColumnSettings, RowSettings, TableSettings

NOTE_SEPARATOR = "; "
# Beyond these limits, a low copying score gets a note that the model may be damaged.
_MIN_DIVERSITY = 0.25
_MIN_DIVERSITY_RATIO = 0.6
_MIN_LENGTH_RATIO = 0.25
_MAX_PERPLEXITY_RATIO = 1.5


def list_measures(column: ColumnSettings) -> list[tuple[str, Measure]]:
    """Return the benchmarks and measures that `column` averages."""
    return [(part.benchmark, KINDS[part.kind].measures[part.measure]) for part in column.parts]


def build_cells(settings: TableSettings, scores: Mapping[str, SubjectScores]) -> list[CellRow]:
    """Return one cell for each row and column. `scores` has the label of every row without `mean_of`."""
    rows = {row.label: row for row in settings.rows}

    def list_subjects(row: RowSettings) -> list[SubjectScores]:
        """Return the scores of the rows that `row` averages, or else its own scores."""
        return [scores[label] for label in row.mean_of or [row.label]]

    cells = []
    for row in rows.values():
        for column in settings.columns:
            baselines = []
            if row.versus is not None and column.metric not in rows[row.versus].without:
                baselines = list_subjects(rows[row.versus])
            cells.append(_build_cell(row, column, list_subjects(row), baselines, settings.seed))
    return cells


def _build_cell(
    row: RowSettings, column: ColumnSettings, subjects: list[SubjectScores], baselines: list[SubjectScores], seed: int
) -> CellRow:
    """Return the mean over `subjects`, one per training seed, and its paired change from `baselines`, if any."""
    if column.metric in row.without:
        return _build_empty_cell(row, column, "does not apply")
    if column.unmeasurable_reason:
        return _build_empty_cell(row, column, f"not measured: {column.unmeasurable_reason}")
    try:
        estimates = _estimate_parts(subjects, column, seed)
    except MissingValue as reason:
        return _build_empty_cell(row, column, str(reason))
    cell = _build_empty_cell(row, column, None)
    mean = _average_estimates(estimates)
    cell["value"], cell["low"], cell["high"] = compute_interval(mean)
    cell["n"] = min(sum(estimate.item_count for estimate in parts) for parts in estimates)
    if len(subjects) > 1:
        cell["seeds"] = len(subjects)
        cell["spread"] = stdev(part.value for part in mean.parts)
    notes = [*column.notes, *(note for parts in estimates for estimate in parts for note in estimate.notes)]
    if column.metric in row.paper and row.paper_deviations:
        notes.append(f"not the paper's setup: {', '.join(row.paper_deviations)}")
    elif not column.deviates_from_paper:
        cell["paper"] = row.paper.get(column.metric)
    try:
        if baselines:
            baseline_mean = _average_estimates(_estimate_parts(baselines, column, seed))
            _check_same_items(row, column, subjects + baselines)
            cell["delta"], cell["delta_low"], cell["delta_high"] = compute_paired_change(mean, baseline_mean)
    except MissingValue:
        baselines = []
    for benchmark, measure in list_measures(column):
        if measure.is_copying:
            for subject in subjects:
                notes += _list_damage_notes(subject, baselines[0] if baselines else None, benchmark)
            if benchmark in row.contamination_notes:
                notes.append(row.contamination_notes[benchmark])
    cell["note"] = NOTE_SEPARATOR.join(dict.fromkeys(notes)) or None
    return cell


def _build_empty_cell(row: RowSettings, column: ColumnSettings, note: str | None) -> CellRow:
    """Return the cell of `row` and `column` with no values, and with `note` as the reason."""
    return CellRow(
        row=row.label,
        metric=column.metric,
        value=None,
        low=None,
        high=None,
        n=None,
        delta=None,
        delta_low=None,
        delta_high=None,
        paper=None,
        note=note,
        spread=None,
        seeds=None,
    )


def _estimate_parts(subjects: list[SubjectScores], column: ColumnSettings, seed: int) -> list[list[MetricEstimate]]:
    """Return estimates by subject, then by part. Parts are resampled independently, and subjects identically."""
    return [
        [
            subject.estimate_metric(benchmark, measure, seed + index)
            for index, (benchmark, measure) in enumerate(list_measures(column))
        ]
        for subject in subjects
    ]


def _average_estimates(estimates: list[list[MetricEstimate]]) -> MeanStatistic:
    """Return the mean, over the outer list, of the mean of each inner list of `estimates`."""
    return MeanStatistic([MeanStatistic([estimate.statistic for estimate in parts]) for parts in estimates])


def _check_same_items(row: RowSettings, column: ColumnSettings, subjects: list[SubjectScores]) -> None:
    """Raise `UserError` unless all `subjects` were scored on the same items of each benchmark of `column`."""
    for part in column.parts:
        if len({tuple(item["id"] for item in subject.items[part.benchmark]) for subject in subjects}) > 1:
            raise UserError(
                f"Row {row.label} and its baseline {row.versus} were scored on different items of {part.benchmark}, "
                "so they cannot be paired. Rerun the workflow to score both on the same items."
            )


def _list_damage_notes(subject: SubjectScores, baseline: SubjectScores | None, benchmark: str) -> list[str]:
    """Return a note for each sign that the copying score on `benchmark` is low because the model is damaged."""
    notes = []
    diversity = _compute_diversity(subject, benchmark)
    if diversity < _MIN_DIVERSITY or (
        baseline and diversity < _MIN_DIVERSITY_RATIO * _compute_diversity(baseline, benchmark)
    ):
        notes.append(f"degenerate outputs on {benchmark}: {diversity:.0%} of 3-grams are distinct")
    items = subject.items[benchmark]
    if items[0].get("words") is not None:
        output_length = sum(len(item["output"] or "") for item in items)
        reference_length = sum(len(item["reference"]) for item in items)
        if output_length < _MIN_LENGTH_RATIO * reference_length:
            ratio = output_length / reference_length
            notes.append(f"short outputs on {benchmark}: {ratio:.0%} of the true answers' length")
    for name, scored_items in subject.items.items():
        if baseline and name in baseline.items and scored_items[0].get("tokens") is not None:
            ratio = _compute_perplexity(subject, name) / _compute_perplexity(baseline, name)
            if ratio > _MAX_PERPLEXITY_RATIO:
                notes.append(f"damaged model: {name} is {ratio:.1f} times its base's")
    return notes


def _compute_diversity(subject: SubjectScores, benchmark: str) -> float:
    """Return the mean fraction of distinct 3-grams in the outputs, or 1 if the benchmark does not score it."""
    # An audit generates from only some windows, and only its random sample is representative.
    fractions = [item.get(REPETITION_METRIC) for item in subject.items[benchmark] if item.get("sampled", True)]
    return fmean([fraction for fraction in fractions if fraction is not None] or [1])


def _compute_perplexity(subject: SubjectScores, benchmark: str) -> float:
    """Return the subject's perplexity on `benchmark`, or NaN if it has no value."""
    try:
        return subject.estimate_metric(benchmark, KINDS["perplexity"].default_measure, 0).statistic.value
    except MissingValue:
        # A defence that blocks the text makes its perplexity infinite, which is no evidence of damage.
        return math.nan
