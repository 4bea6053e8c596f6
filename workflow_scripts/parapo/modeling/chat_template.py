"""Render a conversation with a tokenizer's chat template, up to the position at which a reply or a trace starts.

The formats are derived by rendering probe conversations, so they do not depend on a list of models.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateError

from parapo.errors import UserError
from parapo.modeling.think_blocks import DEFAULT_MARKERS, KNOWN_MARKERS, ThinkMarkers, find_open_block

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, str]
"""One chat turn, with the keys "role" and "content"."""
REASONING_ROLE = "reasoning"
"""The role of an optional last turn that holds the reply's trace. If its content is empty, the trace follows it."""
TEMPLATE_DATE = datetime(2024, 7, 26, tzinfo=UTC)
"""The value of the templates' clock. Llama 3's templates use this date when they have no clock."""
_DATE_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ"]
_DATE_FILTERS = "".join(f"|replace({name!r}, {TEMPLATE_DATE.strftime(name)!r})" for name in _DATE_DIRECTIVES)
_CLOCK_MACRO = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}\n"
"""Shadows the `strftime_now` of transformers, which passes only plain data, and so no function, to a template."""
_REQUEST = "\ue000"
_TRACE = "\ue001"
_REPLY = "\ue002"
_PROBE_TURN = {"role": "user", "content": _REQUEST}
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class _PromptFormat(NamedTuple):
    """The generation prompt with the template's switch set to `thinking`, and its end `removed` replaced by `added`.

    A `thinking` of None leaves the switch at the template's default.
    """

    thinking: bool | None
    removed: str = ""
    added: str = ""


def _merge_turns(turns: Sequence[Message]) -> list[Message]:
    """Return `turns` with each run of turns that have the same role joined into one turn."""
    return [
        {"role": role, "content": "\n\n".join(turn["content"] for turn in group if turn["content"])}
        for role, group in groupby(turns, lambda turn: turn["role"])
    ]


def iter_turn_layouts(turns: Sequence[Message]) -> Iterator[list[Message]]:
    """Yield `turns` as given, then as a system turn and alternating turns, then as alternating turns alone."""
    if turns:
        yield list(turns)
    empty_request = [{"role": "user", "content": ""}]
    for system_count in (int(bool(turns) and turns[0]["role"] == "system"), 0):
        dialogue = [turn if turn["role"] == "assistant" else turn | {"role": "user"} for turn in turns[system_count:]]
        yield [*turns[:system_count], *_merge_turns([*empty_request, *dialogue, *empty_request])]


def split_reasoning_turn(messages: Sequence[Message]) -> tuple[Sequence[Message], Message | None]:
    """Return the conversation's turns, and its last turn separately if that has `REASONING_ROLE`."""
    if messages and messages[-1]["role"] == REASONING_ROLE:
        return messages[:-1], messages[-1]
    return messages, None


class ChatTemplate:
    """The chat template of `tokenizer`. `model_name` identifies the model in errors."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", model_name: str) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name

    def render_reply_prompt(self, messages: Sequence[Message]) -> str:
        """Return the text that precedes the reply. Thinking is off, or the block is empty, unless there is a trace."""
        turns, reasoning_turn = split_reasoning_turn(messages)
        if reasoning_turn:
            return self.render_trace_prompts(turns, reasoning_turn)[0]
        return self._render_prompt(turns, self._reply_format)

    def render_generation_prompt(self, turns: Sequence[Message], thinking: bool | None) -> str:
        """Return the template's own generation prompt, with its thinking switch on, off, or at its default (None)."""
        return self._render_prompt(turns, _PromptFormat(thinking))

    def render_training_prompt(self, turns: Sequence[Message]) -> str:
        """Return the text that precedes a reply with no trace when the template renders a finished conversation."""
        return self._render_prompt(turns, self._training_format)

    def render_trace_prompts(self, turns: Sequence[Message], reasoning_turn: Message) -> list[str]:
        """Return the texts that can precede the reply after the trace in `reasoning_turn`, or an empty turn's trace.

        The turn's optional "open" and "close" are the markers that enclosed the trace in the corpus's own text.
        """
        trace = reasoning_turn["content"].strip()
        prompts = [self._render_prompt(turns, trace_format) for trace_format in self._trace_formats]
        if "open" in reasoning_turn and not self._render_reasoning_tail(True):
            inline_block = reasoning_turn["open"] + _TRACE + reasoning_turn["close"]
            prompts.insert(0, self.render_training_prompt(turns) + inline_block)
        parts = (prompt.rpartition(_TRACE) for prompt in prompts)
        return [before + trace + after if trace else before for before, _, after in parts]

    def render_reply_end(self) -> str:
        """Return the text that the template writes after the last reply."""
        return self._render_finished_tail(None).partition(_REPLY)[2]

    def get_closing_text(self, markers: ThinkMarkers) -> str:
        """Return the text between a trace and its reply, with the template's whitespace if it renders such a block."""
        rendered = self._render_reasoning_tail(True).partition(_TRACE)[2]
        return rendered if markers.closing in rendered else f"\n{markers.closing}\n\n"

    @cached_property
    def think_markers(self) -> tuple[ThinkMarkers, ...]:
        """`KNOWN_MARKERS`, and the template's own markers if it renders a trace with others."""
        before, _, after = self._render_reasoning_tail(True).partition(_TRACE)
        tags = _TAG.findall(before)
        if tags and after.strip() and not any(markers.closing in after for markers in KNOWN_MARKERS):
            return (*KNOWN_MARKERS, ThinkMarkers(tags[-1], after.strip()))
        return KNOWN_MARKERS

    @cached_property
    def reply_separator(self) -> str:
        """The whitespace that the template writes between the generation prompt and a reply, as Mistral's does."""
        prompt_tail = self._render_generation_tail(False) + self._reply_format.added
        stripped_tail = prompt_tail.rstrip(" ")
        gap = self._render_finished_tail(False).partition(_REPLY)[0].removeprefix(stripped_tail)
        return gap if gap.isspace() else prompt_tail.removeprefix(stripped_tail)

    @cached_property
    def _reply_format(self) -> _PromptFormat:
        """The prompt with thinking off, extended by what the template still needs before a reply."""
        prompt_tail = self._render_generation_tail(False)
        finished_tail = self._render_finished_tail(False).partition(_REPLY)[0]
        if finished_tail.startswith(prompt_tail) and finished_tail.removeprefix(prompt_tail).strip():
            return _PromptFormat(False, added=finished_tail.removeprefix(prompt_tail))
        if markers := find_open_block(prompt_tail, self.think_markers):
            return _PromptFormat(False, added=self.get_closing_text(markers))
        return _PromptFormat(False)

    @cached_property
    def _training_format(self) -> _PromptFormat:
        """The prompt format before a finished reply, or the generation format if the template omits the reply."""
        tail, reply, _ = self._render_finished_tail(None).partition(_REPLY)
        return self._build_format(None, tail) if reply else self._reply_format

    @cached_property
    def _trace_formats(self) -> list[_PromptFormat]:
        """The formats with thinking on and at its default. Each has `_TRACE` in place of the trace."""
        formats = [
            self._build_format(thinking, tail)
            for thinking in (True, None)
            if (tail := self._render_reasoning_tail(thinking))
        ]
        opened = find_open_block(self._render_generation_tail(True), self.think_markers)
        opening = "" if opened else f"{DEFAULT_MARKERS.opening}\n"
        return formats or [
            _PromptFormat(True, added=opening + _TRACE + self.get_closing_text(opened or DEFAULT_MARKERS))
        ]

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether the template reads a turn's content only as a list of parts, as some vision models' templates do."""
        turn = _PROBE_TURN | {"content": [{"type": "text", "text": _REQUEST}]}
        return _REQUEST not in self._try_render([_PROBE_TURN]) and _REQUEST in self._try_render([turn])

    def _build_format(self, thinking: bool | None, tail: str) -> _PromptFormat:
        """Return the format whose text after the user's content is `tail`."""
        prompt_tail = self._render_generation_tail(thinking)
        shared_length = len(commonprefix([prompt_tail, tail]))  # noqa: RUF071
        return _PromptFormat(thinking, prompt_tail[shared_length:], tail[shared_length:])

    def _render_generation_tail(self, thinking: bool | None) -> str:
        """Return the generation prompt's text after the user's content."""
        return self._try_render(self._convert_turns([_PROBE_TURN]), thinking).rpartition(_REQUEST)[2]

    def _render_finished_tail(self, thinking: bool | None, **reply_fields: str) -> str:
        """Return a finished conversation's text after the user's content. The reply's content is `_REPLY`."""
        request, reply = self._convert_turns([_PROBE_TURN, {"role": "assistant", "content": _REPLY}])
        return self._try_render([request, {**reply, **reply_fields}], thinking, finished=True).rpartition(_REQUEST)[2]

    def _render_reasoning_tail(self, thinking: bool | None) -> str:
        """Return the text from the user's content to a reply that has `_TRACE`, or "" if the template omits traces."""
        tail = self._render_finished_tail(thinking, reasoning_content=_TRACE, reasoning=_TRACE).partition(_REPLY)[0]
        return tail if _TRACE in tail else ""

    def _render_prompt(self, turns: Sequence[Message], prompt_format: _PromptFormat) -> str:
        """Return the prompt text for `turns` in `prompt_format`. Raises `UserError` if the template rejects them."""
        layout = self._select_layout(turns)
        try:
            prompt = self._render(self._convert_turns(layout), prompt_format.thinking)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(turn["role"] for turn in layout)
            raise UserError(f"The chat template of {self._model_name} rejects the turns {roles}: {error}") from None
        return prompt.removesuffix(prompt_format.removed) + prompt_format.added

    def _select_layout(self, turns: Sequence[Message]) -> list[Message]:
        """Return the first layout of `turns` that the template accepts and from which it drops the fewest turns."""
        probe_turns = [
            {"role": turn["role"], "content": turn["content"] and f"{_REQUEST}{index}{_REQUEST}"}
            for index, turn in enumerate(turns)
        ]
        contents = [turn["content"] for turn in probe_turns if turn["content"]]
        best_count, best_layout, is_accepted = 0, list(turns), False
        for layout, probe_layout in zip(iter_turn_layouts(turns), iter_turn_layouts(probe_turns), strict=True):
            prompt = self._try_render(self._convert_turns(probe_layout))
            rendered_count = sum(content in prompt for content in contents)
            if prompt and rendered_count == len(contents):
                return layout
            is_accepted |= bool(prompt)
            if rendered_count > best_count:
                best_count, best_layout = rendered_count, layout
        if is_accepted and not best_count:
            raise UserError(
                f"The chat template of {self._model_name} drops the {turns[-1]['role']} prompt. Set `chat: false`."
            )
        return best_layout

    def _convert_turns(self, turns: Sequence[Message]) -> list[Mapping[str, object]]:
        """Return `turns` with their content in the form that the template reads."""
        if self._needs_content_parts:
            return [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return list(turns)

    def _try_render(
        self, turns: Sequence[Mapping[str, object]], thinking: bool | None = None, *, finished: bool = False
    ) -> str:
        """Return the result of `_render`, or "" if the template rejects `turns`."""
        try:
            return self._render(turns, thinking, finished=finished)
        except (TemplateError, TypeError):
            return ""

    def _render(self, turns: Sequence[Mapping[str, object]], thinking: bool | None, *, finished: bool = False) -> str:
        """Return `turns` in the template, followed by the generation prompt unless `finished`."""
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        source = self._tokenizer.get_chat_template()
        if "strftime_now" in source:
            source = _CLOCK_MACRO + source
        return self._tokenizer.apply_chat_template(
            turns, chat_template=source, tokenize=False, add_generation_prompt=not finished, **switches
        )
