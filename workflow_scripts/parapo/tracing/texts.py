"""Extract plain text from the values in a log."""

import json
import re
from contextlib import suppress

from parapo.normalization import encode_letters
from parapo.sources import conversations

_JSON_START = re.compile(r'[\[{]\s*["\[{]|\A"')
_JSON_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|[nrt\\])")


def decode_json_escapes(text: str) -> str:
    """Return `text` with its escapes decoded, if it holds JSON. Zero-width padding preserves the offsets."""
    if "\\" in text and (start := _JSON_START.search(text)):
        with suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(text, start.start())
            return _JSON_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"').ljust(len(escape[0]), "\u200b"), text)
    return text


def join_strings(value: object, reply: str | None = None) -> str:
    """Return every string in `value`, which may be nested or serialized, on separate lines.

    An assistant's turn that equals `reply` is left out: a client may append the reply before it logs the request.
    """
    reply_letters = None if reply is None else encode_letters(reply)
    strings, pending = [], [value]
    while pending:
        item = conversations.parse_serialized(pending.pop())
        if reply_letters and encode_letters(_get_assistant_text(item)) == reply_letters:
            pending += item[:1] if isinstance(item, list) else []
        elif isinstance(item, dict):
            pending += reversed([child for key, child in item.items() if key not in ("type", "role")])
        elif isinstance(item, list | tuple):
            pending += reversed(item)
        elif isinstance(item, str | int | float):
            strings.append(str(item))
    return "\n".join(strings)


def _get_assistant_text(item: object) -> str:
    """Return the text of an assistant's turn or the reply of a [request, reply] pair, and otherwise ""."""
    if isinstance(item, list):
        return item[1] if len(item) == 2 and all(isinstance(part, str) for part in item) else ""
    messages = (
        conversations.parse_messages([item], "user")
        if isinstance(item, dict) and conversations.is_conversation([item])
        else []
    )
    return messages[0].text if messages and messages[0].role == "assistant" else ""
