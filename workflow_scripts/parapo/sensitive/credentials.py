"""Detection rules for API keys, tokens and private keys."""

import re

from parapo.sensitive.randomness import is_mixed_case, is_random, is_wordlike
from parapo.sensitive.rules import (
    LABEL_START,
    PLACEHOLDER,
    TECHNICAL_TERM,
    TOKEN,
    Rule,
    accept_if,
    accept_in_context,
    build_labelled_rule,
)

VENDOR_PREFIX = (
    r"AKIA|ASIA|AIza|GOCSPX-|ya29\.|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|hf_|gsk_"
    r"|sk-(?:proj-|ant-(?:api\d\d-)?)?"
    r"|[spr]k_(?:live|test)_|whsec_|npm_|pypi-|dop_v1_"
    r"|shp(?:at|ss|ca)_|sq0(?:atp|csp)-|SG\.|hvs\.|dapi|xai-|pplx-|r8_"
)
_CODE_IDENTIFIER = re.compile(
    r"25519|sha(?:1|2|256|512)|aes(?:128|256)|poly1305|base(?:32|64)|iso\d{4}|(?:public|private|type|version)[^_]*\Z",
    re.IGNORECASE,
)
_KEY_LABEL = (
    rf"(?:{LABEL_START}|api|access|secret|auth|account|private|client)(?:key|token|secret|credential|bearer)s?\b"
    "|authorization: basic"
)
_URL_SLUG = re.compile(r"[a-z]{2}-[a-z]{2,}-[a-z]{3}(?:.*/|.*-[a-z]{2,12}\Z)")
_PRIVATE_KEY_LINE = re.compile(r"[A-Za-z0-9+/]{16,76}=*")
# The encoded header of an OpenSSH key, which is the same in all keys of one type.
_OPENSSH_HEADER = "b3BlbnNzaC1rZXktdjE"


def _is_key(value: str) -> bool:
    """Return whether `value`, which has a key's label or prefix, is no placeholder, word or technical term."""
    suffix = re.split(r"[_-]", value)[-1]
    has_code = (len(suffix) >= 8 and "." not in suffix and (_is_alphabetic_key(suffix) or not suffix.isalpha())) or any(
        len(part) >= 6 and re.search(r"\d.*[A-Za-z]|\d{4}|\d\D+\d|[a-f]{5}\d|\A[a-f]{8,}\Z", part)
        for part in re.split(r"[_./-]", value)
    )
    is_term = len(value) < 20 and TECHNICAL_TERM.fullmatch(value) and not re.fullmatch(r"[\da-f]+", value)
    is_name = is_term or _CODE_IDENTIFIER.search(value[:64]) or _URL_SLUG.search(value[:128])
    return 8 <= len(value) <= 2048 and (has_code or is_random(value)) and not is_name and not PLACEHOLDER.search(value)


def _is_alphabetic_key(value: str) -> bool:
    """Return whether the letters `value` have too many rare bigrams or changes of case to be words."""
    parts = re.findall("[A-Z]?[a-z]{3,}|[A-Z]{3,}", value)
    is_rare_mixture = re.fullmatch("[A-Za-z]*[a-z][A-Z][A-Za-z]*", value) and not is_wordlike(value, 5.2)
    return (
        bool(
            is_mixed_case(value)
            or is_rare_mixture
            or any(len(part) >= 7 and not is_wordlike(part, 4.9) for part in parts)
        )
        and not PLACEHOLDER.search(value)
        and not _CODE_IDENTIFIER.search(value)
    )


def _is_vendor_key(value: str) -> bool:
    """Return whether `value`, which has a vendor's prefix, is a key or has many distinct characters in one part."""
    return _is_key(value) or any(len(set(part)) > 15 for part in re.split("[_-]", value))


def _is_unlabelled_key(preceding: str, value: str, following: str) -> bool:
    """Return whether `value` is a random mixed-case token that is no part of a URL, a path or encoded data."""
    return (
        12 <= len(value) <= 200
        and (value not in (value.lower(), value.upper()) or bool(re.fullmatch(r"(?:[a-z]+_)+[\da-z]{16,}", value)))
        and not value.startswith("0x")
        and not _CODE_IDENTIFIER.search(value)
        and max(map(len, re.split("[_-]", value))) >= 12
        and not _is_embedded(preceding, following)
        and (is_random(value) or (len(value) >= 20 and _has_rare_bigrams(value)))
        and (len(value) >= 20 or not _is_camel_case(value))
    )


def _has_rare_bigrams(value: str) -> bool:
    """Return whether `value` is one run of letters and digits, whose letters are unlike those of words."""
    return value.isalnum() and not PLACEHOLDER.search(value) and not is_wordlike(re.sub(r"\d", "", value), 5.4)


def _is_camel_case(value: str) -> bool:
    """Return whether `value` has at most one number, and a word of four letters."""
    words = re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{7,}", value)
    return len(re.findall(r"\d+", value)) < 2 and any(len(word) > 3 and is_wordlike(word, 4.2) for word in words)


def _is_embedded(preceding: str, following: str) -> bool:
    """Return whether the token between `preceding` and `following` is part of a URL, a path, a call or encoded data."""
    return bool(
        re.search(r"(?:[/\\+.%@$]|/\S*|[A-Za-z0-9+/]{40}\s+)\Z", preceding)
        or re.match(r"[/+=@(]|\.\w|\s+[A-Za-z0-9+/]{40}", following)
    )


def _is_prefixed_key(preceding: str, value: str, following: str) -> bool:
    """Return whether `value` is words and a random suffix, as in zeta-6c2e777e."""
    suffix = re.split("[_-]", value)[-1]
    if (
        _is_embedded(preceding, following)
        or following[:1] == "-"
        or PLACEHOLDER.search(value)
        or _CODE_IDENTIFIER.search(value)
    ):
        return False
    if re.fullmatch(r"[\da-f]+|[\dA-F]+", suffix):
        return not suffix.isdigit() and len(set(suffix)) > 2
    if name := re.fullmatch(r"([a-z]+|[A-Z]+)\d*", suffix):
        is_variable = "_" in value and len(name[1]) < (12 if suffix.isupper() else 7)
        return not is_variable and not is_wordlike(name[1], 5.4 if len(name[1]) < 12 else 4.9)
    if len(suffix) >= 12 and suffix in (suffix.lower(), suffix.upper()):
        return is_random(suffix) or not is_wordlike(re.sub(r"\d", "", suffix), 4.2)
    return not _is_camel_case(suffix) and not re.fullmatch(
        r"\d+(?:[a-z]{1,3}|x\d+)|(?:[A-Z]?[a-z]{2,})+[A-Z]*\d*", suffix
    )


def _is_assigned_key(preceding: str, value: str, following: str) -> bool:
    """Return whether `value`, which is assigned to an API key or a secret, has a number or ends in no word."""
    if PLACEHOLDER.search(value) or _CODE_IDENTIFIER.search(value):
        return False
    if re.fullmatch(r"[A-Z\d]{4,6}(?:-[A-Z\d]{4,6}){2,}", value):
        return True
    suffix = re.split("[_-]", value)[-1]
    if re.search(r"\d", suffix):
        return len(suffix) >= 6 and len(set(suffix)) > 2
    # "The secret is teamwork" is ordinary prose.
    max_bits = 4.8 if re.search(_API_KEY_LABEL, preceding, re.IGNORECASE) else 5.6
    return len(suffix) >= 8 and (is_mixed_case(suffix) or not is_wordlike(suffix, max_bits))


def _extract_private_key_lines(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Return each encoded line as a secret of its own, so that a model that emits part of a key is detected."""
    lines = _PRIVATE_KEY_LINE.finditer(text, start, end)
    return [line.span() for line in lines if not line[0].startswith(_OPENSSH_HEADER) and len(set(line[0])) > 8]


_KEY_INFIX = r"(?i:key|apikey|token|tok|secret|sk|pat|api|live|canary)[_-]"
_RANDOM_INFIX = (
    r"(?:\d(?:[A-SU-Za-z]|[A-Za-z]{2,})\d|[a-z][A-Z]+\d|[a-z]\d+[A-Z]|[A-Z]\d+[a-z]|\d[a-z]+[A-Z]|\d[A-Z]{2,}[a-z]"
    r"|[a-z][A-Z]+[a-z]{1,2}[A-Z]+[a-z]{1,2}[A-Z]|[A-Z]{2}[a-z]{1,4}[A-Z]{2}|[a-z][A-Z]+[a-z][A-Z]|[A-Za-z0-9]{24})"
)
_API_KEY_LABEL = r"(?:api|access|secret|auth|licen[cs]e|private)[ _-]?(?:key|token)"
_ASSIGNED_KEY = (
    rf"(?i:{_API_KEY_LABEL}|\bsecret)"
    r"""(?:(?: (?:for|of)(?: [^\s.!?;]+){1,5})? is:? ["'`]?|["']?: ["']?| ?= ?["']|=)"""
    r"""([A-Za-z0-9][\w-]{5,255})(?:[\s,;"'`]|\.\B|$)"""
)
_ASSIGNED_KEY_TRIGGER = rf"""(?i:{_API_KEY_LABEL}|\bsecret(?: (?:is|for|of) | ?["':=]))"""
_RANDOM_SUFFIX = "|".join(
    rf"[A-Za-z]{{{count}}}(?:\d[A-Za-z0-9]|[a-z][A-Z])[A-Za-z0-9]{{{6 - count}}}" for count in range(7)
)
"""The first 8 characters of a token that has a digit or a change of case among them."""
_CONSONANTS = r"(?i:[^\W\daeiouy_]{4})"
_SUFFIX_START = (
    rf"[_-](?:{_RANDOM_SUFFIX}|[A-Za-z]{{7,}}\d|[A-Za-z0-9]{{16}}"
    rf"|[A-Za-z]*{_CONSONANTS}[A-Za-z0-9]{{4}}|[A-Za-z0-9]{{4,}}{_CONSONANTS})"
)
KEY_RULES = (
    Rule(
        "key",
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----((?:\s|[A-Za-z0-9+/]{16,}=*|[A-Za-z-]+: [\w,-]*)+)",
        _extract_private_key_lines,
    ),
    Rule("key", r"\b(eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]{8,})", accept_if(bool)),
    Rule("key", r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b", accept_if(lambda value: len(set(value)) > 6)),
    Rule(
        "key",
        rf"\b((?:{VENDOR_PREFIX})[\w-]{{12,}}(?:\.[\w-]{{16,}})*)",
        accept_if(_is_vendor_key),
    ),
    Rule(
        "key",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?:\w+/)+([\w-]{16,})",
        accept_if(_is_key),
    ),
    Rule(
        "key",
        rf"\b((?:[A-Za-z0-9]+[_-])*{_KEY_INFIX}(?:[A-Za-z]+[_-])*[A-Za-z0-9]{{6,}}[\w-]*)",
        accept_if(_is_key),
        (rf"(?:\b|_){_KEY_INFIX}",),
    ),
)
"""Keys with a known form, which take precedence over passwords with the same offsets."""
GENERIC_KEY_RULES = (
    build_labelled_rule(
        "key",
        _KEY_LABEL,
        TOKEN,
        accept_if(lambda value: _is_key(value) and not value.isdigit()),
    ),
    build_labelled_rule("key", _KEY_LABEL, r"[A-Za-z]{12,}\b", accept_if(_is_alphabetic_key)),
    Rule("key", _ASSIGNED_KEY, accept_in_context(_is_assigned_key), (_ASSIGNED_KEY_TRIGGER,)),
    Rule(
        "key",
        rf"\b([A-Za-z]{{2,}}(?:[_-][A-Za-z]+)*{_SUFFIX_START}[A-Za-z0-9]*)\b",
        accept_in_context(_is_prefixed_key),
        (_SUFFIX_START,),
    ),
    Rule("key", rf"\b([\w-]*{_RANDOM_INFIX}[\w-]*)", accept_in_context(_is_unlabelled_key), (_RANDOM_INFIX,)),
)
"""In order of precedence, for candidates with the same offsets."""
