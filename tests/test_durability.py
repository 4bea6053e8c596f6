"""Reruns, interrupts and a full disk lose no model, input or file of the user."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from parapo.artifacts import files, interrupts
from parapo.commands import demo
from parapo.errors import UserError, exit_on_expected_error
from parapo.training import model_directory
from parapo.workflow import lifecycle, overwrites, slurm
from safetensors.torch import save_file

MODEL_PATH = Path("results/models/parapo")
PREVIOUS_FILES = ["model-00001-of-00002.safetensors", "chat_template.jinja", "adapter/adapter_model.safetensors"]
USER_FILES = dict.fromkeys(["notes.txt", ".git/HEAD", "model-backup.safetensors", "adapter/notes.txt"], "user")


def write_tree(directory, texts_by_name):
    for name, text in texts_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != files.MANIFEST)
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def write_model(directory, names, text, *, lists_files=True):
    with model_directory.replace_model_directory(directory) as temporary_path:
        manifest = {"format_version": 1} | ({"files": names} if lists_files else {})
        write_tree(temporary_path, dict.fromkeys(names, text) | {files.MANIFEST: json.dumps(manifest)})


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("lists_files", [True, False], ids=["current manifest", "released manifest"])
def test_a_new_model_has_the_users_files_and_none_of_the_previous_models(tmp_path, lists_files):
    directory = tmp_path / "run"
    write_model(directory, PREVIOUS_FILES, "previous", lists_files=lists_files)
    write_tree(directory, USER_FILES | {"LICENSE": "user"})
    write_model(directory, ["model.safetensors", "LICENSE"], "new")
    assert read_tree(directory) == USER_FILES | {"model.safetensors": "new", "LICENSE": "new", "LICENSE.user": "user"}
    assert list(tmp_path.iterdir()) == [directory]
    model_directory.copy_model_directory(directory, tmp_path / "copy")
    assert read_tree(tmp_path / "copy") == {"model.safetensors": "new", "LICENSE": "new"}


def test_unlisted_weights_are_kept_but_cannot_be_loaded_instead_of_the_new_model(tmp_path):
    write_tree(tmp_path / "run", {"model.safetensors": "user"})
    write_model(tmp_path / "run", PREVIOUS_FILES[:1], "new")
    assert read_tree(tmp_path / "run") == {PREVIOUS_FILES[0]: "new", "model.safetensors.user": "user"}


def test_a_replacement_that_is_killed_at_any_file_operation_loses_nothing(tmp_path, monkeypatch):
    remaining_operations = 0

    def limit_operations(operation):
        def run_or_fail(*arguments, **options):
            nonlocal remaining_operations
            remaining_operations -= 1
            if remaining_operations < 0:
                raise SystemExit
            return operation(*arguments, **options)

        return run_or_fail

    expected = [USER_FILES | dict.fromkeys(PREVIOUS_FILES, "previous"), USER_FILES | {"model.safetensors": "new"}]
    outcomes = set()
    for operation_count in range(20):
        directory = tmp_path / str(operation_count)
        write_model(directory, PREVIOUS_FILES, "previous")
        write_tree(directory, USER_FILES)
        remaining_operations = operation_count
        with monkeypatch.context() as patch, suppress(SystemExit):
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, limit_operations(getattr(os, name)))
            write_model(directory, ["model.safetensors"], "new")
        model_directory.finish_replacement(directory)
        outcomes.add(expected.index(read_tree(directory)))
    assert (outcomes, remaining_operations >= 0) == ({0, 1}, True)


@pytest.mark.parametrize(
    ("source", "target", "change"),
    [
        ("model", "results/models/parapo", {"models": {"tiny": {"source": "./results/models/parapo"}}}),
        ("model", "results/models/parapo/base", {"models": {"unused": {"source": "./results/models/parapo/base"}}}),
        ("corpus.jsonl", "results/table1.csv", {"corpora": {"text": {"files": ["results/*.csv"]}}}),
        ("corpus.jsonl", "work/segments/text/tiny/a.jsonl", {"corpora": {"text": {"files": ["link"]}}}),
        ("corpus.jsonl", "work/partial/a.jsonl", {"preferences": {"unused": {"files": ["link"]}}}),
        ("corpus.jsonl", "work/a.jsonl", {"corpora": {"text": {"files": ["work"]}}}),
    ],
)
def test_an_input_in_a_path_that_the_workflow_writes_is_refused(project, source, target, change):
    Path(target).parent.mkdir(parents=True)
    (shutil.copytree if source == "model" else shutil.copy)(source, target)
    Path("link").symlink_to(target)
    project.edit(**change)
    (message,) = overwrites.find_overwritten_inputs(project.graph.config, project.list_jobs())
    assert message.startswith(next(iter(change)))


def test_an_input_beside_the_outputs_or_from_a_finished_run_is_accepted(built_project):
    shutil.copy("corpus.jsonl", "results")
    built_project.edit(
        models={"trained": {"source": f"./{MODEL_PATH}"}}, corpora={"text": {"files": ["results/corpus.jsonl"]}}
    )
    planned_jobs = [job for job in built_project.list_jobs() if job.rule != "train"]
    assert not list(overwrites.find_overwritten_inputs(built_project.graph.config, planned_jobs))


@pytest.mark.parametrize("name", ["results/report.html", "results/models/parapo/config.json"])
def test_the_demo_refuses_to_replace_a_users_file(tmp_path, name):
    write_tree(tmp_path, {name: "user"})
    with pytest.raises(UserError, match="The demo would replace"):
        demo.run_demo(tmp_path)
    assert read_tree(tmp_path) == {name: "user"}


def test_a_run_waits_for_the_slurm_jobs_of_a_killed_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    replies = [[], ["7"], ["7"]]
    monkeypatch.setattr(slurm, "list_active_jobs", replies.pop)
    monkeypatch.setattr(lifecycle.time, "sleep", lambda _: None)
    with lifecycle.lock_project():
        assert (replies, capsys.readouterr().out.count("Waiting for jobs")) == ([], 1)


@pytest.mark.parametrize(("signal_count", "expected_has_saved"), [(1, True), (2, False)])
def test_only_the_first_interrupt_is_deferred(signal_count, expected_has_saved):
    has_saved = False
    with pytest.raises(KeyboardInterrupt), interrupts.defer_interrupt():
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGINT)
        has_saved = True
    interrupts.interrupt_event.clear()
    assert has_saved == expected_has_saved


@pytest.mark.parametrize(
    "write_values",
    [
        torch.save,
        lambda values, path: save_file({"values": values}, path),
        lambda values, path: pq.write_table(pa.table({"values": values.numpy()}), path),
        lambda values, path: np.save(path, values.numpy()),
        lambda values, path: files.write_text(path, str(values.tolist())),
    ],
    ids=["torch", "safetensors", "pyarrow", "numpy", "text"],
)
def test_a_full_disk_is_a_one_line_error(tmp_path, write_values):
    expected = r"^Error: Cannot write .*Free disk space, then repeat the command\.$"
    with pytest.raises(SystemExit, match=expected), exit_on_expected_error(), limit_file_size(10_000):
        write_values(torch.randn(10_000), tmp_path / "values")


def test_other_errors_keep_their_traceback():
    with pytest.raises(RuntimeError), exit_on_expected_error():
        torch.zeros(2) + torch.zeros(3)


def test_an_edited_card_or_config_survives_the_report_and_a_rerun(built_project):
    card_path, config_path = (Path(MODEL_PATH, name) for name in ("README.md", "generation_config.json"))
    edited_card = card_path.read_text().replace("# Model card", "# Our model")
    card_path.write_text(edited_card)
    config_path.write_text('{"temperature": 0.3}')
    built_project.execute(built_project.build_task("report"))
    assert card_path.read_text() == edited_card
    built_project.execute(built_project.edit(training={"beta": 0.2}).build_task("train"))
    kept_files = {path.name: path.read_text() for path in Path(MODEL_PATH).glob("*.user")}
    assert kept_files == {"README.md.user": edited_card, "generation_config.json.user": '{"temperature": 0.3}'}
    built_project.execute(built_project.edit(training={"beta": 0.3}).build_task("train"))
    assert {path.name for path in Path(MODEL_PATH).glob("*.user")} == kept_files.keys()


def test_a_workflow_audit_follows_the_weights_content_and_hidden_files(project):
    write_tree(Path("texts"), {"a.txt": "Some text."})
    project.edit(corpora={"texts": {"files": ["texts"]}}, benchmarks={"audit": {"kind": "audit", "corpus": "texts"}})

    def read_params():
        graph = project.graph
        jobs = graph.get_job("fetch_weights", model="tiny"), graph.get_data_job("corpora", "texts")
        return [job.params for job in jobs]

    weights_path = Path("model/model.safetensors")
    weights, stats = weights_path.read_bytes(), weights_path.stat()
    original_params = read_params()
    for content, is_changed in ((weights[:-1] + bytes([weights[-1] ^ 1]), True), (weights, False)):
        weights_path.write_bytes(content)
        os.utime(weights_path, ns=(stats.st_atime_ns, stats.st_mtime_ns))
        assert (read_params()[0] != original_params[0]) == is_changed
    Path("texts/.secret").write_text("More text.")
    assert read_params()[1] != original_params[1]
