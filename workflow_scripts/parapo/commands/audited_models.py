"""Resolve an audit's `--model` values to labels, directories and digests, or to endpoints."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.progress import log_activity
from parapo.auditing.endpoint import is_endpoint_url
from parapo.commands.options import AuditOptions
from parapo.errors import UserError
from parapo.sources import checkpoints, readers
from parapo.sources.models import resolve_model_inputs

_UNREAD_MODEL_SUFFIXES = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
"""Weights in other formats and optimizer states, which are large and are never loaded."""


@dataclass(frozen=True)
class LocalModel:
    """A model whose weights are on this machine."""

    label: str
    inputs: dict[str, list[Path]]
    """The directories of the model and of any adapter, by input role."""
    file_digests: list[dict[str, str]]
    """For each of `inputs`, the SHA-256 of each file that is loaded, by name. Sizes and times can hide a change."""

    @property
    def digest(self) -> str:
        """The digest of all the files, as the report shows it."""
        return combine_digests(digest for digests in self.file_digests for digest in digests.values())


@dataclass(frozen=True)
class ServedModel:
    """A model behind the API at `url`. Without a `name`, it is the server's only model."""

    url: str
    name: str | None


def resolve_models(models: list[str], options: AuditOptions) -> list[LocalModel | ServedModel]:
    """Return each of `models`, downloading those on the Hub. Raises `UserError` for a model that is given twice."""
    url_count = sum(map(is_endpoint_url, models))
    names = options.served_model
    if not url_count and (names or options.key_variable or options.requests_per_minute):
        raise UserError(
            "--served-model, --key-variable and --requests-per-minute need a --model that starts with http:// or "
            "https://. Give the API's URL as --model."
        )
    if len(names) > 1 and len(names) != url_count:
        raise UserError(f"--served-model has {len(names)} names for {url_count} URLs. Give one name for each URL.")
    remaining_names = iter(names * url_count)
    entries = [ServedModel(model, next(remaining_names, None)) if is_endpoint_url(model) else model for model in models]
    for entry in entries:
        if entries.count(entry) > 1:
            # A URL may hold credentials.
            raise UserError(
                f"--model {entry if isinstance(entry, str) else 'URL'} is given twice. Give each model once."
            )
    paths = [entry for entry in entries if isinstance(entry, str)]
    return [_resolve_local_model(entry, paths) if isinstance(entry, str) else entry for entry in entries]


def combine_digests(digests: Iterable[str]) -> str:
    """Return the SHA-256 of the sorted hexadecimal `digests`, one on each line."""
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted(digests)).encode()).hexdigest()


def _resolve_local_model(model: str, models: list[str]) -> LocalModel:
    """Return the Hub model or directory `model`, with a label that distinguishes it from the other `models`."""
    inputs = resolve_model_inputs(model)
    label = readers.replace_surrogates(_shorten_model_name(model, models))
    return LocalModel(label, inputs, [_hash_model_files(directory) for (directory,) in inputs.values()])


def _hash_model_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file of a model's weights, config and tokenizer, by file name."""
    log_activity(f"Hashing {directory}")
    paths = {*directory.iterdir(), *directory.glob("additional_chat_templates/*")}
    if (directory / checkpoints.SHARD_INDEX).is_file():
        paths.update(checkpoints.list_shards(directory))
    return {
        os.path.relpath(path, directory): files.hash_file(path)
        for path in sorted(paths)
        if path.is_file() and path.suffix not in _UNREAD_MODEL_SUFFIXES
    }


def _shorten_model_name(model: str, models: list[str]) -> str:
    """Return the shortest suffix of a local `model`'s path that is unique in `models`, or a Hub name unchanged.

    Reports are shared, so they should not reveal full paths.
    """
    if not Path(model).exists():
        return model
    parts_by_model = {name: Path(name).resolve().parts for name in models}
    for length in range(1, len(parts_by_model[model])):
        suffix = parts_by_model[model][-length:]
        if sum(parts[-length:] == suffix for parts in parts_by_model.values()) == 1:
            return "/".join(suffix)
    return model
