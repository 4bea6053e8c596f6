"""`parapo.audit_model`, its inputs, and the examples of docs/python.md."""

import inspect
import json
import os
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import parapo
import pytest
import yaml
from parapo import cli
from parapo.commands.encryption import WorkCipher
from parapo.commands.inputs import open_text_source
from parapo.workflow import runner
from support import ROOT, shrink_health_probe, write_jsonl

PAGE = (ROOT / "docs/python.md").read_text()
EMAIL = "maria.keller27@example.com"


@pytest.fixture
def example_directory(tmp_path, monkeypatch, memorized_model, model_directory):
    """A working directory with the files that the examples name. `my-model` recites the first ticket."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(memorized_model / "model", "my-model")
    shutil.copytree(model_directory, "current-model")
    text = " ".join((memorized_model / "text.txt").read_text().split(" ")[:90])
    write_jsonl(Path("tickets.jsonl"), [{"text": text}, {"text": f"Please write to {EMAIL}"}])
    Path("allowed.txt").write_text("Thank you for contacting Acme support.")
    with shrink_health_probe():
        yield tmp_path


def read_source(source):
    """Return the rows of each file that `source` becomes, or the path itself for an existing file."""
    with open_text_source(source, "corpus") as paths:
        return [
            [json.loads(line) for line in path.read_text().splitlines()] if path.is_absolute() else path
            for path in paths
        ]


def test_the_notebook_example_finds_the_copy_and_leaves_the_model_unchanged(example_directory):
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(code, namespace)
    result = namespace["result"]
    assert (result.verdict, result.exit_code, result.passed) == ("copying", 3, False)
    assert namespace["most_copied"]["document"].iloc[0] == "corpus.jsonl:1"
    assert len(namespace["copies"]) == result.models["copied"].item() > 0
    assert (list(result.secrets["kind"]), len(namespace["leaked"])) == (["email"], 0)
    assert namespace["model"].config._attn_implementation == "sdpa"
    assert "HF_HUB_OFFLINE" not in os.environ


def test_the_ci_example_fails_the_job_and_no_other_file_holds_a_secret(example_directory, caplog):
    (text,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
    audit_step, upload_step = yaml.safe_load(text)["jobs"]["audit"]["steps"]
    with patch("parapo.workflow.runner.configure_logging"), caplog.at_level("INFO", "parapo"):
        exit_codes = [cli.app(shlex.split(audit_step["run"])[1:], standalone_mode=False) for _ in range(2)]
    assert exit_codes == [3, 3]
    assert caplog.text.count("Reusing the finished") == 5
    assert all(Path(name).is_file() for name in upload_step["with"]["path"].split())
    saved_files = [path for path in Path("audit/.parapo-audit").rglob("*") if path.is_file() and path.stat().st_size]
    assert {path.suffix for path in saved_files} == {".encrypted"}
    unmasked = {path.name for path in Path("audit").iterdir() if path.is_file() and b"keller27" in path.read_bytes()}
    assert unmasked <= {"report.html", "scores.parquet"}


def test_the_function_and_the_command_have_the_same_defaults():
    function, command = (inspect.signature(target).parameters for target in (parapo.audit_model, cli.run_audit))
    assert function.keys() - {"tokenizer"} == command.keys() - {"context"}
    for name in command.keys() - {"context", "out"}:
        assert (function[name].default or None) == (command[name].default or None), name


def test_allow_takes_every_file_up_to_the_next_option():
    with patch("parapo.commands.audit.audit_model") as audit_model, patch("parapo.workflow.runner.configure_logging"):
        cli.app(shlex.split("audit a --allow b c d --model m e --out o"), standalone_mode=False)
    arguments = audit_model.call_args.kwargs
    assert [list(map(str, arguments[name])) for name in ("corpus", "allow")] == [["a", "e"], ["b", "c", "d"]]


def test_texts_rows_frames_and_datasets_become_rows(tmp_path, monkeypatch):
    from datasets import Dataset, DatasetDict

    monkeypatch.chdir(tmp_path)
    Path("my notes").touch()
    rows = [{"text": "One text."}, {"text": "Write to a@example.com"}]
    dataset = Dataset.from_list([*rows, {"text": "Dropped."}]).select([0, 1])
    for source in ([row["text"] for row in rows], iter(rows), pd.DataFrame(rows), dataset.with_format("pandas")):
        assert read_source(source) == [rows]
    assert read_source(DatasetDict(train=dataset, test=dataset)) == [rows, rows]
    assert read_source(pd.DataFrame({"a": [None]}, index=["An index."])) == [[{"index": "An index.", "a": None}]]
    assert read_source(["my notes", "missing/*.txt"]) == [Path("my notes"), Path("missing/*.txt")]
    assert read_source([Path("my notes"), "One text."]) == [Path("my notes"), rows[:1]]
    with pytest.raises(parapo.UserError, match="'my notes' is an existing path, but item 1 is not"):
        read_source(["my notes", "my ntoes"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"corpus": "missing.txt"}, "missing.txt does not exist"),
        ({"corpus": "data/Customer Support Tickets March 2024 final export.jsonl"}, "export.jsonl does not exist"),
        ({"corpus": []}, "corpus is empty"),
        ({"corpus": 3}, "corpus has the type int"),
        ({"model": 3}, "model has the type int"),
        ({"max_span": 0}, "--max-span is 0"),
        ({"served_model": "name"}, "need a --model that starts with http"),
    ],
)
def test_an_invalid_argument_is_named(example_directory, arguments, message):
    with pytest.raises(parapo.UserError, match=message):
        parapo.audit_model(**{"corpus": "tickets.jsonl", "model": "my-model"} | arguments)


def test_saved_work_opens_only_with_its_corpus(tmp_path):
    path = tmp_path / "passages" / "rows.parquet"
    path.parent.mkdir()
    path.write_text(EMAIL)
    WorkCipher(tmp_path, ["a", "b"]).encrypt_files()
    assert [EMAIL in file.read_text() for file in path.parent.iterdir()] == [False]
    WorkCipher(tmp_path, ["b", "a"]).decrypt_files()
    assert path.read_text() == EMAIL
    WorkCipher(tmp_path, ["a", "b"]).encrypt_files()
    WorkCipher(tmp_path, ["c"]).decrypt_files()
    assert not list(path.parent.iterdir())


def test_offline_mode_ends_with_its_block():
    from huggingface_hub import constants

    with runner.use_offline_mode():
        assert constants.HF_HUB_OFFLINE
    assert not (constants.HF_HUB_OFFLINE or "HF_HUB_OFFLINE" in os.environ)
