"""List and validate the files of a model directory, without loading the model."""

import json
import math
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from parapo.artifacts.files import JsonObject
from parapo.errors import UserError

TOKENIZER_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
# A tokenizer is built from these only if it has no tokenizer.json.
VOCABULARY_FILES = ["tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"]
AUXILIARY_FILES = [
    "*processor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer.model*",
    "sp*iece*.model",
    "*.tiktoken",
    "tekken.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "*processing_*.py",
    "LICEN[CS]E*",
    "NOTICE*",
    "USE_POLICY*",
]
"""Files that an exported model keeps for other programs. Unlisted files may hold training text, and are not copied."""
SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors", SHARD_INDEX]
_LFS_POINTER_PREFIX = b"version https://git-lfs"
_REMEDY = "Copy or download the model again."


def list_model_files(directory: Path, patterns: list[str]) -> list[Path]:
    """Return the files in a model directory that match `patterns`. Raises `UserError` if it holds no model."""
    if not directory.exists():
        raise UserError(f"The model {directory} does not exist. Give the path of a model directory.")
    if not directory.is_dir():
        raise UserError(f"The model {directory} is a file. Give a directory with config.json and safetensors weights.")
    if not (directory / "config.json").is_file():
        if (directory / ADAPTER_CONFIG).is_file():
            raise UserError(
                f"The model {directory} is an adapter. `parapo init` merges an adapter into its base model."
            )
        missing_name = ADAPTER_CONFIG if (directory / ADAPTER_WEIGHTS).is_file() else "config.json"
        raise UserError(f"The model {directory} has no {missing_name}. Give a directory that `save_pretrained` wrote.")
    paths = sorted(file for file in directory.iterdir() if any(fnmatch(file.name, pattern) for pattern in patterns))
    for path in paths:
        _check_exists(path)
    return paths


def find_files(directory: Path, patterns: list[str]) -> dict[str, Path]:
    """Return the files under `directory` that match the globs `patterns`, by relative path."""
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    return {str(path.relative_to(directory)): path for path in paths}


def _check_exists(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is {'a broken link' if path.is_symlink() else 'missing'}. {_REMEDY}")


def _check_has_content(path: Path) -> None:
    """Raise `UserError` if `path` is missing, unreadable, empty or a Git LFS pointer."""
    _check_exists(path)
    try:
        with path.open("rb") as file:
            prefix = file.read(len(_LFS_POINTER_PREFIX))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if prefix == _LFS_POINTER_PREFIX:
        raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    if not prefix:
        raise UserError(f"{path} is empty. {_REMEDY}")


def read_json_file(path: Path) -> JsonObject:
    """Return the object in one of a model's JSON files. Raises `UserError` if the file is missing or damaged."""
    _check_has_content(path)
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. {_REMEDY}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object. {_REMEDY}")
    return content


def check_tokenizer(directory: Path, name: str, config_directory: Path | None = None) -> None:
    """Raise `UserError` unless the config and tokenizer files of the model `name` are complete.

    transformers builds a tokenizer from an incomplete set without an error, and its token ids are then wrong. For an
    adapter's tokenizer, `config_directory` is the base model's directory.
    """
    config_directory = config_directory or directory
    list_model_files(config_directory, [])
    config = read_json_file(config_directory / "config.json")
    names = TOKENIZER_FILES + ([] if (directory / "tokenizer.json").exists() else VOCABULARY_FILES)
    file_names = {path.name for path in directory.iterdir() if path.name in names}
    for file_name in sorted(file_names):
        (read_json_file if file_name.endswith(".json") else _check_has_content)(directory / file_name)
    if not file_names & {"tokenizer.json", "tokenizer.model", "vocab.txt"}:
        if not file_names & {"vocab.json", "merges.txt"}:
            raise UserError(f"{name} has no tokenizer files. Add its tokenizer.json, or name another model.")
        _check_exists(directory / "vocab.json")
        _check_exists(directory / "merges.txt")
    # GPT-2's tokenizer predates this file, and is fully defined without it.
    if config.get("model_type") != "gpt2" and not config.get("tokenizer_class"):
        _check_exists(directory / "tokenizer_config.json")


def list_shards(directory: Path) -> list[Path]:
    """Return the weight files that transformers loads. Raises `UserError` if there are none, or no valid index."""
    file_names = [path.name for path in list_model_files(directory, WEIGHT_FILES)]
    if "model.safetensors" in file_names:
        return [directory / "model.safetensors"]
    if not file_names:
        raise UserError(
            f"{directory} has no safetensors weights: model.safetensors is missing. Pickled weights can run code when "
            "loaded, so they are never read. If you trust them, load the model yourself and call `save_pretrained`."
        )
    weight_map = read_json_file(directory / SHARD_INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"{directory / SHARD_INDEX} is damaged: it has no weight_map. {_REMEDY}")
    return [directory / file_name for file_name in sorted(set(map(str, weight_map.values())))]


def count_elements_by_dtype(paths: list[Path]) -> Counter[str]:
    """Return the number of floating-point elements of each safetensors dtype, such as "BF16", in the files `paths`.

    Only the headers are read. Raises `UserError` if a file is missing or truncated.
    """
    from safetensors import SafetensorError, safe_open

    element_counts: Counter[str] = Counter()
    for path in paths:
        _check_has_content(path)
        try:
            with safe_open(path, "numpy") as file:
                for tensor in map(file.get_slice, file.keys()):
                    if "F" in tensor.get_dtype():
                        element_counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is truncated or damaged: {error}. {_REMEDY}") from None
    return element_counts


def count_parameters(directory: Path, name: str) -> int:
    """Return the number of floating-point parameters of the model `name`, reading only the safetensors headers.

    Raises `UserError` if a weight file is missing or truncated.
    """
    try:
        return count_elements_by_dtype(list_shards(directory)).total()
    except UserError as error:
        raise UserError(f"Cannot read the weights of {name}. {error}") from None


def check_unquantized(directory: Path) -> None:
    """Raise `UserError` if the model is quantized, since its weights can then be neither trained nor merged into."""
    config = read_json_file(directory / "config.json")
    if any(section.get("quantization_config") for section in (config, config.get("text_config") or {})):
        raise UserError(
            f"{directory / 'config.json'} has a quantization_config. A quantized model can be audited, but not "
            "trained. Give the unquantized model, or name it in an adapter's base_model_name_or_path."
        )
