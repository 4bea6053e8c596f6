"""`Task`, the single argument of every stage function."""

import importlib.metadata
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from parapo import __version__
from parapo.artifacts import files
from parapo.artifacts.files import JsonObject, RowT
from parapo.artifacts.schemas import FORMAT_VERSION
from parapo.config.evaluation import NgramIndex
from parapo.config.settings import BatchingSettings, ExecutionSettings, Service
from parapo.stage_settings.base import StageSettings

log = logging.getLogger("parapo")
T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=StageSettings, covariant=True)
_LIBRARIES = ("torch", "transformers", "tokenizers", "trl", "peft", "vllm", "deepspeed", "pyarrow", "nltk", "lm-eval")


def batch_by_count(items: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    """Yield consecutive batches of `batch_size` items. The last may be smaller."""
    remaining = iter(items)
    while batch := list(islice(remaining, batch_size)):
        yield batch


def batch_by_size(items: Iterable[T], get_size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield consecutive batches, each ending with the item that brings its total `get_size` to `limit` or more."""
    batch: list[T] = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if total_size >= limit:
            yield batch
            batch = []
            total_size = 0
    if batch:
        yield batch


@cache
def _get_library_versions() -> dict[str, str]:
    """Return the version of parapo and of each installed library that can affect results."""
    versions = {"parapo": __version__}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


class Runtime(BaseModel):
    """Where and how a job runs. A change to these fields does not rerun the job."""

    local_paths: dict[str, list[Path]] = {}
    """The current paths of the user's own files, keyed by the output path of the fetch job that checked them."""
    plugin_files: list[Path] = []
    """The current paths of the plugin files whose digests are in the settings."""
    data_dir: Path | None = None
    gpus: int = 1
    needs_gpu: bool = False
    oom_count: int = 0
    """The number of times that this job has run out of GPU memory."""
    batching: BatchingSettings = BatchingSettings()
    execution: ExecutionSettings = ExecutionSettings()
    service: Service | None = None
    index: NgramIndex | None = None

    @property
    def is_main_process(self) -> bool:
        """False in the processes that torchrun starts with a rank above 0."""
        return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"


@dataclass(frozen=True, kw_only=True)
class Task(Generic[SettingsT]):
    """One job's settings, input paths by role, output paths and runtime options."""

    stage: str
    version: int
    settings: SettingsT
    inputs: dict[str, list[Path]] = field(default_factory=dict)
    outputs: list[Path]
    partial_directory: Path
    """Holds unfinished work. It is not a declared output, so Snakemake keeps it when the job fails."""
    runtime: Runtime = field(default_factory=Runtime)

    def get_input(self, role: str) -> Path:
        """Return the path of an input role that has exactly one path."""
        (path,) = self.inputs[role]
        return path

    @cached_property
    def identity(self) -> JsonObject:
        """The stage, stored settings and input digests, which together determine the results."""
        settings = self.settings.dump_stored() | {"version": self.version}
        inputs = {role: [files.hash_artifact(path) for path in paths] for role, paths in self.inputs.items()}
        return {"stage": self.stage, "settings": settings, "inputs": inputs}

    def build_provenance(self, summary: JsonObject) -> JsonObject:
        """Return an output's metadata: `identity`, the installed library versions and `summary`."""
        return self.identity | {"libraries": _get_library_versions(), "summary": summary}

    def write_rows(
        self, row_type: type[RowT], rows: Iterable[RowT], summary: JsonObject, path: Path | None = None
    ) -> None:
        """Stream `rows` to the Parquet file `path`, by default the first output.

        `summary` is stored after the last row, so a generator of `rows` may still update it.
        """
        with files.open_row_writer(path or self.outputs[0], row_type, self.build_provenance(summary)) as append_row:
            for row in rows:
                append_row(row)

    @contextmanager
    def write_directory(self, path: Path, summary: JsonObject) -> Iterator[Path]:
        """Yield an empty directory that gets a manifest and replaces `path` if the block succeeds."""
        with files.write_atomically(path) as temporary_path:
            temporary_path.mkdir()
            yield temporary_path
            self.write_manifest(temporary_path, summary)

    def write_manifest(self, directory: Path, summary: JsonObject) -> None:
        """Write the manifest of the otherwise complete `directory`: its provenance and the paths of its files."""
        names = sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())
        manifest = {"format_version": FORMAT_VERSION, "files": names} | self.build_provenance(summary)
        (directory / files.MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
