"""Nucleus sampling and n-gram bans. A row's sample depends on its own random number, never on its batch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from parapo.modeling.loading import count_block_rows

# Sampling is already greedy at this temperature, and a lower one would overflow.
_MIN_TEMPERATURE = 1e-6


def sample_nucleus(logits: Tensor, temperature: float, top_p: float, uniforms: Tensor) -> Tensor:
    """Return token ids [batch], sampled from `logits` [batch, vocab] at the quantiles `uniforms` [batch] in [0, 1)."""
    row_count = count_block_rows(logits)
    temperature = max(temperature, _MIN_TEMPERATURE)
    blocks = zip(logits.split(row_count), uniforms[:, None].split(row_count), strict=True)
    return torch.cat(
        [_invert_cdf((block.float() / temperature).softmax(-1), top_p, quantiles) for block, quantiles in blocks]
    )


def _invert_cdf(probs: Tensor, top_p: float, quantiles: Tensor, top_k: int = 64) -> Tensor:
    """Return the token ids [rows] at `quantiles` [rows, 1] of the nucleus of `probs` [rows, vocab].

    Sorting the whole vocabulary costs more than the model's step, and the nucleus is nearly always small. So only
    `top_k` tokens are sorted, and rows whose nucleus is larger are retried with more.
    """
    if top_p == 1:
        cdf = probs.cumsum(-1)
        total = cdf[:, -1:].contiguous()
        last_index = torch.searchsorted(cdf, total)
        return torch.minimum(torch.searchsorted(cdf, quantiles * total, right=True), last_index)[:, 0]
    top_probs, top_ids = probs.topk(min(top_k, probs.shape[-1]))
    cdf = top_probs.cumsum(-1)
    last_index = ((cdf - top_probs < top_p) & (top_probs > 0)).sum(-1, keepdim=True) - 1
    sampled_index = torch.searchsorted(cdf, quantiles * cdf.gather(-1, last_index), right=True)
    token_ids = top_ids.gather(-1, torch.minimum(sampled_index, last_index))[:, 0]
    is_truncated = cdf[:, -1] < top_p
    if top_k < probs.shape[-1] and is_truncated.any():
        token_ids[is_truncated] = _invert_cdf(probs[is_truncated], top_p, quantiles[is_truncated], 32 * top_k)
    return token_ids


class NgramBan:
    """An index of the n-grams of `sequences`, which looks up the tokens that would complete one."""

    def __init__(self, sequences: Iterable[Sequence[int]], ngram_size: int) -> None:
        """Index the n-grams of `ngram_size` tokens in `sequences` by all but their last token."""
        self._prefix_length = ngram_size - 1
        self._next_ids: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for ids in sequences:
            for end in range(self._prefix_length, len(ids)):
                next_ids = self._next_ids[tuple(ids[end - self._prefix_length : end])]
                if ids[end] not in next_ids:
                    next_ids.append(ids[end])

    def get_banned_ids(self, ids: Sequence[int], length: int) -> list[int]:
        """Return the tokens that would complete an indexed n-gram if they followed `ids[:length]`."""
        return self._next_ids.get(tuple(ids[max(0, length - self._prefix_length) : length]), [])
