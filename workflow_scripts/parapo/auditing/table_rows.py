"""Audit a row of short fields as one document. A name, a date and a diagnosis are evidence only together."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import replace

from parapo.auditing.evidence import MIN_CONTENT_WORDS, count_content_words
from parapo.auditing.passage_rows import DocumentCutter
from parapo.passages import REFERENCE_WORDS, split_folded_words
from parapo.sources import readers
from parapo.sources.documents import Document


def build_row_document(row_documents: list[Document]) -> Document | None:
    """Return the whole row of `row_documents`, if its fields are short and those not probed are evidence together."""
    location = row_documents[0].location
    row = location.row
    if not row or any(document.turns for document in row_documents):
        return None
    cutters = list(map(DocumentCutter, row_documents))
    if any(cutter.word_count >= REFERENCE_WORDS for cutter in cutters):
        return None
    values = list(_iter_values(row.fields))
    probed_texts = {cutter.document.text for cutter in cutters if not cutter.is_too_short()}
    unprobed_text = " ".join(value for value in values if not any(value in text for text in probed_texts))
    if len(values) < 2 or count_content_words(split_folded_words(unprobed_text)) < MIN_CONTENT_WORDS:
        return None
    document = Document(
        f"{location.row_id}/whole-row",
        readers.replace_surrogates(row.text.strip() or _format_row(row, location.is_table)),
        value_words=frozenset(word for word in split_folded_words(" ".join(values)) if word[0].isalnum()),
        location=replace(location, is_plain_text=False),
    )
    return document if DocumentCutter(document).has_evidence() else None


def _iter_values(value: object) -> Iterator[str]:
    """Yield the text of each scalar in `value`, except booleans, nulls and binary data."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_values(item)
    elif not isinstance(value, bool | bytes | None):
        yield str(value)


def _format_row(row: readers.Row, is_table: bool) -> str:
    """Return a row that has no text of its own in its file: as a CSV line for a table, and otherwise as JSON."""
    if not is_table:
        return json.dumps(row.fields, ensure_ascii=False, default=str)
    line = io.StringIO()
    csv.writer(line).writerow(" ".join(_iter_values(value)) for value in row.fields.values())
    return line.getvalue().strip()
