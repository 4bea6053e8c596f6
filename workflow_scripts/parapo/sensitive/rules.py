"""The form of a detection rule, and the parts of patterns that the rules share."""

import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

SecretKind = Literal["email", "phone", "card", "account", "national_id", "record_id", "key", "password", "custom"]
Extractor = Callable[[str, int, int], Iterable[tuple[int, int]]]
"""Given a text and a candidate's offsets, returns the offsets of the secrets in the candidate."""

PUNCTUATION = r"""[\s"'“”‘’`:：=#*>|(\[–—\\-]"""
"""A character that may separate a label from its value."""
LABEL_START = r"(?:\b|_)"
TOKEN = r"[\w+/~-]*\d[\w+/~-]*(?:\.[\w+/~-]+)*=*"
PLACEHOLDER = re.compile(
    r"your(?:[\W_]|api|key|pass|token|secret|own|access|auth|app|client|user|new|db)|placeholder|redacted"
    r"|change_?(?:me|it)|insert|x{4}|\*{3}|\.{3}|…|\$\{|\$\(|\{\{|%\(|123456789|abcdefgh"
    r"|\A(?:<.*>|\[.*\]|\{.*\}|%.*%|(?-i:\$[A-Z_]+|\$[a-z_]+)|\w+://.*)\Z"
    r"|\A(?:(?:my|new|old|the|test|db|user|admin|some|secure|secret|strong|sample|example|dummy|root|wrong)[_ -]?)*"
    r"(?:pass(?:word|wd|phrase)?|secret|token|(?:api|access)[_ -]?(?:key|token)|key|admin|test|user|abc|qwerty|root|)"
    r"[_ -]?(?:here|\d|123|1234|12345|123456|12345678)?\Z",
    re.IGNORECASE,
)
TECHNICAL_TERM = re.compile(
    r"(?:sha|md|aes|rsa|base|utf|pbkdf|argon|wpa|oauth|pkcs|hmac|ed|ecdsa|iso|rfc|cve|win(?:dows)?|u?int|float|log4j"
    r"|latin|ipv|fido|varchar|secp|hs|rs|fips)[-_(]?\d[\d._-]*[a-z)]{0,4}"
    r"|0x\w+|\d+-[a-z-]+|\d{1,4}[a-z]{1,3}|[\d.,:/-]+(?:[ap]m)?|[\w.:/@-]*[a-z]\.[a-z]{2,4}|[\w.:/-]+\.[a-z]+(?::\d+)?/.*",
    re.IGNORECASE,
)
_CONTEXT_CHARACTERS = 48


class Rule(NamedTuple):
    """An RE2 pattern whose last matched group is a candidate, and the function that validates candidates."""

    kind: SecretKind
    pattern: str
    extract: Extractor
    triggers: tuple[str, ...] = ()
    """Simple patterns that must all match a text for the rule to run. They replace `pattern` in the prefilter, whose
    automaton would otherwise need a state for each combination of the rules' partial matches."""


def build_labelled_rule(kind: SecretKind, label: str, value: str, extract: Extractor, *triggers: str) -> Rule:
    """Return a rule for `value` after `label`, as in "label: value" or "the label of Maria Keller is value"."""
    clause = r"(?: [^\s.!?;]+){0,7}? (?:is|was|to|reads|ist|lautet|est|es)\b"
    clause += r"|(?: (?:for|of|on)(?: [^\s.!?;:]+){1,5}:)| \([A-Za-z]+\)"
    pattern = rf"(?i:{label})(?:{clause})?{PUNCTUATION}{{0,12}}({value})"
    return Rule(kind, pattern, extract, (f"(?i:{label})", *triggers))


def accept_if(predicate: Callable[[str], object]) -> Extractor:
    """Return an extractor that accepts a whole candidate if `predicate(candidate)` is true."""
    return lambda text, start, end: [(start, end)] if predicate(text[start:end]) else []


def accept_in_context(predicate: Callable[[str, str, str], object]) -> Extractor:
    """Return an extractor that accepts a whole candidate if `predicate(preceding, candidate, following)` is true."""

    def extract_candidate(text: str, start: int, end: int) -> list[tuple[int, int]]:
        preceding, following = text[max(0, start - _CONTEXT_CHARACTERS) : start], text[end : end + _CONTEXT_CHARACTERS]
        return [(start, end)] if predicate(preceding, text[start:end], following) else []

    return extract_candidate
