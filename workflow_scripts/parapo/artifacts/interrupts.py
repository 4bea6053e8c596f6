"""Stop a job on Ctrl-C: at once, or after a block that first saves its work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

INTERRUPT_MARKER = Path(".snakemake/parapo.interrupted")
"""Snakemake creates this file on Ctrl-C. Unlike the signal, it reaches jobs that are starting or on other nodes."""
INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT
interrupt_event = threading.Event()
"""Set when this job has been interrupted."""


def install_interrupt_handler() -> None:
    """Make SIGINT set `interrupt_event` and raise `KeyboardInterrupt`, even if the parent process ignores it."""

    def raise_interrupt(*_: object) -> None:
        """Set `interrupt_event` and raise `KeyboardInterrupt`."""
        interrupt_event.set()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, raise_interrupt)


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Raise the first SIGINT's `KeyboardInterrupt` only after the block, which must poll `interrupt_event`."""

    def record_interrupt(*_: object) -> None:
        """Set `interrupt_event`, or raise `KeyboardInterrupt` if it is already set."""
        if interrupt_event.is_set():
            raise KeyboardInterrupt
        interrupt_event.set()

    interrupt_event.clear()
    previous_handler = signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupt_event.is_set():
        raise KeyboardInterrupt
