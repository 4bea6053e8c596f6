"""Text that a model may repeat, such as a standard greeting or a licence."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import ahocorasick

from parapo.config.settings import ReaderSettings
from parapo.errors import UserError
from parapo.normalization import find_words, normalize_letters, normalize_words
from parapo.passages import iter_ngrams
from parapo.sensitive.detection import find_secrets
from parapo.sensitive.matching import get_secret_key
from parapo.sources.full_corpus import CorpusReader
from parapo.sources.resolution import list_source_files

MIN_RUN_WORDS = 8
"""Any run of this many words of an allowed text is allowed. Shorter runs occur in unrelated texts."""
_MIN_ENTRY_WORDS = 3
_MIN_UNLABELLED_LETTERS = 7
_MIN_UNLABELLED_WORD_LETTERS = 16
"""A shorter value that has no digit may be ordinary words."""
_TOKEN = re.compile(r"""[^\s"'<>()\[\],;=]+""")
_ENTRY_SEPARATOR = re.compile(r"\n|(?<=[.!?])\s")


class AllowList:
    """Allowed texts, compared as normalized words. A short text, line or sentence is allowed only as a whole."""

    def __init__(self, texts: Iterable[str], secret_patterns: Sequence[str] = ()) -> None:
        self._texts = list(texts)
        self._secret_patterns = secret_patterns
        self._token_runs: dict[int, set[int]] = {}
        """By number of tokens, the hashes of the runs of that length, computed on first use."""
        self._runs: set[int] = set()
        self._entries = ahocorasick.Automaton()
        for text in self._texts:
            words = normalize_words(text)
            self._runs.update(_hash_runs(words))
            parts = map(normalize_words, [*text.splitlines(), *_ENTRY_SEPARATOR.split(text)])
            for entry in [words, *(part for part in parts if len(part) >= _MIN_ENTRY_WORDS)]:
                if 0 < len(entry) < MIN_RUN_WORDS:
                    self._entries.add_word(f" {' '.join(entry)} ", len(entry))
        self._entries.make_automaton()

    def find_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the disjoint (start, end) character ranges of `text` that repeat allowed text, in order."""
        if not self._texts:
            return []
        words = normalize_words(text)
        ranges = [(index, index + MIN_RUN_WORDS) for index, run in enumerate(_hash_runs(words)) if run in self._runs]
        if len(self._entries):
            joined_words, offset, word_count = f" {' '.join(words)} ", 0, 0
            for last_offset, entry_length in self._entries.iter(joined_words):
                word_count += joined_words.count(" ", offset, last_offset)
                offset = last_offset
                ranges.append((word_count - entry_length, word_count))
        merged: list[list[int]] = []
        for start, end in sorted(ranges):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        located_words = find_words(text) if merged else []
        return [(located_words[start].start, located_words[end - 1].end) for start, end in merged]

    def allows_secret(self, value: str) -> bool:
        """Return whether an allowed text holds `value` as a secret, a whole line or, if it is long, whole tokens."""
        if not self._texts:
            return False
        key = get_secret_key(value)
        min_length = _MIN_UNLABELLED_WORD_LETTERS if key.isalpha() else _MIN_UNLABELLED_LETTERS
        if key in self._secret_keys or len(key) < min_length:
            return key in self._secret_keys
        tokens = _list_tokens(value)
        if len(tokens) not in self._token_runs:
            runs = (run for text in self._texts for run in iter_ngrams(_list_tokens(text), len(tokens)))
            self._token_runs[len(tokens)] = set(map(hash, runs))
        return hash(tuple(tokens)) in self._token_runs[len(tokens)]

    @cached_property
    def _secret_keys(self) -> set[str]:
        """The keys of the secrets in the allowed texts, and of their lines."""
        secrets = (secret.value for text in self._texts for secret in find_secrets(text, self._secret_patterns))
        lines = (line.strip() for text in self._texts for line in text.splitlines())
        return set(map(get_secret_key, chain(secrets, lines)))


def _list_tokens(text: str) -> list[str]:
    """Return the normalized letters of each token of `text`. An address or a hyphenated id is one token."""
    return [letters for token in _TOKEN.findall(text) if (letters := normalize_letters(token, strip_markup=False))]


def _hash_runs(words: Sequence[str]) -> Iterable[int]:
    """Return the hash of each run of `MIN_RUN_WORDS` of `words`, in order."""
    return map(hash, iter_ngrams(words, MIN_RUN_WORDS))


def read_allow_texts(paths: Sequence[Path]) -> list[str]:
    """Return every text in the files, directories and globs `paths`, read as an audit reads a corpus.

    Raises `UserError` if `paths` are given and hold no text.
    """
    reader = CorpusReader(ReaderSettings(), False)
    texts = [document.text for document in reader.read_documents(list_source_files([], paths), str)]
    if paths and not texts:
        raise UserError(f"The allowed text ({', '.join(map(str, paths))}) is empty or unreadable. Give a text file.")
    return texts
