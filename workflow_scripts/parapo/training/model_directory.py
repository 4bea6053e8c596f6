"""Replace a trained model's directory without losing the previous model or the files that the user added."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.card import is_user_card
from parapo.artifacts.task import log
from parapo.errors import UserError
from parapo.sources import checkpoints

_LOADED_PATTERNS = (
    *checkpoints.TOKENIZER_FILES,
    *checkpoints.VOCABULARY_FILES,
    *checkpoints.ADAPTER_FILES,
    checkpoints.SHARD_INDEX,
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "additional_chat_templates/*.jinja",
)
"""The files that determine what transformers and PEFT load from a directory."""
_SNAKEMAKE_TIMESTAMP = ".snakemake_timestamp"


@contextmanager
def replace_model_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory` if the block succeeds, and then receives the user's files."""
    finish_replacement(directory)
    try:
        with files.write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            yield temporary_path
            files.sync_to_disk(temporary_path)
            if directory.is_dir() and not directory.is_symlink():
                directory.rename(_get_previous_path(directory))
    finally:
        finish_replacement(directory)


def finish_replacement(directory: Path) -> None:
    """Restore the previous model if `directory` has no new one. Otherwise keep only its user's files.

    The function can be killed at any point, and called again.
    """
    previous_directory = _get_previous_path(directory)
    if not previous_directory.exists():
        return
    if not directory.exists():
        previous_directory.rename(directory)
        return
    model_files = [previous_directory / _SNAKEMAKE_TIMESTAMP, *_list_model_files(previous_directory)]
    model_files = [path for path in model_files if not _is_edited(path, previous_directory)]
    _move_user_files(previous_directory, directory, model_files)
    for path in model_files:
        files.remove_path(path)
    files.remove_path(previous_directory)


def copy_model_directory(source_directory: Path, directory: Path) -> None:
    """Replace the model in `directory` with a copy of the one in `source_directory`, without that one's user files."""
    with replace_model_directory(directory) as temporary_path:
        for path in _list_model_files(source_directory):
            target = temporary_path / path.relative_to(source_directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _get_previous_path(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.previous")


def _is_edited(path: Path, directory: Path) -> bool:
    """Return whether the user changed the card or a config file at `path` since the model in `directory` was saved."""
    if path == directory / "README.md":
        return is_user_card(path)
    return path.suffix in (".json", ".jinja") and path.stat().st_mtime > (directory / files.MANIFEST).stat().st_mtime


def _list_model_files(directory: Path) -> list[Path]:
    """Return the existing files that a train job wrote in `directory`, with the manifest last."""
    with suppress(UserError, ValueError):
        manifest = files.read_metadata(directory)
        if "files" in manifest:
            recorded_names = set(manifest["files"])
            paths = [path for path in directory.rglob("*") if str(path.relative_to(directory)) in recorded_names]
        else:
            # The manifests of release 0.5.3 and earlier do not list their files.
            patterns = [prefix + pattern for prefix in ("", "adapter/") for pattern in _LOADED_PATTERNS]
            paths = [path for pattern in ("README.md", *patterns) for path in directory.glob(pattern)]
        return [*paths, directory / files.MANIFEST]
    return []


def _move_user_files(source_directory: Path, directory: Path, model_files: list[Path]) -> None:
    """Move everything except `model_files` into `directory`, renaming what would overwrite or alter the new model."""
    model_directories = {parent for path in model_files for parent in path.parents}
    for path in sorted(set(source_directory.iterdir()).difference(model_files)):
        target = directory / path.name
        if path in model_directories and not path.is_symlink():
            _move_user_files(path, target, model_files)
            continue
        while os.path.lexists(target) or any(map(target.match, _LOADED_PATTERNS)):
            target = target.with_name(f"{target.name}.user")
        if target.name != path.name:
            log.warning("Warning: %s conflicts with the new model, so it is now %s", directory / path.name, target)
        directory.mkdir(parents=True, exist_ok=True)
        path.rename(target)
