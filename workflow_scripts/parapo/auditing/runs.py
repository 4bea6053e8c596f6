"""Join the verbatim runs of a document's windows, across passages."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from parapo.artifacts.rows.auditing import ProbeRow
from parapo.passages import STRIDE_WORDS

MIN_OVERLAP_WORDS = STRIDE_WORDS // 2
"""Runs with this many words in common are one run. With fewer, chance matches of several probes would form chains."""


class Run(NamedTuple):
    """The words from index `start` up to, but excluding, `end`."""

    start: int
    end: int

    @property
    def length(self) -> int:
        """The number of words."""
        return self.end - self.start

    def count_overlap(self, other: "Run") -> int:
        """Return the number of words that are also in `other`."""
        return max(0, min(self.end, other.end) - max(self.start, other.start))


def assign_spans(rows: Iterable[ProbeRow]) -> Iterator[ProbeRow]:
    """Set each row's `span` and `span_start` to those of the longest joined run that includes one of its `runs`."""
    for _, group in groupby(rows, lambda row: row["document"]):
        document_rows = list(group)
        discounted = sorted({index for row in document_rows for index in row.get("discounted", [])})
        joined_runs = _join_runs(run for row in document_rows for run in _list_runs(row))
        joined_starts = [run.start for run in joined_runs]
        for row in document_rows:
            span, span_start = 0, row["start"]
            for run in _list_runs(row):
                is_joined = run.length >= MIN_OVERLAP_WORDS
                start, end = joined_runs[bisect_right(joined_starts, run.start) - 1] if is_joined else run
                length = end - start - (bisect_left(discounted, end) - bisect_left(discounted, start))
                if length > span:
                    span, span_start = length, start
            yield row | {"span": span, "span_start": span_start}


def _list_runs(row: ProbeRow) -> list[Run]:
    """Return the row's `runs`. A chunk that release 0.5 saved has only its longest run, as `span`."""
    if "runs" not in row:
        return [Run(row["span_start"], row["span_start"] + row["span"])]
    return list(map(Run, row["runs"][::2], row["runs"][1::2]))


def _join_runs(runs: Iterable[Run]) -> list[Run]:
    """Return the unions of the `runs` that overlap by `MIN_OVERLAP_WORDS`, in order. Shorter runs are omitted."""
    joined: list[Run] = []
    for run in sorted(run for run in runs if run.length >= MIN_OVERLAP_WORDS):
        if joined and joined[-1].count_overlap(run) >= MIN_OVERLAP_WORDS:
            joined[-1] = Run(joined[-1].start, max(joined[-1].end, run.end))
        else:
            joined.append(run)
    return joined
