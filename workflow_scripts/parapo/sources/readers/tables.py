"""Find the header of a CSV file or a sheet, and convert the cells under it to rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from parapo.errors import UserError
from parapo.sources.readers.column_names import is_column_name, is_known_name
from parapo.sources.readers.entries import TEXT_COLUMN_REMEDY, Entry, InputFile, Row, Supplement, is_same_column

SAMPLE_ROW_COUNT = 100
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
Cells = list[str]


@dataclass(frozen=True)
class Layout:
    """The position of a table in its non-blank rows."""

    title_row_count: int
    has_header: bool
    column_count: int
    confidence: tuple[float, ...]
    """Orders the layouts that different delimiters give."""
    is_certain_header: bool
    """False if the header may be a row of values, which must not appear in reports as field names."""


def is_nonblank(cells: Cells) -> bool:
    """Return whether any cell has text."""
    return any(map(str.strip, cells))


def _count_filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_numeric_column(sample: Sequence[Cells], index: int) -> bool:
    """Return whether a cell of the row `index` has only numbers under it. An empty cell must be above a 0 index."""
    header = sample[index]
    rows = [cells for cells in sample[index + 1 :] if len(cells) == len(header) and cells != header]
    return any(
        (name.strip() or column[0] == "0") and all(map(_NUMBER.fullmatch, column))
        for name, column in zip(header, zip(*rows, strict=True), strict=False)
    )


def _is_certain_header(source: InputFile, sample: Sequence[Cells], index: int) -> bool:
    """Return whether the row `index` has a majority of known names, or has one and also names a numeric column."""
    cells = sample[index]
    if not all(map(is_column_name, cells)):
        return False
    known_count = sum(is_known_name(source, cell) for cell in cells)
    has_known_column = known_count > 0 or not cells[0].strip()
    return 2 * known_count > _count_filled(cells) or (has_known_column and _has_numeric_column(sample, index))


def _is_same_table(earlier_cells: Cells, cells: Cells) -> bool:
    """Return whether `earlier_cells` is as wide as `cells` and fills the same columns, which a title does not."""
    if len(earlier_cells) != len(cells) or len(cells) == 1:
        return False
    # pandas leaves the name of the index column empty.
    has_index = not earlier_cells[0].strip() and cells[0].isdigit()
    return _count_filled(earlier_cells) + has_index > 1 and all(
        name.strip() or not cell.strip() for name, cell in zip(earlier_cells[1:], cells[1:], strict=True)
    )


def _is_data_row(source: InputFile, sample: Sequence[Cells], index: int) -> bool:
    """Return whether the row `index` belongs to a table that starts at an earlier row, and so is not a header."""
    cells = sample[index]
    if len(cells) == 1:
        # In a single column, a title differs from a header only by its words and its distance from this row.
        return index > 1 and len(sample[0]) == 1 and is_known_name(source, sample[0][0])
    earlier_indices = [earlier for earlier in range(index) if _is_same_table(sample[earlier], cells)]
    if not all(map(is_column_name, cells)):
        return bool(earlier_indices)
    name_indices = [earlier for earlier in earlier_indices if all(map(is_column_name, sample[earlier]))]
    if not _is_certain_header(source, sample, index):
        return bool(name_indices)
    # A title such as "Author,Ann" may be as wide as the header.
    has_earlier_header = any(_is_certain_header(source, sample, earlier) for earlier in name_indices)
    return has_earlier_header and not _has_numeric_column(sample, index)


def _get_fit(sample: Sequence[Cells], index: int) -> float:
    """Return the fraction of the rows after `index` that have as many cells as that row, and no unnamed values."""
    header, rows = sample[index], sample[index + 1 :]
    # pandas leaves the name of the index column empty.
    fitting_count = sum(
        len(cells) == len(header) and _count_filled(cells) <= 2 * _count_filled(header) for cells in rows
    )
    return fitting_count / len(rows) if rows else 1


def find_layout(source: InputFile, sample: Sequence[Cells]) -> Layout | None:
    """Return the layout of a table that starts with the non-blank rows `sample`.

    The header is a row that names one of `source.columns` and is not a data row. Without such a row, the result is
    None, unless `source.read_all` is set: the table then starts at the first row with the most common number of cells.
    """
    layouts = []
    for index, cells in enumerate(sample):
        is_table_row = _count_filled(cells) > 1 and _get_fit(sample, index) >= 0.5
        if source.has_column(cells) and not _is_data_row(source, sample, index):
            # A title such as "Text" has one cell. It is the header only if no wider row qualifies.
            is_wide = is_table_row and all(map(is_column_name, cells)) and index + 1 < len(sample)
            is_certain = _is_certain_header(source, sample, index)
            layouts.append(Layout(index, True, len(cells), (1, is_wide, -index), is_certain))
        if is_table_row and _count_filled(cells) == len(cells) > 2 and (layouts or source.read_all):
            # A later cell that equals a column name is data.
            break
    if layouts or not source.read_all or not sample:
        return max(layouts, key=lambda layout: layout.confidence, default=None)
    widths = Counter(map(len, sample))
    column_count = max(widths, key=lambda width: (widths[width], width))
    indices = [index for index, cells in enumerate(sample) if len(cells) == column_count]
    # A sheet pads its title with empty cells.
    start = next(
        (index for index in indices if _get_fit(sample, index) >= 0.5 and _count_filled(sample[index]) > 1), indices[0]
    )
    is_certain = _is_certain_header(source, sample, start)
    has_known_name = all(map(is_column_name, sample[start])) and any(
        is_known_name(source, cell) for cell in sample[start]
    )
    has_header = start + 1 < len(sample) and (is_certain or has_known_name)
    confidence = (0, column_count > 1, len(indices) / len(sample))
    return Layout(start, has_header, column_count, confidence, has_header and is_certain)


def build_missing_column_error(source: InputFile) -> UserError:
    """Return the error for a table in which no row names one of `source.columns`."""
    column = source.columns[0]
    remedy = TEXT_COLUMN_REMEDY if column == "text" else "Add a header row that names that column"
    return UserError(f"{source.name} has no column {column!r} in its first {SAMPLE_ROW_COUNT} rows. {remedy}.")


def _name_columns(source: InputFile, header: Cells) -> list[str]:
    """Return a distinct name for each column. Raises `UserError` if the requested column is ambiguous."""
    names: dict[str, str] = {}
    for column_number, cell in enumerate(header, 1):
        name = cell.strip() or f"column {column_number}"
        if name.casefold() in names and not source.read_all and is_same_column(name, source.columns[0]):
            raise UserError(f"{source.name}: two columns are named {name!r}. Rename one of them.")
        while name.casefold() in names:
            name = f"{name} (column {column_number})"
        names[name.casefold()] = name
    return list(names.values())


def read_table(
    source: InputFile, layout: Layout, rows: Iterable[Cells], delimiter: str = "\t", member: str = ""
) -> Iterator[Entry]:
    """Yield the table in the non-blank `rows`, then the text around it. `delimiter` rejoins a wrongly split row."""
    rows = iter(rows)
    prefix = f"{member}/" if member else ""
    if titles := [delimiter.join(next(rows)).strip(delimiter) for _ in range(layout.title_row_count)]:
        yield Supplement(f"{prefix}title", "\n".join(titles))
    header = next(rows) if layout.has_header else [""] * layout.column_count
    if layout.has_header and (titles or not layout.is_certain_header or not source.has_column(header)):
        yield Supplement(f"{prefix}header", header)
    # An audit reports field names, so it takes only the known names from a row that may hold values.
    keeps_all_names = layout.is_certain_header or not source.read_all
    names = _name_columns(source, [cell if keeps_all_names or is_known_name(source, cell) else "" for cell in header])
    for row_number, cells in enumerate(rows, 1):
        has_surplus = is_nonblank(cells[len(names) :])
        if has_surplus and not source.read_all:
            raise UserError(
                f"{source.name}, row {row_number}: {len(cells)} cells under {len(names)} columns. Name each column, "
                f"and quote the cells that contain {delimiter!r}."
            )
        # Concatenated files repeat the header.
        if cells != header or len(names) == 1:
            yield Row(row_number, dict(zip(names, cells + [""] * len(names), strict=False)), member)
        is_split_prose = not layout.has_header and any(cell.startswith(" ") for cell in cells[1:])
        if has_surplus or is_split_prose:
            yield Supplement(f"{prefix}row {row_number}", delimiter.join(cells))
