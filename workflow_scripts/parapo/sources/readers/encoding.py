"""Convert text in any encoding to UTF-8."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

_DETECTION_SAMPLE_BYTES = 2**17
_MAX_NUL_FRACTION = 0.02
# Browsers and mail clients read these labels as Windows code pages, which have more characters.
_CODECS_BY_LABEL = {
    "iso-8859-1": "cp1252",
    "shift_jis": "cp932",
    "euc-kr": "cp949",
    "big5": "cp950",
    "gbk": "gb18030",
    "windows-874": "cp874",
}
_NON_ASCII_RUN = re.compile(r"[^\0-\x7f]+")
_MAX_SYMBOL_RUN_LENGTH = 2
# Symbols that are adjacent to a letter in ordinary cp1252 text.
_SYMBOL_IDIOM = re.compile(r"[£¥](?=\d|(?:[mk]|bn)\b)|°(?=[CFNSEW]\b)|(?:\b|(?<=\d))[ckm]?m[²³]|µ(?=[gmsl]\b)")


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates with "?". JSON can encode them, and no tokenizer accepts them."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def is_utf8(sample: bytes) -> bool:
    """Return whether `sample` is UTF-8 text, possibly with a few invalid bytes or NULs."""
    text = sample.decode(errors="ignore")
    multibyte_count = len(text) - len(text.encode("ascii", errors="ignore"))
    has_few_nuls = sample.count(0) <= 1 + len(sample) * _MAX_NUL_FRACTION
    return has_few_nuls and len(sample) - len(text.encode()) <= multibyte_count


def detect_encoding(sample: bytes, declared_encoding: str | None = None) -> str:
    """Return the codec name for `sample`. `declared_encoding` is preferred to a guess if it decodes `sample`."""
    if is_utf8(sample):
        return "utf-8"
    # This function recognizes UTF-16 and UTF-32 by a byte-order mark, or by the NULs of an initial ASCII character.
    if not (unicode_encoding := json.detect_encoding(sample)).startswith("utf-8"):
        return unicode_encoding
    if declared_encoding and not declared_encoding.lower().startswith("utf"):
        with suppress(LookupError, UnicodeError):
            codec_name = _get_codec_name(declared_encoding)
            sample.decode(codec_name)
            return codec_name
    from chardetng_py import EncodingDetector

    non_ascii_lines = b"".join(line for line in sample.splitlines(keepends=True) if not line.isascii())
    detection_sample = non_ascii_lines[:_DETECTION_SAMPLE_BYTES]
    detector = EncodingDetector()
    detector.feed(detection_sample, last=False)
    codec_name = _get_codec_name(detector.guess(tld=None, allow_utf8=False))
    return "cp1252" if _has_only_cp1252_symbols(detection_sample, codec_name) else codec_name


def _has_only_cp1252_symbols(sample: bytes, guessed_codec: str) -> bool:
    """Return whether every non-ASCII byte is a cp1252 symbol, and is not part of a word in `guessed_codec`.

    The detector scores letters, so it prefers a code page in which a symbol is a letter: "£" is "Ł" in cp1250.
    """
    text = _SYMBOL_IDIOM.sub(" ", sample.decode("cp1252", errors="replace"))
    for match in _NON_ASCII_RUN.finditer(text):
        run = match[0]
        if len(run) > _MAX_SYMBOL_RUN_LENGTH or "\ufffd" in run or any(map(str.isalpha, run)):
            return False
        neighbors = text[match.start() - 1 : match.start()] + text[match.end() : match.end() + 1]
        guessed_run = run.encode("cp1252").decode(guessed_codec, errors="replace")
        is_multibyte = len(guessed_run) < len(run)
        may_be_letter = "\ufffd" in guessed_run or any(map(str.isalpha, guessed_run))
        if is_multibyte or (may_be_letter and any(map(str.isalpha, neighbors))):
            return False
    return True


def _get_codec_name(label: str) -> str:
    return _CODECS_BY_LABEL.get(label.lower(), label)


def decode_text(data: bytes, declared_encoding: str | None = None) -> str:
    """Return `data` as text, with Unix line ends and no byte-order mark."""
    text = data.decode(detect_encoding(data, declared_encoding))
    return normalize_line_ends(text.removeprefix("\ufeff"))


def normalize_line_ends(text: str) -> str:
    """Return `text` with Unix line ends."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def transcode_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield `blocks` as UTF-8. The first block that is not ASCII, with the next one, determines the encoding."""
    for block in blocks:
        if block.isascii() and b"\0" not in block:
            yield block
            continue
        sample = block + next(blocks, b"")
        encoding = detect_encoding(sample)
        remaining_blocks = chain([sample], blocks)
        if encoding == "utf-8":
            yield from remaining_blocks
        else:
            yield from map(str.encode, codecs.iterdecode(remaining_blocks, encoding))
