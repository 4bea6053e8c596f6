"""The rows of the Parquet files in `results/`."""

from typing import TypedDict


class ExampleRow(TypedDict):
    """One preference pair in a table of examples."""

    id: str
    chosen: str
    rejected: str


class CellRow(TypedDict):
    """One metric of one table row, with 95% confidence intervals. Without a `value`, `note` gives the reason."""

    row: str
    metric: str
    value: float | None
    low: float | None
    high: float | None
    n: int | None
    delta: float | None
    """The paired change from the baseline row."""
    delta_low: float | None
    delta_high: float | None
    paper: float | None
    note: str | None
    spread: float | None
    """The standard deviation over training seeds."""
    seeds: int | None


class _TableKey(TypedDict):
    table: str


class FinalCellRow(_TableKey, CellRow):
    """A cell in a file that combines several tables."""
