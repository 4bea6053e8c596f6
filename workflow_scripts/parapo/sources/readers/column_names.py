"""Distinguish the column names of a table from its values."""

import re

from parapo.sources.readers.entries import InputFile

_MAX_COLUMN_NAME_LENGTH = 40
_WORD_SEPARATOR = re.compile(r"[ _.-]+|(?<=[a-z])(?=[A-Z])")
# Includes every word of the column names that `conversations` parses, and those that label a secret.
_COMMON_WORD = re.compile(
    "(?:abstract|account|address|answer|api|article|assistant|author|body|candidate|caption|card|category|channel|chat|"
    "choice|chosen|class|code|comment|completion|content|context|conversation|count|customer|date|description|dialog|"
    "dialogue|doc|document|email|field|file|from|history|human|iban|id|idx|index|input|instruction|key|kind|label|lang|"
    "language|message|meta|metadata|model|name|non|note|number|output|param|passage|password|path|phone|pile|preferred|"
    "problem|prompt|query|question|rating|reasoning|rejected|reply|request|response|review|role|score|secret|sender|"
    "sentence|set|solution|source|speaker|split|ssn|subject|summary|system|tag|target|text|thinking|thought|timestamp|"
    "title|token|tool|topic|turn|type|url|user|username|value)s?",
    re.IGNORECASE,
)


def is_column_name(cell: str) -> bool:
    """Return False for a cell that looks like data: a long text, a number or an email address."""
    return len(cell) <= _MAX_COLUMN_NAME_LENGTH and "@" not in cell and not cell.strip()[:1].isdigit()


def is_known_name(source: InputFile, cell: str) -> bool:
    """Return whether `cell` is one of `source.columns`, or consists of words that are common in column names."""
    is_common = is_column_name(cell) and all(map(_COMMON_WORD.fullmatch, _WORD_SEPARATOR.split(cell.strip())))
    return is_common or source.has_column([cell])
