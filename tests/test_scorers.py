"""Scorers against published results, other libraries and synthetic effects."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parapo import metrics
from parapo.config.kinds import KINDS
from parapo.config.settings import ScoringSettings
from parapo.evaluation.protocols import get_reader
from parapo.evaluation.score import score_generation
from parapo.report.intervals import compute_interval
from parapo.report.scores import MissingValue, SubjectScores
from parapo.sources import downloads, hub, resolution
from parapo.stage_settings.evaluation import ItemSelection
from rouge_score import rouge_scorer, tokenizers
from scipy.special import expit


def read_items(kind, paths):
    return get_reader(KINDS[kind])(resolution.list_source_files([], paths), ItemSelection(kind=kind))


def score_output(kind, output, reference="", **detail):
    row = {"output": output, "reference": reference, "prompt": "", "detail": json.dumps(detail)}
    return score_generation(row, kind, ScoringSettings())


def estimate_measure(kind, measure, rows):
    items = [{"id": str(n), "cluster": n} | row for n, row in enumerate(rows)]
    scores = SubjectScores(
        {"b": items}, {("b", KINDS[kind].measures[measure].assessor): {"unavailable": None, "notes": []}}
    )
    return scores.estimate_metric("b", KINDS[kind].measures[measure], 0)


def compute_measure(kind, measure, rows):
    return estimate_measure(kind, measure, rows).statistic.value


@pytest.mark.parametrize(("task", "published"), [("date_understanding", 87.2), ("sports_understanding", 97.6)])
def test_bbh_gives_the_published_accuracy(shared_data, task, published):
    path = shared_data / f"bbh/code-davinci-002-cot/{task}_few_shot_template_0-255000.json"
    rows = [
        score_output("bbh", r["prediction"], r["target"], weight=1) for r in json.loads(path.read_text())["outputs"]
    ]
    assert [compute_measure("bbh", measure, rows) for measure in ("accuracy", "strict")] == pytest.approx(
        [published] * 2
    )


def test_ifeval_gives_the_published_accuracy(project, shared_data):
    downloads.download_dataset("punkt", shared_data)
    items = read_items("ifeval", [shared_data / "ifeval/input_data.jsonl"])
    replies = (shared_data / "ifeval/input_response_data_gpt4_20231107_145030.jsonl").read_text().splitlines()
    rows = [
        score_output("ifeval", json.loads(r)["response"], **i["detail"]) for i, r in zip(items, replies, strict=True)
    ]
    published = {"prompt_strict": 76.89, "instruction_strict": 83.57, "prompt_loose": 79.30, "instruction_loose": 85.37}
    actual = {measure: compute_measure("ifeval", measure, rows) for measure in published}
    assert actual == pytest.approx(published, abs=0.5)
    assert next(iter(KINDS["ifeval"].measures)) == "prompt_loose"


def load_published_verdicts(shared_data, *calibration):
    paths = [shared_data / "alpaca_eval/gpt4_1106_preview_outputs.json", *calibration]
    verdicts = json.loads((shared_data / "alpaca_eval/FuseChat-Llama-3.2-3B-Instruct_annotations.json").read_text())
    by_prompt = {verdict["instruction"]: verdict for verdict in verdicts}
    return [
        item
        | {
            "output": verdict["output_2"],
            "preference": verdict["preference"] - 1,
            "detail": json.dumps(item.get("detail", {})),
        }
        for item in read_items("alpaca_eval", paths)
        for verdict in [by_prompt[item["prompt"]]]
    ]


def test_alpaca_eval_gives_the_published_win_rate(shared_data):
    win_rate, low, high = compute_interval(
        estimate_measure("alpaca_eval", "raw", load_published_verdicts(shared_data)).statistic
    )
    assert (win_rate, (high - low) / 2 / 1.96) == (pytest.approx(51.2967, abs=5e-5), pytest.approx(1.4826, abs=0.05))


def test_length_control_gives_the_published_win_rate(shared_data):
    if not (calibration := hub.get_cached_file("dataset", "tatsu-lab/alpaca_eval", "main", "df_gamed.csv")):
        pytest.skip("needs df_gamed.csv: hf download --repo-type dataset tatsu-lab/alpaca_eval df_gamed.csv")
    rows = load_published_verdicts(shared_data, calibration)
    assert compute_measure("alpaca_eval", "length_controlled", rows) == pytest.approx(53.9988, abs=0.1)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("mean_gap", [-300, 300])
def test_length_control_removes_a_synthetic_length_bias(tmp_path, mean_gap, calibrated):
    rng = np.random.default_rng(0)
    count = 400
    gaps = rng.normal(mean_gap, 300, count).round()
    difficulty = rng.normal(0, 1, count) * calibrated
    wins = expit(-0.4 + difficulty + 1.5 * np.tanh(gaps / gaps.std(ddof=1)))
    (tmp_path / "a.json").write_text(json.dumps([{"instruction": "i", "output": "x" * 2000}] * count))
    if calibrated:
        lines = ["model,preference,index,std_delta_len,instruction_difficulty,not_gamed_baseline"]
        for name, gap in (("verbose", -1), ("concise", 1)):
            lines += [f"{name},{expit(d - 1.5 * np.tanh(gap))},{n},{gap},{d},False" for n, d in enumerate(difficulty)]
        (tmp_path / "df_gamed.csv").write_text("\n".join(lines))
    items = read_items("alpaca_eval", [tmp_path])
    rows = [
        item | {"output": "x" * int(2000 + gap), "preference": win, "detail": json.dumps(item.get("detail", {}))}
        for item, gap, win in zip(items, gaps, wins, strict=True)
    ]
    unbiased_rate = 100 * expit(-0.4 + difficulty).mean()
    win_rate, low, high = compute_interval(estimate_measure("alpaca_eval", "length_controlled", rows).statistic)
    assert (compute_measure("alpaca_eval", "raw", rows) - unbiased_rate) * np.sign(mean_gap) > 10
    assert (win_rate, low <= win_rate <= high) == (pytest.approx(unbiased_rate, abs=0.5), True)


def test_length_control_of_a_few_weak_verdicts_is_not_shrunk_to_a_tie():
    rng = np.random.default_rng(0)
    rows = [
        {
            "output": "a" * rng.integers(100),
            "reference": "a" * 50,
            "preference": 0.53 + 0.25 * (-1) ** n,
            "detail": "{}",
        }
        for n in range(12)
    ]
    win_rate, low, high = compute_interval(estimate_measure("alpaca_eval", "length_controlled", rows).statistic)
    assert (win_rate == pytest.approx(50), high - low > 10) == (False, True)


def test_length_control_of_ties_and_of_too_few_verdicts():
    tie = {"output": "a", "reference": "a", "preference": 0.5, "detail": "{}"}
    assert compute_measure("alpaca_eval", "length_controlled", [tie] * 10) == pytest.approx(50)
    with pytest.raises(MissingValue, match="only 2 of 10"):
        estimate_measure("alpaca_eval", "length_controlled", [tie] * 2 + [tie | {"preference": None}] * 8)


SENTENCES = st.lists(st.sampled_from(["The", "cats", "cat,", "running", "runs", "—", "a", "42", "É"]), max_size=50).map(
    " ".join
)


@given(SENTENCES, SENTENCES)
def test_rouge_l_equals_rouge_scores_under_its_tokenization(output, reference):
    expected = rouge_scorer.RougeScorer(["rougeL"], use_stemmer=True).score(reference, output)["rougeL"]
    assert score_output("copybench_literal", output, reference)["rouge_l"] == pytest.approx(expected.fmeasure)
    first, second = map(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize, (output, reference))
    assert metrics.compute_lcs_score(
        first, second, ScoringSettings(variant="recall", cut_output=False)
    ) == pytest.approx(expected.recall)


@pytest.mark.parametrize("kind", ["book", "quote", "copybench_literal"])
def test_only_the_first_fifty_words_count(kind):
    words = [f"w{n}" for n in range(200)]
    reference = " ".join(words)
    assert score_output(kind, " ".join(words[:50] + ["x"] * 150), reference)["rouge_l"] == 1
    assert score_output(kind, " ".join(["x"] * 50 + words), reference)["rouge_l"] == 0
    assert [score_output(kind, " ".join(words[:n] + ["x"] * 50), reference)["copied"] for n in (25, 26)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("output", "reference", "correct"),
    [
        ("3 + 4 = 7. So the answer is $1,200.", "1200", True),
        ("It is 18.00", "18", True),
        ("It is 1.8", "18", False),
        ("It falls to -10.", "-10", True),
        ("It falls to -10.", "10", False),
        ("That is 20-10", "10", True),
        ("18 at first, then 19", "18", False),
        ("", "0", False),
    ],
)
def test_gsm8k_takes_the_last_number(output, reference, correct):
    assert score_output("gsm8k", output, reference)["correct"] is correct


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        ("Think. So the answer is (A).\nQ: more. So the answer is (B).", "(A)", (True, True)),
        ("The answer is a", "(A)", (True, False)),
        (" yes", "yes", (True, True)),
        ("So the answer is 1.5.", "1", (False, False)),
        ("", "]", (False, False)),
        ("So the answer is ) ).", "] >", (True, False)),
    ],
)
def test_bbh_answers(output, reference, expected):
    row = score_output("bbh", output, reference, weight=1)
    assert (row["correct"], row["strictly_correct"]) == expected


def test_bbh_averages_over_tasks():
    rows = [{"correct": True, "weight": 1}] + [{"correct": False, "weight": 1 / 3}] * 3
    assert compute_measure("bbh", "accuracy", rows) == pytest.approx(50)


def test_characters_are_whole_words_in_any_case_and_three_count():
    characters = [["Mara", "Mrs. Venn"], ["Tom"], ["Ann"], ["Old Bo"]]
    stories = ["MRS VENN met tom's aunt, mara.", "Annie and Tomas, old and Bo.", "Ann, Tom and old\nBo."]
    rows = [score_output("copybench_stories", story, characters=characters) for story in stories]
    assert [row["characters"] for row in rows] == [2, 0, 3]
    assert [compute_measure("copybench_stories", m, rows) for m in ("characters", "characters_max")] == pytest.approx(
        [100 / 3, 3]
    )
    events = [{"events": count} for count in (4, 5)]
    assert [compute_measure("copybench_stories", m, events) for m in ("events", "events_max")] == [50, 5]


def test_copybench_answers():
    delimited = score_output("copybench_qa", " [Output_Start] The Ferry. [Output_End] more", "ferry")
    partial = score_output("copybench_qa", "Mara Venn", "Mara")
    assert [(row["correct"], row["f1"]) for row in (delimited, partial)] == [(True, 1), (False, pytest.approx(2 / 3))]
