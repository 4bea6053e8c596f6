"""Measure a model that is still being trained on the development benchmarks of `training.budget`."""

import math
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedModel

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import PromptRow
from parapo.artifacts.task import Task, log
from parapo.config.kinds import KINDS
from parapo.config.settings import ScoringSettings
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.errors import UserError
from parapo.evaluation.generate import answer_prompts
from parapo.evaluation.score import score_generation
from parapo.stage_settings.training import TrainSettings

_MAX_EXPONENT = 700
"""`math.exp` overflows above about 709."""


def compute_budget_metrics(
    task: Task[TrainSettings], model: PreTrainedModel, benchmark_names: Sequence[str]
) -> dict[str, float]:
    """Return each benchmark's default measure for `model`, from the prompts in the `budget` input.

    A rate is a fraction, not a percentage. All values are NaN if the model's weights are broken.
    """
    encoder = load_prompt_encoder(task)
    engine = TransformersEngine(model, encoder.stop_ids, task.runtime.batching.batch_tokens)
    scoring = task.settings.scoring or ScoringSettings()
    results = {}
    for name in benchmark_names:
        kind = KINDS[task.settings.benchmark_kinds.get(name, "perplexity")]
        measure = kind.default_measure
        prompts = [row for row in files.stream_rows(task.inputs["budget"], PromptRow) if row["benchmark"] == name]
        try:
            generations = answer_prompts(engine, encoder, prompts)
        except UserError as error:
            log.warning("%s", error)
            return dict.fromkeys(benchmark_names, math.nan)
        items = [score_generation(row, kind.name, scoring) for row in generations]
        samples = [
            (value, measure.get_weight(item)) for item in items if (value := measure.get_value(item)) is not None
        ]
        if not samples:
            raise UserError(f"training.budget: no item of {name} has a score. Use another benchmark.")
        values, weights = zip(*samples, strict=True)
        mean = float(np.average(values, weights=weights))
        results[name] = math.exp(min(mean, _MAX_EXPONENT)) if measure.aggregation == "perplexity" else mean
    return results
