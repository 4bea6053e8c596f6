"""Find the rows in a file's only JSON value: an array, a wrapper object, or a table in one of pandas' orientations."""

import re
from collections.abc import Iterable, Iterator

from parapo.artifacts.files import JsonObject
from parapo.sources.readers.entries import Entry, InputFile, Row, Supplement
from parapo.sources.readers.streams import get_format_suffix

_MAX_WRAPPER_DEPTH = 3
_KNOWN_ROLES = {
    *("system", "developer", "user", "human", "prompter"),
    *("assistant", "gpt", "model", "bot", "chatbot", "ai", "function_call"),
    *("tool", "function", "observation", "ipython", "function_response"),
}
_PLAIN_KEY = re.compile(r"[a-z_]+[0-9]{0,3}")
_ROLE_KEYS = ("role", "from")
_KeyPath = tuple[str, ...]


def build_row(source: InputFile, row_number: int, value: object, member: str = "") -> Row:
    """Return `value` as a row. A list of turns becomes its `messages`, and any other non-object its first column."""
    if not isinstance(value, dict):
        value = {"messages" if _is_conversation(source, value) else source.columns[0]: value}
    return Row(row_number, value, member)


def unwrap_rows(source: InputFile, content: object) -> Iterator[Entry]:
    """Yield the rows of `content`, and the strings around them."""
    if isinstance(content, list) and not _is_conversation(source, content):
        yield from _number_rows(source, content)
    elif not isinstance(content, dict) or _is_single_row(source, content):
        yield build_row(source, 1, content)
    elif table := _parse_table(source, content):
        rows, labels = table
        yield from _number_rows(source, rows)
        if text_labels := [label for label in labels if not str(label).isdigit()]:
            yield Supplement("index", text_labels)
    else:
        yield from _unwrap_object(source, content)


def _number_rows(source: InputFile, values: Iterable[object], member: str = "") -> Iterator[Row]:
    return (build_row(source, row_number, value, member) for row_number, value in enumerate(values, 1))


def _is_turn(value: object) -> bool:
    """Return whether `value` is a mapping with both a role key and a content key."""
    keys = set(map(str.casefold, value)) if isinstance(value, dict) else set()
    has_content = not keys.isdisjoint({"content", "parts", "tool_calls", "value"})
    return has_content and not keys.isdisjoint(_ROLE_KEYS)


def _is_conversation(source: InputFile, value: object) -> bool:
    """Return whether `value` is a list of turns that has a known role, and no value for any of `source.columns`."""
    if not isinstance(value, list) or not value or not _is_turn(value[0]):
        return False
    turns = list(filter(_is_turn, value))
    roles = {str(turn[key]).strip().casefold() for turn in turns for key in turn if key.casefold() in _ROLE_KEYS}
    filled_keys = {key for turn in turns for key in turn if turn[key] is not None}
    return not roles.isdisjoint(_KNOWN_ROLES) and not source.has_column(filled_keys)


def _is_single_row(source: InputFile, content: JsonObject) -> bool:
    """Return whether `content` is the only line of a JSONL file, or has a turn as a field."""
    is_jsonl_row = get_format_suffix(source.path) != ".json" and source.has_column(content)
    return is_jsonl_row or not content or (any(map(_is_turn, content.values())) and source.has_column(content))


def _parse_table(source: InputFile, content: JsonObject) -> tuple[list[object], list[object]] | None:
    """Return the rows and index labels of a table that pandas or `Dataset.to_dict` wrote, or else None."""
    values = list(content.values())
    if {"columns", "data"} <= content.keys() <= {"columns", "data", "index"} and _are_all(values, list):
        names = list(map(str, content["columns"]))
        if _are_all(content["data"], list) and {len(set(names))} >= set(map(len, content["data"])):
            return [dict(zip(names, cells, strict=True)) for cells in content["data"]], content.get("index", [])
    if all(map(str.isdigit, content)) and not _are_all(values, dict):
        return values, []
    if _are_all(values, dict):
        labels = list(values[0])
        has_same_labels = bool(labels) and all(column.keys() == values[0].keys() for column in values)
        if has_same_labels and not source.has_column(labels) and (source.has_column(content) or labels[0].isdigit()):
            return [{name: column[label] for name, column in content.items()} for label in labels], list(labels)
        if not source.has_column(content) and (
            (has_same_labels and len(values) > 1) or all(map(source.has_column, values))
        ):
            return values, list(content)
    if source.has_column(content) and _are_all(values, list) and len(set(map(len, values))) == 1:
        is_columnar = not any(isinstance(cell, dict) for column in values for cell in column[:1])
        if is_columnar:
            return [dict(zip(content, cells, strict=True)) for cells in zip(*values, strict=True)], []
    return None


def _are_all(values: list[object], expected_type: type) -> bool:
    return all(isinstance(value, expected_type) for value in values)


def _find_lists(
    source: InputFile, content: JsonObject, parent: _KeyPath = ()
) -> Iterator[tuple[_KeyPath, list[object]]]:
    """Yield each non-empty list in `content`, except conversations, with its keys."""
    for key, value in content.items():
        if isinstance(value, list) and value and not _is_conversation(source, value):
            yield (*parent, key), value
        elif isinstance(value, dict) and len(parent) + 1 < _MAX_WRAPPER_DEPTH:
            yield from _find_lists(source, value, (*parent, key))


def _select_row_lists(source: InputFile, content: JsonObject) -> dict[_KeyPath, list[object]]:
    """Return the lists of `content` that hold rows. There are none if `content` is itself one row."""
    lists = dict(_find_lists(source, content))
    with_columns = {
        keys: values
        for keys, values in lists.items()
        if _is_conversation(source, values[0]) or (isinstance(values[0], dict) and source.has_column(values[0]))
    }
    if with_columns or source.has_column(content) or any(_is_conversation(source, value) for value in content.values()):
        return with_columns
    object_lists = {keys: values for keys, values in lists.items() if isinstance(values[0], dict)}
    return object_lists or (lists if len(lists) == 1 else {})


def _unwrap_object(source: InputFile, content: JsonObject) -> Iterator[Entry]:
    """Yield the rows of a wrapper such as {"data": [...]}, which are removed from `content`, and then the rest."""
    row_lists = _select_row_lists(source, content)
    for number, (keys, values) in enumerate(row_lists.items(), 1):
        # The name reaches shared reports, and a key that is not a plain identifier may be data, such as an address.
        name = ".".join(keys) if all(map(_PLAIN_KEY.fullmatch, keys)) else f"list-{number}"
        yield from _number_rows(source, values, name if len(row_lists) > 1 else "")
        parent = content
        for key in keys[:-1]:
            parent = parent[key]
        del parent[keys[-1]]
    if not row_lists:
        yield Row(1, content)
    elif source.has_column(content):
        yield Row(1, content, "wrapper")
    elif content:
        yield Supplement("wrapper", content)
