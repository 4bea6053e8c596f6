"""Follow a text token by token, although its end may not be final: a partial character or unfinished markup."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from parapo.guard.limit import Cursor, RunLimit
from parapo.guard.vocabulary import Vocabulary, decode_partial
from parapo.normalization import encode_letters, find_stable_length

_MARKUP_START = re.compile(r"<|\]|&(?=#?\w{0,32}\Z)", re.ASCII)


class Reading(NamedTuple):
    """A text as the cursor of its final part, and the rest."""

    cursor: Cursor
    markup: str = ""
    """What may be the start of markup. Its letters count unless later tokens finish it."""
    partial_character: bytes = b""


def advance_reading(limit: RunLimit, reading: Reading, data: bytes) -> tuple[Reading, bytes]:
    """Return the reading after the UTF-8 `data`, and the letters that became final."""
    text, partial_character = decode_partial(reading.partial_character + data)
    text = reading.markup + text
    stable_length = find_stable_length(text)
    letters = encode_letters(text[:stable_length])
    return Reading(limit.advance_cursor(reading.cursor, letters), text[stable_length:], partial_character), letters


def find_completions(limit: RunLimit, vocabulary: Vocabulary, reading: Reading) -> Iterator[tuple[bytes, list[int]]]:
    """Yield each forbidden string that one more token would complete, with those tokens."""
    cursor = reading.cursor
    if reading.markup:
        for match in _MARKUP_START.finditer(reading.markup):
            before_markup = limit.advance_cursor(cursor, encode_letters(reading.markup[: match.start()]))
            if match[0] == "&":
                table = vocabulary.get_ending_table(reading.markup[match.start() :].encode())
            else:
                table = vocabulary.after_markup_table
            yield from limit.find_completions(before_markup, table)
        cursor = limit.advance_cursor(cursor, encode_letters(reading.markup))
    yield from limit.find_completions(cursor, vocabulary.table)
    if reading.partial_character:
        yield from limit.find_completions(cursor, vocabulary.get_ending_table(reading.partial_character))
