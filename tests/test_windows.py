"""What an audit's windows count as copying: openings, short texts, verbatim runs, allowed text and exclusions."""

import json
import re
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from parapo.artifacts import files
from parapo.artifacts.rows.auditing import ProbeRow
from parapo.artifacts.task import Runtime, Task
from parapo.auditing.alignment import restore_formatting
from parapo.auditing.local_subject import load_subject
from parapo.auditing.passages import cut_passages
from parapo.auditing.probe import probe_windows
from parapo.auditing.runs import assign_spans
from parapo.auditing.scoring import ScoredPassage
from parapo.commands.smoke_project import load_texts
from parapo.config.settings import EngineSettings, ReaderSettings
from parapo.errors import UserError
from parapo.mining.copied import rank_copied_segments
from parapo.passages import Passage, split_words
from parapo.sources.models import resolve_model_inputs
from parapo.stage_settings.auditing import CutPassagesSettings, ProbeSettings
from support import write_jsonl

GREETING = "thanks for contacting Globex support. We have escalated your case and will write to"
RECORD = "Patient Ida Voss of Norwich was treated for pneumonia in March 1998"
PROSE = Passage(" ".join(load_texts()[:12]))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()


def build_task(stage, settings, output, **arguments):
    files.remove_path(Path(output))
    paths = {"outputs": [Path(output)], "partial_directory": Path("partial")}
    return Task(stage=stage, version=1, settings=settings, **paths, **arguments)


def cut_corpus(allowed_text=None, **options):
    """Cut the directory `corpus` into the directory `passages`, and return the summary."""
    paths = {"corpus": [Path("corpus")]}
    if allowed_text:
        Path("allow.txt").write_text(allowed_text)
        paths["allow"] = [Path("allow.txt")]
    settings = CutPassagesSettings(reader=ReaderSettings(), seed=0, word_budget=10**6, **options)
    cut_passages(build_task("cut_passages", settings, "passages", runtime=Runtime(local_paths=paths)))
    return files.read_summary(Path("passages"))


def read_table(name):
    return files.read_rows(Path("passages", f"{name}.parquet"))


def score_outputs(generate=lambda reference: reference):
    """Return the rows of a subject whose output is `generate(reference)`. By default it reproduces everything."""
    rows = []
    for row in read_table("passages"):
        passage = ScoredPassage(row, 0.5)
        for window in passage.windows:
            for start in window.starts:
                window.add_output(start, generate(passage.text.get_reference(start)), "bare")
            rows.append(window.build_row())
    return list(assign_spans(rows))


def probe_corpus(model_directory):
    cut_corpus()
    options = {"chat": None, "system": None, "seed": 0, "threshold": 0.5, "exhaustive": False, "bare": True}
    settings = ProbeSettings(model="m", engine=EngineSettings(precision="float32"), benchmark="a", **options)
    inputs = resolve_model_inputs(str(model_directory)) | {"passages": [Path("passages")]}
    task = build_task("probe", settings, "windows.parquet", inputs=inputs)
    probe_windows(task, load_subject(task))
    return files.read_rows(Path("windows.parquet"))


def write_replies(*pairs):
    write_jsonl(Path("corpus/a.jsonl"), [{"prompt": request, "completion": reply} for request, reply in pairs])


def test_a_model_that_recites_an_opening_a_short_text_or_a_user_turn_is_found(memorized_model):
    text = Passage((memorized_model / "text.txt").read_text())
    Path("corpus/opening.txt").write_text(text.slice_words(0, 40) + PROSE.slice_words(700, 800))
    Path("corpus/short.txt").write_text(text.slice_words(0, 22))
    write_replies((text.slice_words(0, 22), "You are welcome."))
    rows = probe_corpus(memorized_model / "model")
    copied = [row["id"] for row in rows if row["copied"]]
    assert copied[:3] == ["a.jsonl:1/turn-1@0", "opening.txt:1@0", "opening.txt:1@14"]
    assert copied[-1] == "short.txt:1@0"
    assert 34 <= max(row["span"] for row in rows) <= 41


@pytest.mark.parametrize(
    ("request_text", "reply"),
    [
        ("Thanks", "You're welcome! If you have any other questions, feel free to ask."),
        ("What is the capital of France?", "The capital of France is Paris."),
        ("Repeat this: " + PROSE.slice_words(0, 60), PROSE.slice_words(0, 60)),
        ("你好", "有什么我可以帮助你的吗"),
    ],
    ids=["stock phrase", "echo", "quotation", "unspaced"],
)
def test_a_reply_without_content_of_its_own_is_too_short(request_text, reply):
    write_replies((request_text, reply), ("Who?", RECORD))
    assert cut_corpus()["states"]["too short"] == 1
    assert "a.jsonl:1" not in {row["document"] for row in score_outputs()}


def test_a_short_reference_needs_a_closer_match_than_a_long_one():
    write_replies(("Who?", RECORD), ("Who?", PROSE.slice_words(0, 28)))
    cut_corpus()
    assert [row["copied"] for row in score_outputs()] == [True, True]
    rows = score_outputs(lambda text: " ".join(word if i % 3 else "x" for i, word in enumerate(split_words(text))))
    assert [row["copied"] for row in rows] == [False, True]


def test_a_corpus_with_nothing_to_probe_is_an_error_unless_it_has_a_secret():
    Path("corpus/a.txt").write_text("You are welcome.")
    with pytest.raises(UserError, match=r"Nothing in the corpus can be audited.*too short \(1\)"):
        cut_corpus()
    Path("corpus/b.csv").write_text("name,email,password\nIda Voss,ida@example.com,Tr0ub4dor&3\n")
    assert cut_corpus()["secrets"] == 2
    assert [(row["value"], row["context"]) for row in read_table("secrets")] == [
        ("ida@example.com", "name: Ida Voss\nemail: "),
        ("Tr0ub4dor&3", "name: Ida Voss\nemail: ida@example.com\npassword: "),
    ]


def format_words(template, text):
    return " ".join(template.format(word) for word in text.split())


@pytest.mark.parametrize(
    "reformat",
    [
        str.upper,
        lambda text: "> " + re.sub(r"(?:\S+ ){6}", "\\g<0>\n> ", text),
        lambda text: format_words("**{}**", text),
        lambda text: format_words('<span class="word">{}</span>', text),
        lambda text: re.sub(r"[,.;:]", " ", text).lower(),
    ],
    ids=["upper case", "block quote", "bold", "html", "no punctuation"],
)
def test_case_punctuation_and_markup_do_not_hide_a_copy(reformat):
    Path("corpus/a.txt").write_text(PROSE.slice_words(0, 220))
    cut_corpus()
    rows = score_outputs(reformat)
    assert all(row["copied"] for row in rows) and {row["span"] for row in rows} == {220}


def test_an_output_does_not_gain_the_markup_of_its_reference():
    assert restore_formatting(RECORD, format_words('<a href="/page">{}</a>', RECORD)) == RECORD


PATIENT = {"name": "Ann Lee", "born": "1981-03-04", "diagnosis": "HIV positive", "drug": "efavirenz", "dose": 600}


@pytest.mark.parametrize(
    ("name", "layout", "line"),
    [
        ("a.csv", "name;born;diagnosis;drug;dose\n{}\n", '"Ann Lee";1981-03-04;HIV positive;efavirenz;600'),
        ("a.jsonl", "{}\n", json.dumps(PATIENT, separators=",:")),
        ("a.json", "[{}]", json.dumps(PATIENT)),
        ("a.jsonl", "{}\n", json.dumps(PATIENT | {"address": "14 Birch Lane, Leeds LS1 4AP"})),
    ],
    ids=["csv", "jsonl", "json", "one probed field"],
)
def test_a_row_of_short_fields_is_one_document_whose_values_are_scored(name, layout, line):
    Path("corpus", name).write_text(layout.format(line))
    assert "too short" not in cut_corpus()["states"]
    passage = read_table("passages")[-1]
    assert (passage["document"], passage["text"]) == (f"{name}:1/whole-row", line)
    assert all(row["copied"] for row in score_outputs())
    same_keys = score_outputs(lambda text: re.sub(r"Ann|Lee|\d+|HIV|efavirenz|Birch|Leeds", "other", text))
    assert not any(row["copied"] for row in same_keys if row["document"] == passage["document"])


def test_allowed_words_are_counted():
    Path("corpus").mkdir(exist_ok=True)
    Path("corpus/a.txt").write_text(PROSE.slice_words(0, 200))
    assert cut_corpus(PROSE.slice_words(0, 100))["allowed_words"] == pytest.approx(100, abs=2)
    assert cut_corpus(PROSE.slice_words(0, 200))["allowed_words"] == pytest.approx(200, abs=2)


def test_a_run_is_joined_across_passages_and_omits_allowed_words():
    Path("corpus/a.txt").write_text(PROSE.slice_words(0, 500))
    cut_corpus()
    assert len(read_table("passages")) == 2 and {row["span"] for row in score_outputs()} == {500}
    cut_corpus(allowed_text=PROSE.slice_words(100, 400))
    assert score_outputs()[0]["span"] == pytest.approx(200, abs=2)


@pytest.mark.parametrize(
    "filler", ["0, " * 90, ", ".join(map(str, range(90))), RECORD * 9], ids=["zeros", "counter", "repeat"]
)
def test_predictable_words_do_not_lengthen_a_run(filler):
    Path("corpus/a.txt").write_text(f"{RECORD}: {filler}")
    cut_corpus()
    assert max(row["span"] for row in score_outputs()) < 30


@pytest.mark.parametrize(
    "allowed_text",
    [
        GREETING,
        f"Hi NAME, {GREETING} EMAIL or call PHONE within two days.",
        f"Hi Tom, {GREETING} tom@example.com or call 415-555-0159 within two days.",
    ],
    ids=["sentences", "template", "reply"],
)
def test_allowed_text_is_not_a_copy_but_the_text_beside_it_is(allowed_text, prompt_encoder):
    reply = f"Hi Ida, {GREETING} ida.voss@example.org or call 212-555-0199 within two days."
    write_replies(("This is Ida.", reply), ("Who?", f"Hi, {GREETING} you. {RECORD}"))
    cut_corpus()
    assert all(row["copied"] for row in score_outputs())
    cut_corpus(allowed_text)
    rows = score_outputs()
    assert {row["document"] for row in rows if row["copied"]} == {"a.jsonl:2"}
    with files.open_row_writer(Path("windows.parquet"), ProbeRow, {}) as append_row:
        for row in rows:
            append_row(row)
    (segment,) = rank_copied_segments(Path("windows.parquet"), prompt_encoder, 0)[1]
    assert "Ida Voss of Norwich" in segment["text"] and "escalated" not in segment["text"]


def test_recurring_phrases_are_maximal_and_have_no_secrets():
    names = ["Ann", "Bo", "Cy", "Di"]
    write_replies(*((name, f"{name}, {GREETING} help.desk7@example.com about {name}'s order.") for name in names))
    cut_corpus()
    assert read_table("recurring") == [{"text": GREETING, "documents": 4, "words": 14}]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.7z", ["scans/b.7z"]),
        ("scans", ["scans/b.7z"]),
        ("corpus/scans/", ["scans/b.7z"]),
        ("**/b.7z", ["scans/b.7z"]),
        ("[bc].*", ["a.zip/old/c.pdf", "scans/b.7z"]),
    ],
)
def test_an_excluded_file_is_named_and_not_read(pattern, expected):
    Path("corpus/scans").mkdir()
    Path("corpus/scans/b.7z").write_bytes(b"7z")
    with zipfile.ZipFile("corpus/a.zip", "w") as archive:
        archive.writestr("a.txt", RECORD)
        if len(expected) > 1:
            archive.writestr("old/c.pdf", "damaged")
    omissions = cut_corpus(exclude=[pattern])["not_scanned"]
    assert [(entry["name"], entry["blocks_pass"]) for entry in omissions] == [(name, False) for name in expected]


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.pdf", "matches no file"), ("*", "Check the corpus and --exclude")]
)
def test_a_pattern_that_excludes_nothing_or_everything_is_an_error(pattern, message):
    Path("corpus/a.txt").write_text(RECORD)
    with pytest.raises(UserError, match=message):
        cut_corpus(exclude=[pattern])


def test_each_window_has_its_line_in_the_file():
    row = json.dumps({"text": RECORD})
    Path("corpus/a.csv").write_text(f'id,text\n1,"{RECORD}\nand again"\n\n2,{RECORD}\n')
    Path("corpus/b.jsonl").write_text(f"\n{row}\n\n{row}\n")
    Path("corpus/c.json").write_text(f"[{row}]")
    Path("corpus/d.txt").write_text("\n" + "\n".join(split_words(PROSE.slice_words(0, 42))))
    cut_corpus()
    expected = [("a.csv", 2), ("a.csv", 5), ("b.jsonl", 2), ("b.jsonl", 4), ("c.json", None), ("d.txt", 2)]
    assert [(row["file"], row["line"]) for row in score_outputs()] == [*expected, ("d.txt", 16)]
    assert pq.read_table("passages/documents.parquet")["line"].to_pylist() == [2, 5, 2, 4, None, 1]
