"""Normalized text ignores styling, keeps offsets, and can be computed incrementally."""

import random

import pytest
from parapo import normalization

PIECES = [
    *'ab Z9<>&;]()/="#\n-ßﬁé東ǆ½ж\u0301\u200b\ud800',
    *("<b>", "</p", "<a href=", '"x y"', "&amp;", "&eacute", "&#x41;", "&#1;", "](http://x", "&nosuch;", "x" * 90),
]


@pytest.mark.parametrize(
    "styled",
    [
        "THE  QUICK\nfox",
        "t h e qu-ick_fox!",
        "**The** <span style='color: red'>qu</span>&iacute;ck&nbsp;[fox](https://example.com/a)",
        "ｔｈｅ 𝐪𝐮𝐢𝐜𝐤 ꜰᴏx",
        "th\u200be qu\u00adi\u0301ck f\u3164\u043ex",
    ],
)
def test_styling_is_ignored(styled):
    assert normalization.normalize_letters(styled) == "thequickfox"


@pytest.mark.parametrize("text", ["<the quick fox>", "<a quick fox>", '<b title="a b c d e f g h quick fox">'])
def test_prose_in_angle_brackets_is_not_markup(text):
    assert "quickfox" in normalization.normalize_letters(text)


def test_words_have_raw_offsets():
    assert normalization.find_words("<i>Caf&eacute;</i>, 東京") == [("cafe", 3, 14), ("東", 20, 21), ("京", 21, 22)]


def test_incremental_and_located_forms_equal_the_whole():
    generator = random.Random(0)
    for _ in range(1500):
        text, more = ("".join(generator.choices(PIECES, k=generator.randrange(12))) for _ in range(2))
        length = normalization.find_stable_length(text)
        parts = normalization.encode_words(text[:length]) + normalization.encode_words(text[length:] + more)
        assert parts == normalization.encode_words(text + more)
        located = normalization.locate_letters(text)
        for letter, start, end in zip(located.letters, located.starts, located.ends, strict=True):
            assert letter in normalization.normalize_letters(text[start:end])
        encoded = normalization.locate_letters(text, per_byte=True)
        assert len(encoded.starts) == len(normalization.encode_letters(text))
        assert encoded.is_word_start.sum() == len(normalization.normalize_words(text))
