"""The segment stage: cut a corpus into fixed-length segments, and write each part to Parquet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.resume import write_resumable_chunks
from parapo.artifacts.rows.corpus import SegmentRow, format_shard_name
from parapo.artifacts.schemas import get_arrow_schema
from parapo.artifacts.task import Task, log
from parapo.config.settings import SegmentationSettings
from parapo.corpus.splits import Split, assign_splits, split_clusters, split_documents
from parapo.corpus.windows import AssignedDocument, WindowRow, batch_documents, cut_windows
from parapo.decoding.task_inputs import load_prompt_encoder, load_role_encoder
from parapo.errors import UserError
from parapo.sources.documents import Document, SourceFile, read_documents
from parapo.sources.dropped import format_counts, format_dropped
from parapo.sources.resolution import resolve_source_files
from parapo.stage_settings.corpus import SegmentSettings


@dataclass(frozen=True)
class SegmentChunks:
    """A corpus's segments in chunk files. Memory holds only `splits`, with one int8 `Split` for each segment."""

    task: Task[SegmentSettings]
    chunk_paths: list[Path]
    splits: np.ndarray
    summary: JsonObject

    def get_positions(self, split: Split) -> np.ndarray:
        """Return the ascending indices of the segments in `split`."""
        return np.flatnonzero(self.splits == split)

    def write_segments(self, path: Path, positions: np.ndarray) -> None:
        """Write the segments at the ascending indices `positions` to the Parquet file `path`."""
        schema = get_arrow_schema(SegmentRow)
        with files.open_table_writer(path, schema, self.task.build_provenance(self.summary)) as writer:
            end = 0
            for chunk_path in self.chunk_paths:
                start, end = end, end + files.count_rows([chunk_path])
                chunk_positions = positions[slice(*np.searchsorted(positions, [start, end]))]
                if len(chunk_positions):
                    table = pq.ParquetFile(chunk_path).read(schema.names).take(chunk_positions - start)
                    writer.write_table(table.set_column(1, "position", pa.array(chunk_positions)))


def segment_corpus(task: Task[SegmentSettings]) -> None:
    """Write a directory with the `corpus` input's training shards, held-out segments and development segments."""
    segments = build_segments(task, resolve_source_files(task, "corpus"))
    shards = np.array_split(segments.get_positions(Split.TRAIN), task.settings.segmentation.shards)
    with task.write_directory(task.outputs[0], segments.summary) as output_directory:
        for shard_index, positions in enumerate(shards):
            segments.write_segments(output_directory / format_shard_name(shard_index), positions)
        for split in (Split.HELD_OUT, Split.DEVELOPMENT):
            segments.write_segments(output_directory / f"{split.name.lower()}.parquet", segments.get_positions(split))


def build_segments(task: Task[SegmentSettings], source_files: Sequence[SourceFile]) -> SegmentChunks:
    """Sample the documents of `source_files`, cut them into resumable chunks of segments, and assign the splits."""
    settings = task.settings
    segmentation = settings.segmentation
    encoder = load_prompt_encoder(task)
    publisher = load_role_encoder(task, "publisher", settings.publisher) if settings.publisher else encoder
    length = settings.prompt_tokens + settings.continuation_tokens
    description = f"A segment of {settings.corpus} (prompt_tokens + continuation_tokens)"
    encoder.check_length(len(encoder.bos_ids) + length, description)
    dropped: Counter[str] = Counter()
    sampled_count = 0

    def read_corpus(counter: Counter[str]) -> Iterator[Document]:
        """Iterate over the source files' documents, counting the dropped ones in `counter`."""
        return read_documents(source_files, segmentation, counter, lambda ids: publisher.decode(ids, keep_special=True))

    def sample_documents() -> Iterator[AssignedDocument]:
        """Yield each sampled document that is long enough with its split, and count the others in `dropped`."""
        nonlocal sampled_count
        splits = split_documents(segmentation, lambda: sum(1 for _ in read_corpus(Counter())), settings.seed)
        # `splits` is zip's first argument, so that no document is read after it ends.
        for split, document in zip(splits, read_corpus(dropped), strict=False):
            if split == Split.UNUSED:
                dropped["not sampled"] += 1
            elif len(document.text) < segmentation.min_characters:
                dropped["too short"] += 1
            else:
                sampled_count += 1
                yield document, split

    def cut_batch(chunk: list[list[AssignedDocument]]) -> list[WindowRow]:
        """Return the token windows of the single batch of documents in `chunk`."""
        reuse_token_ids = encoder.vocabulary_digest == publisher.vocabulary_digest
        return cut_windows(chunk[0], encoder, length, segmentation.cut, settings.seed, reuse_token_ids)

    batches = batch_documents(sample_documents())
    chunk_paths = list(
        write_resumable_chunks(task, batches, cut_batch, WindowRow, chunk_size=1, unit="groups of documents")
    )
    used_count = 0
    chunk_splits = [np.zeros(0, np.int8)]
    for chunk_path in chunk_paths:
        table = pq.ParquetFile(chunk_path).read(["document", "split"])
        used_count += len(table["document"].unique())
        chunk_splits.append(table["split"].to_numpy().astype(np.int8))
    dropped += Counter({"too short": sampled_count - used_count})
    if not used_count:
        raise UserError(
            f"{settings.corpus} gives no segment of {length} tokens.{format_dropped(dropped)} "
            "Lower `prompt_tokens` and `continuation_tokens`, or use longer documents."
        )
    splits = _sample_and_split(np.concatenate(chunk_splits), chunk_paths, segmentation, settings.seed)
    counts = {split.name.lower(): int((splits == split).sum()) for split in Split}
    for part, size in (("held_out", segmentation.held_out), ("development", segmentation.development)):
        if size and not counts[part]:
            raise UserError(
                f"{settings.corpus} is too small: `{part}` is {size}, but no segment is left for that part. "
                f"Segments: {format_counts(counts)}. Add documents, or change `{part}`."
            )
    document_count = used_count + dropped.total()
    log.info(
        "%s: read %d documents. Segments: %s.%s",
        settings.corpus,
        document_count,
        format_counts(counts),
        format_dropped(dropped),
    )
    summary = {
        "documents": document_count,
        "dropped_documents": dict(dropped),
        "segments": counts,
        "prompt_tokens": settings.prompt_tokens,
        "vocabulary": encoder.vocabulary_digest,
    }
    return SegmentChunks(task, chunk_paths, splits, summary)


def _sample_and_split(
    splits: np.ndarray, chunk_paths: list[Path], segmentation: SegmentationSettings, seed: int
) -> np.ndarray:
    """Apply the config keys `segments` and `split_by: cluster` to `splits` [segments] in place, and return it."""
    if segmentation.segments and segmentation.segments < len(splits):
        is_surplus = assign_splits([segmentation.segments, len(splits) - segmentation.segments], seed)
        splits[np.fromiter(is_surplus, dtype=bool)] = Split.UNUSED
    if segmentation.split_by == "cluster":
        is_used = splits != Split.UNUSED
        token_ids = compress((row["token_ids"] for row in files.stream_rows(chunk_paths, WindowRow)), is_used)
        splits[is_used] = split_clusters(segmentation, token_ids, int(is_used.sum()), seed)
    return splits
