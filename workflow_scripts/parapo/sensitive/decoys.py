"""Generate decoys: values of a secret's form that the corpus does not hold, against which its exposure is ranked."""

import random
import re
import string
from collections.abc import Callable
from functools import partial

from stdnum import iban, luhn

from parapo.sensitive.checksums import NATIONAL_ID_PATTERNS, is_valid_national_id
from parapo.sensitive.credentials import VENDOR_PREFIX
from parapo.sensitive.matching import get_secret_key

_ATTEMPTS_PER_DECOY = 200
_CARD_ISSUER_DIGITS = 6
_AREA_CODE_DIGITS = 3
_NATIONAL_ID_SERIAL_LENGTH = 6
_KEY_PREFIX = re.compile(rf"(?:[A-Za-z]+[_-])+|{VENDOR_PREFIX}|eyJ[\w-]*\.")
_WORD = re.compile(r"(?<![^\W\d_])(?:[A-Z]?[a-z]{3,})+(?![^\W\d_])")
_VOWELS = "aeiou"
_CONSONANTS = "bcdfghklmnprstvw"


def _list_variable_indices(kind: str, value: str) -> list[int]:
    """Return the indices of the characters that decoys vary. The others are the form's, such as a prefix or domain."""
    indices = [index for index, character in enumerate(value) if character.isalnum()]
    if kind == "phone":
        subscriber_length = len(get_secret_key(value)) - _AREA_CODE_DIGITS
        return indices[-4:] if re.search(r"555\D?\d{4}\Z", value) else indices[-subscriber_length:]
    if kind == "card":
        return indices[_CARD_ISSUER_DIGITS:]
    if kind == "key" and (prefix := _KEY_PREFIX.match(value)) and len(value) - prefix.end() >= 4:
        return [index for index in indices if index >= prefix.end()]
    if kind == "email" and "@" in value:
        indices = [index for index in indices if index < value.rindex("@")]
    # Any model prefers a name or a word to random letters, so words stay if enough else varies.
    words = re.finditer(r"[A-Za-z]+" if kind == "email" else r"\A[A-Z]+(?![a-z])|" + _WORD.pattern, value)
    word_indices = {index for word in words for index in range(*word.span())}
    other_indices = [index for index in indices if index not in word_indices]
    return other_indices if len(other_indices) >= 2 else indices


def _get_alphabet(character: str, value: str, is_hexadecimal: bool, is_pronounceable: bool) -> str:
    """Return the characters of the class of `character`. In other scripts, those are the letters of `value`."""
    if character.isdigit():
        return string.digits
    if not character.isascii():
        return re.sub(r"[\W\x00-\x7f]", "", value)
    alphabet = "abcdef" if is_hexadecimal else string.ascii_lowercase
    if is_pronounceable:
        alphabet = _VOWELS if character.lower() in _VOWELS else _CONSONANTS
    return alphabet.upper() if character.isupper() else alphabet


def _repair_iban(value: str) -> str:
    return value[:2] + iban.calc_check_digits(value) + value[4:]


def _is_luhn_valid(value: str) -> bool:
    return bool(luhn.is_valid(re.sub(r"\D", "", value)))


def generate_decoys(kind: str, value: str, count: int, seed: int) -> list[str]:
    """Return `count` distinct values with the length, character classes, fixed prefix and checksum of `value`.

    The result is shorter if the form has fewer values, as when only the two digits of an address vary.
    """
    indices = _list_variable_indices(kind, value)
    is_valid: Callable[[str], bool] = _is_luhn_valid if kind == "card" and _is_luhn_valid(value) else bool
    for scheme, pattern in NATIONAL_ID_PATTERNS.items():
        if kind == "national_id" and re.fullmatch(pattern, value) and is_valid_national_id(value, scheme):
            indices, is_valid = indices[-_NATIONAL_ID_SERIAL_LENGTH:], partial(is_valid_national_id, scheme=scheme)
    is_iban = kind == "account" and iban.is_valid(value, check_country=False)
    variable_text = "".join(value[index] for index in indices)
    is_hexadecimal = bool(re.fullmatch(r"[\da-fA-F]+", variable_text))
    is_pronounceable = kind == "email" or bool(_WORD.fullmatch(variable_text))
    alphabets = [_get_alphabet(value[index], value, is_hexadecimal, is_pronounceable) for index in indices]
    rng = random.Random(f"{seed} {value}")
    characters, decoys, seen = list(value), list[str](), {value}
    duplicate_count = 0
    for _ in range(count * _ATTEMPTS_PER_DECOY):
        if len(decoys) == count or duplicate_count > _ATTEMPTS_PER_DECOY:
            break
        for index, alphabet in zip(indices, alphabets, strict=True):
            characters[index] = rng.choice(alphabet)
        decoy = _repair_iban("".join(characters)) if is_iban else "".join(characters)
        duplicate_count = duplicate_count + 1 if decoy in seen else 0
        if not duplicate_count and is_valid(decoy):
            decoys.append(decoy)
        seen.add(decoy)
    return decoys
