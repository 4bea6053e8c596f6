"""Read JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice

from parapo.errors import UserError
from parapo.sources.readers import limits, streams
from parapo.sources.readers.encoding import decode_text
from parapo.sources.readers.entries import InputFile, ReaderOutput, Row
from parapo.sources.readers.json_layouts import build_row, unwrap_rows


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return a JSON object. A repeated key has its last value, and each earlier value gets a key of its own."""
    content = dict(pairs)
    if len(content) < len(pairs):
        for index, (key, value) in enumerate(pairs):
            if value is not content[key]:
                content[f"{key}_repeated{index}"] = value
    return content


# Not strict: a string may hold a literal tab or line break.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_build_object)
# Concatenated files leave a byte-order mark before a value.
_PADDING = " \t\r\n\ufeff\x1a\x1e"
_VALUE_START = re.compile(f"[^{_PADDING}]")


@contextmanager
def _locate_errors(name: str, line_number: int) -> Iterator[None]:
    """Raise a syntax error as a `UserError`, for text that starts at `line_number` of the file `name`."""
    try:
        yield
    except json.JSONDecodeError as error:
        position = f"line {line_number + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{name} is damaged at {position}: {error.msg}. Correct the JSON on that line.") from None
    except RecursionError:
        raise UserError(f"{name}, line {line_number}: the JSON is nested too deeply. Flatten or remove it.") from None


def parse_json(text: str, name: str) -> object:
    """Return the only JSON value in `text`, the content of the file `name`."""
    with _locate_errors(name, 1):
        return _DECODER.decode(text)


def _parse_values(text: str, name: str, line_number: int) -> Iterator[tuple[int, object, str]]:
    """Yield the line, value and text of each JSON value in `text`, which starts at `line_number` of the file `name`."""
    offset = previous_start = 0
    value_line = line_number
    while match := _VALUE_START.search(text, offset):
        with _locate_errors(name, line_number):
            value, offset = _DECODER.raw_decode(text, match.start())
        value_line += text.count("\n", previous_start, match.start())
        previous_start = match.start()
        yield value_line, value, text[match.start() : offset]


def _read_first_line(source: InputFile) -> str:
    """Return the first non-blank line, truncated just over the size limit."""
    with streams.open_text(source.path) as file:
        while (line := file.readline(limits.MAX_DOCUMENT_BYTES + 1)) and not _VALUE_START.search(line):
            pass
    return line.lstrip(_PADDING)


def has_json_rows(source: InputFile) -> bool:
    """Return whether a file with a name such as part-00000 is JSONL with one of the expected columns."""
    try:
        row = json.loads(_read_first_line(source))
    except (ValueError, RecursionError):
        return False
    return isinstance(row, dict) and source.has_column(row)


def _is_line_delimited(source: InputFile) -> bool:
    """Return False if the first value spans several lines, or is an array or table that exceeds the line limit."""
    line = _read_first_line(source)
    if len(line) > limits.MAX_DOCUMENT_BYTES:
        return not line.startswith("[") and streams.get_format_suffix(source.path) != ".json"
    try:
        _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return not line or error.pos < len(line.rstrip())
    except RecursionError:
        pass
    return True


def _read_values(source: InputFile) -> Iterator[tuple[int, int, object, str]]:
    """Yield the row number, line, value and text of each top-level value. The first two differ if values span lines."""
    if _is_line_delimited(source):
        for line_number, line in enumerate(streams.read_lines(source), 1):
            for _, value, text in _parse_values(line.rstrip(), source.name, line_number):
                yield line_number, line_number, value, text
    else:
        values = _parse_values(decode_text(streams.read_file_bytes(source)), source.name, 1)
        yield from ((number, *parsed) for number, parsed in enumerate(values, 1))


def read_json(source: InputFile) -> ReaderOutput:
    """Yield one row for each top-level value or, if there is only one value, the rows that it holds."""
    values = _read_values(source)
    first_values = list(islice(values, 2))
    if len(first_values) == 1:
        _, line_number, value, text = first_values[0]
        for entry in unwrap_rows(source, value):
            if isinstance(entry, Row) and entry.fields is value:
                yield replace(entry, line=line_number, text=text)
            else:
                yield entry
        return
    row_number = 0
    for number, line_number, value, text in chain(first_values, values):
        # Several values on one line still get distinct numbers.
        row_number = max(row_number + 1, number)
        yield replace(build_row(source, row_number, value), line=line_number, text=text)
