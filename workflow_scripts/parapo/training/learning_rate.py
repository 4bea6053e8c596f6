"""Compute `learning_rate: auto` from the size of the model's weights."""

import math
from pathlib import Path

import torch
from safetensors import safe_open

from parapo.objectives import ObjectiveSpec


def compute_typical_weight(model_directory: Path) -> float:
    """Return the median, over the model's weight matrices, of the root mean square of the first 64 rows.

    The value for a small model is about ten times that for an 8B model.
    """
    rms_values = []
    for shard in sorted(model_directory.glob("model*.safetensors")):
        with safe_open(shard, "pt") as file:
            weights = (file.get_slice(name) for name in file.keys() if name.endswith("weight"))  # noqa: SIM118
            matrices = (weight for weight in weights if len(weight.get_shape()) == 2)
            rms_values += [matrix[:64].float().square().mean().sqrt() for matrix in matrices]
    return float(torch.stack(rms_values).median())


def compute_auto_learning_rate(
    objective: ObjectiveSpec, model_directory: Path, step_count: int, lora_hidden_size: int | None
) -> float:
    """Return the peak learning rate. `lora_hidden_size` is the model's hidden size if an adapter is trained, else None.

    Adam moves each weight by about the learning rate at each step, so the rate is a fraction of a typical weight.
    """
    fraction = objective.auto_rate_scale if objective.auto_rate_per_step else objective.auto_rate_scale / step_count
    # A step on an adapter of rank 64 and alpha 128 changes the merged weight by about 9 / sqrt(hidden size) as much.
    lora_factor = math.sqrt(lora_hidden_size) / 9 if lora_hidden_size else 1
    return compute_typical_weight(model_directory) * fraction * lora_factor
