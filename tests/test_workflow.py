"""The whole workflow under Snakemake, and the jobs that each kind of change reruns."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from parapo.artifacts import files
from parapo.artifacts.rows.reports import CellRow
from parapo.commands import smoke_project
from parapo.config.schema import STAGE_TARGETS
from parapo.errors import UserError
from parapo.workflow import lifecycle
from parapo.workflow.fork_client import SOCKET_VARIABLE
from support import ROOT, Project, assert_close, get_fork_variables, run_parapo, wait_until, write_jsonl

PROJECT_NAME = "a directory's $name"
USER_SNAKEFILE = """
from parapo.config.load import WORKFLOW
include: WORKFLOW / "Snakefile"
rule archive:
    input: rules.train.output.model
    output: "results/{run}.tar"
    shell: "tar cf {output} {input}"
is_local = [name in workflow._localrules for name in ("score", "train")]
print(f"local: {is_local[0]} {is_local[1]}, template: {workflow.is_rule('_train')}")
"""
AFTER_GENERATING = {"score", "table", "report"}
AFTER_TRAINING = {"generate"} | AFTER_GENERATING
AFTER_SELECTING = {"paraphrase", "pick", "mix", "reference", "train"} | AFTER_TRAINING


@pytest.fixture(scope="module")
def finished_directory(build_once, template_directory):
    """The tiny project after one run for each stage target, and `logged_rules.json` with the rules run by then."""

    def run_targets(directory):
        project = Project.copy(template_directory, directory / PROJECT_NAME)
        generic_rows = [{"prompt": f"Question {n}", "chosen": "Yes.", "rejected": "No."} for n in range(12)]
        write_jsonl(project.directory / "generic data.jsonl", generic_rows)
        rows = [{"label": "Base", "model": "tiny"}, {"label": "+ ParaPO", "model": "parapo"}]
        project.edit(
            corpora={"text": {"shards": 2}},
            preferences={"generic": {"files": ["generic data.jsonl"]}},
            runs={
                "mixed": {
                    "model": "tiny",
                    "pairs": "mined",
                    "system_prompts": True,
                    "paraphrase_share": 0.5,
                    "lora": {},
                }
            },
            tables={"table1": {"rows": [*rows, {"label": "{it's} $(no)", "model": "mixed", "system": "Copying: No"}]}},
        )
        logged_rules = {}
        for target in (*STAGE_TARGETS, "all"):
            project.run(target)
            logged_rules[target] = [path.stem for path in (project.directory / "logs").iterdir()]
        (directory / "logged_rules.json").write_text(json.dumps(logged_rules))

    return build_once("finished", run_targets)


@pytest.fixture
def finished_project(finished_directory, tmp_path):
    """A copy at another path, so that each test also checks that moving a project reruns nothing."""
    return Project.copy(finished_directory / PROJECT_NAME, tmp_path / "moved")


def test_each_stage_target_runs_alone(finished_directory):
    logged_rules = json.loads((finished_directory / "logged_rules.json").read_text())
    earlier_rules = set()
    for target, expected in {
        "fetch": {"fetch_tokenizer", "fetch_weights", "fetch_data"},
        "segments": {"segment"},
        "scores": {"scan"},
        "pairs": {"select", "instruction", "paraphrase", "pick"},
        "mixtures": {"mix"},
        "models": {"reference", "train"},
        "generations": {"items", "prompts", "generate"},
        "all": AFTER_GENERATING,
    }.items():
        assert set(logged_rules[target]) - earlier_rules == expected, target
        earlier_rules |= expected


def test_results_match_an_in_process_run_and_record_provenance(finished_project, built_project):
    cells = finished_project.read_rows("results/table1.parquet")
    assert list(cells[0]) == list(CellRow.__annotations__)
    assert [cell["row"] for cell in cells[::3]] == ["Base", "+ ParaPO", "{it's} $(no)"]
    assert_close(cells[:6], built_project.read_rows("results/table1.parquet"))
    assert all(cell["n"] == 24 and cell["low"] <= cell["value"] <= cell["high"] for cell in cells)
    assert (cells[0]["delta"], cells[0]["value"] > 25, cells[3]["delta"] < 0) == (None, True, True)
    assert finished_project.read_rows("results/final.parquet") == [{"table": "table1"} | cell for cell in cells]
    for name in ("table1.md", "table1.csv", "table1.tex", "report.html"):
        assert "ParaPO" in (finished_project.directory / "results" / name).read_text()
    metadata = files.read_metadata(finished_project.directory / "work/training/parapo.parquet")
    assert (metadata["format_version"], metadata["settings"]["Optimization"]["beta"]) == (1, 0.1)
    assert metadata["inputs"]["mixture"] == [
        files.hash_artifact(finished_project.directory / "work/mixtures/tiny/mined.parquet")
    ]
    assert "trl" in metadata["libraries"]


def test_a_second_run_does_nothing(finished_project):
    assert "Nothing to be done" in finished_project.run()
    assert {path.suffix for path in (finished_project.directory / "work/partial").rglob("*") if path.is_file()} <= {
        ".lock"
    }


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"training": {"beta": 0.2}}, {"train"} | AFTER_TRAINING),
        ({"mining": {"keep": 12}}, {"select"} | AFTER_SELECTING),
        ({"scoring": {"variant": "recall"}}, AFTER_GENERATING),
        ({"paraphrasing": {"min_similarity": -0.9}}, AFTER_SELECTING - {"paraphrase"}),
        (
            {"benchmarks": {"new": {"corpus": "text"}}, "tables": {"table1": {"metrics": ["heldout", "new"]}}},
            {"items", "prompts"} | AFTER_TRAINING,
        ),
        (
            {"training": {"micro_batch_size": 1, "gpus": 2}, "engine": {"batch_tokens": 64}, "site": {"max_gpus": 8}},
            set(),
        ),
    ],
    ids=["beta", "keep", "scoring", "meaning", "benchmark", "hardware"],
)
def test_a_change_reruns_exactly_the_dependent_rules(finished_project, change, expected):
    assert finished_project.edit(**change).get_pending_rules() == expected


def test_a_failed_rerun_does_not_leave_the_old_table_up_to_date(finished_project):
    assert "No segment is left" in finished_project.edit(
        mining={"min_entropy": 1, "threshold": 1, "only_memorized": True}
    ).run(check=False)
    assert finished_project.get_pending_rules() == {"select"} | AFTER_SELECTING


def test_a_crash_at_exit_keeps_the_partial_output_and_the_job_pending(finished_project, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, os, sys\nif '--task' in sys.orig_argv: atexit.register(os._exit, 1)"
    )
    finished_project.edit(paraphrasing={"top_p": 0.8}).run(
        check=False, env={"PYTHONPATH": str(tmp_path), SOCKET_VARIABLE: ""}
    )
    assert list(finished_project.directory.glob("work/partial/paraphrase/mined/*/000000.parquet"))
    assert finished_project.get_pending_rules() == AFTER_SELECTING


def test_a_changed_corpus_or_model_is_detected(finished_project):
    weights = finished_project.directory / "model/model.safetensors"
    original_stat = weights.stat()
    # Older than every output, as a file restored from a backup is.
    os.utime(weights, (1e9, 1e9))
    assert finished_project.get_pending_rules() == {"fetch_weights", "scan", "select"} | AFTER_SELECTING
    os.utime(weights, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    write_jsonl(
        finished_project.directory / "corpus.jsonl", [{"text": text} for text in smoke_project.load_texts()[1:]]
    )
    assert (
        finished_project.get_pending_rules()
        == {"fetch_data", "segment", "scan", "select", "items", "prompts"} | AFTER_SELECTING
    )


def test_deleting_weights_retrains_nothing_even_when_rescoring(finished_project):
    shutil.rmtree(finished_project.directory / "results/models/parapo")
    (finished_project.directory / "results/models/mixed/model.safetensors").unlink()
    assert finished_project.get_pending_rules() == set()
    assert finished_project.edit(scoring={"threshold": 0.9}).get_pending_rules() == AFTER_GENERATING


def test_one_setting_moves_the_large_directories_to_scratch(finished_project, tmp_path):
    finished_project.edit(
        site={"scratch": str(tmp_path / "scratch")}, tables={"table1": {"metrics": ["heldout"]}}
    ).run()
    for directory in ("work", "results/models"):
        assert (finished_project.directory / directory).resolve().parent == tmp_path / "scratch"
    assert finished_project.get_pending_rules("all", "models") == set()


def test_plan_reports_reasons_and_costs(finished_project):
    assert "Nothing to do" in run_parapo("plan", cwd=finished_project.directory)
    output = run_parapo(
        "plan",
        "--local",
        "--detail",
        cwd=finished_project.edit(training={"beta": 0.2}).directory,
        env={"COLUMNS": "160"},
    )
    lines = {tuple(line.split()[:2]): line for line in output.splitlines()}
    assert "settings or files changed" in lines["train", "parapo"]
    assert "input will be rebuilt" in lines["generate", "parapo"]
    assert ("generate", "tiny") not in lines
    assert all(phrase in output for phrase in ("GPU-hours", "Disk:", "Service queries: none", "Basis:", "No problem"))


def test_a_users_rule_can_read_a_named_output_and_templates_are_hidden(project):
    Path("Snakefile").write_text(USER_SNAKEFILE)
    output = project.run("-n", "results/parapo.tar")
    assert "input: results/models/parapo\n" in output
    assert "local: True False, template: False" in output


def test_an_overlong_prompt_is_rejected_before_any_model_runs(project):
    output = project.edit(benchmarks={"heldout": {"corpus": "text", "new_tokens": 2000}}).run(
        "--keep-going", check=False
    )
    assert "of heldout is too long for tiny: it needs 2,017 tokens" in output
    assert not Path("logs/scan").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mining": {"kep": 3}}, "mining.kep: unknown key"),
        ({"corpora": {"text": {"files": ["gone.jsonl"]}}}, "gone.jsonl does not exist"),
        ({"models": {"tiny": {"source": "./gone"}}}, "gone does not exist"),
    ],
)
def test_config_errors_stop_even_a_dry_run_with_no_traceback(project, change, message):
    output = project.edit(**change).run("-n", check=False)
    assert (message in output, "Traceback" in output) == (True, False)


def test_the_papers_config_plans_offline_and_points_to_the_demo(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    output = run_parapo("run", "-n", "--directory", tmp_path, cwd=ROOT, env=variables)
    assert "results/table2.parquet" in output
    assert ("| torch" in output, " transformers\n" in output) == (False, False)
    output = run_parapo("run", "--cores", "1", "--directory", tmp_path, cwd=ROOT, env=variables, check=False)
    assert ("needs GPUs" in output, "make demo" in output, (tmp_path / "work/fetched").exists()) == (True, True, False)


def test_a_rerun_keeps_the_model_and_resumes_after_ctrl_c_and_sigkill(finished_project, monkeypatch):
    monkeypatch.chdir(finished_project.directory)
    weights_path, notes_path = (Path("results/models/parapo", name) for name in ("model.safetensors", "notes.txt"))
    previous_weights = weights_path.read_bytes()
    notes_path.write_text("Reviewed")

    def start_run(checkpoint_minutes):
        finished_project.edit(runs={"parapo": {"epochs": 15, "checkpoint_minutes": checkpoint_minutes}})
        return subprocess.Popen(
            [sys.executable, "-m", "parapo", "run", "--cores", "2", "models"],
            env=os.environ | get_fork_variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def list_checkpoints():
        return [marker.parent.name for marker in Path("work/partial/train").glob("parapo/*/*/whole")]

    interrupted = start_run(checkpoint_minutes=60)
    next(line for line in interrupted.stdout if "of 60 steps" in line)
    os.killpg(interrupted.pid, signal.SIGINT)
    output = interrupted.communicate()[0]
    assert (interrupted.returncode, "Saved a checkpoint" in output, "Traceback" in output) == (130, True, False), output
    (checkpoint,) = list_checkpoints()

    killed = start_run(checkpoint_minutes=0)
    wait_until(lambda: set(list_checkpoints()) - {checkpoint})
    with pytest.raises(UserError, match="still running"), lifecycle.lock_project():
        pass
    killed.kill()
    assert f"Resuming from {checkpoint}\n" in killed.communicate()[0]
    assert weights_path.read_bytes() == previous_weights

    finished_project.edit(runs={"parapo": {"checkpoint_minutes": 60}})
    assert "Resuming from checkpoint" in finished_project.run("models")
    assert len(finished_project.read_rows("work/training/parapo.parquet")) == 60
    assert (weights_path.read_bytes() == previous_weights, notes_path.read_text()) == (False, "Reviewed")


def test_a_failed_rerun_keeps_the_model_but_not_as_up_to_date(finished_project):
    previous_weights = finished_project.load_weights()
    output = finished_project.edit(runs={"parapo": {"learning_rate": 1e30}}).run("results/models/parapo", check=False)
    assert "Training diverged" in output
    assert all(weight.equal(previous_weights[name]) for name, weight in finished_project.load_weights().items())
    assert finished_project.get_pending_rules("results/models/parapo") == {"train"}
