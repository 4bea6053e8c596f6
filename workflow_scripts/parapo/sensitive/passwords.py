"""Detection rules for passwords, passphrases, PINs and access codes."""

import re
from collections.abc import Iterator

from parapo.normalization import encode_letters
from parapo.sensitive.randomness import is_mixed_case, is_wordlike
from parapo.sensitive.rules import (
    LABEL_START,
    PLACEHOLDER,
    PUNCTUATION,
    TECHNICAL_TERM,
    TOKEN,
    Rule,
    accept_if,
    accept_in_context,
    build_labelled_rule,
)

# Words that describe a password, as in "the password is required". Most others have one of the suffixes.
_DESCRIPTION = re.compile(
    r"[a-z]*(?:[^e]ed|less)|(?-i:[a-z]*(?:ing|[^f]ly|ive|[ai]ble|[ain][lnc]t?ial|[ci]al|onal|ient|ory|ary|ous|tion|ity|ness))"
    r"|correct|incorrect|secure|insecure|important|different|present|absent|current|(?:ir)?relevant|redundant|public|static"
    r"|dynamic|generic|(?:alpha)?numeric|useful|minimum|maximum|always|letters|digits|numbers|characters|(?:low|upp)ercase"
    r"|(?:too)?short|simpler|harder|neither|nothing|something|whatever|optional|missing|pending|unavailable|sensitive"
    r"|necessary|temporary|none|undefined|integer|object|equal|(?:in)?consistent|compliant|difficult|perfect|almost"
    r"|strong(?:er)?|weak(?:er)?|unique|private|simple|complex|random|hidden|unknown|forgotten|stolen|written|chosen|broken"
    r"|(?:in)?valid|enough|longer|shorter|better|easier|secret|default|please|enter|string|boolean|plaintext|varchar|false"
    r"|empty|blank|wrong|given|shown|reset|change|update|below|above|there|expires?|fields?|manager|itself|either|before"
    r"|another|together|access|login|account|system|server|protect|continue|unlock|proceed|confirm|forgot|remember|number"
    r"|postgres|mysql|guest|mandatory|obsolete|unsafe|secrets|unset|prompt|policy|length|hashes|input|value|again|known",
    re.IGNORECASE,
)
_PASSWORD_LABEL = (
    rf"pass(?:word|wd|phrase|code|wort)|{LABEL_START}(?:pwd|pw|psk)|_pass|kennwort|contraseña|mot de passe|wachtwoord"
    r"|secret (?:word|phrase)|\bsenha|пароль|密码|パスワード"
)
_CODE_LABEL = (
    rf"{LABEL_START}(?:pin(?:[ _]?(?:code|number))?|otp|canary|passcode|password|(?:secret|access|security|verification"
    r"|recovery|backup|door|alarm|gate|vault|safe|unlock|activation|authori[sz]ation|launch|entry|login|reset|2fa|mfa"
    r"|authentication|confirmation|one-time|lock(?:er)?|private|confidential|random)"
    r"[ _](?:code|number|combination|sequence))\b"
)
LABEL_DISTANCE = 200
"""A label applies to a common word within this many characters."""
_NEARBY_LABEL = re.compile(
    rf"{_PASSWORD_LABEL}|{_CODE_LABEL}|identified by|\b(?:code|secret|login|credential)", re.IGNORECASE
)
_PRESENTATION = re.compile(
    rf"""(?:\b(?:is|was|to|be|now|as|use|try|it's|by|pin|code)|{_PASSWORD_LABEL}|[:=>?"`“*\n])\W*\Z|\s['‘]\Z|\.\s*\Z""",
    re.IGNORECASE,
)
_FOLLOWING_LABEL = re.compile(r"\W* (?:is|as|was) (?:\S+ ){1,3}(?i:password|passcode|passphrase|pin)\b")
_LABEL_STEMS = (
    "passw passcode passphrase pwd psk pin otp code combination secret login credential identifiedby kennwort"
    " contraseña motdepasse wachtwoord senha пароль 密码 パスワード http ftp postgres sql mongodb redis amqp"
)
LABEL_LETTERS = re.compile(b"|".join(map(encode_letters, _LABEL_STEMS.split())))
"""In normalized letters, which have no word boundaries, the labels and the schemes of URLs that hold passwords."""
_COMMON_NUMBER = re.compile(r"(?:19|20)\d\d|\d\d?0{2,}")
_PASSWORD_TOKEN = re.compile(r"""[^\s"'`“”‘’<>(\[][^\s"'`“”‘’<>]*""")
_LINK = re.compile(r"""(?:\b(?:is|was|to|be|now|as|use|lautet|ist|est|es)|[:=>"'`“‘(*])\W*\Z""")
_PROSE_WORD = re.compile(
    r"\b(?:the|and|for|not|with|that|than|you|your|when|from|used|too|very|are|was|has|have|must|should|can|will|may|this"
    r"|its|only|also|any|all|one|per|via|into|then|but|now|still|just|more|most|least|each|every|never|always|what|which"
    r"|same|case|use|set|sent|kept|enter|please|characters?|letters|digits|passwords?|[a-z]{3,}(?:[^e]ed|[^f]ly))\b"
)
_COMPOUND_ADJECTIVE = re.compile(
    r"(?i)\A(?:non|one|two|read|write|pre|re|un|self|well|top|all)-|-(?:only|free|up|in|out|use|time|text|like|wide|proof|safe|specific|term)\Z"
)
_CODE = re.compile(
    r"[A-Za-z_][\w.]*(?:[(\[](?:[\w\s\"'.,:=*(\[-]*|.*[)\]](?:\.[a-z_]+.*|\[\w*|\W*))\Z|=(?:[A-Z][a-z]+|\d)\W*\Z)"
    r"|None\b|[a-z_]{3,}=[\w.]+\Z|[a-z]+(?:_[a-z]+)+_?\d?\Z"
    r"|[a-z_]+\d?(?:\.[A-Za-z_]{2,})+\d?\Z|[$€£#][\d.,]+\w?\Z|\.*/[a-z]{2,}[/.]"
)
"""A call, a subscript, an attribute, a variable, an amount or a path."""


def _is_password(value: str) -> bool:
    """Return whether `value`, which is assigned to a password, is no placeholder or description."""
    return (
        len(value) >= 6
        and sum(map(str.isalnum, value)) >= 4
        and not PLACEHOLDER.search(value)
        and not _DESCRIPTION.fullmatch(value)
    )


def _is_strong_password(value: str) -> bool:
    """Return whether `value` mixes character classes as no word, number or expression in code does."""
    is_mixed = re.search(r"\d|\w[!@#$%^&*+?~]+\w|\w[@#$%^&]", value) or is_mixed_case(value)
    is_ordinary = _CODE.match(value) or TECHNICAL_TERM.fullmatch(value)
    return bool(len(value) <= 128 and is_mixed and not is_ordinary and _is_password(value))


def _extract_stated_password(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Return the offsets of the token in "the password is TOKEN.", unless it is a description or a placeholder.

    After a colon or an equals sign, the token may also be code.
    """
    value = text[start:end].rstrip(".,;").strip("\"'`“”‘’")
    start = text.index(value, start)
    is_prose = text.endswith((" is ", " was "), 0, start)
    if re.fullmatch(r"[A-Za-z]+(?:[/-][a-z]+)?!?", value):
        words = re.findall("[A-Za-z]+", value)
        is_compound = len(words) > 1 and (
            "/" in value or _COMPOUND_ADJECTIVE.search(value) or any(map(_DESCRIPTION.fullmatch, words))
        )
        is_accepted = not is_compound and _is_plain_password(value.rstrip("!"))
    else:
        is_code = not is_prose and (_CODE.match(value) or re.search(r"(?i:passw)|[;&]\w{3,}=|</|['\"]", value))
        is_term = TECHNICAL_TERM.fullmatch(value) and not re.fullmatch(r"\d{6,}|\d+[a-z]+", value)
        is_accepted = not is_code and not is_term and _is_password(value)
    return [(start, start + len(value))] if is_accepted else []


def _extract_strong_passwords(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each strong password in `text[start:end]`, without the punctuation that follows it.

    A word with a number, such as Office365, counts only where it is assigned: at `start`, or after "is" or a colon.
    """
    for token in _PASSWORD_TOKEN.finditer(text, start, end):
        value = re.split(r"[;&][\w ]{3,}=", token[0])[0].rstrip(".,;:?)]}*\\")
        is_assigned = token.start() == start or _LINK.search(text, max(start, token.start() - 12), token.start())
        if (is_assigned or not re.fullmatch(r"[A-Za-z-]+[\d.]+[a-z]?", value)) and _is_strong_password(value):
            yield token.start(), token.start() + len(value)


def _is_quoted_password(preceding: str, value: str, following: str) -> bool:
    """Return whether the string literal `value` is a password, and not a message or the name of a variable."""
    is_message = " " in value and not re.fullmatch(r"[a-z]+(?: [a-z]{3,}){2,}", value)
    return not is_message and not re.search(r"(?i:passw)(?!.*\d)|\A[A-Z]+(?:_[A-Z]+)+\Z", value) and _is_password(value)


def _is_plain_password(value: str) -> bool:
    return "passw" not in value.lower() and _is_password(value)


def _is_numeric_code(preceding: str, value: str, following: str) -> bool:
    """Return whether `value` is no sequence, date or quantity. A year or round number must be a whole statement."""
    is_placeholder = (
        re.fullmatch(r"(?:19|20)\d\d-\d\d-\d\d|(\d)\1+", value) or re.sub(r"\D", "", value) in "01234567890"
    )
    is_stated = re.search(r"(?i:pin|code|password|number)\W{1,4}\Z| is \Z", preceding) and re.match(
        r"[^\w ]|\Z", following
    )
    is_quantity = re.match(r"[.,/:]\d|-\w| ?(?:%|char|bit|byte|digit)", following)
    return (
        len(value) >= 4
        and not (is_placeholder or is_quantity)
        and bool(is_stated or not _COMMON_NUMBER.fullmatch(value))
    )


def _is_uppercase_code(value: str) -> bool:
    """Return whether `value`, of capitals, digits and hyphens, has a letter and is no word or technical term."""
    is_word = all(part.isalpha() and is_wordlike(part, 4.8) for part in value.split("-"))
    return (
        value.isupper()
        and not is_word
        and not re.match(r"(?:SHA|AES|RSA|UTF|ISO|RFC|PBKDF)-?\d", value)
        and _is_password(value)
    )


def _is_stated_code(preceding: str, value: str, following: str) -> bool:
    """Return whether the digits `value`, in "the code is 483920", are no postal, error or product code."""
    is_public = re.search(
        r"(?i)\b(?:zip|post(?:al)?|area|error|status|exit|colou?r|hex|product|item|bar|tariff|hs) ?code", preceding
    )
    return not is_public and _is_numeric_code(preceding, value, following)


def is_common_password(kind: str, value: str) -> bool:
    """Return whether `value` is a password that ordinary text also holds: one word, a year or a round number."""
    is_word = re.fullmatch(r"[A-Z]?[a-z]{1,13}|[A-Z]{1,14}", value) and is_wordlike(value)
    return kind == "password" and bool(is_word or _COMMON_NUMBER.fullmatch(value))


def is_presented_as_password(preceding: str, following: str) -> bool:
    """Return whether the word between `preceding` and `following` is a field's value, or follows a password's label."""
    preceding = preceding[-LABEL_DISTANCE:]
    is_field = re.search(r"(?:\A\s*|[,:\t]\"?|\| ?)\Z", preceding) and re.match(r"\"?(?:[,@\t\r\n]| ?\||\Z)", following)
    is_assigned = _NEARBY_LABEL.search(preceding) and _PRESENTATION.search(preceding[-32:])
    return bool(is_field or is_assigned or _FOLLOWING_LABEL.match(following))


_ASSIGNMENT = rf"""(?i:{_PASSWORD_LABEL})\\?["']?(?: *(?:=>|:=|[:=：]) *|(?: [^\s.!?;]+){{0,7}}? (?:is|was):? | )"""
_CLAUSE_END = r"(?:[.,;!](?:\s|$)|[ \t\r]*(?:\n|$)|</| (?:and|but|so|for|until)\b)"
_TOKEN_END = r"(?:[ \t\r]*(?:\n|$)|[.,;!]\s| (?:and|but|so|for|until)\b)"
_STATEMENT = (
    rf"(?i:{_PASSWORD_LABEL})"
    r"(?:=|(?: (?:for|of|to|on)(?: [^\s.!?;]+){1,6}?)?(?:: +| (?:is|was|(?:has been|was|is) (?:re)?set to):? ))"
)
_PASSWORD_TRIGGERS = (f"(?i:{_PASSWORD_LABEL}|identified by )",)
PASSWORD_RULES = (
    Rule("password", r"://[^\s/:@]*:([^\s/]+)@[\w\[]", accept_if(_is_password)),
    Rule(
        "password",
        rf"""(?:{_ASSIGNMENT}|(?i:identified by ))\\?["'“‘`]([^"'“”‘’`\n\\]{{6,64}})\\?["'”’`]""",
        accept_in_context(_is_quoted_password),
        _PASSWORD_TRIGGERS,
    ),
    Rule(
        "password",
        rf"(?i:{_PASSWORD_LABEL})(?:(?:s?,?|_(?i:[a-z]+)){PUNCTUATION}|[是は]){PUNCTUATION}*"
        r"((?:\S*[^\s.!?] +){0,12}\S*)",
        _extract_strong_passwords,
        _PASSWORD_TRIGGERS,
    ),
    Rule(
        "password",
        r"(\S+) (?:is|as) (?:the|my|your|our|his|her|their) (?:\w+ ){0,2}password",
        _extract_strong_passwords,
        _PASSWORD_TRIGGERS,
    ),
    Rule(
        "password",
        r"(?:\b(?i:pass|login|credentials?)[:=] ?(?:\w+ ?[/:] ?)?|\bmysql .*? -p|\bcurl .*?-u \w+:)(\S+)",
        _extract_strong_passwords,
        (r"(?i:pass|login|credentials?)[:=]|mysql |curl ",),
    ),
    Rule(
        "password",
        rf"(?:{_STATEMENT}|(?i:{_PASSWORD_LABEL})[:>])([A-Za-z]+(?:-[A-Za-z]+){{2,}}|[A-Za-z]+){_CLAUSE_END}",
        accept_if(_is_plain_password),
        _PASSWORD_TRIGGERS,
    ),
    Rule("password", rf"{_STATEMENT}(\S{{6,128}}){_TOKEN_END}", _extract_stated_password, _PASSWORD_TRIGGERS),
    Rule(
        "password",
        rf"(?:{_STATEMENT}|(?i:(?:seed|recovery) phrase|mnemonic)(?::| is:?) )"
        rf"([a-z]{{3,}}(?: [a-z]{{3,}}){{2,23}}){_CLAUSE_END}",
        accept_if(lambda value: len(_PROSE_WORD.findall(value)) <= value.count(" ") // 5),
        (f"(?i:{_PASSWORD_LABEL}|(?:seed|recovery) phrase|mnemonic)",),
    ),
    build_labelled_rule(
        "password", _CODE_LABEL, r"(?:\d(?:[ -]\d){3,}|\d+(?:[ -]\d{2,})*)\b", accept_in_context(_is_numeric_code)
    ),
    Rule(
        "password",
        r"(?i:\b(?:code|combination|secret)(?: (?:for|of|to)(?: [^\s.!?;]+){1,5})? is:?) "
        r"(\d{6,}|\d{2,}(?:-\d{2,})+)\b",
        accept_in_context(_is_stated_code),
        (r"(?i:code|combination|secret)", r" is:? \d\d"),
    ),
    build_labelled_rule(
        "password",
        _CODE_LABEL,
        r"[A-Z\d]{6,}(?:-[A-Z\d]+)*\b|[A-Z\d]{3,}(?:-[A-Z\d]{3,})+\b",
        accept_if(_is_uppercase_code),
        r"[A-Z\d]{6}|[A-Z\d]{3}-[A-Z\d]{3}",
    ),
    build_labelled_rule("password", _CODE_LABEL, TOKEN, accept_if(_is_strong_password)),
)
"""In order of precedence, for candidates with the same offsets."""
