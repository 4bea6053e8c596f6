"""Size limits, which readers check before they load the data."""

from parapo.errors import UserError

MAX_DOCUMENT_BYTES = 64 * 2**20
"""For one line, row or text document."""
MAX_FILE_BYTES = 1024 * 2**20
"""For the decompressed size of a file that is not streamed: a JSON array, a binary document or an archive member."""
MAX_ARCHIVE_BYTES = 16 * 2**30
"""For the total decompressed size of the files that are embedded in one file, at any depth."""
MAX_ARCHIVE_DEPTH = 8
MAX_SHEET_CELL_COUNT = 2**25


def check_size(name: str, description: str, byte_count: int, max_bytes: int, remedy: str) -> None:
    """Raise `UserError` if `byte_count`, the size of the part `description` of the file `name`, exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise UserError(f"{name}: {description} is over the limit of {max_bytes // 2**20:,} MiB. {remedy}.")


def check_document_size(name: str, byte_count: int) -> None:
    """Raise `UserError` if `byte_count` is too large for one document of the file `name`."""
    check_size(name, "the document", byte_count, MAX_DOCUMENT_BYTES, "Split it into several files")


def check_row_size(name: str, position: str, byte_count: int) -> None:
    """Raise `UserError` if `byte_count` is too large for the row at `position`, such as "line 3"."""
    check_size(name, position, byte_count, MAX_DOCUMENT_BYTES, "Split it into several rows")


def check_file_size(name: str, byte_count: int) -> None:
    """Raise `UserError` if `byte_count` is too large for a file that is not streamed."""
    remedy = "Split it, or save its rows as a JSONL file outside any archive"
    check_size(name, "the decompressed content", byte_count, MAX_FILE_BYTES, remedy)
