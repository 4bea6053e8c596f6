"""Sample a corpus's documents or segments, and assign them to training, held-out and development parts."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, repeat
from typing import Literal

import numpy as np

from parapo import overlap
from parapo.config.settings import SegmentationSettings
from parapo.errors import UserError

MAX_CLUSTERED_SEGMENTS = 500_000


class Split(IntEnum):
    """A part of a corpus. The lowercase member names are stored, as file names and summary keys."""

    TRAIN = 0
    HELD_OUT = 1
    DEVELOPMENT = 2
    UNUSED = 3


def assign_splits(counts: Sequence[int], seed: int) -> Iterator[int]:
    """Yield each index `i` exactly `counts[i]` times, in a uniformly random order, using constant memory."""
    remaining = list(counts)
    rng = random.Random(seed)
    for total in range(sum(remaining), 0, -1):
        offset = rng.randrange(total)
        index = 0
        while offset >= remaining[index]:
            offset -= remaining[index]
            index += 1
        remaining[index] -= 1
        yield index


def _count_reserved(
    segmentation: SegmentationSettings, total: int, unit: Literal["documents", "segments"]
) -> list[int]:
    """Return the sizes of the held-out and development parts. A nonzero fraction gives a size of at least 1."""
    used_count = min(segmentation.documents or total, total) if unit == "documents" else total
    sizes = [
        max(round(size * used_count), size > 0) if isinstance(size, float) else size
        for size in (segmentation.held_out, segmentation.development)
    ]
    if sum(sizes) and sum(sizes) >= total:
        raise UserError(
            f"The corpus has {total:,} {unit}, too few to hold out {sum(sizes):,}. "
            "Lower `held_out` and `development`, or add documents."
        )
    return sizes


def split_documents(segmentation: SegmentationSettings, count_documents: Callable[[], int], seed: int) -> Iterator[int]:
    """Yield a `Split` for each document in order. The iterator ends early if no later document needs to be read.

    `count_documents` reads the whole corpus, so it is called only when necessary.
    """
    sizes = (segmentation.held_out, segmentation.development) if segmentation.split_by == "document" else (0, 0)
    if segmentation.documents is None and not any(sizes):
        return repeat(Split.TRAIN)
    if segmentation.sample == "first" and segmentation.documents and all(isinstance(size, int) for size in sizes):
        counts = [segmentation.documents, *map(int, sizes)]
    else:
        total = count_documents()
        reserved = _count_reserved(segmentation, total, "documents") if any(sizes) else [0, 0]
        counts = [min(segmentation.documents or total, total - sum(reserved)), *reserved]
        if segmentation.sample == "random":
            # This iterator is infinite, so the caller reads to the corpus's end and counts the rows dropped there.
            return chain(assign_splits([*counts, total - sum(counts)], seed), repeat(Split.UNUSED))
    return chain.from_iterable(repeat(split, size) for split, size in enumerate(counts))


def split_clusters(
    segmentation: SegmentationSettings, segments: Iterable[list[int]], segment_count: int, seed: int
) -> np.ndarray:
    """Return a `Split` for each segment [segment_count], such that no two parts overlap.

    The largest cluster of overlapping segments goes to the training part.
    """
    if segment_count > MAX_CLUSTERED_SEGMENTS:
        raise UserError(
            f"`split_by: cluster` takes at most {MAX_CLUSTERED_SEGMENTS:,} segments, and there are {segment_count:,}. "
            "Set `segments`, or use `split_by: document`."
        )
    reserved = _count_reserved(segmentation, segment_count, "segments")
    capacities = dict(zip((Split.HELD_OUT, Split.DEVELOPMENT), reserved, strict=True))
    labels = overlap.label_clusters(segments)
    sizes = np.bincount(labels)
    largest_cluster = sizes.argmax()
    splits = np.full(len(sizes), Split.TRAIN, dtype=np.int8)
    for cluster in np.random.default_rng(seed).permutation(len(sizes)):
        split = max(capacities, key=capacities.__getitem__)
        if cluster != largest_cluster and sizes[cluster] <= capacities[split]:
            splits[cluster] = split
            capacities[split] -= sizes[cluster]
    return splits[labels]
