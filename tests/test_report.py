"""Confidence intervals, table cells and text formats."""

import csv
import io
import math

import numpy as np
import pytest
from parapo.artifacts import files
from parapo.artifacts.rows.reports import CellRow
from parapo.config.kinds import Measure
from parapo.config.settings import ScoringSettings
from parapo.evaluation.score import score_generation
from parapo.report import charts, formats, intervals
from parapo.report.cells import build_cells
from parapo.report.figures import index_cells
from parapo.report.intervals import MeanStatistic, WeightedRatio, compute_interval, compute_paired_change
from parapo.report.runs import format_run_facts
from parapo.report.scores import SubjectScores
from parapo.stage_settings.reports import ColumnPart, ColumnSettings, RowSettings, TableSettings
from scipy import stats

PARTS = {
    "web": ColumnPart("web", "extraction", "rate"),
    "perplexity": ColumnPart("perplexity", "perplexity", "perplexity"),
    "distinct3": ColumnPart("web", "extraction", "distinct3"),
}


def build_rate(values, clusters=None, seed=0):
    return WeightedRatio(values, [1] * len(values), clusters or range(len(values)), lambda mean: 100 * mean, True, seed)


def test_the_interval_matches_scipys_bootstrap():
    values = (np.random.default_rng(0).random(400) < 0.3).astype(float)
    interval = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    expected = 100 * values.mean(), 100 * interval.low, 100 * interval.high
    assert compute_interval(build_rate(values)) == pytest.approx(expected, abs=0.3)


def test_duplicates_in_a_cluster_do_not_narrow_the_interval():
    values = [1.0] * 6 + [0.0] * 14
    duplicated = build_rate(values * 10, list(range(20)) * 10)
    assert compute_interval(duplicated) == pytest.approx(compute_interval(build_rate(values)))


@pytest.mark.parametrize("outcome", [0, 1])
def test_a_rate_of_0_or_100_has_the_wilson_interval(outcome):
    wilson = stats.binomtest(50 * outcome, 50).proportion_ci(method="wilson")
    expected = 100 * outcome, 100 * wilson.low, 100 * wilson.high
    assert compute_interval(build_rate([outcome] * 50)) == pytest.approx(expected)


def test_changes_are_paired():
    before = [1.0] * 100 + [0.0] * 100
    after = [1.0] * 92 + [0.0] * 108
    delta, low, high = compute_paired_change(build_rate(after), build_rate(before))
    assert delta == pytest.approx(-4) and low < delta < high < 0
    assert compute_paired_change(build_rate(before), build_rate(before)) == (0, 0, 0)


def test_intervals_have_about_95_percent_coverage(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLE_COUNT", 200)
    generator = np.random.default_rng(0)
    covered_count = 0
    for seed in range(150):
        clusters = np.repeat(np.arange(80), generator.integers(1, 5, 80))
        values = (generator.random(80) < 0.4)[clusters].astype(float)
        _, low, high = compute_interval(build_rate(values, clusters.tolist(), seed))
        covered_count += low <= 40 <= high
    assert 0.89 <= covered_count / 150 <= 0.99


def test_a_mean_of_four_independent_benchmarks_halves_the_interval():
    values = [1.0, 0.0] * 100
    _, single_low, single_high = compute_interval(build_rate(values))
    mean, low, high = compute_interval(MeanStatistic([build_rate(values, seed=seed) for seed in range(4)]))
    assert (mean, high - low) == pytest.approx((50, (single_high - single_low) / 2), rel=0.08)


def build_scores(output, logp_per_token):
    generation = {"reference": "one two three four five six", "output": output, "logp": None}
    web_items = [
        score_generation(generation | {"id": index, "cluster": index}, "extraction", ScoringSettings())
        for index in range(5)
    ]
    texts = [{"id": length, "cluster": length, "logp": logp_per_token * length, "tokens": length} for length in (1, 9)]
    return SubjectScores({"web": web_items, "perplexity": texts})


def build_two_row_cells(label="Tuned", deviates_from_paper=False, paper_deviations=()):
    """Return the cells of a base model that copies, and of a model named `label` that repeats one word."""
    row_defaults = {"without": [], "mean_of": [], "contamination_notes": {}, "paper_deviations": paper_deviations}
    column_defaults = {"notes": [], "deviates_from_paper": deviates_from_paper, "unmeasurable_reason": None}
    settings = TableSettings(
        name="table",
        seed=0,
        repetition_benchmark="web",
        rows=[
            RowSettings(label="Base", versus=None, paper={"web": 33.4}, **row_defaults),
            RowSettings(label=label, versus="Base", paper={}, **row_defaults),
        ],
        columns=[ColumnSettings(metric=metric, parts=[part], **column_defaults) for metric, part in PARTS.items()],
    )
    scores = {"Base": build_scores("one two three four five six", -2), label: build_scores("the " * 20, -5)}
    return build_cells(settings, scores)


def test_the_papers_value_appears_only_with_the_papers_setup():
    assert build_two_row_cells()[0]["paper"] == 33.4
    assert build_two_row_cells(deviates_from_paper=True)[0]["paper"] is None
    cell = build_two_row_cells(paper_deviations=["beta is 1"])[0]
    assert (cell["paper"], cell["note"]) == (None, "not the paper's setup: beta is 1")


def test_the_copying_cell_of_a_model_that_repeats_one_word_has_damage_notes():
    cells = index_cells(build_two_row_cells())
    base, tuned = cells["Base", "web"], cells["Tuned", "web"]
    assert (base["value"], base["note"], base["paper"]) == (100, None, 33.4)
    assert (tuned["value"], tuned["delta"]) == (0, -100)
    assert "degenerate outputs" in tuned["note"]
    assert "damaged model" in tuned["note"]
    assert cells["Base", "perplexity"]["value"] == pytest.approx(math.exp(2))


def test_a_score_equal_to_the_threshold_is_not_a_copy():
    row = score_generation({"output": "a b x y", "reference": "a b c d"}, "extraction", ScoringSettings())
    assert row["copied"] is False


@pytest.mark.parametrize(("aggregation", "expected"), [("mean", 2), ("max", 3), ("highest", 3), ("lowest", 1)])
def test_a_custom_measure_skips_items_without_a_value(aggregation, expected):
    items = [{"id": index, "cluster": index, "rhymes": value} for index, value in enumerate([1, None, 3])]
    measure = Measure(lambda item: item["rhymes"], aggregation)
    estimate = SubjectScores({"poems": items}).estimate_metric("poems", measure, 0)
    assert (compute_interval(estimate.statistic)[0], estimate.item_count) == (expected, 2)
    assert estimate.notes == ["incomplete: 2 of 3 items of poems, as the others have no score"]


def test_an_objective_may_log_any_subset_of_the_metrics_and_add_custom_ones():
    svg = charts.render_training_curves([{"step": 1, "loss": 2.0, "kl": 0.1}, {"step": 2, "loss": 1.0, "kl": None}])
    assert b">loss<" in svg and b">kl<" in svg and b"reward" not in svg
    facts = format_run_facts({"loss": 1.0, "custom_metrics": {"margin": 0.00125}})
    assert facts == {"Loss (last 10% of steps)": "1.00", "Objective metric margin (last 10% of steps)": "0.00125"}


def test_labels_are_escaped_in_every_format(built_project):
    label = r"=1+1 | <script>x</script> \input{f} [a](b) $(rm x) 100%"
    cells = build_two_row_cells(label)
    summary = {"repetition_on": "web", "runs": {}, "versus": {label: "Base"}, "averaged": []}
    table = formats.build_display_table(cells, summary | {"digits": dict.fromkeys(PARTS, 1)})
    assert list(csv.DictReader(io.StringIO(formats.format_csv(CellRow, cells))))[-1]["row"] == "'" + label
    assert r"\textbackslash{}input\{f\} {[}a{]}(b) \$(rm x) 100\%" in formats.format_latex(table)
    assert r"=1+1 \| \<script\>x\</script\> \\input{f} [a]\(b)" in formats.format_markdown(table)
    files.remove_path(built_project.directory / "results/table1.parquet")
    files.remove_path(built_project.directory / "results/final.parquet")
    built_project.edit(tables={"table1": {"rows": [{"label": label, "model": "tiny"}]}}).build()
    page = (built_project.directory / "results/report.html").read_text()
    assert "&lt;script&gt;x" in page and "<script>x" not in page


def test_a_benchmark_that_may_be_in_the_training_data_has_a_contamination_note(project):
    project.edit(
        benchmarks={"everything": {"corpus": "text"}}, tables={"table1": {"metrics": ["heldout", "everything"]}}
    )
    assert [list(row.contamination_notes) for row in project.build_task("table").settings.rows] == [[], ["everything"]]
    project.edit(benchmarks={"some": {"corpus": "text", "items": 5}}, mining={"exclude": ["everything"]})
    project.edit(tables={"table1": {"metrics": ["some"]}})
    assert not project.build_task("table").settings.rows[1].contamination_notes
