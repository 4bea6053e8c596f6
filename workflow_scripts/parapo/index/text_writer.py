"""Append documents to the text files of an index, in flat memory."""

import json
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from parapo import normalization
from parapo.index import layout, suffixes

BLOCK_CHARACTERS = 4096
"""Raw offsets are stored once for each block, and the others are computed from the block's text when needed."""
FLUSH_BYTES = 2**18
_pack_block = struct.Struct("4q").pack


def split_blocks(text: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and text of blocks whose normalized forms, concatenated, equal that of `text`."""
    start = 0
    while len(text) - start > BLOCK_CHARACTERS:
        block = text[start : start + BLOCK_CHARACTERS]
        block = block[: normalization.find_stable_length(block)]
        yield start, block
        start += len(block)
    yield start, text[start:]


class TextWriter:
    """Writes the letters, word offsets, raw text, blocks and document ids to `directory`. `stack` closes the files.

    Word offsets are written as int64, since their final type depends on the size of the corpus.
    """

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._letters, self._word_offsets, self._text, self._blocks, self._ids = (
            stack.enter_context((directory / name).open("wb", buffering=FLUSH_BYTES))
            for name in (layout.LETTERS, layout.WORD_OFFSETS, layout.TEXT, layout.BLOCKS, layout.DOCUMENT_IDS)
        )
        self.letter_count = self.document_count = self._text_size = self._ids_size = 0
        # The first byte is the last one of the previous flush, which may have ended inside a word.
        self._pending_words = bytearray(b" ")

    def add_document(self, document_id: str, text: str) -> None:
        """Append `text` and a separator."""
        for character_offset, block in split_blocks(text):
            self._blocks.write(_pack_block(self.letter_count, self._text_size, character_offset, self._ids_size))
            self._text_size += self._text.write(block.encode(errors="surrogatepass"))
            self._add_words(normalization.encode_words(block))
        self._add_words(b" " + suffixes.SEPARATOR + b" ")
        self._ids_size += self._ids.write(json.dumps(document_id).encode() + b"\n")
        self.document_count += 1

    def finish(self) -> None:
        """Write the pending words, the end offsets and the padding."""
        self._flush_words()
        self._word_offsets.write(np.array([self.letter_count], np.int64).tobytes())
        self._blocks.write(_pack_block(self.letter_count, self._text_size, 0, self._ids_size))
        self._letters.write(suffixes.PADDING)

    def _add_words(self, words: bytes) -> None:
        self.letter_count += self._letters.write(words.translate(None, b" "))
        self._pending_words += words
        if len(self._pending_words) >= FLUSH_BYTES:
            self._flush_words()

    def _flush_words(self) -> None:
        """Write the offset in the letters of each word that starts in the pending bytes."""
        is_letter = np.frombuffer(self._pending_words + b" ", np.uint8) != ord(" ")
        edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])[int(is_letter[0]) :]
        lengths = edges[1::2] - edges[::2]
        self._word_offsets.write((self.letter_count - lengths.sum() + np.cumsum(lengths) - lengths).tobytes())
        del self._pending_words[:-1]
