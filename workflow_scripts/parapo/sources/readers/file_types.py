"""Select the reader for a file, by its name and its first bytes."""

import mimetypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from parapo.errors import UserError
from parapo.sources.readers import (
    archives,
    columnar,
    delimited,
    json_files,
    mail,
    markup,
    office,
    pdf,
    spreadsheets,
    streams,
)
from parapo.sources.readers.encoding import decode_text, detect_encoding, is_utf8
from parapo.sources.readers.entries import InputFile, ReaderOutput, Unread

Reader = Callable[[InputFile], ReaderOutput]


def _index_by_suffix(suffixes_by_reader: dict[Reader, str]) -> dict[str, Reader]:
    return {f".{suffix}": reader for reader, suffixes in suffixes_by_reader.items() for suffix in suffixes.split()}


_ROW_READERS = _index_by_suffix(
    {
        json_files.read_json: "json jsonl ndjson jsonlines jl",
        delimited.read_delimited: "csv tsv tab psv",
        columnar.read_parquet: "parquet pq",
        columnar.read_arrow: "arrow arrows feather ipc",
        columnar.read_orc: "orc",
        spreadsheets.read_workbook: "xlsx xlsm xltx xlsb xls ods",
        archives.read_zip: "zip",
        archives.read_tar: "tar",
    }
)
_READERS = _ROW_READERS | _index_by_suffix(
    {
        pdf.read_pdf: "pdf",
        office.read_document: "docx docm dotx doc pptx pptm ppsx potx ppt pps odt ott odp otp",
        office.read_epub: "epub",
        markup.read_html: "html htm xhtml shtml",
        markup.read_xml: "xml fodt fodp fods fb2 ttml rss atom",
        markup.read_markdown: "md markdown mdx",
        markup.read_rtf: "rtf",
        markup.read_notebook: "ipynb",
        markup.read_subtitles: "srt vtt ass ssa",
        mail.read_email: "eml mht mhtml",
        mail.read_mailbox: "mbox mbx",
    }
)
# These signatures override the suffix: programs export RTF as .doc, and pandas names Parquet files .parquet.gzip.
_BINARY_SIGNATURES: dict[bytes, Reader] = {
    b"%PDF-": pdf.read_pdf,
    b"{\\rtf": markup.read_rtf,
    b"PAR1\x15": columnar.read_parquet,
    columnar.ARROW_FILE_SIGNATURE + b"\0": columnar.read_arrow,
}
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|table)\b", re.IGNORECASE)
_EMAIL_START = re.compile(
    rb"(?=(?:[^\r\n].*\n)*?"
    rb"(?i:From: .*@|(?:MIME-Version|Message-ID|Content-Transfer-Encoding): |Content-Type: multipart/))"
    rb"(?:[\w-]+:.*\n(?:[ \t].+\n)*){3,}\r?\n"
)
# Files of these types may start with `Key: value` lines, which are text and not email headers.
_PLAIN_TEXT_SUFFIX = re.compile(
    r"\.(text|rst|rest|adoc|asciidoc|org|tex|log|out|ya?ml|toml|ini|cfg|conf|properties|po|http|patch|diff)"
)
_MAILBOX_START = re.compile(rb"From \S+ .*\d:\d\d.*\n[\w-]+: ")
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:")
_HEAD_BYTES = 2**13
_NON_TEXT_CHARACTER = re.compile(r"[\0-\x06\x0e-\x19]")
_MAX_NON_TEXT_FRACTION = 0.02

_UNSUPPORTED_SUFFIXES = {".7z", ".rar", ".pkl", ".pickle", ".h5", ".hdf5", ".mobi", ".azw3", ".djvu", ".pst", ".pages"}
_MIME_TYPES = mimetypes.MimeTypes()
_MEDIA_MIME_TYPES = ("image/", "audio/", "video/", "font/", "application/x-python-code")
_OTHER_MEDIA_SUFFIXES = {".webp", ".emf", ".wmf", ".flac", ".ogg", ".m4a", ".mkv", ".ttf", ".otf", ".woff", ".woff2"}
_SYSTEM_FILE_NAME = re.compile(r"\.DS_Store|Thumbs\.db|\._.+|~\$.+|\..+\.crc")
_DATASET_METADATA_NAMES = ("dataset_dict.json", "dataset_info.json", "state.json")


def is_single_document(path: Path) -> bool:
    """Return whether the file's suffix denotes one text rather than a table of rows."""
    return streams.get_format_suffix(path) not in _ROW_READERS


def select_reader(source: InputFile) -> Reader:
    """Return the reader for `source`. Raises `UserError` for a Git LFS pointer or an unsupported text format."""
    suffix = streams.get_format_suffix(source.path)
    with streams.open_decompressed(source.path) as file:
        head = file.read(_HEAD_BYTES)
    if reason := _get_skip_reason(source.path, suffix, head):
        return partial(_skip_file, reason=reason, may_hold_text=False)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"{source.name}: {suffix} files are not supported. Convert the file to text, JSONL or Parquet, or "
            "exclude it."
        )
    for signature, reader in _BINARY_SIGNATURES.items():
        if head.startswith(signature):
            return reader
    if not head:
        return _read_text if is_single_document(source.path) else json_files.read_json
    if suffix in (".doc", ".xls") and not head.startswith((_COMPOUND_FILE_SIGNATURE, archives.ZIP_SIGNATURE)):
        return _select_text_reader(source, head)
    if suffix == ".msg" and head.startswith(_COMPOUND_FILE_SIGNATURE):
        return mail.read_outlook_message
    return _READERS.get(suffix) or _select_text_reader(source, head)


def check_not_lfs_pointer(source: InputFile) -> None:
    """Raise `UserError` if `source` is a Git LFS pointer, unless it points to a media file."""
    with source.path.open("rb") as file:
        is_pointer = _LFS_POINTER.match(file.read(_HEAD_BYTES))
    if is_pointer and not _is_media_suffix(source.path.suffix.lower()):
        raise UserError(f"{source.name} is a Git LFS pointer, not the file's content. Run `git lfs pull`.")


def _is_media_suffix(suffix: str) -> bool:
    mime_type = _MIME_TYPES.guess_type("file" + suffix)[0] or ""
    return suffix in _OTHER_MEDIA_SUFFIXES or mime_type.startswith(_MEDIA_MIME_TYPES)


def _get_skip_reason(path: Path, suffix: str, head: bytes) -> str | None:
    """Return why a file that starts with `head` holds no corpus text, or None if it may hold some."""
    if _is_media_suffix(suffix) and (not is_utf8(head) or suffix == ".svg" or _LFS_POINTER.match(head)):
        return "not a text file"
    if _SYSTEM_FILE_NAME.fullmatch(path.name) and not is_utf8(head):
        return "system file"
    if path.name in _DATASET_METADATA_NAMES:
        is_split_list = path.name == "dataset_dict.json" and head.startswith(b'{"splits"')
        if is_split_list or any(path.parent.glob("*.arrow")):
            return "metadata of an Arrow dataset"
    return None


def _is_binary(head: bytes) -> bool:
    """Return whether `head` has too many control characters or undecodable bytes to be text."""
    encoding = detect_encoding(head)
    text = head.decode(encoding, errors="replace")
    # A U+FFFD that the file itself encodes is text.
    undecodable_count = len(text) - len(head.decode(encoding, errors="ignore"))
    text = text.rstrip("\0")
    return undecodable_count + len(_NON_TEXT_CHARACTER.findall(text)) > 1 + len(text) * _MAX_NON_TEXT_FRACTION


def _select_text_reader(source: InputFile, head: bytes) -> Reader:
    """Return the reader for a file whose suffix does not identify its format."""
    if _is_binary(head):
        return partial(_skip_file, reason="unknown binary format", may_hold_text=True)
    suffix = streams.get_format_suffix(source.path)
    if suffix != ".txt":
        if _HTML_START.match(head):
            return markup.read_html
        if _MAILBOX_START.match(head):
            return mail.read_mailbox
        if _EMAIL_START.match(head) and not _PLAIN_TEXT_SUFFIX.fullmatch(suffix):
            return mail.read_email
    return json_files.read_json if json_files.has_json_rows(source) else _read_text


def _skip_file(source: InputFile, *, reason: str, may_hold_text: bool) -> ReaderOutput:
    """Yield one `Unread` entry with `reason`, without reading `source`."""
    yield Unread("", reason, may_hold_text)


def _read_text(source: InputFile) -> ReaderOutput:
    yield source.build_document(decode_text(streams.read_document_bytes(source)), is_plain_text=True)
