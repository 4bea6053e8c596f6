"""The embed_outputs stage: the semantic similarity between each output and its reference."""

from collections.abc import Iterator

from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.evaluation import MeaningRow
from parapo.artifacts.task import Task
from parapo.decoding.embedding import embed_texts
from parapo.decoding.engine import get_chunk_size
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.evaluation.assessors import write_assessment
from parapo.evaluation.protocols import OutputRow
from parapo.stage_settings.evaluation import EmbeddingSettings


def embed_outputs(task: Task[EmbeddingSettings]) -> None:
    """Write the cosine similarity between the sentence embeddings of each output and its reference."""
    encoder = load_prompt_encoder(task)

    def compare_chunk(rows: list[OutputRow]) -> list[MeaningRow]:
        """Return the cosine similarity of each row's output and reference embeddings, or 0 if either text is blank."""
        embeddings = embed_texts(encoder, [text for row in rows for text in (row["output"], row["reference"])])
        cosines = (embeddings[0::2] * embeddings[1::2]).sum(-1).clip(-1, 1).tolist()
        return [
            MeaningRow(
                benchmark=row["benchmark"],
                id=row["id"],
                # An empty text still has an embedding, from its special tokens.
                semantic=cosine if row["output"].strip() and row["reference"].strip() else 0.0,
            )
            for row, cosine in zip(rows, cosines, strict=True)
        ]

    def assess_outputs(rows: list[OutputRow]) -> Iterator[MeaningRow]:
        size = get_chunk_size(task.runtime)
        return map_resumable(task, rows, compare_chunk, MeaningRow, chunk_size=size, unit="outputs", total=len(rows))

    write_assessment(task, MeaningRow, assess_outputs)
