"""Match the `--exclude` patterns against a corpus's files and archive members."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from parapo.errors import UserError
from parapo.sources.documents import SourceFile


class Exclusions:
    """Glob patterns, each of which must match something. `*` also matches a slash, and `**/` matches any depth."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._matched_patterns: set[str] = set()

    def match_file(self, source_file: SourceFile, member: str) -> bool:
        """Return whether a pattern matches `source_file` or its `member`, which is "" for the file itself."""
        matches = {pattern for pattern in self._patterns if _is_match(pattern, source_file, member)}
        self._matched_patterns |= matches
        return bool(matches)

    def check_all_matched(self) -> None:
        """Raise `UserError` if a pattern has matched nothing."""
        for pattern in self._patterns:
            if pattern not in self._matched_patterns:
                raise UserError(
                    f"--exclude {pattern!r} matches no file, directory or archive member of the corpus. Correct or "
                    "remove the pattern."
                )


def _is_match(pattern: str, source_file: SourceFile, member: str) -> bool:
    """Return whether `pattern` matches consecutive parts of the file's label, or its path or a directory above it."""
    parts = PurePosixPath(source_file.label, member.lstrip("/")).parts
    names = ["/".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)]
    variants = {os.path.normpath(pattern), os.path.normpath(pattern.replace("**/", ""))}
    if any(name == variant or fnmatchcase(name, variant) for name in names for variant in variants):
        return True
    # A wildcard without a directory, such as *draft*, never matches the directories above the corpus.
    if not source_file.paths or ("*" in pattern and "/" not in pattern):
        return False
    path = Path(os.path.abspath(source_file.paths[0]), member.lstrip("/"))  # noqa: PTH100 (keeps symbolic links)
    absolute_variants = list(map(os.path.abspath, variants))
    return any(
        name == variant or fnmatchcase(name, variant)
        for name in map(str, [path, *path.parents])
        for variant in absolute_variants
    )
