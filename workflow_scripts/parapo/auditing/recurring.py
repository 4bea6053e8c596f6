"""Find the phrases that many documents have in common, such as a greeting or a disclaimer, so a user can allow them."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from parapo.artifacts.rows.auditing import RecurringRow
from parapo.auditing.evidence import count_content_words
from parapo.normalization import find_words, normalize_words
from parapo.overlap import hash_spans
from parapo.sensitive.matching import SecretMatcher

_NGRAM_WORDS = 5
_MIN_DOCUMENTS = 3
_MIN_CONTENT_WORDS = 2
"""A phrase such as "at the end of the" recurs in any corpus."""
_MAX_PHRASES = 200
"""Each phrase takes one pass over the text to count, so this limit keeps the time linear."""
_MAX_COUNT_RATIO = 2
"""A phrase ends where the number of documents changes by more than this factor, as it does at a template's gap."""


class RecurringPhrases:
    """Collects texts, and groups their recurring n-grams into maximal phrases. Memory is linear in the texts."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._row_indices = array("q")
        self._indices_by_row: dict[str, int] = {}

    def add_text(self, row_id: str, text: str) -> None:
        """Add `text`. All texts of the row `row_id` count as one document."""
        self._texts.append(text)
        self._row_indices.append(self._indices_by_row.setdefault(row_id, len(self._indices_by_row)))

    def list_phrases(self, secrets: SecretMatcher) -> list[RecurringRow]:
        """Return the most frequent phrases, by descending document count. A phrase ends at any of `secrets`."""
        if len(self._indices_by_row) < _MIN_DOCUMENTS:
            return []
        parts = [
            (row_index, part)
            for row_index, text in zip(self._row_indices, self._texts, strict=True)
            for part in _split_at_secrets(text, secrets)
        ]
        normalized = [f" {' '.join(normalize_words(text))} " for _, text in parts]
        candidates: Counter[str] = Counter()
        positions: dict[str, tuple[int, int, int]] = {}
        for index, counts in enumerate(_count_ngrams(normalized, [row_index for row_index, _ in parts])):
            ranges = list(_find_phrase_ranges(counts))
            words = normalized[index].split() if ranges else []
            for start, end in ranges:
                if count_content_words(words[start:end]) < _MIN_CONTENT_WORDS:
                    continue
                phrase = f" {' '.join(words[start:end])} "
                candidates[phrase] += end - start
                positions.setdefault(phrase, (index, start, end))
        phrases: list[RecurringRow] = []
        for phrase, _ in candidates.most_common(_MAX_PHRASES):
            row_count = len(
                {row_index for (row_index, _), text in zip(parts, normalized, strict=True) if phrase in text}
            )
            if row_count >= _MIN_DOCUMENTS:
                index, start, end = positions[phrase]
                located = find_words(parts[index][1])
                text = parts[index][1][located[start].start : located[end - 1].end]
                phrases.append(RecurringRow(text=" ".join(text.split()), documents=row_count, words=end - start))
        return sorted(phrases, key=lambda row: (-row["documents"], -row["words"]))


def _split_at_secrets(text: str, secrets: SecretMatcher) -> Iterator[str]:
    """Yield the parts of `text` before, between and after its `secrets`."""
    offset = 0
    for _, start, end in secrets.find(text):
        yield text[offset:start]
        offset = max(offset, end)
    yield text[offset:]


def _count_ngrams(texts: Sequence[str], row_indices: Sequence[int]) -> list[np.ndarray]:
    """Return, for each of the normalized `texts`, the number of rows that have each of its n-grams."""
    word_ids: dict[str, int] = {}
    encoded = ([word_ids.setdefault(word, len(word_ids)) for word in text.split()] for text in texts)
    hashes = [hash_spans(ids if len(ids) >= _NGRAM_WORDS else [], _NGRAM_WORDS) for ids in encoded]
    sizes = list(map(len, hashes))
    ngram_ids = np.unique(np.concatenate(hashes), return_inverse=True)[1]
    row_count = max(row_indices) + 1
    counts = np.bincount(np.unique(ngram_ids * row_count + np.repeat(row_indices, sizes)) // row_count)
    return np.split(counts[ngram_ids], np.cumsum(sizes)[:-1])


def _find_phrase_ranges(counts: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the start and end word index of each run of n-grams whose document `counts` are high and similar."""
    is_frequent = counts >= _MIN_DOCUMENTS
    if not is_frequent.any():
        return
    is_step = np.maximum(counts[1:], counts[:-1]) > _MAX_COUNT_RATIO * np.minimum(counts[1:], counts[:-1])
    edges = np.flatnonzero(is_step | (is_frequent[1:] != is_frequent[:-1])) + 1
    for start, end in pairwise([0, *edges.tolist(), len(counts)]):
        if is_frequent[start]:
            yield start, end + _NGRAM_WORDS - 1
