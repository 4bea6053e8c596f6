"""Open a file as a decompressed stream of bytes or of text."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TextIO

import pyarrow as pa

from parapo.sources.readers import limits
from parapo.sources.readers.encoding import transcode_blocks
from parapo.sources.readers.entries import InputFile

BLOCK_BYTES = 2**16
_COMPRESSION = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".xz": "xz",
    ".lzma": "xz",
}


class _BlockStream(io.RawIOBase):
    """A readable stream of the concatenated `blocks`."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._current_block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        """Copy the next bytes of the blocks into `buffer`, and return their count, which is 0 at the end."""
        while not (byte_count := self._current_block.readinto(buffer)) and (block := next(self._blocks, None)):
            self._current_block = io.BytesIO(block)
        return byte_count


def is_compressed(path: Path) -> bool:
    """Return whether `path` has a compression suffix."""
    return path.suffix.lower() in _COMPRESSION


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix that precedes any compression suffix."""
    if path.suffix.lower() == ".tgz":
        return ".tar"
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def open_decompressed(path: Path) -> IO[bytes]:
    """Open `path`, and decompress it as its suffix specifies."""
    compression = _COMPRESSION.get(path.suffix.lower())
    if compression and not path.stat().st_size:
        raise ValueError("the compressed file has no bytes")
    if compression == "xz":
        return lzma.open(path)
    file = path.open("rb")
    # Unlike the zstandard package, Arrow reports a truncated stream.
    return io.BufferedReader(pa.input_stream(file, compression=compression), BLOCK_BYTES) if compression else file


def read_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Return an iterator over the rest of `stream`."""
    return iter(partial(stream.read, BLOCK_BYTES), b"")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as text in its detected encoding, with Unix line ends."""
    with open_decompressed(path) as file:
        stream = io.BufferedReader(_BlockStream(transcode_blocks(read_blocks(file))), BLOCK_BYTES)
        yield io.TextIOWrapper(stream, encoding="utf-8-sig")


def read_lines(source: InputFile) -> Iterator[str]:
    """Yield the file's lines. Raises `UserError` for an oversized line, without reading the rest of it."""
    with open_text(source.path) as file:
        for line_number, line in enumerate(iter(partial(file.readline, limits.MAX_DOCUMENT_BYTES + 1), ""), 1):
            limits.check_row_size(source.name, f"line {line_number:,}", len(line))
            yield line


def measure_content(path: Path, max_bytes: int) -> int:
    """Return the decompressed size of `path` in constant memory, or a partial count once it exceeds `max_bytes`."""
    if not is_compressed(path):
        return path.stat().st_size
    byte_count = 0
    with open_decompressed(path) as file:
        while byte_count <= max_bytes and (block := file.read(BLOCK_BYTES)):
            byte_count += len(block)
    return byte_count


def read_document_bytes(source: InputFile) -> bytes:
    """Return the decompressed content of a text document. Raises `UserError` first if it is oversized."""
    limits.check_document_size(source.name, measure_content(source.path, limits.MAX_DOCUMENT_BYTES))
    return read_file_bytes(source)


def read_file_bytes(source: InputFile) -> bytes:
    """Return the decompressed content of a file that is not streamed. Raises `UserError` first if it is oversized."""
    limits.check_file_size(source.name, measure_content(source.path, limits.MAX_FILE_BYTES))
    with open_decompressed(source.path) as file:
        return file.read()
