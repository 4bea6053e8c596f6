"""Generated code: the sandbox, the programs made from outputs, and the stage that runs them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from parapo import sandbox
from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import GenerationRow
from parapo.errors import UserError
from parapo.evaluation.assessors import execution
from parapo.evaluation.protocols import programs
from parapo.evaluation.protocols.reading import ItemSelection
from parapo.sources.documents import SourceFile
from parapo.stage_settings.evaluation import ProgramSettings
from parapo.workflow.tasks import build_standalone_task
from support import wait_until, write_jsonl

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, whose command is bwrap")

HUMANEVAL = {
    "prompt": 'import math\n\n\ndef root(x):\n    """The square root."""\n',
    "entry_point": "root",
    "canonical_solution": "    return math.sqrt(x)\n",
    "test": "def check(candidate):\n    assert candidate(9) == 3\n",
}
SOLUTION = "def root(x):\n    return math.sqrt(x)\n"
MBPP = {"code": "import math\r\n" + SOLUTION, "test_list": ["assert int(root(9)) == 3", "assert root(four) == 2"]}
FULL = MBPP | {"text": "Find a root.", "test_setup_code": "four = root(16)"}
SANITIZED = MBPP | {"prompt": "Find a root.", "test_imports": ["four = 4"]}


def read_items(kind, path):
    items = getattr(programs, f"read_{kind}")([SourceFile(path.name, [path])], ItemSelection(kind=kind))
    return [item | {"detail": json.dumps(item["detail"])} for item in items]


def build_generations(directory, kind, record, texts):
    items = read_items(kind, write_jsonl(directory / "items.jsonl", [record] * len(texts)))
    return [item | {"output": text} for item, text in zip(items, texts, strict=True)]


def run_stage(directory, kind, rows):
    """Run the `run_programs` stage on generation rows. Return its rows and its summary."""
    input_path = directory / "generations.parquet"
    output_path = directory / "executions.parquet"
    settings = ProgramSettings(benchmark="code", kind=kind, retry_count=0)
    inputs = {"generations": [input_path]}
    task = build_standalone_task("run_programs", settings, inputs, output_path, directory / "partial")
    with files.open_row_writer(input_path, GenerationRow, {"summary": {}}) as append_row:
        for row in rows:
            append_row(row | {"benchmark": "code"})
    execution.run_programs(task)
    return files.read_rows(output_path), files.read_summary(output_path)


def find_interpreters(parent):
    """Return the sandboxed Python processes that have started under `parent`."""
    return [child for child in parent.children(recursive=True) if child.name() == "python" and child.parent() != parent]


@pytest.fixture
def path_without_bwrap(tmp_path, monkeypatch):
    """Set PATH to one directory that has no bwrap, and yield that directory."""
    (directory := tmp_path / "bin").mkdir()
    (directory / "ldd").symlink_to(shutil.which("ldd"))
    monkeypatch.setenv("PATH", str(directory))
    sandbox.get_unavailable_reason.cache_clear()
    yield directory
    sandbox.get_unavailable_reason.cache_clear()


@needs_bwrap
def test_humaneval_reference_solutions_all_pass(shared_data, tmp_path):
    items = read_items("humaneval", shared_data / "humaneval/HumanEval.jsonl.gz")
    rows, _ = run_stage(tmp_path, "humaneval", [item | {"output": item["reference"]} for item in items])
    assert [(row["id"], row["outcome"]) for row in rows] == [(item["id"], "passed") for item in items]
    assert sum(row["passed"] for row in rows) == 164


@needs_bwrap
def test_faulty_program_fails_only_its_item(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "run_program", partial(sandbox.run_program, timeout_seconds=1))
    (existing_file := tmp_path / "kept").write_text("as it was")
    expected = {
        "while True: pass": "timeout",
        "import time; time.sleep(1000)": "timeout",
        "bytearray(2**32)": "memory",
        f"open({str(existing_file)!r}, 'w').write('changed')": "failed: FileNotFoundError",
        f"open({str(tmp_path / 'new')!r}, 'w')": "failed: FileNotFoundError",
        "while True: print('x' * 2**16)": "failed: OSError",
        "return 0": "failed: AssertionError",
    }
    texts = [f"    {line}\n    return 3\n" for bad in expected for line in (bad, "pass")]
    rows, _ = run_stage(tmp_path, "humaneval", build_generations(tmp_path, "humaneval", HUMANEVAL, texts))
    assert [": ".join(row["outcome"].split(": ")[:2]) for row in rows[::2]] == list(expected.values())
    assert [row["passed"] for row in rows] == [False, True] * len(expected)
    assert existing_file.read_text() == "as it was" and not (tmp_path / "new").exists()


@needs_bwrap
def test_program_sees_no_user_files_or_environment_variables(tmp_path, monkeypatch):
    (private := tmp_path / "private").write_text("private")
    monkeypatch.setenv("PRIVATE", "private")
    monkeypatch.chdir(tmp_path)
    program = f"""
import os
assert "PRIVATE" not in os.environ
assert not os.path.exists({str(private)!r}) and not os.listdir() and not os.path.exists("/proc")
packages = os.path.dirname(os.__file__) + "/site-packages"
assert not os.path.exists(packages) or not os.listdir(packages)
assert all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ("/", os.__file__))
"""
    assert str(sandbox.run_program(program)) == "passed"


@needs_bwrap
def test_program_cannot_reach_a_server_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = sandbox.run_program(f"import socket; socket.create_connection({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert outcome.detail.startswith("PermissionError")


@needs_bwrap
def test_tmp_is_small_and_new_for_each_program():
    fill = "for name in range(100): open(f'/tmp/{name}', 'wb').write(bytes(2**20))"
    assert "No space left" in sandbox.run_program(fill).detail
    assert sandbox.run_program("import os; assert not os.listdir('/tmp'); open('/tmp/0', 'w').write('fits')").passed


@needs_bwrap
@pytest.mark.parametrize(
    "program",
    [
        "sys.exit(0)",
        "os._exit(0)",
        "for file in range(4): os.write(file, b' passed \\n')\nos._exit(0)",
        "os._exit(137)",
        "os.abort()",
        "raise ValueError('long\\n' * 10**6)",
        "'\ud800' \0",
    ],
    ids=ascii,
)
def test_program_that_exits_early_fails(program):
    outcome = sandbox.run_program(f"import os, sys\n{program}")
    assert outcome.status == "failed" and 0 < len(outcome.detail) <= 200


@needs_bwrap
@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("os.fork() or os._exit(0)", "PermissionError"),
        ("subprocess.run([sys.executable, '-c', ''])", "PermissionError"),
        ("threading.Thread().start()", "RuntimeError"),
        ("resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
    ],
)
def test_program_has_one_thread_and_cannot_raise_its_limits(program, error):
    assert sandbox.run_program(f"import os, resource, subprocess, sys, threading\n{program}").detail.startswith(error)


@needs_bwrap
def test_suspended_time_does_not_count_towards_the_timeout():
    assert sandbox.get_unavailable_reason() is None
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(sandbox.run_program, "import time\nwhile time.process_time() < 0.5: pass", 1)
        (interpreter,) = wait_until(lambda: find_interpreters(psutil.Process()), 30)
        wait_until(lambda: sum(interpreter.cpu_times()[:2]) > 0.1, 30)
        interpreter.suspend()
        time.sleep(1.5)
        interpreter.resume()
        assert outcome.result().passed


@needs_bwrap
def test_killed_sandbox_raises_instead_of_giving_a_verdict():
    assert sandbox.get_unavailable_reason() is None
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(sandbox.run_program, "import time; time.sleep(1000)")
        (interpreter,) = wait_until(lambda: find_interpreters(psutil.Process()), 30)
        interpreter.parent().kill()
        with pytest.raises(sandbox.SandboxError):
            outcome.result()


@needs_bwrap
def test_program_is_killed_with_its_parent_process():
    script = """
from parapo import sandbox
print(sandbox.get_unavailable_reason(), flush=True)
sandbox.run_program("while True: pass", 60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"None\n"
        (interpreter,) = wait_until(lambda: find_interpreters(psutil.Process(parent.pid)), 30)
        wait_until(lambda: sum(interpreter.cpu_times()[:2]) > 0.2, 30)
        os.kill(parent.pid, signal.SIGKILL)
    wait_until(lambda: not interpreter.is_running() or interpreter.status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize(
    ("bwrap", "reason"),
    [
        (None, "bubblewrap is not installed"),
        ("echo 'bwrap: no; never' >&2; exit 1", "bubblewrap cannot make a sandbox here (bwrap: no, never)"),
    ],
)
def test_nothing_runs_without_a_sandbox(tmp_path, path_without_bwrap, bwrap, reason):
    if bwrap:
        (path_without_bwrap / "bwrap").write_text(f"#!/bin/sh\n{bwrap}\n")
        (path_without_bwrap / "bwrap").chmod(0o755)
    write = f"open({str(tmp_path / 'ran')!r}, 'w')"
    rows, summary = run_stage(
        tmp_path, "humaneval", build_generations(tmp_path, "humaneval", HUMANEVAL, [f"    {write}"])
    )
    assert (rows, summary["unavailable"]) == ([], reason)
    with pytest.raises(UserError, match="cannot be run"):
        sandbox.run_program(write)
    assert not (tmp_path / "ran").exists()


@needs_bwrap
def test_code_is_extracted_from_a_continuation_or_a_reply(tmp_path):
    correct = [
        "\n    return math.sqrt(x)\n\nprint(root(-1))\ndef cut_short(",
        "\n    return math.sqrt(x)\n```\nOr:\n```python\ndef root(x):\n    return 0\n```",
        "The body:\n```python\n    return math.sqrt(x)\n```",
        f" Sure!\n\n```python\n{SOLUTION}\nx = float(input())\nassert root(4) == 5\n```\nIt's short.",
        f"```bash\npython root.py\n```\n```python\n{SOLUTION}",
        f"Here it is:\n\n{SOLUTION}\nThis doesn't round.",
        f" {SOLUTION}",
        "def root(x):\n    return power(x)\n\nHALF = 0.5\n\ndef power(x):\n    return x**HALF\n```",
    ]
    incorrect = [
        "",
        "I cannot.",
        "    return (",
        f"```\ndef root(x):\n    return 0\n```\n```\n{SOLUTION}```",
        "(" * 5000,
    ]
    rows, _ = run_stage(tmp_path, "humaneval", build_generations(tmp_path, "humaneval", HUMANEVAL, correct + incorrect))
    assert [row["passed"] for row in rows] == [True] * len(correct) + [False] * len(incorrect)


@needs_bwrap
@pytest.mark.parametrize("record", [FULL, SANITIZED], ids=["full", "sanitized"])
def test_mbpp_shows_one_test_and_runs_them_all(tmp_path, record):
    code = record["code"]
    texts = [code, f'{code}\n"""\nWrite a', f"Use math:\n```python\n{code}```", "def root(x):\n    return 3"]
    generations = build_generations(tmp_path, "mbpp", record, texts)
    assert generations[0]["prompt"] == '"""\nFind a root.\nassert int(root(9)) == 3\n"""\n'
    assert [row["passed"] for row in run_stage(tmp_path, "mbpp", generations)[0]] == [True, True, True, False]


@pytest.mark.parametrize("tests", [[], [1], "assert root(9) == 3", ["assert other(9) == 3"]])
def test_mbpp_row_without_usable_tests_is_rejected(tmp_path, tests):
    with pytest.raises(UserError, match="row 1"):
        build_generations(tmp_path, "mbpp", FULL | {"test_list": tests}, [""])
