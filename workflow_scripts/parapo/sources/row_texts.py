"""Find every text in a row, for an audit.

`conversations` gives replies their context. A walk over the whole row then takes each string that is still uncovered,
so an unknown layout loses only that context.
"""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from parapo.sources import readers
from parapo.sources.conversations import (
    TURNS_COLUMNS,
    Conversation,
    Message,
    Turn,
    is_conversation,
    is_turn_list,
    normalize_name,
    parse_conversations,
    parse_serialized,
)
from parapo.sources.documents import REASONING_ROLE, Document
from parapo.sources.dropped import Omission

_MAX_NAME_LENGTH = 40
"""A longer dictionary key is text. It stays out of document ids, which shared reports show."""
_IDENTIFIER = re.compile(r"[A-Za-z_]+(?:[0-9]{1,3}[A-Za-z_]*)?")
"""Any other key may be data, such as an email address, an account number or a full name."""
_TABLE_HEADING = re.compile(r"[^\W\d](?:[^\W\d]|[ :()/?-])*(?:\d{1,3}[A-Za-z_]*)?")
_CLASS_INDEX = re.compile(r"-?\d{1,3}(?:\.0)?|true|false", re.IGNORECASE)
_OPTION_COLUMNS = ("choices", "candidates")
"""These hold either an API's replies or, as plain strings, the options of a multiple-choice question."""
_MIN_SEPARATE_LENGTH = 400
"""A shorter string in a list of strings, such as a line or a token, is read only together with its neighbours."""
_MIN_IDENTIFIER = 10**8
"""An integer of nine or more digits may be a card, account or phone number."""
_INLINE_REASONING = re.compile(
    r"(?P<open>\s*(?:<think(?:ing)?>|\[THINK\])\s*)(?P<trace>.*?)(?P<close>(?:</think(?:ing)?>|\[/THINK\])\s*)",
    re.DOTALL,
)
_BASE64 = re.compile(r"(?P<scheme>data:[^,\s]*;base64,)?(?P<data>[A-Za-z0-9+/]{64,}={0,2})")
_MEDIA_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|fLaC|OggS|ID3|\xff[\xfb\xf3]|....ftyp", re.DOTALL)
_DOCUMENT_SIGNATURES = (b"%PDF", b"PK\x03\x04")
_TAG_KEYS = ("role", "from", "type")
_TAG = re.compile(r"[a-z_]{1,24}")
"""A message's role or a content part's type, which is structure and not text."""
_HTML_TAG = re.compile(r"</(p|div|span|a|b|i|u|em|strong|font|li|td|h[1-6])>|<br ?/?>", re.IGNORECASE)
_TOKEN_ID_COLUMN = re.compile(r"(input_ids|token_ids|tokens)$")


def build_field_names(fields: dict[str, object], *, is_table: bool = False) -> dict[str, str]:
    """Map each key of `fields` to its name in shared reports: `field-N`, by position, if the key may be data.

    With `is_table`, the keys are column headings, which may have several words.
    """
    pattern = _TABLE_HEADING if is_table else _IDENTIFIER
    return {
        key: str(key) if not _is_long_key(key) and pattern.fullmatch(str(key)) else f"field-{number}"
        for number, key in enumerate(fields, 1)
    }


@dataclass
class RowTexts:
    """Collects the documents of one row, whose id is `row_id`, and counts its unreadable values in `omissions`."""

    row_id: str
    omissions: Counter[Omission]
    is_table: bool = False
    """Whether the row's keys are the column headings of a table."""
    empty_reply_count: int = 0
    _documents: dict[str, Document] = field(default_factory=dict)
    _covered_texts: set[str] = field(default_factory=set)
    _reply_keys: set[tuple[str, str]] = field(default_factory=set)
    _field_names: dict[str, str] = field(default_factory=dict)
    """The field of each document by id, including the required documents, whose `field_name` is None."""
    _requires_nested_replies: bool = False

    def add_main_text(self, text: str, field_name: str = "text") -> None:
        """Add the value of the row's text column, `field_name`."""
        self._add_document(self.row_id, text, field_name, is_required=True)

    def add_fields(self, fields: dict[str, object]) -> None:
        """Add every text in `fields`. If the row has no main text or reply, its longest text becomes required."""
        has_main_text = bool(self._documents)
        names = build_field_names(fields, is_table=self.is_table)
        names_by_column = {normalize_name(key): name for key, name in names.items()}
        self._requires_nested_replies = True
        for index, conversation in enumerate(parse_conversations(fields)):
            prefix = f"{self.row_id}/{conversation.column}" if index or has_main_text else self.row_id
            is_index = has_main_text and conversation.may_be_label and _ends_with_class_index(conversation)
            is_required = not (is_index or _is_option(conversation, fields))
            self._add_conversation(conversation, prefix, conversation.column, is_required, names_by_column)
        for name, value in self._iter_items(fields, names, self.row_id, "field names"):
            self.add_value(value, f"{self.row_id}/{name}", name)
        if not any(document.field_name is None for document in self._documents.values()):
            self._require_longest_text(fields, names)

    def list_documents(self) -> list[Document]:
        """Return the documents that were added."""
        return list(self._documents.values())

    def add_rendered_html(self) -> None:
        """Add the text of each document that has HTML tags, since a model may have been trained on either form."""
        for document in self.list_documents():
            if not _HTML_TAG.search(document.text):
                continue
            field_name = self._field_names[document.id]
            try:
                text = readers.extract_html_text(document.text)
            except (ValueError, RecursionError):
                self.omissions[Omission(field_name, "HTML that cannot be converted to text", blocks_pass=True)] += 1
            else:
                self._add_document(f"{document.id}/without-markup", text, field_name, document.turns)

    def add_value(self, value: object, path: str, field_name: str) -> None:
        """Add every uncovered text in `value`, which belongs to `field_name`. Document ids start with `path`."""
        if isinstance(value, bytes):
            self._add_bytes(value, path, field_name)
        elif isinstance(value, str):
            self._add_string(value, path, field_name)
        elif isinstance(value, int) and abs(value) >= _MIN_IDENTIFIER:
            self._add_document(path, str(value), field_name)
        elif isinstance(value, dict):
            self._add_nested_conversations(value, path, field_name)
            # A capitalized key of a nested dictionary is often a proper name.
            names = {
                key: f"field-{number}" if name[0].isupper() else name
                for number, (key, name) in enumerate(build_field_names(value).items(), 1)
            }
            for name, item in self._iter_items(value, names, path, field_name):
                if not (name in _TAG_KEYS and _TAG.fullmatch(str(item))):
                    self.add_value(item, f"{path}.{name}", field_name)
        elif isinstance(value, list | tuple):
            self._add_list(list(value), path, field_name)

    def _require_longest_text(self, fields: dict[str, object], names: dict[str, str]) -> None:
        """Keep a row from passing on its metadata alone, or when its text is stored only as token ids."""
        token_columns = [name for name, value in fields.items() if _TOKEN_ID_COLUMN.search(name) and _is_ids(value)]
        self.omissions.update(Omission(names[name], "token ids", blocks_pass=True) for name in token_columns)
        has_empty_text = any(
            readers.is_same_column(name, "text") and not str(value or "").strip() for name, value in fields.items()
        )
        if self._documents and not has_empty_text:
            longest = max(self._documents.values(), key=lambda document: len(document.text))
            self._documents[longest.id] = replace(longest, field_name=None)

    def _add_document(
        self, document_id: str, text: str, field_name: str, turns: list[Turn] | None = None, is_required: bool = False
    ) -> None:
        """Mark `text` as covered, and add it as a document unless it is blank. A duplicate id receives a suffix."""
        self._covered_texts.add(text)
        if not text.strip():
            return
        if document_id in self._documents:
            document_id += f"#{len(self._documents) + 1}"
        turns = _clean_turns(turns or [])
        document_id, text = readers.replace_surrogates(document_id), readers.replace_surrogates(text)
        self._documents[document_id] = Document(
            document_id, text, turns=turns, field_name=None if is_required else field_name
        )
        self._field_names[document_id] = field_name

    def _iter_items(
        self, fields: dict[str, object], names: dict[str, str], path: str, field_name: str
    ) -> Iterator[tuple[str, object]]:
        """Yield each value with its key's entry in `names`, and add the keys that are texts."""
        for number, (key, value) in enumerate(fields.items(), 1):
            if _is_long_key(key):
                self._add_string(str(key), f"{path}/key-{number}", field_name)
            yield names[key], value

    def _add_string(self, text: str, path: str, field_name: str) -> None:
        """Add `text` as a document, and any values serialized in it. A Base64 file goes to `_add_bytes` instead."""
        if encoded := _BASE64.fullmatch(text):
            data = encoded["data"].rstrip("=")
            content = base64.b64decode(data[: len(data) - (len(data) % 4 == 1)] + "==")
            # Without a scheme or a signature, the string may be a key, a hash or a DNA sequence.
            if encoded["scheme"] or _MEDIA_SIGNATURE.match(content) or content.startswith(_DOCUMENT_SIGNATURES):
                self._add_bytes(content, path, field_name)
                return
        parsed = parse_serialized(text)
        if text not in self._covered_texts and not is_conversation(parsed):
            self._add_document(path, text, field_name)
        if parsed is not text:
            # Escapes change the serialized text, so each value is also read in its own form.
            requires_replies = self._requires_nested_replies
            # A key such as `answer` in a record that is probed whole is not another reply.
            self._requires_nested_replies &= is_conversation(parsed)
            self.add_value(parsed, path, field_name)
            self._requires_nested_replies = requires_replies

    def _add_bytes(self, content: bytes, path: str, field_name: str) -> None:
        """Add `content` as a string if it is UTF-8 text. Count media and other binary data in `omissions`."""
        if _MEDIA_SIGNATURE.match(content) and not content[:16].decode("latin-1").isprintable():
            self.omissions[Omission(field_name, "embedded image, audio or video")] += 1
            return
        if not content.startswith(_DOCUMENT_SIGNATURES):
            with suppress(UnicodeDecodeError):
                self._add_string(content.decode(), path, field_name)
                return
        self.omissions[Omission(field_name, "embedded file or binary value", blocks_pass=True)] += 1

    def _add_list(self, items: list[object], path: str, field_name: str) -> None:
        """Add the conversation and the non-numeric elements in `items`, and its strings joined if some are short."""
        if is_turn_list(items):
            self._add_nested_conversations({"messages": items}, path, field_name)
        texts = [item for item in items if isinstance(item, str) and not _BASE64.fullmatch(item)]
        short_texts = {text for text in texts if len(text) < _MIN_SEPARATE_LENGTH}
        is_history_pair = len(texts) == 2 and self._covered_texts.issuperset(texts)
        if len(texts) > 1 and short_texts and not is_history_pair and "\n".join(texts) not in self._covered_texts:
            self._add_document(path, "\n".join(texts), field_name)
            self._covered_texts |= short_texts
        for index, item in enumerate(items):
            if not isinstance(item, int | float):
                self.add_value(item, f"{path}[{index}]", field_name)

    def _add_nested_conversations(self, fields: dict[str, object], path: str, field_name: str) -> None:
        """Add each conversation in `fields` that has a reply whose text is not yet covered."""
        for conversation in parse_conversations(fields):
            replies = (message for message in conversation.messages if message.role == "assistant")
            if not all(self._covered_texts.issuperset(reply.texts + reply.reasoning) for reply in replies):
                # A lone key such as `target` or `output`, without a request, is metadata.
                has_request = len(conversation.messages) > 1 or conversation.column in TURNS_COLUMNS
                is_required = self._requires_nested_replies and has_request and not _is_option(conversation, fields)
                self._add_conversation(conversation, path, field_name, is_required, {})

    def _add_conversation(
        self, conversation: Conversation, prefix: str, default_name: str, is_required: bool, names: dict[str, str]
    ) -> None:
        """Add each reply with the turns before it, and each other message as a text of its own.

        `names` maps a message's column to its field name. Other messages belong to the field `default_name`.
        """
        messages = conversation.messages
        turns = [message.build_turn() for message in messages]
        reply_ids = conversation.build_reply_ids(prefix)
        for index, message in enumerate(messages[conversation.start :], conversation.start):
            field_name = names.get(message.column, default_name)
            if message.role == "assistant":
                trace_name = names.get(message.reasoning_column, field_name) if message.reasoning_column else field_name
                # An exempt option or class index does not exempt the replies in its context.
                is_context = bool(names) and message.column != conversation.column
                self._add_reply(
                    message, reply_ids[index], turns[:index], (field_name, trace_name), is_required or is_context
                )
            elif message.text not in self._covered_texts:
                next_ids = (reply_id for later, reply_id in reply_ids.items() if later > index and messages[later].text)
                turn_id = readers.replace_surrogates(f"{next(next_ids, prefix)}/turn-{index + 1}")
                is_new = turn_id not in self._documents
                self._add_string(message.text, turn_id, field_name)
                if message.role == "user" and is_new and (document := self._documents.get(turn_id)):
                    self._documents[turn_id] = replace(document, user_turns=_clean_turns(turns[:index]))
                self._covered_texts.update(message.texts)

    def _add_reply(
        self, message: Message, reply_id: str, turns: list[Turn], field_names: tuple[str, str], is_required: bool
    ) -> None:
        """Add an assistant's reasoning trace, text and tool calls, unless the row repeats them in the same context.

        `field_names` has the fields of the reply and of its trace.
        """
        field_name, trace_name = field_names
        key = repr(message), repr(turns[-1:])
        if key in self._reply_keys:
            return
        self._reply_keys.add(key)
        self.empty_reply_count += message == Message("assistant")
        text, trace = message.text, "\n".join(message.reasoning)
        reasoning_turn = {"role": REASONING_ROLE, "content": ""}
        if not trace and (inline := _INLINE_REASONING.match(text)):
            text, trace = text[inline.end() :], inline["trace"].rstrip()
            reasoning_turn |= {"open": inline["open"], "close": inline["trace"][len(trace) :] + inline["close"]}
        self._add_document(f"{reply_id}/reasoning", trace, trace_name, [*turns, reasoning_turn])
        context = [*turns, reasoning_turn | {"content": trace}] if trace.strip() else turns
        self._add_document(reply_id, text, field_name, context, is_required)
        if trace.strip():
            # Many chat templates and data collators drop the trace, so the model may know the reply only without it.
            self._add_document(f"{reply_id}/without-reasoning", text, field_name, turns)
        self._add_document(f"{reply_id}/tool-calls", "\n".join(message.tool_calls), field_name, context)
        self._covered_texts.update(message.texts + message.reasoning)


def _clean_turns(turns: list[Turn]) -> list[Turn]:
    """Return `turns` without lone surrogates, which UTF-8 cannot encode."""
    return [{key: readers.replace_surrogates(value) for key, value in turn.items()} for turn in turns]


def _is_long_key(key: object) -> bool:
    """Return whether the dictionary key `key` has more than `_MAX_NAME_LENGTH` bytes."""
    return len(str(key).encode(errors="replace")) > _MAX_NAME_LENGTH


def _ends_with_class_index(conversation: Conversation) -> bool:
    """Return whether the last message of `conversation` is a Boolean or an integer of up to three digits."""
    return bool(_CLASS_INDEX.fullmatch(conversation.messages[-1].text))


def _is_option(conversation: Conversation, fields: dict[str, object]) -> bool:
    """Return whether `conversation`, which was parsed from `fields`, ends in a multiple-choice option."""
    if conversation.column not in _OPTION_COLUMNS:
        return False
    value = next(value for key, value in fields.items() if normalize_name(key) == conversation.column)
    return not (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _is_ids(value: object) -> bool:
    """Return whether `value` is a non-empty list of integers."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, int) for item in value)
