"""Helpers shared by the tests, and `Project`: a directory that runs through Snakemake or stage by stage."""

import csv
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import chdir, contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
from forked_cli import run_forked_cli
from parapo.artifacts import files
from parapo.config.load import load_config
from parapo.config.schema import merge_mappings
from parapo.workflow.fork_client import SOCKET_VARIABLE

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
_COMMAND_TIMEOUT = 900


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_close(actual_rows, expected_rows):
    """Assert that the rows are equal, allowing floating-point error in float columns."""
    assert actual_rows == [
        {
            key: pytest.approx(value, rel=1e-4, abs=1e-3) if isinstance(value, float) else value
            for key, value in row.items()
        }
        for row in expected_rows
    ]


def wait_until(condition, timeout=240, interval=0.02):
    """Return the first truthy result of `condition`. Polls are `interval` seconds apart, and slow ones further."""
    deadline = time.monotonic() + timeout
    while True:
        poll_start = time.monotonic()
        if result := condition():
            return result
        assert poll_start < deadline, "timed out"
        time.sleep(max(interval, 9 * (time.monotonic() - poll_start)))


@cache
def start_fork_server(hub_variables):
    """Return the socket of a ready fork server, one per value of the variables that the Hub client reads at import."""
    from parapo.workflow import fork_server

    with patch.dict(os.environ), chdir(ROOT):
        socket_path = fork_server.start_server()
    wait_until(socket_path.exists)
    return str(socket_path)


def get_fork_variables():
    """Return the environment variables that make jobs run in this process's fork server, which skips their imports."""
    hub_variables = frozenset(
        item for item in os.environ.items() if item[0] in ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")
    )
    return {SOCKET_VARIABLE: start_fork_server(hub_variables)}


def run_parapo(*arguments, check=True, cwd=None, env=None):
    """Run the command line in another process and return its output. Assert that it succeeds exactly if `check`."""
    arguments = list(map(str, arguments))
    directory = cwd or Path.cwd()
    variables = os.environ | {"PWD": str(directory)} | (env or {})
    # The interpreter and Snakemake's SLURM plugin read these variables at start-up, so a fork would ignore them.
    if variables.get("SLURM_CONF") != os.devnull or any(name.startswith("PYTHON") for name in env or ()):
        result = subprocess.run(
            [sys.executable, "-m", "parapo", *arguments],
            cwd=directory,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_COMMAND_TIMEOUT,
        )
        exit_code, output = result.returncode, result.stdout
    else:
        exit_code, output = run_forked_cli(arguments, directory, variables, _COMMAND_TIMEOUT)
    assert (exit_code == 0) == check, output
    return output


@contextmanager
def shrink_health_probe():
    """Make this process's audits generate a few short health outputs, and measure perplexity on two texts."""
    from parapo.auditing import health, passages

    prompts = {"_QUESTIONS": health._QUESTIONS[:2], "_OPENINGS": health._OPENINGS[:2]}
    with (
        patch.multiple(health, _PROMPT_COUNT=2, _OUTPUT_WORDS=4, **prompts),
        patch.object(passages, "_load_control_texts", return_value=passages._load_control_texts()[:2]),
    ):
        yield


def run_audit(corpus, models, out=Path("out"), fail_above=None, **options):
    """Run `parapo audit` in this process with a small health probe. Return its exit code, summary and score rows."""
    from parapo.cli import app

    arguments = ["audit", str(corpus), f"--out={out}", *(f"--model={model}" for model in models)]
    for name, value in ({"fail_above": fail_above, "precision": "float32"} | options).items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{option}" if value else f"--no-{option}")
        elif value is not None:
            arguments += (f"--{option}={entry}" for entry in (value if isinstance(value, list) else [value]))
    with patch("parapo.workflow.runner.configure_logging"), shrink_health_probe():
        exit_code = app(arguments, standalone_mode=False)
    return exit_code, json.loads((out / "summary.json").read_text()), files.read_rows(out / "scores.parquet")


@contextmanager
def serve_http(handle_request):
    """Yield the URL of a loopback server. `handle_request(request)` returns a status code, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def send_reply(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = handle_request(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = send_reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Project:
    """A project directory whose config.yaml is JSON."""

    def __init__(self, directory):
        self.directory = directory

    @classmethod
    def copy(cls, source, target):
        return cls(Path(shutil.copytree(source, target, symlinks=True)))

    def edit(self, **changes):
        """Merge `changes` into the config file."""
        path = self.directory / "config.yaml"
        path.write_text(json.dumps(merge_mappings(json.loads(path.read_text()), changes)))
        return self

    @property
    def graph(self):
        from parapo.workflow.graph import Graph

        return Graph(load_config([self.directory / "config.yaml"], search_path=[self.directory]))

    def list_jobs(self, target="all"):
        """Return the jobs of `target` and their dependencies, in execution order."""
        from parapo.workflow.jobs import collect_dependencies

        return collect_dependencies(self.graph.get_target_jobs(target))

    def build_task(self, rule, gpus=1, **wildcards):
        """Return the task of the job with these wildcards, or by default of the first job of `rule`."""
        from parapo.workflow.tasks import build_task

        graph = self.graph
        job = (
            graph.get_job(rule, **wildcards) if wildcards else next(job for job in self.list_jobs() if job.rule == rule)
        )
        return build_task(graph.config, job, gpus)

    def execute(self, task):
        """Run a task in this process, and delete its partial work as Snakemake would."""
        from parapo.workflow import runner

        with chdir(self.directory):
            runner.execute_task(task)
            files.remove_path(task.partial_directory)

    def launch(self, task, python=sys.executable, env=None):
        """Start a task in a subprocess as Snakemake would, and return the process."""
        from parapo.workflow.tasks import build_command

        python_path = os.pathsep.join([str(ROOT / "workflow_scripts"), os.environ["PYTHONPATH"]])
        variables = os.environ | {"PYTHONPATH": python_path} | (env or {})
        return subprocess.Popen(
            build_command(task, [python]),
            cwd=self.directory,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def complete(self, task, **options):
        """Run a task in a subprocess, by default a fork, assert that it succeeds, and return its output."""
        process = self.launch(task, **(options or {"env": get_fork_variables()}))
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
        return output

    def build(self, target="all", until=None):
        """Run, in this process, each job of `target` whose output is missing, stopping after the rule `until`."""
        from parapo.workflow.jobs import collect_dependencies

        jobs = self.list_jobs(target) if isinstance(target, str) else collect_dependencies(target)
        for job in collect_dependencies(job for job in jobs if job.rule == until) if until else jobs:
            if not (self.directory / job.outputs[0]).exists():
                self.execute(self.build_task(job.rule, **job.wildcards))
        return self

    def run(self, *arguments, check=True, env=None):
        """Run `parapo run` in the project, and return its output. Without `env`, jobs use the tests' fork server."""
        variables = get_fork_variables() if env is None else env
        return run_parapo("run", "--cores", "2", *arguments, cwd=self.directory, check=check, env=variables)

    def get_pending_rules(self, *arguments):
        """Return the rules that Snakemake would run."""
        lines = [line for line in self.run(*arguments, "--summary").splitlines() if "\t" in line]
        return {row["rule"] for row in csv.DictReader(lines, delimiter="\t") if row["plan"] == "update pending"}

    def read_rows(self, path):
        return files.read_rows(self.directory / path)

    def read_summary(self, path):
        return files.read_summary(self.directory / path)

    def load_weights(self, run="parapo"):
        from safetensors.torch import load_file

        return load_file(self.directory / "results/models" / run / "model.safetensors")
