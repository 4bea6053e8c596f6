"""Prepacked linear layers for bfloat16 on a CPU. `torch.nn.Linear` reorders its weight for oneDNN at every call."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from parapo.modeling.attention import LLAMA_MODEL_TYPES
from parapo.modeling.loading import replace_layers

_BATCH_SIZE_HINT = 128
# These architectures only call their linear layers, and never read a layer's `weight`.
_SUPPORTED_MODEL_TYPES = ("gpt_neo", "gpt_neox", *LLAMA_MODEL_TYPES)


class PackedLinear(torch.nn.Module):
    """An inference-only linear layer in oneDNN's weight layout. `activation` is oneDNN's (name, scalars, algorithm)."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        """Copy the weight of `linear` into oneDNN's packed layout, and share its bias."""
        super().__init__()
        # These are the operators that torch.compile uses for frozen weights.
        self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _BATCH_SIZE_HINT)
        self.bias = linear.bias
        self.activation = ("none", list[float](), "")

    def transform_weight(self, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Replace the weight [out_features, in_features] with `transform` of it."""
        weight = transform(self._packed_weight.to_dense())
        self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        """Return the activated output [..., out_features] for `states` [..., in_features]."""
        return torch.ops.mkldnn._linear_pointwise(states, self._packed_weight, self.bias, *self.activation)


def pack_linear_layers(model: PreTrainedModel) -> None:
    """Prepack the linear layers of `model` in place, if it is a supported bfloat16 model on a CPU with AVX512-BF16."""
    has_custom_layers = hasattr(model, "peft_config") or hasattr(model.config, "quantization_config")
    if model.config.model_type not in _SUPPORTED_MODEL_TYPES or has_custom_layers:
        return
    if model.device.type != "cpu" or model.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        return
    replace_layers(model, torch.nn.Linear, PackedLinear)
    # An activation that is fused into the preceding matmul costs no extra time.
    for layer in list(model.modules()):
        if hasattr(layer, "c_fc") and getattr(layer.act, "approximate", None) == "tanh":
            layer.c_fc.activation = ("gelu", [], "tanh")
            layer.act = torch.nn.Identity()
        elif hasattr(layer, "gate_proj") and model.config.hidden_act == "silu":
            layer.gate_proj.activation = ("swish", [], "")
            layer.act_fn = torch.nn.Identity()
