"""Read PDF files."""

import ctypes
import io
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from parapo.errors import UserError
from parapo.sources.readers import limits, streams
from parapo.sources.readers.encoding import normalize_line_ends
from parapo.sources.readers.entries import EmbeddedFile, InputFile, ReaderOutput, Supplement, Unread

if TYPE_CHECKING:
    from pypdfium2 import PdfPage

# A scanned page may carry a little real text, such as a page number or a scanner's watermark.
_MAX_SCAN_CHARACTERS = 100
_MIN_SCAN_COVERAGE = 0.5
# In PDFs that macOS prints, the space glyph maps to every character that shares it.
_MACOS_SPACE = "\t\r \xa0"
# PDFium marks a hyphen at a line end with U+FFFE or U+0002. U+FB00 to U+FB06 are ligatures.
_REPLACEMENTS = {0xFFFE: "", 0x02: "", 0xAD: ""} | {
    code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)
}


def _is_scanned(page: "PdfPage", text: str) -> bool:
    """Return whether `page` has graphics but no text, or is mostly images with little text."""
    from pypdfium2 import raw

    if len(text) > _MAX_SCAN_CHARACTERS:
        return False
    if not text:
        return any(page_object.type != raw.FPDF_PAGEOBJ_TEXT for page_object in page.get_objects())
    bounds = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    image_area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return image_area > _MIN_SCAN_COVERAGE * page.get_width() * page.get_height()


def _read_annotations(page: "PdfPage") -> Iterator[str]:
    """Yield the text of each comment and form field on `page`."""
    from pypdfium2 import raw

    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        for key in (b"Contents", b"V"):
            byte_count = raw.FPDFAnnot_GetStringValue(annotation, key, None, 0)
            buffer = (ctypes.c_ushort * (byte_count // 2))()
            raw.FPDFAnnot_GetStringValue(annotation, key, buffer, byte_count)
            if text := bytes(buffer).decode("utf-16-le", "replace").rstrip("\0"):
                yield normalize_line_ends(text)
        raw.FPDFPage_CloseAnnot(annotation)


def read_pdf(source: InputFile) -> ReaderOutput:
    """Yield a PDF's pages as one text, then its scanned pages, annotations and attachments."""
    from pypdfium2 import PdfDocument

    with PdfDocument(streams.read_file_bytes(source)) as document:
        page_texts, annotations, scanned_pages = [], list[str](), []
        character_count = 0
        for page_number, page in enumerate(document, 1):
            text_page = page.get_textpage()
            character_count += text_page.count_chars()
            limits.check_document_size(source.name, character_count)
            text = text_page.get_text_range().replace(_MACOS_SPACE, " ")
            page_texts.append(normalize_line_ends(text).translate(_REPLACEMENTS).strip())
            annotations += _read_annotations(page)
            if _is_scanned(page, page_texts[-1]):
                scanned_pages.append(Unread(f"page {page_number}", "scanned page without text", may_hold_text=True))
            page.close()
        if not any(page_texts):
            raise UserError(f"{source.name} has no text, so it may be a scanned PDF. Run OCR on it, or exclude it.")
        yield source.build_document("\n".join(filter(None, page_texts)))
        yield from scanned_pages
        if annotations:
            yield Supplement("annotations", annotations)
        for attachment in map(document.get_attachment, range(document.count_attachments())):
            yield EmbeddedFile(attachment.get_name(), io.BytesIO(attachment.get_data()), is_attachment=True)
