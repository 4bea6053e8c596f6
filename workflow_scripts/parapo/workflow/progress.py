"""The progress display of `parapo run`, which replaces Snakemake's routine messages on the terminal.

It reads the structured events of Snakemake's logger. Snakemake's own log file still receives every message.
"""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from parapo.artifacts.interrupts import interrupt_event
from parapo.artifacts.progress import HEARTBEAT_SECONDS, format_duration, parse_seconds_left
from parapo.config.schema import Config
from parapo.workflow import resources, snakemake_compat
from parapo.workflow.jobs import Job, collect_dependencies

_STARTUP_MESSAGE = "Assuming unrestricted shared filesystem"
_RELEVANT_MESSAGES = (
    "Nothing to be done",
    "Will exit after",
    "Waiting at most",
    "Creating conda environment",
)
"""The starts of the only INFO messages that are shown during a run."""
_REDUNDANT_ERRORS = re.compile(
    r"CalledProcessError.*-m parapo job|Exiting because a job execution failed|At least one job did not complete",
    re.DOTALL,
)
"""Errors that add nothing to the failed job's own message. The first quotes the job's whole JSON command line."""
_SUBMISSION = re.compile(r"Job (\d+) has been submitted with SLURM jobid (.*)\.$")
_RETRY = re.compile(r"Trying to restart job (\d+)\.$")
_LOG_LINE = re.compile(r"^\d\d:\d\d:\d\d \[[^\]]*\] (.*)$", re.MULTILINE)
_LOG_TAIL_BYTES = 2048
_MAX_LISTED_JOBS = 3
_BATCH_HEARTBEAT_SECONDS = 600
_PRIOR_SECONDS = 60
"""The weight of the initial estimates against measured durations, so that one short job cannot skew the rest."""


@dataclass(frozen=True)
class _RunningJob:
    name: str
    start_time: float
    job: Job | None
    """None for a rule that the user added to the Snakefile."""

    def read_log(self) -> tuple[float, str] | None:
        """Return the log's modification time and last message, or None if this attempt has not opened the log."""
        if self.job:
            with suppress(OSError), self.job.stage.get_log_path(self.job.wildcards).open("rb") as stream:
                modified_time = Path(stream.name).stat().st_mtime
                # File times are coarser than the clock.
                if modified_time >= self.start_time - 1:
                    stream.seek(max(0, stream.seek(0, 2) - _LOG_TAIL_BYTES))
                    messages = _LOG_LINE.findall(stream.read().decode(errors="replace"))
                    return modified_time, messages[-1] if messages else ""
        return None


class ProgressDisplay(logging.Filter):
    """A filter for Snakemake's logger that prints each job's start and end, and the estimated remaining time."""

    current: "ProgressDisplay | None" = None

    def __init__(self) -> None:
        """Create a display that writes to stderr and has no jobs yet."""
        super().__init__()
        self._lock = threading.RLock()
        self._stream = sys.stderr
        self._is_executing = False
        self._is_disabled = False
        self._on_cluster = False
        self._estimated_seconds: dict[Job, float] = {}
        """The estimated duration of each planned job that has not finished, ordered after its inputs."""
        self._running: dict[int, _RunningJob] = {}
        self._failed_names: dict[int, str] = {}
        self._finished_count = 0
        self._measured_total = self._estimated_total = float(_PRIOR_SECONDS)
        self._output_time = self._start_time = time.time()

    def set_jobs(self, estimated_seconds: dict[Job, float], *, on_cluster: bool) -> None:
        """Record the planned jobs with their estimated durations, and announce them."""
        with self._lock:
            self._on_cluster = on_cluster
            self._estimated_seconds = estimated_seconds
            if estimated_seconds:
                count = len(estimated_seconds)
                self._print(f"Running {count} job{'' if count == 1 else 's'}, {self._format_time_left()}. Logs: logs/")

    def filter(self, record: logging.LogRecord) -> bool:
        """Update the display from `record`. Always return True, so that the log file receives the record."""
        with self._lock:
            event = snakemake_compat.get_log_event(record)
            # Snakemake creates its handlers after the display is installed.
            for handler in snakemake_compat.list_terminal_handlers():
                self._is_disabled = snakemake_compat.has_output_options(handler)
                handler.addFilter(self._is_shown)
            self._is_executing |= event == "workflow_started"
            if self._is_executing and not self._is_disabled:
                self._handle_event(event, record)
        return True

    def _is_shown(self, record: logging.LogRecord) -> bool:
        """Return whether Snakemake prints `record` on the terminal."""
        if self._is_disabled:
            return True
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            return snakemake_compat.get_log_event(record) != "job_error" and not _REDUNDANT_ERRORS.search(message)
        if self._is_executing:
            return message.startswith(_RELEVANT_MESSAGES)
        return not message.startswith(_STARTUP_MESSAGE)

    def _handle_event(self, event: str | None, record: logging.LogRecord) -> None:
        """Track and print the start, submission, end or retry of a job that `record` announces."""
        fields = vars(record)
        # A rule without outputs only names a target.
        if event == "job_info" and fields["output"]:
            key = (fields["rule_name"], fields["wildcards"])
            job = next((job for job in self._estimated_seconds if (job.rule, job.wildcards) == key), None)
            name = job.name if job else " ".join([fields["rule_name"], *fields["wildcards"].values()])
            self._running[fields["jobid"]] = _RunningJob(name, time.time(), job)
            if fields["local"] or not self._on_cluster:
                self._print(f"Started {name}")
        elif event == "job_finished" and fields["job_id"] in self._running:
            self._finish_job(self._running.pop(fields["job_id"]))
        elif event == "job_error":
            running = self._running.pop(fields["jobid"], None)
            outcome = "Stopped" if interrupt_event.is_set() else "Failed"
            name = self._failed_names[fields["jobid"]] = running.name if running else fields["rule_name"]
            parts = [f"{outcome} {name}.", fields["rule_msg"]]
            if fields["log"]:
                parts.append(f"Log: {', '.join(fields['log'])}")
            self._print(" ".join(part.strip() for part in parts if part))
        elif (match := _SUBMISSION.match(record.getMessage())) and int(match[1]) in self._running:
            self._print(f"Submitted {self._running[int(match[1])].name} as SLURM job {match[2]}")
        elif match := _RETRY.match(record.getMessage()):
            self._print(f"Retrying {self._failed_names.get(int(match[1]), 'the failed job')}")

    def _finish_job(self, running: _RunningJob) -> None:
        """Update the speed estimate and print that `running` finished. After the last job, print its main output."""
        seconds = time.time() - running.start_time
        if running.job:
            self._finished_count += 1
            estimate = self._estimated_seconds.pop(running.job)
            # Downloads and time in a queue say nothing about this machine's speed.
            if running.job.stage.uses_gpu and not self._on_cluster:
                self._measured_total += seconds
                self._estimated_total += estimate
        self._print(f"Finished {running.name} in {format_duration(seconds)}{self._format_totals()}")
        if running.job and not self._estimated_seconds:
            duration = format_duration(time.time() - self._start_time)
            outputs = running.job.outputs
            main_output = next((path for path in outputs if path.endswith(".html")), outputs[0])
            self._print(f"All jobs finished in {duration}. See {main_output}.")

    def _estimate_job_seconds(self, job: Job, running: _RunningJob | None) -> float:
        """Return the remaining time of `job`, taken from its log if it states one."""
        seconds = self._estimated_seconds[job]
        if job.stage.uses_gpu:
            seconds *= self._measured_total / self._estimated_total
        if running and (log_state := running.read_log()):
            modified_time, message = log_state
            if (logged_seconds := parse_seconds_left(message)) is not None:
                return max(0, logged_seconds - (time.time() - modified_time))
            if not self._on_cluster:
                elapsed = time.time() - running.start_time
                return max(seconds - elapsed, elapsed / 4)
        return seconds

    def _format_time_left(self) -> str:
        """Return the estimated remaining time as text: the sum over jobs, or the critical path on a cluster."""
        running_by_job = {running.job: running for running in self._running.values()}
        seconds = {job: self._estimate_job_seconds(job, running_by_job.get(job)) for job in self._estimated_seconds}
        if not self._on_cluster:
            return f"about {format_duration(sum(seconds.values()))} left"
        # A cluster runs independent jobs at once, so the longest chain of dependencies determines the time.
        for job in seconds:
            seconds[job] += max((seconds.get(item, 0) for jobs in job.inputs.values() for item in jobs), default=0)
        return f"about {format_duration(max(seconds.values()))} left plus queue time"

    def _format_totals(self) -> str:
        """Return the suffix with the finished job count and the remaining time, or "" if no job was planned."""
        total = self._finished_count + len(self._estimated_seconds)
        if not total:
            return ""
        time_left = f", {self._format_time_left()}" if self._estimated_seconds else ""
        return f" ({self._finished_count} of {total} jobs done{time_left})"

    def _describe_job(self, running: _RunningJob) -> str:
        """Return the job's name and elapsed time. On a cluster, where logs are not on screen, add its last message."""
        description = f"{running.name} for {format_duration(time.time() - running.start_time)}"
        if not (self._on_cluster and running.job):
            return description
        if log_state := running.read_log():
            return f"{description} [{log_state[1]}]" if log_state[1] else description
        return f"{description} [queued]"

    def print_heartbeat(self) -> None:
        """Print the running jobs if the terminal has been silent for `HEARTBEAT_SECONDS`."""
        with self._lock:
            running_jobs = list(self._running.values())
            output_time = self._output_time
            # A local job's log is also on the terminal. The totals are still repeated at a longer interval.
            if not self._on_cluster and time.time() - output_time < 6 * HEARTBEAT_SECONDS:
                log_times = [state[0] for running in running_jobs if (state := running.read_log()) and state[1]]
                output_time = max([output_time, *log_times])
            # Under `parapo submit`, the output is a log file that covers days.
            interval = _BATCH_HEARTBEAT_SECONDS if "PARAPO_PYTHON" in os.environ else HEARTBEAT_SECONDS
            if time.time() - output_time < interval:
                return
            if running_jobs:
                descriptions = [self._describe_job(running) for running in running_jobs[:_MAX_LISTED_JOBS]]
                if len(running_jobs) > _MAX_LISTED_JOBS:
                    descriptions.append(f"and {len(running_jobs) - _MAX_LISTED_JOBS} more")
                self._print(f"Running {'; '.join(descriptions)}{self._format_totals()}")
            elif self._finished_count or self._estimated_seconds:
                self._print(f"Waiting for Snakemake{self._format_totals()}")
            else:
                self._print(f"Checking which jobs to run ({format_duration(time.time() - self._start_time)} elapsed)")

    def _print(self, message: str) -> None:
        """Write `message` with the time of day, unless the display is disabled. Write errors are ignored."""
        self._output_time = time.time()
        if not self._is_disabled:
            # A closed terminal must not stop the workflow.
            with suppress(OSError):
                self._stream.write(f"{time.strftime('%H:%M:%S')} {message}\n")
                self._stream.flush()


@contextmanager
def display_progress() -> Iterator[ProgressDisplay]:
    """Show the progress of the Snakemake workflow that this process runs within the block."""
    display = ProgressDisplay.current = ProgressDisplay()
    logger = snakemake_compat.get_logger()
    stop_event = threading.Event()

    def print_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS / 10):
            display.print_heartbeat()

    logger.addFilter(display)
    threading.Thread(target=print_heartbeats, daemon=True).start()
    try:
        yield display
    finally:
        stop_event.set()
        logger.removeFilter(display)
        ProgressDisplay.current = None


def set_planned_jobs(config: Config, jobs: Sequence[Job], *, on_cluster: bool) -> None:
    """Pass the jobs that will run to the display. Under plain `snakemake` there is no display, and nothing happens."""
    if not (display := ProgressDisplay.current):
        return
    has_gpus = on_cluster or resources.count_visible_gpus() > 0
    max_gpus = None if on_cluster else resources.count_visible_gpus()

    def estimate_seconds(job: Job) -> float:
        """Return the estimated duration of `job` on the available GPUs, or else on the CPU."""
        if not (has_gpus and job.stage.uses_gpu):
            return resources.estimate_cpu_seconds(config, job)
        estimate = resources.estimate_resources(config, job, max_gpus=max_gpus)
        return 3600 * estimate.gpu_hours / estimate.gpus

    planned_jobs = set(jobs)
    ordered_jobs = [job for job in collect_dependencies(jobs) if job in planned_jobs]
    display.set_jobs({job: estimate_seconds(job) for job in ordered_jobs}, on_cluster=on_cluster)
