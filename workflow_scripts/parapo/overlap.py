"""Detect overlapping texts by hashing token spans. Two texts overlap when they share 13 consecutive tokens."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SPAN_LENGTH = 13
_SHINGLE_LENGTH = 5
# A shingle that occurs in more texts than this is boilerplate, and is matched only against the first of those texts.
_MAX_TEXTS_PER_SHINGLE = 16


@cache
def _get_hash_multipliers(span_length: int) -> np.ndarray:
    """Return `span_length` fixed pseudo-random odd uint64 multipliers, one for each position of a span."""
    return np.random.default_rng(0).integers(2**63, size=span_length, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def hash_spans(token_ids: Sequence[int] | np.ndarray, span_length: int = SPAN_LENGTH) -> np.ndarray:
    """Return a uint64 hash for each run of `span_length` tokens. A shorter text has one hash, and an empty one none."""
    tokens = np.asarray(token_ids, dtype=np.uint64) + np.uint64(1)
    span_length = min(span_length, len(tokens))
    return sliding_window_view(tokens, span_length) @ _get_hash_multipliers(span_length) if span_length else tokens


class SpanIndex:
    """The span hashes of a collection of tokenized texts."""

    def __init__(self, texts: Iterable[Sequence[int]]) -> None:
        self._hashes = np.unique(np.concatenate([hash_spans([]), *map(hash_spans, texts)]))

    def overlaps(self, token_ids: Sequence[int]) -> bool:
        """Return whether `token_ids` shares a span with an indexed text."""
        hashes = hash_spans(token_ids)
        indices = np.searchsorted(self._hashes, hashes)
        in_range = indices < len(self._hashes)
        return bool((self._hashes[indices[in_range]] == hashes[in_range]).any())


def label_clusters(texts: Iterable[Sequence[int]]) -> np.ndarray:
    """Return cluster labels [texts]. Texts that a chain of overlaps connects have the same label."""
    hashes = [hash_spans(token_ids) for token_ids in texts]
    if not hashes:
        return np.zeros(0, dtype=np.int32)
    text_indices = np.repeat(np.arange(len(hashes), dtype=np.int32), list(map(len, hashes)))
    _, first_indices, hash_indices = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    return label_components(np.stack([text_indices, text_indices[first_indices][hash_indices]]), len(hashes))


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component [node_count] of each node in the undirected graph `edges` [2, edges]."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1], dtype=bool), tuple(edges)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def find_near_duplicates(texts: Sequence[Sequence[int]], min_fraction: float) -> np.ndarray:
    """Return index pairs [2, pairs] of texts, one of which has at least `min_fraction` of its 5-grams in the other.

    Texts shorter than `SPAN_LENGTH` are never paired.
    """
    from scipy.sparse import csr_array

    shingles = [np.unique(hash_spans(ids if len(ids) >= SPAN_LENGTH else [], _SHINGLE_LENGTH)) for ids in texts]
    sizes = np.array(list(map(len, shingles)))
    hashes = np.concatenate(shingles)
    order = np.argsort(hashes, kind="stable")
    text_indices = np.repeat(np.arange(len(texts), dtype=np.int32), sizes)[order]
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    shingle_indices = np.repeat(np.arange(len(starts)), counts)
    is_early = np.arange(len(shingle_indices)) - starts[shingle_indices] < _MAX_TEXTS_PER_SHINGLE
    is_repeated = counts[shingle_indices] > 1

    def build_incidence(mask: np.ndarray) -> csr_array:
        """Return a [texts, shingles] matrix with a 1 for each occurrence that `mask` selects."""
        coordinates = text_indices[mask], shingle_indices[mask]
        return csr_array((np.ones(mask.sum(), np.int32), coordinates), (len(texts), len(starts)))

    common = (build_incidence(is_repeated) @ build_incidence(is_repeated & is_early).T).tocoo()
    is_similar = common.data >= min_fraction * np.minimum(sizes[common.row], sizes[common.col])
    is_similar &= common.row > common.col
    return np.stack([common.row[is_similar], common.col[is_similar]])
