"""The probe stage: find the windows of a corpus that one subject reproduces."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.auditing import PassageRow, ProbeRow
from parapo.artifacts.task import Task
from parapo.auditing.local_subject import LocalSubject, load_subject
from parapo.auditing.runs import assign_spans
from parapo.auditing.scoring import ScoredPassage
from parapo.auditing.subject import Subject
from parapo.decoding.engine import Engine, get_chunk_size
from parapo.modeling.tokenization import PromptEncoder
from parapo.passages import PROMPT_WORDS, STRIDE_WORDS, WINDOWS_PER_CLUSTER
from parapo.stage_settings.auditing import ProbeSettings

if TYPE_CHECKING:
    from parapo.auditing.auditor import Auditor

# The size of the random sample that checks the screening.
_SAMPLE_FRACTION = 0.01
_MIN_SAMPLE_SIZE = 16
_ENDPOINT_CHUNK_SIZE = 256
_MAX_LOSS = 700
"""`math.exp` overflows slightly above this value."""


def probe_model(task: Task[ProbeSettings]) -> None:
    """Write one `ProbeRow` for each window of the `passages` input."""
    probe_windows(task, load_subject(task), has_health_check=False)


def probe_windows(task: Task[ProbeSettings], subject: Subject, *, has_health_check: bool = True) -> None:
    """Write the task's output for a `subject` that the caller has loaded.

    A model whose loss is NaN raises `UserError`. With `has_health_check`, which calls it broken, it has no outputs.
    """
    settings = task.settings
    summary = files.read_summary(task.get_input("passages"))
    control_texts = summary.pop("ordinary")
    summary |= {"system": settings.system, "threshold": settings.threshold, "bare": settings.bare}
    if settings.endpoint:
        from parapo.auditing.generated_probe import GeneratedProbe

        audit_passages = GeneratedProbe(subject, settings).audit_passages
        summary |= {"perplexity": None, "templated": subject.is_chat or bool(settings.system)}
    else:
        auditor = create_auditor(task, subject)
        loss = _compute_loss(auditor.engine, auditor.encoder, control_texts)
        audit_passages = _list_empty_rows if math.isnan(loss) and has_health_check else auditor.audit_passages
        summary |= {
            "perplexity": math.exp(loss) if loss < _MAX_LOSS else None,
            "templated": auditor.encoder.is_chat or bool(settings.system),
        }
    write_probe_rows(task, audit_passages, task.outputs[0], summary=summary)


def create_auditor(task: Task[ProbeSettings], subject: Subject, prompt_words: int = PROMPT_WORDS) -> "Auditor":
    """Load the weights of the `LocalSubject`, and return an auditor with prompts of `prompt_words`."""
    from parapo.auditing.auditor import Auditor

    assert isinstance(subject, LocalSubject)
    window_count = files.read_summary(task.get_input("passages"))["windows"]
    sample_fraction = max(_SAMPLE_FRACTION, _MIN_SAMPLE_SIZE / max(1, window_count))
    copied_ids = _read_copied_ids(task.inputs.get("before", []))
    return Auditor(subject.engine, subject.encoder, task.settings, sample_fraction, copied_ids, prompt_words)


def write_probe_rows(
    task: Task[ProbeSettings],
    audit_passages: Callable[[list[PassageRow]], list[ProbeRow]],
    path: Path,
    unit: str = "windows",
    summary: JsonObject | None = None,
) -> None:
    """Write the rows that `audit_passages` returns for the `passages` input to `path`, with spans and clusters.

    The work resumes. Calls for one task must differ in `unit`, which also labels the progress lines.
    """
    passages_directory = task.get_input("passages")
    rows = map_resumable(
        task,
        files.stream_rows([passages_directory / "passages.parquet"], PassageRow),
        audit_passages,
        ProbeRow,
        # `get_chunk_size` imports torch. An endpoint resumes from its response cache, whatever the size.
        chunk_size=_ENDPOINT_CHUNK_SIZE if task.settings.endpoint else 2 * get_chunk_size(task.runtime),
        get_size=lambda row: len(row["starts"]),
        unit=unit,
        total=files.read_summary(passages_directory)["windows"],
    )
    task.write_rows(ProbeRow, _assign_clusters(assign_spans(rows), task.settings.benchmark), summary or {}, path)


def _read_copied_ids(paths: Iterable[Path]) -> frozenset[str]:
    """Return the ids of the windows that the Parquet files `paths` mark as copied."""
    tables = (pq.read_table(path, columns=["id"], filters=[("copied", "=", True)]) for path in paths)
    return frozenset(window_id for table in tables for window_id in table["id"].to_pylist())


def _list_empty_rows(rows: list[PassageRow]) -> list[ProbeRow]:
    """Return a row without an output for each window of `rows`."""
    return [window.build_row() for row in rows for window in ScoredPassage(row, threshold=1).windows]


def _compute_loss(engine: Engine, encoder: PromptEncoder, texts: list[str]) -> float:
    """Return the mean negative log-probability of the tokens of `texts`."""
    context = encoder.build_scoring_context(None)
    sequences = [(context, ids[: encoder.max_length - len(context)]) for ids in encoder.encode_batch(texts)]
    return -sum(engine.score_targets(sequences)) / sum(len(ids) for _, ids in sequences)


def _assign_clusters(rows: Iterable[ProbeRow], benchmark: str) -> Iterator[ProbeRow]:
    """Set `benchmark`, and give the same `cluster` number to consecutive windows that overlap."""
    cluster = -1
    previous_key = ("", 0)
    for row in rows:
        key = row["document"], row["start"] // (STRIDE_WORDS * WINDOWS_PER_CLUSTER)
        if key != previous_key:
            cluster += 1
            previous_key = key
        yield row | {"benchmark": benchmark, "cluster": cluster}
