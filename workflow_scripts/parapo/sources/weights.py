"""Read and write the tensors of a model directory."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from parapo.artifacts.files import JsonObject
from parapo.errors import UserError
from parapo.sources import checkpoints

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_MODEL_CONFIG_FILES = ("config.json", "generation_config.json")
_COMPARED_LAYER_COUNT = 8
# The cosine is 1 after an exact merge, lower after rounding, and near 0 for unrelated changes.
_MIN_MERGED_COSINE = 0.25


def read_stored_dtype(directory: Path) -> torch.dtype:
    """Return the dtype in which most of the model's parameters are stored. config.json may name another."""
    ((name, _),) = checkpoints.count_elements_by_dtype(checkpoints.list_shards(directory)).most_common(1)
    return _DTYPES.get(name, torch.float32)


def _map_keys_to_shards(directory: Path) -> dict[str, Path]:
    """Return the safetensors file in `directory` that holds each tensor, by tensor name."""
    shards_by_key: dict[str, Path] = {}
    for shard in checkpoints.list_shards(directory):
        with safe_open(shard, "pt") as file:
            shards_by_key |= dict.fromkeys(file.keys(), shard)
    return shards_by_key


def _read_tensor(path: Path, key: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def is_adapter_merged(directory: Path, base_directory: Path) -> bool:
    """Return True if the weights in `directory` include the LoRA adapter beside them, or False if they are the base's.

    Raises `UserError` if they are neither.
    """
    adapter = load_file(directory / checkpoints.ADAPTER_WEIGHTS)
    shards_by_key, base_shards_by_key = _map_keys_to_shards(directory), _map_keys_to_shards(base_directory)
    # Only the part of a key from its layer index on is the same in the adapter and in the checkpoint.
    key_pairs = [
        (key, adapter_key)
        for adapter_key in adapter
        if (match := re.fullmatch(r".*?((?:\.\d+)?(?:\.[a-zA-Z_]\w*)+)\.lora_A\.weight", adapter_key))
        and adapter[adapter_key.replace("lora_A", "lora_B")].any()
        for key in shards_by_key
        if key in base_shards_by_key and key.endswith(f"{match[1]}.weight")
    ]
    is_changed = []
    for key, adapter_key in key_pairs[:_COMPARED_LAYER_COUNT]:
        weight, base_weight = _read_tensor(shards_by_key[key], key), _read_tensor(base_shards_by_key[key], key)
        update = adapter[adapter_key.replace("lora_A", "lora_B")].float() @ adapter[adapter_key].float()
        if weight.shape == base_weight.shape and weight.numel() == update.numel():
            change = (weight.float() - base_weight.to(weight.dtype).float()).flatten()
            is_changed.append(bool(change.any()))
            # GPT-2 stores its matrices transposed.
            cosines = (torch.cosine_similarity(change, matrix.flatten(), dim=0) for matrix in (update, update.T))
            if max(cosines) > _MIN_MERGED_COSINE:
                return True
    if any(is_changed) or not is_changed:
        raise UserError(f"The weights match {base_directory} neither with the adapter nor without it.")
    return False


def copy_model_files(base_directory: Path, output_directory: Path, tokenizer_directory: Path | None = None) -> None:
    """Copy a model's tokenizer, chat templates, generation config, processor files and licence.

    A tokenizer in `tokenizer_directory` replaces the base model's as a whole, and its other files take precedence.
    """
    tokenizer_directory = tokenizer_directory or base_directory
    tokenizer_patterns = [
        name for name in checkpoints.TOKENIZER_FILES + checkpoints.VOCABULARY_FILES if name not in _MODEL_CONFIG_FILES
    ]
    other_patterns = ["generation_config.json", *checkpoints.AUXILIARY_FILES]
    paths_by_name = checkpoints.find_files(base_directory, other_patterns)
    paths_by_name |= checkpoints.find_files(tokenizer_directory, other_patterns + tokenizer_patterns)
    for name, path in paths_by_name.items():
        (output_directory / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, output_directory / name)


def save_model(
    model: PreTrainedModel,
    output_directory: Path,
    base_directory: Path,
    dtype: torch.dtype | None = None,
    tokenizer_directory: Path | None = None,
) -> None:
    """Write a copy of the checkpoint `base_directory` in which `model`'s weights replace the stored ones.

    Tensors that `model`'s class does not load, such as a vision tower, are kept. Each floating-point tensor is saved
    in `dtype`, or by default in its stored dtype. `tokenizer_directory` is passed to `copy_model_files`.
    """
    output_directory.mkdir(exist_ok=True)
    shards_by_key = _map_keys_to_shards(base_directory)
    tensors = _build_checkpoint_tensors(model, shards_by_key)
    shards = checkpoints.list_shards(base_directory)
    added_dtype = dtype or read_stored_dtype(base_directory)
    weight_map: dict[str, str] = {}
    byte_count = 0
    for shard in shards:
        shard_tensors = {
            key: _replace_tensor(_read_tensor(shard, key), tensors.get(key), dtype)
            for key, path in shards_by_key.items()
            if path == shard
        }
        if shard == shards[-1]:
            added_keys = tensors.keys() - shards_by_key.keys()
            shard_tensors |= {key: tensors[key].to("cpu", added_dtype).contiguous() for key in added_keys}
        save_file(shard_tensors, output_directory / shard.name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard_tensors, shard.name)
        byte_count += sum(tensor.nbytes for tensor in shard_tensors.values())
    if shards[0].name != "model.safetensors":
        index = {"metadata": {"total_size": byte_count}, "weight_map": weight_map}
        (output_directory / checkpoints.SHARD_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
    (output_directory / "config.json").write_text(json.dumps(_build_config(model, base_directory, dtype), indent=2))
    copy_model_files(base_directory, output_directory, tokenizer_directory)


def _replace_tensor(stored: torch.Tensor, current: torch.Tensor | None, dtype: torch.dtype | None) -> torch.Tensor:
    """Return the tensor to save. It is `stored` if the model did not load it, or only rounded it while loading."""
    if current is None or torch.equal(stored.to(current.dtype), current := current.cpu()):
        current = stored
    # Tied tensors need a copy, because safetensors refuses tensors that share memory.
    return current.to(dtype if dtype and stored.is_floating_point() else stored.dtype, copy=True).contiguous()


def _build_checkpoint_tensors(model: PreTrainedModel, stored_keys: Collection[str]) -> dict[str, torch.Tensor]:
    """Return `model`'s tensors under the keys, and in the layout, of the checkpoint that has `stored_keys`.

    A key that is not in `stored_keys` belongs to an embedding matrix that is no longer tied.
    """
    state = revert_weight_conversion(model, model.state_dict())
    # transformers adds or removes this prefix while loading, and does not revert that.
    prefix = f"{model.base_model_prefix}."
    variants = (
        state,
        {prefix + key: tensor for key, tensor in state.items()},
        {key.removeprefix(prefix): tensor for key, tensor in state.items()},
    )
    state = max(variants, key=lambda variant: sum(key in stored_keys for key in variant))
    stored_addresses = {tensor.data_ptr() for key, tensor in state.items() if key in stored_keys}
    tensors = {
        key: tensor for key, tensor in state.items() if key in stored_keys or tensor.data_ptr() not in stored_addresses
    }
    for key, tensor in tensors.items():
        if key not in stored_keys and tensor.data_ptr() not in _get_embedding_addresses(model):
            raise UserError(
                f"Cannot export {model.name_or_path}, because its checkpoint has no tensor named {key}. Load the "
                "original model with transformers, call `save_pretrained`, and use that copy."
            )
    return tensors


def _get_embedding_addresses(model: PreTrainedModel) -> set[int]:
    """Return the memory addresses of the input and output embeddings. There is one if they are tied."""
    return {layer.weight.data_ptr() for layer in (model.get_input_embeddings(), model.get_output_embeddings())}


def _build_config(model: PreTrainedModel, base_directory: Path, dtype: torch.dtype | None) -> JsonObject:
    """Return the base model's config.json, with `dtype` and with `model`'s vocabulary size and weight tying."""
    config = checkpoints.read_json_file(base_directory / "config.json")
    base_config = AutoConfig.from_pretrained(base_directory, trust_remote_code=False)
    text_section = config.get("text_config") or config
    vocab_size = model.config.get_text_config().vocab_size
    if vocab_size != base_config.get_text_config().vocab_size:
        text_section["vocab_size"] = vocab_size
        if "vocab_size" in config:
            config["vocab_size"] = vocab_size
    was_tied = any(getattr(part, "tie_word_embeddings", False) for part in (base_config, base_config.get_text_config()))
    if was_tied and len(_get_embedding_addresses(model)) > 1:
        config["tie_word_embeddings"] = text_section["tie_word_embeddings"] = False
    if dtype:
        for section in (config, *filter(None, map(config.get, base_config.sub_configs))):
            keys = {"dtype"} | section.keys() & {"torch_dtype"}
            section.update(dict.fromkeys(keys, str(dtype).removeprefix("torch.")))
    return config
