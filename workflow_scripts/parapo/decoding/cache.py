"""A preallocated key-value cache. `DynamicCache` copies its whole contents at every token."""

from collections import Counter

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from parapo.modeling.architectures import has_fast_path
from parapo.modeling.attention import uses_transposed_keys
from parapo.modeling.loading import get_gpu_memory
from parapo.modeling.stepping import GenerationState


class PreallocatedLayer(DynamicLayer):
    """One layer's keys and values, as views of buffers [batch, kv_heads, capacity, head_dim].

    With `transpose_keys`, the key buffer is float32 with its last two dimensions swapped in memory. That layout
    supports only single-token steps after the prompt.
    """

    def __init__(self, capacity: int, transpose_keys: bool) -> None:
        """Create an empty cache layer for `capacity` tokens. Its buffers are allocated on first use."""
        super().__init__()
        self.capacity = capacity
        self._transpose_keys = transpose_keys
        self._buffers: list[Tensor] = []
        self._write_position: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """Append `keys` and `values` [batch, kv_heads, tokens, head_dim], and return all cached keys and values."""
        if self._write_position is not None:
            for buffer, states in zip(self._buffers, (keys, values), strict=True):
                buffer.index_copy_(2, self._write_position, states.to(buffer.dtype))
            return self.keys, self.values
        cached_length = self.get_seq_length()
        self.write_rows(slice(None), len(keys), cached_length + keys.shape[2], keys, values)
        return (self.keys, self.values) if cached_length else (keys, values)

    def write_rows(self, rows: slice | list[int], batch_size: int, end: int, keys: Tensor, values: Tensor) -> None:
        """Write `keys` and `values` [rows, kv_heads, tokens, head_dim] to `rows`, ending at position `end`.

        The first call allocates the buffers for `batch_size` rows.
        """
        if not self._buffers:
            self.lazy_initialization(keys, values)
            self._buffers = [
                states.new_zeros((batch_size, states.shape[1], self.capacity, states.shape[3]))
                for states in (keys, values)
            ]
            if self._transpose_keys:
                self._buffers[0] = keys.new_zeros(self._buffers[0].mT.shape, dtype=torch.float32).mT
        for buffer, states in zip(self._buffers, (keys, values), strict=True):
            buffer[rows, :, end - states.shape[2] : end] = states.to(buffer.dtype)
        self._set_length(end)

    def freeze_shape(self, write_position: Tensor, length: int) -> None:
        """Make `update` write at `write_position` [1] and always return `length` positions, as a CUDA graph needs."""
        self._write_position = write_position
        self._set_length(length)

    def reorder_cache(self, row_indices: Tensor) -> None:
        """Keep only the rows `row_indices`, in that order."""
        keys, values = self._buffers
        row_indices = row_indices.to(keys.device)
        keys = keys.mT.index_select(0, row_indices).mT if self._transpose_keys else keys[row_indices]
        self._buffers = [keys, values[row_indices]]
        self._set_length(self.get_seq_length())

    def _set_length(self, length: int) -> None:
        """Set `keys` and `values` to views [batch, heads, length, head_dim] of the buffers."""
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def create_cache(model: PreTrainedModel, capacity: int) -> Cache:
    """Return a cache of `capacity` tokens a row, for one prompt pass followed by single-token steps.

    Only full-attention layers are preallocated. Others, such as sliding windows, keep transformers' layer type. A
    model without a fast path creates its own cache.
    """
    if not has_fast_path(model):
        return GenerationState(model)
    cache = DynamicCache(config=model.config)
    transpose_keys = uses_transposed_keys(model)
    cache.layers = [
        PreallocatedLayer(capacity, transpose_keys) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
    return cache


@torch.inference_mode()
def estimate_cache_capacity(model: PreTrainedModel) -> int:
    """Return how many cached tokens fit in a third of the free memory of each GPU. Prefill can use another third.

    The count is rounded down to three significant bits, so that small changes in free memory rarely change the
    batches, which could flip a near tie between tokens.
    """
    cache = DynamicCache(config=model.config)
    model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device), cache=cache, use_cache=True)
    bytes_per_token = Counter[torch.device]()
    for layer in cache.layers:
        bytes_per_token[layer.keys.device] += layer.keys.nbytes + layer.values.nbytes
    token_count = max(8, min(get_gpu_memory(gpu)[0] // 3 // size for gpu, size in bytes_per_token.items()))
    granularity = 1 << (token_count.bit_length() - 3)
    return token_count // granularity * granularity
