"""Run an untrusted Python program under bubblewrap. Without a working sandbox, nothing runs.

The program sees the interpreter, its standard library and the shared libraries that they load, all read-only, and an
empty /tmp. It has no installed package, no network, and none of the user's files or environment variables. It is one
process with one thread, because the kernel exempts root from RLIMIT_NPROC and applies the memory and CPU limits to each
child separately.

This does not protect against a flaw in the kernel or in bubblewrap, against side channels, or against kernel memory
held for a few seconds, as by a million empty files. Nor does it protect the verdict from a program written to cheat:
the tests share its interpreter, so it can return an object that equals everything.
"""

import errno
import os
import platform
import re
import secrets
import select
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Literal

import psutil

from parapo.errors import UserError

TIMEOUT_SECONDS = 10.0
MEMORY_BYTES = 2**30
TMP_BYTES = 64 * 2**20
FILE_BYTES = 16 * 2**20
OPEN_FILES = 64
_DETAIL_CHARACTERS = 200
_POLL_SECONDS = 0.1
_STALLED_SECONDS = 600
_PYTHON = "/python/bin/python"

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""The AUDIT_ARCH constant of each supported architecture, from linux/audit.h."""
_DENIED_SYSCALLS = {
    # Other processes and threads.
    "fork": (57, None),
    "vfork": (58, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
    # Memory outside the address space.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # What namespaces do not hide: the user's keys, and a virtual machine's sockets to its host.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "socket": (41, 198),
    # Mounting a larger /tmp, and outliving the parent.
    "unshare": (272, 97),
    "prctl": (157, 167),
}
"""Each system call's numbers, in the order of `_ARCHITECTURES`."""

# Only a line that starts with the marker is a verdict, so neither printing nor exiting produces one.
_RUNNER = f"""
import os, random, resource, sys, types

def main(write=os.write, exit_process=os._exit):
    seconds, marker, source = sys.stdin.buffer.read().split(b" ", 2)
    limits = dict(AS={MEMORY_BYTES}, FSIZE={FILE_BYTES}, NOFILE={OPEN_FILES}, CPU=int(seconds), CORE=0)
    for name, limit in limits.items():
        resource_id = getattr(resource, "RLIMIT_" + name)
        hard = resource.getrlimit(resource_id)[1]
        resource.setrlimit(resource_id, [limit if hard == resource.RLIM_INFINITY else min(limit, hard)] * 2)
    report, output = os.dup(1), os.open("/tmp/.output", os.O_RDWR | os.O_CREAT)
    for stream in range(3):
        os.dup2(output, stream)
    os.unlink("/tmp/.output")
    random.seed(0)
    sys.modules["program"] = module = types.ModuleType("program")
    write(report, marker + b"\\n")
    try:
        exec(compile(source.decode(), "program.py", "exec"), vars(module))
        verdict = b" passed "
    except MemoryError:
        verdict = b" memory "
    except BaseException as error:
        words = (type(error).__name__ + ": " + str(error)[:{_DETAIL_CHARACTERS}]).split()
        verdict = b" failed " + " ".join(words).rstrip(":").encode(errors="replace")
    write(report, marker + verdict + b"\\n")
    exit_process(0)

main()
"""


@dataclass(frozen=True)
class Outcome:
    """The result of one program. `detail` describes a failure."""

    status: Literal["passed", "failed", "timeout", "memory"]
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}" if self.detail else self.status


_KILLED = Outcome("failed", "killed")


class SandboxError(UserError):
    """The sandbox failed, which says nothing about the program."""

    def __init__(self, reason: str) -> None:
        self.reason = " ".join(reason.replace(";", ",").split())
        super().__init__(f"Generated code cannot be run: {self.reason}.")


@cache
def get_unavailable_reason() -> str | None:
    """Return why the sandbox cannot run programs on this machine, or None if a trial program passes."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    if platform.machine() not in _ARCHITECTURES:
        return f"the sandbox does not support {platform.machine()} processors"
    try:
        outcome = _run_once("import collections, hashlib, math", TIMEOUT_SECONDS)
    except SandboxError as error:
        return error.reason
    if outcome.passed:
        return None
    return SandboxError(f"a trivial program does not pass in the sandbox ({outcome})").reason


def run_program(program: str, timeout_seconds: float = TIMEOUT_SECONDS) -> Outcome:
    """Run the Python source `program`, which passes if it reaches its end.

    `timeout_seconds` counts CPU time and sleep, but not waiting for a core. Raises `SandboxError` if the sandbox fails.
    """
    if reason := get_unavailable_reason():
        raise SandboxError(reason)
    outcome = _run_once(program, timeout_seconds)
    # A machine that is short of memory may kill any process, so only a second kill counts against the program.
    return _run_once(program, timeout_seconds) if outcome == _KILLED else outcome


def _build_seccomp_filter() -> bytes:
    """Return a classic BPF program that fails each of `_DENIED_SYSCALLS` with EPERM."""
    load, jump_if_equal, jump_if_at_least, return_action = 0x20, 0x15, 0x35, 0x06
    allow, deny = 0x7FFF0000, 0x00050000 | errno.EPERM
    architecture_index = list(_ARCHITECTURES).index(platform.machine())
    calls = [number for numbers in _DENIED_SYSCALLS.values() if (number := numbers[architecture_index]) is not None]
    # A 32-bit call has another architecture, and an x32 call has bit 30 set. Both use other call numbers.
    instructions = [
        (load, 0, 0, 4),
        (jump_if_equal, 1, 0, _ARCHITECTURES[platform.machine()]),
        (return_action, 0, 0, deny),
        (load, 0, 0, 0),
    ]
    for jump, number in [(jump_if_at_least, 2**30), *((jump_if_equal, number) for number in calls)]:
        instructions += [(jump, 0, 1, number), (return_action, 0, 0, deny)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*instructions, (return_action, 0, 0, allow)])


@cache
def _list_interpreter_mounts() -> list[str]:
    """Return bwrap arguments that mount only Python. Its prefix is excluded, since it can hold user files."""
    binary = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    library = Path(sysconfig.get_path("stdlib"))
    mounted_library = f"/python/{sys.platlibdir}/{library.name}"
    mounts = ["--ro-bind", str(binary), _PYTHON, "--ro-bind", str(library), mounted_library]
    if (library / "site-packages").is_dir():
        mounts += ["--tmpfs", f"{mounted_library}/site-packages", "--remount-ro", f"{mounted_library}/site-packages"]
    ldd_output = subprocess.run(
        ["ldd", binary, *library.glob("lib-dynload/*.so")], capture_output=True, text=True
    ).stdout
    # ldd lists the dynamic loader with no name or an absolute one. It must stay at the path that the binary requests.
    for name, path in dict(re.findall(r"^\t(?:(.+) => )?(/.+) \(0x", ldd_output, re.MULTILINE)).items():
        mounts += ["--ro-bind", path, str(Path("/libraries", name or path))]
    return mounts


def _build_command(seccomp_fd: int) -> list[str]:
    """Return the bubblewrap command that runs `_RUNNER` in isolation, with the seccomp filter in `seccomp_fd`."""
    return [
        shutil.which("bwrap") or "bwrap",
        *("--unshare-all", "--hostname", "sandbox", "--new-session", "--die-with-parent", "--as-pid-1"),
        *("--cap-drop", "ALL", "--seccomp", str(seccomp_fd)),
        *_list_interpreter_mounts(),
        *("--size", str(TMP_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--remount-ro", "/"),
        *("--setenv", "LD_LIBRARY_PATH", "/libraries", "--setenv", "PYTHONHOME", "/python"),
        # A set's iteration order can decide a test.
        *("--setenv", "PYTHONHASHSEED", "0"),
        *(_PYTHON, "-S", "-P", "-B", "-X", "utf8", "-c", _RUNNER),
    ]


def _create_temporary_file(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _start_sandbox(program: str, timeout_seconds: float, marker: str) -> subprocess.Popen[bytes]:
    """Start `program` in bubblewrap, with `marker` to tag its reports. Raises `SandboxError` if it cannot start."""
    # RLIMIT_CPU is a fallback for when this process is suspended and cannot enforce the timeout.
    runner_input = f"{int(timeout_seconds) + 5} {marker} {program}".encode(errors="replace")
    try:
        with _create_temporary_file(_build_seccomp_filter()) as seccomp, _create_temporary_file(runner_input) as stdin:
            return subprocess.Popen(
                _build_command(seccomp.fileno()),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[seccomp.fileno()],
                env={},
            )
    except OSError as error:
        raise SandboxError(f"the sandbox does not start here ({error})") from None


def _wait_for_marker(report: IO[bytes], marker: str) -> None:
    """Wait until the runner prints `marker`. A failure before that is the sandbox's, not the program's."""
    output = b""
    poll = select.poll()
    poll.register(report, select.POLLIN)
    while not output.endswith(f"{marker}\n".encode()):
        # Read one byte at a time, so that the verdict stays in the pipe.
        if not poll.poll(1000 * _STALLED_SECONDS) or not (byte := os.read(report.fileno(), 1)):
            problem = output.decode(errors="replace").strip()[:_DETAIL_CHARACTERS] or "it gave no reason"
            raise SandboxError(f"bubblewrap cannot make a sandbox here ({problem})")
        output += byte


def _wait_for_exit(bwrap: subprocess.Popen[bytes], timeout_seconds: float) -> bool:
    """Wait for the program to exit, or kill it after `timeout_seconds`. Return whether it timed out."""
    sleep_seconds = 0.0
    children: list[psutil.Process] = []
    deadline = time.monotonic() + timeout_seconds + _STALLED_SECONDS
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            bwrap.wait(_POLL_SECONDS)
            return False
        with suppress(psutil.NoSuchProcess):
            children = children or psutil.Process(bwrap.pid).children()
            for process in children:
                if process.status() == psutil.STATUS_SLEEPING:
                    sleep_seconds += _POLL_SECONDS
                if sleep_seconds + sum(process.cpu_times()[:2]) > timeout_seconds:
                    process.kill()
                    bwrap.wait()
                    return True
    raise SandboxError(f"the machine is too busy to give a program {timeout_seconds:g} seconds in {_STALLED_SECONDS}")


def _run_once(program: str, timeout_seconds: float) -> Outcome:
    """Run `program` in a new sandbox, and return its outcome. Raises `SandboxError` if the sandbox itself fails."""
    marker = secrets.token_hex(16)
    with _start_sandbox(program, timeout_seconds, marker) as bwrap:
        assert bwrap.stdout
        try:
            _wait_for_marker(bwrap.stdout, marker)
            if _wait_for_exit(bwrap, timeout_seconds):
                return Outcome("timeout")
        finally:
            bwrap.kill()
        if bwrap.returncode < 0:
            raise SandboxError(f"bubblewrap was ended by signal {-bwrap.returncode}")
        report = bwrap.stdout.read().decode(errors="replace")
    verdict = re.search(rf"{marker} (passed|memory|failed) (.*)", report)
    if verdict is None:
        if bwrap.returncode == 128 + signal.SIGKILL:
            return _KILLED
        return Outcome("failed", f"ended early with status {bwrap.returncode}")
    if verdict[1] == "failed":
        return Outcome("failed", verdict[2][:_DETAIL_CHARACTERS])
    return Outcome("passed" if verdict[1] == "passed" else "memory")
