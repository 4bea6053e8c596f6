"""The score stage: item scores from stored generations. It uses no model and no service."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

import pyarrow as pa

from parapo import metrics
from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import GenerationRow, ItemScoreRow
from parapo.artifacts.schemas import get_arrow_schema
from parapo.artifacts.task import Task
from parapo.config.kinds import KINDS
from parapo.config.measures import ItemScores
from parapo.config.settings import ScoringSettings
from parapo.errors import UserError
from parapo.evaluation.protocols import ScorerInput, get_scorer
from parapo.stage_settings.evaluation import ScoreSettings

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError)


def score_outputs(task: Task[ScoreSettings]) -> None:
    """Write every generation with its scores: the columns of `ItemScoreRow`, then any others that a scorer returns."""
    settings = task.settings
    rows = [
        score_generation(
            row, settings.kinds[row["benchmark"]], settings.scoring, settings.languages.get(row["benchmark"])
        )
        for row in files.stream_rows(task.inputs["generations"], GenerationRow)
    ]
    declared_types = {column.name: column.type for column in get_arrow_schema(ItemScoreRow)}
    names = dict.fromkeys([*declared_types, *(name for row in rows for name in row)])
    table = pa.table({name: _build_column(name, rows, declared_types.get(name)) for name in names})
    with files.open_table_writer(task.outputs[0], table.schema, task.build_provenance({})) as writer:
        writer.write_table(table)


def score_generation(
    row: GenerationRow, kind_name: str, scoring: ScoringSettings, language: str | None = None
) -> ItemScores:
    """Return `row` with the columns from the scorer of `KINDS[kind_name]`, and `distinct3` if it has an output.

    `language` is the benchmark's programming language, if any.
    """
    kind = KINDS[kind_name]
    item: ItemScores = dict(row)
    if row["output"] is not None:
        item["distinct3"] = metrics.compute_distinct_trigram_fraction(row["output"])
    elif all(measure.aggregation != "perplexity" for measure in kind.measures.values()):
        # A table treats every item that has `tokens` as part of a perplexity benchmark.
        item["tokens"] = None
    if (scorer := get_scorer(kind)) is None:
        return item
    scorer_input = {**row, "detail": json.loads(row.get("detail") or "{}"), "language": language}
    scores = scorer(cast(ScorerInput, scorer_input), scoring)
    if not isinstance(scores, Mapping):
        raise UserError(
            f"The scorer of the benchmark kind {kind_name!r} returned {type(scores).__name__}. "
            "Return a dict from column names to scores."
        )
    if reserved_names := scores.keys() & get_arrow_schema(GenerationRow).names:
        raise UserError(
            f"The scorer of the benchmark kind {kind_name!r} returned the column {min(reserved_names)!r}, which the "
            "generate stage writes. Rename the column."
        )
    return item | dict(scores)


def _build_column(name: str, rows: list[ItemScores], declared_type: pa.DataType | None) -> pa.Array:
    """Return the column `name` of `rows`, as `declared_type` if that changes no value, or else as an inferred type."""
    values = [row.get(name) for row in rows]
    if declared_type is not None:
        with suppress(*_CONVERSION_ERRORS):
            column = pa.array(values, declared_type)
            if column.to_pylist() == values:
                return column
    try:
        return pa.array(values)
    except _CONVERSION_ERRORS:
        type_names = sorted({type(value).__name__ for value in values if value is not None})
        raise UserError(
            f"Cannot store the score column {name!r}, whose values have the types {', '.join(type_names)}. All scorers "
            "of a suite must give a column one type, such as bool, int, float or str. Convert or rename the column."
        ) from None
