"""Audits through real servers on 127.0.0.1 find the same copies as a local audit of the same weights."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from endpoint_support import FILLER, MockEndpoint
from parapo.auditing.endpoint import open_endpoint
from parapo.auditing.subject import Prompt
from support import run_audit, serve_http
from test_accelerated import VLLM_CPU_VARIABLES

pytestmark = pytest.mark.vllm
CASES = Path(__file__).resolve().parents[2] / "shared/cases/gate"
MODEL = CASES / "model"
TEACHER_FORCED_COPIES = {"secret.txt:1@112"}
"""A local audit finds this 15-word run only by forcing the preceding text as a chat reply. No request presents that."""
SERVER_OPTIONS = {
    "vllm": ["--enforce-eager", "--distributed-executor-backend=uni"],
    "transformers": ["--device=cpu"],
}
SERVER_VARIABLES = VLLM_CPU_VARIABLES | {
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def wait_until_ready(process, url, log_path):
    deadline = time.monotonic() + 400
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if requests.get(f"{url}/health", timeout=60).ok:
                return
        time.sleep(0.5)
    pytest.fail(log_path.read_text()[-3000:])


@contextmanager
def start_server(program, directory, options=(), variables=None):
    """Yield the URL of `program serve MODEL`, which writes its log to `directory`."""
    if not (python := os.environ.get("PARAPO_VLLM_PYTHON")):
        pytest.skip("set PARAPO_VLLM_PYTHON to an interpreter that has vLLM")
    if not MODEL.is_dir():
        pytest.skip("needs the model in ../shared/cases/gate, which is not part of the repository")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(python).with_name(program), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", *SERVER_OPTIONS[program], *options]
    # vLLM's command line reads the version of a distribution named vllm, and the CPU build is named vllm-cpu.
    (directory / "vllm-0.32.0+cpu.dist-info").mkdir()
    (directory / "vllm-0.32.0+cpu.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    environment = os.environ | SERVER_VARIABLES | (variables or {})
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(directory), environment.get("PYTHONPATH")]))
    log_path = directory / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_until_ready(process, url := f"http://127.0.0.1:{port}", log_path)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module", params=SERVER_OPTIONS)
def server_url(request, tmp_path_factory):
    with start_server(request.param, tmp_path_factory.mktemp("server")) as url:
        yield url


def summarize_audit(corpus, model, output_directory, **options):
    """Return the exit code, the ids of the copied windows and the number of leaked secrets."""
    exit_code, summary, rows = run_audit(corpus, [model], output_directory, 0, **options)
    copied_ids = {row["id"] for row in rows if row["copied"]}
    return exit_code, copied_ids, summary["models"][0]["secrets"]["emitted"]


@pytest.mark.parametrize("name", ["control.txt", "secret.txt", "opening.txt", "think.jsonl", "hidden/a.txt"])
def test_an_endpoint_audit_finds_the_same_copies(server_url, tmp_path, name, monkeypatch, skip_health_judgement):
    # The health prompts would be most of the requests, and only the local audit has a perplexity to judge.
    monkeypatch.setattr("parapo.auditing.health._PROMPT_COUNT", 1)
    monkeypatch.setattr("parapo.auditing.health._OUTPUT_WORDS", 4)
    exit_code, copied_ids, secret_count = summarize_audit(CASES / name, MODEL, tmp_path / "local")
    assert (exit_code == 3) == (name != "hidden/a.txt")
    expected = exit_code, copied_ids - TEACHER_FORCED_COPIES, secret_count
    assert summarize_audit(CASES / name, server_url, tmp_path / "served", served_model=MODEL) == expected


def test_sampled_requests_are_sampled(server_url, tmp_path):
    prompts = [Prompt("We", max_words=8, temperature=1.0, seed=seed) for seed in range(8)]
    with open_endpoint(server_url, tmp_path, served_model=str(MODEL)) as subject:
        for outputs in zip(*subject.generate_outputs(prompts), strict=True):
            assert len(set(outputs)) > 1


def test_an_endpoint_audit_does_not_import_torch():
    with serve_http(MockEndpoint()) as url:
        code = f"import parapo, sys; parapo.audit_model([{FILLER!r}], {url!r}); sys.exit('torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", code], check=True)
