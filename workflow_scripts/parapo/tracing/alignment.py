"""Align outputs with the corpus: look up exact seeds for a whole batch, then extend the promising ones across edits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq
from rapidfuzz.process import cpdist

from parapo.index import suffixes
from parapo.index.corpus_index import CorpusIndex
from parapo.index.suffixes import SEPARATOR, SORT_DEPTH, ByteString

_OUTPUT_SEPARATOR = b"\xff"
_FLANK_BYTES = 64
_MIN_FLANK_SIMILARITY = 37
"""The longest common subsequence of two unrelated English texts of `_FLANK_BYTES` letters is about 25."""
_ANCHOR_BYTES = 8
"""An alignment resumes after an edit where this many letters match."""
_MAX_GAP_BYTES = 48
_EDIT_PENALTY = 4
_MAX_SEED_OVERHANG = 10
_SHORT_SEED_BYTES = 64


class Block(NamedTuple):
    """A run of `length` equal letters, at these offsets in the letters of an output and of the index."""

    output_offset: int
    corpus_offset: int
    length: int


def find_alignments(index: CorpusIndex, outputs: Sequence[bytes], min_words: int) -> dict[int, list[list[Block]]]:
    """Return the alignments that may have `min_words` words, by index in `outputs`, which are encoded letters."""
    output_starts = np.cumsum([0, *(len(output) + len(_OUTPUT_SEPARATOR) for output in outputs)])
    query_offsets, corpus_offsets, lengths = _find_seeds(index, _OUTPUT_SEPARATOR.join(outputs), min_words)
    output_indices = np.searchsorted(output_starts, query_offsets, side="right") - 1
    seeds = np.stack([query_offsets - output_starts[output_indices], corpus_offsets, lengths], axis=1)
    seeds = seeds[np.lexsort((-lengths, output_indices))]
    distinct_indices, first_rows = np.unique(output_indices, return_index=True)
    return {
        output_index: list(_align_seeds(outputs[output_index], index.letters, output_seeds.tolist()))
        for output_index, output_seeds in zip(distinct_indices.tolist(), np.split(seeds, first_rows)[1:], strict=True)
    }


def _find_seeds(index: CorpusIndex, query: bytes, min_words: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the query offsets, corpus offsets and lengths of the exact matches that are long or in similar text."""
    matches = index.table.find_longest_matches(query)
    ends = matches.query_offsets + matches.lengths
    is_maximal = ends > np.maximum.accumulate(np.append(0, ends))[:-1]
    query_offsets, words, lengths = (array[is_maximal] for array in matches)
    corpus_offsets = index.word_offsets[words].astype(np.int64)
    is_kept = index.word_offsets.take(words + min_words, mode="clip") <= corpus_offsets + lengths
    is_kept |= lengths == SORT_DEPTH
    query += _OUTPUT_SEPARATOR * _FLANK_BYTES
    for shifts in (lengths, np.maximum(-_FLANK_BYTES, -np.minimum(query_offsets, corpus_offsets))):
        rows = np.flatnonzero(~is_kept)
        output_flanks, corpus_flanks = (
            suffixes.view_windows(data, f"S{_FLANK_BYTES}")[offsets[rows] + shifts[rows]].tolist()
            for data, offsets in ((query, query_offsets), (index.letters, corpus_offsets))
        )
        is_kept[rows] = cpdist(output_flanks, corpus_flanks, scorer=LCSseq.similarity) >= _MIN_FLANK_SIMILARITY
    return query_offsets[is_kept], corpus_offsets[is_kept], lengths[is_kept]


def _align_seeds(output: bytes, letters: ByteString, seeds: list[list[int]]) -> Iterator[list[Block]]:
    """Yield the alignment of each of `seeds`, which are sorted longest first, unless an earlier one explains it."""
    # For each letter, the farthest end of a block, and of an alignment, that covers the letter.
    block_ends, alignment_ends = np.zeros((2, len(output)), np.int64)
    aligned_offsets = set()
    for start, corpus_offset, length in seeds:
        # An output that loops matches one corpus offset at every period, and most of those matches overlap.
        overhang = (length - 1) // 2 if corpus_offset in aligned_offsets else min(_MAX_SEED_OVERHANG, length // 8)
        known_ends = alignment_ends if length < _SHORT_SEED_BYTES else block_ends
        if known_ends[start + overhang] >= start + length - overhang:
            continue
        aligned_offsets.add(corpus_offset)
        before = _extend_alignment(output, letters, start, corpus_offset, -1)
        after = _extend_alignment(output, letters, start, corpus_offset, 1)
        seed = before[0]._replace(length=before[0].length + after[0].length)
        blocks = [*reversed(before[1:]), seed, *after[1:]]
        for block in blocks:
            _raise_ends(block_ends, block.output_offset, block.output_offset + block.length)
        _raise_ends(alignment_ends, blocks[0].output_offset, blocks[-1].output_offset + blocks[-1].length)
        yield blocks


def _raise_ends(ends: np.ndarray, start: int, end: int) -> None:
    np.maximum(ends[start:end], end, out=ends[start:end])


def _read_letters(letters: ByteString, offset: int, count: int, step: int) -> bytes:
    """Return up to `count` letters from `offset` in the direction `step`, within one document."""
    window = letters[offset : offset + count] if step > 0 else letters[max(0, offset - count) : offset][::-1]
    return window.partition(SEPARATOR)[0]


def _count_equal_letters(output: bytes, letters: ByteString, output_offset: int, corpus_offset: int, step: int) -> int:
    """Return the length of the exact match from the two offsets in the direction `step`."""
    length = 0
    while True:
        first = _read_letters(output, output_offset + step * length, SORT_DEPTH, step)
        second = _read_letters(letters, corpus_offset + step * length, len(first), step)
        # The highest set bit of the XOR is in the first byte that differs.
        difference = int.from_bytes(first[: len(second)]) ^ int.from_bytes(second)
        equal_count = len(second) - (difference.bit_length() + 7) // 8
        length += equal_count
        if equal_count < SORT_DEPTH:
            return length


def _find_anchor(output_window: bytes, corpus_window: bytes) -> tuple[int, int] | None:
    """Return the smallest gaps in the two windows after which `_ANCHOR_BYTES` letters match, or None."""
    best_gaps, max_gap = None, _MAX_GAP_BYTES
    for corpus_gap in range(len(corpus_window) - _ANCHOR_BYTES + 1):
        if corpus_gap > max_gap:
            break
        anchor = corpus_window[corpus_gap : corpus_gap + _ANCHOR_BYTES]
        if (output_gap := output_window.find(anchor, 0, max_gap + _ANCHOR_BYTES)) >= 0:
            best_gaps, max_gap = (output_gap, corpus_gap), max(output_gap, corpus_gap) - 1
    return best_gaps


def _extend_alignment(
    output: bytes, letters: ByteString, output_offset: int, corpus_offset: int, step: int
) -> list[Block]:
    """Return the blocks from the two offsets in the direction `step`, by X-drop extension. The first may be empty.

    Each matching letter scores 1, and each skipped one -1. The alignment ends where its score was highest.
    """
    blocks: list[Block] = []
    score, best_score, best_count = 0, -1, 0
    while True:
        length = _count_equal_letters(output, letters, output_offset, corpus_offset, step)
        shift = min(0, step * length)
        blocks.append(Block(output_offset + shift, corpus_offset + shift, length))
        output_offset, corpus_offset = output_offset + step * length, corpus_offset + step * length
        score += length
        if score > best_score:
            best_score, best_count = score, len(blocks)
        gaps = _find_anchor(
            _read_letters(output, output_offset, _MAX_GAP_BYTES + _ANCHOR_BYTES, step),
            _read_letters(letters, corpus_offset, _MAX_GAP_BYTES + _ANCHOR_BYTES, step),
        )
        if gaps is None or score < best_score - _MAX_GAP_BYTES:
            return blocks[:best_count]
        output_offset, corpus_offset = output_offset + step * gaps[0], corpus_offset + step * gaps[1]
        score -= max(gaps) + _EDIT_PENALTY
