"""Stream the content of files of each supported format. An error names the file and the position in it."""

from parapo.sources.readers.benchmark_files import read_challenge_rows, read_headerless_csv, read_json_object
from parapo.sources.readers.dispatch import read_entries, read_rows
from parapo.sources.readers.encoding import replace_surrogates
from parapo.sources.readers.entries import EXCLUDED_REASON, TEXT_COLUMN_REMEDY, Row, Supplement, Unread, is_same_column
from parapo.sources.readers.file_types import is_single_document
from parapo.sources.readers.limits import MAX_DOCUMENT_BYTES
from parapo.sources.readers.markup import extract_html_text

__all__ = [
    "EXCLUDED_REASON",
    "MAX_DOCUMENT_BYTES",
    "TEXT_COLUMN_REMEDY",
    "Row",
    "Supplement",
    "Unread",
    "extract_html_text",
    "is_same_column",
    "is_single_document",
    "read_challenge_rows",
    "read_entries",
    "read_headerless_csv",
    "read_json_object",
    "read_rows",
    "replace_surrogates",
]
