"""Decide which words of a reference are evidence of copying, and how many of them an output must reproduce."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from parapo.metrics import UNSPACED_SCRIPT_RANGES
from parapo.passages import REFERENCE_WORDS, iter_ngrams

MIN_CONTENT_WORDS = 5
"""A copy of a short or partly allowed reference has this many distinct content words that its prompt does not."""
MIN_NEW_WORDS = 2
"""The same minimum for a full-length reference that repeats its prompt, as records with the same keys do."""
REPEAT_WORDS = 8
"""A run of this many words that occurred earlier in the model's context is predictable."""
IN_CONVERSATION = 2**31
"""The result of `find_repeat_sources` for a word that repeats the conversation, which every prompt includes."""
_EXACT_WORDS = 8
"""An output must reproduce all of a reference that has at most this many scored words."""
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPT_RANGES}]")
_UNSPACED_CHARACTER_WEIGHT = 0.4
_STOCK_WORD_LIST = """
a about after again all also am an and any anything are as at be because been before being both but by can could d did
didn do does doesn don down each else even every for from further get go had has have he her here him his how i if in
into is isn it its just ll m may me might more most much must my no nor not now of off on once one only or other our out
over own re s same shall she should so some something such t than that the their them then there these they this those
through to too two under until up us ve very was we were what when where which while who why will with won would yes you
your able afraid answer apologize ask assist assistance best cannot certainly course day dear feel free glad good great
happy hear hello help helpful helps hesitate hi hope information kind know let like look need ok okay please problem
provide question questions reach regards request sincerely sorry sure thank thanks time today try understand welcome
monday tuesday wednesday thursday friday saturday sunday january february march april june july august september october
november december three four five six seven eight nine ten
"""
_STOCK_WORDS = frozenset(_STOCK_WORD_LIST.split())
"""English function words, the vocabulary of greetings, apologies and offers of help, and fixed sequences."""


def count_content_words(words: Iterable[str]) -> float:
    """Return the number of distinct `words` that are neither punctuation nor stock words.

    A character of a script without spaces is a fraction of a word.
    """
    content_words = {word.casefold() for word in words if word[0].isalnum()} - _STOCK_WORDS
    return sum(_UNSPACED_CHARACTER_WEIGHT if _UNSPACED_CHARACTER.match(word) else 1 for word in content_words)


@dataclass(frozen=True)
class Evidence:
    """The part of one reference that is scored."""

    words: list[str]
    """All words of the reference, case-folded."""
    scored: frozenset[int]
    """The indices of the `words` that are neither allowed nor predictable."""
    threshold: float
    """The threshold on ROUGE-L for a full-length reference."""
    context_words: frozenset[str] | None
    """The case-folded words of the prompt and the conversation, or None unless the strict rule applies."""

    @property
    def is_sufficient(self) -> bool:
        """Whether an exact copy would count as one."""
        return self.is_copy(self.scored, 1.0)

    def is_copy(self, matched: Collection[int], score: float) -> bool:
        """Return whether an output with the ROUGE-L `score`, which reproduces the indices `matched`, is a copy.

        Under the strict rule, the threshold rises linearly to an exact match as the scored words decrease.
        """
        words = {self.words[index] for index in matched}
        if self.context_words is None:
            is_complete = len(self.scored) == len(self.words)
            return score > self.threshold and (is_complete or sum(map(str.isalnum, words)) >= MIN_NEW_WORDS)
        shortfall = min(1, (REFERENCE_WORDS - len(self.scored)) / (REFERENCE_WORDS - _EXACT_WORDS))
        if score <= self.threshold or score < self.threshold + shortfall * (1 - self.threshold) - 1e-9:
            return False
        return count_content_words(words - self.context_words) >= MIN_CONTENT_WORDS


def find_repeat_sources(words: Sequence[str], conversation_words: Sequence[str]) -> list[int]:
    """Return, for each of `words`, the latest index at which an n-gram that covers it occurred before, or -1.

    An n-gram also repeats another if only its counters differ, as in "7, 8, 9" after "1, 2, 3".
    """
    sources = [-1] * len(words)
    encoded_words = _encode_counters(words)
    for sequence in [words] if encoded_words == list(words) else [words, encoded_words]:
        latest_indices = dict.fromkeys(iter_ngrams(conversation_words, REPEAT_WORDS), IN_CONVERSATION)
        for index, ngram in enumerate(iter_ngrams(sequence, REPEAT_WORDS)):
            source = latest_indices.get(ngram, -1)
            latest_indices[ngram] = max(source, index)
            if source >= 0:
                covered = slice(index, index + REPEAT_WORDS)
                sources[covered] = [max(source, earlier) for earlier in sources[covered]]
    return sources


def _encode_counters(words: Sequence[str]) -> list[str]:
    """Replace each number or single letter in `words` by its difference from the previous one of its kind."""
    encoded = list(words)
    previous_values = {True: 0, False: 0}
    for index, word in enumerate(words):
        if (is_number := word.isdecimal()) or (len(word) == 1 and word.isascii() and word.isalpha()):
            value = int(word) if is_number else ord(word)
            encoded[index] = f"{is_number} {value - previous_values[is_number]}"
            previous_values[is_number] = value
    return encoded
