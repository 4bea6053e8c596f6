"""Find the user's inputs that the planned jobs would delete or overwrite."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from parapo.config.schema import Config
from parapo.config.settings import DataSource
from parapo.errors import UserError
from parapo.sources import local
from parapo.workflow.jobs import PARTIAL_DIRECTORY, Job


def list_written_paths(jobs: Sequence[Job]) -> list[Path]:
    """Return the files and directories that running `jobs` may replace or delete."""
    paths = [Path(output) for job in jobs for output in job.outputs]
    paths += [job.stage.get_log_path(job.wildcards) for job in jobs]
    return [*paths, PARTIAL_DIRECTORY] if jobs else []


def find_overwritten_inputs(config: Config, jobs: Sequence[Job]) -> Iterator[str]:
    """Yield a message for each input in `config` that is, contains or is inside a path that `jobs` write.

    The inputs of finished and unrequested jobs count too.
    """
    written_paths = {alias: path for path in list_written_paths(jobs) for alias in _list_aliases(path)}
    for key, paths in _list_inputs(config):
        conflicts = (
            f"{key}: the input {path} would be lost, because the workflow replaces {written_paths[ancestor]}. Move the "
            "input out of results/, work/ and logs/, and update the config."
            for path in paths
            for alias in _list_aliases(path)
            for ancestor in (alias, *alias.parents)
            if ancestor in written_paths
        )
        if conflict := next(conflicts, None):
            yield conflict
    for key, pattern in _list_data_patterns(config):
        # A data directory is read recursively, so the workflow's outputs would become its inputs.
        if pattern.is_dir() and any(path.is_relative_to(pattern.resolve()) for path in written_paths):
            yield f"{key}: the workflow writes inside the input {pattern}. Move the data to a directory of its own."


def _list_aliases(path: Path) -> set[Path]:
    """Return the absolute `path` with and without its symlinks resolved. Deleting either makes it unreadable."""
    return {Path(os.path.normpath(path.absolute())), Path(os.path.realpath(path))}


def _list_data_patterns(config: Config) -> list[tuple[str, Path]]:
    """Return each path or glob pattern of a local data source, after its config key."""
    sources: dict[str, DataSource | None] = {
        **{f"corpora.{name}": corpus for name, corpus in config.corpora.items()},
        **{f"preferences.{name}": source for name, source in config.preferences.items()},
        **{f"benchmarks.{name}.data": benchmark.data for name, benchmark in config.benchmarks.items()},
        **{f"pairs.{name}.data": pair_set.data for name, pair_set in config.pairs.items()},
        **{f"splits.{name}.data": split.data for name, split in config.splits.items()},
    }
    return [(f"{key}.files", Path(pattern)) for key, source in sources.items() if source for pattern in source.files]


def _list_inputs(config: Config) -> Iterator[tuple[str, list[Path]]]:
    """Yield each config key that names local paths, with the existing files and directories that it names."""
    for name, model in config.models.items():
        if (directory := Path(model.source)).is_absolute() and directory.exists():
            yield f"models.{name}.source", [directory, *directory.glob("*")]
    for key, pattern in _list_data_patterns(config):
        # `preflight` reports a missing file if a job needs it.
        with suppress(UserError):
            yield key, list(local.expand_patterns([pattern]))
    for name, benchmark in config.benchmarks.items():
        if benchmark.task and benchmark.task.endswith(".yaml"):
            yield f"benchmarks.{name}.task", [Path(benchmark.task)]
    yield "plugins", list(map(Path, config.plugins))
    if config.data_dir:
        yield "data_dir", [Path(config.data_dir)]
