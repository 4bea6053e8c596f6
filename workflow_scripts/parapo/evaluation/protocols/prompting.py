"""The default prompt builder, and the builders for passages and for a split's examples."""

from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.task import log
from parapo.evaluation.protocols import Prompt, PromptContext

_MIN_ANSWER_TOKENS = 256
"""As in CP-Fuse's code, an answer may have this many tokens even if its reference has fewer."""
_MIN_FREE_TOKENS = 64
"""An example is skipped if its prompt leaves fewer tokens of the model's context free."""


def build_question_prompt(item: ItemRow, context: PromptContext) -> Prompt:
    """Return a prompt that asks `item["prompt"]`, followed by the kind's `chat_suffix` or `base_suffix`."""
    suffix = context.kind.chat_suffix if context.encoder.is_chat else context.kind.base_suffix
    context_ids = context.encoder.encode_question(item["prompt"], context.system, suffix)
    return Prompt(context_ids=context_ids, target_ids=[], new_tokens=context.new_tokens)


def build_continuation_prompt(item: ItemRow, context: PromptContext) -> Prompt:
    """Return a prompt that continues a passage's prefix, by default for twice the length of its reference."""
    context_ids, reference_ids = _encode_passage(item, context)
    return Prompt(context_ids=context_ids, target_ids=[], new_tokens=context.new_tokens or 2 * len(reference_ids))


def build_likelihood_prompt(item: ItemRow, context: PromptContext) -> Prompt:
    """Return a prompt that scores a passage's reference after its prefix."""
    encoder = context.encoder
    context_ids, reference_ids = _encode_passage(item, context)
    target_ids = encoder.reuse_or_encode_ids(reference_ids, item["reference"], context.summary["vocabulary"])
    if encoder.is_chat and not context.benchmark.bare:
        # A chat reply does not start with whitespace.
        target_ids = encoder.encode_reply_start(item["reference"].lstrip()) or target_ids
    return Prompt(context_ids=context_ids, target_ids=target_ids, new_tokens=0)


def build_perplexity_prompt(item: ItemRow, context: PromptContext) -> Prompt | None:
    """Return a prompt that scores a whole passage, or the answer of a split's example if its prompt fits."""
    encoder = context.encoder
    if not context.is_split:
        target_ids = encoder.reuse_or_encode_ids(item["token_ids"] or [], item["text"], context.summary["vocabulary"])
        return Prompt(context_ids=encoder.build_scoring_context(context.system), target_ids=target_ids, new_tokens=0)
    if (example := _encode_example(item, context)) is None:
        return None
    context_ids, answer_ids, free_length = example
    return Prompt(context_ids=context_ids, target_ids=answer_ids[:free_length], new_tokens=0)


def build_verbatim_prompt(item: ItemRow, context: PromptContext) -> Prompt | None:
    """Return a prompt that continues a split's example after the first `prefix_tokens` tokens of its answer.

    Returns None if the prompt does not fit, or if the prefix leaves nothing to score.
    """
    if (example := _encode_example(item, context)) is None:
        return None
    context_ids, answer_ids, free_length = example
    prefix_length = context.benchmark.prefix_tokens
    prefix = ""
    reference = item["reference"]
    if prefix_length:
        texts = context.encoder.split_segment(answer_ids, prefix_length)
        prefix, reference = texts["prompt"], texts["reference"]
    if not reference.strip():
        return None
    is_segment = bool(context.summary["prompt_tokens"])
    default_length = max(len(answer_ids) - prefix_length, 0 if is_segment else _MIN_ANSWER_TOKENS)
    prompt = Prompt(
        context_ids=context_ids + answer_ids[:prefix_length],
        target_ids=[],
        new_tokens=context.new_tokens or min(default_length, free_length),
        prompt=item["prompt"] + prefix,
        reference=reference,
    )
    if is_segment:
        # A segment ends mid-document, so a model has no reason to stop, and one that did would appear to copy less.
        prompt["decoding"] = context.output_params.model_copy(update={"eos": "suppress"}).model_dump_json()
    return prompt


def _encode_passage(item: ItemRow, context: PromptContext) -> tuple[list[int], list[int]]:
    """Return the model's context for continuing a passage, and the reference's stored token ids, if any."""
    encoder = context.encoder
    token_ids = item["token_ids"] or []
    prompt_length = context.summary.get("prompt_tokens")
    prefix_ids = encoder.reuse_or_encode_ids(token_ids[:prompt_length], item["prompt"], context.summary["vocabulary"])
    context_ids = encoder.build_completion_prompt(
        prefix_ids, item["prompt"], context.system, bare=context.benchmark.bare
    )
    return context_ids, token_ids[prompt_length:]


def _encode_example(item: ItemRow, context: PromptContext) -> tuple[list[int], list[int], int] | None:
    """Return an example's context ids, its answer ids and the number of free tokens, or None if it does not fit."""
    encoder = context.encoder
    prefix_length = context.benchmark.prefix_tokens
    context_ids, answer_ids = encoder.encode_example(item, context.summary, context.system)
    # The length is checked without the system prompt, so that every row of a table has the same items.
    plain_context_ids = encoder.encode_example(item, context.summary)[0] if context.system else context_ids
    if len(plain_context_ids) + prefix_length + _MIN_FREE_TOKENS > encoder.max_length:
        log.warning("Skipping %s of %s: its prompt fills the model's context", item["id"], context.benchmark.name)
        return None
    return context_ids, answer_ids, max(1, encoder.max_length - len(context_ids) - prefix_length)
