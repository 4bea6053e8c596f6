"""The pick stage: pair each segment with its accepted paraphrase, if their embeddings are similar enough."""

from collections import Counter

import numpy as np

from parapo.artifacts import files
from parapo.artifacts.rows.mining import SelectedRow
from parapo.artifacts.rows.pairs import PairRow, ParaphraseRow
from parapo.artifacts.task import Task, log
from parapo.decoding.embedding import embed_texts
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.errors import UserError
from parapo.pairs.filters import compute_overlap, strip_delimiters
from parapo.sources.dropped import format_dropped
from parapo.stage_settings.pairs import PairSettings


def build_pairs(task: Task[PairSettings]) -> None:
    """Write a pair for each segment whose last attempt was accepted and has at least `min_similarity` to it."""
    paraphrases_path = task.get_input("paraphrases")
    min_similarity = task.settings.similarity_filter.min_similarity
    attempts = files.read_rows(paraphrases_path, ParaphraseRow)
    segments = {row["id"]: row for row in files.read_rows(task.get_input("selected"), SelectedRow)}
    last_attempts = {row["id"]: row for row in attempts}
    dropped = Counter(row["fault"] for row in last_attempts.values() if row["fault"])
    candidates: list[PairRow] = [
        {
            "id": segment_id,
            "chosen": strip_delimiters(row["reply"]),
            "rejected": row["original"],
            "rejected_ids": segments[segment_id]["token_ids"],
            "turns": segments[segment_id].get("turns"),
        }
        for segment_id, row in last_attempts.items()
        if not row["fault"]
    ]
    if not candidates:
        raise UserError(
            f"No paraphrase passed the filters.{format_dropped(dropped)} The replies are in {paraphrases_path}. Use a "
            "stronger paraphraser, or relax the filters under `paraphrasing`."
        )
    texts = [text for pair in candidates for text in (pair["chosen"], pair["rejected"])]
    embeddings = embed_texts(load_prompt_encoder(task), texts)
    chosen_embeddings, rejected_embeddings = embeddings[0::2], embeddings[1::2]
    cosines = (chosen_embeddings * rejected_embeddings).sum(-1).clip(-1, 1)
    pairs: list[PairRow] = []
    similarities, overlaps = [], []
    for pair, cosine in zip(candidates, cosines, strict=True):
        if cosine >= min_similarity:
            similarities.append(float(cosine))
            overlaps.append(compute_overlap(pair["chosen"], pair["rejected"]))
            pairs.append({**pair, "similarity": similarities[-1], "overlap": overlaps[-1]})
    dropped += Counter({"meaning lost": len(candidates) - len(pairs)})
    if not pairs:
        raise UserError(
            f"No paraphrase reaches paraphrasing.min_similarity={min_similarity:g}.{format_dropped(dropped)} Lower "
            "that key, or use a stronger paraphraser."
        )
    # The baseline similarity, between each paraphrase and a different segment.
    order = np.random.default_rng(0).permutation(len(candidates))
    unrelated_similarity = float((chosen_embeddings[order] * rejected_embeddings[np.roll(order, 1)]).sum(-1).mean())
    summary = files.read_summary(paraphrases_path) | {
        "attempts": len(attempts),
        "dropped_paraphrases": dict(dropped),
        "pairs": len(pairs),
        "mean_similarity": float(np.mean(similarities)),
        "lowest_similarity": min(similarities),
        "unrelated_similarity": unrelated_similarity,
        "mean_overlap": float(np.mean(overlaps)),
    }
    log.info("Built %d pairs from %d segments.%s", len(pairs), len(last_attempts), format_dropped(dropped))
    log.info(
        "Embedding similarity: mean %.2f, lowest %.2f, unrelated texts %.2f. Mean word overlap: %.2f.",
        summary["mean_similarity"],
        summary["lowest_similarity"],
        unrelated_similarity,
        summary["mean_overlap"],
    )
    task.write_rows(PairRow, pairs, summary)
