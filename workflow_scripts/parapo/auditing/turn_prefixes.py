"""The ways in which a chat model's conversation can precede a passage: without reasoning, and after reasoning."""

import json
from collections.abc import Iterable, Sequence

from parapo.auditing.prompts import TurnPrefix
from parapo.decoding.engine import Engine, Request
from parapo.decoding.reasoning import generate_reasoning
from parapo.modeling.chat_template import Message, split_reasoning_turn
from parapo.modeling.tokenization import PromptEncoder, add_system_prompt

_CONTENT_MARKER = "parapo-content-marker"


def build_user_prefix(conversation: str, encoder: PromptEncoder, system: str | None) -> TurnPrefix:
    """Return the chat template's text up to the content of a user's turn that follows the JSON list `conversation`."""
    messages = add_system_prompt([*json.loads(conversation), {"role": "user", "content": _CONTENT_MARKER}], system)
    (ids,) = encoder.encode_rendered(
        messages, lambda turns: [encoder.template.render_reply_prompt(turns).rpartition(_CONTENT_MARKER)[0]]
    )
    return TurnPrefix("template, as the user", ids)


def build_turn_prefixes(
    conversations: Iterable[str], engine: Engine, encoder: PromptEncoder, system: str | None
) -> dict[str, list[TurnPrefix]]:
    """Return the distinct prefixes for each of `conversations`, which are JSON lists of turns.

    The list is empty for an empty conversation and for a base model. A model with no think block has one prefix,
    unless the conversation has a trace.
    """
    prefixes: dict[str, list[TurnPrefix]] = {conversation: [] for conversation in conversations}
    reasoning_prompts: dict[tuple[str, tuple[int, ...]], Request] = {}
    for conversation, candidates in prefixes.items():
        if not (encoder.is_chat and (messages := json.loads(conversation))):
            continue
        messages = add_system_prompt(messages, system)
        turns, reasoning_turn = split_reasoning_turn(messages)
        reply_ids, training_ids, *generation_prompts = _encode_prompts(turns, encoder)
        is_trace = bool(reasoning_turn and not reasoning_turn["content"])
        if reasoning_turn:
            name = "template, as reasoning" if is_trace else "template, after the row's reasoning"
            candidates += (TurnPrefix(name, ids) for ids in _encode_trace_prompts(messages, encoder))
        candidates += (TurnPrefix("template", ids) for ids in (reply_ids, training_ids, generation_prompts[0]))
        if not is_trace:
            reasoning_prompts |= {(conversation, tuple(ids)): Request(ids, 0) for ids in generation_prompts}
    contexts = generate_reasoning(engine, encoder, list(reasoning_prompts.values()))
    for ((conversation, _), request), context in zip(reasoning_prompts.items(), contexts, strict=True):
        if context.ids != request.ids:
            prefixes[conversation].append(TurnPrefix("template, after the model's reasoning", context.ids))
    return {conversation: _remove_duplicates(candidates) for conversation, candidates in prefixes.items()}


def _remove_duplicates(prefixes: list[TurnPrefix]) -> list[TurnPrefix]:
    """Return the first of `prefixes` for each distinct sequence of ids."""
    all_ids = [prefix.ids for prefix in prefixes]
    return [prefix for index, prefix in enumerate(prefixes) if all_ids.index(prefix.ids) == index]


def _encode_prompts(turns: Sequence[Message], encoder: PromptEncoder) -> list[list[int]]:
    """Return the reply prompt, the training prompt, and the generation prompts by default and with thinking on."""
    template = encoder.template
    return encoder.encode_rendered(
        turns,
        lambda escaped: [
            template.render_reply_prompt(escaped),
            template.render_training_prompt(escaped),
            template.render_generation_prompt(escaped, thinking=None),
            template.render_generation_prompt(escaped, thinking=True),
        ],
    )


def _encode_trace_prompts(messages: list[Message], encoder: PromptEncoder) -> list[list[int]]:
    """Return the prompts for `messages`, whose last turn has `REASONING_ROLE`."""
    return encoder.encode_rendered(
        messages, lambda escaped: encoder.template.render_trace_prompts(escaped[:-1], escaped[-1])
    )
