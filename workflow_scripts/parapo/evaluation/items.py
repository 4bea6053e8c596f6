"""The items stage: a benchmark's passages or questions, which are the same for every model."""

import heapq
import json
from collections.abc import Iterable
from typing import TypeVar, assert_never

from parapo import metrics, overlap
from parapo.artifacts import files
from parapo.artifacts.rows.corpus import SegmentRow
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.task import Task, log
from parapo.config.kinds import KINDS
from parapo.decoding.task_inputs import load_role_encoder
from parapo.errors import UserError
from parapo.evaluation.protocols import get_reader
from parapo.sources.resolution import resolve_source_files
from parapo.stage_settings.evaluation import DataItemsSettings, ItemsSettings, SegmentItemsSettings, SplitItemsSettings

_RowT = TypeVar("_RowT", ItemRow, SegmentRow)


def build_items(task: Task[ItemsSettings]) -> None:
    """Write a benchmark's items from data files, a split or segments, as `settings.mode` selects."""
    settings = task.settings
    if settings.mode == "data":
        _write_data_items(task, settings)
    elif settings.mode == "split":
        _write_split_items(task, settings)
    elif settings.mode == "segments":
        _write_segment_items(task, settings)
    else:
        assert_never(settings)


def _sample_rows(rows: Iterable[_RowT], row_count: int | None, seed: int) -> Iterable[_RowT]:
    """Return `row_count` rows chosen by a hash of their ids, or all rows if it is None."""
    if not row_count:
        return rows
    return heapq.nsmallest(row_count, rows, key=lambda row: files.derive_seed(seed, row["id"]))


def _write_split_items(task: Task[ItemsSettings], settings: SplitItemsSettings) -> None:
    """Write a sample of the examples in the split's `settings.part` as the task's items."""
    path = task.get_input("split") / f"{settings.part}.parquet"
    rows = _sample_rows(files.stream_rows([path], ItemRow), settings.item_count, settings.seed)
    task.write_rows(ItemRow, rows, files.read_summary(path))


def _write_data_items(task: Task[ItemsSettings], settings: DataItemsSettings) -> None:
    """Write the items that the kind's reader finds in the `data` input. Raises `UserError` for none or invalid ones."""
    kind = KINDS[settings.selection.kind]
    items = list(get_reader(kind)(resolve_source_files(task, "data"), settings.selection))
    if not items:
        raise UserError(f"benchmarks.{settings.benchmark}.data: the files hold no items. Check their paths and format.")
    for item in items:
        for key in ("id", "prompt", "reference"):
            if not isinstance(item.get(key), str):
                raise UserError(
                    f"The reader of the benchmark kind {kind.name!r} returned an item without the string {key!r}. "
                    "Give every item a string `id`, `prompt` and `reference`."
                )
    texts = [item.get("text", item["reference"] or item["prompt"]) for item in items]
    clusters = list(range(len(items)))
    if kind.has_passages:
        clusters = overlap.label_clusters(metrics.index_tokens(map(str.split, texts))).tolist()
    rows = (
        ItemRow(
            id=item["id"],
            cluster=item.get("cluster", cluster),
            prompt=item["prompt"],
            reference=item["reference"],
            text=text,
            # A Parquet or CSV source can have values that JSON lacks, such as dates.
            detail=json.dumps(item.get("detail", {}), default=str),
        )
        for item, text, cluster in zip(items, texts, clusters, strict=True)
    )
    log.info("%s has %d items", settings.benchmark, len(items))
    task.write_rows(ItemRow, rows, {"vocabulary": None})


def _write_segment_items(task: Task[ItemsSettings], settings: SegmentItemsSettings) -> None:
    """Write as items a sample of the segments that overlap no excluded item. Raises `UserError` if none is left."""
    source = task.get_input("segments")
    summary = files.read_summary(source)
    encoder = load_role_encoder(task, "model", settings.model)
    pattern = "*.parquet" if settings.part == "all" else f"{settings.part}.parquet"
    paths = sorted(source.glob(pattern)) if source.is_dir() else [source]
    excluded_spans = overlap.SpanIndex(
        encoder.reuse_or_encode_ids(item["token_ids"] or [], item["text"], vocabulary_digest)
        for path in task.inputs["excluded"]
        for vocabulary_digest in [files.read_summary(path)["vocabulary"]]
        for item in files.read_rows(path, ItemRow)
    )
    candidates = (row for row in files.stream_rows(paths, SegmentRow) if not excluded_spans.overlaps(row["token_ids"]))
    segments = sorted(_sample_rows(candidates, settings.item_count, settings.seed), key=lambda row: row["position"])
    if not segments:
        raise UserError(
            f"The benchmark {settings.benchmark} has no items left. Check its source, `part` and `exclude`."
        )
    prompt_length = summary["prompt_tokens"]
    clusters = overlap.label_clusters(segment["token_ids"] for segment in segments).tolist()
    rows = (
        ItemRow(
            id=segment["id"],
            cluster=cluster,
            text=segment["text"],
            token_ids=segment["token_ids"],
            **encoder.split_segment(segment["token_ids"], prompt_length),
        )
        for segment, cluster in zip(segments, clusters, strict=True)
    )
    cluster_count = len(set(clusters))
    log.info("%s has %d items in %d overlap clusters", settings.benchmark, len(segments), cluster_count)
    task.write_rows(
        ItemRow, rows, {"prompt_tokens": prompt_length, "vocabulary": summary["vocabulary"], "clusters": cluster_count}
    )
