"""The fork server runs a job as a separate process would."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
from parapo.artifacts import files
from parapo.workflow.fork_client import SOCKET_VARIABLE
from support import wait_until

SERVER_PARENT = "from parapo.workflow.fork_server import start_server; print(start_server(), flush=True); input()"


def test_forked_job_gives_the_same_result_and_errors_and_exits_with_its_client(built_project):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER_PARENT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {SOCKET_VARIABLE: ""},
    ) as parent:
        socket_path = Path(parent.stdout.readline().strip())
        wait_until(socket_path.exists)
        (server,) = psutil.Process(parent.pid).children()
        env = {SOCKET_VARIABLE: str(socket_path)}
        task = built_project.build_task("scan")
        expected_rows = built_project.read_rows(task.outputs[0])
        files.remove_path(task.outputs[0])
        output = built_project.complete(task, env=env | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert built_project.read_rows(task.outputs[0]) == expected_rows
        assert "| torch" not in output
        assert re.search(r"(\d+) of \1 segments", output)

        missing_shard_task = replace(task, settings=task.settings.model_copy(update={"shard": 9}))
        failing_job = built_project.launch(missing_shard_task, env=env)
        assert failing_job.communicate()[0].startswith("Error: ")
        assert failing_job.returncode == 1

        wait_until(lambda: not server.children())
        long_job = built_project.launch(built_project.edit(training={"epochs": 10_000}).build_task("train"), env=env)
        wait_until(server.children)
        long_job.kill()
        long_job.communicate()
        wait_until(lambda: not server.children(), 30)
        parent.kill()
    wait_until(lambda: not socket_path.parent.exists(), 30)
