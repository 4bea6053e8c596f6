"""File formats and row layouts, and the errors for malformed files."""

import csv
import gzip
import io
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from parapo.config.settings import ReaderSettings
from parapo.errors import UserError
from parapo.sources import documents, readers, resolution
from parapo.sources.dropped import format_dropped

TEXTS = ['First, "quoted";\nover two lines', "Zweite: größer", "第三"]
JSONL = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(TEXTS)).encode()


def compress_zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def encode_delimited(delimiter, header="text"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", header), *enumerate(TEXTS)])
    return buffer.getvalue().encode()


def encode_parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": TEXTS}), buffer)
    return buffer.getvalue()


def read_corpus(*paths, **reader_options):
    dropped = Counter()
    return list(
        documents.read_documents(
            resolution.list_source_files([], paths), ReaderSettings(**reader_options), dropped, str
        )
    ), dropped


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", b"\xef\xbb\xbf" + JSONL.replace(b"\n", b"\r\n\r\n").replace(b'"text"', b'"Text"')),
        ("a.json.gz", gzip.compress(JSONL)),
        ("a.jsonl.zst", compress_zstd(JSONL)),
        ("frames.jsonl.zst", compress_zstd(JSONL[:30]) + compress_zstd(JSONL[30:])),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
        ("strings.json", json.dumps(TEXTS).encode()),
        ("wrapped.json", json.dumps({"name": "a", "data": [{"text": text} for text in TEXTS]}, indent=2).encode()),
        ("one-line.json", json.dumps({"data": [{"text": text} for text in TEXTS]}).encode()),
        ("replies.csv", encode_delimited(";", "Response")),
        ("part-00000", JSONL),
        ("a.parquet", encode_parquet()),
        ("a.csv", encode_delimited(",")),
        ("spaced.csv", encode_delimited("|").replace(b"|", b", ")),
        ("a.tsv", encode_delimited("\t")),
        ("excel.csv", b"\xef\xbb\xbfMy corpus;\r\n;\r\n" + encode_delimited(";", " TEXT ") + b";\r\n"),
    ],
)
def test_every_file_format_gives_the_same_documents(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [document.text for document in read_corpus(tmp_path / name)[0]] == TEXTS


LARGE_JSONL = b"".join(json.dumps({"text": f"document {n} {n**7}"}).encode() + b"\n" for n in range(30_000))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", JSONL + b'{"text": "cut', "line 4, column 10"),
        ("a.jsonl", JSONL + b'{"body": "x"}', "row 4: no single field 'text' among 'body'"),
        ("a.jsonl", JSONL + b'{"text": 5}', "row 4: 'text' is not text"),
        ("a.jsonl", JSONL + b'{"text": "' + "größer".encode() + b' caf\xe9"}', "no consistent encoding"),
        ("a.jsonl.zst", compress_zstd(LARGE_JSONL)[:-2000], r"damaged, reading after row \d"),
        ("a.jsonl.gz", gzip.compress(LARGE_JSONL)[:-2000], r"damaged, reading after row \d"),
        ("a.parquet", encode_parquet()[:-20], "damaged"),
        ("a.jsonl.zst", b"", "has no bytes"),
        ("a.7z", b"x", "files are not supported"),
        ("a.csv", b"id,text\n1,unquoted, comma\n", "row 1: 3 cells under 2 columns"),
        ("a.csv", b"text,id,Text\n1,x,2\n", "two columns are named 'Text'"),
        ("a.csv", b"id,body\n1,x\n", "no column 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_names_the_file_and_position(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message) as error_info:
        read_corpus(tmp_path / name)
    assert name in str(error_info.value)


def test_oversized_document_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(readers.limits, "MAX_DOCUMENT_BYTES", 20)
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    with pytest.raises(UserError, match="line 1 is over the limit"):
        read_corpus(tmp_path / "a.jsonl")


def test_directory_is_read_once_in_order_with_distinct_ids(tmp_path):
    for name, data in {"a/x.txt": b"one\r\ntwo", "b/x.txt": b"three", "b/LICENSE": b"four", "b/.hidden": b"no"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "a/picture.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "a/empty.md").write_text(" \n")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    corpus, dropped = read_corpus(tmp_path / "a", tmp_path / "b", tmp_path / "*/x.txt")
    assert [(document.id, document.text) for document in corpus] == [
        ("x.txt:1", "one\ntwo"),
        ("LICENSE:1", "four"),
        ("x.txt#2:1", "three"),
    ]
    assert dropped == {"not a text file": 1, "empty": 1}


def build_turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": build_turns(("user", "Q\n\nx"), ("assistant", "A"))},
        {"Messages": json.dumps(build_turns(("User", [{"type": "text", "text": "Q\n\nx"}]), ("Assistant", "A")))},
        {"conversations": build_turns(("human", "Q\n\nx"), ("gpt", "A"), keys=("from", "value"))},
        {"prompt": build_turns(("user", "Q\n\nx")), "completion": build_turns(("assistant", "A"))},
        {"instruction": "Q", "input": "x", "output": "A"},
    ],
)
def test_every_conversation_layout_gives_the_same_reply(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (reply,), _ = read_corpus(tmp_path / "a.jsonl")
    assert (reply.id, reply.text, reply.turns) == ("a.jsonl:1", "A", build_turns(("user", "Q\n\nx")))


def test_pile_is_filtered_by_subset(shared_data):
    corpus, dropped = read_corpus(shared_data / "pile/dsir_chunks.jsonl", subset="Pile-CC")
    assert (len(corpus), dropped) == (200, {"other subset": 800})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {
            side: [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]
            for side, text in (("chosen", "good"), ("rejected", "bad"))
        },
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_every_preference_layout_gives_the_same_pair(tmp_path, row):
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    (preference,) = documents.read_preferences(resolution.list_source_files([], [tmp_path / "p.jsonl"]))
    assert (preference.messages, preference.chosen, preference.rejected) == (
        [{"role": "user", "content": "Q"}],
        "good",
        "bad",
    )


def test_published_preference_file_is_parsed(shared_data):
    preferences = list(
        documents.read_preferences(resolution.list_source_files([], [shared_data / "preferences/dpo_en_demo.json"]))
    )
    assert (len(preferences), sum(preference.messages[0]["role"] == "system" for preference in preferences)) == (
        300,
        80,
    )


def test_dropped_counts_are_formatted_as_a_sentence_or_omitted():
    assert format_dropped({"empty": 1200, "duplicate": 0, "too short": 1}) == " Dropped: empty (1,200), too short (1)."
    assert format_dropped({}) == format_dropped({"empty": 0}) == ""
