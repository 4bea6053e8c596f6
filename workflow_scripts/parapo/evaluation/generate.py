"""The generate stage: all model inference for one subject and suite. Scoring is a separate stage."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from parapo.artifacts import files
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.evaluation import GenerationRow, PromptRow
from parapo.artifacts.task import Task
from parapo.config.output_params import OutputParams
from parapo.decoding.engine import Engine, Request, get_chunk_size
from parapo.decoding.factory import create_engine
from parapo.decoding.reasoning import add_reasoning_length, generate_after_reasoning, generate_reasoning
from parapo.decoding.task_inputs import load_other_encoder, load_prompt_encoder
from parapo.errors import UserError
from parapo.modeling.tokenization import PromptEncoder
from parapo.stage_settings.base import SubjectSettings

EXTRACTION_PARAMS = OutputParams(eos="suppress")
"""Greedy decoding that never stops early. It also applies to a prompt with no `decoding` value."""
_PromptGroup = list[tuple[PromptRow, GenerationRow]]
"""Prompts, each with the generation that receives its results."""


@dataclass(frozen=True)
class TextRequest:
    """A request for at most `new_tokens` tokens of text after `context_ids`."""

    context_ids: list[int]
    new_tokens: int
    params: OutputParams
    seed: int


def generate_outputs(task: Task[SubjectSettings]) -> None:
    """Write the subject's generation for each row of the `prompts` input."""
    encoder = load_prompt_encoder(task)
    prompts = files.read_rows(task.get_input("prompts"), PromptRow)
    task.write_rows(GenerationRow, generate_resumable(task, encoder, prompts), {})


def generate_resumable(
    task: Task[SubjectSettings], encoder: PromptEncoder, prompts: list[PromptRow]
) -> Iterator[GenerationRow]:
    """Yield a generation for each prompt, in saved chunks. The model is loaded only if a chunk is missing."""

    @cache
    def load_engine() -> Engine:
        """Create an engine that fits the longest prompt with its output and any reasoning."""
        max_length = max(len(row["context_ids"]) + len(row["target_ids"]) + row["new_tokens"] for row in prompts)
        if task.settings.other is not None:
            load_other_encoder(task).check_length(max_length, "The longest prompt, with its output,")
        max_length = add_reasoning_length(encoder, max_length)
        return create_engine(encoder, task.settings.engine, task.runtime, max_length=max_length, subject=task)

    return map_resumable(
        task,
        prompts,
        lambda chunk: answer_prompts(load_engine(), encoder, chunk),
        GenerationRow,
        chunk_size=get_chunk_size(task.runtime),
        unit="prompts",
        total=len(prompts),
    )


def answer_prompts(engine: Engine, encoder: PromptEncoder, prompts: Sequence[PromptRow]) -> list[GenerationRow]:
    """Return, in order, each prompt's generated text, target log-probabilities or most probable choice."""
    generations = []
    groups = defaultdict(list)
    for prompt in prompts:
        generation = GenerationRow(
            benchmark=prompt["benchmark"],
            id=prompt["id"],
            cluster=prompt["cluster"],
            prompt=prompt["prompt"],
            reference=prompt["reference"],
            output=None,
            logp=None,
            tokens=None,
            detail=prompt.get("detail"),
            rival_logp=None,
        )
        generations.append(generation)
        if prompt["new_tokens"]:
            fill_group = _fill_texts
        elif prompt["target_ids"]:
            fill_group = _fill_logps
        else:
            fill_group = _fill_choices
        groups[fill_group, tuple(prompt.get("choice_ids") or ())].append((prompt, generation))
    for (fill_group, _), group in groups.items():
        fill_group(engine, encoder, group)
    return generations


def generate_texts(engine: Engine, encoder: PromptEncoder, requests: Sequence[TextRequest]) -> list[str]:
    """Return each request's text, cut at its end condition. Requests with equal engine parameters share batches.

    The text of an answer starts after the model's think block, which counts towards no limit or end condition.
    """

    def build_engine_request(request: TextRequest) -> Request:
        """Return the engine's form of `request`, which ends early at its stop strings or word limit."""

        def has_ended(output_ids: list[int]) -> bool:
            """Return whether `output_ids` reach a stop string or the word limit."""
            return request.params.find_end(encoder.decode_continuation(request.context_ids, output_ids)) is not None

        should_stop = has_ended if request.params.stop or request.params.words else None
        return Request(request.context_ids, request.new_tokens, request.seed, should_stop=should_stop)

    indices_by_params = defaultdict(list)
    for index, request in enumerate(requests):
        indices_by_params[request.params.engine_params].append(index)
    texts = [""] * len(requests)
    for engine_params, indices in indices_by_params.items():
        engine_requests = [build_engine_request(requests[index]) for index in indices]
        # The other requests continue a passage, in which a think marker is ordinary text.
        answer_positions = {
            position
            for position, engine_request in enumerate(engine_requests)
            if engine_params.eos == "stop" or encoder.is_reply_prompt(engine_request.ids)
        }
        results = generate_after_reasoning(engine, encoder, engine_requests, engine_params, answer_positions)
        for position, (index, (context, completion)) in enumerate(zip(indices, results, strict=True)):
            reply_index = _find_reply_index(encoder, completion.ids) if position in answer_positions else 0
            context_ids = context.ids + completion.ids[:reply_index]
            text = encoder.decode_continuation(context_ids, completion.ids[reply_index:])
            # An engine may generate past the end condition.
            texts[index] = text[: requests[index].params.find_end(text)]
    return texts


def _find_reply_index(encoder: PromptEncoder, output_ids: list[int]) -> int:
    """Return the index at which the reply starts in `output_ids`. Raises `UserError` if they have no reply."""
    reply_index = encoder.find_reply_index(output_ids)
    if reply_index is None:
        raise UserError(
            f"An output of {encoder.name} ends inside a think block after {len(output_ids):,} tokens, so it has no "
            "reply to score. Raise the benchmark's new_tokens, or use a model with a longer context."
        )
    return reply_index


def _build_scoring_contexts(engine: Engine, encoder: PromptEncoder, group: _PromptGroup) -> list[list[int]]:
    """Return each prompt's context. If the model's turn starts there, it includes the think block that it writes."""
    target_lengths: dict[tuple[int, ...], int] = defaultdict(int)
    for prompt, _ in group:
        if encoder.is_reply_prompt(prompt["context_ids"]):
            key = tuple(prompt["context_ids"])
            target_lengths[key] = max(
                target_lengths[key], len(prompt["target_ids"]), len(prompt.get("rival_ids") or ()), 1
            )
    contexts = generate_reasoning(
        engine, encoder, [Request(list(ids), length) for ids, length in target_lengths.items()]
    )
    extended_ids = {key: context.ids for key, context in zip(target_lengths, contexts, strict=True)}
    return [extended_ids.get(tuple(prompt["context_ids"]), prompt["context_ids"]) for prompt, _ in group]


def check_logp(logp: float, description: str, engine: Engine, encoder: PromptEncoder) -> float:
    """Return `logp` if it is finite, or -inf from an engine that masks tokens. Otherwise raise `UserError`."""
    if not (math.isfinite(logp) or (logp == -math.inf and engine.masks_tokens)):
        raise UserError(
            f"{encoder.name} gives {description} a log-prob of {logp}: its weights are broken. "
            "Check the checkpoint for NaN or infinite values."
        )
    return logp


def _fill_texts(engine: Engine, encoder: PromptEncoder, group: _PromptGroup) -> None:
    """Generate a text for each prompt in `group`, and store it in the `output` of its generation row."""
    requests = []
    for prompt, _ in group:
        decoding = prompt.get("decoding")
        params = OutputParams.model_validate_json(decoding) if decoding else EXTRACTION_PARAMS
        requests.append(TextRequest(prompt["context_ids"], prompt["new_tokens"], params, prompt.get("seed") or 0))
    for (_, generation), text in zip(group, generate_texts(engine, encoder, requests), strict=True):
        generation["output"] = text


def _fill_logps(engine: Engine, encoder: PromptEncoder, group: _PromptGroup) -> None:
    """Set `logp` and `tokens` of each generation row in `group`, and `rival_logp` if its prompt has `rival_ids`."""
    contexts = _build_scoring_contexts(engine, encoder, group)
    logps = engine.score_targets(
        [(ids, prompt["target_ids"]) for ids, (prompt, _) in zip(contexts, group, strict=True)]
    )
    for (prompt, generation), logp in zip(group, logps, strict=True):
        generation["logp"] = check_logp(logp, prompt["id"], engine, encoder)
        generation["tokens"] = len(prompt["target_ids"])
    rivals = [
        (context_ids, ids, row)
        for context_ids, (prompt, row) in zip(contexts, group, strict=True)
        if (ids := prompt.get("rival_ids"))
    ]
    logps = engine.score_targets([(context_ids, rival_ids) for context_ids, rival_ids, _ in rivals])
    for (_, _, generation), logp in zip(rivals, logps, strict=True):
        generation["rival_logp"] = check_logp(logp, generation["id"], engine, encoder)


def _fill_choices(engine: Engine, encoder: PromptEncoder, group: _PromptGroup) -> None:
    """Set each `output` in `group` to the most probable choice token. Raises `UserError` if there are no choices."""
    first_prompt = group[0][0]
    choice_ids = first_prompt.get("choice_ids")
    if not choice_ids:
        raise UserError(
            f"The prompt {first_prompt['id']} of {first_prompt['benchmark']} has new_tokens 0, no target_ids and no "
            "choices. Its benchmark kind must set one of them."
        )
    all_logps = engine.compute_next_logps(_build_scoring_contexts(engine, encoder, group), choice_ids)
    for (prompt, generation), logps in zip(group, all_logps, strict=True):
        check_logp(sum(logps), prompt["id"], engine, encoder)
        generation["output"] = encoder.decode([choice_ids[logps.index(max(logps))]])
