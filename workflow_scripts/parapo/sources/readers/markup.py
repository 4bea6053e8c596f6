"""Read marked-up text files. Each yields its extracted text as a row, and its source as the supplement "markup"."""

import html
import json
import re
from itertools import groupby

from parapo.sources.readers import streams
from parapo.sources.readers.encoding import decode_text
from parapo.sources.readers.entries import InputFile, ReaderOutput, Supplement

_DECLARED_ENCODING = re.compile(rb"""<(?:meta\s[^>]*charset|\?xml\s[^>]*encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_DECLARATION_BYTES = 4096
# An embedded image or attachment, in base64 or hexadecimal.
_BINARY_PAYLOAD = re.compile(r"(?<![A-Za-z0-9+/=\n])[A-Za-z0-9+/=\n]{4096,}")
_DOCUMENT_END_TAG = re.compile(r"</(body|html)\s*>", re.IGNORECASE)
_CDATA_SECTION = re.compile(r"<!\[CDATA\[(.*?)]]>", re.DOTALL)
_HTML_RAW_TEXT_TAG = re.compile(r"<(/?)(?:title|script|style|textarea)\b", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\0-\x1f\ufffe\uffff]")
_CUE_TIMESTAMP = re.compile(r"<[\d:.]+>")
_WORD = re.compile(r"(?<!\S)(?=\S*\w)\S+")
# html_text separates the text of any two elements, so these tags are removed to keep a word such as <b>W</b>ord whole.
_INLINE_TAGS = (
    "a abbr b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q s samp small span strike strong sub "
    "sup time tt u var wbr"
)
# html_text collapses whitespace, so private-use characters replace it inside <pre>.
_PREFORMATTED_WHITESPACE, _WHITESPACE_PLACEHOLDERS = " \t\n", "\U0010fff0\U0010fff1\U0010fff2"


def build_markup_supplement(markup: str, name: str = "markup") -> Supplement:
    """Return a file's source as a supplement, without its encoded binary data."""
    return Supplement(name, _BINARY_PAYLOAD.sub("\n", markup))


def decode_markup(data: bytes) -> str:
    """Return an HTML or XML file as text. A declared encoding applies unless the file is UTF-8 or UTF-16."""
    declaration = _DECLARED_ENCODING.search(data, endpos=_DECLARATION_BYTES)
    return decode_text(data, declaration[1].decode() if declaration else None)


def extract_html_text(markup: str) -> str:
    """Return the text of an HTML document or fragment, without scripts, styles and comments."""
    import html_text
    from lxml import etree
    from lxml.html import HTMLParser

    parser = HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    # A browser also shows the text after the end tags.
    root = etree.fromstring(_DOCUMENT_END_TAG.sub("", markup).encode(errors="replace") or b"<html>", parser)
    if fatal_errors := parser.error_log.filter_from_fatals():
        raise ValueError(fatal_errors[0].message)
    if root is None:
        return ""
    etree.strip_elements(root, "script", "style", with_tail=False)
    etree.strip_tags(root, *_INLINE_TAGS.split())
    for block in root.iter("pre"):
        text = (block.text or "").translate(str.maketrans(_PREFORMATTED_WHITESPACE, _WHITESPACE_PLACEHOLDERS))
        block.text = _CONTROL_CHARACTER.sub(" ", text)
    text = html_text.etree_to_text(root)
    return text.translate(str.maketrans(_WHITESPACE_PLACEHOLDERS, _PREFORMATTED_WHITESPACE, "\xad"))


def read_html(source: InputFile) -> ReaderOutput:
    """Yield an HTML file's text and source."""
    markup = decode_markup(streams.read_document_bytes(source))
    yield source.build_document(extract_html_text(markup))
    yield build_markup_supplement(markup)


def read_xml(source: InputFile) -> ReaderOutput:
    """Yield an XML file's text and source. The file need not be well-formed."""
    markup = decode_markup(streams.read_document_bytes(source))
    # An HTML parser would drop CDATA sections, and treat names such as <title> and <style> specially.
    fragment = _CDATA_SECTION.sub(lambda match: html.escape(match[1]), markup)
    yield source.build_document(extract_html_text(_HTML_RAW_TEXT_TAG.sub(r"<\1div", fragment)))
    yield build_markup_supplement(markup)


def read_markdown(source: InputFile) -> ReaderOutput:
    """Yield a Markdown file's source, which is its usual form in training data, and any different rendered text."""
    markup = decode_text(streams.read_document_bytes(source))
    yield source.build_document(markup, is_plain_text=True)
    if source.read_all:
        from markdown_it import MarkdownIt

        text = extract_html_text(MarkdownIt().render(markup))
        if _WORD.findall(text) != _WORD.findall(markup):
            yield Supplement("rendered", text)


def read_rtf(source: InputFile) -> ReaderOutput:
    """Yield an RTF file's text and source."""
    from striprtf.striprtf import rtf_to_text

    markup = decode_text(streams.read_document_bytes(source))
    # RTF escapes a character outside the Basic Multilingual Plane as a surrogate pair.
    text = rtf_to_text(markup, errors="replace").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    yield source.build_document(text.strip())
    yield build_markup_supplement(markup)


def read_subtitles(source: InputFile) -> ReaderOutput:
    """Yield a subtitle file's lines, without timestamps and the repeats of rolling captions, and its source."""
    from pysubs2 import SSAFile

    markup = decode_text(streams.read_document_bytes(source))
    subtitles = SSAFile.from_string(markup, format_=streams.get_format_suffix(source.path)[1:])
    lines = (line.strip() for cue in subtitles for line in _CUE_TIMESTAMP.sub("", cue.plaintext).splitlines())
    yield source.build_document(html.unescape("\n".join(line for line, _ in groupby(filter(None, lines)))))
    yield build_markup_supplement(markup)


def _join_lines(value: str | list[str]) -> str:
    return value if isinstance(value, str) else "".join(value)


def read_notebook(source: InputFile) -> ReaderOutput:
    """Yield a Jupyter notebook's cells as one text, then its outputs and its source."""
    markup = decode_text(streams.read_document_bytes(source))
    notebook = json.loads(markup)
    # Format 3 has worksheets, and calls the source of a code cell its input.
    cells = [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]
    yield source.build_document("\n\n".join(_join_lines(cell.get("source", cell.get("input", ""))) for cell in cells))
    texts = []
    for output in (output for cell in cells for output in cell.get("outputs", [])):
        texts += [_join_lines(output.get("text", "")), output.get("evalue", "")]
        for mime_type, value in output.get("data", {}).items():
            if mime_type.startswith("text/"):
                texts.append(extract_html_text(_join_lines(value)) if mime_type == "text/html" else _join_lines(value))
    if any(texts):
        yield Supplement("outputs", "\n\n".join(filter(None, texts)))
    yield build_markup_supplement(markup)
