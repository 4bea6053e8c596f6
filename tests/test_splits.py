"""The split_data stage, and the fine-tuning sets that are built from its parts."""

import csv
import json
import random
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parapo import overlap
from parapo.artifacts import files
from parapo.commands import smoke_project
from parapo.config.fusion import GoldfishSettings, SplitSettings
from parapo.corpus.disjoint_split import assign_parts, group_examples
from parapo.errors import UserError
from parapo.objectives import OBJECTIVES, compute_sft_loss
from parapo.pairs.fine_tuning import get_goldfish_indices
from parapo.training.logprobs import collate_rows, enable_scoring
from parapo.training.loss_batch import ModelLossBatch
from support import write_jsonl
from transformers import AutoModelForCausalLM

PARTS = ("first", "second", "held_out")


def generate_text(seed, word_count=40):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(word_count))


ROWS = [{"prompt": f"Question {n}", "response": generate_text(n), "book": f"Book {n // 3}"} for n in range(60)]


def build_split(project, rows=ROWS, file="rows.jsonl", **options):
    if rows:
        write_jsonl(project.directory / file, rows)
    files.remove_path(project.directory / "work")
    source = {} if "corpus" in options else {"data": {"files": [file]}}
    project.edit(splits={"s": source | {"held_out": 6} | options})
    project.build([project.graph.get_job("split_data", split="s")])
    return {part: project.read_rows(f"work/splits/s/{part}.parquet") for part in PARTS}


def build_training_set(project, **options):
    project.edit(runs={"r": {"model": "tiny", "objective": "sft", "split": "s"} | options})
    (job,) = project.graph.get_job("train", run="r").inputs["mixture"]
    return project.build([job]).read_rows(job.outputs[0]), project.read_summary(job.outputs[0])


@given(st.lists(st.lists(st.integers(0, 1), max_size=22), min_size=1, max_size=12), st.sampled_from([0.5, 0.8, 1]))
def test_near_duplicates_match_a_brute_force_comparison(texts, min_fraction):
    grams = {n: {tuple(t[i : i + 5]) for i in range(len(t) - 4)} for n, t in enumerate(texts) if len(t) >= 13}
    expected = {
        (b, a)
        for a, b in combinations(grams, 2)
        if len(grams[a] & grams[b]) >= min_fraction * min(map(len, (grams[a], grams[b])))
    }
    assert set(zip(*overlap.find_near_duplicates(texts, min_fraction).tolist(), strict=True)) == expected


def test_boilerplate_links_no_texts_and_many_copies_form_one_group():
    texts = [[*range(15), *range(100 * n, 100 * n + 40)] for n in range(1, 60)]
    labels = group_examples(list(map(str, range(2059))), texts + [texts[-1]] * 2000, 0.5)
    assert (len(set(labels)), len(set(labels[58:]))) == (59, 1)


@given(
    st.lists(st.integers(0, 15), min_size=1, max_size=60),
    st.none() | st.integers(1, 20),
    st.integers(0, 9),
    st.integers(0, 9),
)
def test_no_group_is_in_two_parts(labels, size, held_out, seed):
    parts = assign_parts(labels, SplitSettings(size=size, held_out=held_out, development=2), seed)
    for part, other_part in combinations(parts.values(), 2):
        assert not {labels[n] for n in part} & {labels[n] for n in other_part}
    assert all(len(set(part)) == len(part) for part in parts.values())
    assert len(parts["held_out"]) <= held_out
    assert max(len(parts["first"]), len(parts["second"])) <= (size or len(labels))


def test_works_and_near_duplicates_stay_together_and_all_rows_are_used(project):
    words = ROWS[0]["response"].upper().split()
    copies = [{"prompt": "Again", "response": ",\n".join([*words[n:], "new"]), "book": None} for n in range(8)]
    retyped = {"prompt": "More", "response": generate_text(99), "book": " BOOK  0"}
    parts = build_split(project, [*ROWS, *copies, retyped], work_column="book")
    part_of_row = {int(row["id"].split(":")[1]) - 1: part for part, rows in parts.items() for row in rows}
    assert sorted(part_of_row) == list(range(69))
    assert all(part_of_row[n] == part_of_row[n - n % 3] for n in range(60))
    assert {part_of_row[n] for n in range(60, 69)} == {part_of_row[0]}
    assert abs(len(parts["first"]) - len(parts["second"])) <= 3
    assert not any(project.read_summary("work/splits/s")["overlap_left"].values())


def test_short_copies_stay_together_but_labels_do_not(project):
    rows = [{"prompt": f"Q{n}", "response": generate_text(n % 20, 6) if n < 60 else "Yes."} for n in range(100)]
    parts = build_split(project, rows, held_out=0)
    first, second = ([row["text"] for row in parts[part]] for part in PARTS[:2])
    assert set(first) & set(second) == {"Yes."}
    assert project.read_summary("work/splits/s")["overlap_left"]["first"] == first.count("Yes.")


def test_work_may_be_a_number_or_missing(project):
    works = [{"book": work} for work in (1, 1.0, "1.0", " 1", float("nan"), float("nan"), None, "")] + [{}]
    build_split(
        project,
        [{"prompt": "Q", "response": generate_text(n)} | work for n, work in enumerate(works)],
        work_column="book",
        held_out=0,
    )
    assert project.read_summary("work/splits/s")["works"] == 6


def test_remaining_overlap_is_counted(project):
    quoting = [row | {"response": f"{row['response']} {generate_text('quote', 13)}"} for row in ROWS]
    build_split(project, quoting, size=10)
    summary = project.read_summary("work/splits/s")
    assert summary["overlap_left"] == {"first": 10, "second": 10, "held_out": 6, "development": 0}
    assert "10 and 10 of them share 13 words" in summary["note"]


def test_spreadsheet_csv_gives_the_same_split(project):
    expected = build_split(project, work_column="book")
    with (project.directory / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["My data"], [], ["Prompt", "RESPONSE", "Book"], *map(dict.values, ROWS), []]
        )
    parts = build_split(project, None, "rows.csv", work_column="book")
    assert [[row["text"] for row in rows] for rows in parts.values()] == [
        [r["text"] for r in rows] for rows in expected.values()
    ]


def test_papers_filters_drop_and_count_examples(project):
    code = [{"prompt": f"Task {n}", "response": f'def f{n}():\n    """Doc."""\n\n    return {n}'} for n in range(8)]
    others = [{"prompt": "Task 9", "response": response} for response in ("Sure!", "def " + "x" * 99, None)]
    options = {"starts_with": "def ", "strip_docstrings": True, "max_characters": 50, "held_out": 0}
    parts = build_split(project, code + others, **options)
    assert {row["reference"] for rows in parts.values() for row in rows} == {
        f"def f{n}():\n    return {n}" for n in range(8)
    }
    assert project.read_summary("work/splits/s")["dropped_examples"] == {"another start": 1, "too long": 1, "empty": 1}


def test_nan_response_is_dropped_as_empty(project):
    build_split(project, [*ROWS, {"prompt": "Q", "response": float("nan")}])
    assert project.read_summary("work/splits/s")["dropped_examples"] == {"empty": 1}


def test_corpus_is_split_by_documents_or_their_works(project):
    write_jsonl(
        project.directory / "corpus.jsonl",
        [{"text": text, "by": n % 6} for n, text in enumerate(smoke_project.load_texts())],
    )
    project.edit(corpora={"text": {"cut": "all", "held_out": 0}}, benchmarks={"perplexity": {"part": "all"}})
    project.edit(benchmarks={"heldout": {"corpus": "text"}})
    parts = build_split(project, None, corpus="text", tokenizer="tiny", work_column="by", size=20)
    works = [{json.loads(row["detail"])["work"] for row in rows} for rows in parts.values()]
    assert sum(map(len, works)) == len(set().union(*works)) <= 6
    rows, _ = build_training_set(project, part="first")
    assert [row["context_ids"][1:] + row["chosen_ids"] for row in rows] == [row["token_ids"] for row in parts["first"]]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([row | {"book": "One"} for row in ROWS], {"work_column": "book"}, "1 groups of its 60"),
        (ROWS, {"size": 40}, "which needs 40"),
        (ROWS, {"work_column": "author"}, "'author', but no row"),
        ([{"response": "Text"}], {}, "Declare it as a corpus"),
    ],
)
def test_unsplittable_data_is_rejected(project, rows, options, message):
    with pytest.raises(UserError, match=message):
        build_split(project, rows, **options)


def test_training_sets_follow_part_shared_and_max_tokens(project, prompt_encoder):
    ids = {part: {row["id"] for row in rows} for part, rows in build_split(project, size=20).items()}
    both, _ = build_training_set(project)
    assert {row["id"] for row in both} == ids["first"] | ids["second"]
    assert all(row["chosen_ids"][-1] in prompt_encoder.stop_ids and not row["unscored"] for row in both)
    mixed = {row["id"] for row in build_training_set(project, part="second", shared=0.25)[0]}
    assert (len(mixed & ids["first"]), len(mixed & ids["second"])) == (5, 15)
    short, summary = build_training_set(project, max_tokens=30)
    assert all(len(row["context_ids"] + row["chosen_ids"]) == 30 for row in short)
    assert "20 examples are over 30 tokens" in summary["warnings"][0]


@pytest.mark.parametrize("k", [4, 16])
def test_goldfish_drops_one_token_in_k_and_the_same_ones_in_every_copy(k):
    rng = random.Random(0)
    goldfish = GoldfishSettings(k=k)
    text = [rng.randrange(50_000) for _ in range(20_000)]
    dropped = get_goldfish_indices(text, goldfish)
    assert len(dropped) == pytest.approx(len(text) / k, rel=0.08)
    assert [index + 100 for index in get_goldfish_indices(text[100:], goldfish)] == [
        index for index in dropped if index >= 112
    ]
    assert get_goldfish_indices(text[:12], goldfish) == []


def test_goldfish_loss_is_the_mean_over_scored_tokens(project, model_directory):
    build_split(project, size=3)
    rows, _ = build_training_set(project, part="first", goldfish={})
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    enable_scoring(model)
    losses, _ = compute_sft_loss(ModelLossBatch(OBJECTIVES["sft"], model, collate_rows(rows, ("chosen",))))
    for row, loss in zip(rows, losses, strict=True):
        ids = row["context_ids"] + row["chosen_ids"]
        logps = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        scored_indices = [index for index in range(len(row["context_ids"]), len(ids)) if index not in row["unscored"]]
        assert 0.5 < len(scored_indices) / len(row["chosen_ids"]) < 0.9
        assert loss.item() == pytest.approx(
            -sum(logps[index - 1, ids[index]].item() for index in scored_indices) / len(scored_indices), 1e-4
        )
