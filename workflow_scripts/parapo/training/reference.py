"""The reference stage: the base model's log-probabilities, shared by every run on one training set."""

from functools import cache

import torch
from transformers import PreTrainedModel

from parapo.artifacts import files
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.pairs import count_pair_tokens
from parapo.artifacts.rows.training import ReferenceRow
from parapo.artifacts.task import Task, batch_by_count
from parapo.decoding.engine import get_chunk_size
from parapo.modeling import loading
from parapo.sources.resolution import get_model_directory
from parapo.stage_settings.training import ReferenceSettings
from parapo.training.logprobs import TokenBatch, TrainingRow, collate_rows, compute_sequence_logps, enable_scoring
from parapo.training.schedule import get_micro_batch_size


def compute_reference_logps(task: Task[ReferenceSettings]) -> None:
    """Write the `model` input's log-probabilities of both sequences of each row in the `mixture` input."""
    bf16 = loading.resolve_dtype(task.settings.precision.precision) == torch.bfloat16

    @cache
    def load_reference_model() -> PreTrainedModel:
        """Load the task's `model` input with frozen weights and with scoring enabled."""
        # The weights keep their saved dtype, under autocast. Training differs only if it upcasts bfloat16 weights to
        # float32, and then only by rounding.
        model = loading.load_model(get_model_directory(task, "model"), "auto" if bf16 else torch.float32)
        enable_scoring(model.requires_grad_(False))
        return model

    @torch.no_grad()
    def score_rows(rows: list[TrainingRow]) -> list[ReferenceRow]:
        """Return the reference model's summed log-probs of the chosen and rejected side of each of `rows`."""
        model = load_reference_model()
        batch_size = get_micro_batch_size(task.runtime.execution, list(map(count_pair_tokens, rows)))
        logps = []
        for batch in map(collate_rows, batch_by_count(rows, batch_size)):
            tokens = TokenBatch(input_ids=batch["input_ids"].to(model.device), labels=batch["labels"].to(model.device))
            with torch.autocast(loading.get_device(), torch.bfloat16, enabled=bf16):
                logps += compute_sequence_logps(model, tokens).view(-1, 2).tolist()
        return [
            {"id": row["id"], "chosen_logp": chosen_logp, "rejected_logp": rejected_logp}
            for row, (chosen_logp, rejected_logp) in zip(rows, logps, strict=True)
        ]

    rows = sorted(files.read_rows(task.get_input("mixture"), TrainingRow), key=count_pair_tokens)
    reference_rows = map_resumable(
        task, rows, score_rows, ReferenceRow, chunk_size=get_chunk_size(task.runtime), unit="pairs", total=len(rows)
    )
    task.write_rows(ReferenceRow, reference_rows, {})
