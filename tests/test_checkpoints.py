"""Exports keep everything that the input had, merges keep the logits, and incomplete checkpoints are named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from parapo.commands.merging import write_merged_model
from parapo.errors import UserError
from parapo.modeling import adapters, loading
from parapo.sources import checkpoints, models, weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SHAPE = SHAPE | {"vocab_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
VISION_SHAPE = SHAPE | {"image_size": 16, "patch_size": 8}
CONFIG_VALUES = {
    "llama": TEXT_SHAPE,
    "mixtral": TEXT_SHAPE | {"num_local_experts": 2},
    "gpt2": {"vocab_size": 48, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "gemma3": {"text_config": TEXT_SHAPE, "vision_config": VISION_SHAPE, "mm_tokens_per_image": 4},
    "llama4": {
        "text_config": TEXT_SHAPE | {"intermediate_size_mlp": 16, "num_local_experts": 2},
        "vision_config": VISION_SHAPE | {"projector_input_dim": 8, "projector_output_dim": 8, "vision_output_dim": 8},
    },
    "qwen3_5": {
        "text_config": TEXT_SHAPE | {"layer_types": ["full_attention"], "head_dim": 32},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
    },
}
BASE, ADAPTER, OUTPUT = Path("base"), Path("adapter"), Path("output")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def get_auto_class(model_type):
    return AutoModelForImageTextToText if "vision_config" in CONFIG_VALUES[model_type] else AutoModelForCausalLM


def save_base_model(model_type="llama", dtype=torch.float32, max_shard_size="1GB", **config_values):
    """Save a random model in `BASE`, and return it as loaded from there in float32."""
    config = AutoConfig.for_model(model_type, **CONFIG_VALUES[model_type] | config_values)
    config.get_text_config().tie_word_embeddings = config.tie_word_embeddings
    auto_class = get_auto_class(model_type)
    auto_class.from_config(config, dtype=dtype).save_pretrained(BASE, max_shard_size=max_shard_size)
    return auto_class.from_pretrained(BASE.absolute(), dtype=torch.float32)


def save_adapter(model, update_scale=0.1, save_embedding_layers="auto", **lora_values):
    """Save an adapter with random updates for `model` in `ADAPTER`, and return the adapted model."""
    adapted_model = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | lora_values)).eval()
    for parameter in adapted_model.parameters():
        if parameter.requires_grad:
            parameter.data += update_scale * torch.randn_like(parameter)
    adapted_model.save_pretrained(ADAPTER, save_embedding_layers=save_embedding_layers)
    return adapted_model


def read_tensors(directory):
    return {key: tensor for shard in directory.glob("model*.safetensors") for key, tensor in load_file(shard).items()}


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_same_logits(actual_model, expected_model):
    input_ids = torch.arange(expected_model.config.get_text_config().vocab_size)[None]
    actual, expected = (model(input_ids=input_ids).logits for model in (actual_model, expected_model))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", CONFIG_VALUES)
def test_export_keeps_the_architecture_dtypes_and_unloaded_tensors(model_type):
    save_base_model(model_type, torch.float16)
    stored = read_tensors(BASE) | {"mtp.weight": torch.rand(2)}
    # GPT-2's published checkpoints have no prefix.
    stored = {key.removeprefix("transformer."): tensor for key, tensor in stored.items()}
    save_file(stored, BASE / "model.safetensors")
    model = loading.load_model(BASE, torch.float16, move_to_device=False)
    for parameter in model.parameters():
        parameter.data += 1
    weights.save_model(model, OUTPUT, BASE)
    exported = read_tensors(OUTPUT)
    assert {key: tensor.dtype for key, tensor in exported.items()} == {
        key: tensor.dtype for key, tensor in stored.items()
    }
    assert torch.equal(exported["mtp.weight"], stored["mtp.weight"])
    assert json.loads((OUTPUT / "config.json").read_text()) == json.loads((BASE / "config.json").read_text())
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(OUTPUT).state_dict(), model.state_dict())


def test_export_keeps_shards_and_auxiliary_files_but_no_training_files():
    model = save_base_model("gemma3", max_shard_size="10KB")
    (BASE / "additional_chat_templates").mkdir()
    kept_names = {"preprocessor_config.json", "chat_template.json", "LICENSE", "additional_chat_templates/tool.jinja"}
    omitted_names = {"train.jsonl", "adapter_config.json", "pytorch_model.bin"}
    for name in kept_names | omitted_names:
        (BASE / name).write_text("{}")
    weights.save_model(model, OUTPUT, BASE, torch.bfloat16)
    base_names, output_names = ({str(path.relative_to(root)) for path in root.rglob("*")} for root in (BASE, OUTPUT))
    assert output_names == base_names - omitted_names
    exported_model = AutoModelForImageTextToText.from_pretrained(OUTPUT)
    torch.testing.assert_close(exported_model.state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize(("save_dtype", "expected"), [("auto", torch.float32), ("float16", torch.float16)])
def test_trained_model_has_the_input_dtype_unless_save_dtype_is_set(built_project, save_dtype, expected):
    built_project.execute(built_project.edit(training={"save_dtype": save_dtype, "steps": 1}).build_task("train"))
    assert {tensor.dtype for tensor in built_project.load_weights().values()} == {expected}


@pytest.mark.parametrize(
    ("model_type", "added_token_count", "lora_values", "stays_tied"),
    [
        ("llama", 0, {}, True),
        ("llama", 0, {"target_modules": ["lm_head"]}, False),
        ("llama", 2, {"target_modules": ["embed_tokens"]}, False),
        ("llama", 0, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("llama", 2, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ("llama", 0, {"modules_to_save": ["embed_tokens"]}, False),
        ("llama", 2, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("llama", 2, {"trainable_token_indices": [48, 49]}, True),
        ("llama", 2, {"trainable_token_indices": {"embed_tokens": [48, 49]}, "save_embedding_layers": False}, True),
        ("llama", -2, {"use_dora": True}, True),
        ("gpt2", 2, {"target_modules": ["c_attn", "lm_head"]}, False),
        ("gemma3", 2, {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}, False),
        ("qwen3_5", 0, {"target_modules": ["q_proj", "qkv"]}, True),
    ],
)
def test_merging_keeps_the_logits(model_type, added_token_count, lora_values, stays_tied):
    model = save_base_model(model_type, tie_word_embeddings=True)
    model.resize_token_embeddings(48 + added_token_count, mean_resizing=False)
    adapted_model = save_adapter(model, **lora_values)
    assert_same_logits(adapters.load_adapted_model(BASE, ADAPTER, torch.float32).get_base_model(), adapted_model)
    write_merged_model(BASE, ADAPTER, OUTPUT)
    merged_model = get_auto_class(model_type).from_pretrained(OUTPUT)
    assert_same_logits(merged_model, adapted_model)
    assert merged_model.config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize(("update_scale", "expected_dtype"), [(0.1, torch.bfloat16), (1e-4, torch.float32)])
def test_merged_model_keeps_bfloat16_unless_rounding_loses_the_adapter(update_scale, expected_dtype):
    save_adapter(save_base_model(dtype=torch.bfloat16), update_scale, target_modules="all-linear")
    write_merged_model(BASE, ADAPTER, OUTPUT)
    assert AutoModelForCausalLM.from_pretrained(OUTPUT).dtype == weights.read_stored_dtype(OUTPUT) == expected_dtype


def test_added_tokens_without_saved_embeddings_get_the_mean_row(model_directory):
    shutil.copytree(model_directory, BASE)
    model = AutoModelForCausalLM.from_pretrained(BASE.absolute())
    save_adapter(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(["<note>"])
    tokenizer.save_pretrained(ADAPTER)
    write_merged_model(BASE, ADAPTER, OUTPUT)
    assert len(transformers.AutoTokenizer.from_pretrained(OUTPUT)) == len(tokenizer)
    rows = AutoModelForCausalLM.from_pretrained(OUTPUT).get_input_embeddings().weight
    torch.testing.assert_close(rows[len(tokenizer) - 1], model.get_input_embeddings().weight.mean(0))
    (ADAPTER / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        models.resolve_model_inputs(str(ADAPTER))


def test_merge_that_changes_the_logits_is_not_saved(monkeypatch):
    save_adapter(save_base_model(), target_modules="all-linear")
    monkeypatch.setattr(adapters, "merge_adapter", lambda peft_model: peft_model.unload())
    with pytest.raises(UserError, match="changes the logits"):
        write_merged_model(BASE, ADAPTER, OUTPUT)
    assert not OUTPUT.exists()


def test_adapter_tensor_that_matches_no_layer_is_an_error():
    save_adapter(save_base_model(), target_modules=["q_proj", "v_proj"])
    update_json(ADAPTER / "adapter_config.json", target_modules=["q_proj"])
    with pytest.raises(UserError, match="v_proj"):
        adapters.load_adapted_model(BASE, ADAPTER, torch.float32)


@pytest.mark.parametrize("stored_weights", ["merged", "base_copy", "base", "unrelated"])
def test_adapter_beside_weights_is_applied_exactly_once(stored_weights, prompt_encoder):
    expected_model = save_adapter(save_base_model()).merge_and_unload()
    directory = BASE if stored_weights == "base" else shutil.copytree(BASE, OUTPUT)
    shutil.copytree(ADAPTER, directory, dirs_exist_ok=True)
    prompt_encoder.tokenizer.save_pretrained(directory)
    if stored_weights == "unrelated":
        transformers.LlamaForCausalLM(expected_model.config).save_pretrained(directory)
        with pytest.raises(UserError, match="whether the adapter is merged is unknown"):
            models.resolve_model_inputs(str(directory))
    elif stored_weights == "merged":
        expected_model.save_pretrained(directory)
        assert models.resolve_model_inputs(str(directory)) == {"model": [directory]}
        assert_same_logits(loading.load_model(directory, torch.float32), expected_model)
    else:
        assert models.resolve_model_inputs(str(directory)) == {"model": [directory], "adapter": [directory]}
        assert_same_logits(adapters.load_adapted_model(directory, directory, torch.float32), expected_model)
        with pytest.raises(UserError, match="not merged"):
            models.resolve_model_directory(str(directory), weights=True)


@pytest.mark.parametrize("damage", ["missing", "truncated", "empty", "lfs_pointer", "broken_link"])
def test_incomplete_checkpoint_error_names_the_file(damage, prompt_encoder):
    save_adapter(save_base_model(max_shard_size="4KB"))
    prompt_encoder.tokenizer.save_pretrained(BASE)
    names = ["config.json", "tokenizer.json", "tokenizer_config.json", checkpoints.SHARD_INDEX]
    paths = [checkpoints.list_shards(BASE)[1], *(BASE / name for name in names)]
    for path in paths + [ADAPTER / name for name in checkpoints.ADAPTER_FILES]:
        content = path.read_bytes()
        path.unlink()
        damaged = {
            "truncated": content[:-9],
            "empty": b"",
            "lfs_pointer": b"version https://git-lfs.github.com/spec/v1",
        }
        if damage in damaged:
            path.write_bytes(damaged[damage])
        elif damage == "broken_link":
            path.symlink_to("deleted")
        with pytest.raises(UserError, match=path.name + (".*Git LFS" if damage == "lfs_pointer" else "")):
            models.resolve_model_inputs(str(path.parent))
        path.unlink(missing_ok=True)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("config_values", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "pip install.*bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "pip install"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "pip install gptqmodel"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "pip install compressed-tensors"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quantized with exl2"),
        ({"vocab_size": 50}, r"shape \[48, 16\].*config.json"),
        ({"num_hidden_layers": 2}, "lacks 9 of the model's weights"),
        ({"model_type": "t5"}, "Cannot load"),
    ],
)
def test_unloadable_checkpoint_is_a_user_error(config_values, message):
    save_base_model()
    update_json(BASE / "config.json", **config_values)
    with pytest.raises(UserError, match=message):
        loading.load_model(BASE, torch.float32)
