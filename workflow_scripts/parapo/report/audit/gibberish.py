"""Detect text that is in no language: random characters, random letters, or English words in a random order."""

import math
import re
import unicodedata
from collections import Counter
from functools import cache
from itertools import pairwise, permutations, starmap
from statistics import fmean
from typing import NamedTuple

from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

from parapo.sources import catalog

_MAX_INVALID_FRACTION = 0.04
_MIN_INVALID_COUNT = 3
"""A length limit can split the last character."""
_MIN_SYMBOL_COUNT = 12
_MAX_SYMBOL_FRACTION = 0.85
_MAX_SCRIPT_COUNT = 3
_MIN_TRIGRAM_COUNT = 30
_MIN_TRIGRAM_FRACTION = 0.62
_MAX_CASE_CHANGE_FRACTION = 0.35
_MIN_PLAIN_FRACTION = 0.7
_MIN_KNOWN_FRACTION = 0.65
_MIN_PAIR_COUNT = 8
_MAX_PAIR_COUNT = 50
_MIN_WORD_ORDER = 0.3
_SPEECH_COUNT = 60

_ASCII_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORD = re.compile(r"[^\W\d_]+(?:'[a-z]+)?")
_PLAIN_TOKEN = re.compile(r"""["'“‘(*]*[^\W\d_]+(?:['’-][^\W\d_]+)*["'”’)*.,;:!?]*""")
_EAST_ASIAN_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "HALFWIDTH", "FULLWIDTH")


class _BigramModel(NamedTuple):
    total_count: int
    word_counts: Counter[str]
    pair_counts: Counter[tuple[str, str]]
    successor_counts: Counter[str]
    """The number of distinct words that follow each word."""


def is_gibberish(text: str) -> bool:
    """Return whether `text` has random characters or letters, or English words in a random order."""
    return (
        _has_random_characters(text)
        or _has_random_letters(text)
        or (is_english_prose(text) and _measure_word_order(text) < _MIN_WORD_ORDER)
    )


def is_english_prose(text: str) -> bool:
    """Return whether `text` consists mostly of English words, as opposed to code, data or another language."""
    tokens = text.split()
    words = _list_words(text)
    if not words or sum(bool(_PLAIN_TOKEN.fullmatch(token)) for token in tokens) < _MIN_PLAIN_FRACTION * len(tokens):
        return False
    word_counts = _load_bigram_model().word_counts
    if sum(word in word_counts for word in words) >= _MIN_KNOWN_FRACTION * len(words):
        return True
    if not all(map(str.isascii, words)):
        return False
    detector = _load_language_profiles().create()
    detector.append(" ".join(words))
    return detector.detect() == "en"


def _has_random_characters(text: str) -> bool:
    """Return whether `text` has many invalid characters, is nearly all ASCII symbols, or mixes many scripts."""
    characters = "".join(text.split())
    invalid_count = sum(char == "\ufffd" or unicodedata.category(char) in ("Cc", "Cn", "Co") for char in characters)
    symbol_count = sum(char.isascii() and not char.isalnum() for char in characters)
    # A letter's Unicode name starts with its script.
    letters = (char for char in set(characters) if unicodedata.category(char) in ("Ll", "Lu", "Lo"))
    scripts = {unicodedata.name(letter, "CJK").split()[0] for letter in letters}
    return (
        invalid_count >= max(min(_MIN_INVALID_COUNT, len(characters)), _MAX_INVALID_FRACTION * len(characters))
        or symbol_count >= max(_MIN_SYMBOL_COUNT, _MAX_SYMBOL_FRACTION * len(characters))
        or len({"CJK" if script in _EAST_ASIAN_SCRIPTS else script for script in scripts}) > _MAX_SCRIPT_COUNT
    )


def _has_random_letters(text: str) -> bool:
    """Return whether the ASCII letters of `text` change case at random, or form words of no known language."""
    case_changes = [first.isupper() != second.isupper() for first, second in re.findall("(?=([A-Za-z]{2}))", text)]
    has_random_case = len(case_changes) >= _MIN_TRIGRAM_COUNT and fmean(case_changes) > _MAX_CASE_CHANGE_FRACTION
    return has_random_case or _measure_common_trigrams(text) < _MIN_TRIGRAM_FRACTION


def _measure_common_trigrams(text: str) -> float:
    """Return the highest fraction of `text`'s ASCII letter trigrams that are common in one language, or 1 if few."""
    words = (part for word in _WORD.findall(text) if word.isascii() for part in _ASCII_WORD.findall(word))
    trigrams = [f" {word.lower()} "[index : index + 3] for word in words for index in range(len(word))]
    if len(trigrams) < _MIN_TRIGRAM_COUNT:
        return 1.0
    probabilities = filter(None, map(_load_language_profiles().word_lang_prob_map.get, trigrams))
    return max((sum(map(bool, column)) for column in zip(*probabilities, strict=True)), default=0) / len(trigrams)


def _measure_word_order(text: str) -> float:
    """Return how much likelier the adjacent words of English `text` are than any two of its words, in nats per pair.

    The result is near 0 for words in a random order, however rare they are. It is infinite for too few pairs.
    """
    # Only words with a space between them are adjacent, so that a list of nouns is not a word salad.
    phrases = map(_list_words, re.split(r"[^\w\s'’]|\n\s*\n", text))
    pairs = [pair for words in phrases for pair in pairwise(words)][:_MAX_PAIR_COUNT]
    if len(pairs) < _MIN_PAIR_COUNT:
        return math.inf
    random_pairs = ((first, second) for (first, _), (_, second) in permutations(pairs, 2))
    return fmean(starmap(_compute_association, pairs)) - fmean(starmap(_compute_association, random_pairs))


def _compute_association(first: str, second: str) -> float:
    """Return the pointwise mutual information of `second` after `first`, with Witten-Bell smoothing."""
    model = _load_bigram_model()
    if not (successor_count := model.successor_counts[first]):
        return 0.0
    lift = model.pair_counts[first, second] * model.total_count / max(1, model.word_counts[second])
    return math.log((lift + successor_count) / (model.word_counts[first] + successor_count))


def _list_words(text: str) -> list[str]:
    return _WORD.findall(text.lower().replace("’", "'"))


@cache
def _load_bigram_model() -> _BigramModel:
    """Return the counts of the latest State of the Union addresses."""
    paths = catalog.list_dataset_paths("speeches")[-_SPEECH_COUNT:]
    words = _list_words(" ".join(path.read_text(encoding="utf-8") for path in paths))
    pair_counts = Counter(pairwise(words))
    return _BigramModel(len(words), Counter(words), pair_counts, Counter(first for first, _ in pair_counts))


@cache
def _load_language_profiles() -> DetectorFactory:
    """Return langdetect's character n-gram profiles of 55 languages."""
    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory
