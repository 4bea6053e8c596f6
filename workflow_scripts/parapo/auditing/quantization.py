"""Round a loaded model's weights to 4 bits, as round-to-nearest quantization does. The dtype does not change."""

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from parapo.decoding.packing import PackedLinear
from parapo.errors import UserError

GROUP_SIZE = 128
"""This many consecutive input weights of one output share a scale and an offset, as in GPTQ and AWQ checkpoints."""
_MAX_LEVEL = 2**4 - 1


def round_weight(weight: Tensor) -> Tensor:
    """Return `weight` [..., inputs] with each value at the nearest of 16 even levels across its group's range."""
    rounded = torch.empty_like(weight)
    for group, target in zip(weight.split(GROUP_SIZE, -1), rounded.split(GROUP_SIZE, -1), strict=True):
        values = group.float()
        low, high = values.aminmax(dim=-1, keepdim=True)
        scale = ((high - low) / _MAX_LEVEL).clamp(min=torch.finfo(torch.float32).tiny)
        target.copy_(((values - low) / scale).round() * scale + low)
    return rounded


def is_quantized(model: PreTrainedModel) -> bool:
    """Return whether `model`, or a model that it fuses, was loaded from a quantized checkpoint."""
    return any(getattr(layer, "is_quantized", False) is True for layer in model.modules())


@torch.no_grad()
def round_model(model: PreTrainedModel) -> None:
    """Round, in place, the linear layers and fused experts of `model`, after merging any adapter into them.

    The embeddings and the output head keep their precision, as they do in common 4-bit formats.
    """
    if any(weight.is_meta for weight in model.parameters()):
        raise UserError("--stress cannot round a model that is offloaded from the GPUs. Audit it with more GPU memory.")
    submodels = [layer for layer in model.modules() if isinstance(layer, PreTrainedModel)]
    heads = filter(None, (submodel.get_output_embeddings() for submodel in submodels))
    head_layers = {layer for head in heads for layer in head.modules()}
    layers = [layer for layer in model.modules() if layer not in head_layers]
    for layer in layers:
        # An embedding's adapter stays unmerged, because the head may share the matrix.
        if hasattr(layer, "merge") and not isinstance(layer.get_base_layer(), torch.nn.Embedding):
            layer.merge()
    for layer in layers:
        if isinstance(layer, PackedLinear):
            layer.transform_weight(round_weight)
        for matrix in _list_matrices(layer):
            matrix.copy_(round_weight(matrix))


def _list_matrices(layer: torch.nn.Module) -> list[Tensor]:
    """Return a view [outputs, inputs] of each weight matrix that `layer` itself holds."""
    if isinstance(layer, torch.nn.Linear):
        return [layer.weight]
    if isinstance(layer, Conv1D):
        return [layer.weight.T]
    name = type(layer).__name__
    if "Experts" not in name:
        return []
    is_transposed = getattr(layer, "is_transposed", name == "Llama4TextExperts")
    stacks = (weight for weight in layer.parameters(recurse=False) if weight.ndim == 3)
    return [matrix.T if is_transposed else matrix for stack in stacks for matrix in stack]
