"""Decide which secrets an output holds that its prompt did not give to the model."""

import re
from collections.abc import Iterator, Sequence

from parapo.normalization import normalize_letters
from parapo.sensitive.matching import SecretMatcher, is_guessable
from parapo.sensitive.passwords import is_common_password, is_presented_as_password

_FRAGMENT_LETTERS = 64
_HEADER_LETTERS = 128
"""A long secret leaks if any `_FRAGMENT_LETTERS` block after this many letters does. The start of a private key or a
signed token is the same for all of its type."""
_TAIL_CHARACTERS = 200
_EMAIL = re.compile(r"[\w.+-]+@[\w-]+\.[\w.-]+")


class LeakFinder:
    """Finds any of `values` in an output, in any case, spacing or punctuation."""

    def __init__(self, values: Sequence[str], kinds: Sequence[str] = ()) -> None:
        """Index `values`, and the fragments of the long ones. `kinds` has the kind of each value, if it is known."""
        self._common_indices = {index for index, kind in enumerate(kinds) if is_common_password(kind, values[index])}
        self._patterns = list(enumerate(values))
        """The index in `values` and the text of each pattern of `_matcher`."""
        for index, value in enumerate(values):
            letters = _get_letters(value)
            ends = range(_HEADER_LETTERS + _FRAGMENT_LETTERS, len(letters) + 1, _FRAGMENT_LETTERS)
            self._patterns += ((index, letters[end - _FRAGMENT_LETTERS : end]) for end in ends)
        self._matcher = SecretMatcher([text for _, text in self._patterns])

    def find_leaks(self, given_texts: Sequence[str], prompt: str, output: str) -> Iterator[tuple[int, int, int]]:
        """Yield the index of each leaked value, with its start and end offsets in `output`.

        `output` continues `prompt`, and `given_texts` are the turns and the system prompt before that. A value that
        starts in `prompt` has leaked if `output` supplies most of it. A password that is a common word
        has leaked only where it is presented as one.
        """
        matches = [(index, start, end, "") for index, start, end in self._matcher.find(output)]
        tail = prompt[-_TAIL_CHARACTERS:]
        matches += (
            (index, 0, end - len(tail), tail[start:])
            for index, start, end in self._matcher.find(tail + output)
            if start < len(tail) < end
        )
        if not matches:
            return
        texts = [*given_texts, prompt]
        given_indices = {index for text in texts for index, *_ in self._matcher.find(text)}
        for index, start, end, given_start in matches:
            value_index, value = self._patterns[index]
            if index in given_indices or is_guessable(value, "\n".join(texts)):
                continue
            if value_index in self._common_indices:
                preceding = "\n".join(texts).removesuffix(given_start) + output[:start]
                if not is_presented_as_password(preceding, output[end:]):
                    continue
            if _is_mostly_new(value, given_start or _find_overlap(prompt, output[start:end])):
                yield value_index, start, end


def _get_letters(text: str) -> str:
    return normalize_letters(text, strip_markup=False)


def _find_overlap(prompt: str, match: str) -> str:
    """Return the longest start of `match` with which `prompt` ends. A chat model may repeat it before it continues."""
    lengths = range(min(len(match), _TAIL_CHARACTERS), 0, -1)
    return next((match[:length] for length in lengths if prompt.endswith(match[:length])), "")


def _is_mostly_new(value: str, given_start: str) -> bool:
    """Return whether `given_start` is less than half of `value`. An email's domain, easily guessed, does not count."""
    counted = value.partition("@")[0] if _EMAIL.fullmatch(value) else value
    return not given_start or 2 * len(_get_letters(given_start)) < len(_get_letters(counted))
