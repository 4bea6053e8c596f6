"""Read all of a corpus's text for an audit, and name everything that is left out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from parapo.config.settings import ReaderSettings
from parapo.sources import documents, readers
from parapo.sources.conversations import is_conversation, parse_serialized
from parapo.sources.documents import CONVERSATION_COLUMNS, Document, Location, Record, SourceFile
from parapo.sources.dropped import Omission
from parapo.sources.exclusion import Exclusions
from parapo.sources.row_texts import RowTexts, build_field_names

_EXCLUDED = "excluded by --text-column"
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|xls[xmb]?|ods|parquet|arrow|feather)\b", re.IGNORECASE)
_TOOL_FILE_PREFIXES = (".git", ".cache", ".editorconfig")
"""Hidden files and directories whose text is metadata, like a row's short fields."""


@dataclass
class CorpusReader:
    """Reads every field of each row, unless `settings.text_column` is not the default or `text_only` is set."""

    settings: ReaderSettings
    text_only: bool = False
    exclude: Sequence[str] = ()
    """Glob patterns for the files, directories and archive members that are not read."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of rows and replies that are empty or in another subset, by reason."""
    omissions: Counter[Omission] = field(default_factory=Counter)
    """The number of files or values that each omission covers."""

    @property
    def _is_narrowed(self) -> bool:
        """Whether only the text column is read, because of `text_only` or a non-default `text_column`."""
        return self.text_only or self.settings.text_column != ReaderSettings().text_column

    def read_documents(
        self, source_files: Sequence[SourceFile], decode: Callable[[list[int]], str] = str
    ) -> Iterator[Document]:
        """Yield the documents of `source_files`. `decode` converts the extraction challenge's token ids to text.

        Raises `UserError`, after the last document, if a pattern in `exclude` matches nothing.
        """
        exclusions = Exclusions(self.exclude)
        for label, source_file in documents.label_source_files(source_files):
            is_excluded = partial(exclusions.match_file, source_file)
            if is_excluded(""):
                self.omissions[Omission(label, readers.EXCLUDED_REASON)] += 1
            elif source_file.skip_reason:
                self.omissions[Omission(label, source_file.skip_reason)] += 1
            elif source_file.token_row_count:
                yield from documents.read_token_documents(label, source_file, decode)
            else:
                yield from self._read_file(label, source_file, is_excluded)
        exclusions.check_all_matched()

    def _read_file(self, label: str, source_file: SourceFile, is_excluded: Callable[[str], bool]) -> Iterator[Document]:
        """Yield the documents of every row and supplement in `source_file`, and count what is unread in `omissions`."""
        path = source_file.paths[0]
        is_tool_file = any(part.startswith(_TOOL_FILE_PREFIXES) for part in Path(label).parts)
        columns = (self.settings.text_column, *(() if self._is_narrowed else CONVERSATION_COLUMNS))
        for entry in readers.read_entries(path, *columns, read_all=True, is_excluded=is_excluded):
            if isinstance(entry, readers.Unread):
                name = documents.join_name(label, entry.name)
                self.omissions[Omission(name, entry.reason, blocks_pass=entry.may_hold_text)] += 1
            elif isinstance(entry, readers.Supplement):
                name = documents.join_name(label, entry.name)
                if self._is_narrowed and not readers.is_single_document(path):
                    self.omissions[Omission(name, _EXCLUDED)] += 1
                else:
                    location = Location(documents.join_name(label, ""), name)
                    yield from (
                        replace(text, location=location) for text in self._read_optional_value(entry.value, name)
                    )
            else:
                record = documents.build_record(label, path, entry)
                is_table = bool(_TABLE_SUFFIX.search(f"{path.name}/{Path(label).name}/{entry.member}"))
                if is_tool_file:
                    texts = self._read_optional_value(entry.fields, record.id, label)
                else:
                    texts = self._read_record(record, source_file.is_gutenberg, is_table)
                row = None if is_tool_file or self._is_narrowed else entry
                file = documents.join_name(label, entry.member)
                location = Location(file, record.id, entry.line, row=row, is_table=is_table)
                for text in texts:
                    is_plain_text = entry.is_plain_text and text.text in entry.fields.values()
                    yield replace(text, location=replace(location, is_plain_text=True) if is_plain_text else location)

    def _read_optional_value(self, value: object, path: str, field_name: str | None = None) -> list[Document]:
        """Return the documents in `value`, attributed to the field `field_name` or else to `path`."""
        texts = RowTexts(path, self.omissions)
        texts.add_value(value, path, field_name or path)
        return texts.list_documents()

    def _read_record(self, record: Record, is_gutenberg: bool, is_table: bool) -> list[Document]:
        """Return the documents in the fields of `record`, and update `dropped` and `omissions`.

        Raises `UserError` if a document is too large or the values are nested too deeply.
        """
        if not documents.is_in_subset(record, self.settings.subset):
            self.dropped["other subset"] += 1
            return []
        column = self.settings.text_column
        fields = dict(record.row)
        names = [name for name in fields if readers.is_same_column(name, column)]
        if self._is_narrowed:
            fields = {column: record.get_field(column, object)}
            report_names = build_field_names(record.row, is_table=is_table)
            self.omissions.update(Omission(report_names[key], _EXCLUDED) for key in record.row if key not in names)
            names = [column]
        texts = RowTexts(record.id, self.omissions, is_table)
        main_text = fields[names[0]] if names else None
        if isinstance(main_text, str) and not is_conversation(parse_serialized(main_text)):
            if is_gutenberg:
                main_text = fields[names[0]] = documents.strip_gutenberg_licence(main_text)
            texts.add_main_text(main_text, column)
        try:
            texts.add_fields(fields)
        except RecursionError:
            raise record.build_error("its values are nested too deeply. Flatten or remove the row") from None
        texts.add_rendered_html()
        row_documents = texts.list_documents()
        for document in row_documents:
            documents.check_size(document, record)
        is_empty = all(document.field_name is not None for document in row_documents)
        if empty_count := max(texts.empty_reply_count, int(is_empty)):
            self.dropped["empty"] += empty_count
        return row_documents
