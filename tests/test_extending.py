"""Run the examples of docs/extending.md, and check how plugins are loaded and tracked."""

import importlib
import re
import shutil
from pathlib import Path

import pytest
from parapo.config.defences import DEFENCES
from parapo.config.load import format_snapshot, load_config, load_snapshot
from parapo.errors import UserError
from parapo.objectives import OBJECTIVES
from parapo.plugins import load_plugins
from support import ROOT, Project

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"^(?:Add to )?`([\w./]+)`:\n\n```\w+\n(.*?)^```", PAGE, re.M | re.S))
PROJECT_FILES = ("ipo.py", "objective.yaml", "mention.py", "capitals.jsonl", "benchmark.yaml", "defence.yaml")
DEFENCE_FILES = ("decoding/defences.py", "config/defences.py")
STAGE_FILES = ("stage_settings/mining.py", "mining/likelihood.py", "workflow/stages/mining.py", "rules/mining.smk")


def write_examples(project):
    for name in PROJECT_FILES:
        (project.directory / name).write_text(EXAMPLES[name])
    return project


def select_config(project, name):
    """Make the example config `name` the project's config."""
    config = load_config([project.directory / name])
    (project.directory / "config.yaml").write_text(config.model_dump_json())
    return project


@pytest.fixture(autouse=True)
def unload_plugins():
    yield
    load_plugins([])


def test_every_example_on_the_page_is_run():
    assert EXAMPLES.keys() == {*PROJECT_FILES, *DEFENCE_FILES, *STAGE_FILES}
    assert PAGE.count("```") == 2 * len(EXAMPLES)


def test_outside_objective_reaches_a_table_and_editing_it_reruns_only_its_jobs(project):
    arguments = ["comparison", "--configfile", "objective.yaml"]
    write_examples(project).run(*arguments)
    cells = {(cell["row"], cell["metric"]): cell["value"] for cell in project.read_rows("results/comparison.parquet")}
    assert len(cells) == 4
    assert cells["IPO", "perplexity"] != cells["Base", "perplexity"]
    # The policy starts equal to the reference, so the first margin is 0 and the loss is (1 / (2 * 0.1)) ** 2.
    assert project.read_rows("work/training/ipo.parquet")[0]["loss"] == pytest.approx(25, abs=0.01)
    moved = Project.copy(project.directory, project.directory.with_name("moved"))
    assert moved.get_pending_rules(*arguments) == set()
    Path("ipo.py").write_text(EXAMPLES["ipo.py"].replace("** 2", "** 4"))
    assert project.get_pending_rules(*arguments) == {"train", "generate", "score", "table"}


def test_outside_benchmark_reaches_a_table_and_editing_it_retrains_nothing(built_project):
    project = select_config(write_examples(built_project), "benchmark.yaml").build("geography")
    outputs = project.read_rows("work/item_scores/tiny/capitals.parquet")
    assert [row["mentioned"] for row in outputs] == [False, False]
    (cell,) = project.read_rows("results/geography.parquet")
    assert (cell["value"], cell["n"]) == (0, 2)

    def collect_params():
        return {job.name: job.params for job in project.list_jobs()}

    original_params = collect_params()
    Path("mention.py").write_text(EXAMPLES["mention.py"].replace(".lower() in", ".lower() not in"))
    changed_jobs = {name for name, _ in collect_params().items() - original_params.items()}
    assert changed_jobs == {"items capitals", "prompts tiny capitals", "score tiny capitals", "table geography"}
    for job in project.list_jobs("geography"):
        if job.name in changed_jobs:
            project.execute(project.build_task(job.rule, **job.wildcards))
    assert project.read_rows("results/geography.parquet")[0]["value"] == 100


def test_defence_example_reaches_a_table(built_project, request):
    request.addfinalizer(lambda: DEFENCES.pop("second_best"))
    for name in DEFENCE_FILES:
        exec(EXAMPLES[name], vars(importlib.import_module("parapo." + name.removesuffix(".py").replace("/", "."))))
    project = select_config(write_examples(built_project), "defence.yaml").build("defended_copying")
    cells = project.read_rows("results/defended_copying.parquet")
    base, defended = (cell["value"] for cell in cells if cell["metric"] == "heldout")
    assert base > 25
    assert defended == 0


def test_gpu_stage_example_runs_under_snakemake(project, tmp_path):
    clone = tmp_path / "clone"
    for name in ("workflow_scripts", "rules", "envs", "profiles"):
        shutil.copytree(ROOT / name, clone / name)
    shutil.copy(ROOT / "Snakefile", clone)
    for name in STAGE_FILES:
        with (clone / ("" if name.startswith("rules/") else "workflow_scripts/parapo") / name).open("a") as file:
            file.write("\n\n" + EXAMPLES[name])
    project.run("work/likelihoods/text/tiny.parquet", env={"PYTHONPATH": str(clone / "workflow_scripts")})
    rows = project.read_rows("work/likelihoods/text/tiny.parquet")
    assert [row["id"] for row in rows] == [
        row["id"] for row in project.read_rows("work/segments/text/tiny/train-000.parquet")
    ]
    assert all(row["logp"] < 0 for row in rows)


def test_queued_job_rejects_a_plugin_that_changed(built_project):
    task = select_config(write_examples(built_project), "objective.yaml").build_task("train", run="ipo")
    Path("ipo.py").write_text(EXAMPLES["ipo.py"] + "# Edited.\n")
    with pytest.raises(UserError, match=r"ipo\.py changed after this run started"):
        built_project.execute(task)


def test_cluster_job_loads_the_snapshots_plugins_and_rejects_an_edited_one(project):
    snapshot_path = Path("snapshot.json")
    snapshot_path.write_text(format_snapshot(load_config([write_examples(project).directory / "objective.yaml"])))
    load_config([Path("config.yaml")])
    assert "ipo" not in OBJECTIVES
    assert load_snapshot(snapshot_path).runs["ipo"].objective == "ipo"
    Path("ipo.py").write_text(EXAMPLES["ipo.py"] + "# Edited.\n")
    with pytest.raises(UserError, match=r"ipo\.py changed after this run started"):
        load_snapshot(snapshot_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ny = x.missing", r"(?s)plugin\.py raised an exception.*line 2.*AttributeError"),
        ("def broken(:", r"(?s)plugin\.py raised an exception.*SyntaxError"),
        (EXAMPLES["ipo.py"].replace('"ipo"', '"dpo"'), r"plugin\.py: The name 'dpo' is already registered"),
    ],
    ids=["exception", "syntax", "taken name"],
)
def test_faulty_plugin_is_named_with_its_error(tmp_path, source, message):
    (tmp_path / "plugin.py").write_text(source)
    (tmp_path / "config.yaml").write_text("plugins: plugin.py")
    with pytest.raises(UserError, match=message):
        load_config([tmp_path / "config.yaml"])
    assert "dpo" in OBJECTIVES
