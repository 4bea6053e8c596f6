"""Keep finished work across failures: chunks for long stages, and a checkpoint directory for training."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from parapo.artifacts import files
from parapo.artifacts.files import RowT
from parapo.artifacts.progress import Progress
from parapo.artifacts.schemas import get_arrow_schema
from parapo.artifacts.task import T, Task, batch_by_size, log
from parapo.errors import TimeLimitReached
from parapo.stage_settings.base import StageSettings

time_limit_event = threading.Event()
"""Set when the scheduler warns that the job is near its time limit."""


def get_resume_directory(task: Task[StageSettings], *layout: object) -> Path:
    """Create and return the directory for `task`'s unfinished work.

    Its name is a digest of the task's identity and `layout`, the JSON values that say how the work is divided.
    """
    directory = task.partial_directory / files.hash_json([task.identity, layout])
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_resumable_chunks(
    task: Task[StageSettings],
    items: Iterable[T],
    process_chunk: Callable[[list[T]], Sequence[RowT]],
    row_type: type[RowT],
    *,
    chunk_size: int,
    unit: str,
    total: int | None = None,
    get_size: Callable[[T], int] = lambda _: 1,
) -> Iterator[Path]:
    """Yield one Parquet file for each chunk of `items`, calling `process_chunk` only where no file is saved yet.

    `chunk_size`, `total` and `get_size` count in `unit`, which labels the progress lines and is part of the resume
    directory's digest. Raises `TimeLimitReached` between chunks once `time_limit_event` is set.
    """
    directory = get_resume_directory(task, unit, chunk_size)
    schema = get_arrow_schema(row_type)
    progress = Progress(unit, total)
    for chunk_index, chunk in enumerate(batch_by_size(items, get_size, chunk_size)):
        path = directory / f"{chunk_index:06}.parquet"
        if path.exists():
            progress.completed_count += sum(map(get_size, chunk))
            log.info("Reusing chunk %d of %s", chunk_index, unit)
        else:
            # Each attempt processes at least one chunk, so a requeued job always advances.
            if progress.timed_count and time_limit_event.is_set():
                raise TimeLimitReached
            with files.open_table_writer(path, schema, {}) as writer:
                writer.write_table(pa.Table.from_pylist(process_chunk(chunk), schema))
            progress.advance(sum(map(get_size, chunk)))
        yield path


def map_resumable(
    task: Task[StageSettings],
    items: Iterable[T],
    process_chunk: Callable[[list[T]], Sequence[RowT]],
    row_type: type[RowT],
    *,
    chunk_size: int,
    unit: str,
    total: int | None = None,
    get_size: Callable[[T], int] = lambda _: 1,
) -> Iterator[RowT]:
    """Yield the rows that `process_chunk` returns for `items`, saving them as `write_resumable_chunks` does."""
    paths = write_resumable_chunks(
        task, items, process_chunk, row_type, chunk_size=chunk_size, unit=unit, total=total, get_size=get_size
    )
    return files.stream_rows(paths, row_type)
