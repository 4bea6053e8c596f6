"""A second index, of the corpus's markup. Normalized text omits tags, which are most of some documents."""

import re
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from parapo.index.build import write_index
from parapo.index.corpus_index import CorpusIndex
from parapo.normalization import encode_letters

_MAX_TEXT_FRACTION = 0.8
"""A block is indexed again if less than this fraction of its letters are outside markup."""
_MARKUP_START = re.compile(r"[<&\]]")


def build_markup_index(index: CorpusIndex) -> CorpusIndex | None:
    """Return an index in which the markup of `index` is ordinary text, or None if no block has much markup."""
    documents = _list_markup_blocks(index)
    if (first_document := next(documents, None)) is None:
        return None
    # The index's memory maps outlive its files.
    with tempfile.TemporaryDirectory(prefix="parapo-guard-", ignore_cleanup_errors=True) as directory:
        write_index(Path(directory, "index"), chain([first_document], documents))
        return CorpusIndex(Path(directory, "index"))


def _list_markup_blocks(index: CorpusIndex) -> Iterator[tuple[str, str]]:
    """Yield an id and a text for each block with much markup and no allowed text. A space disables each tag."""
    allowed_offsets = index.word_offsets[index.allowed_bounds]
    for start, end, text in index.iter_blocks():
        if "<" in text and end - start < _MAX_TEXT_FRACTION * len(encode_letters(text, strip_markup=False)):
            first_count, last_count = np.searchsorted(allowed_offsets, [start, end], "right")
            if first_count == last_count and first_count % 2 == 0:
                yield str(start), _MARKUP_START.sub(r"\g<0> ", text)
