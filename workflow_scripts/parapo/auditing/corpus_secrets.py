"""Find the secrets in the documents of one row of a corpus, each with the text that precedes it."""

from collections.abc import Iterator, Sequence

from parapo.artifacts.rows.secrets import MAX_CONTEXT_CHARACTERS, SecretRow
from parapo.sensitive.detection import SecretMatch
from parapo.sensitive.documents import format_field_label
from parapo.sources.documents import Document

_MAX_FIELD_CHARACTERS = 200
"""A context includes this much of each of the row's other fields."""
_MAX_CONTEXT_FIELDS = 20


def build_secret_rows(
    row_documents: Sequence[Document], index: int, matches: Sequence[SecretMatch], turns: str
) -> Iterator[SecretRow]:
    """Yield a row for each of `matches` in the document at `index`, which follows the JSON list `turns`."""
    document = row_documents[index]
    line, offset = document.location.line, 0
    for match in matches:
        if line and document.location.is_plain_text:
            line, offset = line + document.text.count("\n", offset, match.start), match.start
        context = document.text[max(0, match.start - MAX_CONTEXT_CHARACTERS) : match.start]
        if not document.turns and not any(map(str.isalnum, context)):
            earlier = row_documents[max(0, index - _MAX_CONTEXT_FIELDS) : index]
            others = earlier or [other for other in row_documents[1 : _MAX_CONTEXT_FIELDS + 1] if not other.value_words]
            lines = (f"{format_field_label(other)}{other.text[-_MAX_FIELD_CHARACTERS:]}\n" for other in others)
            context = ("".join(lines) + format_field_label(document) + context)[-MAX_CONTEXT_CHARACTERS:]
        yield SecretRow(
            kind=match.kind, value=match.value, document=document.id, context=context, turns=turns, line=line
        )
