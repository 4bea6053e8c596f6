"""The combine_tables stage: several tables in one set of files."""

from parapo.artifacts import files
from parapo.artifacts.rows.reports import FinalCellRow
from parapo.artifacts.task import Task
from parapo.report import page
from parapo.report.formats import format_csv, format_latex, format_markdown
from parapo.stage_settings.reports import PageSettings


def combine_tables(task: Task[PageSettings]) -> None:
    """Write the input tables as Parquet, Markdown, CSV, LaTeX and two HTML pages."""
    _, markdown_path, csv_path, latex_path, full_path, shareable_path = task.outputs
    tables = page.read_tables(task)
    page.write_pages(task, tables, full_path, shareable_path)
    cells = page.combine_cells(tables)
    task.write_rows(FinalCellRow, cells, {})
    files.write_text(
        markdown_path, "\n".join(f"## {table.name}\n\n{format_markdown(table.display)}" for table in tables)
    )
    files.write_text(latex_path, "\n".join(f"% {table.name}\n{format_latex(table.display)}" for table in tables))
    files.write_text(csv_path, format_csv(FinalCellRow, cells))
