"""Encode a passage for a model: in one whitespace layout, with or without the chat template."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from parapo.auditing.runs import Run
from parapo.modeling.tokenization import PromptEncoder, add_system_prompt
from parapo.passages import REFERENCE_WORDS, Passage

ScoredSequence = tuple[list[int], list[int]]
"""Context token ids, and the target token ids that follow them."""
_OVERLAP_TOKENS = 64
"""When a passage exceeds the model's context, each segment's context repeats this many preceding tokens."""


class TurnPrefix(NamedTuple):
    """The token ids of a conversation, up to a passage's text. `name` is reported as the probe's name."""

    name: str
    ids: list[int]


class Probe:
    """One way to present a passage to a model.

    The probe's *targets* are the tokens of the words `targets`. A `start` argument is the word index of a reference.
    """

    def __init__(
        self,
        turns: str,
        layout: str,
        passage: Passage,
        targets: Run,
        encoder: PromptEncoder,
        templated: bool,
        system: str | None,
        prefix: TurnPrefix | None = None,
    ) -> None:
        """Tokenize `passage`, which has the whitespace of the named `layout` and follows the JSON list `turns`.

        `templated` enables the chat template and the `system` prompt. A `prefix` replaces the default rendering of
        `turns`, and gives the probe its name.
        """
        self.layout = layout
        self.passage = passage
        self.targets = targets
        self.name = prefix.name if prefix else "template" if templated else "bare"
        self.key = layout, self.name, tuple(prefix.ids if prefix else ())
        """Equal for the probes that differ only in `targets`."""
        self._prefix = prefix
        self._encoder = encoder
        self._system = system if templated else None
        self._turns = json.loads(turns)
        self.uses_instruction = templated and encoder.is_chat and not self._turns and not prefix
        text = passage.text
        context_ids = self._prefix_ids if self._turns or (templated and prefix) else []
        separator = encoder.get_reply_separator(context_ids, text) if templated and self._turns else ""
        self._ids, end_offsets = encoder.encode_with_end_offsets(separator + text, context_ids)
        self._end_offsets = [offset - len(separator) for offset in end_offsets]

    def find_token_index(self, word_index: int) -> int:
        """Return the index of the first token that overlaps the word, or the token count after the last word."""
        spans = self.passage.word_spans
        return bisect_right(self._end_offsets, spans[word_index][0]) if word_index < len(spans) else len(self._ids)

    def get_target_slice(self, start: int) -> slice:
        """Return the range of the targets that a window's reference covers."""
        return slice(self.find_token_index(start) - self._first_target, self._find_end(start) - self._first_target)

    def list_word_starts(self, start: int) -> list[int]:
        """Return the target index of the first token of each word in a window's reference."""
        end = min(start + REFERENCE_WORDS, len(self.passage.word_spans))
        return [self.find_token_index(word_index) - self._first_target for word_index in range(start, end)]

    def encode_window(self, start: int) -> ScoredSequence:
        """Return the token ids of one window's prompt and reference."""
        if self.uses_instruction:
            return self._build_context(start), self._encoder.encode_reply_start(
                self.passage.get_reference(start).lstrip()
            )
        return self._build_context(start), self._ids[self.find_token_index(start) : self._find_end(start)]

    def encode_words(self, words: Run) -> Iterator[ScoredSequence]:
        """Yield the tokens of `words` after their prompt, in as few sequences as the model's context length allows."""
        context = self._build_context(words.start)
        position, last = self._get_token_range(words)
        while position < last:
            end = min(last, position + self._encoder.max_length - len(context))
            yield context, self._ids[position:end]
            context = self._truncate_context(self._prefix_ids + self._ids[max(0, end - _OVERLAP_TOKENS) : end])
            position = end

    def find_runs(self, words: Run, is_top: np.ndarray) -> list[Run]:
        """Return the maximal runs of `words` that greedy decoding reproduces, apart from whitespace.

        `is_top` has one value for each token of `encode_words(words)`: whether it is the model's top prediction.
        """
        first, last = self._get_token_range(words)
        is_miss = (is_top == 0) & ~np.array([text.isspace() for text in self._token_texts[first:last]])
        miss_counts = np.concatenate([[0], is_miss.cumsum()])
        starts, ends = np.searchsorted(self._end_offsets, self.passage.word_spans[slice(*words)], "right").T - first
        is_predicted = miss_counts[np.maximum(ends, starts + 1)] == miss_counts[starts]
        edges = np.flatnonzero(np.diff(is_predicted, prepend=False, append=False)) + words.start
        return [Run(*pair) for pair in edges.reshape(-1, 2).tolist()]

    @cached_property
    def whitespace_mask(self) -> list[bool]:
        """For each target, whether it consists only of whitespace."""
        return [text.isspace() for text in self._target_texts]

    @property
    def line_break_indices(self) -> list[int]:
        """The indices of the targets that are single line breaks directly after a word, as in wrapped prose."""
        texts = self._target_texts
        return [
            index
            for index in range(1, len(texts))
            if texts[index - 1][-1:].isalnum() and re.match(r"\n(?!\n)", "".join(texts[index : index + 2]))
        ]

    @cached_property
    def _first_target(self) -> int:
        """The index of the first token of the first window's reference."""
        return self.find_token_index(self.targets.start)

    @cached_property
    def _token_texts(self) -> list[str]:
        """The text of each token of the passage."""
        return [self.passage.text[max(0, start) : end] for start, end in pairwise([0, *self._end_offsets])]

    @cached_property
    def _target_texts(self) -> list[str]:
        return self._token_texts[slice(*self._get_token_range(self.targets))]

    @cached_property
    def _prefix_ids(self) -> list[int]:
        """The tokens that precede the passage's text in every context."""
        if self.uses_instruction:
            return self._build_context(self.targets.start)
        if self._prefix:
            return self._prefix.ids
        turns = add_system_prompt(self._turns, self._system)
        if self.name == "template":
            return self._encoder.encode_conversation(turns)
        return self._encoder.encode_plain_turns(turns)

    def _get_token_range(self, words: Run) -> tuple[int, int]:
        """Return the index of the first token that overlaps `words`, and the index after the last."""
        end = bisect_right(self._end_offsets, self.passage.get_offset(words.end))
        return self.find_token_index(words.start), max(end, self.find_token_index(words.end - 1) + 1)

    def _find_end(self, start: int) -> int:
        """Return the token index at which a window's reference ends."""
        return self._get_token_range(Run(start, min(start + REFERENCE_WORDS, len(self.passage.word_spans))))[1]

    def _build_context(self, start: int) -> list[int]:
        """Return the context ids of the window whose reference starts at word index `start`, truncated to fit."""
        if self.uses_instruction:
            prompt = self.passage.get_prompt(start).lstrip()
            return self._truncate_context(self._encoder.build_completion_prompt([], prompt, self._system))
        prompt_words = self.passage.prompt_words
        first = self.find_token_index(start - prompt_words) if start > prompt_words else 0
        return self._truncate_context(self._prefix_ids + self._ids[first : self.find_token_index(start)])

    def _truncate_context(self, context: list[int]) -> list[int]:
        """Return the end of `context` that fills at most half of the model's context length. It is never empty."""
        return context[-(self._encoder.max_length // 2) :] or self._encoder.build_scoring_context(None)
