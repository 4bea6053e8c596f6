"""Exceptions that are reported as a message, without a traceback."""

import errno
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_FULL_DISK_PATTERN = re.compile(
    # safetensors, tokenizers and shutil.copytree report the system's error only as text.
    f"(?P<reason>{'|'.join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))})"
    # torch.save, numpy, SQLite, datasets and tempfile do not report it at all.
    r"|inline_container\.cc.*unexpected pos|PytorchStreamWriter failed writing|\d+ requested and \d+ written"
    "|database or disk is full|Not enough disk space|No usable temporary directory"
)


class UserError(Exception):
    """An error that the user can correct. The message names the parameter, its value and the remedy."""


class TimeLimitReached(Exception):
    """A stage saved its progress and stopped because the scheduler warned of the time limit."""


def suggest_name(name: str, known_names: Collection[str]) -> str:
    """Return a sentence that suggests the closest of `known_names` to `name`, or lists them all if none is close."""
    matches = get_close_matches(name.lower(), known_names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Known: {', '.join(known_names) or 'none'}."


def describe_full_disk(error: BaseException) -> str | None:
    """Return a one-line message if a write that lacked disk space caused `error`, and otherwise None."""
    cause: BaseException | None = error
    while cause:
        if match := _FULL_DISK_PATTERN.search(str(cause)):
            filename = getattr(cause, "filename2", None) or getattr(cause, "filename", None)
            reason = match["reason"] or "No space left on device, or another write error"
            return f"Cannot write {filename or 'a file'}: {reason}. Free disk space, then repeat the command."
        cause = cause.__cause__ or cause.__context__
    return None


@contextmanager
def exit_on_expected_error() -> Iterator[None]:
    """Exit with a message instead of a traceback on a `UserError`, a full disk or a failed system call."""
    try:
        yield
    except UserError as error:
        sys.exit(f"Error: {error}")
    except Exception as error:
        if message := describe_full_disk(error):
            sys.exit(f"Error: {message}")
        if isinstance(error, OSError) and error.errno is not None:
            sys.exit(f"Error: {error}")
        raise
