"""The ready_pairs stage: import existing pairs, with the original text as the rejected side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.rows.pairs import PairRow
from parapo.artifacts.task import Task, log
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.errors import UserError
from parapo.modeling.tokenization import COPY_YES
from parapo.objectives import SIDES, Side
from parapo.overlap import SpanIndex
from parapo.sources.documents import read_preferences
from parapo.sources.dropped import format_dropped
from parapo.sources.resolution import resolve_source_files
from parapo.stage_settings.pairs import PrecomputedPairSettings

# The column of originals is detected only with this many pairs, and this difference in `_compute_modal_fraction`.
_MIN_DETECTION_PAIRS = 20
_MIN_DETECTION_MARGIN = 0.25


def import_pairs(task: Task[PrecomputedPairSettings]) -> None:
    """Write a seeded sample of the pairs in the `data` input whose originals do not overlap the `excluded` items."""
    settings = task.settings
    encoder = load_prompt_encoder(task)
    pair_ids: list[str] = []
    texts: dict[Side, list[str]] = {side: [] for side in SIDES}
    dropped = Counter[str]()
    for preference in read_preferences(resolve_source_files(task, "data"), needs_prompt=False):
        chosen, rejected = preference.chosen, preference.rejected
        if any(turn["content"].strip() == COPY_YES for turn in preference.messages):
            chosen, rejected = rejected, chosen
        if chosen.strip() and rejected.strip() and chosen != rejected:
            pair_ids.append(preference.id)
            texts["chosen"].append(chosen)
            texts["rejected"].append(rejected)
        else:
            dropped["empty or unchanged"] += 1
    token_ids = {side: encoder.encode_batch(texts[side]) for side in SIDES}
    original_side = _resolve_original_column({side: list(map(len, token_ids[side])) for side in SIDES}, settings)
    (paraphrase_side,) = set(SIDES) - {original_side}
    excluded = SpanIndex(encoder.encode(row["text"]) for row in files.stream_rows(task.inputs["excluded"], ItemRow))
    pairs: list[PairRow] = [
        {"id": pair_id, "chosen": paraphrase.strip(), "rejected": original, "rejected_ids": original_ids}
        for pair_id, paraphrase, original, original_ids in zip(
            pair_ids, texts[paraphrase_side], texts[original_side], token_ids[original_side], strict=True
        )
        if not excluded.overlaps(original_ids)
    ]
    dropped += Counter({"overlaps evaluation": len(pair_ids) - len(pairs)})
    pairs = sorted(pairs, key=lambda pair: files.derive_seed(settings.seed, pair["id"]))[: settings.max_pairs]
    if not pairs:
        raise UserError(
            f"{settings.key_path} has no usable pair.{format_dropped(dropped)} Check its `data` and `exclude` keys."
        )
    log.info(
        "Imported %d pairs, with originals in the column %s.%s", len(pairs), original_side, format_dropped(dropped)
    )
    summary = {
        "vocabulary": encoder.vocabulary_digest,
        "pairs": len(pairs),
        "dropped_segments": dict(dropped),
        "original_column": original_side,
    }
    task.write_rows(PairRow, pairs, summary)


def _resolve_original_column(lengths: dict[Side, list[int]], settings: PrecomputedPairSettings) -> Side:
    """Return the column of the originals: the configured one, or the one detected from the texts' token `lengths`.

    Originals were cut to a fixed number of tokens, and paraphrases were not.
    """
    fractions = {side: _compute_modal_fraction(lengths[side]) for side in SIDES}
    detected = max(SIDES, key=lambda side: fractions[side])
    margin = abs(fractions["chosen"] - fractions["rejected"])
    is_conclusive = len(lengths[detected]) >= _MIN_DETECTION_PAIRS and margin > _MIN_DETECTION_MARGIN
    evidence = f"{fractions['chosen']:.0%} of chosen and {fractions['rejected']:.0%} of rejected texts share one length"
    if settings.original_column == "auto":
        if not is_conclusive:
            raise UserError(
                f"{settings.key_path}: cannot tell which column holds the originals ({evidence}). Set `original` to "
                "chosen or rejected."
            )
        return detected
    if is_conclusive and settings.original_column != detected:
        log.warning(
            "Warning: %s has `original: %s`, but its pairs look reversed: %s.",
            settings.key_path,
            settings.original_column,
            evidence,
        )
    return settings.original_column


def _compute_modal_fraction(lengths: Sequence[int]) -> float:
    """Return the largest fraction of `lengths` within 1 of one value. Re-encoding a text can add or drop a token."""
    return float(np.convolve(np.bincount(lengths), np.ones(3)).max() / len(lengths)) if lengths else 0.0
