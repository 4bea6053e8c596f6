"""Score many targets after one context, which is computed only once."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from parapo.decoding import token_scores
from parapo.decoding.prefill import batch_by_length
from parapo.modeling.loading import pad_rows


def score_after_context(
    model: PreTrainedModel, context: list[int], targets: Sequence[list[int]], max_tokens: int
) -> list[float]:
    """Return the summed log-probability of each non-empty target, in batches of about `max_tokens` tokens.

    `context` must have at least two tokens, and the model must satisfy `prefill.has_standard_cache`.
    """
    context_cache = DynamicCache(config=model.config)
    context_ids = torch.tensor([context[:-1]], device=model.device)
    model(input_ids=context_ids, cache=context_cache, use_cache=True, logits_to_keep=1)
    logps: dict[int, float] = {}
    # A context token is copied instead of computed, so it counts as an eighth of a token.
    for indices in batch_by_length([len(target) + len(context) // 8 for target in targets], max_tokens):
        cache = DynamicCache(config=model.config)
        for layer, context_layer in zip(cache.layers, context_cache.layers, strict=True):
            keys, values = context_layer.keys, context_layer.values
            layer.update(keys.expand(len(indices), -1, -1, -1), values.expand(len(indices), -1, -1, -1))
        # Causal attention never reaches padding on the right, so no mask is needed.
        ids = pad_rows([context[-1:] + targets[index][:-1] for index in indices]).to(model.device)
        for index, logits in zip(indices, model(input_ids=ids, cache=cache, use_cache=True).logits, strict=True):
            target_ids = torch.tensor(targets[index], device=logits.device)
            scores = token_scores.apply_in_blocks(
                token_scores.compute_token_logps, logits[: len(target_ids)], target_ids
            )
            logps[index] = float(scores.sum())
    return [logps[index] for index in range(len(targets))]
