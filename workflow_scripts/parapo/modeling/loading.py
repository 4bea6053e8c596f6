"""Load model weights, and select their device and dtype."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.activations import NewGELUActivation
from transformers.quantizers import AutoHfQuantizer

from parapo.errors import UserError

# transformers has no argument that stops it from applying an adapter found beside the weights, which may include it.
_NO_ADAPTER_SUBFOLDER = ".no-adapter"
LOGP_FLOOR = -80.0
"""A lower bound for log-probs. Smaller ones add nothing to a sum and make `exp` slow. Its square is finite."""


def get_device() -> str:
    """Return "cuda" if a GPU is available, otherwise "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def resolve_dtype(precision: str) -> torch.dtype:
    """Return the dtype for a `precision` setting: a dtype's name, "auto" or "fastest".

    "auto" is bfloat16 on a GPU that supports it natively, and "fastest" on such a CPU too. Otherwise both are float32,
    because emulated bfloat16 is several times slower.
    """
    if precision not in ("auto", "fastest"):
        return getattr(torch, precision)
    if get_device() == "cuda":
        use_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        use_bfloat16 = precision == "fastest" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if use_bfloat16 else torch.float32


def get_gpu_memory(gpu: torch.device) -> tuple[int, int]:
    """Return the bytes that this process can still allocate on `gpu`, and the GPU's total bytes."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(gpu)
    stats = torch.cuda.memory_stats_as_nested_dict(gpu)
    cached_bytes = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return free_bytes + cached_bytes, total_bytes


def count_block_rows(logits: torch.Tensor) -> int:
    """Return how many rows of `logits` [tokens, vocab] to process at once: they fit a CPU's cache or saturate a GPU."""
    return max(1, (2**19 if logits.is_cpu else 2**25) // logits.shape[-1])


def pad_rows(rows: Sequence[Sequence[int]], side: Literal["left", "right"] = "right", value: int = 0) -> torch.Tensor:
    """Return `rows` as an int64 tensor [len(rows), longest row], padded with `value` on `side`."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_side=side, padding_value=value)


def load_model(
    directory: Path,
    dtype: torch.dtype | Literal["auto"],
    *,
    move_to_device: bool = True,
    gpu_index: int | None = None,
    auto_class: type[AutoModelForCausalLM] = AutoModelForCausalLM,
) -> PreTrainedModel:
    """Load a model in eval mode from safetensors, without running code from the model or the Hub.

    With `move_to_device` and a GPU, the model goes on GPU `gpu_index`, or by default across all GPUs. An adapter in
    `directory` is not applied.
    """
    if not any(directory.glob("*.safetensors")):
        raise UserError(
            f"{directory} has no safetensors weights. If it is a run whose weights were deleted, "
            "delete the whole directory to train the run again."
        )
    # cuDNN's attention builds a plan for each new shape, which takes as long as several steps of an 8B model.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device_map = "auto" if gpu_index is None else gpu_index
    try:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        _check_quantizer(config)
        if auto_class is AutoModelForCausalLM:
            auto_class = select_auto_class(config)
        model, loading_info = auto_class.from_pretrained(
            directory,
            dtype=dtype,
            device_map=device_map if move_to_device and get_device() == "cuda" else None,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,
            adapter_kwargs={"subfolder": _NO_ADAPTER_SUBFOLDER},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except torch.OutOfMemoryError:
        raise
    except (ImportError, OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load {directory}: {str(error).strip().partition(chr(10))[0]}") from None
    if mismatches := sorted(loading_info["mismatched_keys"]):
        key, stored_shape, expected_shape = mismatches[0]
        raise UserError(
            f"{directory} stores {key} with shape {list(stored_shape)}, but its config.json implies "
            f"{list(expected_shape)}. Use the config.json that was saved with the weights."
        )
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
        raise UserError(
            f"{directory} lacks {len(missing_keys)} of the model's weights, such as {missing_keys[0]}. "
            "Use a complete checkpoint."
        )
    # This computes the same function in one kernel instead of eight.
    replace_layers(model, NewGELUActivation, lambda _: torch.nn.GELU(approximate="tanh"))
    return model.eval()


def select_auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM]:
    """Return the class that loads a text generator: the vision-language class if there is no causal LM class."""
    is_vision_language = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if is_vision_language and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _check_quantizer(config: PreTrainedConfig) -> None:
    """Raise `UserError` if the model is quantized with a method that is unknown, or whose package is missing."""
    parts = (config, config.get_text_config())
    if not (quantization := next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)):
        return
    method = quantization.get("quant_method", "bitsandbytes" if "load_in_8bit" in quantization else "an unnamed method")
    try:
        # For an unknown method, `from_pretrained` only warns, and then reads the quantized values as plain weights.
        AutoHfQuantizer.from_config(quantization, pre_quantized=True).validate_environment(
            device_map=None, weights_only=True
        )
    except (ImportError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{config.name_or_path} is quantized with {method}, which cannot be loaded here. Install the package that "
            f"is named next, or give the unquantized model. {' '.join(str(error).split())[:400]}"
        ) from None


def load_resident_model(directory: Path, dtype: torch.dtype | Literal["auto"]) -> PreTrainedModel:
    """Load a model with no offloaded weights, so that they can be modified: on the GPUs if it fits, else on the CPU."""
    model = load_model(directory, dtype)
    if any(weight.is_meta for weight in model.parameters()):
        return load_model(directory, dtype, move_to_device=False)
    return model


def replace_layers(
    model: torch.nn.Module, layer_type: type, build_replacement: Callable[[torch.nn.Module], torch.nn.Module]
) -> None:
    """Replace each submodule of `model` whose type is exactly `layer_type` with `build_replacement(submodule)`."""
    for name, layer in list(model.named_modules()):
        if type(layer) is layer_type:
            model.set_submodule(name, build_replacement(layer))
