"""Sort and search the suffixes of a byte string, many at a time. A separator ends a suffix.

The byte string must end with `SORT_DEPTH` bytes of padding, so that every window is in bounds.
"""

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

SEPARATOR = b"\n"
SORT_DEPTH = 512
"""Suffixes are ordered and compared by this many bytes."""
PADDING = bytes(SORT_DEPTH)
MAX_COPIES = 8
"""How many suffixes are kept of those that are equal to `SORT_DEPTH`."""
_MIN_WINDOW_BYTES = 8
_FIRST_WINDOW_BYTES = 32
_WINDOW_BUDGET_BYTES = 2**25

ByteString: TypeAlias = bytes | mmap.mmap


def view_windows(data: ByteString, dtype: DTypeLike) -> np.ndarray:
    """Return a view of `data` whose element i is the value of `dtype` that starts at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def read_windows(data: ByteString, offsets: np.ndarray, width: int) -> np.ndarray:
    """Return the bytes [offsets, width] that start at each of `offsets`."""
    return view_windows(data, f"V{width}")[offsets].view(np.uint8).reshape(-1, width)


def _get_window_width(depth: int, row_count: int) -> int:
    """Return how many bytes to compare after `depth` equal ones. The width grows within a fixed memory budget."""
    affordable_width = max(_MIN_WINDOW_BYTES, _WINDOW_BUDGET_BYTES // row_count)
    return min(max(_FIRST_WINDOW_BYTES, 2 * depth), affordable_width, SORT_DEPTH - depth)


def mark_ties(equals_previous: np.ndarray) -> np.ndarray:
    """Return whether each element equals one of its neighbours, given whether it equals the previous one."""
    return equals_previous | np.append(equals_previous[1:], False)


def sort_suffixes(data: ByteString, offsets: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the indices that stably sort `offsets` by the ascending `keys` and then by suffix, up to `MAX_COPIES`."""
    order = np.arange(len(offsets))
    equals_previous = np.zeros(len(offsets), bool)
    equals_previous[1:] = keys[1:] == keys[:-1]
    tied = np.flatnonzero(mark_ties(equals_previous))
    depth = 0
    while len(tied) and depth < SORT_DEPTH:
        width = _get_window_width(depth, len(tied))
        windows = read_windows(data, offsets[order[tied]] + depth, width)
        ends = np.strings.find(windows.view(f"S{width}").ravel(), SEPARATOR)
        has_ended = ends >= 0
        windows[has_ended] *= np.arange(width) <= ends[has_ended, None]
        group_ids = np.cumsum(~equals_previous[tied]).astype(">u4").view(np.uint8).reshape(-1, 4)
        rows = np.hstack([group_ids, windows]).view(f"S{width + 4}").ravel()
        permutation = np.argsort(rows, kind="stable")
        order[tied] = order[tied[permutation]]
        rows = rows[permutation]
        equals_previous[tied[1:]] = rows[1:] == rows[:-1]
        tied = tied[mark_ties(equals_previous[tied]) & ~has_ended[permutation]]
        depth += width
    indices = np.arange(len(offsets))
    return order[indices - np.maximum.accumulate(np.where(equals_previous, 0, indices)) < MAX_COPIES]


def select_prefix(data: ByteString, entries: memoryview, prefix: bytes, offsets: Sequence[int]) -> memoryview:
    """Return the slice of the sorted `entries` whose suffixes, at `offsets[entry]` in `data`, start with `prefix`."""

    def read_prefix(entry: int) -> bytes:
        return data[offsets[entry] : offsets[entry] + len(prefix)]

    start = bisect_left(entries, prefix, key=read_prefix)
    if start == len(entries) or read_prefix(entries[start]) != prefix:
        return entries[:0]
    return entries[start : bisect_right(entries, prefix, start, key=read_prefix)]


def count_equal_bytes(
    first: ByteString, first_offsets: np.ndarray, second: ByteString, second_offsets: np.ndarray
) -> np.ndarray:
    """Return the length of the common prefix of each pair of suffixes, up to `SORT_DEPTH`."""
    lengths = np.full(len(first_offsets), SORT_DEPTH)
    equal = np.arange(len(first_offsets))
    depth = 0
    while len(equal) and depth < SORT_DEPTH:
        width = _get_window_width(depth, len(equal))
        first_windows = read_windows(first, first_offsets[equal] + depth, width)
        differs = first_windows != read_windows(second, second_offsets[equal] + depth, width)
        columns = differs.argmax(axis=1)
        has_difference = differs[:, 0] | (columns > 0)
        lengths[equal[has_difference]] = depth + columns[has_difference]
        equal = equal[~has_difference]
        depth += width
    return lengths


def bisect_ranges(
    starts: np.ndarray, ends: np.ndarray, is_before: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the first rank in each range for which `is_before(range_indices, ranks)` is false, or the range's end."""
    starts, ends = starts.astype(np.int64), ends.astype(np.int64)
    active = np.flatnonzero(starts < ends)
    while len(active):
        middles = (starts[active] + ends[active]) // 2
        goes_right = is_before(active, middles)
        starts[active[goes_right]] = middles[goes_right] + 1
        ends[active[~goes_right]] = middles[~goes_right]
        active = active[starts[active] < ends[active]]
    return starts
