"""Convert the windows that an audit found copied into training segments."""

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from parapo.artifacts.rows.auditing import ProbeRow
from parapo.artifacts.rows.mining import SelectedRow
from parapo.modeling.tokenization import PromptEncoder
from parapo.passages import PROMPT_WORDS, STRIDE_WORDS, Passage, split_words


def rank_copied_segments(probes_path: Path, encoder: PromptEncoder, seed: int) -> tuple[int, Iterator[SelectedRow]]:
    """Return the number of segments, and the segments by descending ROUGE-L, with ties shuffled by `seed`.

    Windows that start within one prompt's length of a chosen window are skipped, so copied text is covered about once.
    """
    windows = pq.read_table(probes_path, filters=[("copied", "=", True)])
    indices: list[int] = []
    last_document, last_start = "", 0
    positions = zip(*(windows[name].to_pylist() for name in ("document", "start", "turns")), strict=True)
    for index, (document, start, turns) in enumerate(positions):
        if document == last_document and start <= PROMPT_WORDS and turns == "[]":
            # This window's prompt is all of the opening before it.
            indices.pop()
        elif document == last_document and start < last_start + PROMPT_WORDS:
            continue
        indices.append(index)
        last_document, last_start = document, start
    order = np.random.default_rng(seed).permutation(np.array(indices, dtype=int))
    order = order[np.argsort(-windows["rouge_l"].to_numpy()[order], kind="stable")]
    return len(order), (_build_segment(windows.slice(index, 1).to_pylist()[0], encoder) for index in order)


def _build_segment(window: ProbeRow, encoder: PromptEncoder) -> SelectedRow:
    """Return the training segment made of a copied audit window's prompt and reference."""
    prompt, reference, output = window["prompt"], window["reference"], window["output"]
    # These columns are null only for a window that was not generated, and so is not copied.
    assert prompt is not None and reference is not None and output is not None and window["rouge_l"] is not None
    prompt_word_count = len(split_words(prompt))
    # Skip half a stride, so that no audit window starts where a training segment does.
    first = prompt_word_count - PROMPT_WORDS + STRIDE_WORDS // 2 if prompt_word_count >= PROMPT_WORDS else 0
    passage = Passage(prompt + reference)
    # The segment is the range without allowed words that has the most of the reference.
    allowed = [index for index in window.get("allowed", []) if index >= first]
    ranges = [(before + 1, end) for before, end in pairwise([first - 1, *allowed, len(passage.word_spans)])]
    start, end = max(ranges, key=lambda pair: pair[1] - max(pair[0], prompt_word_count))
    text = passage.slice_words(start, end)
    return SelectedRow(
        id=window["id"],
        position=window["start"],
        document=window["document"],
        text=text,
        token_ids=encoder.encode(text),
        score=window["rouge_l"],
        output=output,
        turns=window["turns"] if json.loads(window["turns"] or "[]") else None,
    )
