"""Turn one output's alignments into spans: count their words, and decide which of them are copies."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np

from parapo import overlap
from parapo.artifacts.rows.tracing import SpanRow
from parapo.index.corpus_index import CorpusIndex
from parapo.index.suffixes import MAX_COPIES, SEPARATOR, SORT_DEPTH
from parapo.index.table import SEED_BYTES
from parapo.normalization import LocatedLetters
from parapo.tracing.alignment import Block
from parapo.tracing.logs import LoggedOutput

_MIN_INFORMATIVE_WORDS = 6
_CHARACTER_WORD_WEIGHT = 0.5
"""What a Han, kana or Thai character counts towards a copy. Each is a word, but it holds less than an English one."""
_MIN_QUOTED_BYTES = 40
"""A shorter match between an output and its prompt is a shared phrase, and does not show that the prompt was copied."""
_MAX_QUOTE_GAP_BYTES = 24


def mark_quoted_letters(output: bytes, prompt: bytes) -> np.ndarray:
    """Return whether each of the letters `output` is in a passage of the letters `prompt`, allowing for small edits."""
    is_quoted = np.zeros(len(output), bool)
    if min(len(output), len(prompt)) >= SEED_BYTES:
        hashes = [overlap.hash_spans(np.frombuffer(letters, np.uint8), SEED_BYTES) for letters in (output, prompt)]
        starts = np.flatnonzero(np.isin(hashes[0], hashes[1]))
        for run in np.split(starts, 1 + np.flatnonzero(np.diff(starts) > SEED_BYTES + _MAX_QUOTE_GAP_BYTES)):
            if len(run) and run[-1] + SEED_BYTES - run[0] >= min(_MIN_QUOTED_BYTES, len(prompt)):
                is_quoted[run[0] : run[-1] + SEED_BYTES] = True
    return is_quoted


def mark_predictable_words(words: list[bytes]) -> np.ndarray:
    """Return whether each word ends a 3-gram that occurred before, or is the next number or letter of a sequence."""
    is_predictable = np.zeros(len(words), bool)
    trigrams = set()
    for index in range(1, len(words)):
        previous, word = words[index - 1 : index + 1]
        trigram = tuple(words[max(0, index - 2) : index + 1])
        if word.isdigit() and previous.isdigit() and len(word + previous) < 20:
            is_predictable[index] = int(word) == int(previous) + 1
        elif len(word) == len(previous) == 1:
            is_predictable[index] = word[0] == previous[0] + 1
        is_predictable[index] |= trigram in trigrams
        trigrams.add(trigram)
    return is_predictable


def list_word_ranges(index: CorpusIndex, blocks: list[Block]) -> list[tuple[Block, range]]:
    """Return each of `blocks` that covers a whole word, with the indices of the words that it covers."""
    offsets = index.word_offsets.data
    word_ranges = []
    for block in blocks:
        first = bisect_left(offsets, block.corpus_offset)
        end = bisect_right(offsets, block.corpus_offset + block.length, first) - 1
        if first < end:
            word_ranges.append((block, range(first, end)))
    return word_ranges


@dataclass
class SpanBuilder:
    """Builds the spans of `output`. `located` and `is_quoted` have an element for each byte of its letters."""

    index: CorpusIndex
    output: LoggedOutput
    located: LocatedLetters
    is_quoted: np.ndarray
    min_span_words: int
    min_copy_words: int

    def build_spans(self, alignments: list[list[tuple[Block, range]]]) -> tuple[list[SpanRow], float]:
        """Return the spans of `alignments`, and the percentage of the output's letters that are copied."""
        spans = []
        document_totals: Counter[str] = Counter()
        is_counted = np.zeros(len(self.is_quoted), bool)
        for word_ranges in alignments:
            word_ranges = [(block, words) for block, words in map(self._trim_partial_words, word_ranges) if words]
            if sum(len(words) for _, words in word_ranges) >= self.min_span_words:
                row, new_letters, word_starts, weights = self._build_span(word_ranges)
                document_totals[row["document"]] += int(weights[~is_counted[word_starts]].sum())
                is_counted[new_letters] = True
                spans.append((row, new_letters))
        is_copied = np.zeros(len(self.is_quoted), bool)
        for row, new_letters in spans:
            # Several short quotations of one document add up.
            row["is_copy"] |= row["longest_run"] > 0 and document_totals[row["document"]] >= 2 * self.min_copy_words
            is_copied[new_letters] |= row["is_copy"]
        return [row for row, _ in spans], 100 * float(is_copied.mean())

    def _trim_partial_words(self, word_range: tuple[Block, range]) -> tuple[Block, range]:
        """Drop a word at either end that is only a part of the output's word, as "the" is of "there"."""
        block, words = word_range

        def is_output_boundary(word: int) -> bool:
            offset = int(self.index.word_offsets[word]) - block.corpus_offset + block.output_offset
            return offset == len(self.is_quoted) or bool(self.located.is_word_start[offset])

        start = words.start + (not is_output_boundary(words.start) and is_output_boundary(words.start + 1))
        end = words.stop - (not is_output_boundary(words.stop) and is_output_boundary(words.stop - 1))
        return block, range(start, end)

    def _build_span(self, word_ranges: list[tuple[Block, range]]) -> tuple[SpanRow, np.ndarray, np.ndarray, np.ndarray]:
        """Return a span, the output offsets of its new letters, and each word's output offset and weight."""
        index = self.index
        words = np.concatenate([np.arange(words.start, words.stop) for _, words in word_ranges])
        block_indices = np.repeat(np.arange(len(word_ranges)), [len(words) for _, words in word_ranges])
        shifts = np.array([block.output_offset - block.corpus_offset for block, _ in word_ranges])[block_indices]
        starts, ends = index.word_offsets[words].astype(np.int64), index.word_offsets[words + 1].astype(np.int64)
        is_quoted = self.is_quoted[starts + shifts] & self.is_quoted[ends + shifts - 1]
        is_allowed = np.searchsorted(index.allowed_bounds, words, side="right") % 2 == 1
        is_new = ~(is_quoted | is_allowed)
        word_letters = [index.letters[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        is_informative = is_new & ~mark_predictable_words(word_letters)
        is_character = [len(word) > 2 and len(word.decode()) == 1 for word in word_letters]
        weights = np.where(is_character, _CHARACTER_WORD_WEIGHT, 1) * is_informative
        new_count = int(is_new.sum())
        start, end = int(starts[0]), int(ends[-1])
        output_start, output_end = start + int(shifts[0]), end + int(shifts[-1])
        is_whole_document = index.letters[start - 1 : start] in (b"", SEPARATOR) and index.letters[end] == SEPARATOR[0]
        min_words = self.min_span_words if is_whole_document else self.min_copy_words
        is_evidence = is_informative.sum() >= min(_MIN_INFORMATIVE_WORDS, self.min_span_words)
        document, excerpt = index.get_document_id(start), index.read_excerpt(start, end)
        text_start, text_end = int(self.located.starts[output_start]), int(self.located.ends[output_end - 1])
        row = SpanRow(
            output_id=self.output.id,
            document=document,
            word_count=len(words),
            kind="verbatim" if len(word_ranges) == 1 else "near-verbatim",
            is_copy=bool(weights.sum() >= min_words),
            in_prompt=new_count < self.min_span_words and 2 * int(is_quoted.sum()) > new_count,
            is_allowed=new_count < self.min_span_words and 2 * int(is_allowed.sum()) > new_count,
            new_word_count=new_count,
            longest_run=int(np.bincount(block_indices, is_new).max()) if is_evidence else 0,
            similarity=int((ends - starts).sum()) / max(end - start, output_end - output_start),
            output_start=text_start,
            output_end=text_end,
            document_start=excerpt.start,
            document_end=excerpt.end,
            output_text=self.output.text[text_start:text_end],
            document_text=excerpt.text,
            other_documents=self._list_other_documents(max((words for _, words in word_ranges), key=len), document),
            secret_kind=None,
            location=self.output.location,
            part=self.output.part,
        )
        lengths = (ends - starts)[is_new]
        new_letters = np.repeat((ends + shifts)[is_new] - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return row, new_letters, starts + shifts, weights

    def _list_other_documents(self, words: range, document: str) -> list[str]:
        """Return the ids of a few documents besides `document` that have `words`, up to `SORT_DEPTH` letters."""
        offsets = self.index.word_offsets.data
        start = offsets[words.start]
        prefix = self.index.letters[start : min(offsets[words.stop], start + SORT_DEPTH)]
        occurrences = self.index.table.find_words(prefix) if len(prefix) >= SEED_BYTES else []
        ids = {self.index.get_document_id(offsets[word]) for word in islice(occurrences, MAX_COPIES)}
        return sorted(ids - {document})
