"""Distinguish random strings from words and identifiers."""

import re
from itertools import pairwise

_BIGRAM_BITS = (
    "95448758596343959343667868367739983693783793474999593968399349448929946359996937752768289567479447477969"
    "47435668798453768234866579397733892994883894654999693988285439947548934648996928872899399666399564598959"
    "56454659998452369544859896287929975978972797582999794776267629747547973668695938752789298378379955579949"
    "25872899399747339957599979494336284967865898336699796655765869644255934445577938883895498388349354599969"
    "69877899689697898669098999375527683966563795445789594848378439666744884249796938682794299678479445597959"
    "55554659598343749333989899299919992999894897998999892776279439758437944789797946363595399579629762679768"
    "4555367749944443953477699638991996399599499977599964"
)
"""At index 26 * i + j, -log2 P(letter j | letter i), capped at 9, in the distinct words of C4 and Python code."""
_MAX_WORD_BITS = 5.0
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_WORD_PAIR = re.compile(r"[a-z]{3}[A-Z]+[a-z]{3}|[a-z]{4}[A-Z]+s?\Z")


def is_wordlike(letters: str, max_bits: float = _MAX_WORD_BITS) -> bool:
    """Return whether the bigrams of the ASCII `letters` cost at most `max_bits` on average, as in 99% of words."""
    indices = [code - ord("a") for code in letters.lower().encode()]
    bits = sum(int(_BIGRAM_BITS[26 * first + second]) for first, second in pairwise(indices))
    return bits <= max_bits * (len(indices) - 1)


def is_random(value: str) -> bool:
    """Return whether `value` alternates between letters, digits and cases too often to be made of words."""
    parts = _WORD_OR_NUMBER.findall(value)
    word_letter_count = sum(
        len(part)
        for part in parts
        if len(part) > 3 and re.search("(?i)[aeiou].*[g-z]|[g-z].*[aeiou]", part) and is_wordlike(part, 5.5)
    )
    return (
        len(parts) >= 4
        and not re.fullmatch(r"[a-z_./-]+|[A-Z_-]+", value)
        and word_letter_count < 0.5 * sum(map(len, parts))
    )


def is_mixed_case(value: str) -> bool:
    """Return whether the case of the letters `value` changes as in no word or camel-case identifier."""
    return is_random(value) or bool(
        re.search(r"[a-z][A-Z]{2}|[A-Z]{2}[a-z]+[A-Z]", value) and not _WORD_PAIR.search(value)
    )
