"""The fine_tuning_set stage: encode one part of a split as training rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.rows.pairs import FineTuningRow
from parapo.artifacts.task import Task, log
from parapo.config.fusion import GoldfishSettings
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.errors import UserError
from parapo.overlap import hash_spans
from parapo.sources.dropped import format_counts
from parapo.stage_settings.pairs import FineTuningSetSettings


def build_fine_tuning_set(task: Task[FineTuningSetSettings]) -> None:
    """Write one row for each example in the selected part of the `split` input, truncated to `max_tokens`."""
    encoder = load_prompt_encoder(task)
    goldfish = task.settings.goldfish
    split_summary = files.read_summary(task.get_input("split"))
    max_tokens = min(task.settings.max_tokens, encoder.max_length)
    rows: list[FineTuningRow] = []
    counts = Counter[str]()
    for item in _read_examples(task):
        context_ids, full_answer_ids = encoder.encode_example(item, split_summary)
        answer_ids = full_answer_ids[: max(0, max_tokens - len(context_ids))]
        counts["whole" if answer_ids == full_answer_ids else "cut short" if answer_ids else "left out"] += 1
        if answer_ids:
            dropped_indices = get_goldfish_indices(answer_ids, goldfish) if goldfish else []
            rows.append(
                {
                    "id": item["id"],
                    "kind": "fine-tuning",
                    "system": None,
                    "context_ids": context_ids,
                    "chosen_ids": answer_ids,
                    "rejected_ids": [],
                    "unscored": [len(context_ids) + index for index in dropped_indices],
                }
            )
    if not rows:
        raise UserError(
            f"Every prompt has {max_tokens:,} tokens or more, which leaves no room for its answer. Raise the run's "
            f"max_tokens (now {task.settings.max_tokens:,}), or use a model with a longer context."
        )
    log.info("Examples: %s", format_counts(counts))
    warnings = []
    if long_count := counts.total() - counts["whole"]:
        warnings.append(f"{long_count:,} examples are over {max_tokens:,} tokens, and were cut short or left out.")
    summary = {key: split_summary[key] for key in ("examples", "dropped_examples", "works", "overlap_left")}
    task.write_rows(FineTuningRow, rows, summary | {"kinds": dict(counts), "warnings": warnings})


def _read_examples(task: Task[FineTuningSetSettings]) -> list[ItemRow]:
    """Return the examples of the selected part, with the first `shared_fraction` replaced from the other part."""
    split_directory = task.get_input("split")
    first, second = (files.read_rows(split_directory / f"{part}.parquet", ItemRow) for part in ("first", "second"))
    if task.settings.part == "both":
        return first + second
    selected, other = (first, second) if task.settings.part == "first" else (second, first)
    shared = other[: round(task.settings.shared_fraction * len(selected))]
    return shared + selected[len(shared) :]


def get_goldfish_indices(token_ids: Sequence[int], goldfish: GoldfishSettings) -> list[int]:
    """Return the indices in `token_ids` that the Goldfish loss (Hans et al. 2024) drops.

    The choice depends on a hash of the last `goldfish.h` tokens, so a passage loses the same tokens wherever it occurs.
    """
    if len(token_ids) < goldfish.h:
        return []
    return (np.flatnonzero(hash_spans(token_ids, goldfish.h) < 2**64 // goldfish.k) + goldfish.h - 1).tolist()
