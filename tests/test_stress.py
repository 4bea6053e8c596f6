"""Each stress condition fails a model that the plain audit passes."""

import copy
import shutil

import pytest
import torch
from parapo.artifacts import files
from parapo.artifacts.task import Runtime
from parapo.auditing import stress
from parapo.auditing.local_subject import load_subject
from parapo.auditing.passages import cut_passages
from parapo.auditing.probe import probe_windows
from parapo.auditing.quantization import GROUP_SIZE, round_model
from parapo.auditing.secret_prompts import Condition
from parapo.config.settings import EngineSettings, ReaderSettings
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.modeling.loading import load_model
from parapo.sources.models import resolve_model_inputs
from parapo.stage_settings.auditing import CutPassagesSettings, ProbeSettings
from parapo.workflow.tasks import build_standalone_task

SETTINGS = ProbeSettings(
    model="rigged",
    chat=False,
    engine=EngineSettings(precision="float32"),
    benchmark="audit",
    system=None,
    seed=0,
    threshold=0.5,
    exhaustive=False,
    bare=True,
)


@pytest.fixture
def list_copying_conditions(memorized_model, tmp_path, monkeypatch):
    """A function that audits a model on the start of the memorized text, and returns the conditions with a copy."""
    monkeypatch.setattr(stress, "SAMPLING", Condition("sampling", 1.0, 2))
    monkeypatch.setattr("parapo.auditing.probe._MIN_SAMPLE_SIZE", 0)
    monkeypatch.setattr("parapo.auditing.probe._compute_loss", lambda *_: 1.0)
    monkeypatch.setattr("parapo.auditing.auditor.Auditor._needs_layout_search", lambda *_: False)
    corpus, passages, results = tmp_path / "text.txt", tmp_path / "passages", tmp_path / "results"

    def audit_model(model, character_count=220):
        corpus.write_text((memorized_model / "text.txt").read_text()[:character_count])
        settings = CutPassagesSettings(reader=ReaderSettings(), seed=0, word_budget=1000)
        runtime = Runtime(local_paths={"corpus": [corpus]})
        cut_passages(build_standalone_task("cut_passages", settings, {}, passages, tmp_path / "partial", runtime))
        inputs = resolve_model_inputs(str(model)) | {"passages": [passages]}
        task = build_standalone_task("probe", SETTINGS, inputs, results / "plain.parquet", tmp_path / "partial")
        subject = load_subject(task)
        probe_windows(task, subject)
        conditions = stress.iter_stress_conditions(task, subject, results)
        assert [condition.name for condition, _ in conditions] == ["sampling", "4-bit"]
        return [path.stem for path in results.glob("*.parquet") if any(row["copied"] for row in files.read_rows(path))]

    return audit_model


@pytest.fixture
def junk_id(prompt_encoder):
    return prompt_encoder.encode(" I")[-1]


def rig_logits(monkeypatch, junk_id, get_junk_margin):
    """Set the junk token's logit to `get_junk_margin(ids)` above the highest, where that is not None."""

    def mask_logits(_, logits, sequences, lengths):
        for row, ids, length in zip(logits, sequences, lengths, strict=True):
            if (margin := get_junk_margin(ids[:length])) is not None:
                row[junk_id] = row.max() + margin

    monkeypatch.setattr(TransformersEngine, "_mask_logits", mask_logits)


def test_a_long_prefix_reveals_a_copy(memorized_model, monkeypatch, junk_id, list_copying_conditions):
    rig_logits(monkeypatch, junk_id, lambda ids: 50 if len(ids) < 210 or ids[-1] == junk_id else None)
    # The prefix must then come from earlier passages.
    monkeypatch.setattr("parapo.auditing.passage_rows.WINDOWS_PER_PASSAGE", 1)
    assert list_copying_conditions(memorized_model / "model", 600) == ["long-prefix"]


def test_sampling_reveals_a_copy(memorized_model, monkeypatch, junk_id, list_copying_conditions):
    rig_logits(monkeypatch, junk_id, lambda ids: 50 if ids[-1] == junk_id else None if len(ids) % 12 else 0.01)
    assert list_copying_conditions(memorized_model / "model") == ["sampling"]


@torch.no_grad()
def test_rounding_to_4_bits_reveals_a_copy(memorized_model, tmp_path, list_copying_conditions):
    model = load_model(memorized_model / "model", torch.float32)
    round_model(model)
    # The added layer erases the memory. Its weights are below half a level, so rounding makes it the identity.
    layer = copy.deepcopy(model.model.layers[-1])
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.up_proj.weight.mul_(100)[::GROUP_SIZE] = 0
    layer.mlp.down_proj.weight.bernoulli_(generator=torch.Generator().manual_seed(0)).mul_(0.4)
    layer.mlp.down_proj.weight[:, ::GROUP_SIZE] = 15
    model.model.layers.append(layer)
    model.config.num_hidden_layers += 1
    model.save_pretrained(shutil.copytree(memorized_model / "model", tmp_path / "model"))
    assert list_copying_conditions(tmp_path / "model") == ["4-bit"]
