"""Keep secrets, credentials and local paths out of the outputs that are shared."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.sensitive.detection import find_secrets
from parapo.sensitive.matching import SecretMatcher

T = TypeVar("T")
_URL_USER = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?#]*)[?#]\S*")
_DIRECTORIES = re.compile(r"(?<![^\s=(])(?:~|\.\.)?/(?:[^/\n]+/)+(?=[^/])")
"""The directories of a path that starts outside the working directory."""
_EXTENSIONS = re.compile(r"\.\w+$")
_TEXT_OPTIONS = ("--system", "--secret-pattern")
"""The options whose values may quote the corpus."""


class Masker:
    """Masks secret values in any case, spacing or punctuation, and removes the credentials from URLs."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        """Prepare to mask each of `values`."""
        self._matcher = SecretMatcher(list(dict.fromkeys(values)))
        self._masked_names: dict[str, str] = {}
        self._mask_counts: Counter[str] = Counter()

    def mask(self, text: str) -> str:
        """Return `text` without its secrets."""
        return self._matcher.mask(_URL_QUERY.sub(r"\1", _URL_USER.sub("", text)))

    def mask_name(self, name: str) -> str:
        """Return a document id or file name without its secrets and parent directories. Distinct names stay distinct.

        A name that masking makes ambiguous gets a number. A digest would let a reader recover a short secret.
        """
        if name not in self._masked_names:
            masked = self.mask(shorten_path(name))
            self._mask_counts[masked] += 1
            count = self._mask_counts[masked]
            self._masked_names[name] = masked if count == 1 else f"{masked} ({count})"
        return self._masked_names[name]

    def mask_strings(self, value: T) -> T:
        """Return a copy of `value` with every string masked, in any nesting of dataclasses, lists and dict values."""
        if isinstance(value, str):
            return cast(T, self.mask(value))
        if isinstance(value, list | tuple):
            return cast(T, [self.mask_strings(item) for item in value])
        if isinstance(value, dict):
            return cast(T, {key: self.mask_strings(item) for key, item in value.items()})
        if is_dataclass(value) and not isinstance(value, type):
            changes = {field.name: self.mask_strings(getattr(value, field.name)) for field in fields(value)}
            return cast(T, replace(value, **changes))
        return value

    def format_command(self, arguments: Sequence[str], *, is_shared: bool) -> str:
        """Return a masked command line. If `is_shared`, it also has no parent directories and no free text."""
        shown = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            option, separator, _ = argument.partition("=")
            if is_shared and previous in _TEXT_OPTIONS:
                argument = "..."
            elif is_shared and separator and option in _TEXT_OPTIONS:
                argument = f"{option}=..."
            elif is_shared:
                argument = shorten_path(argument)
            shown.append(self.mask(Masker(match.value for match in find_secrets(argument)).mask(argument)))
        return shlex.join(shown).encode(errors="replace").decode()


def shorten_path(text: str) -> str:
    """Return `text` with ".../" in place of the directories of an absolute path."""
    return _DIRECTORIES.sub(".../", text)


def load_masker(*passages_directories: Path, documents: Iterable[str] = ()) -> Masker:
    """Return a masker for the secrets in each `cut_passages` output, in its file names and in the ids `documents`."""
    values: list[str] = []
    ids = list(documents)
    names: list[str] = []
    patterns: list[str] = []
    for directory in passages_directories:
        if (directory / "secrets.parquet").is_file():
            values += pq.read_table(directory / "secrets.parquet", columns=["value"])["value"].unique().to_pylist()
        ids += pq.read_table(directory / "documents.parquet", columns=["document"])["document"].to_pylist()
        summary = files.read_summary(directory)
        names += [omission["name"] for omission in summary.get("not_scanned", [])]
        patterns += summary.get("secret_patterns", [])
    names += [document.rpartition(":")[0] for document in ids]
    return create_masker(values, names, patterns)


def create_masker(values: Iterable[str], names: Sequence[str], patterns: Sequence[str] = ()) -> Masker:
    """Return a masker for the secrets `values` and for those in the file names `names`, which `patterns` may match."""
    # A detector would take the extension of "ann@example.com.txt" for part of the address.
    stems = dict.fromkeys(_EXTENSIONS.sub("", name) for name in dict.fromkeys(names))
    matches = find_secrets("\n".join([*stems, *dict.fromkeys(names)]), patterns)
    return Masker([*values, *(match.value for match in matches)])
