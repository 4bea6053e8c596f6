"""Assign training rows to steps and processes. The rows of a step do not depend on the number of processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from parapo.config.settings import DEFAULT_MICRO_BATCH_SIZE, ExecutionSettings, OptimizerSettings

_GPU_BYTES_PER_TOKEN = 10**7
"""The GPU memory to allow for each token in a micro-batch. The activations of an 8B model use half of it."""


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward and backward pass on one process."""

    row_indices: list[int]
    weight: float
    """The weight of each row in its step's loss."""


@dataclass(frozen=True)
class Schedule:
    """Every micro-batch of a run, in order. The processes take them round-robin."""

    micro_batches: list[MicroBatch]
    step_count: int
    accumulation_steps: int


def get_micro_batch_size(execution: ExecutionSettings, lengths: Sequence[int]) -> int:
    """Return `execution.micro_batch_size` or, by default, a size that suits rows of `lengths` tokens.

    Short rows get larger micro-batches on a GPU, which would otherwise wait for Python half of the time. Every process
    uses the memory of the first GPU, so that all agree.
    """
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
    max_rows = gpu_bytes // _GPU_BYTES_PER_TOKEN // (2 * max(lengths))
    return execution.micro_batch_size or max(DEFAULT_MICRO_BATCH_SIZE, max_rows)


def build_schedule(
    lengths: Sequence[int],
    settings: OptimizerSettings,
    process_count: int,
    micro_batch_size: int,
    step_count: int | None = None,
) -> Schedule:
    """Shuffle rows of `lengths` tokens into micro-batches. `step_count`, if given, overrides `settings.epochs`."""
    batch_size = min(settings.batch_size, len(lengths))
    accumulation_steps = math.ceil(batch_size / (process_count * micro_batch_size))
    micro_batches_per_step = process_count * accumulation_steps
    steps_per_epoch = math.ceil(len(lengths) / batch_size)
    step_count = step_count or settings.epochs * steps_per_epoch
    micro_batches = []
    for epoch in range(math.ceil(step_count / steps_per_epoch)):
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(lengths)).tolist()
        for start in range(0, len(order), batch_size):
            # Sorting by length reduces padding and does not change the step's total loss.
            batch = sorted(order[start : start + batch_size], key=lambda index: lengths[index])
            for row_indices in np.array_split(batch, micro_batches_per_step):
                if len(row_indices):
                    micro_batches.append(MicroBatch(row_indices.tolist(), 1 / len(batch)))
                else:
                    # A process with no row must still join the other processes' backward pass.
                    micro_batches.append(MicroBatch(batch[:1], 0))
    return Schedule(micro_batches[: step_count * micro_batches_per_step], step_count, accumulation_steps)
