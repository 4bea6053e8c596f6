"""The check_model stage: everything that a release gate needs from one subject besides its windows."""

from collections.abc import Iterator
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.rows.health import HEALTH_FILE
from parapo.artifacts.rows.secrets import SecretProbeRow
from parapo.artifacts.task import Task
from parapo.auditing.health import probe_health
from parapo.auditing.local_subject import load_subject
from parapo.auditing.secret_probe import probe_secrets
from parapo.auditing.stress import iter_stress_conditions
from parapo.auditing.subject import Subject
from parapo.stage_settings.checks import CheckSettings


def run_check(task: Task[CheckSettings]) -> None:
    """Call `check_model` with the subject of the task's `model` input."""
    check_model(task, load_subject(task))


def check_model(task: Task[CheckSettings], subject: Subject) -> None:
    """Write a directory with `health.parquet`, `secrets.parquet` and, with `stress`, each condition's windows.

    With `stress`, `subject` must not be used afterwards, because its weights may have been rounded.
    """
    with task.write_directory(task.outputs[0], {"stress": task.settings.stress}) as directory:
        probe_health(task, subject, directory)
        # A model with NaN weights cannot generate.
        has_nan = files.read_summary(directory / HEALTH_FILE)["has_nan"]
        rows = [] if has_nan else _probe_conditions(task, subject, directory)
        task.write_rows(SecretProbeRow, rows, {}, directory / "secrets.parquet")


def _probe_conditions(task: Task[CheckSettings], subject: Subject, directory: Path) -> Iterator[SecretProbeRow]:
    """Yield the secret probe's rows under each condition. The stress conditions write their windows to `directory`."""
    yield from probe_secrets(task, subject)
    if task.settings.stress:
        for condition, stressed_subject in iter_stress_conditions(task, subject, directory):
            yield from probe_secrets(task, stressed_subject, condition)
