"""Find the personal data and credentials in a text.

One RE2 pass over the text selects the rules that may have a candidate in it, and only those rules run.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

import re2

from parapo.errors import UserError
from parapo.sensitive.credentials import GENERIC_KEY_RULES, KEY_RULES
from parapo.sensitive.passwords import PASSWORD_RULES
from parapo.sensitive.personal import PERSONAL_RULES, is_public_phone
from parapo.sensitive.rules import Rule, SecretKind

_RULES = (*PERSONAL_RULES, *KEY_RULES, *PASSWORD_RULES, *GENERIC_KEY_RULES)
_AUTOMATON_BYTES = 256 * 2**20
_SEPARATOR_VARIANTS = dict.fromkeys("\u00a0\u2007\u2009\u202f", " ") | dict.fromkeys(
    "\u2010\u2011\u2012\u2013\u2212", "-"
)
_CHARACTER_VARIANTS = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | {
    chr(code): str(unicodedata.decimal(chr(code))) for code in range(0x80, 0x2000) if chr(code).isdecimal()
}
_ASCII_TABLE = str.maketrans(_SEPARATOR_VARIANTS | _CHARACTER_VARIANTS)
_ESCAPED_WHITESPACE = r"\\[nrt]"
_CAMEL_CASE_LABEL = (
    r"[a-z]((?:Phone|Tel|Mobile|Cell|Fax|Card|Account|Routing|Iban|IBAN|Ssn|SSN|Social|Passport|National|Tax|Mrn|MRN"
    r"""|Patient|Member|Policy|Pin|PIN|Otp|Pwd|Pass|Key|Token|Secret)\w{0,16}["']?(?::| ?= ?["'\d]|>))"""
)
"""A label inside a name such as customerPhone. RE2 has no lookahead, so "_" replaces the letter before the label."""
_VARIANT_PATTERN = (
    rf"[{''.join(_CHARACTER_VARIANTS)}]|[{''.join(_SEPARATOR_VARIANTS)}]\S*\d|{_ESCAPED_WHITESPACE}"
    rf"|{_CAMEL_CASE_LABEL}"
)
"""Matches if a text must be rewritten, at the same offsets, for the rules to apply."""
_RULE_TRIGGERS = [rule.triggers or (rule.pattern,) for rule in _RULES]
_TRIGGERS = list(dict.fromkeys(chain([_VARIANT_PATTERN], *_RULE_TRIGGERS)))


class SecretMatch(NamedTuple):
    """One occurrence of a secret: `value` is `text[start:end]`."""

    kind: SecretKind
    start: int
    end: int
    value: str


@cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a user's pattern. Raises `UserError` if it is invalid or matches the empty string."""
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise UserError(
            f"The secret pattern {pattern!r} is not a valid regular expression: {error}. Correct it."
        ) from None
    if compiled.search("") or any(not match[0] for match in compiled.finditer("Aa 1.")):
        raise UserError(
            f"The secret pattern {pattern!r} matches the empty string. Require a character, as with + for *."
        )
    return compiled


@cache
def _compile_prefilter() -> re2.Set:
    """Return the set of `_TRIGGERS`."""
    options = re2.Options()
    options.max_mem = _AUTOMATON_BYTES
    prefilter = re2.Set.SearchSet(options)
    for pattern in _TRIGGERS:
        prefilter.Add(pattern)
    prefilter.Compile()
    return prefilter


@cache
def _compile_rule(rule: Rule) -> "re2._Regexp":
    return re2.compile(rule.pattern)


@lru_cache(maxsize=4096)
def _select_rules(trigger_indices: frozenset[int]) -> list[Rule]:
    """Return the rules whose triggers are all among those at `trigger_indices` of `_TRIGGERS`."""
    matched = {_TRIGGERS[index] for index in trigger_indices}
    return [rule for rule, triggers in zip(_RULES, _RULE_TRIGGERS, strict=True) if matched.issuperset(triggers)]


def _find_builtin_spans(text: str) -> Iterator[tuple[int, int, SecretKind]]:
    """Yield the offsets and kind of each value that a built-in rule accepts, in the order of the rules."""
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        encoded = text.encode(errors="replace")
        text = encoded.decode()
    trigger_indices = _compile_prefilter().Match(encoded) or []
    if _TRIGGERS.index(_VARIANT_PATTERN) in trigger_indices:
        text = re.sub(_ESCAPED_WHITESPACE, " \n", text.translate(_ASCII_TABLE))
        text = re.sub(_CAMEL_CASE_LABEL, r"_\1", text)
        trigger_indices = _compile_prefilter().Match(text) or []
    for rule in _select_rules(frozenset(trigger_indices)):
        for match in _compile_rule(rule).finditer(text):
            for start, end in rule.extract(text, *match.span(1)):
                if rule.kind != "phone" or not is_public_phone(text, start, end):
                    yield start, end, rule.kind


def _find_custom_spans(text: str, patterns: Sequence[str]) -> Iterator[tuple[int, int, SecretKind]]:
    """Yield the offsets of each match of `patterns` that has a letter or digit, or of its group named `secret`."""
    for pattern in map(compile_pattern, patterns):
        group = pattern.groupindex.get("secret", 0)
        for match in pattern.finditer(text):
            if any(map(str.isalnum, match[group] or "")):
                yield *match.span(group), "custom"


def find_secrets(text: str, patterns: Sequence[str] = ()) -> list[SecretMatch]:
    """Return the secrets in `text` by offset, from the built-in rules and the user's regular expressions `patterns`.

    A value that lies inside another is left out, unless it is a match of `patterns`.
    """
    spans = [*_find_custom_spans(text, patterns), *_find_builtin_spans(text)]
    secrets: list[SecretMatch] = []
    covered_end = 0
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > covered_end or (kind == "custom" and secrets[-1][1:3] != (start, end)):
            secrets.append(SecretMatch(kind, start, end, text[start:end]))
            covered_end = max(covered_end, end)
    return secrets
