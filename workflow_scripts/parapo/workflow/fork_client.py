"""The client of `fork_server`. Every job imports this module, so it imports only the standard library."""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "PARAPO_FORK_SOCKET"
_OUTPUT_DESCRIPTORS = [1, 2]


def delegate_job(arguments: list[str]) -> None:
    """Have the fork server run `python -m parapo job` with `arguments`, and exit with the job's exit code.

    Return instead if no server is listening, or if torchrun started this process.
    """
    if SOCKET_VARIABLE not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(os.environ[SOCKET_VARIABLE]):
            return
        socket.send_fds(connection, [b"\n"], _OUTPUT_DESCRIPTORS)
        connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
        exit_code = connection.recv(1)
    sys.exit(exit_code[0] if exit_code else "The job's process was killed, possibly for lack of memory.")
