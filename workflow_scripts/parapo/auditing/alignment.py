"""Undo the differences of case, punctuation and markup between an output and the text that it reproduces."""

import re
from difflib import SequenceMatcher

from parapo.normalization import NormalizedWord, find_words

_MIN_BLOCK_WORDS = 4
"""A shorter run of equal words may be a chance match, which must not gain the reference's punctuation."""
_SHORT_SEPARATOR = re.compile(r"\s*+(?:(?:[^\w\s]|_)\s*+){0,6}")
"""Markup or more punctuation between two words of a reference is content, which the output must reproduce itself."""


def restore_formatting(output: str, reference: str) -> str:
    """Return `output` with each run of normalized words that `reference` also has replaced by its text there."""
    output_words = find_words(output)
    reference_words: list[NormalizedWord] = []
    for word in find_words(reference):
        if reference_words and not _SHORT_SEPARATOR.fullmatch(reference[reference_words[-1].end : word.start]):
            # No output word is empty, so this one ends a run.
            reference_words.append(word._replace(letters=""))
        reference_words.append(word)
    reference_letters, output_letters = ([word.letters for word in words] for words in (reference_words, output_words))
    parts, offset = [], 0
    for block in SequenceMatcher(None, reference_letters, output_letters, autojunk=False).get_matching_blocks():
        if block.size < _MIN_BLOCK_WORDS:
            continue
        start, end = reference_words[block.a].start, reference_words[block.a + block.size - 1].end
        preceding = output[offset : output_words[block.b].start]
        if block.b == 0 and _SHORT_SEPARATOR.fullmatch(reference[:start]):
            preceding = reference[:start]
        offset = output_words[block.b + block.size - 1].end
        parts += [preceding, reference[start:end]]
        if _SHORT_SEPARATOR.fullmatch(ending := reference[end:]) and ending.strip():
            parts.append(f"{ending} ")
    return "".join(parts) + output[offset:]
