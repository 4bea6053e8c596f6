"""List the user's local data files."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from parapo.errors import UserError

_SKIPPED_DIRECTORIES = dict.fromkeys((".git", ".hg", ".svn", ".bzr", ".jj"), "version-control directory") | {
    ".parapo-audit": "saved work of an audit"
}


@dataclass(frozen=True)
class FileListing:
    """The distinct files that some paths name, each with a label that survives moving the files."""

    visible: dict[Path, str]
    hidden: dict[Path, str]
    """Dotfiles and the files in hidden directories, unless a path or pattern names them explicitly."""
    skipped: dict[str, str]
    """Maps the label of each hidden path that holds no corpus text to the reason."""


def _walk_files(path: Path, visited: set[Path], include_hidden: bool) -> Iterator[Path]:
    """Yield `path`, or the files and skipped directories under it. Each directory is visited once, through any link."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if include_hidden and child.name in _SKIPPED_DIRECTORIES:
                yield child
            elif include_hidden or not child.name.startswith("."):
                yield from _walk_files(child, visited, include_hidden)


def _list_matches(pattern: Path, *, include_hidden: bool) -> list[tuple[Path, str]]:
    """Return the paths that a file, directory or glob `pattern` names, with their labels."""
    roots = [pattern]
    if not pattern.exists():
        matches = glob.glob(str(pattern), recursive=True, include_hidden=include_hidden)  # noqa: PTH207 (absolute)
        skipped_names = _SKIPPED_DIRECTORIES.keys() - pattern.parts
        roots = sorted(path for path in map(Path, matches) if skipped_names.isdisjoint(path.parts[:-1]))
    labelled_paths = []
    for root in roots:
        is_skipped = root != pattern and root.name in _SKIPPED_DIRECTORIES.keys() - pattern.parts
        for path in [root] if is_skipped else _walk_files(root, set(), include_hidden):
            labelled_paths.append((path, path.name if path == root else str(path.relative_to(root))))
    return labelled_paths


def _build_empty_error(pattern: Path) -> UserError:
    """Return the error for a path or glob `pattern` that yields no files."""
    if pattern.exists() or glob.glob(str(pattern), recursive=True):  # noqa: PTH207 (absolute)
        return UserError(f"{pattern} holds no files, except any hidden ones. Add files, or correct the path.")
    return UserError(f"{pattern} does not exist. Correct the path or pattern.")


def _deduplicate_files(labelled_files: Iterable[tuple[Path, str]]) -> dict[Path, str]:
    """Keep the first path of each file. Raises `UserError` for a path that is not a regular file."""
    distinct_files: dict[Path, tuple[Path, str]] = {}
    for file, label in labelled_files:
        if not file.is_file():
            raise UserError(f"{file} is a broken link, or not a regular file. Repair or remove it.")
        distinct_files.setdefault(file.resolve(), (file, label))
    return dict(distinct_files.values())


def expand_patterns(patterns: Iterable[Path]) -> dict[Path, str]:
    """Return `list_files(patterns).visible`, without entering hidden directories. Each pattern must name a file."""
    labelled_files = []
    for pattern in patterns:
        if not (matches := _list_matches(pattern, include_hidden=False)):
            raise _build_empty_error(pattern)
        labelled_files += matches
    return _deduplicate_files(labelled_files)


def list_files(patterns: Iterable[Path]) -> FileListing:
    """Return everything that the paths, directories and globs in `patterns` name, hidden files included."""
    visible_files, all_paths = [], []
    for pattern in patterns:
        if not (matches := _list_matches(pattern, include_hidden=True)):
            raise _build_empty_error(pattern)
        all_paths += matches
        visible_files += _list_matches(pattern, include_hidden=False)
    visible = _deduplicate_files(visible_files)
    hidden_files, skipped = [], {}
    for path, label in all_paths:
        if path.is_file():
            hidden_files.append((path, label))
        else:
            skipped[label] = _SKIPPED_DIRECTORIES.get(path.name, "broken link or special file")
    all_files = _deduplicate_files([*visible.items(), *hidden_files])
    return FileListing(visible, {path: label for path, label in all_files.items() if path not in visible}, skipped)
