"""Progress lines for a stage's log, and a heartbeat for commands that run a stage directly."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from parapo.artifacts.task import log

HEARTBEAT_SECONDS = 10.0
"""A command prints its status when it has been silent for this long."""
_TIME_LEFT = re.compile(r", about (?:(\d+) h )?(?:(\d+) min )?(?:(\d+) s )?left")


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded for display, such as "40 s", "12 min" or "2 h 5 min"."""
    if seconds < 99.5:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def parse_seconds_left(line: str) -> float | None:
    """Return the remaining time in a log line that `Progress` wrote, or None if the line states none."""
    if match := _TIME_LEFT.search(line):
        hours, minutes, seconds = map(int, match.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    return None


class Progress:
    """Logs how many of `total` items a stage has completed, and the estimated remaining time.

    `unit` is the plural noun for the items. `total` is None if it is not known in advance.
    """

    def __init__(self, unit: str, total: int | None) -> None:
        """Start counting `total` items named `unit`, and attach this counter to the active heartbeat, if any."""
        self.unit = unit
        self.total = total
        self.completed_count = 0
        """The number of completed items, including those that an earlier attempt saved."""
        self.timed_count = 0
        """The number of items that this process completed, from which the rate is estimated."""
        self._start_time = self._advance_time = time.monotonic()
        if _Heartbeat.current:
            _Heartbeat.current.progress = self

    def advance(self, count: int, detail: str = "") -> None:
        """Record `count` more completed items, and log the status followed by `detail`."""
        self.completed_count += count
        self.timed_count += count
        self._advance_time = time.monotonic()
        log.info("%s%s", self.format_status(), detail)

    @property
    def is_finished(self) -> bool:
        """Whether `total` is known and has been reached."""
        return self.total is not None and self.completed_count >= self.total

    def format_status(self) -> str:
        """Return a phrase such as "120 of 400 segments, about 40 s left". The time is omitted while it is unknown."""
        if not self.total:
            return f"{self.completed_count:,} {self.unit}"
        status = f"{self.completed_count:,} of {self.total:,} {self.unit}"
        if self.is_finished or not self.timed_count:
            return status
        seconds_per_item = (self._advance_time - self._start_time) / self.timed_count
        seconds_left = seconds_per_item * (self.total - self.completed_count) - (time.monotonic() - self._advance_time)
        return f"{status}, about {format_duration(seconds_left)} left"


class Step:
    """One engine call, which can take minutes inside one chunk. It is never logged, except by the heartbeat.

    `description` names the call, such as "generating 24 outputs". `total` is its amount of work, in any unit.
    """

    def __init__(self, description: str, total: int) -> None:
        """Start a step with `total` units of work, and attach it to the active heartbeat, if any."""
        self._description = description
        self._total = total
        self._completed_count = 0
        self._start_time = time.monotonic()
        if _Heartbeat.current:
            _Heartbeat.current.step = self

    def advance(self, count: int) -> None:
        """Record `count` more completed units of work."""
        self._completed_count += count

    @property
    def is_finished(self) -> bool:
        """Whether `total` has been reached."""
        return self._completed_count >= self._total

    def format_status(self) -> str:
        """Return a phrase such as "generating 24 outputs, up to 40 s left in this step". Outputs can end early."""
        if not self._completed_count:
            return self._description
        seconds_left = (time.monotonic() - self._start_time) * (self._total / self._completed_count - 1)
        return f"{self._description}, up to {format_duration(seconds_left)} left in this step"


class _Heartbeat(logging.Filter):
    """Records the time of each log line, and logs the current activity after `HEARTBEAT_SECONDS` without one."""

    current: "_Heartbeat | None" = None

    def __init__(self) -> None:
        """Start with the activity "Loading libraries" and no progress counters."""
        super().__init__()
        self.activity = "Loading libraries"
        self.progress: Progress | None = None
        self.step: Step | None = None
        self.stop_event = threading.Event()
        self.activity_start_time = self._output_time = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        """Record the time of this log output. Always return True, so that `record` is logged."""
        self._output_time = time.monotonic()
        return True

    def log_until_stopped(self) -> None:
        """Log a line whenever the log has been silent for `HEARTBEAT_SECONDS`, until `stop_event` is set."""
        while not self.stop_event.wait(HEARTBEAT_SECONDS / 10):
            if time.monotonic() - self._output_time >= HEARTBEAT_SECONDS:
                line = f"{self.activity} ({format_duration(time.monotonic() - self.activity_start_time)} elapsed)"
                statuses = [
                    part.format_status() for part in (self.progress, self.step) if part and not part.is_finished
                ]
                log.info("%s", f"{line}: {'; '.join(statuses)}" if statuses else line)


def log_activity(activity: str) -> None:
    """Log the start of `activity`, such as "Loading the model". The heartbeat repeats it until the next call."""
    log.info("%s", activity)
    if heartbeat := _Heartbeat.current:
        heartbeat.activity = activity
        heartbeat.activity_start_time = time.monotonic()
        heartbeat.progress = None


@contextmanager
def emit_heartbeat() -> Iterator[None]:
    """Within the block, log the current activity and progress whenever the log is silent for `HEARTBEAT_SECONDS`."""
    heartbeat = _Heartbeat.current = _Heartbeat()
    log.addFilter(heartbeat)
    thread = threading.Thread(target=heartbeat.log_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        heartbeat.stop_event.set()
        thread.join()
        log.removeFilter(heartbeat)
        _Heartbeat.current = None
