"""Row types of the fetch stages' outputs."""

from typing import Literal, TypedDict


class FetchedRow(TypedDict, total=False):
    """One fetched file, one built-in dataset, one lm-eval task, or all local data files. Unused columns are null."""

    origin: Literal["model", "dataset", "built-in", "local", "lm-eval"]
    """The first two are Hub repository types."""
    name: str
    revision: str
    """The Hub commit, or the local files' stamp."""
    file: str
    bytes: int
