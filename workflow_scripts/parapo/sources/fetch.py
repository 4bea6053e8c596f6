"""The fetch stages: download models and data, validate them, and record their revisions."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.rows.sources import FetchedRow
from parapo.artifacts.task import Task, log
from parapo.errors import UserError
from parapo.sources import checkpoints, documents, downloads, hub, models, resolution
from parapo.sources.dropped import format_dropped
from parapo.sources.full_corpus import CorpusReader
from parapo.stage_settings.sources import FetchDataSettings, FetchModelSettings, FetchSettings

_VALIDATED_ROWS_PER_FILE = 32


def _get_stamp(settings: FetchSettings) -> str:
    """Return `settings.stamp`. Raises `UserError` with `settings.problem` if it is None."""
    if settings.stamp is None:
        raise UserError(settings.problem)
    return settings.stamp


def _fetch_model_files(
    task: Task[FetchModelSettings], patterns: list[str], revision: str | None
) -> tuple[Path, list[FetchedRow]]:
    """Return the model's directory, and one row for config.json and each file that matches `patterns`."""
    name = task.settings.source
    common: FetchedRow
    if task.settings.mode == "local":
        directory = task.runtime.local_paths[str(task.outputs[0])][0]
        common = {"origin": "local", "name": name, "revision": _get_stamp(task.settings)}
    else:
        directory = hub.download_model(name, revision, weights=patterns == checkpoints.WEIGHT_FILES)
        common = {"origin": "model", "name": name, "revision": directory.name}
    paths = checkpoints.list_model_files(directory, ["config.json", *patterns])
    return directory, [common | {"file": path.name, "bytes": path.stat().st_size} for path in paths]


def fetch_tokenizer(task: Task[FetchModelSettings]) -> None:
    """Record a model's tokenizer files. A Hub model's files are downloaded, and its commit is pinned."""
    settings = task.settings
    revision = hub.get_pinned_revision("model", settings.source, settings.revision)
    directory, rows = _fetch_model_files(task, checkpoints.TOKENIZER_FILES + checkpoints.VOCABULARY_FILES, revision)
    checkpoints.check_tokenizer(directory, settings.source)
    if settings.mode == "hub":
        hub.pin_revision("model", settings.source, settings.revision, directory.name)
    task.write_rows(FetchedRow, rows, {})


def fetch_weights(task: Task[FetchModelSettings]) -> None:
    """Record a model's weight files and parameter count, at the tokenizer's commit even if the branch has moved."""
    tokenizer_rows = files.read_rows(task.get_input("tokenizer"), FetchedRow)
    directory, rows = _fetch_model_files(task, checkpoints.WEIGHT_FILES, tokenizer_rows[0]["revision"])
    models.check_weights(directory, task.settings.source)
    parameter_count = checkpoints.count_parameters(directory, task.settings.source)
    log.info("%s has %s parameters", task.settings.source, f"{parameter_count:,}")
    rows = tokenizer_rows + [row for row in rows if row["file"] != "config.json"]
    recorded_names = {row["file"] for row in rows}
    for name, path in checkpoints.find_files(directory, checkpoints.AUXILIARY_FILES).items():
        if name not in recorded_names:
            rows.append(rows[0] | {"file": name, "bytes": path.stat().st_size})
    task.write_rows(FetchedRow, rows, {"parameters": parameter_count})


def fetch_data(task: Task[FetchDataSettings]) -> None:
    """Record a source's local, built-in and Hub files, so that a format error appears before any GPU job."""
    settings = task.settings
    local_paths = task.runtime.local_paths.get(str(task.outputs[0]), [])
    rows: list[FetchedRow] = [{"origin": "local", "revision": _get_stamp(settings)}] if local_paths else []
    for name in settings.datasets:
        downloads.download_dataset(name, task.runtime.data_dir)
        rows.append({"origin": "built-in", "name": name})
    if dataset := settings.hub:
        revision = hub.get_pinned_revision("dataset", dataset.repo, dataset.revision)
        commit, file_names = hub.download_split(dataset, revision)
        hub.pin_revision("dataset", dataset.repo, dataset.revision, commit)
        for file_name in file_names:
            rows.append({"origin": "dataset", "name": dataset.repo, "revision": commit, "file": file_name})
    source_files = resolution.list_source_files(rows, local_paths)
    if settings.mode != "deferred":
        _validate_first_rows(settings, source_files)
    byte_count = sum(path.stat().st_size for source_file in source_files for path in source_file.paths)
    task.write_rows(FetchedRow, rows, {"files": len(source_files), "bytes": byte_count})


def _validate_first_rows(settings: FetchDataSettings, source_files: list[documents.SourceFile]) -> None:
    """Parse the first rows of each of `source_files`. Raises `UserError` if one is invalid or none is usable."""
    dropped: Counter[str] = Counter()
    row_count = 0
    for source_file in source_files:
        rows: Iterator[object]
        if settings.mode == "corpus":
            assert settings.reader is not None
            # Only an audit may read this corpus, so a row needs no `text`. The segment stage checks that.
            rows = CorpusReader(settings.reader, dropped=dropped).read_documents([source_file])
        else:
            rows = documents.read_preferences([source_file])
        row_count += len(list(islice(rows, _VALIDATED_ROWS_PER_FILE)))
    if not row_count:
        raise UserError(
            f"{settings.name} has no usable rows.{format_dropped(dropped)} Check the files that it names, and its "
            "`text_column` and `subset` if it is a corpus."
        )
