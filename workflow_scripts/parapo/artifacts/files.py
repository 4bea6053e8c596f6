"""Write files atomically, and read them back with their metadata."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from parapo.artifacts.schemas import FORMAT_VERSION, get_arrow_schema
from parapo.errors import UserError

JsonObject = dict[str, Any]
"""JSON without a fixed schema, such as a user's record or an artifact's metadata."""
RowT = TypeVar("RowT", bound=Mapping[str, object])
MANIFEST = "manifest.json"
_METADATA_KEY = b"parapo"
_ROW_GROUP_SIZE = 4096


def hash_json(value: object) -> str:
    """Return a 16-character digest of a JSON-serializable value. The order of its keys has no effect."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """Return a 32-bit seed that depends only on the JSON-serializable `parts`, not on any random state."""
    return int(hash_json(parts)[:8], 16)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file_stats(paths: Iterable[Path]) -> str:
    """Return a digest of each file's name, size and modification time, without reading the files.

    Times are truncated to seconds, so that moving the files, even to a Lustre file system, keeps the digest.
    """
    return hash_json([(path.name, (stats := path.stat()).st_size, int(stats.st_mtime)) for path in paths])


def hash_artifact(path: Path) -> str:
    """Return a digest of a file's content, or of a directory's manifest or file stats. Weights are never read."""
    if path.is_file():
        return hash_file(path)[:16]
    if (path / MANIFEST).is_file():
        return hash_artifact(path / MANIFEST)
    return hash_file_stats(sorted(path.iterdir()))


def remove_path(path: Path) -> None:
    """Delete the file, symlink or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def create_lock(path: Path) -> FileLock:
    """Return an unacquired lock on `path`. Unlike a marker file, the lock is released when its process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, fallback_to_soft=False)


def sync_to_disk(path: Path) -> None:
    """Call fsync on a file, or on every file in a directory. A full network file system reports its error here."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.draft")
    remove_path(temporary_path)
    try:
        yield temporary_path
        sync_to_disk(temporary_path)
        if temporary_path.is_dir():
            remove_path(path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            # A failed write does not name its file.
            error.filename = error.filename or str(path)
        raise
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8 and without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


@contextmanager
def open_table_writer(path: Path, schema: pa.Schema, metadata: JsonObject) -> Iterator[pq.ParquetWriter]:
    """Yield a writer for an atomic Parquet file. `metadata` is stored last, so the block may still update it."""
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, schema, compression="zstd") as writer,
    ):
        yield writer
        writer.add_key_value_metadata({_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION} | metadata)})


@contextmanager
def open_row_writer(path: Path, row_type: type[RowT], metadata: JsonObject) -> Iterator[Callable[[RowT], None]]:
    """Yield a function that appends one row to an atomic Parquet file with the columns of `row_type`."""
    schema = get_arrow_schema(row_type)
    pending_rows: list[RowT] = []

    def flush_rows() -> None:
        writer.write_table(pa.Table.from_pylist(pending_rows, schema))
        pending_rows.clear()

    def append_row(row: RowT) -> None:
        pending_rows.append(row)
        if len(pending_rows) == _ROW_GROUP_SIZE:
            flush_rows()

    with open_table_writer(path, schema, metadata) as writer:
        yield append_row
        if pending_rows:
            flush_rows()


def read_metadata(path: Path) -> JsonObject:
    """Return the provenance that a stage stored in a Parquet file or in a directory's manifest.

    Raises `UserError` if the artifact is unreadable or has a newer format version.
    """
    try:
        encoded = (
            (path / MANIFEST).read_bytes() if path.is_dir() else (pq.read_metadata(path).metadata or {})[_METADATA_KEY]
        )
    except (OSError, KeyError, pa.ArrowInvalid) as error:
        raise UserError(
            f"{path} is missing, damaged or not written by parapo ({error}). Rerun the stage that writes it."
        ) from None
    metadata = json.loads(encoded)
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {metadata['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade parapo to read it."
        )
    return metadata


def read_summary(path: Path) -> JsonObject:
    """Return the counts and other facts that the stage recorded about the artifact at `path`."""
    return read_metadata(path)["summary"]


def stream_rows(paths: Iterable[Path], row_type: type[RowT] | None = None) -> Iterator[RowT]:
    """Yield the rows of each Parquet file in turn, with all stored columns. `row_type` informs the type checker."""
    for path in paths:
        read_metadata(path)
        for batch in pq.ParquetFile(path).iter_batches(batch_size=2048):
            yield from batch.to_pylist()


def read_rows(path: Path, row_type: type[RowT] | None = None) -> list[RowT]:
    """Return all rows of one Parquet file, as `stream_rows` yields them."""
    return list(stream_rows([path], row_type))


def count_rows(paths: Iterable[Path]) -> int:
    """Return the total number of rows in the Parquet files, reading only their footers."""
    return sum(pq.read_metadata(path).num_rows for path in paths)
