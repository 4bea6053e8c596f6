"""The split_data stage: make two parts that share no work and no near-duplicate, as CP-Fuse assumes."""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np

from parapo import metrics, overlap
from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.task import Task, log
from parapo.config.fusion import SplitSettings
from parapo.corpus.examples import Example, read_examples
from parapo.errors import UserError
from parapo.sources.dropped import format_dropped
from parapo.stage_settings.corpus import SplitDataSettings

MAX_EXAMPLES = 500_000
_TRAINING_PARTS = ("first", "second")
# With `size`, only a sample is grouped. It is this many times larger than needed, because groups may be truncated.
_OVERSAMPLING_FACTOR = 4
# A shorter response, such as "Yes", is a label. Grouping its copies would sort the data by label.
_MIN_DUPLICATE_WORDS = 5


def split_data(task: Task[SplitDataSettings]) -> None:
    """Write a directory with one Parquet file for each of the parts first, second, held_out and development."""
    settings = task.settings
    dropped: Counter[str] = Counter()
    examples = _sample_examples(task, dropped)
    word_ids: dict[str, int] = {}
    texts = [
        [word_ids.setdefault(word, len(word_ids)) for word in metrics.split_normalized_words(example.text)]
        for example in examples
    ]
    labels = group_examples([example.work for example in examples], texts, settings.splitting.near_duplicate)
    parts = assign_parts(labels, settings.splitting, settings.seed)
    _check_sizes(settings, parts, labels)
    dropped += Counter({"left over": len(examples) - sum(map(len, parts.values()))})
    segment_summary = files.read_summary(task.get_input("segments")) if settings.mode == "corpus" else {}
    summary = {
        "prompt_tokens": segment_summary.get("prompt_tokens"),
        "vocabulary": segment_summary.get("vocabulary"),
        "examples": {part: len(indices) for part, indices in parts.items()},
        "dropped_examples": dict(dropped),
        "works": len({examples[index].work for part in _TRAINING_PARTS for index in parts[part]}),
        "overlap_left": _count_overlaps(parts, texts),
    }
    summary["note"] = _describe_split(settings.split, summary)
    log.info("%s%s", summary["note"], format_dropped(dropped))
    with task.write_directory(task.outputs[0], summary) as output_directory:
        for part, indices in parts.items():
            items = (_build_item(examples[index], labels[index]) for index in indices)
            task.write_rows(ItemRow, items, summary, output_directory / f"{part}.parquet")


def _sample_examples(task: Task[SplitDataSettings], dropped: Counter[str]) -> list[Example]:
    """Return all examples or, if the split has a `size`, a seeded sample that is large enough to fill its parts."""
    settings = task.settings
    splitting = settings.splitting
    candidates = read_examples(task, dropped)
    if splitting.size:
        sample_size = _OVERSAMPLING_FACTOR * (2 * splitting.size + splitting.held_out + splitting.development)
        examples = heapq.nsmallest(
            min(sample_size, MAX_EXAMPLES), candidates, lambda example: files.derive_seed(settings.seed, example.id)
        )
    else:
        examples = list(islice(candidates, MAX_EXAMPLES + 1))
    if len(examples) > MAX_EXAMPLES:
        raise UserError(f"The split {settings.split} is over the limit of {MAX_EXAMPLES:,} examples. Set its `size`.")
    if not examples:
        raise UserError(
            f"The split {settings.split} has no examples.{format_dropped(dropped)} Check its data and its filters."
        )
    return examples


def _build_item(example: Example, cluster: int) -> ItemRow:
    """Return `example` as a benchmark item in `cluster`, with its work and any turns as JSON in `detail`."""
    detail = {"work": example.work, "turns": example.turns} if example.turns else {"work": example.work}
    return ItemRow(
        id=example.id,
        cluster=cluster,
        prompt=example.prompt,
        reference=example.reference,
        text=example.text,
        token_ids=example.token_ids,
        detail=json.dumps(detail),
    )


def group_examples(works: Sequence[str], texts: Sequence[Sequence[int]], min_fraction: float) -> list[int]:
    """Return a group label for each example, given its work and its text as word ids.

    Examples have the same label if a chain of common works, exact copies and near-duplicates connects them.
    `min_fraction` is the threshold of `find_near_duplicates`.
    """
    text_hashes = [(index, hash(tuple(text))) for index, text in enumerate(texts) if len(text) >= _MIN_DUPLICATE_WORDS]
    first_indices: dict[object, int] = {}
    exact_edges = [(index, first_indices.setdefault(key, index)) for index, key in [*enumerate(works), *text_hashes]]
    edges = np.concatenate([np.array(exact_edges).T, overlap.find_near_duplicates(texts, min_fraction)], axis=1)
    return overlap.label_components(edges, len(works)).tolist()


def assign_parts(labels: Sequence[int], splitting: SplitSettings, seed: int) -> dict[str, list[int]]:
    """Return each part's example indices. Each group of `labels` goes to one part, which drops what does not fit."""
    members = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(labels)).tolist():
        members[labels[index]].append(index)
    groups = [members[label] for label in np.random.default_rng(seed).permutation(sorted(members)).tolist()]
    parts: dict[str, list[int]] = {part: [] for part in _TRAINING_PARTS}
    for part, size in _get_reserved_sizes(splitting).items():
        parts[part] = []
        # Take small groups first, so that little training data is lost, and leave one group for each model.
        groups.sort(key=lambda group: -len(group) if len(group) > size else 0)
        while len(parts[part]) < size and len(groups) > len(_TRAINING_PARTS):
            parts[part] += groups.pop()[: size - len(parts[part])]
    for group in groups if splitting.size else sorted(groups, key=len, reverse=True):
        smaller_part = min((parts[part] for part in _TRAINING_PARTS), key=len)
        smaller_part += group[: splitting.size - len(smaller_part)] if splitting.size else group
    return parts


def _get_reserved_sizes(splitting: SplitSettings) -> dict[str, int]:
    return {"held_out": splitting.held_out, "development": splitting.development}


def _count_overlaps(parts: dict[str, list[int]], texts: Sequence[Sequence[int]]) -> dict[str, int]:
    """Count each part's examples that share a span, or all of a shorter text, with another training part."""
    span_indexes = {part: overlap.SpanIndex(texts[index] for index in parts[part]) for part in _TRAINING_PARTS}
    counts = {}
    for part, indices in parts.items():
        others = [span_index for other, span_index in span_indexes.items() if other != part]
        counts[part] = sum(any(other.overlaps(texts[index]) for other in others) for index in indices)
    return counts


def _check_sizes(settings: SplitDataSettings, parts: dict[str, list[int]], labels: list[int]) -> None:
    """Raise `UserError` if one of `parts` has too few examples. `labels` has the group of each example."""
    splitting = settings.splitting
    required_sizes = dict.fromkeys(_TRAINING_PARTS, splitting.size or 1) | _get_reserved_sizes(splitting)
    for part, required_size in required_sizes.items():
        if len(parts[part]) < required_size:
            group_sizes = Counter(labels)
            raise UserError(
                f"The split {settings.split} has {len(parts[part]):,} examples for its {part} part, which needs "
                f"{required_size:,}. Works and near-duplicates make {len(group_sizes):,} groups of its {len(labels):,} "
                f"examples, and the largest has {max(group_sizes.values()):,}. "
                "Add works, or lower `size` or `held_out`."
            )


def _describe_split(name: str, summary: JsonObject) -> str:
    """Return a message with the sizes and remaining overlaps of the split `name`, from its `summary`."""
    counts = summary["examples"]
    overlaps = summary["overlap_left"]
    return (
        f"The split {name} has {counts['first']:,} and {counts['second']:,} examples from {summary['works']:,} works. "
        f"{overlaps['first']:,} and {overlaps['second']:,} of them share {overlap.SPAN_LENGTH} words in a row, or a "
        f"whole answer, with the other part, and {overlaps['held_out']:,} of {counts['held_out']:,} held-out ones "
        "with either."
    )
