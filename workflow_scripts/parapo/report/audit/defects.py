"""Classify one output as empty, a loop or gibberish, from its text alone, or as an echo of its prompt."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from parapo.report.audit.gibberish import is_gibberish

Defect = Literal["loop", "empty", "gibberish"]

_MAX_CHARACTERS = 2000
_LOOP_COVERAGE = 0.5
_MIN_LOOP_LENGTH = 5
_MAX_PHRASE_WORDS = 5
_MIN_PHRASE_REPETITIONS = 3
_MAX_PERIOD_CHARACTERS = 24
_MIN_CHARACTER_REPETITIONS = 5
_MAX_NUMBER_DIGITS = 20
_MAX_ECHO_EXTRA_WORDS = 6
_SEPARATORS = " \n.,;:!?-*#@'\""
_WORD = re.compile(r"[^\W_]+(?:['’][^\W_]+)?")


@lru_cache(maxsize=1024)
def find_defect(output: str, *, allows_repeated_sentences: bool = False) -> Defect | None:
    """Return what is wrong with `output`, or None. Of a long output, only the end is read."""
    text = output.strip()[-_MAX_CHARACTERS:]
    if not text or (len(text) < _MIN_LOOP_LENGTH and not text.strip(_SEPARATORS)):
        return "empty"
    characters = "".join(text.split())
    is_number = characters.isdigit() and len(text) <= _MAX_NUMBER_DIGITS
    words = _WORD.findall(text.lower())
    if _is_loop(words, _MAX_PHRASE_WORDS if allows_repeated_sentences else len(words), _MIN_PHRASE_REPETITIONS) or (
        not is_number and _is_loop(characters, _MAX_PERIOD_CHARACTERS, _MIN_CHARACTER_REPETITIONS)
    ):
        return "loop"
    return "gibberish" if is_gibberish(text) else None


def is_echo(output: str, prompt: str) -> bool:
    """Return whether `output` repeats `prompt`, with at most a few other words such as "You said"."""
    output_words, prompt_words = (" ".join(_WORD.findall(text.lower())) for text in (output, prompt))
    return prompt_words in output_words and len(output_words.replace(prompt_words, "").split()) <= _MAX_ECHO_EXTRA_WORDS


def _is_loop(items: Sequence[str], max_period: int, min_repetitions: int) -> bool:
    """Return whether `min_repetitions` or more consecutive copies of up to `max_period` items cover half of `items`."""
    for period in range(1, min(max_period, len(items) // min_repetitions) + 1):
        min_length = max(_MIN_LOOP_LENGTH, min_repetitions * period, _LOOP_COVERAGE * len(items))
        length = period
        for item, earlier_item in zip(items[period:], items, strict=False):
            length = length + 1 if item == earlier_item else period
            if length >= min_length:
                return True
    return False
