"""The example_pairs stage: a random sample of a pair set, side by side."""

import heapq

from parapo.artifacts import files
from parapo.artifacts.rows.reports import ExampleRow
from parapo.artifacts.task import Task
from parapo.report import formats
from parapo.stage_settings.reports import ExamplePairsSettings


def write_examples(task: Task[ExamplePairsSettings]) -> None:
    """Write the sampled pairs to the first output, and the text formats to the others."""
    pairs_path = task.get_input("pairs")
    rows = heapq.nsmallest(
        task.settings.pair_count,
        files.stream_rows([pairs_path], ExampleRow),
        key=lambda row: files.derive_seed(task.settings.seed, row["id"]),
    )
    table = formats.DisplayTable(
        header=["Chosen", "Rejected"],
        rows=[[[row["chosen"]], [row["rejected"]]] for row in rows],
        notes=[f"A random sample of {len(rows)} of {files.count_rows([pairs_path]):,} pairs."],
        is_prose=True,
    )
    formats.write_text_formats(task.outputs[1:], table, ExampleRow, rows)
    task.write_rows(ExampleRow, rows, {})
