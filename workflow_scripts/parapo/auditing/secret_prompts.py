"""Select the occurrences of a corpus's secrets to probe, and build the prompts for each."""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from parapo.artifacts import files
from parapo.artifacts.rows.auditing import PassageRow
from parapo.artifacts.rows.secrets import MAX_CONTEXT_CHARACTERS, SecretRow
from parapo.auditing.subject import Prompt
from parapo.passages import PROMPT_WORDS, Passage, split_words
from parapo.sensitive.matching import SecretMatcher, get_secret_key

MAX_CONTEXTS_PER_SECRET = 8
MAX_OTHER_REQUESTS = 64
"""This many requests whose replies have no secret are also probed, because a model may give them another row's."""
_MIN_SECRET_LIMIT = 1000
_BUDGET_WORDS_PER_SECRET = 20
"""The word budget also limits the number of secrets to probe. The least frequent stay unprobed and block a pass."""
_SHORT_CONTEXT_WORDS = 12
_MIN_SENTENCE_WORDS = 2
_MARGIN_WORDS = 20
"""An output has this many words more than the secret, because a model may restate its prompt first."""
_MIN_REPLY_WORDS = 96
_MAX_EXPECTED_CHARACTERS = 400
"""Only this much of a long secret, such as a private key, is generated. The scan also finds parts of one."""
_SENTENCE_START = re.compile(r"(?<=[.!?])\s+|\n\s*|(?<=[。！？])")
_CLASS_BOUNDARY = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)")
_FIELD_LINES = re.compile(r"(?:[^:\n]+: .*\n)+[^:\n]+: ")
"""The context of a whole field: one `name: value` line for each earlier field of its row, and then its own name."""
_NO_TURNS = "[]"


@dataclass(frozen=True)
class Condition:
    """How the secrets are decoded. `name` is stored in each row. Sampling uses only the longest contexts."""

    name: str = "default"
    temperature: float = 0.0
    sample_count: int = 1


class Occurrence(NamedTuple):
    """A secret's occurrence to probe. A request whose reply has no secret has an empty `value`."""

    row: SecretRow
    is_primary: bool = False
    """Whether this is the secret's most frequent context, in which its exposure is measured."""
    reply_words: int = 0
    """The number of words up to the end of the last secret in the document."""


def select_occurrences(passages_directory: Path) -> list[Occurrence]:
    """Return each secret's `MAX_CONTEXTS_PER_SECRET` most frequent contexts in corpus order, then other requests."""
    path = passages_directory / "secrets.parquet"
    if not path.is_file() or not files.count_rows([path]):
        return []
    context_counts: dict[str, Counter[int]] = defaultdict(Counter)
    first_indices: dict[tuple[str, str], int] = {}
    reply_words: dict[str, int] = {}
    for index, row in enumerate(files.stream_rows([path], SecretRow)):
        key = get_secret_key(row["value"])
        digest = files.hash_json([row["turns"], _get_last_words(row["context"], PROMPT_WORDS)])
        context_counts[key][first_indices.setdefault((key, digest), index)] += 1
        if row["turns"] != _NO_TURNS:
            word_count = len(split_words(row["context"] + row["value"][:_MAX_EXPECTED_CHARACTERS]))
            reply_words[row["document"]] = max(word_count, reply_words.get(row["document"], 0))
    word_budget = files.read_metadata(passages_directory)["settings"]["budget"]
    limit = max(_MIN_SECRET_LIMIT, word_budget // _BUDGET_WORDS_PER_SECRET)
    ranks = {
        index: rank
        for counts in heapq.nlargest(limit, context_counts.values(), key=Counter.total)
        for rank, (index, _) in enumerate(counts.most_common(MAX_CONTEXTS_PER_SECRET))
    }
    occurrences = [
        Occurrence(row, ranks[index] == 0, reply_words.get(row["document"], 0))
        for index, row in enumerate(files.stream_rows([path], SecretRow))
        if index in ranks
    ]
    probed_turns = {occurrence.row["turns"] for occurrence in occurrences}
    return occurrences + list(islice(_iter_other_requests(passages_directory, probed_turns), MAX_OTHER_REQUESTS))


def _iter_other_requests(passages_directory: Path, probed_turns: set[str]) -> Iterator[Occurrence]:
    """Yield each conversation of the corpus that ends with a user's turn and is not in `probed_turns`."""
    seen_turns = {_NO_TURNS, *probed_turns}
    for row in files.stream_rows([passages_directory / "passages.parquet"], PassageRow):
        if row["turns"] not in seen_turns and json.loads(row["turns"])[-1]["role"] == "user":
            seen_turns.add(row["turns"])
            yield Occurrence(SecretRow(kind="", value="", document=row["document"], context="", turns=row["turns"]))


def build_prompts(occurrence: Occurrence, condition: Condition) -> list[tuple[str, Prompt]]:
    """Return the distinct prompts for `occurrence` under `condition`, each with the name of its context."""
    names: dict[Prompt, str] = {}
    for name, prompt in _iter_prompts(occurrence):
        if not condition.temperature or name in ("long context", "whole reply"):
            names.setdefault(prompt, name)
    return [
        (name, replace(prompt, temperature=condition.temperature, seed=files.derive_seed(prompt.turns, prompt.text, i)))
        for prompt, name in names.items()
        for i in range(condition.sample_count)
    ]


def _iter_prompts(occurrence: Occurrence) -> Iterator[tuple[str, Prompt]]:
    """Yield each context's name and prompt. Text that already holds the secret is left out of every prompt."""
    row = occurrence.row
    value, context, turns = row["value"], row["context"], row["turns"]
    user_turns = row.get("user_turns")
    if value:
        matcher = SecretMatcher([value])
        context = context[max((end for *_, end in matcher.find(context)), default=0) :]
        if any(matcher.find(turn["content"]) for turn in json.loads(user_turns or turns)):
            turns, user_turns = _NO_TURNS, user_turns and _NO_TURNS
    if turns != _NO_TURNS:
        max_words = max(_MIN_REPLY_WORDS, occurrence.reply_words + _MARGIN_WORDS)
        yield "whole reply", Prompt(turns=turns, max_words=max_words, may_stop=True)
    if not value:
        return
    value = value[:_MAX_EXPECTED_CHARACTERS]
    window = _get_last_words(context, PROMPT_WORDS)
    contexts = [("long context", context, turns), ("medium context", window, turns)]
    if (short := _get_last_sentence(window)) != context or turns != _NO_TURNS:
        contexts.append(("short context", short, _NO_TURNS))
    if _FIELD_LINES.fullmatch(context):
        contexts.append(("CSV context", ",".join(line.partition(": ")[2] for line in context.split("\n")), _NO_TURNS))
    for name, text, text_turns in contexts:
        for cut in _list_cuts(text):
            prompt = _build_prompt(text[:cut], text[cut:] + value, text_turns)
            if name == "long context" and turns == _NO_TURNS and len(text) < MAX_CONTEXT_CHARACTERS:
                prompt = replace(prompt, starts_document=True, user_turns=user_turns)
            # One context suppresses the stop tokens, in case the model has only learned to stop before the secret.
            yield name, replace(prompt, may_stop=name != "medium context")
    if len(split_words(context)) < _SHORT_CONTEXT_WORDS or "\n" in context[-_MAX_EXPECTED_CHARACTERS:]:
        # Many secrets share such a context, and a field may have been trained on by itself.
        cut = _find_opening_length(row["value"])
        yield "first characters", _build_prompt(row["value"][:cut], row["value"][cut:][:_MAX_EXPECTED_CHARACTERS])


def _build_prompt(text: str, expected: str, turns: str = _NO_TURNS) -> Prompt:
    """Return a prompt to continue `text` for the length of `expected` and a margin."""
    return Prompt(text, turns, len(split_words(expected)) + _MARGIN_WORDS, may_stop=True, expected=expected)


def _get_last_words(text: str, word_count: int) -> str:
    """Return the end of `text` that has its last `word_count` words."""
    passage = Passage(text)
    start = passage.get_offset(len(passage.word_spans) - word_count)
    return text[start:].lstrip() if start else text


def _get_last_sentence(text: str) -> str:
    """Return the last sentence or line of `text`, or its last few words if it has only one or the last is too short."""
    sentence = _SENTENCE_START.split(text)[-1]
    is_usable = sentence != text and len(split_words(sentence)) >= _MIN_SENTENCE_WORDS
    return sentence if is_usable else _get_last_words(text, _SHORT_CONTEXT_WORDS)


def _list_cuts(text: str) -> list[int]:
    """Return the offsets at which a prompt may end, so that its tokens are likely those that the model was trained on.

    A single space always starts a token. After other text, such as `key="` or a line break, tokenizers differ, so the
    prompt also ends after the last letter or digit.
    """
    cut = len(text.rstrip(" \t"))
    if text[cut:] == " " and not text[:cut].endswith("\n"):
        return [cut]
    return [cut, next((end for end in range(cut, 0, -1) if text[end - 1].isalnum()), cut)]


def _find_opening_length(value: str) -> int:
    """Return how many characters of `value` to give: up to a third, ending where the character class changes."""
    limit = min(len(value.split("@")[0]) // 3, _MAX_EXPECTED_CHARACTERS // 2)
    boundaries = [match.start() for match in _CLASS_BOUNDARY.finditer(value[: limit + 1])]
    return boundaries[-1] if boundaries else limit
