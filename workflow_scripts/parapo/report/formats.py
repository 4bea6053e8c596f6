"""Format a table as Markdown, LaTeX or CSV. Labels and notes come from users, so every format escapes them."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.reports import CellRow
from parapo.artifacts.schemas import get_arrow_schema
from parapo.config.schema import REPETITION_METRIC
from parapo.report.cells import NOTE_SEPARATOR

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}


@dataclass(frozen=True)
class DisplayTable:
    """A table's unescaped text, independent of the output format."""

    header: list[str]
    rows: list[list[list[str]]]
    """Each cell is a list of lines."""
    notes: list[str]
    is_prose: bool = False
    """Whether the cells are paragraphs instead of numbers."""
    is_searchable: bool = False
    """Whether the search box of the HTML report filters the rows."""
    columns: dict[str, str] = field(default_factory=dict)
    """The explanation of each column, by heading. Only the HTML report shows it."""


def build_display_table(cells: list[CellRow], summary: JsonObject) -> DisplayTable:
    """Lay out a table from its cells and its summary.

    A mean over seeds replaces the per-seed rows. A note that all values of a column have moves to its header.
    """
    cells = [cell for cell in cells if cell["row"] not in summary["averaged"]]
    baselines = summary["versus"]
    footnotes: dict[str, int] = {}

    def cite_notes(notes: list[str]) -> list[str]:
        """Number any new `notes` in `footnotes`, and return the cell line that cites them, if there are any."""
        if not notes:
            return []
        numbers = ", ".join(str(footnotes.setdefault(note, len(footnotes) + 1)) for note in notes)
        return [f"notes {numbers}" if len(notes) > 1 else f"note {numbers}"]

    header = ["model"]
    column_notes: dict[str, list[str]] = {}
    for metric in summary["digits"]:
        measured = [cell for cell in cells if cell["metric"] == metric and cell["value"] is not None]
        if not measured:
            header.append(metric)
            continue
        column_notes[metric] = [
            note for note in split_notes(measured[0]) if all(note in split_notes(cell) for cell in measured)
        ]
        details = [f"n={max(cell['n'] or 0 for cell in measured)}", *cite_notes(column_notes[metric])]
        header.append(f"{metric} ({', '.join(details)})")
    names_baselines = bool(set(baselines.values()) - {cells[0]["row"]})
    rows: dict[str, list[list[str]]] = {}
    for cell in cells:
        label = cell["row"]
        if label not in rows:
            rows[label] = [[label, f"vs. {baselines[label]}"] if names_baselines and label in baselines else [label]]
        if cell["value"] is None:
            state, _, reason = (cell["note"] or "").partition(": ")
            rows[label].append([state, *cite_notes([reason] if reason else [])])
        else:
            cell_notes = [note for note in split_notes(cell) if note not in column_notes[cell["metric"]]]
            rows[label].append(_format_cell(cell, summary["digits"][cell["metric"]]) + cite_notes(cell_notes))
    return DisplayTable(header, list(rows.values()), _list_table_notes(summary, footnotes, names_baselines))


def _list_table_notes(summary: JsonObject, footnotes: dict[str, int], names_baselines: bool) -> list[str]:
    """Return the notes below a table: how to read it, then its numbered `footnotes` and its runs' warnings."""
    notes = ["Rates are percentages. Brackets are 95% confidence intervals."]
    if summary["versus"]:
        baseline = 'the row named after "vs."' if names_baselines else "the first row"
        notes[0] += f" A value with a sign is the paired change from {baseline}."
    if summary["averaged"]:
        notes.append(
            "A row with several training seeds shows their mean. Intervals are over items, and sd is over seeds."
        )
    if benchmark := summary["repetition_on"]:
        notes.append(f"{REPETITION_METRIC} is the percentage of distinct word 3-grams in the outputs for {benchmark}.")
    notes += summary.get("splits", [])
    notes += [f"Note {number}: {note}." for note, number in footnotes.items()]
    for run, run_summary in summary["runs"].items():
        notes += [f"{run}: {warning}" for warning in run_summary["warnings"]]
    return notes


def split_notes(cell: CellRow) -> list[str]:
    """Return the individual notes that the cell's `note` joins."""
    return cell["note"].split(NOTE_SEPARATOR) if cell["note"] else []


def _format_cell(cell: CellRow, digits: int) -> list[str]:
    """Return the lines of a cell that has a value."""
    lines = [format_interval(cell["value"], cell["low"], cell["high"], f"z.{digits}f")]
    if cell["seeds"]:
        lines.append(f"sd {cell['spread']:.{max(digits, 1)}f} over {cell['seeds']} seeds")
    if cell["delta"] is not None:
        lines.append(format_interval(cell["delta"], cell["delta_low"], cell["delta_high"], f"+z.{digits}f"))
    if cell["paper"] is not None:
        lines.append(f"paper: {cell['paper']:g}")
    return lines


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` and its noun, such as "1 word" or "1,200 words". `plural` defaults to `singular` with an "s"."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def format_interval(value: float | None, low: float | None, high: float | None, format_spec: str) -> str:
    """Return "value [low, high]", or only the value if `low` is None."""
    if low is None:
        return f"{value:{format_spec}}"
    return f"{value:{format_spec}} [{low:{format_spec}}, {high:{format_spec}}]"


def write_text_formats(
    paths: Sequence[Path], table: DisplayTable, row_type: type, rows: Iterable[Mapping[str, object]]
) -> None:
    """Write `table` to the `.md` and `.tex` paths, and `rows` to the `.csv` path."""
    texts = {".md": format_markdown(table), ".tex": format_latex(table), ".csv": format_csv(row_type, rows)}
    for path in paths:
        files.write_text(path, texts[path.suffix])


def _escape_markdown(text: str) -> str:
    # Escaping "<" and "](" prevents HTML and links, and leaves the brackets of intervals readable.
    return re.sub(r"[\\`*_|<>&~$]|(?<=\])[(\[:]", r"\\\g<0>", " ".join(text.split()))


def format_markdown(table: DisplayTable) -> str:
    """Return a Markdown table, followed by one paragraph for each note."""
    rows = [map(_escape_markdown, table.header), ["---"] * len(table.header)]
    rows += [["<br>".join(map(_escape_markdown, cell)) for cell in row] for row in table.rows]
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return body + "".join(f"\n{_escape_markdown(note)}\n" for note in table.notes)


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))


def _format_latex_cell(lines: list[str]) -> str:
    text = r" \\ ".join(map(_escape_latex, lines))
    return text if len(lines) == 1 else r"\shortstack[r]{" + text + "}"


def format_latex(table: DisplayTable) -> str:
    """Return a LaTeX `tabular` environment, followed by one paragraph for each note."""
    column_count = len(table.header)
    if table.is_prose:
        alignment = rf"p{{{0.9 / column_count:.2f}\linewidth}}" * column_count
    else:
        alignment = "l" + "r" * (column_count - 1)
    lines = [
        r"\begin{tabular}{" + alignment + "}",
        r"\hline",
        " & ".join(map(_escape_latex, table.header)) + r" \\ \hline",
        *(" & ".join(map(_format_latex_cell, row)) + r" \\" for row in table.rows),
        r"\hline",
        r"\end{tabular}",
        *(r"\par{\footnotesize " + _escape_latex(note) + "}" for note in table.notes),
    ]
    return "\n".join(lines) + "\n"


def escape_csv_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula, such as "+ ParaPO"."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def format_csv(row_type: type, rows: Iterable[Mapping[str, object]]) -> str:
    """Return `rows` as CSV, with the columns of the TypedDict `row_type`."""
    columns = get_arrow_schema(row_type).names
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([escape_csv_formula(row[name]) for name in columns] for row in rows)
    return text.getvalue()
