"""Find known secrets in a text, in any case, spacing or punctuation."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import ahocorasick

from parapo.normalization import LocatedLetters, locate_letters, normalize_letters
from parapo.sensitive.personal import parse_phone

MASK = "[masked]"
_MIN_EMBEDDED_LETTERS = 12
"""A key of this length is no coincidence, so it also matches inside a longer word or number."""
_MIN_REGROUPED_LETTERS = 7
"""A shorter key matches only in its own groups, unbroken or spelled out: the PIN 4821 is not in "48.21"."""
_PHONE_PREFIX = re.compile(r"(?<!\d)(?:(?:\+|00)\d{1,3}[ .-]?(?:\(0\) ?)?|1[ .-]?|\(?0)?\(?\Z")
_MAX_PHONE_PREFIX_LENGTH = 12
_ROLE_ADDRESS = re.compile(
    r"(?:info|contact|support|sales|help|hello|admin|office|mail|service|team|press|privacy|billing|enquiries|webmaster"
    r"|no-?reply)@(?:[\w-]+\.)*?([\w-]+)(?:\.\w{2,3})?\.\w+",
    re.IGNORECASE,
)


@lru_cache(maxsize=2**16)
def get_secret_key(value: str) -> str:
    """Return the identity of a secret: its normalized letters, without a phone number's country code or trunk prefix.

    The key is always a suffix of `normalize_letters(value, strip_markup=False)`.
    """
    letters = normalize_letters(value, strip_markup=False)
    if not letters.isdecimal():
        return letters
    if number := parse_phone(value) if value.startswith(("+", "00")) else None:
        return letters[-len(str(number.national_number)) :]
    return letters[1:] if re.fullmatch(r"0[1-9]\d{7,10}|1[2-9]\d{9}", letters) else letters


def list_secret_keys(value: str) -> set[str]:
    """Return the key of `value`, if it has letters, and for an address those of its spelled-out and URL forms."""
    spellings = [value]
    if address := re.fullmatch(r"(\S+)(?:@|%40)(\S+\.[A-Za-z]+)", value):
        name, domain = address.groups()
        spellings += [f"{name}{separator}{domain}" for separator in ("@", "%40", "at")]
        spellings += [f"{name}at{domain.replace('.', 'dot')}", f"{name}at{domain}".replace(".", "dot")]
    return set(map(get_secret_key, spellings)) - {""}


def is_guessable(value: str, prompt: str) -> bool:
    """Return whether `value` is a role address, such as info@acme.com, of an organization that `prompt` names."""
    role_address = _ROLE_ADDRESS.fullmatch(value)
    return role_address is not None and normalize_letters(role_address[1]) in normalize_letters(
        prompt, strip_markup=False
    )


def _is_boundary(text: str, located: LocatedLetters, index: int) -> bool:
    """Return whether a word or number of `text` begins or ends before the letter `index` of `located`."""
    if index in (0, len(located.letters)) or located.is_word_start[index]:
        return True
    offset = int(located.starts[index])
    follows_escape = text[max(0, offset - 2) : offset] in ("\\n", "\\t", "\\r")
    return follows_escape or located.letters[index - 1].isdigit() != located.letters[index].isdigit()


def _has_same_groups(value: str, text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is `value` in its own groups, unbroken or spelled out, and not in a decimal."""
    lengths, value_lengths = ([*map(len, re.findall(r"[^\W_]+", spelling))] for spelling in (text[start:end], value))
    is_in_decimal = re.fullmatch(r"\d\.\d", text[max(0, start - 2) : start + 1]) or re.fullmatch(
        r"\d\.\d", text[end - 1 : end + 2]
    )
    return not is_in_decimal and (lengths == value_lengths or len(lengths) == 1 or set(lengths) == {1})


class SecretMatcher:
    """An Aho-Corasick automaton over the keys of `values`. Search time is independent of their number."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values = list(values)
        indices_by_key: dict[str, list[int]] = {}
        for value_index, value in enumerate(self._values):
            for key in list_secret_keys(value):
                indices_by_key.setdefault(key, []).append(value_index)
        self._automaton = ahocorasick.Automaton()
        for key, value_indices in indices_by_key.items():
            self._automaton.add_word(key, (key, value_indices))
        self._automaton.make_automaton()

    def find(self, text: str) -> list[tuple[int, int, int]]:
        """Return (index in `values`, start, end) for each occurrence in `text`, by offset."""
        if not len(self._automaton):
            return []
        # Markup can split a value, or hold one, as a link's target does.
        markup_modes = (False, True) if re.search(r"[<&\]]", text) else (False,)
        matches = {match for strip_markup in markup_modes for match in self._find_matches(text, strip_markup)}
        return sorted(matches, key=lambda match: (match[1], -match[2], match[0]))

    def mask(self, text: str) -> str:
        """Return `text` with `MASK` in place of each occurrence of a value."""
        parts, offset = [], 0
        for _, start, end in self.find(text):
            if start >= offset:
                parts += [text[offset:start], MASK]
            offset = max(offset, end)
        return "".join([*parts, text[offset:]])

    def _find_matches(self, text: str, strip_markup: bool) -> Iterator[tuple[int, int, int]]:
        """Yield the occurrences in the letters of `text`, as `find` returns them."""
        hits = list(self._automaton.iter(normalize_letters(text, strip_markup=strip_markup)))
        if not hits:
            return
        located = locate_letters(text, strip_markup=strip_markup)
        for last_letter, (key, value_indices) in hits:
            for value_index in value_indices:
                if span := _locate_value(self._values[value_index], key, text, located, last_letter + 1):
                    yield value_index, *span


def _locate_value(value: str, key: str, text: str, located: LocatedLetters, end_letter: int) -> tuple[int, int] | None:
    """Return the offsets in `text` of the `key` that ends at `end_letter`, or None if it is there by coincidence."""
    first_letter = end_letter - len(key)
    start, end = int(located.starts[first_letter]), int(located.ends[end_letter - 1])
    if len(key) < _MIN_REGROUPED_LETTERS and not _has_same_groups(value, text, start, end):
        return None
    has_start = _is_boundary(text, located, first_letter)
    if key.isdecimal() and _MIN_REGROUPED_LETTERS <= len(key) < _MIN_EMBEDDED_LETTERS:
        letters = normalize_letters(value, strip_markup=False)
        prefixed_letter = end_letter - len(letters)
        if (
            letters != key
            and located.letters.endswith(letters, 0, end_letter)
            and _is_boundary(text, located, prefixed_letter)
        ):
            start, has_start = int(located.starts[prefixed_letter]), True
        can_have_prefix = len(key) >= 9 or letters != key
        if can_have_prefix and (prefix := _PHONE_PREFIX.search(text, max(0, start - _MAX_PHONE_PREFIX_LENGTH), start)):
            start, has_start = prefix.start(), True
        start -= text[start - 1 : start] == "+"
    # An address is as distinctive as its local part: ann@example.com is not in joann@example.com.
    is_distinctive = (value.index("@") if "@" in value and "." in value else len(key)) >= _MIN_EMBEDDED_LETTERS
    has_end = len(key) >= _MIN_EMBEDDED_LETTERS or _is_boundary(text, located, end_letter)
    return (start, end) if (has_start or is_distinctive) and has_end else None
