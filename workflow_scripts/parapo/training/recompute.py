"""Recompute only the activations that do not fit in GPU memory. Recomputing all makes a LoRA step 50% slower."""

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from parapo.modeling import loading

_RESERVED_MEMORY_FRACTION = 0.15
"""The fraction of GPU memory that is reserved for the output head, other libraries and fragmentation."""
_BACKWARD_TENSOR_COUNT = 80
"""The backward pass through a recomputed layer holds about this many tensors of the size of the layer's input."""


def enable_adaptive_checkpointing(model: PreTrainedModel, *, reserve_logits: bool) -> None:
    """Make each layer of `model` use activation checkpointing only if free GPU memory is low when it is reached.

    Checkpointing must already be enabled. `reserve_logits` also reserves memory for the logits of a KL divergence.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    # A KL divergence holds the logits of two models and a copy of each, at two bytes a value.
    logit_bytes_per_token = 8 * model.config.get_text_config().vocab_size if reserve_logits else 0

    def set_checkpointing(layer: GradientCheckpointingLayer, args: tuple[Tensor, ...]) -> None:
        """Enable gradient checkpointing for `layer` only if the free GPU memory is too small for the backward pass.

        `args[0]` is the layer's hidden states [batch, tokens, hidden].
        """
        states = args[0]
        free_bytes, total_bytes = loading.get_gpu_memory(states.device)
        activation_bytes = states.nbytes * (len(layers) + _BACKWARD_TENSOR_COUNT)
        logit_bytes = logit_bytes_per_token * states.shape[:-1].numel()
        required_bytes = _RESERVED_MEMORY_FRACTION * total_bytes + gradient_bytes + activation_bytes + logit_bytes
        layer.gradient_checkpointing = free_bytes < required_bytes

    for layer in layers:
        layer.register_forward_pre_hook(set_checkpointing)
