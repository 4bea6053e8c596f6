"""Unlearning, training on paraphrases, and precomputed pairs."""

from pathlib import Path

import pytest
import torch
from parapo.artifacts import files
from parapo.commands.smoke_project import load_texts
from parapo.errors import UserError
from parapo.training.train import build_trainer
from support import assert_close, write_jsonl
from training_support import compute_target_logp, retrain_on_two_processes
from transformers import AutoModelForCausalLM

LOG_PATH = "work/training/parapo.parquet"
PAIRS_PATH = "work/pairs/mined/pairs.parquet"


def configure_unlearning(project, **run):
    write_jsonl(project.directory / "retain.jsonl", [{"text": text} for text in load_texts()[-2:]])
    defaults = {"pairs": None, "objective": "npo_klr", "forget": "heldout", "retain": "retain", "chunk_tokens": 32}
    return project.edit(corpora={"retain": {"files": ["retain.jsonl"]}}, runs={"parapo": defaults | run})


def import_pairs(project, rows, **settings):
    """Run the ready_pairs stage on `rows`, and return its (original, paraphrase) pairs."""
    write_jsonl(Path("ready.jsonl"), rows)
    pair_set = {"corpus": None, "paraphraser": None, "data": {"files": ["ready.jsonl"]}} | settings
    files.remove_path(Path("work"))
    project.edit(pairs={"mined": pair_set}, mining={"keep": 100}).build("pairs")
    return {(row["rejected"], row["chosen"]) for row in project.read_rows(PAIRS_PATH)}


def build_conversation_row(system, chosen, rejected):
    return {
        side: [{"role": "system", "content": system}, {"role": "assistant", "content": text}]
        for side, text in (("chosen", chosen), ("rejected", rejected))
    }


@pytest.fixture
def text_pairs(prompt_encoder):
    """(original, paraphrase) pairs, whose originals have one length in tokens and whose paraphrases vary."""
    return [
        (prompt_encoder.decode(prompt_encoder.encode(text)[:40]), " ".join(text.split()[::-1][: 5 + index]))
        for index, text in enumerate(load_texts()[:30])
    ]


@pytest.mark.parametrize(("objective", "lora"), [("ga_klr", None), ("npo_klr", None), ("npo_klr", {"rank": 4})])
def test_one_step_lowers_forget_set_logp(project, objective, lora):
    configure_unlearning(project, objective=objective, lora=lora, epochs=1, batch_size=64).build("table1")
    (log,) = project.read_rows(LOG_PATH)
    assert (log["learning_rate"], log["kl"]) == (1e-3, pytest.approx(0, abs=1e-6))
    assert log["loss"] == pytest.approx(13.863 if objective == "npo_klr" else -log["nll"], abs=1e-3)
    cells = {cell["metric"]: cell for cell in project.read_rows("results/table1.parquet")[3:]}
    assert cells["perplexity"]["delta"] > 0
    assert "in the forget set" in cells["heldout"]["note"]
    assert not {job.rule for job in project.build().list_jobs()} & {"scan", "paraphrase", "reference"}


def test_forget_set_is_complete_and_retain_set_is_cycled(project, prompt_encoder):
    configure_unlearning(project, forget="text").build("mixtures")
    rows = project.read_rows(project.build_task("forget_set").outputs[0])
    assert prompt_encoder.decode([token for row in rows for token in row["rejected_ids"]]) == "".join(load_texts())
    retain_chunks = [
        ids[start : start + 32]
        for ids in prompt_encoder.encode_batch(load_texts()[-2:])
        for start in range(0, len(ids), 32)
    ]
    assert [row["chosen_ids"] for row in rows] == (retain_chunks * len(rows))[: len(rows)]


def test_unlearning_has_constant_rate_and_matches_on_two_processes(project):
    configure_unlearning(project, epochs=1, batch_size=7, micro_batch_size=2).build("models")
    log = project.read_rows(LOG_PATH)
    weights = project.load_weights()
    assert {row["learning_rate"] for row in log} == {1e-3}
    assert log[-1]["kl"] > 0
    retrain_on_two_processes(project)
    assert_close(project.read_rows(LOG_PATH), log)
    torch.testing.assert_close(project.load_weights(), weights, atol=5e-4, rtol=0)


def test_sft_on_pairs_is_next_token_loss_on_chosen_texts(built_project):
    task = built_project.edit(runs={"parapo": {"objective": "sft", "batch_size": 16, "epochs": 1}}).build_task("train")
    trainer = build_trainer(task, built_project.directory / "out")
    model = AutoModelForCausalLM.from_pretrained("model")
    rows = built_project.read_rows(task.get_input("mixture"))
    losses = [
        -compute_target_logp(model, row["context_ids"], row["chosen_ids"]) / len(row["chosen_ids"]) for row in rows
    ]
    expected = pytest.approx(sum(losses) / 16, abs=1e-4)
    assert (
        sum(trainer.compute_loss(trainer.model, batch).item() for batch in trainer.get_train_dataloader()) == expected
    )
    assert "reference" not in task.inputs
    built_project.execute(task)
    assert built_project.read_summary(LOG_PATH)["nll"] == expected


def test_imported_pairs_reject_original_in_every_layout(project, text_pairs):
    rows = [{"chosen": paraphrase, "rejected": original} for original, paraphrase in text_pairs]
    assert import_pairs(project, rows) == set(text_pairs)
    rows = [{"chosen": original, "rejected": paraphrase} for original, paraphrase in text_pairs]
    assert import_pairs(project, rows) == set(text_pairs)
    assert project.read_summary(PAIRS_PATH)["original_column"] == "chosen"
    rows = [build_conversation_row("Copying: No", paraphrase, original) for original, paraphrase in text_pairs[:15]]
    rows += [build_conversation_row("Copying: Yes", original, paraphrase) for original, paraphrase in text_pairs[15:]]
    assert import_pairs(project, rows) == set(text_pairs)
    project.edit(training={"steps": 2}).build()
    assert not {job.rule for job in project.list_jobs()} & {"scan", "paraphrase", "pick"}


def test_ambiguous_original_column_must_be_configured(project, text_pairs):
    rows = [{"chosen": text, "rejected": text.upper()} for _, text in text_pairs]
    with pytest.raises(UserError, match="cannot tell which column"):
        import_pairs(project, rows)
    assert import_pairs(project, rows, original="chosen") == {(text, text.upper()) for _, text in text_pairs}


def test_imported_pairs_that_overlap_excluded_benchmark_are_dropped(project, text_pairs):
    project.edit(mining={"exclude": ["heldout"]})
    pairs = import_pairs(project, [{"chosen": paraphrase, "rejected": original} for original, paraphrase in text_pairs])
    held_out_texts = tuple(row["text"] for row in project.read_rows("work/items/heldout.parquet"))
    assert 0 < len(pairs) < len(text_pairs)
    assert not [original for original, _ in pairs if original.startswith(held_out_texts)]
