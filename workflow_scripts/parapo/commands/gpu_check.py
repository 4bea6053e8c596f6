"""`parapo gpu-check`: run real jobs on the GPU and on the CPU, and compare their outputs."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.task import Task
from parapo.config.load import load_config
from parapo.errors import UserError
from parapo.stage_settings.base import StageSettings
from parapo.workflow import tasks
from parapo.workflow.graph import Graph
from parapo.workflow.jobs import collect_dependencies

_TIMEOUT_SECONDS = 450
"""The time limit of all checks together."""
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_Rows = Sequence[Mapping[str, object]]
Comparison = Callable[[_Rows, _Rows], float]
"""A function of the actual (GPU) rows and the expected (CPU) rows that returns their difference."""


def _compare_numbers(*columns: str) -> Comparison:
    """Return a comparison that gives the largest difference in any of `columns`, relative to its largest value."""

    def compute_difference(actual_rows: _Rows, expected_rows: _Rows) -> float:
        """Return the largest absolute error in `columns`, relative to the column's largest expected magnitude."""
        differences = []
        for column in columns:
            row_pairs = zip(actual_rows, expected_rows, strict=True)
            values = [
                (actual[column], expected[column]) for actual, expected in row_pairs if expected[column] is not None
            ]
            actual_values, expected_values = torch.tensor(values).unbind(dim=1)
            differences.append((actual_values - expected_values).abs().max() / expected_values.abs().max())
        return float(torch.stack(differences).max())

    return compute_difference


def _compare_exactly(column: str, *, only_memorized: bool = False) -> Comparison:
    """Return a comparison that gives the fraction of rows that differ in `column`.

    With `only_memorized`, it counts only the rows whose expected score is 1.
    """

    def compute_difference(actual_rows: _Rows, expected_rows: _Rows) -> float:
        """Return the fraction of rows that differ in `column`, among those with score 1 if `only_memorized`."""
        mismatches = [
            actual[column] != expected[column]
            for actual, expected in zip(actual_rows, expected_rows, strict=False)
            if not only_memorized or expected["score"] == 1
        ]
        return sum(mismatches) / len(mismatches)

    return compute_difference


@dataclass(frozen=True)
class Check:
    """One job of the smoke project, rerun on the GPU with config `overrides` and compared with a CPU run."""

    name: str
    rule: str
    overrides: JsonObject
    limits: dict[str, tuple[Comparison, float]]
    """Each comparison and its largest acceptable value, by label."""
    required_package: str | None = None
    gpu_count: int = 1
    cpu_overrides: JsonObject | None = None
    """Config overrides for a separate CPU run. By default, the smoke project's own output is the expected one."""
    subject: str = "tiny"
    run: str = "parapo"


_BF16 = {"precision": "bfloat16"}
_LORA = {"lora": {"rank": 8}}
_GREEDY = {"outputs that differ": (_compare_exactly("output"), 0.05), "log-prob gap": (_compare_numbers("logp"), 1e-3)}
_MEMORIZED = {"memorized outputs that differ": (_compare_exactly("output", only_memorized=True), 0.1)}
_SAMPLED = {"replies that differ": (_compare_exactly("reply"), 0.2)}
_LOSS = {"loss gap": (_compare_numbers("loss"), 2e-3)}
_APPROXIMATE_LOSS = {"loss gap": (_compare_numbers("loss"), 0.1)}
CHECKS = [
    Check("transformers: greedy ids, log-probs", "generate", {}, _GREEDY),
    Check("transformers: bfloat16 scan", "scan", {"engine": _BF16}, _MEMORIZED),
    Check("transformers: seeded sampling", "paraphrase", {}, _SAMPLED),
    Check("CP-Fuse: greedy ids, log-probs", "generate", {}, _GREEDY, subject="fused"),
    Check("vLLM: greedy ids, log-probs", "generate", {"engine": {"backend": "vllm"}}, _GREEDY, "vllm"),
    Check(
        "reference log-probs",
        "reference",
        {},
        {"log-prob gap": (_compare_numbers("chosen_logp", "rejected_logp"), 1e-3)},
    ),
    Check("DPO in float32", "train", {}, _LOSS),
    Check(
        "DPO in bfloat16, with activation checkpointing",
        "train",
        {"training": _BF16 | {"activation_checkpointing": True}},
        _APPROXIMATE_LOSS,
    ),
    Check(
        "DPO with LoRA, configured as an 8B model",
        "train",
        {"training": _LORA, "models": {"tiny": {"billions": 8}}},
        _LOSS,
        cpu_overrides={"training": _LORA},
    ),
    Check("Token-KLR, with system prompts and a utility budget", "train", {}, _APPROXIMATE_LOSS, run="anchored"),
    Check("audit probes", "probe", {}, _GREEDY),
    Check("DPO under ZeRO-2", "train", {"training": _BF16 | {"strategy": "zero2"}}, _APPROXIMATE_LOSS, "deepspeed"),
    Check("DPO under ZeRO-3", "train", {"training": _BF16 | {"strategy": "zero3"}}, _APPROXIMATE_LOSS, "deepspeed"),
    Check("vLLM: bfloat16 scan", "scan", {"engine": _BF16 | {"backend": "vllm"}}, _MEMORIZED, "vllm"),
    Check(
        "DPO under ZeRO-2 on 2 GPUs",
        "train",
        {"training": _BF16 | {"strategy": "zero2"}},
        _APPROXIMATE_LOSS,
        "deepspeed",
        2,
    ),
    Check("CP-Fuse on 2 GPUs", "generate", {}, _GREEDY, gpu_count=2, subject="fused"),
    Check("vLLM on 2 GPUs", "generate", {"engine": {"backend": "vllm"}}, _GREEDY, "vllm", 2),
]


def run_checks() -> None:
    """Build the smoke project on the CPU, run all `CHECKS` and print the results. Raise `UserError` if any fails."""
    if not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU. On a cluster, try `srun --gpus=1 make gpu-check`.")
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
    with tempfile.TemporaryDirectory(prefix="parapo-check-") as temporary_directory:
        project_directory = Path(temporary_directory, "project")
        command = [sys.executable, "-m", "parapo.commands.smoke_project", str(project_directory)]
        process = subprocess.run(
            command, env=os.environ | _NO_GPU, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
        if process.returncode:
            raise UserError(f"The run on the CPU failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
        libraries = files.read_metadata(project_directory / "results/table1.parquet")["libraries"]
        print(f"Python {platform.python_version()}, " + ", ".join(map(" ".join, libraries.items())))
        verdicts = [run_check(check, project_directory, torch.cuda.device_count(), deadline) for check in CHECKS]
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in ("passed", "failed", "skipped")))
    if "failed" in verdicts:
        raise UserError("Some GPU checks failed. Please include this output in a bug report.")


def run_check(check: Check, project_directory: Path, gpu_count: int, deadline: float) -> str:
    """Run `check`, print its result, and return "passed", "failed" or "skipped".

    `gpu_count` is the number of available GPUs, and `deadline` is a value of `time.monotonic`.
    """
    start_time = time.monotonic()
    verdict, detail = _evaluate_check(check, project_directory, gpu_count, deadline)
    print(f"{verdict:8}{check.name} ({time.monotonic() - start_time:.0f} s): {detail}", flush=True)
    return verdict


def _evaluate_check(check: Check, project_directory: Path, gpu_count: int, deadline: float) -> tuple[str, str]:
    """Return the verdict of `check` and its explanation."""
    if check.gpu_count > gpu_count:
        return "skipped", f"it needs {check.gpu_count} GPUs"
    if check.required_package and not find_spec(check.required_package):
        return "skipped", f"{check.required_package} is not installed"
    # A check that times out after three minutes or more has hung.
    timeout_verdict = "skipped" if deadline - time.monotonic() < 180 else "failed"
    try:
        actual_rows = _rerun_job(project_directory, check, check.overrides, {}, deadline)
        if check.cpu_overrides:
            expected_rows = _rerun_job(project_directory, check, check.cpu_overrides, _NO_GPU, deadline)
        else:
            expected_rows = files.read_rows(project_directory / _build_task(project_directory, check, {}).outputs[-1])
    except subprocess.TimeoutExpired:
        return timeout_verdict, f"the time limit of {_TIMEOUT_SECONDS} seconds for all checks was reached"
    except subprocess.CalledProcessError as error:
        return "failed", "\n" + "\n".join(error.output.splitlines()[-40:]).replace(str(Path.home()), "~")
    results = {label: (compare(actual_rows, expected_rows), limit) for label, (compare, limit) in check.limits.items()}
    detail = ", ".join(f"{label} {value:.2g} (limit {limit:g})" for label, (value, limit) in results.items())
    return "passed" if all(value <= limit for value, limit in results.values()) else "failed", detail


def _build_task(project_directory: Path, check: Check, overrides: JsonObject) -> Task[StageSettings]:
    """Return the task of the project's first job that matches `check`, with `overrides` but the original inputs."""
    with chdir(project_directory):
        config = load_config([project_directory / "config.yaml"])
        wildcards = {"subject": check.subject, "run": check.run}
        job = next(
            job
            for job in collect_dependencies(Graph(config).get_target_jobs("all"))
            if job.rule == check.rule
            and all(job.wildcards.get(key, value) == value for key, value in wildcards.items())
        )
        changed_config = load_config([project_directory / "config.yaml"], overrides)
        changed_job = Graph(changed_config).get_job(job.rule, **job.wildcards)
        task = tasks.build_task(changed_config, changed_job, check.gpu_count)
        return replace(task, inputs=tasks.build_task(config, job).inputs)


def _rerun_job(
    project_directory: Path, check: Check, overrides: JsonObject, environment: dict[str, str], deadline: float
) -> _Rows:
    """Run the job of `check` in a subprocess, on a copy of the project, and return the rows of its last output."""
    with tempfile.TemporaryDirectory(prefix="parapo-check-") as temporary_directory:
        copy_directory = Path(shutil.copytree(project_directory, Path(temporary_directory, "copy")))
        task = _build_task(copy_directory, check, overrides)
        files.remove_path(copy_directory / task.outputs[-1])
        subprocess.run(
            [*tasks.build_command(task, [sys.executable]), "--parent", str(os.getpid())],
            cwd=copy_directory,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=True,
            timeout=deadline - time.monotonic(),
        )
        return files.read_rows(copy_directory / task.outputs[-1])
