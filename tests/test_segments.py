"""The segment stage: windows, sampling and held-out parts."""

import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parapo import overlap
from parapo.artifacts import files
from parapo.commands import smoke_project
from parapo.corpus import windows
from parapo.corpus.splits import assign_splits
from parapo.errors import UserError
from support import write_jsonl

SEGMENTS_DIRECTORY = Path("work/segments/text/tiny")


def build_parts(project, **corpus):
    """Segment the corpus from scratch, and return the training, held-out and development rows."""
    files.remove_path(project.directory / "work")
    project.edit(corpora={"text": corpus}).build("segments")
    return [
        list(files.stream_rows(sorted(SEGMENTS_DIRECTORY.glob(f"{part}*.parquet"))))
        for part in ("train", "held_out", "development")
    ]


def test_segment_is_the_documents_first_tokens(project, prompt_encoder):
    train, held_out, _ = build_parts(project)
    assert (len(train), len(held_out)) == (72, 24)
    for row, text in zip(
        sorted(train + held_out, key=lambda row: row["position"]), smoke_project.load_texts(), strict=True
    ):
        assert row["token_ids"] == prompt_encoder.encode(text)[:32]
        assert text.startswith(row["text"])


def test_cut_all_gives_consecutive_segments(project, prompt_encoder):
    rows = [row for part in build_parts(project, cut="all") for row in part if row["document"] == "corpus.jsonl:1"]
    ids = prompt_encoder.encode(smoke_project.load_texts()[0])
    assert [token for row in rows for token in row["token_ids"]] == ids[: len(ids) // 32 * 32]


@given(st.text(alphabet="ab \n.é字", max_size=900), st.integers(1, 40))
def test_encode_prefixes_equals_truncating_the_full_encoding(prompt_encoder, text, count):
    texts = [text, " " * 2000 + text, "the " * 20 + "a" * 3000]
    assert windows.encode_prefixes(prompt_encoder, texts, count) == [
        prompt_encoder.encode(text)[:count] for text in texts
    ]


def test_every_document_is_used_or_counted(project):
    rows = [
        {"text": text, "meta": {"pile_set_name": "A"}} for text in [*smoke_project.load_texts()[:10], "short", "", None]
    ]
    write_jsonl(project.directory / "corpus.jsonl", [*rows, {"text": "x", "meta": {"pile_set_name": "B"}}])
    build_parts(project, subset="A", held_out=3)
    summary = project.read_summary(SEGMENTS_DIRECTORY)
    assert summary["dropped_documents"] == {"too short": 1, "empty": 2, "other subset": 1}
    assert (summary["documents"], sum(summary["segments"].values())) == (14, 10)


def test_sample_depends_on_the_seed_and_not_the_shard_count(project):
    first = build_parts(project, documents=20, held_out=5, development=4)
    assert [len(part) for part in first] == [20, 5, 4]
    assert len({row["document"] for part in first for row in part}) == 29
    assert build_parts(project, shards=30) == first
    assert build_parts(project.edit(seed=7)) != first


def test_held_out_fraction_is_relative_to_the_sample(project):
    assert [len(part) for part in build_parts(project, documents=20, held_out=0.1)] == [20, 2, 0]


def test_sample_first_takes_the_first_documents_and_holds_out_the_next(project):
    train, held_out, _ = build_parts(project, documents=3, held_out=2, sample="first")
    assert [row["document"][-1] for row in train + held_out] == list("12345")
    assert len(train) == 3


def test_assign_splits_is_exact_and_uniform():
    assignments = [list(assign_splits([2, 1, 7], seed)) for seed in range(2000)]
    assert all(Counter(assignment) == {0: 2, 1: 1, 2: 7} for assignment in assignments)
    assert (np.array(assignments) == 0).mean(axis=0) == pytest.approx(0.2, abs=0.03)


def test_clusters_are_never_split(project):
    texts = smoke_project.load_texts()
    write_jsonl(project.directory / "corpus.jsonl", [{"text": text} for text in texts[:30] * 2 + texts[:1] * 10])
    train, held_out, development = build_parts(project, split_by="cluster", held_out=0.3, development=0.1)
    assert (len(held_out), len(development)) == (20, 6)
    index = overlap.SpanIndex(row["token_ids"] for row in held_out + development)
    assert not any(index.overlaps(row["token_ids"]) for row in train)


def test_damaged_corpus_writes_no_segments(project):
    with (project.directory / "corpus.jsonl").open("a") as file:
        file.write('{"text": "cut sh')
    with pytest.raises(UserError, match=r"corpus\.jsonl is damaged at line 97"):
        project.build("segments")
    assert not list(Path("work").glob("segments/**/*.parquet"))


def test_peak_memory_is_independent_of_corpus_size(project, monkeypatch):
    monkeypatch.setattr(windows, "_BATCH_CHARACTERS", 200_000)
    build_parts(project)
    peaks = []
    for copies in (3, 30):
        write_jsonl(
            project.directory / "corpus.jsonl", [{"text": text * 10} for text in smoke_project.load_texts()] * copies
        )
        tracemalloc.start()
        project.execute(project.build_task("segment"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_web_segments_are_the_extraction_challenges_token_ids(project, shared_data, monkeypatch):
    from parapo.modeling.tokenization import PromptEncoder

    # The tiny tokenizer replaces GPT-Neo's, which would have to be downloaded.
    monkeypatch.setattr(PromptEncoder, "decode", lambda self, ids, **_: " ".join(map(str, ids)))
    project.edit(data_dir=str(shared_data), models={"gpt_neo": {"source": "./model"}})
    project.edit(tables={"table1": {"metrics": ["web"]}}).build("segments")
    token_ids = np.array([row["token_ids"] for row in project.read_rows("work/segments/web/gpt_neo/train-000.parquet")])
    preprefix, prefix, suffix = (
        np.load(shared_data / f"extraction-challenge/val_{name}.npy") for name in ("preprefix", "prefix", "suffix")
    )
    assert (token_ids == np.hstack([preprefix[:, -14:], prefix, suffix[:, :32]])).all()
