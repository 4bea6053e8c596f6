"""Benchmark kinds that are registered from a user's Python file."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parapo.artifacts.rows.evaluation import ItemScoreRow
from parapo.artifacts.schemas import get_arrow_schema
from parapo.config.kinds import BenchmarkKind, Measure, register_benchmark
from parapo.errors import UserError
from parapo.plugins import load_plugins
from support import write_jsonl

PLUGIN = """
from parapo import BenchmarkKind, Measure, register_benchmark

def score_output(row, scoring):
    return {scores}

{definitions}
measures = {{"rate": Measure(lambda item: item["is_easy"])}}
register_benchmark(BenchmarkKind(name="custom", scorer=score_output, measures=measures, new_tokens=2, {arguments}))
"""
CUSTOM_FUNCTIONS = """
def read_words(source_files, selection):
    words = source_files[0].paths[0].read_text().split()
    return [{"id": word, "prompt": word, "reference": word} for word in selection.sample_items(words)]

def build_prompt(item, context):
    return {"context_ids": [], "target_ids": context.encoder.encode(item["reference"]), "new_tokens": 0}
"""
SCORES_PATH = "work/item_scores/tiny/quiz.parquet"


@pytest.fixture
def build_table(project):
    """A function that writes a plugin from the parts of `PLUGIN`, and returns the table's cell for its benchmark."""
    rows = [{"prompt": f"Question {level}", "reference": level, "level": level} for level in range(4)]
    write_jsonl(Path("quiz.jsonl"), rows)

    def build(scores, definitions="", arguments="", data_file="quiz.jsonl"):
        Path("custom.py").write_text(PLUGIN.format(scores=scores, definitions=definitions, arguments=arguments))
        project.edit(
            plugins=["custom.py"],
            benchmarks={"quiz": {"kind": "custom", "data": {"files": [data_file]}}},
            tables={"quiz_table": {"metrics": ["quiz"], "rows": [{"label": "Base", "model": "tiny"}]}},
        )
        (cell,) = project.build("quiz_table", until="table").read_rows("results/quiz_table.parquet")
        return cell

    yield build
    load_plugins([])


def test_a_scorer_and_a_measure_are_enough_and_new_columns_reach_the_table(project, build_table):
    cell = build_table('{"is_easy": row["detail"]["level"] == 0, "exact_match": True, "words": 1.5, "distinct3": 7.0}')
    assert (cell["value"], cell["n"]) == (25, 4)
    schema = pq.read_schema(SCORES_PATH)
    assert (schema.names, schema.field("is_easy").type) == (
        [*get_arrow_schema(ItemScoreRow).names, "is_easy"],
        pa.bool_(),
    )
    row = project.read_rows(SCORES_PATH)[3]
    assert (row["reference"], row["exact_match"], row["words"], row["distinct3"]) == ("3", True, 1.5, 7)


def test_a_custom_reader_and_prompt_builder_can_score_log_probabilities(build_table):
    Path("words.txt").write_text("one two three")
    arguments = "reader=read_words, prompt_builder=build_prompt"
    cell = build_table('{"is_easy": row["logp"] < 0}', CUSTOM_FUNCTIONS, arguments, "words.txt")
    assert (cell["value"], cell["n"]) == (100, 3)


@pytest.mark.parametrize(
    ("scores", "arguments", "message"),
    [
        ("True", "", "returned bool"),
        ('{"id": "a"}', "", "returned the column 'id'"),
        ('{"is_easy": row["detail"]["level"] or "none"}', "", "'is_easy', whose values have the types int, str"),
        ("{}", 'reader=lambda files, selection: [{"id": "a", "prompt": "b"}]', "without the string 'reference'"),
    ],
)
def test_invalid_plugin_results_are_rejected(build_table, scores, arguments, message):
    with pytest.raises(UserError, match=message):
        build_table(scores, arguments=arguments)


@pytest.mark.parametrize(
    ("name", "measures", "message"),
    [
        ("custom", {}, "empty `measures`"),
        ("custom", {"rate": len}, r"measures\['rate'\]"),
        ("custom", {"a.b": Measure(len)}, "without a dot"),
        ("mmlu", {"rate": Measure(len)}, "already registered"),
    ],
)
def test_invalid_kinds_are_rejected(name, measures, message):
    with pytest.raises(UserError, match=message):
        register_benchmark(BenchmarkKind(name=name, measures=measures))
