"""Find the secrets in a corpus's document, whose field name may label its value."""

from collections.abc import Sequence

from parapo.sensitive.detection import SecretMatch, find_secrets
from parapo.sources.documents import Document

_MAX_FIELD_CHARACTERS = 200
"""A longer value is prose, which its field's name does not label."""


def find_document_secrets(document: Document, patterns: Sequence[str]) -> list[SecretMatch]:
    """Return the secrets in the text of `document`. A short field's name, such as `password`, is a label for it."""
    matches = find_secrets(document.text, patterns)
    if matches or len(document.text) > _MAX_FIELD_CHARACTERS or not (label := format_field_label(document)):
        return matches
    return [
        match._replace(start=match.start - len(label), end=match.end - len(label))
        for match in find_secrets(label + document.text, patterns)
        if match.start >= len(label)
    ]


def format_field_label(document: Document) -> str:
    """Return the name of the document's field and a colon, or "" for a row's main text or a reply."""
    name = document.id.removeprefix(document.location.row_id).rpartition("/")[2].rpartition(".")[2]
    return f"{name}: " if name and not document.turns else ""
