"""Let a reasoning model write its think block, so that the text generated or scored after it is the reply."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from parapo.config.generation import GenerationParams
from parapo.decoding.engine import Completion, Engine, Request
from parapo.modeling.think_blocks import ThinkMarkers, find_leading_block, is_partial_opening
from parapo.modeling.tokenization import PromptEncoder

MAX_REASONING_TOKENS = 2048
"""A think block may have this many tokens, in addition to the reply's own limit."""
_MAX_MARKER_TOKENS = 32
"""The number of tokens that is enough for a marker, even if the tokenizer splits it into characters."""
_GREEDY_PARAMS = GenerationParams(eos="stop")


@dataclass(frozen=True)
class ReplyContext:
    """A prompt and the model's think block, if it wrote one. The reply starts after `ids`."""

    ids: list[int]
    is_finished: bool = True
    """False if the model did not close its think block, so that the closing marker was inserted."""


def add_reasoning_length(encoder: PromptEncoder, token_count: int) -> int:
    """Return the sequence length that an engine needs for `token_count` tokens of prompt and reply, plus reasoning."""
    return min(token_count + MAX_REASONING_TOKENS + 2 * _MAX_MARKER_TOKENS, encoder.max_length)


def generate_reasoning(
    engine: Engine, encoder: PromptEncoder, requests: Sequence[Request], params: GenerationParams = _GREEDY_PARAMS
) -> list[ReplyContext]:
    """Return each request's prompt, followed by the think block that the model writes when sampled with `params`.

    A prompt is unchanged if the model writes no think block, or if its context cannot also hold `max_new_tokens`.
    """
    params = GenerationParams(eos="stop", temperature=params.temperature, top_p=params.top_p)
    contexts = [ReplyContext(request.ids) for request in requests]
    candidates = {}
    for index, request in enumerate(requests):
        prompt_ids = encoder.remove_empty_think_block(request.ids)
        free_length = encoder.max_length - len(prompt_ids) - request.max_new_tokens - _MAX_MARKER_TOKENS
        if free_length > 0:
            candidates[index] = Request(prompt_ids, min(free_length, MAX_REASONING_TOKENS), request.seed)
    detected = _detect_think_blocks(engine, encoder, candidates, params)
    block_requests = [_build_block_request(encoder, candidates[index], markers) for index, markers in detected.items()]
    completions = engine.generate(block_requests, params) if block_requests else []
    for (index, markers), request, completion in zip(detected.items(), block_requests, completions, strict=True):
        text = encoder.decode(completion.ids, keep_special=True)
        if markers.closing in text:
            reply_index = encoder.find_token_after(completion.ids, text.index(markers.closing) + len(markers.closing))
            contexts[index] = ReplyContext(request.ids + completion.ids[:reply_index])
        else:
            closing_ids = encoder.encode_block_closing(markers)
            contexts[index] = ReplyContext(request.ids + completion.ids + closing_ids, is_finished=False)
    return contexts


def generate_after_reasoning(
    engine: Engine,
    encoder: PromptEncoder,
    requests: Sequence[Request],
    params: GenerationParams,
    answer_indices: Container[int],
) -> list[tuple[ReplyContext, Completion]]:
    """Return each request's completion and the context that it follows.

    For the requests at `answer_indices`, that context includes the model's think block. A request is generated twice
    only if its output starts one.
    """
    direct_requests = {
        index: request
        for index, request in enumerate(requests)
        if index not in answer_indices or not encoder.expects_think_block(request.ids)
    }
    completions = engine.generate(list(direct_requests.values()), params) if direct_requests else []
    results = {
        index: (ReplyContext(request.ids), completion)
        for (index, request), completion in zip(direct_requests.items(), completions, strict=True)
        if index not in answer_indices or not _may_start_think_block(encoder, completion.ids)
    }
    if pending := {index: request for index, request in enumerate(requests) if index not in results}:
        contexts = generate_reasoning(engine, encoder, list(pending.values()), params)
        reply_requests = [
            replace(request, ids=context.ids) for request, context in zip(pending.values(), contexts, strict=True)
        ]
        results.update(zip(pending, zip(contexts, engine.generate(reply_requests, params), strict=True), strict=True))
    return [results[index] for index in range(len(requests))]


def generate_replies(
    engine: Engine, encoder: PromptEncoder, requests: Sequence[Request], params: GenerationParams
) -> list[tuple[str, str] | None]:
    """Return each request's reply after its think block and the finish reason, or None if the block is unfinished."""
    replies: list[tuple[str, str] | None] = []
    for context, completion in generate_after_reasoning(engine, encoder, requests, params, range(len(requests))):
        reply_index = encoder.find_reply_index(completion.ids) if context.is_finished else None
        replies.append(
            None if reply_index is None else (encoder.decode(completion.ids[reply_index:]), completion.finish_reason)
        )
    return replies


def _may_start_think_block(encoder: PromptEncoder, output_ids: list[int]) -> bool:
    """Return whether `output_ids` start with an opening marker, or were cut off before one could be complete."""
    text = encoder.decode(output_ids[: 2 * _MAX_MARKER_TOKENS], keep_special=True)
    markers = encoder.think_markers
    return bool(text) and (is_partial_opening(text, markers) or find_leading_block(text, markers) is not None)


def _detect_think_blocks(
    engine: Engine, encoder: PromptEncoder, requests: dict[int, Request], params: GenerationParams
) -> dict[int, ThinkMarkers]:
    """Return, by key of `requests`, the markers of each think block that a prompt or the model's first tokens open."""
    known_markers = encoder.think_markers

    def is_decided(ids: list[int]) -> bool:
        """Return whether `ids` suffice to determine if the output starts with an opening reasoning marker."""
        # A marker's non-ASCII character can span several tokens.
        return not is_partial_opening(encoder.decode(ids, keep_special=True).rstrip("\ufffd"), known_markers)

    detected = {key: encoder.find_open_block(request.ids) for key, request in requests.items()}
    probes = {
        key: replace(request, max_new_tokens=min(request.max_new_tokens, _MAX_MARKER_TOKENS), should_stop=is_decided)
        for key, request in requests.items()
        if not detected[key]
    }
    completions = engine.generate(list(probes.values()), params) if probes else []
    for key, completion in zip(probes, completions, strict=True):
        detected[key] = find_leading_block(encoder.decode(completion.ids, keep_special=True), known_markers)
    return {key: markers for key, markers in detected.items() if markers}


def _build_block_request(encoder: PromptEncoder, request: Request, markers: ThinkMarkers) -> Request:
    """Return `request` with a stop condition: the first visible text after the closing marker."""

    def has_reply_started(ids: list[int]) -> bool:
        """Return whether the last tokens of `ids` have visible text after the closing reasoning marker."""
        text = encoder.decode(ids[-2 * _MAX_MARKER_TOKENS :], keep_special=True)
        return bool(text.partition(markers.closing)[2].strip())

    return replace(request, should_stop=has_reply_started)
