"""The architectures that take the fast path: padded batches, our key-value cache and a fused output head.

Every other model runs through transformers' own code, and generates only in batches that need no padding.
"""

from transformers import PreTrainedModel

from parapo.modeling.rope import is_length_dependent

FAST_MODEL_TYPES = (
    "bloom",
    "cohere",
    "cohere2",
    "deepseek_v3",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gemma4_text",
    "glm4",
    "gpt2",
    "gpt_bigcode",
    "gpt_neo",
    "gpt_neox",
    "gpt_oss",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmo3",
    "olmoe",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "smollm3",
    "stablelm",
    "starcoder2",
)
"""Values of `config.model_type`. tests/test_architectures.py compares each with plain transformers."""
_UNBATCHED_MODEL_TYPES = ("rwkv",)
"""In transformers, a single-token step of these architectures mixes the states of a batch's rows."""


def has_fast_path(model: PreTrainedModel) -> bool:
    """Return whether `model` is in `FAST_MODEL_TYPES`, with RoPE frequencies that do not depend on the length."""
    return model.config.model_type in FAST_MODEL_TYPES and not any(map(is_length_dependent, model.modules()))


def can_decode_batches(model: PreTrainedModel) -> bool:
    """Return whether `model`, and each model inside it, decodes the rows of an unpadded batch independently."""
    models = (layer for layer in model.modules() if isinstance(layer, PreTrainedModel))
    return all(inner_model.config.model_type not in _UNBATCHED_MODEL_TYPES for inner_model in models)
