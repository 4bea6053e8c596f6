"""A map of where a text is copied. Each strip has `MAP_WIDTH` bins, whatever the length of the text."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

MAP_WIDTH = 200


@dataclass(frozen=True)
class MapRow:
    """One text, with a strip for each model or condition."""

    label: str
    word_count: int
    strips: list[tuple[str, dict[str, str]]]
    """Each strip's caption, and the result of `draw_strip`."""


def _count_covered_words(edges: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the number of words between consecutive `edges` that are in at least one of the ranges."""
    order = np.argsort(starts, kind="stable")
    ends = np.maximum.accumulate(np.append(0, ends[order]))
    starts = np.maximum(starts[order], ends[:-1])
    # The cumulative count is piecewise linear: it rises from each start to its end, and is flat in between.
    totals = np.append(0, np.cumsum(ends[1:] - starts))
    positions = np.append(0, np.column_stack([starts, ends[1:]]))
    return np.diff(np.interp(edges, positions, totals.repeat(2)[:-1])).round(6)


def draw_strip(word_count: int, starts: np.ndarray, ends: np.ndarray, is_copied: np.ndarray) -> dict[str, str]:
    """Return the SVG path of the "clean", "partial" and "copied" bins of a text of `word_count` words.

    The arrays have one element for each tested range of word indices. A bin that no range touches is in no path.
    """
    edges = np.linspace(0, max(1, word_count), MAP_WIDTH + 1)
    tested = _count_covered_words(edges, starts, ends)
    copied = _count_covered_words(edges, starts[is_copied], ends[is_copied])
    states = np.select([tested == 0, copied == 0, 2 * copied < tested], ["", "clean", "partial"], "copied")
    paths: dict[str, str] = {}
    position = 0
    for state, bins in groupby(states.tolist()):
        width = len(list(bins))
        if state:
            paths[state] = f"{paths.get(state, '')}M{position} 0h{width}"
        position += width
    return paths
