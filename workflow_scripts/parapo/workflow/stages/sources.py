"""The stages that fetch models and data."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from parapo.artifacts.files import hash_file_stats
from parapo.config.settings import DataSource
from parapo.errors import UserError
from parapo.sources import checkpoints, local
from parapo.stage_settings.evaluation import HarnessFetchSettings
from parapo.stage_settings.sources import FetchDataSettings, FetchModelSettings
from parapo.workflow import content_changes
from parapo.workflow.jobs import Job, Stage
from parapo.workflow.stages.base import JobFactory, check_declared, register_stage, require_key

_VALIDATION_MODES: dict[str, Literal["corpus", "preferences"]] = {"corpora": "corpus", "preferences": "preferences"}


@register_stage(
    Stage(
        "fetch_tokenizer",
        "parapo.sources.fetch:fetch_tokenizer",
        FetchModelSettings,
        {"record": "work/fetched/models/{model}/tokenizer.parquet"},
        placement="network",
        target="fetch",
        priority=2,
    )
)
def build_fetch_tokenizer_job(factory: JobFactory, model: str) -> Job:
    """Return the job that fetches `model`'s config and tokenizer."""
    return _build_model_job(factory, model, checkpoints.TOKENIZER_FILES + checkpoints.VOCABULARY_FILES, {})


@register_stage(
    Stage(
        "fetch_weights",
        "parapo.sources.fetch:fetch_weights",
        FetchModelSettings,
        {"record": "work/fetched/models/{model}/weights.parquet"},
        placement="network",
        target="fetch",
    )
)
def build_fetch_weights_job(factory: JobFactory, model: str) -> Job:
    """Return the job that fetches `model`'s weights."""
    return _build_model_job(factory, model, checkpoints.WEIGHT_FILES, {"tokenizer": [factory.get_tokenizer_job(model)]})


@register_stage(
    Stage(
        "fetch_data",
        "parapo.sources.fetch:fetch_data",
        FetchDataSettings,
        {"record": "work/fetched/{section}/{source}.parquet"},
        placement="network",
        target="fetch",
        priority=1,
    )
)
def build_fetch_data_job(factory: JobFactory, section: str, source: str) -> Job:
    """Return the job that fetches the data of the entry `source` in the config's `section`."""
    config = factory.config
    sections: dict[str, Mapping[str, DataSource | None]] = {
        "corpora": config.corpora,
        "preferences": config.preferences,
        "benchmarks": {name: benchmark.data for name, benchmark in config.benchmarks.items()},
        "allow": {name: DataSource(files=entry.allow) for name, entry in config.benchmarks.items() if entry.allow},
        "pairs": {name: pair_set.data for name, pair_set in config.pairs.items()},
        "splits": {name: split.data for name, split in config.splits.items()},
    }
    check_declared(source, sections[section], f"{section} entry")
    data_source = require_key(sections[section][source], f"{section}.{source}.data")
    local_paths = [Path(file) for file in data_source.files]
    scorer_datasets = factory.get_kind(source).scorer_datasets if section == "benchmarks" else ()
    stamp, problem = _hash_local_files(lambda: local.expand_patterns(local_paths))
    if stamp and local_paths and section == "corpora" and source in _list_audited_corpora(factory):
        stamp = content_changes.stamp_hidden_files(source, stamp, list(local.list_files(local_paths).hidden))
    # An excluded file need not be readable, and only the audit's reader skips it.
    has_exclusions = section == "corpora" and any(
        entry.is_audit and entry.corpus == source and entry.exclude for entry in config.benchmarks.values()
    )
    settings = FetchDataSettings(
        mode="deferred" if has_exclusions else _VALIDATION_MODES.get(section, "deferred"),
        name=f"{section}.{source}",
        datasets=[*data_source.datasets, *scorer_datasets],
        hub=data_source.hub,
        reader=factory.get_reader(source) if section == "corpora" else None,
        stamp=stamp,
        problem=problem,
    )
    return Job(settings, local_paths=local_paths)


@register_stage(
    Stage(
        "fetch_task",
        "parapo.evaluation.harness:fetch_task",
        HarnessFetchSettings,
        {"record": "work/lm_eval/{benchmark}.parquet"},
        placement="network",
        target="fetch",
    )
)
def build_fetch_task_job(factory: JobFactory, benchmark: str) -> Job:
    """Return the job that fetches the data of `benchmark`'s lm-eval task."""
    task = require_key(factory.config.benchmarks[benchmark].task, f"benchmarks.{benchmark}.task")
    if not task.endswith(".yaml"):
        return Job(HarnessFetchSettings(task=task))
    stamp, problem = _hash_local_files(lambda: local.expand_patterns([Path(task)]))
    return Job(HarnessFetchSettings(task=task, stamp=stamp, problem=problem))


def _build_model_job(factory: JobFactory, model: str, patterns: list[str], inputs: dict[str, list[Job]]) -> Job:
    """Return a job that fetches the files of `model` that match `patterns`, from the Hub or a local directory."""
    check_declared(model, factory.config.models, "model")
    entry = factory.config.models[model]
    directory = Path(entry.source)
    if not directory.is_absolute():
        return Job(FetchModelSettings(mode="hub", source=entry.source, revision=entry.revision), inputs, model=model)
    stamp, problem = _hash_local_files(lambda: checkpoints.list_model_files(directory, patterns))
    if stamp and _is_audited(factory, model):
        paths = list(checkpoints.list_model_files(directory, patterns))
        stamp = content_changes.stamp_file_contents(model, stamp, paths)
    settings = FetchModelSettings(mode="local", source=directory.name, revision=None, stamp=stamp, problem=problem)
    return Job(settings, inputs, local_paths=[directory], model=model)


def _list_audited_corpora(factory: JobFactory) -> list[str | None]:
    """Return the corpus of each `audit` benchmark."""
    return [entry.corpus for entry in factory.config.benchmarks.values() if entry.is_audit]


def _is_audited(factory: JobFactory, model: str) -> bool:
    """Return whether the config has an audit, and `model` is behind a table row or a pair set."""
    config = factory.config
    subjects = [row.model for table in config.tables.values() for row in table.rows]
    subjects += [pair_set.model for pair_set in config.pairs.values()]
    members = (member for subject in subjects for member in config.get_member_models(subject))
    return bool(_list_audited_corpora(factory)) and model in map(config.get_base_model, members)


def _hash_local_files(list_files: Callable[[], Iterable[Path]]) -> tuple[str | None, str | None]:
    """Return (the digest of the listed files' stats, None), or (None, the error message) if they cannot be listed.

    The error is not raised, because it matters only if a requested job needs the files. `preflight` checks that.
    """
    try:
        return hash_file_stats(list_files()), None
    except UserError as error:
        return None, str(error)
