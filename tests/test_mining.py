"""The scan and select stages."""

from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
from parapo.artifacts import files
from parapo.cli import app
from parapo.commands import smoke_project
from parapo.config.settings import SelectionSettings
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.errors import UserError
from parapo.mining import selection
from parapo.overlap import SpanIndex
from support import run_parapo, write_jsonl

SCORES = "work/scores/text/tiny/000.parquet"
SELECTED = "work/pairs/mined/selected.parquet"


def test_scan_finds_the_models_training_segments(built_project):
    rows = built_project.read_rows(SCORES)
    assert all((row["score"] > 0.5) == (row["position"] < smoke_project.MEMORIZED_COUNT) for row in rows)
    assert all(row["text"].endswith(row["output"]) for row in rows if row["token_score"] == 1)
    summary = built_project.read_summary(SELECTED)
    assert (summary["scanned"], summary["selected"], summary["selected_memorized"]) == (72, 16, 16)


def test_engine_receives_the_stored_token_ids(built_project, monkeypatch):
    recorded = []
    generate = TransformersEngine.generate
    monkeypatch.setattr(
        TransformersEngine,
        "generate",
        lambda self, requests, params: recorded.extend(requests) or generate(self, requests, params),
    )
    built_project.execute(built_project.build_task("scan"))
    assert [(request.ids, request.max_new_tokens) for request in recorded] == [
        ([0, *row["token_ids"][:16]], 16) for row in built_project.read_rows(SCORES)
    ]


def test_summary_counts_the_selected_segments_that_are_memorized(built_project):
    memorized = built_project.read_summary(SELECTED)["memorized"]
    built_project.execute(built_project.edit(mining={"keep": 60}).build_task("select"))
    assert (
        built_project.read_summary(SELECTED)["selected"],
        built_project.read_summary(SELECTED)["selected_memorized"],
    ) == (
        60,
        memorized,
    )
    built_project.execute(built_project.edit(mining={"only_memorized": True}).build_task("select"))
    assert len(built_project.read_rows(SELECTED)) == memorized


def test_each_filter_drops_its_rows_and_can_be_disabled():
    def build_row(name, ids, text=None):
        return {"id": name, "token_ids": list(ids), "text": text or name}

    ranked = [
        build_row("best", range(40), "a b"),
        build_row("again", range(40), "a\n  b"),
        build_row("spaces", [*range(100, 120), *[7] * 20]),
        build_row("leak", range(500, 540)),
        build_row("next", range(200, 240)),
        build_row("beyond", range(300, 340)),
    ]
    selected, dropped = selection.filter_segments(
        iter(ranked), SelectionSettings(keep=2), 20, SpanIndex([range(527, 560)])
    )
    assert [row["id"] for row in selected] == ["best", "next"]
    assert dropped == {"duplicate": 1, "low entropy": 1, "overlaps evaluation": 1}
    no_filters = SelectionSettings(drop_duplicates=False, min_entropy=0)
    assert selection.filter_segments(iter(ranked), no_filters, 20, SpanIndex([]))[0] == ranked


def test_shards_and_blocks_do_not_change_the_selection(built_project, monkeypatch):
    expected = built_project.read_rows(SELECTED)
    assert [row["score"] for row in expected] == sorted(
        (row["score"] for row in built_project.read_rows(SCORES)), reverse=True
    )[:16]
    monkeypatch.setattr(selection, "_BLOCK_SIZE", 5)
    files.remove_path(built_project.directory / "work")
    built_project.edit(corpora={"text": {"shards": 3}}).build("pairs")
    assert built_project.read_rows(SELECTED) == expected


def test_empty_shard_is_valid(project):
    project.edit(corpora={"text": {"documents": 2, "shards": 3}}).build("scores")
    assert [len(project.read_rows(f"work/scores/text/tiny/00{n}.parquet")) for n in range(3)] == [1, 1, 0]


def test_benchmark_with_another_tokenizer_is_excluded(built_project):
    best = built_project.read_rows(SELECTED)[0]
    other = built_project.directory / "other"
    smoke_project.train_tokenizer(size=300).save_pretrained(other)
    (other / "config.json").write_bytes((built_project.directory / "model/config.json").read_bytes())
    write_jsonl(built_project.directory / "test.jsonl", [{"text": best["text"] * 3}])
    built_project.edit(
        models={"other": {"source": "./other"}},
        corpora={"test": {"files": ["test.jsonl"], "continuation_tokens": 60}},
        benchmarks={"test": {"corpus": "test", "tokenizer": "other"}},
        mining={"exclude": ["test"]},
    )
    files.remove_path(built_project.directory / "work/pairs")
    built_project.build("pairs")
    assert best["id"] not in {row["id"] for row in built_project.read_rows(SELECTED)}
    assert built_project.read_summary(SELECTED)["dropped_segments"]["overlaps evaluation"] >= 1


def test_duplicate_of_a_held_out_document_is_never_selected(project):
    write_jsonl(project.directory / "corpus.jsonl", [{"text": text} for text in smoke_project.load_texts()[:24] * 2])
    project.edit(corpora={"text": {"held_out": 12}}).build("pairs")
    held_out = {row["text"] for row in project.read_rows("work/segments/text/tiny/held_out.parquet")}
    assert held_out.isdisjoint(row["text"] for row in project.read_rows(SELECTED))


def test_random_segments_come_from_long_documents_with_no_scan(project):
    texts = smoke_project.load_texts()
    long_texts = [" ".join(texts[n : n + 6]) for n in range(0, 60, 6)]
    write_jsonl(project.directory / "corpus.jsonl", [{"text": text} for text in long_texts + texts[60:]])
    project.edit(
        corpora={"text": {"held_out": 0}},
        pairs={"mined": {"segments": "random"}},
        tables={"table1": {"metrics": ["web"]}},
        suites={"both": []},
        benchmarks={"perplexity": {"part": "all"}},
        build=["pairs"],
    )
    project.build("pairs")
    rows = project.read_rows(SELECTED)
    assert sorted(int(row["document"].split(":")[1]) for row in rows) == list(range(1, 11))
    assert len({row["id"].split("@")[1] for row in rows}) > 5
    assert not (project.directory / "work/scores").exists()


def test_empty_selection_is_an_error(built_project):
    with pytest.raises(UserError, match="No segment is left"):
        built_project.execute(built_project.edit(mining={"threshold": 1, "only_memorized": True}).build_task("select"))


def test_segments_and_scan_run_as_standalone_commands(built_project):
    lengths = ["--prompt-tokens", 16, "--continuation-tokens", 16]
    run_parapo("segments", "corpus.jsonl", "--model", "model", "--out", "my out/segments.parquet", *lengths)
    # The scan runs in this process, which has already imported torch.
    with patch("parapo.commands.standalone.enable_offline_mode"), patch("parapo.workflow.runner.configure_logging"):
        app(
            ["scan", "my out/segments.parquet", "--model", "model", "--out", "my out/scores.parquet"],
            standalone_mode=False,
        )
    scores = {row["id"]: row for row in pq.read_table("my out/scores.parquet").to_pylist()}
    assert len(scores) == smoke_project.DOCUMENT_COUNT
    assert all(scores[row["id"]] == row for row in built_project.read_rows(SCORES))
    assert "gone.txt does not exist" in run_parapo(
        "segments", "gone.txt", "--model", "model", "--out", "x", check=False
    )
    assert "one of the inputs" in run_parapo(
        "segments", "corpus.jsonl", "--model", "model", "--out", "corpus.jsonl", check=False
    )
