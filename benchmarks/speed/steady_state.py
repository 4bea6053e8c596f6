"""Compare the scan and DPO with their baselines in steady state: without loading, warming up or saving."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import baselines
import torch
from cases import Result, StageBenchmarks, print_note, time_call, time_largest_batch
from operator_profile import profile_by_category
from parapo.artifacts import files
from parapo.artifacts.rows.pairs import MixtureRow
from parapo.workflow.runner import execute_task
from parapo.workflow.tasks import build_task
from torch.nn.modules.module import register_module_forward_pre_hook

_WARMUP_STEPS = 2
_TIMED_STEPS = 4


def read_clock():
    """Return `time.perf_counter()` after the GPU has finished its queued work."""
    if baselines.DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_after_loading(function):
    """Return the seconds from the first forward pass in `function()` to its end, and its result."""
    start_times = []

    def record_start(*_):
        start_times.append(read_clock())
        hook.remove()

    with register_module_forward_pre_hook(record_start) as hook:
        result = function()
    return read_clock() - start_times[0], result


def time_updates(trainer):
    """Run `trainer`, and return the seconds of its updates after `_WARMUP_STEPS`, and each update's loss."""
    from transformers import TrainerCallback

    end_times = []

    class ClockCallback(TrainerCallback):
        def on_step_end(self, *_, **__):
            end_times.append(read_clock())

    trainer.add_callback(ClockCallback)
    trainer.train()
    losses = [step["loss"] for step in trainer.state.log_history if "loss" in step]
    return end_times[-1] - end_times[_WARMUP_STEPS - 1], losses


def profile_training(trainer):
    """Return `profile_by_category` of all of `trainer`'s updates."""
    return profile_by_category(lambda: time_call(trainer.train)[0])


class SteadyStateBenchmarks(StageBenchmarks):
    """`StageBenchmarks` with the stages that exclude fixed costs."""

    def compare_steady_scan(self):
        """Compare the scan with `generate`, both from the first forward pass to the last score."""
        job = self.graph.get_job("scan", corpus="text", model="model", shard="000")
        # This first run builds the inputs and compiles the kernels.
        _, path = self._time_jobs(job, can_profile=False)

        def time_scan():
            files.remove_path(job.partial_directory)
            return time_after_loading(partial(execute_task, build_task(self.config, job)))[0]

        _, seconds = time_call(time_scan)
        rows = files.read_rows(path)
        _, (baseline_seconds, scores) = time_largest_batch(
            lambda batch_size: time_after_loading(partial(self._scan_with_generate, rows, batch_size)), self.batch_size
        )
        yield self._build_scan_result("Scan, steady state", seconds, baseline_seconds, rows, scores)
        if self.should_profile:
            print_note(f"Profile, with loading: {profile_by_category(lambda: time_call(time_scan)[0])}")

    def compare_steady_dpo(self):
        """Compare DPO's updates with TRL's. Both read stored reference log-probabilities."""
        yield self._compare_updates("plain", "DPO")
        yield self._compare_updates("mixed", "DPO on Sys Mix")

    def _build_update_task(self, run):
        """Return the train task of `run`, limited to whole batches of rows and to the warm-up and timed steps."""
        job = self.graph.get_job("train", run=run)
        task = build_task(self.config, job)
        if not task.get_input("reference").exists():
            self._time_jobs(*job.inputs["reference"], can_profile=False)
        rows = files.read_rows(task.get_input("mixture"))
        task.inputs["mixture"] = [Path("whole-batches.parquet")]
        with files.open_row_writer(task.get_input("mixture"), MixtureRow, {}) as append_row:
            for row in rows[len(rows) % task.settings.optimizer.batch_size :]:
                append_row(row)
        limits = task.settings.limits.model_copy(update={"steps": _WARMUP_STEPS + _TIMED_STEPS})
        return replace(task, settings=task.settings.model_copy(update={"limits": limits}))

    def _compare_updates(self, run, label):
        from parapo.training.train import build_trainer

        task = self._build_update_task(run)
        training = self.config.get_training_config(run)
        rows = self._read_training_rows(task.get_input("mixture"), training, task.settings.limits.steps)
        fastest_options = baselines.get_fastest_trl_options(rows, training.batch_size)

        def time_parapo():
            return time_updates(build_trainer(task, Path("trainer")))

        def time_trl(micro_batch_size):
            options = fastest_options | {"micro_batch_size": micro_batch_size}
            # TRL hashes every weight to name its cache file, which is slow and not part of an update.
            with patch("trl.trainer.dpo_trainer.hash_module", return_value=run):
                trainer = baselines.build_dpo_trainer(self.model_directory, rows, "baseline", training, **options)
            return time_updates(trainer)

        _, (seconds, losses) = time_call(time_parapo)
        if self.should_profile:
            print_note(f"Profile of all updates: {profile_training(build_trainer(task, Path('trainer')))}")
        # The estimated micro-batch for a GPU is conservative, so twice as many rows are tried first.
        max_rows = fastest_options["micro_batch_size"] * (2 if baselines.DEVICE == "cuda" else 1)
        _, (baseline_seconds, baseline_losses) = time_largest_batch(time_trl, min(max_rows, training.batch_size))
        difference = max(abs(loss - other) for loss, other in zip(losses, baseline_losses, strict=True))
        timed_rows = rows[_WARMUP_STEPS * training.batch_size :]
        return Result(
            f"{label}, steady state, TRL's best flags",
            1000 * seconds / _TIMED_STEPS,
            1000 * baseline_seconds / _TIMED_STEPS,
            f"each loss within {difference:.3f}, of {min(losses):.2f} to {max(losses):.2f}",
            difference < 0.05,
            1000 * self._count_update_flops(timed_rows, training) / _TIMED_STEPS,
            "ms per update",
        )

    def _count_update_flops(self, rows, training):
        """Return the operations of the frozen or trained matrices on `rows`, with each context counted once."""
        body_size, head_size = self._count_matrix_parameters()
        context_tokens = sum(len(row["context_ids"]) for row in rows)
        scored_tokens = sum(len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in rows)
        # The last token of a sequence is never an input, and the context's last token is one for both sides.
        input_tokens = context_tokens + scored_tokens - len(rows)
        return (4 if training.lora else 6) * (input_tokens * body_size + scored_tokens * head_size)
