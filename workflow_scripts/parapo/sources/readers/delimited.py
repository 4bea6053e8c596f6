"""Read CSV and TSV files."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from parapo.sources.readers import limits, streams, tables
from parapo.sources.readers.entries import InputFile, ReaderOutput, Row
from parapo.sources.readers.tables import Cells

_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_SAMPLE_CHARACTERS = 2**20
# The delimiter of a file with one column, whose rows are not split.
_NO_DELIMITER = "\x1f"


class _LineBuffer:
    """Feeds lines to `csv.reader`, and keeps those of the current record so that they can be parsed again."""

    def __init__(self, name: str, lines: Iterator[str]) -> None:
        """Wrap the `lines` of the file `name`, with an empty current record."""
        self._name = name
        self._lines = lines
        self._returned_lines: deque[str] = deque()
        self._record_size = 0
        self._line_number = 0
        self.record_lines: list[str] = []
        self.record_line_number = 0
        """The 1-based number of the current record's first line."""

    def __iter__(self) -> "_LineBuffer":
        return self

    def __next__(self) -> str:
        """Return the next line and add it to the current record. Raises `UserError` if the record is too large."""
        line = self._returned_lines.popleft() if self._returned_lines else next(self._lines)
        self._line_number += 1
        self._record_size += len(line)
        limits.check_row_size(self._name, f"the row at line {self._line_number:,}", self._record_size)
        self.record_lines.append(line)
        return line

    def start_record(self) -> None:
        """Discard the lines of the previous record."""
        self.record_lines = []
        self.record_line_number = self._line_number + 1
        self._record_size = 0

    def rewind_to_second_line(self) -> str:
        """Return the record's first line. Its other lines will be read again."""
        self._returned_lines.extendleft(reversed(self.record_lines[1:]))
        self._line_number -= len(self.record_lines) - 1
        del self.record_lines[1:]
        return self.record_lines[0].removesuffix("\n")


def _has_merged_rows(lines: list[str], cells: Cells) -> bool:
    """Return whether literal quotation marks joined several TSV rows, `lines`, into the one record `cells`.

    Each line must have as many cells as the record, and the same type of value in the first unquoted column.
    """
    if len(lines) == 1 or len(cells) == 1 or any(line.count("\t") + 1 != len(cells) for line in lines):
        return False
    # Only a CSV writer doubles the quotation marks inside a cell.
    if any("\n" in cell and '"' in cell for cell in cells):
        return False
    column_index = 1 if "\n" in cells[0] else 0
    values = [line.split("\t")[column_index].strip() for line in lines]
    # A line of a quoted cell that is indented with a tab gives an empty value.
    return all(values) and len({(value.isdigit(), any(map(str.isdigit, value))) for value in values}) == 1


def _parse_records(buffer: _LineBuffer, delimiter: str, *, has_spaces: bool) -> Iterator[Cells]:
    """Yield the cells of each record. Quotation marks that are not valid quoting are text, as in most TSV files."""
    reader = csv.reader(buffer, delimiter=delimiter, skipinitialspace=has_spaces, strict=True)
    while True:
        buffer.start_record()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            is_unterminated = len(buffer.record_lines) > 1 or "end of data" in str(error)
            if is_unterminated and delimiter not in ("\t", _NO_DELIMITER):
                raise
            line = buffer.rewind_to_second_line()
            cells = (
                next(csv.reader([line], delimiter=delimiter, escapechar="\\"))
                if '\\"' in line
                else line.split(delimiter)
            )
        else:
            if delimiter == "\t" and _has_merged_rows(buffer.record_lines, cells):
                cells = buffer.rewind_to_second_line().split(delimiter)
        yield cells


def _open_buffer(source: InputFile, line_start: int) -> _LineBuffer:
    """Return the file's lines from the 0-based `line_start` on."""
    return _LineBuffer(source.name, islice(streams.read_lines(source), line_start, None))


def _read_sample(source: InputFile, line_start: int, delimiter: str) -> list[Cells]:
    """Return the first non-blank records from the 0-based `line_start` on. A quoting error ends the sample."""
    records = _parse_records(_open_buffer(source, line_start), delimiter, has_spaces=True)
    sample: list[Cells] = []
    character_count = 0
    with suppress(csv.Error):
        for cells in islice(filter(tables.is_nonblank, records), tables.SAMPLE_ROW_COUNT):
            sample.append(cells)
            character_count += sum(map(len, cells))
            if character_count > _SAMPLE_CHARACTERS:
                break
    return sample


def read_delimited(source: InputFile) -> ReaderOutput:
    """Yield the rows of a table. Its delimiter is the one that a `sep=` line names, or that fits the header best."""
    csv.field_size_limit(limits.MAX_DOCUMENT_BYTES)
    if not any(map(str.strip, streams.read_lines(source))):
        return
    directive = _SEPARATOR_DIRECTIVE.fullmatch(next(streams.read_lines(source)))
    line_start = 1 if directive else 0
    delimiters = ",;\t|" if streams.get_format_suffix(source.path) == ".csv" else "\t,;|"
    samples = {
        delimiter: _read_sample(source, line_start, delimiter)
        for delimiter in (directive[1] if directive else delimiters + _NO_DELIMITER)
    }
    layouts = {
        delimiter: layout for delimiter, sample in samples.items() if (layout := tables.find_layout(source, sample))
    }
    if not layouts:
        raise tables.build_missing_column_error(source)
    delimiter = max(
        layouts, key=lambda key: (layouts[key].confidence, layouts[key].column_count > 1, key == _NO_DELIMITER)
    )
    layout = layouts[delimiter]

    def read_records(buffer: _LineBuffer, *, has_spaces: bool) -> Iterator[Cells]:
        """Iterate over the non-blank records in `buffer`."""
        return filter(tables.is_nonblank, _parse_records(buffer, delimiter, has_spaces=has_spaces))

    header = next(
        islice(read_records(_open_buffer(source, line_start), has_spaces=False), layout.title_row_count, None)
    )
    has_spaces = layout.has_header and len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    buffer = _open_buffer(source, line_start)
    # `read_table` yields each row before it reads the next record.
    for entry in tables.read_table(source, layout, read_records(buffer, has_spaces=has_spaces), delimiter):
        if isinstance(entry, Row):
            yield replace(entry, line=line_start + buffer.record_line_number, text="".join(buffer.record_lines))
        else:
            yield entry
