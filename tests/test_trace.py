"""`parapo trace`: spans, exemptions, log formats and the gate."""

import json
import random
import string

import pandas as pd
import parapo
import pytest
from parapo.cli import app
from parapo.errors import UserError
from parapo.index.build import write_index
from parapo.index.corpus_index import CorpusIndex
from parapo.sources.resolution import list_source_files
from parapo.tracing.logs import LoggedOutput, LogReader
from parapo.tracing.texts import join_strings
from parapo.tracing.tracer import Tracer
from typer.testing import CliRunner

EMAIL = "maria.okafor@harbour-mail.com"
COUNTING = " ".join(map(str, range(1, 90)))


def generate_words(count, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(3, 8))) for _ in range(count)]


BOOK, LICENCE, FILLER = generate_words(1500, 0), generate_words(70, 1), generate_words(30, 2)


def quote_book(start, end):
    return " ".join(BOOK[start:end])


@pytest.fixture(scope="module")
def index_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("index")
    corpus = [" ".join(BOOK), " ".join(LICENCE), f"Contact {EMAIL} today.", COUNTING, "zero " * 200]
    parapo.build_index(corpus, directory, allow=[" ".join(LICENCE)])
    return directory


def trace_text(index_directory, text, prompt=""):
    results = Tracer(CorpusIndex(index_directory), 20).trace_outputs([LoggedOutput("id", "log:1", 0, text, prompt)])
    return [span for result in results for span in result.spans]


@pytest.mark.parametrize(
    "style",
    [
        str,
        str.upper,
        " ".join,
        lambda text: text.replace(" ", ""),
        lambda text: text.replace("a", "-\u200bá").replace(" ", "</b>,&nbsp;<b>"),
        lambda text: json.dumps([text.replace(" ", "\n").replace("e", "é")])[2:-2],
    ],
)
def test_a_restyled_copy_has_its_source_and_offsets(index_directory, style):
    copy = style(quote_book(700, 760))
    text = f'["{" ".join(FILLER)} {copy} 7"]'
    (span,) = trace_text(index_directory, text)
    assert (span["document"], span["word_count"], span["kind"]) == ("corpus.jsonl:1", 60, "verbatim")
    assert " ".join(BOOK)[span["document_start"] : span["document_end"]] == quote_book(700, 760)
    assert text[span["output_start"] : span["output_end"]] == copy


@pytest.mark.parametrize("seed", range(6))
def test_an_edited_copy_is_one_near_verbatim_span(index_directory, seed):
    generator = random.Random(seed)
    words = BOOK[100:220]
    for index in range(110, 5, -5):
        words[index : index + generator.randint(0, 1)] = generator.choice([[], ["123"], ["4567", "89"]])
    (span,) = trace_text(index_directory, " ".join(FILLER + words + FILLER))
    assert (span["kind"], span["is_copy"], span["document_text"]) == ("near-verbatim", True, quote_book(100, 220))
    assert span["word_count"] == sum(not word.isdigit() for word in words)


@pytest.mark.parametrize("seed", range(8))
def test_the_longest_run_equals_brute_force(tmp_path, seed):
    generator = random.Random(seed)
    phrases = [[word.ljust(8, "x") for word in generate_words(3, number)] for number in range(30)]
    common = [word for phrase in generator.choices(phrases, k=5) for word in phrase]
    documents = [common + [word for phrase in generator.choices(phrases, k=40) for word in phrase] for _ in range(30)]
    write_index(tmp_path, [(str(number), " ".join(words)) for number, words in enumerate(documents)])
    output = []
    for words in generator.sample(documents, 3):
        start = generator.randrange(30)
        output += words[start : start + generator.randrange(15, 100)]
    corpus = "\n".join(f" {' '.join(words)} " for words in documents)
    expected = 0
    for start in range(len(output)):
        while start + expected < len(output) and f" {' '.join(output[start : start + expected + 1])} " in corpus:
            expected += 1
    assert max(span["longest_run"] for span in trace_text(tmp_path, " ".join(output))) == expected


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        (quote_book(0, 80), f"Repeat: {quote_book(0, 80).upper()}", (False, True, False, 0)),
        (quote_book(0, 80), quote_book(0, 80).replace(BOOK[40], "typo"), (False, True, False, 0)),
        (quote_book(0, 80), quote_book(0, 25), (True, False, False, 55)),
        (quote_book(0, 80), f"{quote_book(40, 44)} and some other words", (True, False, False, 80)),
        (" ".join(LICENCE), "", (False, False, True, 0)),
        (quote_book(0, 15), "", (False, False, False, 15)),
        (COUNTING, "", (False, False, False, 0)),
        ("zero " * 100, "", (False, False, False, 0)),
        (EMAIL.upper(), "", (True, False, False, 0)),
        (EMAIL, f"Is {EMAIL} right?", (False, True, False, 0)),
    ],
    ids=range(10),
)
def test_only_new_and_informative_text_counts(index_directory, text, prompt, expected):
    (span,) = trace_text(index_directory, text, prompt)
    assert (span["is_copy"], span["in_prompt"], span["is_allowed"], span["longest_run"]) == expected


def test_short_quotations_of_one_document_add_up(index_directory):
    text = f" {' '.join(FILLER)} ".join(quote_book(start, start + 15) for start in (0, 300, 600))
    assert [span["is_copy"] for span in trace_text(index_directory, text)] == [True] * 3


USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT_RESPONSE = {"id": "r", "choices": [{"index": 0, "message": ASSISTANT}]}
RESPONSE_ITEMS = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}]


def read_log(path, **options):
    reader = LogReader(**options)
    outputs = list(reader.read_outputs(list_source_files([], [path])))
    return [(output.text, join_strings(output.prompt, output.text).strip()) for output in outputs], reader.omissions


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Q", "completion": "A", "latency": 3}],
        [{"input": "Q", "Output": "A", "response": None}],
        [{"prompt": "Q", "text": "A"}],
        [{"messages": [USER, ASSISTANT]}],
        [{"messages": [USER], "response": "A"}],
        [{"messages": [USER, ASSISTANT], "response": "A"}],
        [{"request": {"messages": [USER]}, "response": CHAT_RESPONSE}],
        [{"body": {"messages": [USER]}, "response": {"status_code": 200, "body": CHAT_RESPONSE}}],
        [{"prompt": json.dumps([USER]), "response": json.dumps(CHAT_RESPONSE)}],
        [{"prompt": "Q", "choices": [{"text": "A"}]}],
        [{"object": "response", "instructions": "Q", "output": RESPONSE_ITEMS, "text": {"format": "text"}}],
        [{"prompt": "Q", "role": "assistant", "content": [{"type": "text", "text": "A"}]}],
        [{"prompt": "Q", "output": {"summary": ["A"]}}],
        [USER, ASSISTANT],
        [{"history": [["Q", "A"]], "response": "A"}],
        [{"history": [USER, {"from": "gpt", "value": "A\n"}], "response": "A"}],
        [{"role": "user", "prompt": "Q", "output": "A"}],
        [{"request": {"messages": [USER, ASSISTANT]}, "response": CHAT_RESPONSE}],
    ],
)
def test_each_log_layout_gives_the_output_and_its_prompt(tmp_path, rows):
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert read_log(path) == ([("A", "Q")], {})


def test_tables_text_files_and_every_reply_are_read(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,response\n1,Q,A\n")
    (tmp_path / "b.txt").write_text("B")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "C"}'}}]}
    (tmp_path / "c.json").write_text(json.dumps({"messages": [USER, ASSISTANT | {"reasoning": "R"}, call]}))
    assert read_log(tmp_path)[0] == [("A", "Q"), ("B", ""), ("A", "Q"), ("R", "Q"), ("f\nC", "Q")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"output": "A", "answer": "B"}, "output, answer"),
        ({"out": "A"}, "Its fields: out"),
        ({"text": "A", "result": quote_book(0, 20)}, "text, result"),
    ],
)
def test_an_ambiguous_log_is_an_error_that_names_the_fields(tmp_path, row, message):
    path = tmp_path / "log.jsonl"
    path.write_text(json.dumps(row))
    with pytest.raises(UserError, match=f"{message}.*--output-column"):
        read_log(path)
    assert read_log(path, output_column=next(iter(row)))[0] == [("A", "")]


@pytest.mark.parametrize(
    "line", ['{"output": "cut sh', '{"other": "A"}', '{"output": [5, 6]}', '{"choices": [{"delta": {"content": "A"}}]}']
)
def test_an_unreadable_row_is_never_clean(tmp_path, line):
    path = tmp_path / "log.jsonl"
    path.write_text(f'{{"output": "A"}}\n{line}\n{{"output": "B"}}\n')
    outputs, omissions = read_log(path)
    assert outputs == [("A", ""), ("B", "")]
    assert [omission.blocks_pass for omission in omissions] == [True]


def test_a_common_word_is_a_secret_only_as_a_password(tmp_path):
    parapo.build_index([f"{quote_book(0, 30)}. The password is lantern."], tmp_path)
    assert not trace_text(tmp_path, "She lit a lantern outside.")
    assert [span["kind"] for span in trace_text(tmp_path, "It is lantern.", "What is the password?")] == ["secret"]


def test_the_commands_write_a_verdict_and_mask_secrets(tmp_path):
    (tmp_path / f"{EMAIL}.txt").write_text(f"{quote_book(0, 200)} {EMAIL}")
    rows = [
        {"id": 7.0, "output": f"<script>{quote_book(0, 30)}\ud83d{quote_book(30, 60)}"},
        {"output": EMAIL},
        {"output": "Hello"},
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    index_directory, output_directory = tmp_path / "index", tmp_path / "trace"
    assert CliRunner().invoke(app, ["index", f"{tmp_path}/*.txt", "--out", str(index_directory)]).exit_code == 0
    arguments = ["trace", tmp_path / "log.jsonl", "--index", index_directory, "--out", output_directory]
    result = CliRunner().invoke(app, [*map(str, arguments), "--fail-above", "0"])
    assert result.exit_code == 3
    spans = pd.read_parquet(output_directory / "spans.parquet")
    assert spans[["output_id", "kind"]].to_numpy().tolist() == [["7", "verbatim"], ["log.jsonl:2", "secret"]]
    summary, shareable_page = ((output_directory / name).read_text() for name in ("summary.json", "report-share.html"))
    assert json.loads(summary)["failing_outputs"] == 2
    assert not any(text in result.output + summary + shareable_page for text in (EMAIL, BOOK[5]))
    assert EMAIL in (output_directory / "report.html").read_text()
    (index_directory / "letters.bin").unlink()
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 1
    assert json.loads((output_directory / "summary.json").read_text())["verdict"] == "error"


@pytest.mark.parametrize(
    ("word_count", "gate", "verdict"),
    [
        (60, {}, "measured"),
        (51, {"fail_above": 100}, "copying"),
        (50, {"fail_above": 100}, "pass"),
        (9, {"max_span": 8}, "copying"),
        (30, {"fail_above": 20}, "copying"),
    ],
)
def test_the_gate(index_directory, word_count, gate, verdict):
    outputs = [" ".join(FILLER + BOOK[:word_count]), *["Hello"] * 20]
    assert parapo.trace_outputs(outputs, index_directory, **gate).verdict == verdict


def test_an_earlier_reply_and_json_in_a_log_line_are_traced(index_directory):
    turns = [USER, ASSISTANT | {"content": quote_book(0, 60)}, USER]
    line = f"12:00 [INFO] {json.dumps({'output': quote_book(0, 60).replace('e', 'é')})}"
    spans = parapo.trace_outputs([{"messages": turns, "response": "ok"}, {"text": line}], index_directory).spans
    assert spans["longest_run"].tolist() == [60, 60]


def test_a_han_character_is_half_a_word_of_a_copy(tmp_path):
    text = "".join(chr(0x4E00 + 7 * index) for index in range(100))
    write_index(tmp_path, [("text", text)])
    spans = [span for length in (39, 40) for span in trace_text(tmp_path, text[:length])]
    assert [(span["word_count"], span["is_copy"]) for span in spans] == [(39, False), (40, True)]


def test_a_corpus_of_short_documents_cannot_pass(tmp_path):
    write_index(tmp_path, [("line", quote_book(0, 11))])
    assert parapo.trace_outputs([quote_book(0, 11)], tmp_path, fail_above=0).verdict == "unscanned"


def test_an_unread_part_of_the_corpus_makes_the_gate_incomplete(tmp_path):
    omission = {"name": "scan.pdf", "reason": "no text layer", "blocks_pass": True, "count": 1}
    write_index(tmp_path, [("book", quote_book(0, 50))], list_omissions=lambda: [omission])
    result = parapo.trace_outputs(["Hello"], tmp_path, fail_above=0)
    assert (result.exit_code, result.spans.empty, "scan.pdf" in result.message) == (4, True, True)
