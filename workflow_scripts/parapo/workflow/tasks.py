"""Build the `Task` that a stage function receives, and convert it to and from a job's command line."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, JsonValue, TypeAdapter

from parapo.artifacts.task import Runtime, Task
from parapo.config.schema import Config
from parapo.config.settings import BatchingSettings, Service
from parapo.stage_settings.base import StageSettings
from parapo.workflow import resources
from parapo.workflow.jobs import Job, format_params
from parapo.workflow.stages import STAGES

ModelT = TypeVar("ModelT", bound=BaseModel)
SettingsT = TypeVar("SettingsT", bound=StageSettings)
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
"""Makes glibc reuse freed memory. On a CPU, mapping each large tensor anew costs a sixth of a scan's time."""


class _TaskOption(BaseModel):
    """The value of a job's `--task` option: the parts of a `Task` that are not in the rule's `settings` param."""

    stage: str
    unstored_settings: dict[str, JsonValue] = {}
    inputs: dict[str, list[Path]] = {}
    outputs: list[Path]
    partial_directory: Path
    runtime: Runtime = Runtime()


def build_task(config: Config, job: Job, gpu_count: int = 1) -> Task[StageSettings]:
    """Return the task that runs `job` on `gpu_count` GPUs, or in that many processes if there is no GPU."""
    related_jobs = [job, *(input_job for input_jobs in job.inputs.values() for input_job in input_jobs)]
    runtime = Runtime(
        local_paths={related.outputs[0]: related.local_paths for related in related_jobs if related.local_paths},
        plugin_files=job.plugin_files,
        data_dir=Path(config.data_dir) if config.data_dir else None,
        gpus=gpu_count,
        batching=config.engine.select_fields(BatchingSettings),
    )
    if job.stage.uses_gpu:
        runtime.execution = resources.resolve_execution(config, job, gpu_count)
        runtime.oom_count = resources.count_oom_failures(job)
        runtime.needs_gpu = resources.is_gpu_required(config, job)
    if isinstance(job.service, Service):
        runtime.service = job.service
    else:
        runtime.index = job.service
    return Task(
        stage=job.rule,
        version=job.stage.version,
        settings=job.task_settings,
        inputs={role: list(map(Path, paths)) for role, paths in job.input_paths.items()},
        outputs=list(map(Path, job.outputs)),
        partial_directory=job.partial_directory,
        runtime=runtime,
    )


def build_standalone_task(
    stage_name: str,
    settings: SettingsT,
    inputs: dict[str, list[Path]],
    output: Path,
    partial_directory: Path,
    runtime: Runtime | None = None,
) -> Task[SettingsT]:
    """Return a task of the stage `stage_name` with explicit paths, for a command that has no config or graph."""
    return Task(
        stage=stage_name,
        version=STAGES[stage_name].version,
        settings=settings,
        inputs=inputs,
        outputs=[output],
        partial_directory=partial_directory,
        runtime=runtime or Runtime(),
    )


def build_command(task: Task[StageSettings], python: Sequence[str]) -> list[str]:
    """Return the command line that runs `task`. `python` is the command that starts the interpreter."""
    return [*build_command_prefix(task, python), "--settings", format_params(task.settings, task.version)]


def build_command_prefix(task: Task[StageSettings], python: Sequence[str]) -> list[str]:
    """Return `build_command` without `--settings`, which a rule passes as a separate param to trigger reruns."""
    runtime = task.runtime
    command = list(python)
    if STAGES[task.stage].distributed and (runtime.gpus > 1 or runtime.execution.strategy != "ddp"):
        command += ["-m", "parapo.workflow.torchrun", f"--nproc-per-node={runtime.gpus}", "--rdzv-backend=c10d"]
        # Port 0 selects a free port, so two jobs on one node do not collide.
        command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        # On SIGINT, torchrun would kill the workers while they save a checkpoint.
        command.append("--signals-to-handle=SIGTERM,SIGHUP,SIGQUIT")
    if not runtime.needs_gpu:
        command = ["env", *map("=".join, ALLOCATOR_VARIABLES.items()), *command]
    option = _TaskOption(
        stage=task.stage,
        unstored_settings=task.settings.dump_unstored(),
        inputs=task.inputs,
        outputs=task.outputs,
        partial_directory=task.partial_directory,
        runtime=runtime,
    )
    return [*command, "-m", "parapo", "job", "--task", option.model_dump_json(exclude_defaults=True)]


def parse_task(task_json: str, settings_json: str) -> Task[StageSettings]:
    """Return the task that `build_command` encoded as the values of `--task` and `--settings`."""
    option = _TaskOption.model_validate(json.loads(task_json))
    stored_settings = json.loads(settings_json)
    version = stored_settings.pop("version")
    adapter = TypeAdapter[StageSettings](STAGES[option.stage].settings_type)  # type: ignore[arg-type]
    settings = adapter.validate_python(stored_settings | option.unstored_settings)
    return Task(
        stage=option.stage,
        version=version,
        settings=_restore_integers(settings, stored_settings),
        inputs=option.inputs,
        outputs=option.outputs,
        partial_directory=option.partial_directory,
        runtime=option.runtime,
    )


def _restore_integers(model: ModelT, stored_values: dict[str, JsonValue]) -> ModelT:
    """Return `model` with the integers of `stored_values` that validation converted to floats.

    Otherwise a stored `16` would become `16.0`, and change the digest that locates the job's unfinished work.
    """
    updates: dict[str, object] = {}
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        stored_value = stored_values.get(field.alias or name)
        if isinstance(value, BaseModel) and isinstance(stored_value, dict):
            updates[name] = _restore_integers(value, stored_value)
        elif isinstance(value, float) and isinstance(stored_value, int):
            updates[name] = stored_value
    return model.model_copy(update=updates)
