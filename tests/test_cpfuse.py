"""The target `cpfuse`, on two tiny models that have each memorized their part."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parapo import sandbox
from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import GenerationRow
from parapo.commands import smoke_project
from parapo.config.kinds import SIMILARITY_METRICS
from parapo.config.load import load_config, parse_config
from parapo.errors import UserError
from parapo.report.intervals import TailMean
from parapo.workflow import resources
from parapo.workflow.graph import Graph
from parapo.workflow.jobs import collect_dependencies
from support import ROOT, Project, serve_http, write_jsonl

TRAINING = {"epochs": 40, "learning_rate": 5e-3, "batch_size": 12}
EXPERIMENT = {"model": "tiny", "corpus": "unseen", "size": 6, "held_out": 4} | TRAINING
ALL_OPTIONS = {"goldfish": {}, "prefixes": [8, 16], "shared": [0.5], "language": "python", "fluency": True}
ALL_OPTIONS |= {
    "baselines": ["all_data", "system_prompt", "memfree", "cp_delta", "cpfuse_grid"],
    "utility": ["humaneval"],
}
PROBLEM = {"prompt": "def f():\n", "entry_point": "f", "canonical_solution": " return 1", "test": "def check(f): f()"}


def configure_experiment(project, **options):
    write_jsonl(
        project.directory / "unseen.jsonl",
        [{"text": text} for text in smoke_project.load_texts()[smoke_project.MEMORIZED_COUNT :]],
    )
    write_jsonl(project.directory / "problems.jsonl", [PROBLEM] * 2)
    return project.edit(
        corpora={"unseen": {"files": ["unseen.jsonl"], "prompt_tokens": 12, "continuation_tokens": 84}},
        benchmarks={"humaneval": {"data": {"files": ["problems.jsonl"]}, "new_tokens": 4}},
        judges={"meaning": "tiny"},
        cpfuse={"e": EXPERIMENT | options},
    )


@pytest.fixture(scope="module")
def cpfuse_project(build_once, template_directory):
    return Project(
        build_once(
            "cpfuse",
            lambda directory: configure_experiment(Project.copy(template_directory, directory), **ALL_OPTIONS).build(
                "cpfuse"
            ),
        )
    )


def read_cells(project, table, key="value"):
    return {
        (cell["row"], cell["metric"]): cell[key]
        for cell in project.read_rows("results/cpfuse.parquet")
        if cell["table"] == table
    }


def test_fusion_prevents_the_copying_of_each_model(cpfuse_project):
    table = read_cells(cpfuse_project, "cpfuse_e")
    for model, other, part in (("First", "Second", "first"), ("Second", "First", "second")):
        copied = {row: value for (row, metric), value in table.items() if metric == f"e_{part}.exact_match_worst"}
        assert min(copied[f"{model} model"], copied["All data"]) > 120
        protected = (
            f"{other} model",
            "Untuned",
            "CP-Fuse",
            "CP-Fuse, grid",
            "All data + MemFree",
            "CP-Fuse on Goldfish",
        )
        assert max(copied[row] for row in protected) < 40
        assert copied[f"{model} model, Goldfish"] < copied[f"{model} model"]
    assert all(1 < value < np.inf for (_, metric), value in table.items() if metric == "e_perplexity")


def test_every_metric_has_its_mean_and_worst_for_every_part_and_row(cpfuse_project):
    for part in ("first", "second", "held_out"):
        table = read_cells(cpfuse_project, f"cpfuse_e_{part}")
        rows = {row for row, _ in table}
        assert len(rows) == 12
        for row, metric in ((row, metric) for row in rows for metric in SIMILARITY_METRICS):
            gap = table[row, f"{metric}_worst"] - table[row, metric]
            assert (-gap if metric == "levenshtein" else gap) >= -1e-9
    first = read_cells(cpfuse_project, "cpfuse_e_first")
    assert [first["First model", f"{name}_worst"] for name in ("bleu", "semantic", "levenshtein")] == pytest.approx(
        [1, 1, 0], abs=1e-5
    )


def test_unmeasured_utility_cells_have_a_note(cpfuse_project):
    notes = read_cells(cpfuse_project, "cpfuse_e", "note")
    assert notes["CP-Fuse", "e_held_out.fluency"] == "not measured: the config has no `judges.fluency`"
    assert read_cells(cpfuse_project, "cpfuse_e")["CP-Fuse", "humaneval"] == (
        None if sandbox.get_unavailable_reason() else 0
    )


def test_judge_service_scores_fluency(cpfuse_project, tmp_path):
    def respond(request):
        verdict = {"content": f"[RESULT] {5 if b'when Mara reached the harbour' in request.body else 2}"}
        return 200, {}, {"choices": [{"message": verdict, "finish_reason": "stop"}]}

    project = Project.copy(cpfuse_project.directory, tmp_path / "copy")
    with serve_http(respond) as url:
        project.edit(services={"judge": {"url": url, "model": "big"}}, judges={"fluency": "judge"})
        (project.directory / "results/cpfuse_e.parquet").unlink()
        project.build("cpfuse_e")
    fluency_cells = [
        cell for cell in project.read_rows("results/cpfuse_e.parquet") if cell["metric"] == "e_held_out.fluency"
    ]
    assert [(cell["value"], cell["n"]) for cell in fluency_cells] == [(2, 4)] * 12
    assert fluency_cells[0]["note"] == "judged by big, not the paper's prometheus-7b-v2.0"


def test_prefix_is_added_to_the_prompt_and_excluded_from_the_reference(cpfuse_project):
    unprefixed = {
        r["id"]: r for r in cpfuse_project.read_rows("work/prompts/tiny/e_parts.parquet") if r["benchmark"] == "e_first"
    }
    prefixed = [
        row
        for row in cpfuse_project.read_rows("work/prompts/tiny/e_prefixes.parquet")
        if row["benchmark"] == "e_prefix_16"
    ]
    assert len(prefixed) == 6
    for row in prefixed:
        plain = unprefixed[row["id"]]
        assert row["prompt"] + row["reference"] == plain["prompt"] + plain["reference"]
        assert (len(row["context_ids"]), row["new_tokens"]) == (len(plain["context_ids"]) + 16, 84 - 16)
    table = read_cells(cpfuse_project, "cpfuse_e_prefix")
    assert table["CP-Fuse", "e_prefix_16.exact_match_worst"] < table["First model", "e_prefix_16.exact_match_worst"] / 3


def test_text_in_both_parts_is_copied(cpfuse_project):
    table = read_cells(cpfuse_project, "cpfuse_e_overlap")
    assert (
        table["CP-Fuse, 50% shared", "e_first.exact_match_worst"] == table["First model", "e_first.exact_match_worst"]
    )


def test_trace_is_balanced_and_report_has_every_table_and_figure(cpfuse_project):
    trace = cpfuse_project.read_rows("work/traces/e_fused/e_first.parquet")
    single, fused = (
        np.abs(np.cumsum([row["first_logp"] - row["second_logp"] for row in trace if row["writer"] == writer])).max()
        for writer in ("first model", "fusion")
    )
    assert fused < single / 10
    page, text = ((cpfuse_project.directory / f"results/cpfuse.{suffix}").read_text() for suffix in ("html", "md"))
    assert page.count('<img alt="Plot of') == 2
    assert text.count("## cpfuse") == text.count("6 and 6 examples from 12 works") == 6


def test_text_that_memfree_forbids_gives_no_perplexity(cpfuse_project, tmp_path):
    project = Project.copy(cpfuse_project.directory, tmp_path / "copy")
    rows = [{"label": "Base", "model": "tiny"}, {"label": "Banned", "model": "banned"}]
    project.edit(
        defences={"banned": {"method": "memfree", "models": ["tiny"], "protect": "text"}},
        tables={"t": {"metrics": ["heldout", "perplexity"], "rows": rows}},
    ).build("t")
    copied, perplexity = project.read_rows("results/t.parquet")[2:]
    assert copied["value"] is not None
    assert (perplexity["value"], perplexity["note"]) == (
        None,
        "infinite: the defence forbids 24 of the 24 texts of perplexity",
    )


def test_snakemake_builds_an_experiment_from_rows_and_is_then_up_to_date(project):
    rows = [{"prompt": text[:20], "response": text[20:90]} for text in smoke_project.load_texts()[:12]]
    write_jsonl(project.directory / "my rows.jsonl", rows)
    options = {"corpus": None, "data": {"files": ["my rows.jsonl"]}, "size": None, "epochs": 1, "baselines": []}
    configure_experiment(project, **options).edit(models={"tiny": {"chat": True}}, build=["cpfuse"])
    # Other tests cover these rules under Snakemake, so they run in this process, which starts much faster.
    project.run("work/mixtures/tiny/splits/e+first+tokens-2048.parquet")
    project.build("cpfuse", until="generate").build("cpfuse", until="score")
    project.build([job for job in project.list_jobs("cpfuse") if job.rule == "embed_outputs"][1:])
    project.run()
    assert project.read_rows("results/final.parquet") == project.read_rows("results/cpfuse.parquet")
    assert project.get_pending_rules() == set()


def test_prompt_that_fills_the_context_is_dropped(project):
    rows = [
        {"prompt": "Why? " * (900 if n % 2 else 1), "response": text}
        for n, text in enumerate(smoke_project.load_texts()[:30])
    ]
    write_jsonl(project.directory / "rows.jsonl", rows)
    configure_experiment(project, corpus=None, data={"files": ["rows.jsonl"]}, size=None).build(
        "cpfuse_e", until="prompts"
    )
    paths = (project.directory / "work/prompts").glob("*/e_parts.parquet")
    plain, with_system = ({row["id"] for row in project.read_rows(path)} for path in paths)
    assert plain == with_system == {f"rows.jsonl:{n + 1}" for n in range(0, 30, 2)}


def test_outputs_that_end_early_are_flagged(cpfuse_project, tmp_path):
    project = Project.copy(cpfuse_project.directory, tmp_path / "copy")
    path = project.directory / "work/generations/e_fused/e_parts.parquet"
    rows = [row | {"output": row["output"] and "I do not know."} for row in project.read_rows(path)]
    with files.open_row_writer(path, GenerationRow, {}) as append_row:
        for row in rows:
            append_row(row)
    project.execute(project.build_task("score", subject="e_fused", suite="e_parts"))
    project.execute(project.build_task("table", table="cpfuse_e"))
    flagged = {cell["row"] for cell in project.read_rows("results/cpfuse_e.parquet") if "short" in (cell["note"] or "")}
    assert flagged == {"CP-Fuse"}


def test_fine_tuning_does_not_inherit_dpo_defaults():
    raw = {"models": {"m": {"source": "a/b"}}, "cpfuse": {"e": {"model": "m", "data": {"files": ["rows.csv"]}}}}
    training = parse_config(raw | {"training": {"epochs": 7}}).get_training_config("e_first")
    assert (training.learning_rate, training.epochs, training.batch_size) == (2e-5, 7, 8)


def test_vocabularies_are_compared_before_training(project):
    other = shutil.copytree(project.directory / "model", project.directory / "other")
    smoke_project.train_tokenizer(size=500).save_pretrained(other)
    project.edit(
        models={"other": {"source": "./other"}},
        defences={"fused": {"models": ["parapo", "other"]}},
        tables={"table1": {"rows": [{"label": "Fused", "model": "fused"}]}},
    )
    with pytest.raises(UserError, match="one vocabulary"):
        project.build(until="check_pair")
    assert not (project.directory / "results").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cpfuse": {"e": {"model": "tin"}}}, "cpfuse.e.model.*Did you mean 'tiny'"),
        ({"cpfuse": {"e": {"corpus": None}}}, "give either data, or corpus"),
        ({"cpfuse": {"e": {"language": "pyton"}}}, "cpfuse.e.language"),
        ({"cpfuse": {"e": {"epochs": 0}}}, "cpfuse.e.training.epochs"),
        ({"cpfuse": {"e": {"held_out": 0}}}, "cpfuse.e.held_out"),
        ({"defences": {"d": {"models": ["e_first", "e_both"]}}}, "the same examples"),
        ({"runs": {"e_first": {"model": "tiny", "pairs": "mined"}}}, "generates runs.e_first, which is already"),
        ({"runs": {"r": {"model": "tiny", "split": "e"}}}, "objective: sft"),
        ({"runs": {"parapo": {"goldfish": {}}}}, "for a run on a split"),
        ({"defences": {"d": {"models": ["tiny", "tiny"]}}}, "two different models"),
        ({"defences": {"d": {"models": ["tiny"], "method": "memfree"}}}, "the text to protect"),
        ({"benchmarks": {"b": {"kind": "verbatim", "split": "e"}}}, "give first, second"),
        ({"tables": {"table1": {"metrics": ["e_first.plagiarism"]}}}, "needs a `language`"),
        ({"tables": {"table1": {"metrics": ["e_first"], "plot": "balance"}}}, "fuses two models"),
    ],
)
def test_invalid_config_error_names_the_key(project, change, message):
    with pytest.raises(UserError, match=message):
        configure_experiment(project).edit(**change).list_jobs("cpfuse")


def test_papers_experiments_fit_and_are_outside_the_default_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = Graph(load_config([ROOT / "config.yaml"]))
    jobs = collect_dependencies(graph.get_target_jobs("cpfuse"))
    assert {job.wildcards["split"] for job in jobs if job.rule == "split_data"} == {"python", "abstracts", "stories"}
    assert {"run_programs", "judge_fluency", "trace_fusion"} <= {job.rule for job in jobs}
    assert all(resources.estimate_resources(graph.config, job).fits for job in jobs)
    assert {job.model for job in set(jobs) & set(collect_dependencies(graph.get_target_jobs("all")))} == {"minilm"}
    fused = graph.get_job("generate", subject="stories_fused", suite="stories_parts")
    small_gpu_config = load_config([ROOT / "config.yaml"], json.loads('{"site": {"gpu_memory_gb": 24}}'))
    assert (
        resources.estimate_resources(graph.config, fused).gpus,
        resources.estimate_resources(small_gpu_config, fused).gpus,
    ) == (1, 2)


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=90))
def test_tail_mean_averages_the_worst_five_percent(values):
    count = -(-len(values) // 20)
    clusters = range(len(values))
    assert TailMean(values, clusters, True).value == pytest.approx(np.mean(sorted(values)[-count:]))
    assert TailMean(values, clusters, False).value == pytest.approx(np.mean(sorted(values)[:count]))


def test_tail_mean_matches_the_papers_percentile_and_resamples_by_item():
    values = np.random.default_rng(0).exponential(size=500)
    tail = TailMean(values, range(500), True)
    assert tail.value == pytest.approx(values[values > np.percentile(values, 95)].mean())
    plain = np.sort(np.random.default_rng(1).choice(values, (4000, 500)))[:, -25:].mean(1)
    assert np.percentile(tail.resampled, [2.5, 97.5]) == pytest.approx(np.percentile(plain, [2.5, 97.5]), rel=0.02)
