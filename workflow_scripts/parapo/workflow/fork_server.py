"""A process that imports torch and transformers once, and forks for each job of a local run on a CPU.

Those imports take as long as many jobs do. On a GPU or a cluster, and until the server is ready, each job imports them
itself. The server exits with the process that started it, and each fork exits with its client.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from parapo.workflow import runner
from parapo.workflow.fork_client import SOCKET_VARIABLE
from parapo.workflow.tasks import ALLOCATOR_VARIABLES

_PRELOADED_MODULES = (
    "nltk.tokenize",
    "transformers.modeling_utils",
    "parapo.decoding.defences",
    "parapo.training.train",
)
_MAX_SOCKET_PATH_BYTES = 100
_server_processes: list[subprocess.Popen[bytes]] = []
"""Keeps each server's standard input open."""


def start_server() -> Path | None:
    """Start a server for the jobs that this process launches, unless `SOCKET_VARIABLE` already names a socket.

    Return the socket's path, which exists once the server is ready, or None if the path would be too long.
    """
    if SOCKET_VARIABLE in os.environ and Path(os.environ[SOCKET_VARIABLE]).is_socket():
        return Path(os.environ[SOCKET_VARIABLE])
    # Only this user can enter the directory, and so connect to the socket.
    socket_path = Path(tempfile.mkdtemp(prefix="parapo-"), "socket")
    if len(bytes(socket_path)) > _MAX_SOCKET_PATH_BYTES:
        socket_path.parent.rmdir()
        return None
    os.environ[SOCKET_VARIABLE] = str(socket_path)
    # The pipe closes however this process exits, and the server then stops.
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | ALLOCATOR_VARIABLES,
    )
    _server_processes.append(process)
    return socket_path


def _serve_jobs(socket_path: Path) -> None:
    """Import the libraries, then fork for each connection to `socket_path` until standard input closes."""
    runner.configure_logging("fork server")
    runner.disable_hub_kernels()
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    if sys.modules["torch"].cuda.is_available():
        # nvidia-smi did not list this GPU, and a forked process could not use it.
        return
    # Garbage collection would write to the loaded objects' pages, which each fork would then copy.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen()
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    listener.close()
                    _run_forked_job(connection)


def _run_forked_job(connection: socket.socket) -> NoReturn:
    """Adopt the client's output streams, directory and environment, run its job, and send back the exit code."""
    exit_code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for target_descriptor, descriptor in enumerate(socket.recv_fds(connection, 1, 2)[1], 1):
            os.dup2(descriptor, target_descriptor)
            os.close(descriptor)
        arguments, directory, variables = json.loads(connection.makefile("rb").readline())
        os.chdir(directory)
        os.environ.update(variables)
        del os.environ[SOCKET_VARIABLE]
        threading.Thread(target=_kill_on_disconnect, args=[connection], daemon=True).start()
        import torch

        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
        runner.run_command_line(arguments)
        exit_code = 0
    except SystemExit as system_exit:
        code = system_exit.code
        exit_code = code if isinstance(code, int) else int(code is not None)
        if isinstance(code, str):
            print(code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(bytes([exit_code]))
        os._exit(exit_code)


def _kill_on_disconnect(connection: socket.socket) -> None:
    """Kill this job when the client closes `connection`."""
    with suppress(OSError):
        # Signals must reach the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        connection.recv(1)
    runner.kill_process_tree()


if __name__ == "__main__":
    # Each job installs its own handler.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server_socket_path = Path(os.environ[SOCKET_VARIABLE])
    try:
        _serve_jobs(server_socket_path)
    finally:
        server_socket_path.unlink(missing_ok=True)
        server_socket_path.parent.rmdir()
        os._exit(0)
