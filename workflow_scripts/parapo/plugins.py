"""Load users' Python files that register objectives and benchmark kinds, and track what each file registers."""

import hashlib
import sys
import traceback
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from parapo.errors import UserError

EntryT = TypeVar("EntryT")


@dataclass
class _Plugin:
    path: Path
    digest: str
    entries: list[tuple[MutableMapping, str]] = field(default_factory=list)
    """The registry and the name of each entry that the file added."""


_loaded: list[_Plugin] = []
_executing: list[_Plugin] = []


def add_entry(registry: MutableMapping[str, EntryT], name: str, entry: EntryT) -> None:
    """Add `entry` to `registry` under `name`, and attribute it to the plugin file that is being executed, if any."""
    if name in registry:
        raise UserError(f"The name {name!r} is already registered. Choose another name.")
    registry[name] = entry
    if _executing:
        _executing[-1].entries.append((registry, name))


def load_plugins(paths: Iterable[Path]) -> None:
    """Execute the plugin files at `paths`, replacing the entries of all plugins that were loaded before."""
    while _loaded:
        for registry, name in _loaded.pop().entries:
            del registry[name]
    for path in dict.fromkeys(path.resolve() for path in paths):
        _execute_plugin(path)


def load_job_plugins(paths: Sequence[Path], expected_digests: Sequence[str]) -> None:
    """Load a job's plugin files, and raise `UserError` unless they have the digests that its settings record."""
    if not paths:
        return
    load_plugins(paths)
    if [plugin.digest for plugin in _loaded] != list(expected_digests):
        raise UserError(
            f"plugins: {', '.join(map(str, paths))} changed after this run started. Start the run again to use the "
            "new code."
        )


def get_plugin_files(registry: Mapping[str, object], names: Iterable[str]) -> list[Path]:
    """Return the plugin files that added any of `names` to `registry`. Built-in entries have no file."""
    requested_names = set(names)
    return [
        plugin.path
        for plugin in _loaded
        if any(owner is registry and name in requested_names for owner, name in plugin.entries)
    ]


def hash_plugin_files(paths: Iterable[Path]) -> list[str]:
    """Return the digest of the content that each plugin file in `paths` had when it was loaded."""
    digests = {plugin.path: plugin.digest for plugin in _loaded}
    return [digests[path] for path in paths]


def _execute_plugin(path: Path) -> None:
    """Execute the plugin file `path` as a new module. Raises `UserError` if reading or executing it fails."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"plugins: cannot read {path} ({error.strerror}). Give the path of a Python file.") from None
    plugin = _Plugin(path, hashlib.sha256(source).hexdigest()[:16])
    module = ModuleType(f"parapo_plugin_{plugin.digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _loaded.append(plugin)
    _executing.append(plugin)
    try:
        # Executing the hashed bytes, rather than importing the file, rules out a stale bytecode cache.
        exec(compile(source, path, "exec"), vars(module))
    except UserError as error:
        raise UserError(f"plugins: {path}: {error}") from None
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        details = "".join(traceback.format_exception(type(error), error, frames))
        raise UserError(f"The plugin {path} raised an exception while loading:\n{details.rstrip()}") from None
    finally:
        _executing.pop()
