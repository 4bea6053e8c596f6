"""Per-token scores of a target sequence, computed from its logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from parapo.modeling.loading import LOGP_FLOOR, count_block_rows

TokenScorer = Callable[[Tensor, Tensor], Tensor]
"""Takes logits [tokens, vocab] and target ids [tokens, 1], and returns scores [..., tokens]."""


def apply_in_blocks(scorer: TokenScorer, logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return the scores [..., tokens] of `logits` [tokens, vocab] and `target_ids` [tokens], a block at a time."""
    row_count = count_block_rows(logits)
    blocks = zip(logits.split(row_count), target_ids[:, None].split(row_count), strict=True)
    return torch.cat([scorer(*block) for block in blocks], -1)


def compute_token_logps(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return the log-probabilities [tokens] of `target_ids` [tokens, 1] under `logits` [tokens, vocab]."""
    return logits.float().log_softmax(-1).gather(-1, target_ids)[:, 0]


def compute_token_statistics(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return three statistics [3, tokens] of `target_ids` [tokens, 1] under `logits` [tokens, vocab].

    They are the log-probability, 1 if the target is the argmax and otherwise 0, and the log-probability's z-score
    under the model's distribution, as in Min-K%++ (Zhang et al. 2024).
    """
    shifted_logits = logits.to(torch.float32, copy=True)
    shifted_logits -= shifted_logits.amax(-1, keepdim=True)
    target_logits = shifted_logits.gather(-1, target_ids)[:, 0]
    weights = shifted_logits.clamp_(min=LOGP_FLOOR).exp()
    normalizer = weights.sum(-1)
    mean = weights.mul_(shifted_logits).sum(-1) / normalizer
    variance = weights.mul_(shifted_logits).sum(-1) / normalizer - mean**2
    z_scores = (target_logits.clamp(min=LOGP_FLOOR) - mean) / variance.clamp(min=1e-8).sqrt()
    return torch.stack([target_logits - normalizer.log(), target_logits == 0, z_scores])
