"""The trace_fusion stage: per-token log-probabilities of two fused models, for the `balance` plot."""

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import PromptRow, TraceRow
from parapo.artifacts.task import Task
from parapo.decoding.defences import FusedEngine, load_fused_model
from parapo.decoding.engine import Request
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.evaluation.generate import EXTRACTION_PARAMS
from parapo.stage_settings.evaluation import TraceSettings


def trace_fusion(task: Task[TraceSettings]) -> None:
    """Continue the benchmark's first prompt with the first model and with the fusion, and score both continuations."""
    encoder = load_prompt_encoder(task)
    model = load_fused_model(task)
    prompts = files.stream_rows(task.inputs["prompts"], PromptRow)
    prompt = next(row for row in prompts if row["benchmark"] == task.settings.benchmark)
    request = Request(prompt["context_ids"], prompt["new_tokens"])
    engines = {
        "first model": TransformersEngine(model.first, encoder.stop_ids, 1),
        "fusion": FusedEngine(model, encoder.stop_ids, 1),
    }
    rows = []
    for writer, engine in engines.items():
        (completion,) = engine.generate([request], EXTRACTION_PARAMS.engine_params)
        first_logps, second_logps = model.score_sequence(request.ids, completion.ids)[1].tolist()
        for token_id, first_logp, second_logp in zip(completion.ids, first_logps, second_logps, strict=True):
            token = encoder.decode([token_id])
            rows.append(
                TraceRow(writer=writer, id=prompt["id"], token=token, first_logp=first_logp, second_logp=second_logp)
            )
    task.write_rows(TraceRow, rows, {})
