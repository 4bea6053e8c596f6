"""Per-row frequencies for LongRoPE and dynamic RoPE.

transformers selects their frequencies by the longest row of a batch, and dynamic RoPE also keeps those of an earlier,
longer batch. A row's logits would then depend on the other rows.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

_RotaryOutput: TypeAlias = Tensor | tuple[Tensor, ...]
"""Complex rotations, or cosines and sines, each [batch or 1, tokens, ...]."""


def is_length_dependent(layer: nn.Module) -> bool:
    """Return whether `layer` is a rotary embedding whose frequencies depend on the sequence length."""
    rope_type = vars(layer).get("rope_type") or ""
    rope_types = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any("dynamic" in name or name == "longrope" for name in rope_types)


def use_row_frequencies(lengths: Sequence[int]) -> RemovableHandle:
    """Return a context in which row i of a right-padded batch has the RoPE frequencies for `lengths[i]` tokens.

    The context applies to every model, because training has only the `forward` function of its reference model.
    """
    return register_module_forward_hook(partial(_embed_rows, lengths), with_kwargs=True)


def _embed_rows(
    lengths: Sequence[int], layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], _: object
) -> _RotaryOutput | None:
    """Return the output of a length-dependent `layer`, recomputed for each row. Return None for any other layer."""
    if not is_length_dependent(layer):
        return None
    call = inspect.signature(layer.forward).bind(*args, **kwargs)
    position_ids = call.arguments["position_ids"]

    def embed_positions(length: int) -> _RotaryOutput:
        """Return the layer's rotary embeddings with the position ids clamped to a sequence of `length` tokens."""
        call.arguments["position_ids"] = position_ids.clamp(max=length - 1)
        return layer.forward(*call.args, **call.kwargs)

    # A short input resets dynamic RoPE, which then grows to each length in ascending order.
    embed_positions(1)
    outputs = {length: embed_positions(length) for length in sorted(set(lengths))}
    if len(outputs) == 1:
        return outputs[lengths[0]]
    row_outputs = [outputs[length] for length in lengths]
    if isinstance(row_outputs[0], Tensor):
        return _stack_rows(row_outputs)
    return tuple(map(_stack_rows, zip(*row_outputs, strict=True)))


def _stack_rows(batches: Sequence[Tensor]) -> Tensor:
    """Return a batch whose row i is row i of `batches[i]`. A batch of one row is broadcast."""
    return torch.stack([batch[index % len(batch)] for index, batch in enumerate(batches)])
