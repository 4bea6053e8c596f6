"""`parapo segments` and `parapo scan`, and the helpers of all commands that run a stage without a config file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from parapo.artifacts import files
from parapo.artifacts.progress import log_activity
from parapo.artifacts.task import Task, log
from parapo.config.settings import EngineSettings, SegmentationSettings
from parapo.errors import UserError
from parapo.stage_settings.base import StageSettings
from parapo.stage_settings.corpus import SegmentSettings
from parapo.stage_settings.mining import ScanSettings
from parapo.workflow.runner import acquire_output_lock, enable_offline_mode, import_tokenizers_without_torch
from parapo.workflow.stages import STAGES
from parapo.workflow.tasks import build_standalone_task

SettingsT = TypeVar("SettingsT", bound=StageSettings)


def prepare_task(
    stage: str, settings: SettingsT, models: dict[str, str], inputs: dict[str, list[Path]], output_path: Path
) -> Task[SettingsT]:
    """Fetch `models`, disable network access, validate `output_path` and return the task.

    `models` maps each input role to a Hub name or a directory. `inputs` has the other input roles.
    """
    from parapo.sources.models import resolve_model_directory

    weights = STAGES[stage].uses_gpu
    model_inputs = {role: [resolve_model_directory(model, weights=weights)] for role, model in models.items()}
    enable_offline_mode()
    model_paths = [path for (directory,) in model_inputs.values() for path in directory.iterdir()]
    _check_replaceable(output_path, stage)
    check_not_input(output_path, model_paths + [path for paths in inputs.values() for path in paths])
    partial_directory = _get_partial_directory(output_path)
    return build_standalone_task(stage, settings, inputs | model_inputs, output_path, partial_directory)


def _get_partial_directory(output_path: Path) -> Path:
    return output_path.parent / f".{output_path.name}.partial"


def _check_replaceable(output_path: Path, stage: str) -> None:
    """Raise `UserError` unless `output_path` is absent, an empty file, or an earlier output of the same `stage`."""
    if output_path.is_dir():
        raise UserError(f"--out {output_path} is a directory. Give the name of a file.")
    if output_path.is_symlink() or (output_path.exists() and not output_path.is_file()):
        raise UserError(f"--out {output_path} is a symbolic link or a special file. Give the name of a regular file.")
    if output_path.is_file() and output_path.stat().st_size:
        try:
            stored_stage = files.read_metadata(output_path).get("stage")
        except UserError:
            raise UserError(f"--out {output_path} exists, and parapo did not write it. Give another name.") from None
        if stored_stage != stage:
            raise UserError(f"--out {output_path} is the output of another stage ({stored_stage}). Give another name.")


@contextmanager
def lock_partial_directory(partial_directory: Path) -> Iterator[None]:
    """Lock a task's `partial_directory` for the block, and delete the directory if the block succeeds."""
    with acquire_output_lock(partial_directory):
        yield
        files.remove_path(partial_directory)


def check_not_input(output_path: Path, input_paths: list[Path]) -> None:
    """Raise `UserError` if writing `output_path` would overwrite or delete one of `input_paths`."""
    real_paths = {path.resolve() for path in input_paths}
    if output_path.resolve() in real_paths:
        raise UserError(f"--out {output_path} is one of the inputs. Give another name.")
    partial_directory = _get_partial_directory(output_path).resolve()
    if any(path.is_relative_to(partial_directory) for path in real_paths):
        raise UserError(f"--out {output_path} uses {partial_directory}, which holds an input. Give another name.")


def check_outside_corpus(output_directory: Path, corpus: list[Path]) -> None:
    """Raise `UserError` if `output_directory` is inside one of the directories in `corpus`."""
    for path in corpus:
        if path.is_dir() and output_directory.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"{output_directory} is inside the corpus {path}, so its files would be read as corpus text. Choose "
                "a directory outside the corpus."
            )


def write_segments(
    corpus: list[Path], model: str, output_path: Path, seed: int, segmentation: SegmentationSettings
) -> None:
    """Cut `corpus` into segments of `model`'s tokens, and write them to the Parquet file `output_path`."""
    from parapo.corpus.segments import build_segments
    from parapo.corpus.splits import Split
    from parapo.sources import local, resolution

    corpus_paths = list(local.expand_patterns(corpus))
    check_not_input(output_path, corpus_paths)
    assert segmentation.prompt_tokens and segmentation.continuation_tokens
    settings = SegmentSettings(
        model=model,
        corpus="The corpus",
        seed=seed,
        segmentation=segmentation,
        prompt_tokens=segmentation.prompt_tokens,
        continuation_tokens=segmentation.continuation_tokens,
        stamp=files.hash_file_stats(corpus_paths),
    )
    task = prepare_task("segment", settings, {"model": model}, {}, output_path)
    log_activity("Cutting the corpus into segments")
    resolution.log_hidden_files(corpus)
    import_tokenizers_without_torch()
    with lock_partial_directory(task.partial_directory):
        segments = build_segments(task, resolution.list_source_files([], corpus))
        segments.write_segments(output_path, np.flatnonzero(segments.splits != Split.UNUSED))
    log.info("Wrote %s", output_path)


def write_scores(segments_path: Path, model: str, output_path: Path, engine: EngineSettings) -> None:
    """Scan the segments in `segments_path` with `model`, and write their scores to the Parquet file `output_path`."""
    from parapo.mining.scan import scan_segments

    if segments_path.is_dir():
        raise UserError(f"{segments_path} is a directory. Give one Parquet file of segments.")
    files.read_metadata(segments_path)
    check_not_input(output_path, [segments_path])
    settings = ScanSettings(model=model, engine=engine)
    task = prepare_task("scan", settings, {"model": model}, {"segments": [segments_path]}, output_path)
    log_activity(f"Scanning {segments_path} with {model}")
    with lock_partial_directory(task.partial_directory):
        scan_segments(task)
    log.info("Wrote %s", output_path)
