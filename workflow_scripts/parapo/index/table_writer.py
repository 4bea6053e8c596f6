"""Write a `SeedTable` by an external sort: shards of words are hashed into partitions, which are sorted one by one."""

from pathlib import Path

import numpy as np

from parapo.index import layout, suffixes
from parapo.index.suffixes import ByteString
from parapo.index.table import FINGERPRINT_BITS, FINGERPRINT_MASKS, SEED_BYTES, SEED_DTYPE, hash_seeds

_SHARD_BITS = 19
SHARD_WORDS = 2**_SHARD_BITS
PARTITION_BITS = 17
"""A partition has up to 2**17 buckets, of 2 to 4 entries each, so that it is sorted in the CPU's cache."""
_WORD_BITS = 32
_FREQUENT_SEED_COUNT = 256


def write_table(directory: Path, letters: ByteString, word_offsets: np.ndarray) -> None:
    """Write the table files for `letters` to `directory`. `word_offsets` ends with the offset after the last word."""
    word_count = len(word_offsets) - 1
    bucket_bits = max(0, word_count.bit_length() - 2)
    local_bits = min(bucket_bits, PARTITION_BITS)
    keys_per_partition = 2 ** (local_bits + FINGERPRINT_BITS)
    paths = [directory / f"partition-{index}" for index in range(2 ** (bucket_bits - local_bits))]
    for first_word in range(0, word_count, SHARD_WORDS):
        offsets = word_offsets[first_word : min(first_word + SHARD_WORDS, word_count)].astype(np.int64)
        keys, indices = _hash_shard(letters, offsets, bucket_bits)
        records = (keys & (keys_per_partition - 1)) << _WORD_BITS | (first_word + indices)
        bounds = np.searchsorted(keys, keys_per_partition * np.arange(1, len(paths)))
        for path, part in zip(paths, np.split(records, bounds), strict=True):
            with path.open("ab") as file:
                file.write(part.data)
    entry_count = 0
    with (
        (directory / layout.BUCKETS).open("wb") as buckets_file,
        (directory / layout.FILTERS).open("wb") as filters_file,
        (directory / layout.FINGERPRINTS).open("wb") as fingerprints_file,
        (directory / layout.ENTRIES).open("wb") as entries_file,
    ):
        buckets_file.write(np.zeros(1, np.uint32).data)
        for path in paths:
            records = np.sort(np.fromfile(path, np.int64))
            path.unlink()
            keys, words = records >> _WORD_BITS, records.astype(np.uint32)
            order = suffixes.sort_suffixes(letters, word_offsets[words].astype(np.int64), keys)
            buckets, fingerprints = keys[order] >> FINGERPRINT_BITS, keys[order].astype(np.uint8)
            bucket_sizes = np.bincount(buckets, minlength=2**local_bits)
            filters = np.zeros(2**local_bits, np.uint32)
            np.bitwise_or.at(filters, buckets, FINGERPRINT_MASKS.take(fingerprints))
            filters_file.write(filters.data)
            buckets_file.write((entry_count + np.cumsum(bucket_sizes)).astype(np.uint32).data)
            fingerprints_file.write(fingerprints.data)
            entries_file.write(words[order].data)
            entry_count += len(order)


def _hash_shard(letters: ByteString, offsets: np.ndarray, bucket_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys of the seeds at `offsets` and their indices in `offsets`."""
    seeds = suffixes.view_windows(letters, f"V{SEED_BYTES}")[offsets]
    records = hash_seeds(seeds.view(SEED_DTYPE), bucket_bits) << _SHARD_BITS | np.arange(len(offsets))
    records.sort()
    keys, indices = records >> _SHARD_BITS, records & (SHARD_WORDS - 1)
    # Copies of a frequent text are dropped here already, so that they cannot make one partition large.
    frequent_keys = keys[_FREQUENT_SEED_COUNT:][keys[_FREQUENT_SEED_COUNT:] == keys[:-_FREQUENT_SEED_COUNT]]
    if not len(frequent_keys):
        return keys, indices
    frequent_keys = np.unique(frequent_keys)
    is_kept = frequent_keys.take(np.searchsorted(frequent_keys, keys), mode="clip") != keys
    frequent = np.flatnonzero(~is_kept)
    is_kept[frequent[suffixes.sort_suffixes(letters, offsets[indices[frequent]], keys[frequent])]] = True
    return keys[is_kept], indices[is_kept]
