"""Rounding a loaded model to 4 bits, against a slow reference."""

import copy

import pytest
import torch
from parapo.auditing import quantization
from parapo.auditing.quantization import round_model, round_weight
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.modeling.loading import load_model
from peft import LoraConfig, get_peft_model
from tiny_models import build_model

SEQUENCES = [([1, 2, 3], [4, 5, 6, 7])]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(quantization, "GROUP_SIZE", 12)


def round_slowly(rows):
    """Return each value of `rows` as the closest of the 16 levels of its group of 12."""
    result = []
    for row in rows:
        groups = [row[start : start + 12] for start in range(0, len(row), 12)]
        result.append([])
        for group in groups:
            levels = [min(group) + step * (max(group) - min(group)) / 15 for step in range(16)]
            result[-1] += [min(levels, key=lambda level: abs(level - value)) for value in group]
    return torch.tensor(result)


def test_rounding_equals_the_slow_reference():
    weight = torch.randn(6, 29, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    weight[1, :12] = 0.5
    torch.testing.assert_close(round_weight(weight), round_slowly(weight.tolist()))


@pytest.mark.parametrize(
    ("model_type", "transposed_name"), [("llama", "none"), ("gpt2", ".c_"), ("mixtral", "none"), ("gpt_oss", "experts")]
)
def test_every_projection_is_rounded_along_its_inputs(model_type, transposed_name):
    model = build_model(model_type)
    original = copy.deepcopy(model.state_dict())
    round_model(model)
    for name, weight in model.state_dict().items():
        expected = original[name]
        if any(part in name for part in ("_proj", ".c_")) and "bias" not in name:
            expected = round_weight(expected.mT).mT if transposed_name in name else round_weight(expected)
            assert not torch.equal(expected, original[name])
        assert torch.equal(weight, expected), name


def test_an_adapter_is_merged_before_rounding():
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(build_model("llama"), config).eval()
    merged = copy.deepcopy(adapted).merge_and_unload()
    engines = [TransformersEngine(model, [0], None) for model in (adapted.get_base_model(), merged)]
    unrounded = engines[0].score_targets(SEQUENCES)
    for engine in engines:
        round_model(engine.model)
    assert engines[0].score_targets(SEQUENCES) == pytest.approx(engines[1].score_targets(SEQUENCES))
    assert engines[0].score_targets(SEQUENCES) != pytest.approx(unrounded)


def test_packed_layers_are_rounded_and_the_checkpoint_is_unchanged(tmp_path):
    build_model("llama").to(torch.bfloat16).save_pretrained(tmp_path)
    content = (tmp_path / "model.safetensors").read_bytes()
    engine = TransformersEngine(load_model(tmp_path, torch.bfloat16), [0], None)
    unrounded = engine.score_targets(SEQUENCES)
    round_model(engine.model)
    reference = load_model(tmp_path, torch.bfloat16)
    round_model(reference)
    assert engine.score_targets(SEQUENCES) == TransformersEngine(reference, [0], None).score_targets(SEQUENCES)
    assert engine.score_targets(SEQUENCES) != unrounded
    assert (tmp_path / "model.safetensors").read_bytes() == content
