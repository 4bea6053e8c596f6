"""Resolve a fetch job's output to paths on this machine. Only `restore_downloads` uses the network."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.rows.sources import FetchedRow
from parapo.artifacts.task import Task, log
from parapo.errors import UserError
from parapo.sources import catalog, downloads, hub, local
from parapo.sources.documents import SourceFile
from parapo.stage_settings.base import StageSettings


def _get_cached_path(row: FetchedRow) -> Path:
    """Return the path of the row's file in the Hub cache. Raises `UserError` if it is not there."""
    path = hub.get_cached_file(row["origin"], row["name"], row["revision"], row["file"])
    if path is None:
        raise UserError(
            f"{row['file']} of {row['name']} is not in the Hub cache. Set HF_HOME to a directory that all nodes share."
        )
    return path


def get_model_directory(task: Task[StageSettings], role: str) -> Path:
    """Return the model directory of the input `role`, which is a fetch job's output or that directory itself."""
    path = task.get_input(role)
    if path.is_dir():
        return path
    row = files.read_rows(path, FetchedRow)[0]
    return task.runtime.local_paths[str(path)][0] if row["origin"] == "local" else _get_cached_path(row).parent


def get_hub_source(task: Task[StageSettings], role: str) -> tuple[str, str] | None:
    """Return the repository and commit of the model input `role`, or None if it did not come from the Hub."""
    path = task.get_input(role)
    if path.is_dir():
        return None
    row = files.read_rows(path, FetchedRow)[0]
    return None if row["origin"] == "local" else (row["name"], row["revision"])


def _list_local_files(local_paths: Sequence[Path], include_hidden: bool) -> list[SourceFile]:
    """Return the files that `local_paths` name. `include_hidden` adds the hidden files and the skipped entries."""
    if not include_hidden:
        return [SourceFile(label, [path]) for path, label in local.expand_patterns(local_paths).items()]
    listing = local.list_files(local_paths)
    source_files = [SourceFile(label, [path]) for path, label in (listing.visible | listing.hidden).items()]
    return source_files + [SourceFile(label, [], skip_reason=reason) for label, reason in listing.skipped.items()]


def list_source_files(
    rows: Sequence[FetchedRow], local_paths: Sequence[Path], *, include_hidden: bool = False
) -> list[SourceFile]:
    """Return the files that `local_paths` name, followed by the Hub and built-in files in a fetch job's `rows`.

    `include_hidden`, which is for `full_corpus`, adds the hidden files and the directories that are never entered.
    """
    source_files = _list_local_files(local_paths, include_hidden)
    for row in rows:
        if row["origin"] == "dataset":
            source_files.append(SourceFile(row["file"], [_get_cached_path(row)]))
        elif row["origin"] == "built-in":
            dataset = catalog.get_dataset(row["name"])
            paths = catalog.list_dataset_paths(row["name"])
            if dataset.token_row_count:
                source_files.append(SourceFile(row["name"], paths, dataset.token_row_count, dataset.token_start))
            elif not dataset.is_scorer_resource:
                source_files += [SourceFile(path.name, [path], is_gutenberg=dataset.is_gutenberg) for path in paths]
    return source_files


def resolve_source_files(task: Task[StageSettings], role: str, *, include_hidden: bool = False) -> list[SourceFile]:
    """Return the files of the data source `role`. Unless `include_hidden` is set, hidden ones are only logged.

    A standalone command has no fetch job, and gives its paths in `runtime.local_paths[role]` instead of an input.
    """
    rows, local_paths = [], task.runtime.local_paths.get(role, [])
    if role in task.inputs:
        path = task.get_input(role)
        rows, local_paths = files.read_rows(path, FetchedRow), task.runtime.local_paths.get(str(path), [])
    if not include_hidden:
        log_hidden_files(local_paths)
    return list_source_files(rows, local_paths, include_hidden=include_hidden)


def log_hidden_files(local_paths: Sequence[Path]) -> None:
    """Log the name of each hidden file under `local_paths`, for a stage that does not read them."""
    for label in local.list_files(local_paths).hidden.values():
        log.info("Not read: %s (hidden file)", label)


def restore_downloads(fetch_output: Path, data_dir: Path | None) -> None:
    """Download the files in `fetch_output` that are no longer cached. Their commit is unchanged, so no job reruns."""
    stored_settings = files.read_metadata(fetch_output)["settings"]
    # A dataset's revision is under the stored key of `FetchDataSettings.hub`, and a model's is at the top level.
    requested_revision = stored_settings.get("HubData", stored_settings).get("revision")
    missing_patterns = defaultdict(list)
    for row in files.read_rows(fetch_output, FetchedRow):
        if row["origin"] == "built-in":
            downloads.download_dataset(row["name"], data_dir)
        elif row["origin"] != "local":
            snapshot = row["origin"], row["name"], row["revision"]
            pinned_revision = hub.get_pinned_revision(row["origin"], row["name"], requested_revision)
            if pinned_revision not in (requested_revision, row["revision"]):
                raise UserError(
                    f"{hub.LOCK_FILE} pins {row['name']} to another commit ({pinned_revision}) than this project has "
                    f"used ({row['revision']}). Restore the file, or set `revision` in the config to redo the work."
                )
            if not hub.get_cached_file(*snapshot, row["file"]):
                missing_patterns[snapshot].append(glob.escape(row["file"]))
    for (repo_type, repo, commit), patterns in missing_patterns.items():
        hub.download_snapshot(repo_type, repo, commit, patterns)
