"""Resolve a model's name or path to validated directories, and an adapter to its base model."""

from pathlib import Path

from parapo.artifacts.progress import log_activity
from parapo.errors import UserError
from parapo.sources import checkpoints, hub
from parapo.sources.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def is_hub_name(model: str) -> bool:
    """Return whether `model` names a Hub repository instead of a local directory."""
    return not Path(model).exists() and not model.startswith((".", "/", "~"))


def resolve_model_directory(model: str, *, weights: bool) -> Path:
    """Return the validated directory of `model`, downloading a Hub model. `weights` says whether they are needed."""
    directory = _fetch_directory(model, None, weights=weights)
    checkpoints.check_tokenizer(directory, model)
    if weights:
        check_weights(directory, model)
    return directory


def resolve_model_inputs(model: str, *, weights: bool = True) -> dict[str, list[Path]]:
    """Return a task's `model` input. For a LoRA adapter, that is its base model, and there is an `adapter` input."""
    directory = _fetch_directory(model, None, weights=False)
    if not (directory / ADAPTER_CONFIG).is_file():
        return {"model": [resolve_model_directory(model, weights=weights)]}
    if is_hub_name(model):
        directory = hub.download_model(model, directory.name, weights=True)
    if checkpoints.find_files(directory, checkpoints.WEIGHT_FILES):
        checkpoints.check_tokenizer(directory, model)
        checkpoints.count_parameters(directory, model)
        return {"model": [directory]} | ({"adapter": [directory]} if _has_unmerged_adapter(directory) else {})
    _check_adapter_files(directory)
    base_directory = _fetch_base_directory(directory, weights=weights)
    checkpoints.check_tokenizer(base_directory, str(base_directory))
    if checkpoints.find_files(directory, ["tokenizer.json", "tokenizer_config.json", *checkpoints.VOCABULARY_FILES]):
        checkpoints.check_tokenizer(directory, model, base_directory)
    if weights:
        check_weights(base_directory, f"the base model of {model}")
    return {"model": [base_directory], "adapter": [directory]}


def check_weights(directory: Path, name: str) -> None:
    """Raise `UserError` unless the weights of the model `name` are complete and include any adapter beside them."""
    checkpoints.count_parameters(directory, name)
    if _has_unmerged_adapter(directory):
        raise UserError(
            f"{directory} holds an adapter that is not merged into its weights. `parapo init` merges an adapter. To "
            f"use the weights alone, move {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} to another directory."
        )


def _fetch_directory(model: str, revision: str | None, *, weights: bool) -> Path:
    """Return the local directory of `model`, first downloading a Hub model, with its weights if `weights`."""
    if not is_hub_name(model):
        return Path(model).expanduser()
    log_activity(f"Fetching {model}")
    return hub.download_model(model, revision, weights=weights)


def _check_adapter_files(directory: Path) -> None:
    """Raise `UserError` unless `directory` has readable adapter weights in the safetensors format."""
    if not (directory / ADAPTER_WEIGHTS).is_file():
        raise UserError(
            f"{directory} has no {ADAPTER_WEIGHTS}. Pickled weights can run code, so they are never read. Save the "
            "adapter in the safetensors format."
        )
    checkpoints.count_elements_by_dtype([directory / ADAPTER_WEIGHTS])


def _fetch_base_directory(adapter_directory: Path, *, weights: bool) -> Path:
    """Return the directory of the model that the adapter's config names."""
    adapter_config = checkpoints.read_json_file(adapter_directory / ADAPTER_CONFIG)
    base_model = str(adapter_config.get("base_model_name_or_path") or "")
    try:
        if not base_model:
            raise UserError("It is not set.")
        # A relative path starts at the directory in which training ran, which is usually an ancestor of the adapter's.
        for parent in adapter_directory.absolute().parents:
            if (parent / base_model / "config.json").is_file():
                return parent / base_model
        base_directory = _fetch_directory(base_model, adapter_config.get("revision"), weights=weights)
        checkpoints.list_model_files(base_directory, [])
    except UserError as error:
        raise UserError(
            f"{adapter_directory} is an adapter. Check base_model_name_or_path in its {ADAPTER_CONFIG}. {error}"
        ) from None
    return base_directory


def _has_unmerged_adapter(directory: Path) -> bool:
    """Return whether `directory` holds, beside a model's weights, an adapter that those weights do not include.

    Raises `UserError` if comparing the weights with the adapter's base model does not decide that.
    """
    if not (directory / ADAPTER_CONFIG).is_file():
        return False
    try:
        _check_adapter_files(directory)
        base_directory = _fetch_base_directory(directory, weights=True)
        if base_directory.samefile(directory):
            return True
        checkpoints.count_parameters(base_directory, "its base model")
        # This import loads torch.
        from parapo.sources.weights import is_adapter_merged

        return not is_adapter_merged(directory, base_directory)
    except UserError as error:
        raise UserError(
            f"{directory} holds both weights and an adapter, and whether the adapter is merged is unknown. If it is, "
            f"move {ADAPTER_CONFIG} out of the directory. Otherwise set its base_model_name_or_path to "
            f"{directory.absolute()}. {error}"
        ) from None
