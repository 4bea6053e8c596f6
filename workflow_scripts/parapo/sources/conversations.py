"""Recognize the conversations in a row: the layouts of TRL, LLaMA-Factory, axolotl, OpenAI, Anthropic and Gemini.

Nothing here raises for an unknown shape. Such a value gives no message, and `row_texts` still finds its strings.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from parapo.artifacts.files import JsonObject

Turn = dict[str, str]
"""One message of a conversation, with the keys `role` and `content`."""

TURNS_COLUMNS = ("messages", "conversations", "conversation", "contents", "dialog", "dialogue", "turns")
RESPONSE_COLUMNS = ("response", "completion", "output", "answer")
"""Alternative names of a row's only reply."""
_PREFERENCE_COLUMNS = (
    "chosen",
    "rejected",
    "chosen_response",
    "rejected_response",
    "preferred_output",
    "non_preferred_output",
)
_OTHER_REPLY_COLUMNS = ("assistant", "solution", "target", "targets", "completions", "responses", "outputs")
_REPLY_COLUMNS = RESPONSE_COLUMNS + _PREFERENCE_COLUMNS + _OTHER_REPLY_COLUMNS + ("choices", "candidates")
_LABEL_COLUMNS = ("answer", *_OTHER_REPLY_COLUMNS, "choices", "candidates")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_HISTORY_COLUMNS = ("history", "chat_history")
_REQUEST_COLUMNS = ("instruction", "prompt", "question", "query", "problem", "human", "input", "inputs", "context")
_ENVELOPE_COLUMNS = ("request", "body", "params")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "parts", "text", "message")
_TURN_KEYS = frozenset((*_ROLE_KEYS, *_CONTENT_KEYS, "name", "type", "tool_calls", "tool_call_id"))
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatbot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_TRANSCRIPT_ROLE = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


@dataclass
class Message:
    """One message. Each list holds the row's strings unchanged, except that a structured tool call becomes JSON."""

    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[str] = field(default_factory=list)
    column: str = field(default="", compare=False, repr=False)
    """The normalized name of the row's field that holds the message. `parse_conversations` sets it."""
    reasoning_column: str = field(default="", compare=False, repr=False)
    """The same for `reasoning`, if that is a separate field of the row."""

    @property
    def text(self) -> str:
        """The text parts, on separate lines."""
        return "\n".join(self.texts)

    def build_turn(self) -> Turn:
        """Return the message as context for a later reply, which has its tool calls but not its reasoning."""
        return {"role": self.role, "content": "\n".join(self.texts + self.tool_calls)}


@dataclass(frozen=True)
class Conversation:
    """The `messages` that end in the row's field `column`. An earlier conversation has those before `start`."""

    column: str
    messages: list[Message]
    start: int = 0

    @property
    def may_be_label(self) -> bool:
        """Whether `column` often holds a class label or a final answer instead of a reply."""
        return self.column in _LABEL_COLUMNS

    def build_reply_ids(self, prefix: str) -> dict[int, str]:
        """Map the index of each assistant message to `prefix`, with the reply's number if there are several."""
        indices = [index for index, message in enumerate(self.messages) if message.role == "assistant"]
        return {index: f"{prefix}/{number}" if len(indices) > 1 else prefix for number, index in enumerate(indices, 1)}


def parse_serialized(value: object) -> object:
    """Return the list or dictionary that a string holds as JSON or as a Python literal, or else `value` itself."""
    if not isinstance(value, str) or not re.match(r"""\s*[\[{]\s*["'\[{]""", value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # pandas writes an array of dictionaries with line breaks in place of commas.
        parsed = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        if isinstance(parsed, list | dict):
            return parsed
    return value


def normalize_name(key: object) -> str:
    """Return a dictionary's `key` in snake_case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()


def _normalize_fields(value: object) -> JsonObject:
    """Return a dictionary's non-empty fields by snake_case name. Any other value has no fields."""
    if not isinstance(value, dict):
        return {}
    return {
        normalize_name(key): item
        for key, item in value.items()
        # NaN, which is not equal to itself, is how an empty cell is often saved.
        if item is not None and item not in ("", [], {}) and item == item
    }


def _get_first(fields: JsonObject, keys: Sequence[str]) -> object:
    """Return the value of the first of `keys` that `fields` has, or None."""
    return next((fields[key] for key in keys if key in fields), None)


def _find_column(fields: JsonObject, columns: Sequence[str]) -> str:
    """Return the first of `columns` that `fields` has, or an empty string."""
    return next((column for column in columns if column in fields), "")


def _assign_column(messages: list[Message], column: str) -> list[Message]:
    """Set the `column` of each of `messages`, and return them."""
    for message in messages:
        message.column = column
    return messages


def parse_conversations(row: object) -> list[Conversation]:
    """Return the conversations in `row`: its turns with the first reply, and then one for each alternative reply."""
    fields = _normalize_fields(row)
    column, context = _parse_context(fields)
    system = context[:1] if context and context[0].role == "system" else []
    prompt = list(context)
    while prompt and prompt[-1].role == "assistant":
        prompt.pop()
    conversations = [Conversation(column, context)] if len(prompt) < len(context) else []
    for reply_column, messages in _iter_replies(fields):
        # An implicit prompt, as in TRL's preference data, is repeated at the start of each reply.
        prefix = {"system": [], "user": system}.get(messages[0].role, prompt)
        if messages[-1].role == "assistant" and not messages[-1].reasoning:
            messages[-1].reasoning = _list_texts(_get_first(fields, _REASONING_KEYS))
            if messages[-1].reasoning:
                messages[-1].reasoning_column = _find_column(fields, _REASONING_KEYS)
        start = len(prefix) if conversations else 0
        conversations.append(Conversation(reply_column, prefix + _assign_column(messages, reply_column), start))
    return conversations or ([Conversation(column, context)] if context else [])


def _parse_context(fields: JsonObject) -> tuple[str, list[Message]]:
    """Return the messages that precede a row's reply fields, and the name of the field with the last of them."""
    system = parse_messages(_get_first(fields, _SYSTEM_COLUMNS), "system")
    history = _parse_history(_get_first(fields, _HISTORY_COLUMNS))
    _assign_column(system, _find_column(fields, _SYSTEM_COLUMNS))
    _assign_column(history, _find_column(fields, _HISTORY_COLUMNS))
    for column in TURNS_COLUMNS:
        value = parse_serialized(fields.get(column))
        if isinstance(value, list | dict) and (messages := _parse_history(value)):
            return column, system + history + _assign_column(messages, column)
    for column in _ENVELOPE_COLUMNS:
        if column in fields and (messages := _parse_context(_normalize_fields(fields[column]))[1]):
            return column, system + history + _assign_column(messages, column)
    columns = [column for column in _REQUEST_COLUMNS if column in fields]
    requests = [
        message for column in columns for message in _assign_column(parse_messages(fields[column], "user"), column)
    ]
    if len(columns) > 1 and {message.role for message in requests} == {"user"}:
        # Alpaca's layout divides one request into an instruction and its input.
        requests = [Message("user", ["\n\n".join(message.text for message in requests)], column=columns[0])]
    return columns[0] if columns else "history" if history else "system", system + history + requests


def _iter_replies(fields: JsonObject) -> Iterator[tuple[str, list[Message]]]:
    """Yield the name of each reply field with its messages. A list of alternatives gives one entry for each."""
    for column in (column for column in _REPLY_COLUMNS if column in fields):
        value = fields[column]
        nested_fields = _normalize_fields(value)
        nested_fields = _normalize_fields(nested_fields.get("body")) or nested_fields
        if nested_replies := [(column, messages) for _, messages in _iter_replies(nested_fields)]:
            # The field holds an API's whole response.
            yield from nested_replies
            continue
        is_plural = column.endswith("s") and isinstance(value, list)
        for alternative in value if is_plural else [value]:
            if messages := parse_messages(alternative, "assistant"):
                yield column, messages


def parse_messages(value: object, default_role: str) -> list[Message]:
    """Return the messages in a text, one turn, or a list of turns or of content parts."""
    parsed = parse_serialized(value)
    if isinstance(value, str):
        # A reply can itself be JSON. It stays one text unless it is a conversation with an assistant's turn.
        if is_conversation(parsed):
            turns = parse_messages(parsed, default_role)
            if default_role != "assistant" or any(turn.role == "assistant" for turn in turns):
                return turns
        if _TRANSCRIPT_ROLE.match(value) and "\n\nAssistant:" in value:
            pieces = _TRANSCRIPT_ROLE.split(value)[1:]
            return [Message(_get_role(role), [text]) for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    if isinstance(value, str | int | float):
        return [Message(default_role, [str(value)])]
    if not isinstance(value, list):
        return _parse_turn(value, default_role)
    if not is_turn_list(value):
        return [
            message for message in _parse_turn({"content": value}, default_role) if message != Message(default_role)
        ]
    messages: list[Message] = []
    for message in (message for turn in value for message in _parse_turn(turn, default_role)):
        previous = messages[-1] if messages else None
        # The Responses API gives a reply's reasoning as a separate item before it.
        if previous and previous.reasoning and not previous.build_turn()["content"] and message.role == "assistant":
            message.reasoning[:0] = messages.pop().reasoning
        messages.append(message)
    return messages


def is_turn_list(value: object) -> bool:
    """Return whether `value` is a turn with a role, or a list that has one."""
    turns = map(_normalize_fields, value if isinstance(value, list) else [value])
    return any(
        "parts" in turn
        or str(turn.get("type")).endswith(("_call", "_call_output"))
        or (turn.keys() & _ROLE_KEYS and turn.keys() & {*_CONTENT_KEYS, "tool_calls", *_REASONING_KEYS})
        for turn in turns
    )


def is_conversation(value: object) -> bool:
    """Return whether `value` is a list of turns with known roles, unlike the records that `is_turn_list` also accepts.

    Without an assistant's turn, unknown keys indicate records such as user accounts.
    """
    if not (isinstance(value, list) and is_turn_list(value)):
        return False
    turns = [_normalize_fields(turn) for turn in value]
    roles = [_find_known_role(turn) for turn in turns]
    return all(roles) and ("assistant" in roles or all(turn.keys() <= _TURN_KEYS for turn in turns))


def _find_known_role(turn: JsonObject) -> str | None:
    """Return the standard role of a turn or a Responses API item, or None if it has no known role."""
    name = _get_first(turn, _ROLE_KEYS)
    if name is not None:
        return _ROLES.get(str(_normalize_fields(name).get("role", name)).strip().lower())
    if turn.get("type") in ("reasoning", "function_call"):
        return "assistant"
    return "tool" if turn.get("type") == "function_call_output" else None


def _parse_history(value: object) -> list[Message]:
    """Return the messages in a list of turns, or of [request, reply] pairs like LLaMA-Factory's `history`."""
    pairs = parse_serialized(value)
    if not (isinstance(pairs, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)):
        return parse_messages(pairs if is_turn_list(pairs) else value, "user")
    roles = ("user", "assistant")
    return [Message(role, _list_texts(text)) for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _get_role(name: object) -> str:
    """Return the standard role for the speaker `name`, or "user" if it is unknown."""
    return _ROLES.get(str(name).strip().lower(), "user")


def _parse_turn(turn: object, default_role: str) -> list[Message]:
    """Return the message in one turn or Responses API item, or the messages of a dictionary that wraps some."""
    fields = _normalize_fields(turn)
    role_name = _get_first(fields, _ROLE_KEYS)
    content = _get_first(fields, _CONTENT_KEYS)
    item_type = str(fields.get("type"))
    if role_name is None:
        if item_type == "reasoning":
            return [Message("assistant", reasoning=_list_texts(content) or _list_texts(fields.get("summary")))]
        if item_type.endswith("_call"):
            return [Message("assistant", tool_calls=[_format_tool_call(fields)])]
        if item_type.endswith("_call_output"):
            return [Message("tool", _list_texts(fields.get("output")))]
        if isinstance(content, dict):
            return _parse_turn(content, default_role)
        if content is None:
            return _parse_context(fields)[1] if fields else []
    role_name = _normalize_fields(role_name).get("role", role_name)
    message = Message(default_role if role_name is None else _get_role(role_name))
    message.reasoning += _list_texts(_get_first(fields, _REASONING_KEYS))
    _add_parts(message, content)
    if role_name == "function_call":
        message.tool_calls, message.texts = message.texts, []
    calls = parse_serialized(_get_first(fields, ("tool_calls", "function_call")) or [])
    message.tool_calls += map(_format_tool_call, calls if isinstance(calls, list) else [calls])
    return [message]


def _add_parts(message: Message, content: object) -> None:
    """Add a text, one content part or a list of parts to `message`."""
    if isinstance(content, str | int | float):
        message.texts.append(str(content))
    for part in content if isinstance(content, list) else []:
        _add_parts(message, part)
    if not (fields := _normalize_fields(content)):
        return
    part_type = str(fields.get("type"))
    if part_type in ("thinking", "reasoning") or fields.get("thought") is True:
        message.reasoning += _list_texts(_get_first(fields, ("thinking", "reasoning", "text")))
    elif part_type.endswith("tool_use") or "function_call" in fields:
        message.tool_calls.append(_format_tool_call(fields.get("function_call", fields)))
    elif "function_response" in fields:
        message.role = "tool"
        message.texts.append(_format_json(_normalize_fields(fields["function_response"]).get("response")))
    else:
        if part_type == "tool_result":
            message.role = "tool"
        _add_parts(message, _get_first(fields, (*_CONTENT_KEYS, "refusal")))


def _list_texts(content: object) -> list[str]:
    """Return the texts in a message's `content`."""
    message = Message("")
    _add_parts(message, content)
    return message.texts


def _format_tool_call(call: object) -> str:
    """Return a tool call as most chat templates render it: a JSON object with `name` and `arguments`."""
    fields = _normalize_fields(call)
    fields = _normalize_fields(fields.get("function")) or fields
    arguments = parse_serialized(_get_first(fields, ("arguments", "input", "args")))
    return _format_json({"name": fields.get("name"), "arguments": arguments or {}})


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
