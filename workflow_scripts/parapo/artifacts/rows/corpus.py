"""Row types of the segment stage's output."""

from typing import NotRequired, TypedDict


class SegmentRow(TypedDict):
    """A window of tokens from one document: a prompt followed by its continuation."""

    id: str
    position: NotRequired[int]
    """The segment's index among all segments of the corpus, assigned when its shard is written."""
    document: str
    text: str
    token_ids: list[int]


def format_shard_name(shard_index: int) -> str:
    """Return the file name of a training shard in a segments directory."""
    return f"train-{shard_index:03}.parquet"
