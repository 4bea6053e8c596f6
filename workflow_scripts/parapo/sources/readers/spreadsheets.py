"""Read Excel and OpenDocument workbooks."""

import io
import re
import zipfile

from parapo.errors import UserError
from parapo.sources.readers import limits, streams, tables
from parapo.sources.readers.archives import ZIP_SIGNATURE, open_container
from parapo.sources.readers.encoding import normalize_line_ends
from parapo.sources.readers.entries import InputFile, ReaderOutput, Unread
from parapo.sources.readers.office import read_remaining_parts

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')


def _check_sheet_areas(source: InputFile, container: zipfile.ZipFile) -> None:
    """Raise `UserError` if the filled cells of an xlsx sheet span too large a range, which calamine would allocate."""
    for name in container.namelist():
        if name.startswith("xl/worksheets/"):
            last_column, row_count = b"A", 0
            for cell in _FILLED_CELL.finditer(container.read(name)):
                last_column = max(last_column, cell[1], key=lambda letters: (len(letters), letters))
                row_count = max(row_count, int(cell[2]))
            column_count = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(last_column[::-1]))
            if row_count * column_count > limits.MAX_SHEET_CELL_COUNT:
                raise UserError(
                    f"{source.name}: {name} spans A1:{last_column.decode()}{row_count}, which is over the limit of "
                    f"{limits.MAX_SHEET_CELL_COUNT:,} cells. Delete any stray cells, or save the sheet as CSV."
                )


def _format_cell(value: object) -> str:
    """Return a cell as text. Workbooks store integers as floats."""
    return normalize_line_ends(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def read_workbook(source: InputFile) -> ReaderOutput:
    """Yield the rows of every sheet, hidden ones included, then the workbook's comments and text boxes."""
    from python_calamine import CalamineWorkbook

    data = streams.read_file_bytes(source)
    container = open_container(source, data) if data.startswith(ZIP_SIGNATURE) else None
    if container:
        _check_sheet_areas(source, container)
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    sheets = {}
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        rows = (list(map(_format_cell, values)) for values in sheet.to_python())
        if nonblank_rows := list(filter(tables.is_nonblank, rows)):
            sheets[name] = nonblank_rows
    layouts = {name: tables.find_layout(source, rows[: tables.SAMPLE_ROW_COUNT]) for name, rows in sheets.items()}
    if sheets and not any(layouts.values()):
        raise tables.build_missing_column_error(source)
    for name, layout in layouts.items():
        if layout:
            yield from tables.read_table(source, layout, sheets[name], member=name if len(sheets) > 1 else "")
        else:
            yield Unread(name, f"sheet without a {source.columns[0]!r} column", may_hold_text=False)
    if container and source.read_all:
        yield from read_remaining_parts(
            container, "\n".join("\t".join(row) for rows in sheets.values() for row in rows)
        )
