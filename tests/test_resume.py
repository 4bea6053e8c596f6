"""Resuming stages after a full disk, a time limit warning or a kill."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from parapo.artifacts import files, resume
from parapo.corpus import windows
from parapo.errors import TimeLimitReached, UserError
from parapo.training.trainer import PairTrainer, find_last_checkpoint
from parapo.workflow import runner
from support import get_fork_variables, wait_until

TRAINING_LOG = "work/training/parapo.parquet"


def read_output_rows(task):
    path = task.outputs[0]
    return list(files.stream_rows(sorted(path.glob("*.parquet")) if path.is_dir() else [path]))


@pytest.fixture
def disk(monkeypatch):
    """A fake disk that counts saved chunks, and raises ENOSPC once `capacity` of them are saved."""

    class Disk:
        capacity = None
        chunk_count = 0

    sync_to_disk = files.sync_to_disk

    def sync_or_fail(path):
        if Disk.chunk_count == Disk.capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        Disk.chunk_count += "partial" in path.parts
        sync_to_disk(path)

    monkeypatch.setattr(files, "sync_to_disk", sync_or_fail)
    monkeypatch.setattr(windows, "_BATCH_CHARACTERS", 8000)
    return Disk


@pytest.mark.parametrize("rule", ["segment", "scan", "paraphrase", "reference", "generate"])
def test_each_long_stage_resumes_after_a_full_disk(built_project, disk, rule):
    task = built_project.edit(engine={"chunk_rows": 4}).build_task(rule)
    built_project.execute(task)
    expected = read_output_rows(task)
    total = disk.chunk_count
    files.remove_path(task.outputs[0])
    disk.chunk_count = 0
    disk.capacity = 2
    with pytest.raises(OSError, match="No space"):
        built_project.execute(task)
    assert not task.outputs[0].exists()
    disk.capacity = None
    built_project.execute(task)
    assert (read_output_rows(task), disk.chunk_count) == (expected, total)


@pytest.mark.parametrize("change", ["settings", "input", "chunk size"])
def test_chunks_are_not_reused_after_a_change(built_project, disk, change):
    disk.capacity = 2
    with pytest.raises(OSError, match="No space"):
        built_project.execute(built_project.edit(engine={"chunk_rows": 4}).build_task("paraphrase"))
    disk.capacity = None
    if change == "input":
        built_project.execute(built_project.edit(mining={"threshold": 0.6}).build_task("select"))
    built_project.edit(
        **{"settings": {"paraphrasing": {"top_p": 0.8}}, "chunk size": {"engine": {"chunk_rows": 5}}}.get(change, {})
    )
    built_project.execute(built_project.build_task("paraphrase"))
    assert disk.chunk_count == 2 + 4


def test_stage_saves_a_chunk_before_it_stops_at_the_time_limit(built_project, disk):
    task = built_project.edit(engine={"chunk_rows": 4}).build_task("scan")
    resume.time_limit_event.set()
    try:
        for expected in (1, 2):
            with pytest.raises(TimeLimitReached):
                built_project.execute(task)
            assert disk.chunk_count == expected
    finally:
        resume.time_limit_event.clear()


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_training_resumed_in_its_second_epoch_equals_an_uninterrupted_run(built_project, monkeypatch, lora):
    task = built_project.edit(training={"checkpoint_minutes": 0, "lora": lora}).build_task("train")
    built_project.execute(task)
    log = built_project.read_rows(TRAINING_LOG)
    weights = built_project.load_weights()
    save = PairTrainer._save_rng_state
    saved_steps = []

    def save_or_fail_at_step_7(self, output_directory):
        saved_steps.append(self.state.global_step)
        if saved_steps == list(range(1, 8)):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(self, output_directory)

    monkeypatch.setattr(PairTrainer, "_save_rng_state", save_or_fail_at_step_7)
    with pytest.raises(OSError, match="No space"):
        built_project.execute(task)
    assert sorted(path.name for path in task.partial_directory.glob("*/checkpoint-*")) == [
        "checkpoint-6",
        "checkpoint-7",
    ]
    built_project.execute(task)
    assert saved_steps == [*range(1, 8), 7]
    assert built_project.read_rows(TRAINING_LOG) == log
    torch.testing.assert_close(built_project.load_weights(), weights, atol=1e-6, rtol=0)


def test_training_resumes_after_a_time_limit_warning_and_sigkill(built_project):
    task = built_project.edit(training={"epochs": 25}).build_task("train")
    built_project.execute(task)
    weights = built_project.load_weights()
    files.remove_path(Path("results"))

    def get_saved_step():
        checkpoint = next(filter(None, map(find_last_checkpoint, task.partial_directory.glob("*"))), None)
        return int(checkpoint.name.split("-")[1]) if checkpoint else 0

    warned = built_project.launch(task, env={"SLURM_JOB_ID": ""})
    next(line for line in warned.stdout if "3 of 100 steps" in line)
    warned.send_signal(signal.SIGUSR1)
    assert "progress is saved" in warned.communicate()[0]
    first_step = get_saved_step()
    assert (warned.returncode, first_step >= 3) == (75, True)

    killed = built_project.launch(
        built_project.edit(training={"checkpoint_minutes": 0}).build_task("train"), env=get_fork_variables()
    )
    wait_until(lambda: get_saved_step() > first_step + 2)
    killed.kill()
    assert f"Resuming from checkpoint-{first_step}" in killed.communicate()[0]
    built_project.execute(task)
    torch.testing.assert_close(built_project.load_weights(), weights, atol=1e-6, rtol=0)


def test_time_limit_signal_does_not_kill_child_processes():
    script = """
import os, signal, subprocess, time
from parapo.artifacts import resume
from parapo.workflow import runner
runner.install_time_limit_handler()
child = subprocess.Popen(["sleep", "0.3"])
for pid in (child.pid, os.getpid()):
    os.kill(pid, signal.SIGUSR1)
print(child.wait(), resume.time_limit_event.is_set())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 True\n"


def test_rerunning_a_finished_train_stage_does_not_retrain(built_project):
    files.remove_path(Path("results"))
    task = built_project.build_task("train")
    runner.execute_task(task)
    weights = built_project.load_weights()
    assert not list(task.partial_directory.glob("*/checkpoint-*"))
    files.remove_path(Path("results"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(PairTrainer, "_collate")
        runner.execute_task(task)
    torch.testing.assert_close(built_project.load_weights(), weights, atol=0, rtol=0)


def test_newer_format_version_is_rejected(built_project):
    path = Path("newer.parquet")
    with files.open_table_writer(path, files.pq.read_schema(TRAINING_LOG), {"format_version": 2}):
        pass
    with pytest.raises(UserError, match="Upgrade parapo"):
        files.read_rows(path)
