"""What a reader takes, and what it yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from parapo.artifacts.files import JsonObject

TEXT_COLUMN_REMEDY = "Name the column that holds the text with --text-column, or `text_column` in a config"
EXCLUDED_REASON = "excluded by --exclude"


@dataclass(frozen=True)
class Row:
    """One row of a table, or the text of a whole document."""

    number: int
    """1-based, within `member`."""
    fields: JsonObject
    member: str = ""
    """The sheet, archive member or JSON key that holds the row, if the file has several."""
    line: int | None = field(default=None, compare=False)
    """The 1-based line at which the row starts, if the file has a row on each line or is plain text."""
    is_plain_text: bool = field(default=False, compare=False)
    """Whether the row's only value is the file's content, so that its line breaks are the file's."""
    text: str = field(default="", compare=False)
    """The row as a CSV or JSON Lines file has it, or "" in other formats."""


@dataclass(frozen=True)
class Supplement:
    """Text outside a file's rows, such as raw markup, a title row or an attachment. Only an audit reads it."""

    name: str
    value: object
    """A string, or nested lists and dictionaries that hold strings."""


@dataclass(frozen=True)
class Unread:
    """A file, or its part `name`, that is not read."""

    name: str
    reason: str
    may_hold_text: bool


@dataclass(frozen=True)
class EmbeddedFile:
    """An archive member or an attachment. `stream` is open until the reader yields its next entry."""

    name: str
    stream: IO[bytes]
    is_attachment: bool = False


Entry = Row | Supplement | Unread
ReaderOutput = Iterator[Entry | EmbeddedFile]


@dataclass(frozen=True)
class InputFile:
    """A file to read, with the options of `read_entries`."""

    path: Path
    name: str
    """The path that error messages show. For an embedded file, it starts with the path of the container."""
    columns: tuple[str, ...]
    read_all: bool
    is_excluded: Callable[[str], bool] | None = None
    """Takes the path of an embedded file within this file."""

    def has_column(self, keys: Iterable[str]) -> bool:
        """Return whether any of `keys` is one of `columns`."""
        return any(is_same_column(key, column) for key in keys for column in self.columns)

    def build_document(self, text: str, *, is_plain_text: bool = False) -> Row:
        """Return the only row of a file that holds one document."""
        return Row(1, {self.columns[0]: text}, line=1 if is_plain_text else None, is_plain_text=is_plain_text)


def is_same_column(key: str, name: str) -> bool:
    """Return whether a file's column `key` is `name`, ignoring letter case and whitespace around `key`."""
    return key.strip().casefold() == name.casefold()
