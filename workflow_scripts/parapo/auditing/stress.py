"""The stress conditions: whether copying returns with a long prefix, with sampling, or with 4-bit weights."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from parapo.artifacts.progress import log_activity
from parapo.artifacts.rows.auditing import PassageRow, ProbeRow
from parapo.artifacts.task import Task, log
from parapo.auditing.generated_probe import GeneratedProbe
from parapo.auditing.probe import create_auditor, write_probe_rows
from parapo.auditing.scoring import ScoredPassage
from parapo.auditing.secret_prompts import Condition
from parapo.auditing.subject import Subject
from parapo.stage_settings.auditing import ProbeSettings

if TYPE_CHECKING:
    from parapo.auditing.local_subject import LocalSubject

LONG_PROMPT_WORDS = 400
SAMPLING = Condition("sampling", temperature=1.0, sample_count=8)
_ROUNDING = Condition("4-bit")
_MIN_SAMPLED_AGREEMENT = 0.5
_MIN_SAMPLED_LOGP = -32.0
"""A local model samples from a window if its agreement or its reference's log-probability reaches one of these."""
_AuditPassages = Callable[[list[PassageRow]], list[ProbeRow]]


def iter_stress_conditions(
    task: Task[ProbeSettings], subject: Subject, directory: Path
) -> Iterator[tuple[Condition, Subject]]:
    """Write each condition's windows to `directory`, and yield the conditions under which to probe the secrets.

    The long prefix is not yielded, because a secret is always probed with one. The last condition rounds the weights
    of a local `subject` in place.
    """

    def write_windows(name: str, audit_passages: _AuditPassages) -> None:
        """Write the windows of the condition `name`."""
        log_activity(f"Stress condition: {name}")
        write_probe_rows(task, audit_passages, directory / f"{name}.parquet", f"windows ({name})")

    sampler = GeneratedProbe(
        subject, task.settings, temperature=SAMPLING.temperature, sample_count=SAMPLING.sample_count
    )
    if task.settings.endpoint:
        write_windows("long-prefix", GeneratedProbe(subject, task.settings, LONG_PROMPT_WORDS).audit_passages)
        write_windows(SAMPLING.name, sampler.audit_passages)
        yield SAMPLING, subject
        return
    from parapo.auditing import quantization

    write_windows("long-prefix", create_auditor(task, subject, LONG_PROMPT_WORDS).audit_passages)
    audit_passages = create_auditor(task, subject).audit_passages
    write_windows(SAMPLING.name, partial(_sample_plausible_windows, sampler, audit_passages))
    yield SAMPLING, subject
    model = cast("LocalSubject", subject).engine.model
    if quantization.is_quantized(model):
        log.info("The 4-bit condition is not measured, because %s is already quantized", task.settings.model)
        return
    quantization.round_model(model)
    write_windows(_ROUNDING.name, audit_passages)
    yield _ROUNDING, subject


def _sample_plausible_windows(
    sampler: GeneratedProbe, audit_greedily: _AuditPassages, rows: list[PassageRow]
) -> list[ProbeRow]:
    """Return a row for each window of `rows`, with samples only where teacher forcing makes a copy plausible."""
    windows = [window for row in rows for window in ScoredPassage(row, sampler.settings.threshold).windows]
    sampler.probe_windows(
        [window for window, result in zip(windows, audit_greedily(rows), strict=True) if _is_plausible(result)]
    )
    return [window.build_row() for window in windows]


def _is_plausible(result: ProbeRow) -> bool:
    """Return whether sampling might copy the window whose greedy `result` is given."""
    assert result["agreement"] is not None and result["logp"] is not None
    return result["copied"] or result["agreement"] >= _MIN_SAMPLED_AGREEMENT or result["logp"] >= _MIN_SAMPLED_LOGP
