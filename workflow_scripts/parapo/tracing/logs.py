"""Read the outputs, and their prompts, from logs in any format that a corpus can have."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from parapo.artifacts.files import JsonObject
from parapo.errors import UserError
from parapo.sources import conversations, readers
from parapo.sources.conversations import TURNS_COLUMNS, Message
from parapo.sources.documents import SourceFile, join_name, label_source_files
from parapo.sources.dropped import Omission
from parapo.sources.readers import json_files, json_layouts, streams
from parapo.sources.readers.entries import Entry, InputFile
from parapo.sources.readers.read_errors import translate_errors
from parapo.sources.row_texts import build_field_names
from parapo.tracing.texts import join_strings

_OUTPUT_COLUMNS = (
    *("text", *conversations.RESPONSE_COLUMNS, "outputs", "completions", "responses", "choices", "candidates"),
    *("assistant", "reply", "content", "message", "prediction", "generation", "generations", "generated_text"),
    *("output_text", "response_text", "completion_text", "model_output", "model_response", "response_body"),
)
_MESSAGE_COLUMNS = ("text", "content", "message")
_PROMPT_COLUMNS = (
    *("prompt", "prompts", "prompt_text", "input", "inputs", "input_text", "instruction", "instructions", "question"),
    *("query", "user", "user_message", "system", "system_prompt", "context", "history", "request", "request_body"),
    *("body", *TURNS_COLUMNS),
)
_REASONING_COLUMNS = ("reasoning_content", "reasoning", "thinking")
_ID_COLUMNS = ("id", "output_id", "custom_id", "request_id")
_LINE_SUFFIXES = (".jsonl", ".ndjson", ".log", ".txt", "")
_MAX_LISTED_NAMES = 12
_MAX_OMISSIONS = 100
_MAX_PROMPT_TURNS = 100
"""A reply's prompt is the first turn and this many recent ones, so that a long conversation takes linear time."""
_VAGUE_COLUMNS = frozenset((*_MESSAGE_COLUMNS, "answer"))
"""These may hold a status, a prompt or a label, so a longer text in an unknown field makes the row ambiguous."""
_KNOWN_COLUMNS = frozenset((*_PROMPT_COLUMNS, *_REASONING_COLUMNS, *_ID_COLUMNS, "reference", "target", "expected"))
_MIN_PROSE_CHARACTERS = 48


class LoggedOutput(NamedTuple):
    """One generated text. `prompt` is a string, or nested lists and dictionaries of strings."""

    id: str
    location: str
    part: int
    text: str
    prompt: object


class _UnreadableRow(Exception):
    """A row may hold an output that cannot be read. The message is the reason."""


_normalize_name = lru_cache(maxsize=2**12)(conversations.normalize_name)


def _is_filled(value: object) -> bool:
    # NaN, which is not equal to itself, is how an empty cell is often saved.
    return value is not None and value not in ("", [], {}) and value == value


def _format_id(value: object) -> str:
    """Return an id as text. pandas turns a column of integers into floats if one is missing."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_prose(value: object, min_length: int) -> bool:
    """Return whether `value` is a text of more than `min_length` characters, and not an id or a URL."""
    return isinstance(value, str) and len(value) > min_length and (" " in value or not value.isascii())


def _is_request_message(fields: JsonObject) -> bool:
    """Return whether a row is one message that the model did not write."""
    is_request = str(fields.get("role")).lower() in ("system", "developer", "user", "tool")
    return is_request and fields.keys().isdisjoint({*_OUTPUT_COLUMNS, *TURNS_COLUMNS}.difference(_MESSAGE_COLUMNS))


def _is_api_response(value: object) -> bool:
    """Return whether `value` is a response of OpenAI's or Gemini's API. Raises `_UnreadableRow` for a stream."""
    if not isinstance(value, dict):
        return False
    choices = value.get("choices") or value.get("candidates")
    if isinstance(choices, list) and isinstance(choices[0], dict):
        if "delta" in choices[0]:
            raise _UnreadableRow("a streamed chunk; join the chunks of each reply")
        return not choices[0].keys().isdisjoint(("message", "text", "content"))
    return value.get("object") == "response" or _is_api_response(value.get("body"))


def _list_replies(messages: Sequence[Message]) -> list[tuple[str, object]]:
    """Return each text of the assistant's `messages`, with the other speakers' earlier texts as its prompt."""
    replies: list[tuple[str, object]] = []
    requests: list[str] = []
    for message in messages:
        if message.role == "assistant":
            texts = [message.text, "\n".join(message.reasoning), *map(join_strings, message.tool_calls)]
            prompt = (*requests[:1], *requests[max(1, len(requests) - _MAX_PROMPT_TURNS) :])
            replies += [(text, prompt) for text in texts if text]
        else:
            requests.append(message.text)
    return replies


def _parse_output(column: str, value: object) -> list[tuple[str, object]]:
    """Return the texts in the output field `column`, each with the part of its prompt that is inside the field."""
    parsed = conversations.parse_serialized(value)
    if isinstance(parsed, str):
        return [(parsed, ())]
    response = {column: parsed} if column in ("choices", "candidates") else parsed
    for chunk in parsed if isinstance(parsed, list) else []:
        _is_api_response(chunk)
    if _is_api_response(response):
        choices = conversations.parse_conversations({"response": response})
        return [reply for choice in choices for reply in _list_replies(choice.messages)]
    turns = [parsed] if isinstance(parsed, dict) else parsed
    if conversations.is_conversation(turns) and (replies := _list_replies(conversations.parse_messages(turns, "user"))):
        return replies
    if isinstance(parsed, list) and len(parsed) > 1 and all(type(item) is int for item in parsed):
        raise _UnreadableRow("token ids; decode them")
    if isinstance(parsed, bytes):
        raise _UnreadableRow("a binary value; decode it")
    return [(value if isinstance(value, str) else join_strings(parsed), ())]


@dataclass
class LogReader:
    """Reads the field `output_column`, or else the one that has a usual name. The same holds for `prompt_column`."""

    output_column: str | None = None
    prompt_column: str | None = None
    omissions: Counter[Omission] = field(default_factory=Counter)
    """The files and rows that were not read."""
    output_fields: set[str] = field(default_factory=set)
    """The names of the fields that were read as outputs."""

    def read_outputs(self, source_files: Sequence[SourceFile]) -> Iterator[LoggedOutput]:
        """Yield every output. Raises `UserError` if a file has no output field, or if a row has several."""
        for label, source_file in label_source_files(source_files):
            if source_file.skip_reason:
                self.omissions[Omission(label, source_file.skip_reason)] += 1
            else:
                yield from self._read_file(label, source_file.paths[0])

    def _add_omission(self, label: str, name: str, reason: str, blocks_pass: bool = True) -> None:
        """Count the unread part `name` of the file `label`. After `_MAX_OMISSIONS`, only files are named."""
        self.omissions[Omission(name if len(self.omissions) < _MAX_OMISSIONS else label, reason, blocks_pass)] += 1

    def _read_entries(self, path: Path) -> Iterator[Entry]:
        """Yield the entries of the file `path`. A damaged line of JSONL, as after a crash, does not end the file."""
        columns = (self.output_column,) if self.output_column else (*_OUTPUT_COLUMNS, *TURNS_COLUMNS)
        source = InputFile(path, str(path), columns, read_all=True)
        with translate_errors(source.name, lambda: 0):
            if streams.get_format_suffix(path) not in _LINE_SUFFIXES or not json_files.has_json_rows(source):
                # With `content` as a column, the messages of a conversation would be read as separate rows.
                yield from readers.read_entries(
                    path, *(name for name in columns if name != "content" or self.output_column), read_all=True
                )
                return
            for number, line in enumerate(streams.read_lines(source), 1):
                try:
                    yield json_layouts.build_row(source, number, json.loads(line.lstrip("\ufeff")))
                except (ValueError, RecursionError):
                    if line.strip():
                        yield readers.Unread(f"line {number}", "invalid JSON", may_hold_text=True)

    def _read_file(self, label: str, path: Path) -> Iterator[LoggedOutput]:
        """Yield the outputs in the file `path`, and count what is unread in `omissions`."""
        unknown_row: JsonObject | None = None
        has_output_field = False
        # Some logs have one message in each row.
        earlier_messages: object = ()
        for entry in self._read_entries(path):
            if isinstance(entry, readers.Unread):
                self._add_omission(label, join_name(label, entry.name), entry.reason, entry.may_hold_text)
                continue
            if isinstance(entry, readers.Supplement):
                name = join_name(label, entry.name)
                yield LoggedOutput(name, name, 0, join_strings(entry.value), ())
                continue
            location = f"{join_name(label, entry.member)}:{entry.number}"
            fields = {_normalize_name(key): value for key, value in entry.fields.items()}
            if _is_request_message(fields) and self.output_column in (None, *_MESSAGE_COLUMNS):
                earlier_messages = (earlier_messages, fields)
                continue
            try:
                replies = self._parse_row(fields, location)
            except _UnreadableRow as error:
                self._add_omission(label, location, str(error))
                continue
            if replies is None:
                unknown_row = entry.fields
                self._add_omission(label, location, "no output field")
                continue
            has_output_field = True
            output_id = next(
                (_format_id(fields[name]) for name in _ID_COLUMNS if _is_filled(fields.get(name))), location
            )
            prompt_columns = [_normalize_name(self.prompt_column)] if self.prompt_column else _PROMPT_COLUMNS
            prompts = [earlier_messages, *(fields[name] for name in prompt_columns if name in fields)]
            earlier_messages = ()
            for part, (text, prompt) in enumerate(replies):
                yield LoggedOutput(output_id, location, part, text, (prompts, prompt))
        if unknown_row is not None and not has_output_field:
            expected = self.output_column or "output, completion, response, text or messages with an assistant's reply"
            names = ", ".join(list(build_field_names(unknown_row, is_table=True).values())[:_MAX_LISTED_NAMES])
            raise UserError(f"{path} has no field {expected}. Its fields: {names}. Name one with --output-column.")

    def _parse_row(self, fields: JsonObject, location: str) -> list[tuple[str, object]] | None:
        """Return the outputs of a row and remove their fields, or return None if it has no output field."""
        columns = [_normalize_name(self.output_column)] if self.output_column else _OUTPUT_COLUMNS
        prompt_column = self.prompt_column and _normalize_name(self.prompt_column)
        present = {name: fields.pop(name) for name in columns if name in fields and name != prompt_column}
        if fields.get("object") == "response" and "output" in present:
            # In the Responses API, `text` is a setting, and `output_text` repeats `output`.
            present = {"output": present["output"]}
        filled = {name: value for name, value in present.items() if _is_filled(value)}
        if filled and not self.output_column and filled.keys() <= _VAGUE_COLUMNS:
            min_length = max(_MIN_PROSE_CHARACTERS, *(len(str(value)) for value in filled.values()))
            filled |= {
                name: value
                for name, value in fields.items()
                if name not in _KNOWN_COLUMNS and name != prompt_column and _is_prose(value, min_length)
            }
        if len(filled) > 1 and len(set(map(str, filled.values()))) > 1:
            names = ", ".join(build_field_names(filled).values())
            raise UserError(
                f"{location} has several fields that may be the output: {names}. Name one with --output-column, and "
                "the prompt's field with --prompt-column."
            )
        self.output_fields.update(filled)
        replies = _parse_output(*next(iter(filled.items()))) if filled else []
        if self.output_column:
            return replies if present else None
        for name in (*_REASONING_COLUMNS, "tool_calls"):
            if _is_filled(fields.get(name)):
                replies.append((join_strings(fields[name]), ()))
                self.output_fields.add(name)
        for name in TURNS_COLUMNS:
            if name != prompt_column and _is_filled(fields.get(name)):
                messages = conversations.parse_conversations({name: fields[name]})
                turns = messages[0].messages if messages else []
                if history := _list_replies(turns):
                    del fields[name]
                    self.output_fields.add(name)
                    known_texts = {text for text, _ in replies}
                    requests = tuple(turn.text for turn in turns if turn.role != "assistant")
                    replies = [(text, (requests, prompt)) for text, prompt in replies]
                    replies[:0] = [reply for reply in history if reply[0] not in known_texts]
        return replies if present or replies else None
