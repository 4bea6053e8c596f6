"""Translate the exceptions of parsers and converters into errors that name the file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from parapo.errors import TimeLimitReached, UserError


def _build_read_error(name: str, error: Exception, row_number: int) -> UserError:
    """Return the error for the file `name`, whose last complete row is `row_number`, or 0 if there is none."""
    position = f"after row {row_number:,}" if row_number else "from its start"
    if isinstance(error, UnicodeDecodeError):
        return UserError(f"{name} has no consistent encoding, reading {position}: {error}. Save the file as UTF-8.")
    if isinstance(error, OSError) and error.errno:
        return UserError(f"{name} cannot be read: {error.strerror}. Check its permissions and the free disk space.")
    return UserError(
        f"{name} is damaged, reading {position}: {str(error).rstrip('.')}. Repair or replace the file, or remove its "
        "password if it has one."
    )


@contextmanager
def translate_errors(name: str, get_row_number: Callable[[], int] = int) -> Iterator[None]:
    """Raise a parser's exception as a `UserError` that names the file and its last complete row."""
    try:
        yield
    except (UserError, TimeLimitReached, ImportError, MemoryError):
        raise
    # The converters' exceptions share no base class.
    except Exception as error:
        raise _build_read_error(name, error, get_row_number()) from None
