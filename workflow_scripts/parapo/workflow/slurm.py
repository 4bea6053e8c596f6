"""Direct calls to SLURM. Snakemake's executor plugin submits the workflow's jobs."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from parapo.config.schema import Site
from parapo.errors import UserError

_LOG_DIRECTORY = Path(".snakemake/slurm_logs")
_HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


class Partition(NamedTuple):
    """The limits of a SLURM partition."""

    memory_gb: float
    """The memory of its largest node."""
    max_minutes: float


def is_available() -> bool:
    """Return whether SLURM's commands are installed on this machine."""
    return shutil.which("sbatch") is not None


def run_command(*command: str) -> str:
    """Run a SLURM `command` and return its standard output. Raise `UserError` if it fails or times out."""
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
    except subprocess.CalledProcessError as error:
        raise UserError(f"{command[0]} failed: {error.stderr.strip()}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{command[0]} failed: {error}") from None


def get_slurm_options(site: Site, *, gpu: bool) -> dict[str, str | None]:
    """Return the `sbatch` options that `site` sets for a job with or without a `gpu`. Unset options are None."""
    return {
        "account": site.account,
        "partition": site.gpu_partition if gpu else site.cpu_partition,
        "qos": site.gpu_qos if gpu else site.cpu_qos,
        "constraint": site.gpu_constraint if gpu else None,
    }


def format_sbatch_options(options: Mapping[str, str | int | None]) -> list[str]:
    """Return each option that has a value as `--name=value`."""
    return [f"--{name}={value}" for name, value in options.items() if value]


def list_partitions() -> dict[str, Partition]:
    """Return the cluster's partitions by name."""
    partitions: dict[str, Partition] = {}
    for line in run_command("sinfo", "--all", "--noheader", "--exact", "--format=%R|%m|%l").splitlines():
        name, megabytes, time_limit = line.strip().split("|")
        memory_gb = int(megabytes.rstrip("+")) / 1000
        if name in partitions:
            memory_gb = max(memory_gb, partitions[name].memory_gb)
        partitions[name] = Partition(memory_gb, _parse_minutes(time_limit))
    return partitions


def _parse_minutes(time_limit: str) -> float:
    """Return the minutes in `time_limit`, which is [days-][hours:]minutes:seconds or a word such as "infinite"."""
    if not time_limit[:1].isdigit():
        return float("inf")
    days, _, clock = time_limit.rpartition("-")
    hours, minutes, _ = ["0", *clock.split(":")][-3:]
    return 1440 * int(days or 0) + 60 * int(hours) + int(minutes)


def list_active_jobs() -> list[str]:
    """Return the ids of the user's queued and running jobs whose logs are in this project directory."""
    if not (_LOG_DIRECTORY.is_dir() and is_available()):
        return []
    lines = run_command("squeue", "--me", "--noheader", "--Format=JobID:32,StdOut:4096").splitlines()
    rows = (line.strip().split(maxsplit=1) for line in lines)
    return [row[0] for row in rows if Path(row[-1]).is_relative_to(_LOG_DIRECTORY.resolve())]


def prepare_job_process(secret_variables: Iterable[str]) -> None:
    """In the Snakemake process that wraps a cluster job: unset the secrets, and forward the time limit signal."""
    # No cluster job needs a secret, and the plugin logs the whole environment under --verbose.
    for name in (*_HUB_TOKEN_VARIABLES, *secret_variables):
        os.environ.pop(name, None)

    def forward_signal(signal_number: int, _: object) -> None:
        """Send `signal_number` to every descendant process."""
        # With cgroups, SLURM signals only the process that it started.
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal_number)

    signal.signal(signal.SIGUSR1, forward_signal)


def requeue_current_job() -> None:
    """Requeue the SLURM job of this process. Return only if there is no such job or requeueing fails.

    The job keeps its id, so Snakemake continues to wait for it and uses no retry.
    """
    if job_id := os.environ.get("SLURM_JOB_ID"):
        with suppress(UserError):
            run_command("scontrol", "requeue", job_id)
            time.sleep(120)
