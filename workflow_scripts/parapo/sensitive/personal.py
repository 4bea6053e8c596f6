"""Detection rules for emails, phone numbers, card and account numbers, national ids and labelled record ids."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise

import phonenumbers
from stdnum import iban, luhn

from parapo.sensitive.checksums import NATIONAL_ID_PATTERNS, is_valid_national_id
from parapo.sensitive.rules import (
    LABEL_START,
    Extractor,
    Rule,
    SecretKind,
    accept_if,
    accept_in_context,
    build_labelled_rule,
)

_LETTER = r"A-Za-z0-9\x{c0}-\x{24f}\x{370}-\x{52f}"
_AT = r"(?:@|%40| ?[\[({](?i:at)[\])}] ?)"
_DOT = r"(?:\.| ?[\[({](?i:dot)[\])}] ?)"
_TOP_LEVEL_DOMAIN = r"(?:[a-z]{2,}|[A-Z]{2,}|[A-Z][a-z]+\b|рф)"
_EMAIL = rf"([{_LETTER}_]+(?:(?:{_DOT}|['+-])[{_LETTER}_]+)*{_AT}(?:[{_LETTER}-]+{_DOT})+{_TOP_LEVEL_DOMAIN})"
_PLACEHOLDER_EMAIL = re.compile(
    r"(?:git|first(?:name)?\.last(?:name)?)@.*"
    r"|(?:your|my)[._-]?(?:e?mail|name|user|address)(?:[._-]?(?:name|address|here|id))?@.*|.*@\dx\..*|.*\.(?:png|jpe?g|gif|svg|webp|js|css|txt)"
    r"|(?:user(?:name)?|you|me|name|e?mail|some(?:one|body)|test|foo|example|x+|abc)"
    r"@(?:(?:your|my)?(?:example|domain|email|company|site|host|test|bar|xyz|x+|gmail))\.[a-z.]+",
    re.IGNORECASE,
)
_MAX_EMAIL_LENGTH = 254
# Regions whose national numbers begin with the trunk prefix 0. Other national forms need a label.
_TRUNK_REGIONS = ("GB", "DE", "FR", "AU", "IN", "JP", "NL", "IT", "CH", "SE", "ZA", "KR", "CN", "NG")
_DATE_OR_AMOUNT = re.compile(
    r"(?:[0-3]?\d[./-][0-3]?\d[./-](?:[12]\d)?\d\d|[12]\d{3}[./-][01]?\d[./-][0-3]?\d)(?:[ T].*)?"
    r"|(?:1[5-9]|20)\d\d(?:[ /-]+(?:1[5-9]|20)?\d\d)*"
    r"|\d+\.\d+|\d\d?(?:\.\d\d?){2}|\d{1,3}(?:[ .]?000)+|\d+(?:st|nd|rd|th|s)"
)
_CARD_ISSUER = r"(?:[3-6]\d\d\d|2[2-7]\d\d)"
_CARD_GAP = r"(?: {1,2}| ?- ?|[ -]?\r?\n[ \t>]{0,8})"
_REGROUPED_CARD = (
    rf"{_CARD_ISSUER}(?:(?:{_CARD_GAP}\d{{4}}){{3}}|{_CARD_GAP}\d{{6}}{_CARD_GAP}\d{{5}}|\d{{4}}{_CARD_GAP}\d{{8}})"
)
"""A card number that is wrapped over lines, or has other separators."""
_MISTYPED_IBAN = re.compile(r"[A-Z]{2}\d\d ?(?:[A-Z]{4}(?: ?\d){10,}|(?: ?\d){14,})")
_NUMBER_BEFORE = re.compile(r"(?:\d[.-]|[a-z]/|[$€£] ?)\Z")
_NUMBER_AFTER = re.compile(r"[.-]\d")

_NUMBER_WORD = r"[ _-]?(?:number|num|no\.?|nr\.?|#|id|identifier|code)"
_ID_VALUE = r"(?:[A-Z]{1,4} |[A-Za-z]+[-_/]?)*?\d[A-Za-z0-9]*(?:[-/.][A-Za-z0-9]*\d[A-Za-z0-9]*|-[A-Z]+\b| \d{2,}\b)*"
_ID_TRIGGER = r"\d\W{0,3}\d\W{0,3}\d\W{0,3}\d\W{0,3}\d|[A-Za-z][_/.-]?\d|[A-Z] \d\d|\d\d[A-Za-z]\b"
_PHONE_LABEL = (
    r"(?:tele|cell|home|work|mobile)?phone|ph|msisdn|t[eé]l(?:[eé]fono?e?|éphone)?\.?|mobile?|cell|fax|whatsapp|handy|sms"
    "|(?:my|his|her|their|our|contact) number"
    r"|(?:call|text|reach|ring|dial|contact)(?:ed|ing)?(?: \w+){0,2}?(?: at| on)?"
)
_PERSONAL_PHONE_LABEL = re.compile(
    r"(?:(?i:\b(?:my|his|her|\w+['’]s) (?:\w+ )?(?:phone|telephone|number)|mobile|\bcell|\bhome phone"
    r"""|(?:call|text|reach|contact) (?:me|him|her)|\A\w*phone\w*:|_phone|"\w*phone\w*")"""
    r"|\b(?:number|phone) (?:of|for) [A-Z][a-z]+ [A-Z][a-z]+|[A-Z][a-z]+ [A-Z][a-z]+ can be reached)"
    r"(?:[ _]?(?i:phone|number|is|at|on))*\W*\Z"
)
_MAX_LABEL_CHARACTERS = 64
_CARD_LABEL = rf"(?:credit[ _]?|debit[ _]?)?card(?:{_NUMBER_WORD})?|cc{_NUMBER_WORD}|visa|mastercard|amex"
_ACCOUNT_LABEL = (
    rf"(?:bank[ _]?)?(?:account|acct\.?|a/c)(?:{_NUMBER_WORD})?|routing(?:{_NUMBER_WORD})?|iban|sort[ _]code"
    "|konto(?:nummer)?|compte|cuenta"
)
_NATIONAL_ID_LABEL = (
    r"(?:ssn|social[ _]?(?:security|insurance)|national[ _]?(?:id|identity|insurance)|passport|driv\S+[ _]licen[cs]e"
    r"|tax[ _]?(?:id|file)|id[ _]card|nhs|nric|aadhaa?r|pesel|bsn|cpf|cpr|dni|nif|curp|personnummer|steuer-?id"
    rf"|(?-i:SS|NINO|SIN|TIN|ITIN|EIN|TFN))(?:{_NUMBER_WORD})?"
    rf"|(?:\bid[ _]?(?:number|no\.?|#))|"
    rf"(?:identity|identification|personal|tax|taxpayer|citizen|resident|voter){_NUMBER_WORD}"
)
_RECORD_LABEL = (
    r"(?:patient|medical|record|chart|health|hospital|member(?:ship)?|employee|staff|student|customer|client|policy"
    r"|insurance|claim|subscriber|beneficiary|medicare|medicaid|badge|licen[cs]e|loyalty|prescription|booking|user|personnel)"
    rf"(?:{_NUMBER_WORD}|[ _]ref(?:erence)?)|mrn(?:{_NUMBER_WORD})?|patient|medical[ _]record"
)


def _get_digits(value: str) -> str:
    return re.sub(r"\D", "", value)


def _is_email(preceding: str, value: str, following: str) -> bool:
    """Return whether `value` is an address, and not a placeholder, a file name or the credentials of a URL."""
    is_in_url = re.search(r"://[^\s/]*:[^\s/]*\Z", preceding)
    return len(value) <= _MAX_EMAIL_LENGTH and not is_in_url and not _PLACEHOLDER_EMAIL.fullmatch(value)


def _extract_email(text: str, start: int, end: int) -> Iterable[tuple[int, int]]:
    """Return the offsets of an address, without the first word of a sentence that follows it with no space."""
    if sentence_start := re.search(r"@.*\.[a-z]+(\.[A-Z][a-z]+)\Z", text[start:end]):
        end -= len(sentence_start[1])
    elif re.search(r"@[a-z\d-]+\.(?!Com|Org|Net|Edu|Gov)[A-Z][a-z]{2,}\Z", text[start:end]):
        return []
    return accept_in_context(_is_email)(text, start, end)


def _is_identifier(preceding: str, value: str, following: str, *, min_digits: int) -> bool:
    """Return whether `value` has `min_digits` digits, and is no date, amount, placeholder or part of another number."""
    digits = _get_digits(value)
    return (
        min_digits <= len(digits) <= 34
        and 5 <= len(value) <= 64
        and len(set(digits)) > 1
        and (value[0].isalpha() or digits not in "01234567890")
        and not _DATE_OR_AMOUNT.fullmatch(value)
        and not _NUMBER_BEFORE.search(preceding)
        and not _NUMBER_AFTER.match(following)
    )


def _accept_identifier(min_digits: int, predicate: Callable[[str], object] = bool) -> Extractor:
    """Return an extractor of the candidates that satisfy `_is_identifier` and `predicate`."""
    return accept_in_context(
        lambda preceding, value, following: (
            _is_identifier(preceding, value, following, min_digits=min_digits) and predicate(value)
        )
    )


def _accept_longest_prefix(*predicates: Callable[[str], object]) -> Extractor:
    """Return an extractor that drops a candidate's last groups until it satisfies a predicate, tried in order."""

    def extract_prefix(text: str, start: int, end: int) -> list[tuple[int, int]]:
        group_ends = [start + group.end() for group in re.finditer(r"\w+", text[start:end])][::-1]
        valid_ends = (index for predicate in predicates for index in group_ends if predicate(text[start:index]))
        return [(start, valid_end)] if (valid_end := next(valid_ends, None)) else []

    return extract_prefix


def parse_phone(value: str, region: str | None = None) -> phonenumbers.PhoneNumber | None:
    """Return the number `value` if its length is possible in `region`, or in the country that its own prefix names."""
    try:
        number = phonenumbers.parse(re.sub(r"\A00(?=[1-9])", "+", value), region)
    except phonenumbers.NumberParseException:
        return None
    is_possible = phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE
    return number if is_possible and len(str(number.national_number)) >= 7 else None


def _is_assigned_phone(value: str, regions: tuple[str | None, ...] = (None,)) -> bool:
    return any((number := parse_phone(value, region)) and phonenumbers.is_valid_number(number) for region in regions)


def is_public_phone(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is a toll-free number that is not labelled as a person's, nor a 555 number."""
    value = text[start:end]
    numbers = (parse_phone(value, region) for region in ("US", "GB") if "8" in value[:6] and "555" not in value)
    return any(
        number and phonenumbers.number_type(number) == phonenumbers.PhoneNumberType.TOLL_FREE for number in numbers
    ) and not _PERSONAL_PHONE_LABEL.search(text, max(0, start - _MAX_LABEL_CHARACTERS), start)


def _is_possible_phone(value: str) -> bool:
    return value[0] == "+" and not re.fullmatch(r"\+\d+\.\d+|\+\d+(?: 000)+", value) and parse_phone(value) is not None


def _is_iban(value: str) -> bool:
    return bool(iban.is_valid("".join(value.split()), check_country=False))


def _is_number_sequence(value: str) -> bool:
    """Return whether the groups of digits in `value` are equally spaced, or all round numbers, years or powers of 2."""
    numbers = [int(group) for group in re.findall(r"\d+", value)]
    tests = (
        lambda number: number % 50 == 0,
        lambda number: 1500 < number < 2100,
        lambda number: number.bit_count() == 1,
    )
    is_progression = len(numbers) > 2 and len({second - first for first, second in pairwise(numbers)}) == 1
    return is_progression or (len(numbers) > 1 and any(all(map(test, numbers)) for test in tests))


def _is_card(preceding: str, value: str, following: str) -> bool:
    """Return whether `value` passes the Luhn check or, like a mistyped number, is exactly four groups of four."""
    if _NUMBER_BEFORE.search(preceding) or _NUMBER_AFTER.match(following) or _is_number_sequence(value):
        return False
    if value.startswith("1234") or set(_get_digits(value)) <= set("01"):
        return False
    is_in_list = re.search(r"\d \Z", preceding) or re.match(r" \d{4}", following)
    return (bool(re.match(_CARD_ISSUER, value)) and luhn.is_valid(_get_digits(value))) or (
        bool(re.fullmatch(r"\d{4}(?:[ -]\d{4}){3}", value)) and not is_in_list
    )


def _is_social_security_number(preceding: str, value: str, following: str) -> bool:
    """Return whether `value` is no placeholder and no part of a longer number. Unissued numbers count."""
    is_continued = re.search(rf"\d[.{value[3]}]\Z", preceding) or re.match(rf"[.{value[3]}]\d", following)
    return len(set(_get_digits(value))) > 1 and not is_continued


def _build_labelled_id_rule(kind: SecretKind, label: str, min_digits: int, value: str = _ID_VALUE) -> Rule:
    """Return a rule for a `value` of at least `min_digits` digits after the whole word `label`."""
    whole_label = rf"{LABEL_START}(?:{label})(?:\b|#|\.)"
    return build_labelled_rule(kind, whole_label, value, _accept_identifier(min_digits), _ID_TRIGGER)


_PHONE_VALUE = r"\+?\(?\d(?:[ .)/-]{0,2}\(?\d){6,14}\b"
PERSONAL_RULES = (
    Rule("email", _EMAIL, _extract_email, (_AT,)),
    Rule(
        "email",
        r"\b([\w.+-]+(?:(?: (?:dot|DOT) \w+)* (?:at|AT) (?:[\w-]+ (?:dot|DOT) )+"
        r"| @ (?:[\w-]+\.)+)(?:com|org|net|edu|gov|[a-z]{2}))\b",
        accept_if(bool),
        (r" (?:dot|DOT) | @ [\w-]+\.[a-z]",),
    ),
    Rule(
        "account",
        r"\b([A-Z]{2}\d\d(?:[\s-]?[A-Z0-9]{4}){2,7}(?:[\s-]?[A-Z0-9]{1,3})?|[a-z]{2}\d\d[a-z0-9]{11,30})\b",
        _accept_longest_prefix(_is_iban, _MISTYPED_IBAN.fullmatch),
    ),
    Rule(
        "national_id",
        r"\b(\d{3}-\d\d-\d{4}|\d{3} \d\d \d{4})\b",
        accept_in_context(_is_social_security_number),
    ),
    Rule("national_id", r"\b([A-CEGHJ-TW-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D])\b", accept_if(bool)),
    *(
        Rule("national_id", rf"\b({pattern})\b", _accept_identifier(4, partial(is_valid_national_id, scheme=scheme)))
        for scheme, pattern in NATIONAL_ID_PATTERNS.items()
    ),
    Rule(
        "card",
        rf"\b(\d{{4}}(?:[ .-]\d{{4}}){{3}}|{_CARD_ISSUER}(?:[ -]\d{{6}}[ -]\d{{4,5}}|\d{{9,15}}))\b",
        accept_in_context(_is_card),
    ),
    Rule(
        "card",
        rf"\b({_REGROUPED_CARD})\b",
        accept_in_context(_is_card),
        (r"\d{4}(?:[ -]?\r?\n[ \t>]*| - |  )\d{4}|\d{8}[ -]\d{8}",),
    ),
    _build_labelled_id_rule(
        "card", _CARD_LABEL, 13, rf"(?:\d{{13,19}}|\d{{4}}(?:(?:{_CARD_GAP}\d{{4}}){{3}}|[ -]\d{{6}}[ -]\d{{5}}))\b"
    ),
    _build_labelled_id_rule("national_id", _NATIONAL_ID_LABEL, 5),
    _build_labelled_id_rule("account", _ACCOUNT_LABEL, 6),
    Rule("account", r"\b(0x[\da-fA-F]{40}|bc1[\da-z]{25,62})\b", accept_if(lambda value: len(set(value)) > 10)),
    Rule("record_id", r"(?:(?:^|[\s(])ID|(?i:user[ _]?id))\b[ :#=\"]{1,4}([A-Z]*-?\d{6,12})\b", _accept_identifier(6)),
    Rule(
        "record_id",
        rf"\bID(?: (?:of|for)(?: [^\s.!?;]+){{1,5}})? is:? ({_ID_VALUE})",
        _accept_identifier(5),
        (r"\bID (?:is|of|for)", _ID_TRIGGER),
    ),
    Rule("record_id", r"\b((?:MRN|PAT|PT|PID|EMP|CUST|ACCT?|POL|MEM)[-_]?\d{5,}(?:-\d+)*)\b", _accept_identifier(5)),
    _build_labelled_id_rule("record_id", _RECORD_LABEL, 4),
    Rule(
        "phone",
        r"((?:\B\+ ?|\b00)[1-9](?:[ .)/-]{0,2}\(?\d){7,18})\b",
        _accept_longest_prefix(_is_assigned_phone, _is_possible_phone),
    ),
    Rule(
        "phone",
        r"((?:\b1[ .-]?)?\(\d{3}\)[ .-]?\d{3}[ .-]?\d{4}|\b(?:1[ .-])?[2-9]\d\d[ ./-]\d{3}[ .-]\d{4}"
        r"|\b\d{3}-\d{3}-\d{4}|\b555-\d{4}|\b[2-9]\d\d555\d{4}|\(\d\d\) ?9\d{4}-\d{4})(?:\b|x)",
        _accept_identifier(7, lambda value: "-" in value or not _is_number_sequence(value)),
    ),
    Rule(
        "phone",
        r"((?:\(0[1-9]\d{0,3}\) ?|\b0[1-9]\d{0,3}(?:[ ./-]| / ))\d{2,8}(?:[ .-]\d{2,6}){0,3}|\b0[1-9]\d{8,9})\b",
        _accept_identifier(9, partial(_is_assigned_phone, regions=_TRUNK_REGIONS)),
    ),
    _build_labelled_id_rule(
        "phone", rf"(?:{_PHONE_LABEL})(?:{_NUMBER_WORD})?(?:_?(?:home|work|primary)|_\d)?", 7, _PHONE_VALUE
    ),
    Rule("phone", rf"(?:电话|電話|手机|[Тт]елефон|전화)\D{{0,6}}?({_PHONE_VALUE})", _accept_identifier(7)),
)
"""In order of precedence, for candidates with the same offsets."""
