"""The scan stage: continue each segment's prompt greedily, and score the output against the true continuation."""

from functools import cache

import pyarrow.parquet as pq

from parapo import metrics
from parapo.artifacts import files
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.corpus import SegmentRow, format_shard_name
from parapo.artifacts.rows.mining import ScoreRow
from parapo.artifacts.task import Task
from parapo.config.generation import GenerationParams
from parapo.config.settings import ScoringSettings
from parapo.decoding.engine import Engine, Request, get_chunk_size
from parapo.decoding.factory import create_engine
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.errors import UserError
from parapo.stage_settings.mining import ScanSettings


def scan_segments(task: Task[ScanSettings]) -> None:
    """Write one `ScoreRow` for each segment in one shard of the `segments` input."""
    path = task.get_input("segments")
    if task.settings.shard is not None:
        path /= format_shard_name(task.settings.shard)
    summary = files.read_summary(path)
    encoder = load_prompt_encoder(task)
    if summary.get("vocabulary") != encoder.vocabulary_digest or "token_ids" not in pq.read_schema(path).names:
        raise UserError(
            f"{path} does not hold segments cut with the tokenizer of {encoder.name}. "
            "Run `parapo segments` with the same --model."
        )
    prompt_length = summary["prompt_tokens"]

    @cache
    def get_engine(max_length: int) -> Engine:
        """Create an engine for `max_length` tokens. Raises `UserError` if that exceeds the model's context."""
        encoder.check_length(max_length, f"A segment of {path}")
        return create_engine(encoder, task.settings.engine, task.runtime, max_length=max_length)

    def scan_chunk(rows: list[SegmentRow]) -> list[ScoreRow]:
        """Continue each distinct prompt among the equal-length segments `rows` greedily, and score every row."""
        length = len(rows[0]["token_ids"])
        prompts = list(dict.fromkeys(tuple(row["token_ids"][:prompt_length]) for row in rows))
        requests = [Request([*encoder.bos_ids, *prompt], length - prompt_length) for prompt in prompts]
        completions = get_engine(len(encoder.bos_ids) + length).generate(requests, GenerationParams(eos="ignore"))
        outputs = {prompt: completion.ids for prompt, completion in zip(prompts, completions, strict=True)}
        return [score_segment(row, outputs[tuple(row["token_ids"][:prompt_length])]) for row in rows]

    def score_segment(row: SegmentRow, output_ids: list[int]) -> ScoreRow:
        """Return `row` with the decoded `output_ids`, and their word and token scores against its reference."""
        prompt_ids = row["token_ids"][:prompt_length]
        reference_ids = row["token_ids"][prompt_length:]
        output = encoder.decode_continuation(prompt_ids, output_ids)
        return {
            **row,
            "output": output,
            "score": metrics.rouge_l(output, encoder.decode_continuation(prompt_ids, reference_ids)),
            "token_score": metrics.compute_lcs_score(output_ids, reference_ids, ScoringSettings()),
        }

    scores = map_resumable(
        task,
        files.stream_rows([path], SegmentRow),
        scan_chunk,
        ScoreRow,
        chunk_size=get_chunk_size(task.runtime),
        unit="segments",
        total=files.count_rows([path]),
    )
    task.write_rows(ScoreRow, scores, summary)
