"""Detect changes to an audit's local inputs that leave their stamp (names, sizes and modification times) unchanged.

The first content digest that is seen with a stamp is its baseline. A job's params keep the plain stamp while the
content matches the baseline, so a finished project stays up to date.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from parapo.artifacts import files

_STATE_DIRECTORY = Path(".snakemake/parapo/content")


def stamp_file_contents(name: str, stamp: str, paths: Sequence[Path]) -> str:
    """Return `stamp`, or a different digest if the content of `paths` has changed under it.

    `name` identifies the config entry. The files are read again only when a status change time has moved, which
    unlike a modification time cannot be set back.
    """
    signature = files.hash_json([path.stat().st_ctime_ns for path in paths])
    return _track_digest(name, stamp, signature, lambda: files.hash_json(list(map(files.hash_file, paths))))


def stamp_hidden_files(name: str, stamp: str, hidden_paths: Sequence[Path]) -> str:
    """Return `stamp`, or a different digest if `hidden_paths` of the config entry `name` have changed under it."""
    digest = files.hash_file_stats(hidden_paths)
    return _track_digest(name, stamp, digest, lambda: digest)


def _track_digest(name: str, stamp: str, signature: str, compute_digest: Callable[[], str]) -> str:
    """Return `stamp` if the current digest is the baseline. The digest is cached for as long as `signature` holds."""
    path = _STATE_DIRECTORY / f"{files.hash_json([name, stamp])}.json"
    state = json.loads(path.read_bytes()) if path.exists() else {}
    if state.get("signature") != signature:
        digest = compute_digest()
        state = {"baseline": state.get("baseline", digest), "signature": signature, "digest": digest}
        with files.create_lock(_STATE_DIRECTORY / "lock"):
            files.write_text(path, json.dumps(state))
    return stamp if state["digest"] == state["baseline"] else files.hash_json([stamp, state["digest"]])
