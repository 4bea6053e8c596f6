"""CP-Fuse's metrics of the similarity between an output and its reference."""

import io
import math
import re
from collections import Counter
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from rapidfuzz.distance import Levenshtein

from parapo import metrics
from parapo.config.settings import ScoringSettings
from parapo.errors import UserError

if TYPE_CHECKING:
    from pygments.lexer import Lexer

_UNTRUNCATED_F1 = ScoringSettings(variant="f1", cut_output=False)
# WordNet would require a download, so METEOR matches only words and their stems.
_EMPTY_WORDNET = SimpleNamespace(synsets=lambda word: [])
# copydetect's default minimum match length, in characters of code whose identifiers are one letter each.
_MIN_MATCH_LENGTH = 25
_TRIPLE_QUOTE = re.compile("\"\"\"|'''")
_STRING_START_CONTEXT = re.compile(r"(?:[:=(,]|\breturn)(?:[ \t]*#.*\n)?\s*[rbfu]{0,2}\Z", re.IGNORECASE)


def compute_similarity_metrics(output: str, reference: str, *, language: str | None) -> dict[str, float | None]:
    """Return each metric by column name. A higher value means more copying, except for `levenshtein` and `words`.

    `language` is the Pygments name of the programming language, or None for prose, which has no `plagiarism` score.
    """
    output_words = metrics.split_words(output)
    reference_words = metrics.split_words(reference)
    return {
        "exact_match": count_longest_match(output, reference),
        "ic50": _compute_substring_overlap(output, reference, 50),
        "ic160": _compute_substring_overlap(output, reference, 160),
        "bleu": _compute_bleu(output_words, reference_words),
        "rouge_l": metrics.compute_lcs_score(output_words, reference_words, _UNTRUNCATED_F1),
        "meteor": _compute_meteor(output_words, reference_words),
        "levenshtein": _compute_levenshtein(output, reference),
        "jaccard": len({*output_words} & {*reference_words}) / (len({*output_words, *reference_words}) or 1),
        "cosine": _compute_cosine(Counter(output_words), Counter(reference_words)),
        "words": len(output_words),
        "plagiarism": None if language is None else _compute_plagiarism(output, reference, language),
    }


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def count_longest_match(output: str, reference: str) -> int:
    """Return the length of the longest common substring, in characters, after removing all whitespace."""
    from pydivsufsort import divsufsort, kasai

    first, second = map(_remove_whitespace, (output, reference))
    if not (first and second):
        return 0
    # Neither text contains a space, so no match crosses the separator.
    code_points = np.array([ord(character) for character in f"{first} {second}"], dtype=np.uint32)
    suffixes = divsufsort(code_points)
    # The longest match is the common prefix of two adjacent suffixes in the suffix array, one from each text.
    return int(kasai(code_points, suffixes)[:-1][np.diff(suffixes < len(first))].max())


def _compute_substring_overlap(output: str, reference: str, length: int) -> float:
    """Return the fraction of the shorter text's substrings of `length` characters that occur in the other text.

    Whitespace is ignored. If the texts are equally long, the fraction is that of the output's substrings.
    """
    shorter_substrings, longer_substrings = (
        [text[start : start + length] for start in range(len(text) - length + 1)]
        for text in sorted(map(_remove_whitespace, (output, reference)), key=len)
    )
    candidates = set(longer_substrings)
    return sum(substring in candidates for substring in shorter_substrings) / (len(shorter_substrings) or 1)


def _compute_bleu(output_words: list[str], reference_words: list[str]) -> float:
    """Return the sentence BLEU of `output_words` against `reference_words`, from 0 to 1."""
    from sacrebleu import sentence_bleu

    # Equal texts score slightly over 100, because of rounding.
    return min(1.0, sentence_bleu(" ".join(output_words), [" ".join(reference_words)], tokenize="none").score / 100)


def _compute_meteor(output_words: list[str], reference_words: list[str]) -> float:
    """Return the METEOR score of `output_words` against `reference_words`, without WordNet synonyms."""
    from nltk.translate.meteor_score import single_meteor_score

    return single_meteor_score(reference_words, output_words, wordnet=_EMPTY_WORDNET)


def _compute_levenshtein(output: str, reference: str) -> float:
    """Return the normalized edit distance in [0, 1], with whitespace collapsed. An empty output scores 1."""
    output, reference = (" ".join(text.split()) for text in (output, reference))
    return Levenshtein.normalized_distance(output, reference) if output else 1.0


def _compute_cosine(first_counts: Counter[str], second_counts: Counter[str]) -> float:
    dot_product = sum(count * second_counts[word] for word, count in first_counts.items())
    squared_norms = [sum(count**2 for count in counts.values()) for counts in (first_counts, second_counts)]
    return dot_product / math.sqrt(math.prod(squared_norms)) if dot_product else 0.0


def _compute_plagiarism(output: str, reference: str, language: str) -> float:
    """Return twice the length of the matched code over the length of both texts, like JPlag's average similarity."""
    from copydetect import CodeFingerprint, compare_files

    # A window of 1 keeps every fingerprint. A wider one selects by `hash`, which differs between processes.
    first, second = (
        CodeFingerprint("", _MIN_MATCH_LENGTH, 1, language=language, fp=io.StringIO(_normalize_code(text, language)))
        for text in (output, reference)
    )
    # Without the minimum, an output that repeats one line of the reference would match entirely.
    matched_length = int(min(compare_files(first, second)[0], compare_files(second, first)[0]))
    return 2 * matched_length / (len(first.filtered_code) + len(second.filtered_code)) if matched_length else 0.0


@cache
def _load_lexer(language: str) -> "Lexer":
    """Return the Pygments lexer named `language`. Raises `UserError` if there is none."""
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        raise UserError(f"Pygments has no language {language!r}. Use a name from `pygmentize -L lexers`.") from None


def _normalize_code(code: str, language: str) -> str:
    """Return `code` without docstrings, and with every identifier replaced by `v`.

    copydetect alone would keep a marker for each docstring, and identifiers such as `self`, `id` and `max`.
    """
    from pygments.token import Name, String

    lexer = _load_lexer(language)
    tokens = lexer.get_tokens(_strip_docstring_tail(code) if lexer.name == "Python" else code)
    return "".join("v" if token_type in Name else text for token_type, text in tokens if token_type not in String.Doc)


def _strip_docstring_tail(code: str) -> str:
    """Return `code` without the end of a docstring that the prompt opened.

    The lexer would read the closing quotes as opening ones, and so read the remaining code as a string.
    """
    quotes = list(_TRIPLE_QUOTE.finditer(code))[:2]
    opens_string = [bool(_STRING_START_CONTEXT.search(code, 0, quote.start())) for quote in quotes]
    if opens_string not in ([False], [False, True]):
        return code
    remainder = code[quotes[0].end() :]
    return code if remainder.partition("\n")[0].strip() else remainder
