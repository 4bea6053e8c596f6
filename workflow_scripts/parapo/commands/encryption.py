"""Encrypt an audit's saved work between runs, because it holds the corpus's secrets.

The key is derived from the corpus, so resuming needs no password, and a copy of the directory reveals nothing.
"""

import base64
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from parapo.artifacts import files

_SUFFIX = ".encrypted"


class WorkCipher:
    """Encrypts and decrypts the files in `directory`, with a key from the digests of the corpus's files."""

    def __init__(self, directory: Path, file_digests: Iterable[str]) -> None:
        # The prefix keeps the key independent of the corpus digest that the report shows.
        key = hashlib.sha256("\n".join(["parapo saved work", *sorted(file_digests)]).encode()).digest()
        self._fernet = Fernet(base64.urlsafe_b64encode(key))
        self._directory = directory

    def encrypt_files(self) -> None:
        """Replace each file that is not empty with its encrypted form."""
        for path in self._list_files():
            if path.suffix != _SUFFIX and path.stat().st_size:
                _write_bytes(path.with_name(path.name + _SUFFIX), self._fernet.encrypt(path.read_bytes()))
                path.unlink()

    def decrypt_files(self) -> None:
        """Restore the encrypted files. Those from another corpus, which could not be reused, are deleted."""
        for path in self._list_files():
            if path.suffix == _SUFFIX:
                with suppress(InvalidToken):
                    _write_bytes(path.with_suffix(""), self._fernet.decrypt(path.read_bytes()))
                path.unlink()

    def _list_files(self) -> list[Path]:
        return [path for path in self._directory.rglob("*") if path.is_file() and not path.is_symlink()]


def _write_bytes(path: Path, content: bytes) -> None:
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
