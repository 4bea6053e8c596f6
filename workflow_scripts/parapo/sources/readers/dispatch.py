"""Read a file with the reader for its format, and then the files that are embedded in it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from parapo.artifacts.files import JsonObject
from parapo.errors import UserError
from parapo.sources.readers import file_types, limits, streams
from parapo.sources.readers.entries import EXCLUDED_REASON, EmbeddedFile, Entry, InputFile, Row, Supplement, Unread
from parapo.sources.readers.read_errors import translate_errors

_MAX_FILE_NAME_LENGTH = 60


@dataclass
class _ExtractionTotal:
    """The bytes that were extracted from one file, at any depth."""

    byte_count: int = 0


def read_entries(
    path: Path, *columns: str, read_all: bool = False, is_excluded: Callable[[str], bool] | None = None
) -> Iterator[Entry]:
    """Yield the rows of a file, and its parts that are not read.

    Rows are expected to have one of `columns`, which locates a table's header. A document is one row, with its text
    under the first column. With `read_all`, a table needs none of `columns`, and supplements are yielded too.
    An archive member or attachment is not read if `is_excluded` accepts its path within the file.
    """
    return _read_file(InputFile(path, str(path), columns, read_all, is_excluded), 0, _ExtractionTotal())


def read_rows(path: Path, *columns: str) -> Iterator[tuple[int, JsonObject]]:
    """Yield the 1-based number and the fields of each row that `read_entries` yields."""
    return ((entry.number, entry.fields) for entry in read_entries(path, *columns) if isinstance(entry, Row))


def _read_file(source: InputFile, depth: int, total: _ExtractionTotal) -> Iterator[Entry]:
    """Yield the entries of `source` and of the files embedded in it, at the nesting level `depth`.

    Attachments and supplements are included only with `source.read_all`. `total` tracks the extracted data.
    """
    row_number = 0
    name_counts: Counter[str] = Counter()
    with translate_errors(source.name, lambda: row_number):
        file_types.check_not_lfs_pointer(source)
        for entry in file_types.select_reader(source)(source):
            if isinstance(entry, EmbeddedFile):
                name_counts[entry.name] += 1
                name = entry.name if name_counts[entry.name] == 1 else f"{entry.name}#{name_counts[entry.name]}"
                if source.is_excluded and source.is_excluded(f"attachment/{name}" if entry.is_attachment else name):
                    yield Unread(name, EXCLUDED_REASON, may_hold_text=False)
                elif not entry.is_attachment:
                    yield from _read_embedded_file(source, entry, name, depth + 1, total)
                elif source.read_all:
                    yield from _read_attachment(source, entry, name, depth + 1, total)
            elif source.read_all or not isinstance(entry, Supplement):
                row_number = entry.number if isinstance(entry, Row) else row_number
                yield entry


def _read_embedded_file(
    container: InputFile, file: EmbeddedFile, name: str, depth: int, total: _ExtractionTotal
) -> Iterator[Entry]:
    """Copy `file` to a temporary directory, and yield its entries with the prefix `name`."""
    full_name = f"{container.name}/{name}"
    if depth > limits.MAX_ARCHIVE_DEPTH:
        raise UserError(f"{full_name} is nested in over {limits.MAX_ARCHIVE_DEPTH} archives. Extract it first.")
    with TemporaryDirectory() as directory:
        # Only the last component is used, so a member's name cannot point outside the directory.
        file_name = PurePosixPath(file.name).name.rstrip(".")[-_MAX_FILE_NAME_LENGTH:]
        path = Path(directory, file_name or "unnamed")
        with path.open("wb") as output:
            for block in streams.read_blocks(file.stream):
                total.byte_count += output.write(block)
                remedy = "Extract the archive first"
                limits.check_size(full_name, "the archive", total.byte_count, limits.MAX_ARCHIVE_BYTES, remedy)
        source = replace(container, path=path, name=full_name)
        if is_excluded := container.is_excluded:
            source = replace(source, is_excluded=lambda member: is_excluded(f"{name}/{member}"))
        for entry in _read_file(source, depth, total):
            if isinstance(entry, Row):
                yield replace(entry, member=f"{name}/{entry.member}".rstrip("/"))
            else:
                yield replace(entry, name=f"{name}/{entry.name}".rstrip("/"))


def _read_attachment(
    container: InputFile, file: EmbeddedFile, name: str, depth: int, total: _ExtractionTotal
) -> Iterator[Entry]:
    """Yield an attachment's rows as supplements. An unreadable one is reported, since users cannot repair it."""
    name = f"attachment/{name}"
    try:
        for entry in _read_embedded_file(container, file, name, depth, total):
            yield Supplement(f"{entry.member}:{entry.number}", entry.fields) if isinstance(entry, Row) else entry
    except UserError as error:
        yield Unread(name, str(error).removeprefix(f"{container.name}/{name}").strip(" :,."), may_hold_text=True)
