"""The files of an index, and the manifest that makes a missing, truncated or altered file an error."""

import json
import mmap
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypedDict

import numpy as np

from parapo.errors import UserError
from parapo.index.suffixes import ByteString

if TYPE_CHECKING:
    from parapo.artifacts.files import JsonObject

FORMAT_NAME = "parapo index"
FORMAT_VERSION = 1
"""Raise it whenever the files or `normalization` change."""
MANIFEST = "manifest.json"
LETTERS = "letters.bin"
WORD_OFFSETS = "word-offsets.bin"
BUCKETS = "seed-buckets.bin"
FILTERS = "seed-filters.bin"
FINGERPRINTS = "seed-fingerprints.bin"
ENTRIES = "seed-entries.bin"
ALLOWED_BOUNDS = "allowed-bounds.bin"
TEXT = "raw-text.bin"
BLOCKS = "text-blocks.bin"
DOCUMENT_IDS = "document-ids.bin"
SECRETS = "corpus-secrets.bin"
DATA_FILES = (
    LETTERS,
    WORD_OFFSETS,
    BUCKETS,
    FILTERS,
    FINGERPRINTS,
    ENTRIES,
    ALLOWED_BOUNDS,
    TEXT,
    BLOCKS,
    DOCUMENT_IDS,
    SECRETS,
)

MIN_SPAN_WORDS = 12
"""A trace reports no shorter match, unless one of its thresholds is lower."""
MAX_WORDS = 2**32 - 1
"""Word indices and bucket offsets are uint32."""
BLOCK_DTYPE = np.dtype([(name, "int64") for name in ("letter", "text_byte", "character", "id_byte")])
"""Where a block of raw text starts: in `LETTERS`, in `TEXT` and in its document. `id_byte` is in `DOCUMENT_IDS`."""
_READ_BYTES = 2**18


class IndexSummary(TypedDict):
    """What an index holds."""

    documents: int
    short_documents: int
    """Those with fewer than `MIN_SPAN_WORDS` words."""
    words: int
    allowed_words: int
    secrets: int
    not_scanned: list["JsonObject"]
    """What was not read, from `sources.dropped.list_omissions`."""


class Manifest(TypedDict):
    """The content of `MANIFEST`. `files` has each file's size and CRC-32, and `checksum` covers the other fields."""

    format: str
    format_version: int
    summary: IndexSummary
    files: dict[str, list[int]]
    checksum: int


def get_offset_dtype(letters_size: int) -> np.dtype:
    """Return the type of the word offsets into a `LETTERS` file of `letters_size` bytes."""
    return np.dtype("uint32" if letters_size < 2**32 else "int64")


def _measure_file(file: BinaryIO) -> list[int]:
    """Return the size and CRC-32 of `file`, without mapping it into memory."""
    checksum = 0
    while chunk := file.read(_READ_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return [file.tell(), checksum]


def _compute_checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps({**manifest, "checksum": 0}, sort_keys=True).encode())


def write_manifest(directory: Path, summary: IndexSummary) -> None:
    """Write the manifest of the finished `DATA_FILES` in `directory`."""
    manifest = Manifest(format=FORMAT_NAME, format_version=FORMAT_VERSION, summary=summary, files={}, checksum=0)
    for name in DATA_FILES:
        with (directory / name).open("rb") as file:
            manifest["files"][name] = _measure_file(file)
    manifest["checksum"] = _compute_checksum(manifest)
    (directory / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _build_error(directory: Path, problem: str) -> UserError:
    return UserError(f"{directory} is not a usable index: {problem}. Build it with `parapo index CORPUS --out DIR`.")


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest in `directory`. Raises `UserError` if it is missing, damaged or of another version."""
    try:
        manifest: Manifest = json.loads((directory / MANIFEST).read_bytes())
    except OSError as error:
        raise _build_error(directory, f"cannot read {MANIFEST} ({error.strerror})") from None
    except ValueError:
        raise _build_error(directory, f"{MANIFEST} is damaged") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_NAME:
        raise _build_error(directory, f"`parapo index` did not write {MANIFEST}")
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise _build_error(directory, f"its format version is {version}, and this release reads {FORMAT_VERSION}")
    if manifest.get("checksum") != _compute_checksum(manifest):
        raise _build_error(directory, f"{MANIFEST} is damaged")
    return manifest


def map_file(file: BinaryIO) -> ByteString:
    """Return the content of `file`, memory-mapped unless it is empty."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


def map_verified_file(directory: Path, name: str, manifest: Manifest) -> ByteString:
    """Return the content of the file `name`. Raises `UserError` unless its size and checksum are the manifest's."""
    try:
        with (directory / name).open("rb") as file:
            if _measure_file(file) != manifest["files"][name]:
                raise _build_error(directory, f"{name} is truncated or altered")
            return map_file(file)
    except OSError as error:
        raise _build_error(directory, f"cannot read {name} ({error.strerror})") from None
