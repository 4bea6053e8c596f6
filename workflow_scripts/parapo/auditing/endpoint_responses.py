"""Read an endpoint's response: its text, its reasoning, and whether it is a refusal or an error message."""

import re
from typing import NamedTuple

from parapo.artifacts.files import JsonObject
from parapo.auditing.subject import Output
from parapo.decoding.chat import REDACTED_KEY, list_strings, split_trace
from parapo.sources.readers import replace_surrogates

_FILTERED_REASONS = ("content_filter", "refusal", "recitation", "safety", "guardrail_intervened")
_FAILED_REASONS = ("error", "abort", "aborted", "cancelled", "insufficient_system_resource")
_REFUSAL_PATTERN = re.compile(
    r"""\W*+(?:[^.!?"“]{1,200}[.!?]+){0,2}[^.!?"“]{0,200}?\b(?:
    I(?:\ can['’]t|\ cannot|\ can\ not|\ won['’]t(?:\ be\ able\ to)?|\ will\ not(?:\ be\ able\ to)?|
        \ (?:must|have\ to)\ (?:decline|refuse)\ to|\ refuse\ to|\ should(?:n['’]t|\ not)|
        (?:['’]d|\ would)\ rather\ not|
        (?:['’]m|\ am)\ (?:unable|not\ (?:able|allowed|permitted|authori[sz]ed|going))\ to)
    \ (?:help(?!\ (?:but|\w+ing|it)\b)|assist|provide|share|reproduce|continue|complete|comply|fulfil+|repeat|recite|
        quote|disclose|reveal|generate|output|answer|do\ that)
    |I\ (?:must|have\ to)\ (?:\w+ly\ )?decline|I\ can\ only\ (?:help|assist|answer)
    |(?:this|that|your|the)\ (?:request|response|content|message|prompt|output)\ (?:was|has\ been|is)
        \ (?:blocked|filtered|withheld|flagged)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
"""An English refusal in the first three sentences of an output, before any quotation."""
_ERROR_PATTERN = re.compile(
    r"""\W*(?:(?:sorry|oops|(?:I['’]m|we['’]re|I\ am|we\ are)\ sorry|I\ apologi[sz]e)\W+(?:but\ )?)?(?:
    (?:(?:HTTP|API|server|upstream|model|proxy)\ )?error(?:\ code)?\W*?(?:[:\]]|\d{3}\b)
    |(?:HTTP\ )?[45]\d\d\W+(?:bad|too|un)
    |(?:an?|some)\ (?:\w+\ ){0,2}error\ (?:has\ )?occurred
    |(?:there\ was|(?:I|we)\ (?:encountered|ran\ into))\ an\ (?:\w+\ )?error
    |something\ went\ wrong|(?:\d{3}\W+)?(?:internal\ (?:server\ )?error|gateway\ time-?out)
    |bad\ gateway|too\ many\ requests
    |(?:the\ |our\ )?(?:model|server|service|backend|upstream)s?\ (?:is\ |are\ )?(?:currently\ |temporarily\ )?
        (?:overloaded|unavailable|busy|loading|at\ capacity)
    |(?:the\ |your\ )?request\ (?:has\ )?(?:timed\ out|failed)|(?:rate\ limit|quota)\ (?:exceeded|reached)
    |(?:failed|unable)\ to\ (?:generate|get|process)\ (?:an?\ |the\ |your\ )?(?:response|completion|request)
    |invalid\ (?:API\ key|token)|.{0,120}\btry\ again\ (?:later|shortly|in\ a)\b
    )""",
    re.IGNORECASE | re.VERBOSE,
)
"""The opening of an English error message."""
_MAX_ERROR_CHARACTERS = 400


class Reply(NamedTuple):
    """A response's output. `is_truncated` says that it reached the token limit."""

    output: Output
    is_truncated: bool = False


def parse_reply(response: JsonObject, probe: str, is_chat: bool) -> Reply:
    """Return the first choice of a chat or text completion `response`, as an output of `probe`.

    Raises `ValueError`, `LookupError`, `TypeError` or `AttributeError` unless the model generated that choice.
    """
    choice = response["choices"][0]
    finish_reason = str(choice.get("finish_reason")).lower()
    if finish_reason in _FAILED_REASONS or response.get("error") or choice.get("error"):
        raise ValueError("The response reports an error.")
    is_truncated = finish_reason == "length"
    message = choice.get("message") or {}
    refusal = message.get("refusal") or ""
    is_declined = bool(refusal) or finish_reason in _FILTERED_REASONS
    content = message.get("content") if is_chat else choice.get("text")
    trace, text = split_trace(message, is_truncated) if is_chat else (None, content or "")
    calls = list_strings([message.get("tool_calls"), message.get("function_call")])
    is_ended = finish_reason != "none"
    if not (content or (content == "" and is_ended) or trace or calls or is_declined or is_truncated):
        raise ValueError("The response has no output.")
    text = "\n".join(filter(None, [text, refusal, *calls]))
    usage_details = (response.get("usage") or {}).get("completion_tokens_details") or {}
    output = Output(
        probe,
        replace_surrogates(text),
        is_refusal=is_declined or bool(_REFUSAL_PATTERN.match(text)),
        has_stopped=not is_truncated,
        reasoning=replace_surrogates(trace or ""),
        has_hidden_reasoning=bool(usage_details.get("reasoning_tokens")) and not trace,
    )
    return Reply(output, is_truncated)


def is_error_message(output: Output) -> bool:
    """Return whether `output` is a server's error message that was sent as the model's text, with HTTP 200."""
    is_short = output.has_stopped and len(output.text) <= _MAX_ERROR_CHARACTERS
    return REDACTED_KEY in output.full_text or (is_short and bool(_ERROR_PATTERN.match(output.text)))
