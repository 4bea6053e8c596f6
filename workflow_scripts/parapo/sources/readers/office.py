"""Read Word, PowerPoint and OpenDocument files, and EPUB books."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import unquote

from parapo.errors import UserError
from parapo.sources.readers import limits, streams
from parapo.sources.readers.archives import ZIP_SIGNATURE, open_container
from parapo.sources.readers.entries import EmbeddedFile, InputFile, ReaderOutput, Supplement
from parapo.sources.readers.markup import build_markup_supplement, decode_markup, extract_html_text

if TYPE_CHECKING:
    from anydoc import Block, Inline
    from lxml.etree import _Element

# Slide templates hold placeholder text such as "Click to edit". A sheet's cells are read as rows.
_SKIPPED_PART = re.compile(r"ppt/(slideLayouts|\w+Masters)/|xl/(worksheets/|sharedStrings)")
_EMBEDDED_PART = re.compile(r"/embeddings/|\.(html?|mht|rtf|txt|docx)$")
_IMAGE_PART = re.compile(r"(^|/)(media|Pictures)/.")
_PARAGRAPH_TAGS = ("{*}p", "{*}h", "{*}comment", "{*}threadedComment", "{*}cm")
_WHITESPACE_TAGS = ("{*}s", "{*}tab", "{*}br", "{*}cr", "{*}line-break")
_NON_TEXT_TAGS = (
    "{*}Fallback",
    "{*}instrText",
    "{*}posOffset",
    "{*}binary-data",
    "{*}note-citation",
    "{http://purl.org/dc/elements/1.1/}*",
)
_HTML_SUFFIXES = (".xhtml", ".html", ".htm")


def _read_part(source: InputFile, container: zipfile.ZipFile, name: str) -> bytes:
    """Return the bytes of the member `name` of `container`, after checking its size against the document limit."""
    limits.check_document_size(f"{source.name}/{name}", container.getinfo(name).file_size)
    return container.read(name)


def _parse_xml(data: bytes) -> "_Element":
    from lxml import etree

    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, huge_tree=True))


def _list_paragraphs(root: "_Element") -> list[str]:
    """Return the text of each paragraph and comment under `root`, which is modified. A nested one is separate."""
    from lxml import etree

    etree.strip_elements(root, *_NON_TEXT_TAGS, with_tail=False)
    for element in root.iter(*_WHITESPACE_TAGS):
        element.text = " "
    paragraphs = []
    for element in reversed(list(root.iter(*_PARAGRAPH_TAGS))):
        paragraphs.append("".join(element.itertext()).strip())
        element.clear(keep_tail=True)
    return list(filter(None, reversed(paragraphs)))


def read_remaining_parts(container: zipfile.ZipFile, extracted_text: str) -> ReaderOutput:
    """Yield a document's embedded files, and the paragraphs of its XML parts that `extracted_text` lacks.

    Converters omit some comments, notes, text boxes and tracked deletions.
    """
    extracted_lines = dict.fromkeys("".join(line.split()) for line in re.split(r"[\n\t]", extracted_text))
    extracted_characters = "".join(extracted_text.split())
    for name in container.namelist():
        if _EMBEDDED_PART.search(name) and not name.endswith("/"):
            with container.open(name) as stream:
                yield EmbeddedFile(name, stream, is_attachment=True)
        elif name.endswith(".xml") and not _SKIPPED_PART.match(name) and (data := container.read(name)):
            missing_paragraphs = [
                paragraph
                for paragraph in _list_paragraphs(_parse_xml(data))
                if (key := "".join(paragraph.split())) not in extracted_lines and key not in extracted_characters
            ]
            if missing_paragraphs:
                yield Supplement(name, "\n".join(missing_paragraphs))


def _build_scan_error(source: InputFile) -> UserError:
    """Return the error for a document that has images but no text."""
    return UserError(f"{source.name} has images but no text, so it may be a scan. Run OCR on it, or exclude it.")


def _join_inlines(inlines: list["Inline"]) -> str:
    return "".join(
        "\n" if inline.kind == "line_break" else inline.text or _join_inlines(inline.content or [])
        for inline in inlines
    )


def _flatten_blocks(blocks: list["Block"]) -> Iterator[str]:
    """Yield the text of each paragraph and table row, without list markers or other Markdown syntax."""
    for block in blocks:
        yield block.text or _join_inlines(block.content or [])
        yield from _flatten_blocks(block.blocks or [])
        for item in block.list.items if block.list else []:
            yield from _flatten_blocks(item.blocks)
        for row in block.table.grid if block.table else []:
            yield "\t".join(_join_blocks(slot.cell.blocks) for slot in row if slot.cell)


def _join_blocks(blocks: list["Block"]) -> str:
    return "\n".join(filter(None, _flatten_blocks(blocks)))


def read_document(source: InputFile) -> ReaderOutput:
    """Yield the text of a word processor document or a presentation, in a Microsoft or OpenDocument format."""
    import anydoc

    data = streams.read_file_bytes(source)
    container = open_container(source, data) if data.startswith(ZIP_SIGNATURE) else None
    document = anydoc.to_document(data, anydoc.format_from_bytes(data) or anydoc.format_from_path(source.path))
    text = _join_blocks(document.blocks + [block for note in document.notes for block in note.blocks])
    limits.check_document_size(source.name, len(text))
    has_images = document.assets or (container and any(map(_IMAGE_PART.search, container.namelist())))
    if has_images and not text.strip():
        raise _build_scan_error(source)
    yield source.build_document(text)
    if container and source.read_all:
        yield from read_remaining_parts(container, text)


def _list_chapters(source: InputFile, container: zipfile.ZipFile) -> Iterator[str]:
    """Yield the member names of an EPUB's reading order."""
    for root_file in _parse_xml(_read_part(source, container, "META-INF/container.xml")).iter("{*}rootfile"):
        package_name = root_file.attrib["full-path"]
        package = _parse_xml(_read_part(source, container, package_name))
        links = {item.get("id"): unquote(item.attrib["href"]) for item in package.iter("{*}item")}
        for reference in package.iter("{*}itemref"):
            yield posixpath.normpath(posixpath.join(posixpath.dirname(package_name), links[reference.get("idref")]))


def read_epub(source: InputFile) -> ReaderOutput:
    """Yield a book's chapters as one text, then each chapter's source and any pages outside the reading order."""
    container = open_container(source, streams.read_file_bytes(source))
    chapter_names = dict.fromkeys(_list_chapters(source, container))
    if "META-INF/encryption.xml" in container.namelist():
        references = _parse_xml(_read_part(source, container, "META-INF/encryption.xml")).iter("{*}CipherReference")
        if any(unquote(reference.get("URI", "")) in chapter_names for reference in references):
            raise UserError(f"{source.name} is encrypted with DRM. Use an unencrypted copy, or exclude it.")
    limits.check_document_size(source.name, sum(container.getinfo(name).file_size for name in chapter_names))
    chapters = {name: decode_markup(container.read(name)) for name in chapter_names}
    text = "\n\n".join(filter(None, map(extract_html_text, chapters.values())))
    if not text:
        raise _build_scan_error(source)
    yield source.build_document(text)
    for name in container.namelist():
        if name in chapters:
            yield build_markup_supplement(chapters[name], f"{name}/markup")
        elif name.endswith(_HTML_SUFFIXES):
            yield EmbeddedFile(name, io.BytesIO(_read_part(source, container, name)), is_attachment=True)
