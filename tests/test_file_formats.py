"""What each file format yields: rows, supplements and unread parts. Also the size limits and file listings."""

import gzip
import io
import json
import lzma
import mailbox
import tarfile
import tracemalloc
import zipfile
from email.message import EmailMessage

import pandas as pd
import pyarrow as pa
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from parapo.errors import UserError
from parapo.sources import local, readers
from parapo.sources.readers import Row, Supplement, Unread, limits

TEXT = "Café “quoted” text here"
LONG_TEXT = " ".join(f"word{index}" for index in range(40))
OFFICE_SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONSHIPS = f"{OFFICE_SCHEMAS}/officeDocument/2006/relationships"


@pytest.fixture
def read_file(tmp_path):
    def read(name, data, *, read_all=True):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(readers.read_entries(tmp_path / name, "text", "messages", read_all=read_all))

    return read


def get_texts(entries):
    return [entry.fields["text"] for entry in entries if isinstance(entry, Row)]


def get_supplements(entries):
    return {entry.name: entry.value for entry in entries if isinstance(entry, Supplement)}


def encode_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def encode_relationships(*types_and_targets):
    items = "".join(
        f'<Relationship Id="r{index}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for index, (kind, target) in enumerate(types_and_targets)
    )
    return f'<Relationships xmlns="{OFFICE_SCHEMAS}/package/2006/relationships">{items}</Relationships>'


def encode_office_file(main_part, content_type, parts):
    content_types = (
        f'<Types xmlns="{OFFICE_SCHEMAS}/package/2006/content-types"><Override PartName="/{main_part}" '
        f'ContentType="application/vnd.openxmlformats-officedocument.{content_type}.main+xml"/></Types>'
    )
    root_relationships = encode_relationships(("officeDocument", main_part))
    return encode_zip({"[Content_Types].xml": content_types, "_rels/.rels": root_relationships} | parts)


def encode_docx(body, other_parts=None):
    document = f'<w:document xmlns:w="{OFFICE_SCHEMAS}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>'
    parts = {"word/document.xml": document} | (other_parts or {})
    return encode_office_file("word/document.xml", "wordprocessingml.document", parts)


def encode_pptx(text):
    namespaces = (
        f'xmlns:p="{OFFICE_SCHEMAS}/presentationml/2006/main" xmlns:a="{OFFICE_SCHEMAS}/drawingml/2006/main" '
        f'xmlns:r="{RELATIONSHIPS}"'
    )
    shape = f"<p:sp><p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"
    slide_list = '<p:sldIdLst><p:sldId id="256" r:id="r0"/></p:sldIdLst>'
    parts = {
        "ppt/presentation.xml": f"<p:presentation {namespaces}>{slide_list}</p:presentation>",
        "ppt/_rels/presentation.xml.rels": encode_relationships(("slide", "slides/slide1.xml")),
        "ppt/slides/slide1.xml": f"<p:sld {namespaces}><p:cSld><p:spTree>{shape}</p:spTree></p:cSld></p:sld>",
    }
    return encode_office_file("ppt/presentation.xml", "presentationml.presentation", parts)


def encode_xlsx(cells_by_sheet, other_parts=None):
    """Return a workbook. Each sheet maps references such as "B2" to text."""
    namespaces = f'xmlns="{OFFICE_SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{RELATIONSHIPS}"'
    sheets = "".join(f'<sheet name="{name}" sheetId="{n + 1}" r:id="r{n}"/>' for n, name in enumerate(cells_by_sheet))
    parts = {
        "xl/workbook.xml": f"<workbook {namespaces}><sheets>{sheets}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": encode_relationships(
            *(("worksheet", f"worksheets/{name}.xml") for name in cells_by_sheet)
        ),
    }
    for name, cells in cells_by_sheet.items():
        rows = "".join(f'<row><c r="{key}" t="inlineStr"><is><t>{cells[key]}</t></is></c></row>' for key in cells)
        parts[f"xl/worksheets/{name}.xml"] = f"<worksheet {namespaces}><sheetData>{rows}</sheetData></worksheet>"
    return encode_office_file("xl/workbook.xml", "spreadsheetml.sheet", parts | (other_parts or {}))


def encode_odt(body):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "text")
    )
    content = f"<office:body><office:text>{body}</office:text></office:body>"
    return encode_zip(
        {
            "mimetype": "application/vnd.oasis.opendocument.text",
            "content.xml": f"<office:document-content {namespaces}>{content}</office:document-content>",
        }
    )


def encode_epub(chapters):
    items = "".join(f'<item id="c{n}" href="{n}.xhtml"/><itemref idref="c{n}"/>' for n in range(len(chapters)))
    return encode_zip(
        {f"book/{n}.xhtml": chapter for n, chapter in reversed(list(enumerate(chapters)))}
        | {
            "META-INF/container.xml": '<container><rootfile full-path="book/package.opf"/></container>',
            "book/package.opf": f"<package>{items}</package>",
        }
    )


def encode_pdf(*page_texts):
    """Return a PDF in which a page whose text is None holds only an image."""
    buffer = io.BytesIO()
    with PdfPages(buffer) as pages:
        for text in page_texts:
            figure = Figure()
            if text is None:
                figure.figimage([[0, 1], [1, 0]])
            else:
                figure.text(0.1, 0.5, text)
                pages.attach_note("A reviewer's note")
            pages.savefig(figure)
    return buffer.getvalue()


def build_email(body, **content_options):
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "a@example.org", "b@example.org", "Grüße"
    message.set_content(body, **content_options)
    return message


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *(
            (f"{encoding}.txt", TEXT.encode(encoding))
            for encoding in ("utf-16", "utf-32", "utf-16-le", "utf-8-sig", "cp1252")
        ),
        ("a.txt.xz", lzma.compress(TEXT.encode())),
        ("a.csv", f"id;text\r\n1;{TEXT}\r\n".encode("cp1252")),
        ("unicode.csv", f"id\ttext\r\n1\t{TEXT}\r\n".encode("utf-16")),
        ("directive.csv", f"sep=~\rid~text\r1~{TEXT}\r"),
        ("title.csv", f"Text\n\nid,text\n,\n1,{TEXT}\nid,text\n"),
        ("short.csv", f"text,note\n{TEXT}\n"),
        ("a.jsonl", json.dumps({"text": TEXT}, ensure_ascii=False).encode("utf-16")),
        ("a.html", "<style>p{}</style><p>Caf&eacute; &#8220;quoted&rdquo; <b>t</b>ext</body></html> here"),
        ("declared.html", f'<meta charset="iso-8859-1"><p>{TEXT}'.encode("cp1252")),
        ("page.doc", f"<html><body>{TEXT}</body></html>"),
        ("a.xml", f'<?xml version="1.0"?><rss><title><![CDATA[{TEXT}]]></title></rss>'),
        ("a.rtf", r"{\rtf1\ansi Caf\'e9 \ldblquote quoted\rdblquote  {\b text} here}"),
        ("a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n<i>{TEXT}</i>\n"),
        ("a.vtt", f"WEBVTT\n\n00:01.000 --> 00:02.000\n<v Ann>{TEXT}\n\n00:02.000 --> 00:03.000\n{TEXT}\n"),
        ("a.ipynb", json.dumps({"cells": [{"source": [TEXT[:3], TEXT[3:]]}]})),
        ("a.eml", build_email(TEXT, cte="base64", charset="cp1252").as_bytes()),
        ("1.", build_email(f"<p>{TEXT}</p>", subtype="html", cte="quoted-printable").as_bytes()),
        ("a.docx", encode_docx(f"<w:p><w:r><w:t>{TEXT[:2]}</w:t></w:r><w:r><w:t>{TEXT[2:]}</w:t></w:r></w:p>")),
        ("a.pptx", encode_pptx(TEXT)),
        ("a.odt", encode_odt("<text:p>Café<text:s/><text:span>“quoted”</text:span> text here</text:p>")),
        ("a.xlsx", encode_xlsx({"data": {"A1": "Export", "A3": "id", "B3": "Text", "A4": "1", "B4": TEXT}})),
        ("a.epub", encode_epub([f"<p>{TEXT}</p>"])),
        ("a.zip", encode_zip({"inner.zip": encode_zip({"a.txt.gz": gzip.compress(TEXT.encode())})})),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
@pytest.mark.parametrize("read_all", [False, True])
def test_every_format_gives_the_text_once(read_file, name, data, read_all):
    entries = read_file(name, data, read_all=read_all)
    rows = [{key.lower(): value for key, value in entry.fields.items()} for entry in entries if isinstance(entry, Row)]
    assert [row["text"].strip() for row in rows] == [TEXT]
    assert read_all or len(entries) == 1


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("São Paulo é ótimo", "cp1252"),
        ("Привет! Как дела у тебя сегодня?", "cp1251"),
        ("これは日本語のテキストです。", "shift_jis"),
    ],
)
def test_code_page_is_detected_after_a_long_ascii_start(read_file, text, encoding):
    data = ("id,text\n" + f"1,{'ascii ' * 2000}\n" * 20 + f"2,{text}\n").encode(encoding)
    assert get_texts(read_file("a.csv", data))[-1] == text


def test_markup_is_a_supplement_without_its_binary_data(read_file):
    entries = read_file("a.html", f'<pre>if x:\n    <b>y</b></pre><img alt="Alt" src="data:;base64,{"QUJD" * 2000}">')
    assert get_texts(entries) == ["if x:\n    y"]
    assert get_supplements(entries) == {"markup": '<pre>if x:\n    <b>y</b></pre><img alt="Alt" src="data:;base64,\n">'}


def test_markdown_is_also_rendered_if_its_words_differ(read_file):
    assert get_supplements(read_file("a.md", "# Title\n\n- one two")) == {}
    assert get_supplements(read_file("a.md", "**one** [two](page.md)")) == {"rendered": "one two"}


def test_notebook_outputs_are_a_supplement(read_file):
    outputs = [{"text": ["one\n", "two"]}, {"data": {"text/plain": "three", "image/png": "QUJD"}}]
    entries = read_file("a.ipynb", json.dumps({"cells": [{"source": "run()", "outputs": outputs}]}))
    assert get_supplements(entries)["outputs"] == "one\ntwo\n\nthree"


def test_epub_follows_the_reading_order(read_file):
    entries = read_file("a.epub", encode_epub(["<p>one</p>", "<p>two</p>"]))
    assert get_texts(entries) == ["one\n\ntwo"]
    assert get_supplements(entries)["book/1.xhtml/markup"] == "<p>two</p>"


def test_word_text_that_the_converter_omits_is_a_supplement(read_file):
    body = "<w:p><w:r><w:t>kept</w:t></w:r></w:p><w:p><w:del><w:r><w:delText>deleted</w:delText></w:r></w:del></w:p>"
    entries = read_file("a.docx", encode_docx(body, {"word/charts/chart1.xml": "<chart><p><t>label</t></p></chart>"}))
    assert get_texts(entries) == ["kept"]
    assert get_supplements(entries) == {"word/document.xml": "deleted", "word/charts/chart1.xml": "label"}


def test_workbook_gives_every_sheet_and_comment(read_file):
    sheets = {"notes": {"A1": "A note"}, "data": {"A1": "text", "A2": "one"}}
    data = encode_xlsx(sheets, {"xl/comments1.xml": "<comments><comment><t>remark</t></comment></comments>"})
    row = Row(1, {"text": "one"}, "data")
    assert read_file("a.xlsx", data) == [
        Row(1, {"column 1": "A note"}, "notes"),
        row,
        Supplement("xl/comments1.xml", "remark"),
    ]
    assert read_file("a.xlsx", data, read_all=False) == [Unread("notes", "sheet without a 'text' column", False), row]


def test_pdf_reports_scanned_pages(read_file):
    assert read_file("a.pdf", encode_pdf("An inter-\nnational treaty", None)) == [
        Row(1, {"text": "An international treaty"}),
        Unread("page 2", "scanned page without text", True),
        Supplement("annotations", ["A reviewer's note"]),
    ]
    with pytest.raises(UserError, match=r"scan\.pdf has no text.*OCR"):
        read_file("scan.pdf", encode_pdf(None))


def test_email_gives_headers_alternatives_and_attachments(read_file):
    message = build_email("plain")
    message.add_alternative("<p>rich</p>", subtype="html")
    message.add_attachment(b"text\nattached\n", "text", "csv", filename="../a.csv")
    message.add_attachment(b"not a PDF", "application", "pdf", filename="b.pdf")
    message.add_attachment(build_email("forwarded"))
    entries = read_file("a.eml", message.as_bytes())
    supplements = get_supplements(entries)
    assert get_texts(entries) == ["plain\n"]
    assert "Subject: Grüße" in supplements["headers"]
    attached_texts = [value["text"].strip() for value in supplements.values() if isinstance(value, dict)]
    assert attached_texts == ["rich", "attached", "forwarded"]
    unread = [(entry.name, entry.may_hold_text) for entry in entries if isinstance(entry, Unread)]
    assert unread == [("attachment/b.pdf", True)]


def test_mailbox_gives_each_message(tmp_path, read_file):
    box = mailbox.mbox(tmp_path / "source")
    for body in ("one\n\nFrom here", "two"):
        box.add(build_email(body))
    box.close()
    entries = read_file("a.mbox", (tmp_path / "source").read_bytes(), read_all=False)
    assert [text.strip() for text in get_texts(entries)] == ["one\n\nFrom here", "two"]


def test_archive_names_each_member(read_file):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in {"x/.env": b"one", "x/a.png": b"\x89PNG\0", "x/a.db": bytes(range(16)) * 64}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert read_file("a.tgz", buffer.getvalue()) == [
        Row(1, {"text": "one"}, "x/.env"),
        Unread("x/a.png", "not a text file", False),
        Unread("x/a.db", "unknown binary format", True),
    ]


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hello," she said\n2\tnext\n', ['"Hello," she said', "next"]),
        ("a.tsv", 'id\ttext\n1\t"Well\n2\tsecond\n3\tended"\n', ['"Well', "second", 'ended"']),
        ("a.tsv", 'id\ttext\n1\t"unclosed\n2\tnext\n', ['"unclosed', "next"]),
        ("a.tsv", 'id\ttext\tnote\n1\t"two\nlines"\tx\n', ["two\nlines"]),
        ("a.csv", 'text\nunquoted, comma\n"quoted, comma"\n', ["unquoted, comma", "quoted, comma"]),
        ("a.csv", 'id,text\n1,"say \\"hi\\", then go"\n', ['say "hi", then go']),
        ("a.csv", "kind,text\ntext,one\ntext,two\n", ["one", "two"]),
        ("a.jsonl", '"one"\n"two"\n', ["one", "two"]),
        ("a.jsonl", '{\n "text": "one"\n}\n{\n "text": "two"\n}\n', ["one", "two"]),
        ("a.jsonl", '{"text": "one", "spans": [{"text": "o"}]}', ["one"]),
        ("a.json", '{"text": "title", "data": [{"text": "one"}, {"text": "two"}]}', ["one", "two", "title"]),
        ("a.json", '{"train": [{"text": "one"}], "other": {"test": [{"text": "two"}]}}', ["one", "two"]),
        ("a.json", '{"text": ["one", "two"], "id": [1, 2]}', ["one", "two"]),
        ("a.txt", "one\0", ["one\0"]),
        ("a.txt", "caf\ufffd na\ufffdve r\ufffdsum\ufffd", ["caf\ufffd na\ufffdve r\ufffdsum\ufffd"]),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n2\tplain\n', ["def f():\n\treturn 1", "plain"]),
        ("a.tsv", 'id\ttext\n1\t"Ages\nBob\t3"\n', ["Ages\nBob\t3"]),
        ("a.tsv", 'id\ttext\na\t"Say ""hi""\nb\tc"\n', ['Say "hi"\nb\tc']),
        ("a.tsv", 'text\tid\n"Well\t1\nended"\t2\n', ['"Well', 'ended"']),
        ("a.csv", "Author,Ann\nid,text\nx,one\n", ["one"]),
        ("a.csv", "Author,Ann,\nward,text,bed\nx,one,y\n", ["one"]),
        ("a.csv", "Exported,2024-01-01\nward,text\nx,one\n", ["one"]),
        ("a.csv", "Notes\ntext\none\n", ["one"]),
    ],
)
def test_irregular_file_gives_the_expected_rows(read_file, name, data, texts):
    assert get_texts(read_file(name, data, read_all=False)) == texts


@pytest.mark.parametrize(
    ("name", "data", "supplements"),
    [
        ("a.csv", "Title\nid,text\n1,a, b\n", {"title": "Title", "header": ["id", "text"], "row 1": "1,a, b"}),
        ("a.csv", "key;body\n1;one\n", {"header": ["key", "body"]}),
        ("a.csv", "1,one, two\n", {"row 1": "1,one, two"}),
        ("a.json", '{"about": "Title", "data": [{"text": "one"}]}', {"wrapper": {"about": "Title"}}),
        ("a.json", '{"text": {"label": "one"}}', {"index": ["label"]}),
    ],
)
def test_text_outside_the_rows_is_a_supplement(read_file, name, data, supplements):
    assert get_supplements(read_file(name, data)) == supplements


def get_fields(entries):
    return [entry.fields for entry in entries if isinstance(entry, Row)]


@pytest.mark.parametrize(
    ("first_row", "names"),
    [
        ("Alice Smith,hunter2 secret,Diabetes", ["column 1", "column 2", "column 3"]),
        ("alice,hunter2,diabetes", ["column 1", "column 2", "column 3"]),
        ("Alice Smith,text,HIV positive", ["column 1", "text", "column 3"]),
        ("alice@example.com,text,answer", ["column 1", "text", "answer"]),
        ("user_id,ward,Body", ["user_id", "ward", "Body"]),
    ],
)
def test_values_do_not_become_field_names(read_file, first_row, names):
    entries = read_file("a.csv", f"{first_row}\nBob Jones,foo,{LONG_TEXT}\n")
    rows = get_fields(entries)
    assert rows[-1] == dict(zip(names, ["Bob Jones", "foo", LONG_TEXT], strict=True))
    assert get_supplements(entries).get("header", list(rows[0].values())) == first_row.split(",")


def test_row_above_a_numeric_column_is_a_header(read_file):
    assert get_fields(read_file("a.csv", "id,ward,bed\n1,a,b\n")) == [{"id": "1", "ward": "a", "bed": "b"}]


@pytest.mark.parametrize(
    "lines",
    [
        ["kind,body", f"question,{LONG_TEXT}", f"text,{LONG_TEXT}"],
        ["kind,body", "text,answer", f"image,{LONG_TEXT}"],
        [",kind,body", "0,text,short", f"1,answer,{LONG_TEXT}"],
        ["Patient,Channel,Diagnosis,", "Alice Smith,text,HIV positive,", f"Bob,email,{LONG_TEXT},"],
        ["name,type,description", f"foo,text,{LONG_TEXT}"],
        ["body", LONG_TEXT, "text", "last"],
    ],
)
def test_data_cell_that_equals_a_column_name_is_not_a_header(read_file, lines):
    data = "\n".join(lines)
    assert [",".join(fields.values()) for fields in get_fields(read_file("a.csv", data))] == lines[1:]
    with pytest.raises(UserError, match="no column 'text'"):
        read_file("a.csv", data, read_all=False)


@pytest.mark.parametrize(
    "rows",
    [
        [{"role": "Engineer", "content": "x", "text": "one"}, {"role": "Chef", "content": "y", "text": "two"}],
        [{"role": "user", "content": "x", "text": "one"}, {"role": "user", "content": "y", "text": "two"}],
        [{"from": "a@example.com", "content": "x", "text": "one"}, {"from": "b@example.com", "content": "y"}],
        [{"role": "Engineer", "content": "one"}, {"role": "Chef", "content": "two"}],
    ],
)
def test_records_with_a_role_key_are_separate_rows(read_file, rows):
    assert get_fields(read_file("a.json", json.dumps(rows))) == rows
    assert get_fields(read_file("a.json", json.dumps({"data": rows}))) == rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("The price is £5 for the item.", "cp1252"),
        ("It\u2019s £20, or ¥3000, for ½ of 5 m³ at 20°C ± 2 (in £m).", "cp1252"),
        ("Prices in £ and ¥", "cp1252"),
        ("Łukasz był mały, ale miał psa.", "cp1250"),
    ],
)
def test_symbols_are_distinguished_from_letters_of_another_code_page(read_file, text, encoding):
    assert get_texts(read_file("a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize(
    ("name", "sender"),
    [("a.rst", "a@example.com"), ("a.log", "a@example.com"), ("a.yaml", "a@example.com"), ("NOTES", "Ann")],
)
def test_key_value_lines_are_not_email_headers(read_file, name, sender):
    text = f"Title: Hello\nFrom: {sender}\nDate: 2020\n\nBody text\n"
    assert read_file(name, text) == [Row(1, {"text": text})]


def test_list_of_turns_is_one_conversation(read_file):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert read_file("a.json", json.dumps(turns)) == [Row(1, {"messages": turns})]
    assert read_file("a.json", json.dumps({"messages": turns})) == [Row(1, {"messages": turns})]


def test_every_pandas_format_gives_the_same_rows(tmp_path):
    frame = pd.DataFrame({"text": ["one", "two"], "note": ["a", "b"]})
    for orient in ("columns", "index", "records", "split", "table"):
        frame.to_json(tmp_path / f"{orient}.json", orient=orient)
    for suffix in ("", ".xz", ".zip", ".tar.gz"):
        frame.to_csv(tmp_path / f"a.csv{suffix}")
    frame.to_feather(tmp_path / "a.feather")
    frame.to_orc(tmp_path / "a.orc")
    frame.to_parquet(tmp_path / "a.parquet.gzip", compression="gzip")
    for path in tmp_path.iterdir():
        rows = [(fields["text"], fields["note"]) for _, fields in readers.read_rows(path, "text")]
        assert rows == [("one", "a"), ("two", "b")], path.name


def test_saved_dataset_gives_its_rows_and_lists_its_metadata(tmp_path, read_file):
    table = pa.table({"text": ["one"]})
    with pa.ipc.new_stream(tmp_path / "data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table)
    assert list(readers.read_rows(tmp_path / "data-00000-of-00001.arrow", "text")) == [(1, {"text": "one"})]
    for name in ("state.json", "dataset_info.json", "dataset_dict.json"):
        assert read_file(name, '{"splits": ["train"]}') == [Unread("", "metadata of an Arrow dataset", False)]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        *(
            (name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS")
            for name in ("a", "a.csv.gz")
        ),
        *((f"a.{suffix}", "other content", "damaged") for suffix in ("pdf", "docx", "xlsx", "epub", "zip", "arrow")),
        ("a.docx", encode_docx("", {"word/media/scan.png": "image"}), "images but no text"),
        ("a.xlsx", encode_xlsx({"data": {"A1": "text", "XFD1048576": "stray"}}), "spans A1:XFD1048576"),
        ("a.csv", 'id,text\n1,"truncated', "damaged"),
        ("a.txt", "größer, schöner".encode() + b" caf\xe9", "no consistent encoding"),
        ("a.pkl", b"\x80\x05", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_unreadable_file_is_an_error(read_file, name, data, message):
    with pytest.raises(UserError, match=message) as error_info:
        read_file(name, data)
    assert name in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("a.csv.gz", b"text\n", b"x"),
        ("lines.csv.gz", b"id,text\n1,", b'"' + b"x" * 60 + b'\n",'),
        ("a.jsonl.gz", b'{"text": "', b"x"),
        ("a.json.gz", b"[\n", b"1"),
        ("a.txt.gz", b"", b"x"),
        ("a.html.gz", b"", b"x"),
        ("a.zip", b"", b"x"),
        ("a.docx", b"", b"x"),
    ],
)
def test_size_limit_applies_before_the_content_is_loaded(read_file, monkeypatch, name, start, repeated):
    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", 2**16)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**16)
    content = start + repeated * (2**23 // len(repeated))
    data = gzip.compress(content, 1) if name.endswith(".gz") else encode_zip({"word/document.xml": content})
    with pytest.raises(UserError, match="over the limit"):
        read_file(name, data)
    # Imports are complete now, so they do not count.
    tracemalloc.start()
    with pytest.raises(UserError):
        read_file(name, data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(content) / 4


@pytest.mark.parametrize("pattern", ["", "**"])
def test_listing_separates_hidden_files_and_version_control(tmp_path, pattern):
    for name in ("a.txt", ".notes", ".drafts/b.txt", ".git/objects/c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    listing = local.list_files([tmp_path / pattern])
    assert listing.visible == local.expand_patterns([tmp_path / pattern]) == {tmp_path / "a.txt": "a.txt"}
    assert list(listing.hidden.values()) == [".drafts/b.txt", ".notes"]
    assert listing.skipped == {".git": "version-control directory"}
