"""Merge config files into a validated `Config`: `extends`, relative paths, plugins, and errors that name the key."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from parapo.config import evaluation, fusion, schema, settings, validation
from parapo.config.reading import MAX_DEPTH, parse_overrides, read_config_file
from parapo.config.resolve import resolve_config
from parapo.config.schema import Config, RawConfig, Site, TrainingConfig, merge_mappings
from parapo.errors import UserError, suggest_name
from parapo.plugins import hash_plugin_files, load_job_plugins, load_plugins

_PACKAGE = Path(__file__).resolve().parents[1]
WORKFLOW = _PACKAGE / "packaged" if (_PACKAGE / "packaged").is_dir() else _PACKAGE.parents[1]
"""The directory with the Snakefile: inside the package in a wheel, and the repository root in a clone."""


def load_config(paths: Sequence[Path], overrides: RawConfig | None = None, search_path: Sequence[Path] = ()) -> Config:
    """Return the config that results from merging `slurm/site.yaml`, `paths` in order, and `--config` `overrides`.

    `slurm/site.yaml`, and `config.yaml` if `paths` is empty, come from the first directory of `search_path` that
    has them.
    """
    if not paths:
        default_path = _find_file("config.yaml", search_path)
        if default_path is None:
            raise UserError("There is no config.yaml in this directory. Give --configfile, or try `parapo demo`.")
        paths = [default_path]
    raw: RawConfig = {"site": load_site(search_path).model_dump()}
    for path in paths:
        raw = merge_mappings(raw, _read_with_parents(Path(path).absolute(), ()))
    return parse_config(merge_mappings(raw, _make_paths_absolute(parse_overrides(overrides or {}), Path.cwd())))


def format_snapshot(config: Config) -> str:
    """Return the JSON from which a run's cluster jobs load `config`, with the digests of its loaded plugins."""
    paths = dict.fromkeys(Path(path).resolve() for path in config.plugins)
    digests = dict(zip(map(str, paths), hash_plugin_files(paths), strict=True))
    return json.dumps({"config": config.model_dump(), "plugin_digests": digests}, indent=1)


def load_snapshot(path: Path) -> Config:
    """Return the config in a `format_snapshot` file. Raise `UserError` if one of its plugins has changed since."""
    snapshot = json.loads(path.read_bytes())
    digests = snapshot["plugin_digests"]
    load_job_plugins(list(map(Path, digests)), list(digests.values()))
    return Config.model_validate(snapshot["config"])


def get_search_path(directory: Path) -> list[Path]:
    """Return the directories to search for default files: `directory`, the shell's directory, and the clone."""
    clone = [] if WORKFLOW.name == "packaged" else [WORKFLOW]
    return [directory, Path(os.environ.get("PWD", directory)), *clone]


def load_site(search_path: Sequence[Path]) -> Site:
    """Return the settings in the first `slurm/site.yaml` on `search_path`, or the defaults if there is none."""
    path = _find_file("slurm/site.yaml", search_path)
    if path is None:
        return Site()
    with report_validation_errors("site"):
        return Site.model_validate(_make_paths_absolute({"site": read_config_file(path)}, path.parents[1])["site"])


def parse_config(raw: RawConfig) -> Config:
    """Load the plugins that `raw` names, then validate `raw` and return it with all defaults and expansions."""
    _load_declared_plugins(raw)
    for section in ("runs", "cpfuse"):
        if isinstance(raw.get(section), dict):
            raw = raw | {section: {name: _nest_training_keys(entry) for name, entry in raw[section].items()}}
    with report_validation_errors():
        config = Config.model_validate(raw)
    for name, experiment in config.cpfuse.items():
        with report_validation_errors("cpfuse", name, "training"):
            TrainingConfig.model_validate(experiment.training)
    with report_validation_errors():
        config = resolve_config(config)
        # The names that `sweep` and `cpfuse` generate must be valid too.
        Config.model_validate(config.model_dump())
    for name in config.runs:
        with report_validation_errors("runs", name):
            validation.check_budget(config, name)
    return config


@contextmanager
def report_validation_errors(*key_prefix: str) -> Iterator[None]:
    """Convert a pydantic `ValidationError` to a `UserError` with one line per key. `key_prefix` starts each key."""
    try:
        yield
    except ValidationError as error:
        lines = [
            f"  {'.'.join(map(str, (*key_prefix, *details['loc'])))}: {_describe_error(details)}"
            for details in error.errors()
        ]
        raise UserError("\n".join(["The config is not valid:", *lines])) from None


def _describe_error(details: ErrorDetails) -> str:
    """Return the message for one pydantic error, with a suggestion if the error is an unknown key."""
    # The rejected value is not included, because it may be an API key that was pasted under the wrong key.
    if details["type"] != "extra_forbidden":
        return details["msg"].removeprefix("Value error, ")
    members = [member for module in (schema, settings, evaluation, fusion) for member in vars(module).values()]
    known_keys = {key for member in members if isinstance(member, type) for key in getattr(member, "model_fields", ())}
    key = str(details["loc"][-1])
    hint = suggest_name(key, known_keys - {key})
    return f"unknown key. {hint if hint.endswith('?') else 'See docs/config.md.'}"


def _load_declared_plugins(raw: RawConfig) -> None:
    """Load the plugins before the rest of `raw` is validated, since it may use the names that they register."""
    with report_validation_errors():
        paths = Config.model_validate({"plugins": raw.get("plugins", [])}).plugins
    load_plugins(map(Path, paths))


def _find_file(name: str, search_path: Sequence[Path]) -> Path | None:
    """Return the absolute path of `name` in the first directory of `search_path` that has it, or None."""
    return next(((directory / name).absolute() for directory in search_path if (directory / name).is_file()), None)


def _read_with_parents(path: Path, descendants: tuple[Path, ...]) -> RawConfig:
    """Return the file at `path` merged over the files that it extends. `descendants` are the files that extend it."""
    if path.resolve() in descendants:
        raise UserError(f"extends: {path} extends itself. Remove one `extends` key from the cycle.")
    if len(descendants) == MAX_DEPTH:
        raise UserError(f"extends: {descendants[0]} inherits from over {MAX_DEPTH} files, which is the limit.")
    raw = _make_paths_absolute(read_config_file(path), path.parent)
    parent = raw.pop("extends", None)
    if parent is None:
        return raw
    if not isinstance(parent, str):
        raise UserError(f"extends: the value in {path} is a {type(parent).__name__}. Give the path of one file.")
    parent_path = path.parent / Path(parent).expanduser()
    return merge_mappings(_read_with_parents(parent_path, (*descendants, path.resolve())), raw)


def _make_paths_absolute(raw: RawConfig, directory: Path) -> RawConfig:
    """Resolve the paths in `raw` against `directory`, in place. Values of a wrong type are left for validation."""

    def resolve_path(value: object) -> object:
        """Return a string `value` as a path resolved against `directory`, and any other value unchanged."""
        return str(directory / Path(value).expanduser()) if isinstance(value, str) else value

    def resolve_path_list(mapping: RawConfig, key: str) -> None:
        """Resolve the paths in `mapping[key]` in place, converting a single string to a list."""
        if isinstance(mapping.get(key), str):
            mapping[key] = [mapping[key]]
        if isinstance(mapping.get(key), list):
            mapping[key] = [resolve_path(value) for value in mapping[key]]

    def list_entries(*sections: str) -> list[RawConfig]:
        """Return the entries of the config's `sections` that are mappings, skipping malformed ones."""
        mappings = [raw[section] for section in sections if isinstance(raw.get(section), dict)]
        return [entry for mapping in mappings for entry in mapping.values() if isinstance(entry, dict)]

    for mapping, key in ((raw, "data_dir"), (raw.get("site"), "scratch")):
        if isinstance(mapping, dict) and key in mapping:
            mapping[key] = resolve_path(mapping[key])
    resolve_path_list(raw, "plugins")
    for source in list_entries("corpora", "preferences"):
        resolve_path_list(source, "files")
    for entry in list_entries("benchmarks", "pairs", "splits", "cpfuse"):
        if isinstance(entry.get("data"), dict):
            resolve_path_list(entry["data"], "files")
    for benchmark in list_entries("benchmarks"):
        resolve_path_list(benchmark, "allow")
        if str(benchmark.get("task")).endswith(".yaml"):
            benchmark["task"] = resolve_path(benchmark["task"])
    for model in list_entries("models"):
        name = model.get("source")
        if isinstance(name, str) and (name.startswith((".", "~")) or (directory / name).exists()):
            model["source"] = resolve_path(name)
    return raw


def _nest_training_keys(run: object) -> object:
    """Return `run` with the `training` keys that are written directly in it moved under its `training` key."""
    if not isinstance(run, dict) or not isinstance(run.get("training", {}), dict):
        return run
    training_keys = {key: value for key, value in run.items() if key in TrainingConfig.model_fields}
    other_keys = {key: value for key, value in run.items() if key not in training_keys}
    return other_keys | {"training": run.get("training", {}) | training_keys}
