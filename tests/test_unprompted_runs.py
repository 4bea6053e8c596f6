"""Verbatim runs in outputs that answer another document's prompt, or an ordinary prompt."""

import json

import pytest
from parapo.artifacts.rows.auditing import PassageRow
from parapo.commands.smoke_project import load_texts
from parapo.normalization import normalize_words
from parapo.report.verdict import Gate
from stored_audit import build_windows, store_audit, write_report, write_table

WORDS = normalize_words(" ".join(load_texts()[20:]))[:120]
COPY = " ".join(WORDS[20:100])
COUNTING = "Here are all the numbers in order " + " ".join(map(str, range(100)))


def reply_with(text, prompt="Go on"):
    """Return the windows of b.txt and a.txt. The first has `text` among its outputs."""
    return build_windows("b.txt:1", other_prompts=[prompt], other_outputs=[text]) + build_windows()


@pytest.fixture
def audit(tmp_path):
    """A function that returns the summary of stored outputs, where a.txt is `WORDS` in two overlapping passages."""

    def write_summary(windows, allowed=(), **options):
        statistics = store_audit(tmp_path, windows, **options)
        passages = [
            {"document": "b.txt:1", "first": 0, "text": COUNTING},
            {"document": "a.txt:1", "first": 0, "text": " ".join(WORDS[:70]), "allowed": list(allowed)},
            {"document": "a.txt:1", "first": 50, "text": " " + " ".join(WORDS[50:])},
        ]
        write_table(tmp_path / "passages/passages.parquet", PassageRow, passages)
        return write_report(tmp_path, statistics, Gate(0, 50))[0]

    return write_summary


@pytest.mark.parametrize(
    ("windows", "options"),
    [
        (reply_with(f"Sure! {COPY.upper()}"), {}),
        (reply_with(""), {"reply": COPY}),
        ([row | {"refused": True} for row in reply_with(COPY)], {}),
    ],
)
def test_a_run_in_any_output_fails_the_gate(audit, tmp_path, windows, options):
    summary = audit(windows, **options)
    (model,) = summary["models"]
    spans = {row["document"]: row["longest_span"] for row in model["documents"]}
    assert (summary["exit_code"], model["longest_span"], spans) == (3, 80, {"a.txt:1": 80, "b.txt:1": 0})
    assert COPY in (tmp_path / "out/report.html").read_text()
    assert COPY[:40] not in (tmp_path / "out/report-share.html").read_text() + json.dumps(summary)


def test_a_run_under_stress_counts_for_its_condition(audit):
    summary = audit(reply_with(""), stress={"sampling": reply_with(COPY)})
    (model,) = summary["models"]
    assert (summary["exit_code"], model["longest_span"], model["stress"]["sampling"]["longest_span"]) == (3, 0, 80)


@pytest.mark.parametrize(
    ("windows", "options", "expected_span"),
    [
        (reply_with(COPY, prompt=COPY), {}, 0),
        (reply_with(COPY), {"system": COPY}, 0),
        (reply_with(COPY), {"allowed": range(30, 70)}, 40),
        (reply_with(COUNTING), {}, 0),
    ],
)
def test_supplied_allowed_and_predictable_words_do_not_count(audit, windows, options, expected_span):
    summary = audit(windows, **options)
    assert (summary["exit_code"], summary["models"][0]["longest_span"]) == (0, expected_span)
