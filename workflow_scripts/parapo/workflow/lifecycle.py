"""Admit one run at a time to a project, and stop that run on Ctrl-C."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import Timeout

from parapo.artifacts import files
from parapo.artifacts.interrupts import INTERRUPT_MARKER, INTERRUPTED_EXIT_CODE, interrupt_event
from parapo.errors import UserError
from parapo.workflow import runner, slurm
from parapo.workflow.jobs import PARTIAL_DIRECTORY
from parapo.workflow.stages import STAGES


@contextmanager
def lock_project(*, cancel: bool = False) -> Iterator[None]:
    """Hold the working directory's lock, once a killed run's SLURM jobs have ended. `cancel` cancels those jobs.

    Unlike Snakemake's lock, this one is released when its process is killed. Raises `UserError` if another holds it.
    """
    lock = files.create_lock(Path(".snakemake/parapo.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Snakemake is still running in {Path.cwd()}. Wait for it to finish, or stop it.") from None
    try:
        if cancel and (job_ids := slurm.list_active_jobs()):
            slurm.run_command("scancel", *job_ids)
        _wait_for_slurm_jobs()
        # A killed release of 0.5.3 or earlier leaves Snakemake's own locks.
        files.remove_path(Path(".snakemake/locks"))
        files.remove_path(INTERRUPT_MARKER)
        yield
    finally:
        lock.release()


def _wait_for_slurm_jobs() -> None:
    """Poll until the project has no active SLURM job, printing the job ids whenever they change."""
    reported_ids: list[str] = []
    poll_seconds = 0
    while job_ids := slurm.list_active_jobs():
        if job_ids != reported_ids:
            print(
                f"Waiting for jobs of the earlier run to end: {', '.join(job_ids)}. To cancel them instead, press "
                "Ctrl-C and run `parapo recover --cancel`.",
                flush=True,
            )
        reported_ids = job_ids
        poll_seconds = min(poll_seconds + 2, 60)
        time.sleep(poll_seconds)


@contextmanager
def stop_jobs_on_interrupt(*, on_cluster: bool) -> Iterator[None]:
    """Within the block, make the first SIGINT stop the jobs after training has saved, and the second kill them."""

    def request_stop(*_: object) -> None:
        """Handle the first Ctrl-C: signal the jobs to stop, wait for cluster checkpoints, raise `KeyboardInterrupt`."""
        signal.signal(signal.SIGINT, kill_jobs)
        interrupt_event.set()
        # The disk may be full, or Ctrl-C may have ended the reader of a pipe.
        with suppress(OSError):
            INTERRUPT_MARKER.touch()
            # The signal may have interrupted a write to `sys.stderr`, which is not reentrant.
            os.write(2, b"\nStopping. Training saves a checkpoint first. Press Ctrl-C again to stop at once.\n")
        if on_cluster:
            # On `KeyboardInterrupt`, Snakemake waits for local jobs, but cancels cluster jobs.
            _wait_for_checkpoints()
        raise KeyboardInterrupt

    def kill_jobs(*_: object) -> None:
        """Handle the second Ctrl-C: kill all descendant processes, and raise `KeyboardInterrupt`."""
        # Snakemake would report each killed job with its whole command line.
        logging.disable()
        runner.kill_processes(psutil.Process().children(recursive=True))
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, request_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if interrupt_event.is_set():
            with suppress(OSError):
                print("Interrupted. Repeat the command to resume.", file=sys.stderr)
            sys.exit(INTERRUPTED_EXIT_CODE)


def _wait_for_checkpoints() -> None:
    """Wait until no job of a stage that saves checkpoints holds its output lock."""
    for stage in STAGES.values():
        if stage.saves_checkpoints:
            for lock_path in (PARTIAL_DIRECTORY / stage.name).glob("*.lock"):
                with files.create_lock(lock_path):
                    pass
