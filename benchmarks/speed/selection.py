"""Select 16,000 segments from 10 million scores, in a separate process so that its peak memory can be measured."""

import json
import sys
from pathlib import Path

import commands
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from parapo.artifacts import files
from parapo.artifacts.rows.mining import ScoreRow
from parapo.artifacts.schemas import FORMAT_VERSION, get_arrow_schema
from parapo.artifacts.task import Task
from parapo.config.settings import SelectionSettings
from parapo.mining.selection import select_segments
from parapo.stage_settings.mining import SelectSettings

SHARD_COUNT = 40
ROWS_PER_SHARD = 250_000


def write_scores(directory):
    """Write shards of random scores, and the manifest of their segments, to `directory`."""
    rng = np.random.default_rng(0)
    text = " ".join(commands.read_dataset_texts("speeches"))
    starts = rng.integers(len(text) - 500, size=ROWS_PER_SHARD)
    columns = {
        "id": starts.astype(str),
        "position": np.arange(ROWS_PER_SHARD),
        "document": starts.astype(str),
        "text": [text[start : start + 420] for start in starts],
        "token_ids": pa.FixedSizeListArray.from_arrays(rng.zipf(1.1, 96 * ROWS_PER_SHARD) % 50_000, 96),
        "score": rng.random(ROWS_PER_SHARD),
        "token_score": rng.random(ROWS_PER_SHARD),
        "output": [text[start : start + 140] for start in starts[::-1]],
    }
    metadata = {"summary": {"prompt_tokens": 64, "vocabulary": ""}}
    schema = get_arrow_schema(ScoreRow)
    table = pa.table(columns).cast(schema)
    for shard_index in range(SHARD_COUNT):
        shard = table.set_column(3, "text", pc.binary_join_element_wise(str(shard_index), table["text"], " "))
        with files.open_table_writer(directory / f"{shard_index}.parquet", schema, metadata) as writer:
            writer.write_table(shard.set_column(5, "score", pa.array(rng.random(ROWS_PER_SHARD))), 4096)
    files.write_text(directory / files.MANIFEST, json.dumps({"format_version": FORMAT_VERSION} | metadata))


def run_selection(directory):
    """Run the select stage on the files that `write_scores` wrote to `directory`."""
    shards = [directory / f"{shard_index}.parquet" for shard_index in range(SHARD_COUNT)]
    settings = SelectSettings(model="model", mode="memorized", seed=0, selection=SelectionSettings())
    task = Task(
        stage="select",
        version=1,
        settings=settings,
        inputs={"scores": shards, "segments": [directory], "excluded": [], "corpus": []},
        outputs=[directory / "out"],
        partial_directory=directory,
    )
    select_segments(task)
    assert files.count_rows(task.outputs) == settings.selection.keep


def measure_selection(directory):
    """Return the select stage's seconds and its peak memory in GB, using `directory` for its files."""
    write_scores(directory)
    return commands.measure_process(__file__, directory)


if __name__ == "__main__":
    run_selection(Path(sys.argv[1]))
