"""Tiny random models of any architecture, with weights large enough that every input token changes the output."""

import torch
import transformers

VOCAB_SIZE = 100
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "sliding_window": 6,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_OPTIONS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere2": _SLIDING,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 4,
        "v_head_dim": 6,
    },
    "falcon": {"alibi": True},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _SLIDING | {"query_pre_attn_scalar": 8},
    "gemma4_text": _SLIDING | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "granite": {"logits_scaling": 2.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"intermediate_size_mlp": 48, "attention_chunk_size": 7},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "olmo3": _SLIDING,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "qwen2": _SLIDING | {"use_sliding_window": True},
    "qwen3_5_moe_text": _LINEAR_ATTENTION,
    "qwen3_5_text": _LINEAR_ATTENTION,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 6, "logits_soft_cap": 5.0},
}


def build_config(model_type, **overrides):
    """Return a tiny config of `model_type`, with those of `_SIZES` that its config class has."""
    if model_type == "gemma3":
        vision_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        return transformers.Gemma3Config(
            text_config=build_config("gemma3_text", **overrides), vision_config=vision_config, tie_word_embeddings=False
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    field_names = {*config_class.__dataclass_fields__, *config_class.attribute_map}
    options = {name: value for name, value in _SIZES.items() if name in field_names}
    options |= _OPTIONS.get(model_type, {}) | overrides
    return config_class(**{config_class.attribute_map.get(name, name): value for name, value in options.items()})


@torch.no_grad()
def randomize_weights(model):
    """Give each matrix unit gain, and make biases nonzero, since zero biases would hide errors in padding."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "A_log" not in name:
            weight.normal_(std=1.5 * weight.shape[-1] ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def build_model(model_type, seed=0, **overrides):
    """Return a random float32 model in eval mode. `overrides` replaces fields of its config."""
    torch.manual_seed(seed)
    return randomize_weights(
        transformers.AutoModelForCausalLM.from_config(build_config(model_type, **overrides))
    ).eval()
