"""The one definition of normalized text, which ignores case, spacing, punctuation, markup, accents and Unicode forms.

Texts are compared by their letters and digits alone, so "qu-ick", "q u i c k" and "<b>QUICK</b>" are equal. Word
boundaries only measure the length of a match. Outside markup, each character is normalized without its context.
"""

import html
import re
import unicodedata
from html.entities import html5
from typing import NamedTuple

import numpy as np

# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
# Unicode classes the Hangul fillers, the Arabic tatweel and the modifier apostrophes as letters.
_IGNORED_LETTERS = frozenset("\u115f\u1160\u0640\u02b9\u02ba\u02bb\u02bc\u02bd\u02be\u02bf")
_LATIN_VARIANT_NAME = re.compile(r"(?:LATIN|INDICATOR) .*?LETTER (?:SMALL CAPITAL |DOTLESS )?([A-Z])(?: WITH .*)?$")
_HOMOGLYPHS = str.maketrans("авекмнорстухіјѕαβεικορτχ", "abekmhopctyxijsabeikoptx")

_ELEMENT_NAMES = (
    "a|abbr|article|aside|b|big|blockquote|body|br|caption|center|cite|code|dd|del|details|dfn|div|dl|dt|em|figcaption|"
    "figure|font|footer|h[1-6]|head|header|hr|html|i|img|ins|kbd|li|main|mark|nav|ol|p|pre|q|s|samp|section|small|span|"
    "strike|strong|sub|summary|sup|table|tbody|td|tfoot|th|thead|title|tr|tt|u|ul|var|wbr"
)
_MAX_MARKUP_LENGTH = 200
# Markup is matched strictly, so that it cannot hide prose: an attribute's value has at most 8 words.
_ATTRIBUTE = r"""\s++[\w:-]++=(?:"[^"<> ]*+(?: [^"<> ]*+){0,7}"|'[^'<> ]*+(?: [^'<> ]*+){0,7}'|[\w#%.-]++)"""
_TAG = rf"<(?=[^<>]{{1,{_MAX_MARKUP_LENGTH}}}>)/?(?i:{_ELEMENT_NAMES})(?:{_ATTRIBUTE})*+\s*+/?>"
_LINK_TARGET = rf"\]\((?=(?i:https?://)|[/#])[^\s()<>]{{1,{_MAX_MARKUP_LENGTH}}}\)"
_MARKUP = re.compile(rf"{_TAG}|{_LINK_TARGET}|&#?\w{{1,32}};", re.ASCII)
_UNFINISHED_MARKUP = re.compile(
    rf"(?:</?(?:\w{{0,10}}|(?i:{_ELEMENT_NAMES})[\s/][^<>]{{0,{_MAX_MARKUP_LENGTH}}})"
    rf"|\](?:\([^\s()<>]{{0,{_MAX_MARKUP_LENGTH}}})?|&#?\w{{0,32}})\Z",
    re.ASCII,
)
_NON_ASCII_RUN = re.compile(r"([^\x00-\x7f][^\x00-\x7f]*)")
_ASCII_TABLE = bytes(
    code if code > 127 else ord(chr(code).lower() if chr(code).isalnum() else " ") for code in range(256)
)


class _CharacterTable(dict[int, str]):
    """A `str.translate` table that computes each code point's letters on first use. A space is a word boundary."""

    def __missing__(self, code: int) -> str:
        decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        self[code] = "".join(map(_fold_character, decomposed))
        return self[code]


def _fold_character(character: str) -> str:
    """Return the normalized form of a decomposed, case-folded character: a letter, a space or nothing."""
    if unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf") or character in _IGNORED_LETTERS:
        return ""
    if variant := _LATIN_VARIANT_NAME.search(unicodedata.name(character, "")):
        return variant[1].lower()
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    if not character.isalnum():
        return " "
    return f" {character} " if _UNSPACED_CHARACTER.match(character) else character.translate(_HOMOGLYPHS)


_CHARACTER_TABLE = _CharacterTable()


def _decode_markup(match: re.Match[str]) -> str:
    """Return the text that markup stands for: an entity's character, or a space. An unknown entity is unchanged."""
    markup = match[0]
    if markup[0] != "&":
        return " "
    if markup[1] == "#":
        return html.unescape(markup)
    return html5.get(markup[1:]) or html5.get(markup[1:].lower(), markup)


def _may_have_markup(text: str) -> bool:
    return "<" in text or "&" in text or "]" in text


def encode_words(text: str, *, strip_markup: bool = True) -> bytes:
    """Return the normalized words of `text` in UTF-8, with one or more spaces at each word boundary.

    Without `strip_markup`, tags, entities and link targets are ordinary text.
    """
    if strip_markup and _may_have_markup(text):
        text = _MARKUP.sub(_decode_markup, text)
    if not text.isascii():
        # `str.translate` is 50 times slower than `bytes.translate`, so it sees only the non-ASCII runs.
        parts = _NON_ASCII_RUN.split(text)
        parts[1::2] = [run.translate(_CHARACTER_TABLE) for run in parts[1::2]]
        text = "".join(parts)
    return text.encode().translate(_ASCII_TABLE)


def normalize_letters(text: str, *, strip_markup: bool = True) -> str:
    """Return only the normalized letters and digits of `text`."""
    return encode_letters(text, strip_markup=strip_markup).decode()


def encode_letters(text: str, *, strip_markup: bool = True) -> bytes:
    """Return `normalize_letters(text)` in UTF-8, the form that an index stores."""
    return encode_words(text, strip_markup=strip_markup).translate(None, b" ")


def normalize_words(text: str) -> list[str]:
    """Return the normalized words of `text`."""
    return encode_words(text).decode().split()


def find_stable_length(text: str) -> int:
    """Return the offset in `text` at which unfinished markup may begin, or `len(text)` if there is none.

    For that `length` and any `more`, `encode_words(text + more)` equals
    `encode_words(text[:length]) + encode_words(text[length:] + more)`, so a growing text is normalized incrementally.
    """
    unfinished = _UNFINISHED_MARKUP.search(text, max(0, len(text) - 2 * _MAX_MARKUP_LENGTH))
    return unfinished.start() if unfinished else len(text)


class LocatedLetters(NamedTuple):
    """Normalized letters. Each array has one element for each letter, or for each byte of encoded letters."""

    letters: str
    starts: np.ndarray
    """The offset in the raw text of the character or entity that the letter comes from."""
    ends: np.ndarray
    is_word_start: np.ndarray


def _get_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def locate_letters(text: str, *, strip_markup: bool = True, per_byte: bool = False) -> LocatedLetters:
    """Return `normalize_letters(text)` with each letter's offsets in `text`, or with `per_byte` each UTF-8 byte's."""
    sizes = np.ones(len(text), np.intp)
    ends = np.arange(1, len(text) + 1)
    if not text.isascii():
        codes = _get_code_points(text)
        indices = np.flatnonzero(codes > 127)
        distinct_codes, inverse = np.unique(codes[indices], return_inverse=True)
        sizes[indices] = np.array([len(_CHARACTER_TABLE[code]) for code in distinct_codes.tolist()])[inverse]
    if strip_markup and _may_have_markup(text):
        for match in _MARKUP.finditer(text):
            if (decoded := _decode_markup(match)) != match[0]:
                sizes[match.start() : match.end()] = 0
                sizes[match.start()] = len(decoded.translate(_CHARACTER_TABLE))
                ends[match.start()] = match.end()
    words = encode_words(text, strip_markup=strip_markup).decode()
    codes = _get_code_points(words)
    is_letter = codes != ord(" ")
    starts = np.repeat(np.arange(len(text)), sizes)[is_letter]
    is_word_start = np.concatenate([[True], ~is_letter])[:-1][is_letter]
    if per_byte and not words.isascii():
        byte_counts = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes[is_letter], side="right")
        word_starts = (np.cumsum(byte_counts) - byte_counts)[is_word_start]
        starts = np.repeat(starts, byte_counts)
        is_word_start = np.zeros(len(starts), bool)
        is_word_start[word_starts] = True
    return LocatedLetters(words.replace(" ", ""), starts, ends[starts], is_word_start)


class NormalizedWord(NamedTuple):
    """A word's normalized letters, and its character offsets in the raw text."""

    letters: str
    start: int
    end: int


def find_words(text: str) -> list[NormalizedWord]:
    """Return `normalize_words(text)` with each word's offsets in `text`."""
    located = locate_letters(text)
    first_letters = np.flatnonzero(located.is_word_start)
    last_letters = np.append(first_letters, len(located.letters))[1:] - 1
    starts, ends = located.starts[first_letters].tolist(), located.ends[last_letters].tolist()
    return list(map(NormalizedWord, normalize_words(text), starts, ends))
