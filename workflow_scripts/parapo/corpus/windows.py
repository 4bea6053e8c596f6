"""Cut documents into windows of token ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from parapo.artifacts.files import derive_seed
from parapo.artifacts.rows.corpus import SegmentRow
from parapo.artifacts.task import batch_by_size
from parapo.modeling.tokenization import PromptEncoder
from parapo.sources.documents import Document

_BATCH_CHARACTERS = 2_000_000
# Truncating a text can change its last few tokens, so this many more are encoded than are used.
_MARGIN_TOKENS = 16

AssignedDocument = tuple[Document, int]
"""A document and its `Split`."""


class WindowRow(SegmentRow):
    """A segment in a resumable chunk, with its document's `Split`."""

    split: int


def batch_documents(documents: Iterable[AssignedDocument]) -> Iterator[list[AssignedDocument]]:
    """Yield batches with a bounded number of characters, however long the documents are."""
    return batch_by_size(documents, lambda assigned: len(assigned[0].text) + 100, _BATCH_CHARACTERS)


def encode_prefixes(encoder: PromptEncoder, texts: Sequence[str], token_count: int) -> list[list[int]]:
    """Return the first `token_count` token ids of each text, without tokenizing all of it."""
    prefixes: dict[int, list[int]] = {}
    character_count = 11 * (token_count + _MARGIN_TOKENS) // 2
    while pending := [index for index in range(len(texts)) if index not in prefixes]:
        encoded = encoder.encode_batch([texts[index][:character_count] for index in pending])
        for index, token_ids in zip(pending, encoded, strict=True):
            if len(token_ids) >= token_count + _MARGIN_TOKENS or len(texts[index]) <= character_count:
                prefixes[index] = token_ids[:token_count]
        character_count *= 2
    return [prefixes[index] for index in range(len(texts))]


def cut_windows(
    batch: list[AssignedDocument],
    encoder: PromptEncoder,
    length: int,
    cut: Literal["start", "all", "random"],
    seed: int,
    reuse_token_ids: bool,
) -> list[WindowRow]:
    """Return windows of `length` tokens from each document, at the offsets that the config key `cut` describes.

    Set `reuse_token_ids` if documents that are published as token ids use `encoder`'s vocabulary.
    """
    texts = [document.text for document, _ in batch]
    encoded = encode_prefixes(encoder, texts, length) if cut == "start" else encoder.encode_batch(texts)
    rows: list[WindowRow] = []
    for (document, split), token_ids in zip(batch, encoded, strict=True):
        if reuse_token_ids and document.token_ids:
            token_ids = document.token_ids
        starts = range(len(token_ids) - length + 1)
        if cut == "random" and starts:
            starts = starts[derive_seed(seed, document.id) % len(starts) :]
        for start in starts[::length] if cut == "all" else starts[:1]:
            window = token_ids[start : start + length]
            rows.append(
                WindowRow(id=f"{document.id}@{start}", document=document.id, text="", token_ids=window, split=split)
            )
    for row, text in zip(rows, encoder.decode_batch([row["token_ids"] for row in rows]), strict=True):
        row["text"] = text
    return rows
