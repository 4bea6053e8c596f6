"""Replacement attention and RMSNorm layers, for cases in which transformers' kernels are several times slower."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, rms_norm, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention
from transformers.models.llama.modeling_llama import LlamaRMSNorm

LLAMA_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
"""The values of `config.model_type` whose layers have Llama's structure."""
_CPU_ATTENTION_NAME = "parapo_cpu"


def _is_transposed(keys: Tensor) -> bool:
    """Return whether `keys` is a view of a `PreallocatedLayer` buffer that was created with `transpose_keys`."""
    return keys.stride(-1) > 1


def _attend_single_token(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return the attention output for `query`, both [batch, heads, 1, head_dim], from a cache with transposed keys.

    `keys` and `values` are [batch, kv_heads, length, head_dim]. In this layout both products are weighted sums of
    stored rows, which a CPU's embedding kernel computes at memory speed. For one query, matmul takes five times longer.
    """
    batch_size, head_count, _, head_dim = query.shape
    _, kv_head_count, length, _ = keys.shape
    capacity = keys.stride(-1)
    kv_indices = (torch.arange(batch_size * head_count, dtype=torch.int32) // (head_count // kv_head_count))[:, None]

    def sum_weighted_rows(buffer: Tensor, row_count: int, column_count: int, weights: Tensor) -> Tensor:
        """View `buffer` as one [row_count, column_count] matrix a key-value head, and sum each head's weighted rows."""
        table = buffer.as_strided((batch_size * kv_head_count * row_count, column_count), (column_count, 1))
        indices = kv_indices * row_count + torch.arange(weights.shape[-1], dtype=torch.int32)
        sums = embedding_bag(indices, table, per_sample_weights=weights.reshape(indices.shape), mode="sum")
        return sums.view(batch_size, head_count, 1, column_count)

    scores = sum_weighted_rows(keys, head_dim, capacity, query.to(keys.dtype) * scale)[..., :length]
    if mask is not None and mask.dtype == torch.bool:
        scores.masked_fill_(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores.add_(mask)
    return sum_weighted_rows(values, capacity, values.shape[-1], scores.softmax(-1).to(values.dtype))


def _attend_on_cpu(
    module: torch.nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    **options: object,
) -> tuple[Tensor, None]:
    """Implement transformers' `AttentionInterface`: `_attend_single_token` for transposed keys, otherwise SDPA."""
    if _is_transposed(keys):
        return _attend_single_token(query, keys, values, mask, scaling).transpose(1, 2), None
    return sdpa_attention_forward(module, query, keys, values, mask, scaling=scaling, **options)


class _NeoAttention(GPTNeoSelfAttention):
    """GPT-Neo's attention, which does not scale its scores, without casting all cached keys to float32 at each step."""

    def _attn(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None
    ) -> tuple[Tensor, None]:
        query_count = query.shape[-2]
        key_count = key.shape[-2]
        padding_mask = query.new_zeros(()) if attention_mask is None else attention_mask
        mask = torch.where(self.bias[:, :, key_count - query_count : key_count, :key_count], padding_mask, -torch.inf)
        mask = mask.clamp(min=torch.finfo(query.dtype).min / 2).to(query.dtype)
        if _is_transposed(key):
            return _attend_single_token(query, key, value, mask, 1.0), None
        # This kernel accumulates in float32, as the original layer does.
        return scaled_dot_product_attention(query, key, value, mask, scale=1.0), None


class _FusedRMSNorm(LlamaRMSNorm):
    """RMSNorm in one GPU kernel instead of eight."""

    def forward(self, states: Tensor) -> Tensor:
        """Return the normalized `states` [..., hidden] in the dtype of the layer's weight."""
        # Autocast would return float32, which every following matmul would have to cast back.
        with torch.autocast(states.device.type, enabled=False):
            return rms_norm(states.to(self.weight.dtype), states.shape[-1:], self.weight, self.variance_epsilon)


def fuse_norms(model: PreTrainedModel) -> None:
    """Switch each RMSNorm layer of `model`, whose type is in `LLAMA_MODEL_TYPES`, to the fused kernel in place."""
    for layer in model.modules():
        if type(layer).__name__.lower() == f"{model.config.model_type}rmsnorm":
            layer.__class__ = _FusedRMSNorm


def optimize_llama_layers(model: PreTrainedModel) -> None:
    """Fuse the norms of a Llama-like `model` in place if a GPU is available. This is valid for training too."""
    # `model.device` is not tested, because DeepSpeed moves a model to its GPU only later.
    if model.config.model_type in LLAMA_MODEL_TYPES and torch.cuda.is_available():
        fuse_norms(model)


def optimize_for_inference(model: PreTrainedModel) -> None:
    """Install, in place, the faster attention and norm layers that apply to the type and device of `model`."""
    for layer in model.modules():
        if type(layer) is GPTNeoSelfAttention:
            layer.__class__ = _NeoAttention
    optimize_llama_layers(model)
    if model.config.model_type in LLAMA_MODEL_TYPES and model.device.type == "cpu":
        AttentionInterface.register(_CPU_ATTENTION_NAME, _attend_on_cpu)
        AttentionMaskInterface.register(_CPU_ATTENTION_NAME, sdpa_mask)
        model.config._attn_implementation = _CPU_ATTENTION_NAME


def uses_transposed_keys(model: PreTrainedModel) -> bool:
    """Return whether the attention that `optimize_for_inference` installs in `model` reads transposed cached keys."""
    return model.device.type == "cpu" and model.config.model_type in ("gpt_neo", *LLAMA_MODEL_TYPES)
