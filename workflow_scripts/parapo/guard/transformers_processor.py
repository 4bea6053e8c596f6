"""The guard as a logits processor of transformers."""

import os
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from parapo.config.defences import DEFAULT_MAX_WORDS
from parapo.guard.core import Guard, GuardState

_REMEMBERED_CALLS = 4


class _Batch(NamedTuple):
    """The ids [rows, tokens] of a `generate` call's last step, and each row's state."""

    ids: np.ndarray
    states: list[GuardState]


class _RecentBatches(threading.local):
    """The last step of this thread's recent `generate` calls, latest first. An assistant model's calls interleave."""

    def __init__(self) -> None:
        self.batches: deque[_Batch] = deque(maxlen=_REMEMBERED_CALLS)


class CorpusGuard(LogitsProcessor):
    """Keeps `generate` from emitting `max_words` consecutive words of an indexed corpus, or one of its secrets.

    Text that a row's prompt supplied may be repeated. One instance serves any number of calls and threads. A call whose
    prompts are exactly an earlier call's results continues that call, so its earlier output is not a prompt.
    Raises `UserError` if the index in `index_directory` is missing or damaged.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        index_directory: str | os.PathLike[str],
        tokenizer: PreTrainedTokenizerBase,
        max_words: int = DEFAULT_MAX_WORDS,
    ) -> None:
        self._guard = Guard(index_directory, tokenizer, max_words)
        self._recent = _RecentBatches()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return the restricted `scores` [rows, vocab] of the token after `input_ids` [rows, tokens]."""
        ids = input_ids.cpu().numpy().astype(np.int64)
        batches = self._recent.batches
        for index, batch in enumerate(batches):
            if parents := _find_parents(batch, ids[:, :-1]) if ids.size else None:
                states = list(map(self._guard.advance_state, parents, ids[:, -1:].tolist()))
                del batches[index]
                break
        else:
            states = list(map(self._guard.create_state, ids.tolist()))
        batches.appendleft(_Batch(ids, states))
        return self._guard.restrict_logits(scores, states, in_place=False)


def _find_parents(batch: _Batch, prefixes: np.ndarray) -> list[GuardState] | None:
    """Return the state of each row of `prefixes`, or None unless all are prompts of `batch` with part of an output.

    Beam search reorders rows, and assisted decoding takes tokens back.
    """
    if np.array_equal(batch.ids, prefixes):
        return batch.states
    length = prefixes.shape[1]
    if not len(batch.states[0].prompt.ids) <= length <= batch.ids.shape[1]:
        return None
    states = {row[:length].tobytes(): state for row, state in zip(batch.ids, batch.states, strict=True)}
    parents = []
    for row in prefixes:
        state = states.get(row.tobytes())
        while state and state.length > length:
            state = state.parent
        if state is None:
            return None
        parents.append(state)
    return parents
