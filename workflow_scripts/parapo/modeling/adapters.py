"""Attach a LoRA adapter to its base model, and merge it without changing the logits."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, PreTrainedModel

from parapo.errors import UserError
from parapo.modeling import loading
from parapo.modeling.tokenization import get_tokenizer_directory

if TYPE_CHECKING:
    from peft import PeftModel

_WEIGHTS_FILE = "adapter_model.safetensors"


def load_adapted_model(
    base_directory: Path, adapter_directory: Path, dtype: torch.dtype, *, move_to_device: bool = True
) -> "PeftModel":
    """Load the base model in the class that the adapter was trained on, and attach the adapter unmerged."""
    is_multimodal = any(".language_model." in key for key in load_file(adapter_directory / _WEIGHTS_FILE))
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model = loading.load_model(base_directory, dtype, move_to_device=move_to_device, auto_class=auto_class)
    min_token_count = 0
    if get_tokenizer_directory(base_directory, adapter_directory) != base_directory:
        base_count, adapter_count = (
            len(AutoTokenizer.from_pretrained(directory, trust_remote_code=False))
            for directory in (base_directory, adapter_directory)
        )
        min_token_count = adapter_count if adapter_count > base_count else 0
    return attach_adapter(model, adapter_directory, min_token_count)


def attach_adapter(model: PreTrainedModel, adapter_directory: Path, min_token_count: int = 0) -> "PeftModel":
    """Attach an adapter to `model`'s layers in place. Raises `UserError` unless all of its tensors are loaded.

    `min_token_count` is the size of a tokenizer to which the adapter added tokens.
    """
    from peft import PeftModel

    try:
        _prepare_embeddings(model, adapter_directory, min_token_count)
        with warnings.catch_warnings():
            # These concern merging into tied weights, which `merge_adapter` handles.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            # PEFT also saves copies of embeddings, and reports those as unexpected keys.
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
            warnings.filterwarnings("error", "Found (missing adapter keys|unexpected adapter keys.*lora_)")
            peft_model = PeftModel.from_pretrained(model, adapter_directory, torch_device="cpu")
        config = peft_model.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError("prompt-learning and activated LoRA adapters are not supported")
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, LookupError, TypeError, UserWarning) as error:
        raise UserError(
            f"{adapter_directory} is not a complete LoRA adapter for its base model: {str(error)[:300]}"
        ) from None
    return peft_model.eval()


@torch.no_grad()
def _prepare_embeddings(model: PreTrainedModel, adapter_directory: Path, min_token_count: int) -> None:
    """Give `model`'s embeddings the vocabulary size and the tying with which the adapter was trained."""
    tensors = load_file(adapter_directory / _WEIGHTS_FILE)
    names_by_layer = {layer: name for name, layer in model.named_modules()}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    stored_count = len(layers[1].weight)
    token_count = None
    saved_matrices = []
    for layer in layers:
        prefix = f".{names_by_layer[layer].rpartition('.')[2]}."
        for key, tensor in tensors.items():
            suffix = key.partition(prefix)[2]
            if suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
                saved_matrices.append(tensor)
            if suffix.endswith(("weight", "lora_embedding_A")) and "lora_A" not in suffix:
                row_count = tensor.shape[1 if suffix == "lora_embedding_A" else 0]
                token_count = stored_count + row_count - len(layer.weight)
    config = json.loads((adapter_directory / "adapter_config.json").read_bytes())
    indices = config.get("trainable_token_indices") or config.get("token_indices") or []
    if isinstance(indices, dict):
        indices = [index for layer_indices in indices.values() for index in layer_indices]
    token_count = token_count or max(stored_count, min_token_count, max(indices, default=0) + 1)
    if token_count != stored_count:
        model.resize_token_embeddings(token_count, mean_resizing=False)
        # An adapter may omit the rows of added tokens, and random rows would make the logits irreproducible.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[stored_count:] = layer.weight[:stored_count].mean(0)
    if len(saved_matrices) == 2 and not torch.equal(*saved_matrices):
        _untie_head(model.get_output_embeddings(), model.get_input_embeddings().weight)


def _untie_head(head: torch.nn.Module, embeddings: torch.Tensor) -> None:
    """Give each layer in `head` whose weight is `embeddings` its own copy."""
    for layer in head.modules():
        if any(name == "weight" and weight is embeddings for name, weight in layer.named_parameters(recurse=False)):
            layer.weight = torch.nn.Parameter(embeddings.detach().clone(), requires_grad=False)


def merge_adapter(peft_model: "PeftModel") -> PreTrainedModel:
    """Return the base model, modified in place, with the adapter merged into its weights.

    Tied embeddings stay tied only if the adapter changes both matrices equally. Merging into 16-bit weights loses part
    of the adapter to rounding.
    """
    # Merging into a shared matrix would apply the head's update to the input embeddings too, and vice versa.
    embeddings = peft_model.get_input_embeddings()
    for weight in list(embeddings.parameters()):
        _untie_head(peft_model.get_output_embeddings(), weight)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        model = peft_model.merge_and_unload()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embeddings.weight.device == head.weight.device and torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
    return model.eval()
