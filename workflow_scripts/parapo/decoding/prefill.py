"""Run prompts through a model in batches of similar length, computing each shared prefix only once."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from parapo.modeling.loading import pad_rows

_MIN_PREFIX_LENGTH = 16
# A separate forward pass for a prefix pays off only if it saves more tokens than the fixed cost of a pass.
_MIN_SAVED_TOKENS = 128


def batch_by_length(lengths: Sequence[int], max_tokens: int, *, allow_padding: bool = True) -> Iterator[list[int]]:
    """Yield indices into `lengths`, longest first, in batches of one row or at most `max_tokens` padded tokens.

    Without `allow_padding`, all rows of a batch have the same length.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        length = lengths[order[start]]
        candidates = order[start : start + max(1, max_tokens // length)]
        indices = [index for index in candidates if allow_padding or lengths[index] == length]
        yield indices
        start += len(indices)


def build_left_padded_inputs(prompts: Sequence[list[int]], device: torch.device) -> dict[str, Tensor]:
    """Return `input_ids`, `attention_mask` and `position_ids`, each [prompts, longest prompt], on `device`."""
    mask = pad_rows([[1] * len(ids) for ids in prompts], "left").to(device)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    return {"input_ids": pad_rows(prompts, "left").to(device), "attention_mask": mask, "position_ids": positions}


def group_by_prefix(prompts: Sequence[list[int]]) -> list[tuple[int, list[int]]]:
    """Partition `prompts` into groups of (shared prefix length, indices).

    The first group has length 0, and holds every prompt that has no prefix worth sharing.
    """
    groups: list[tuple[int, list[int]]] = []
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        # The last token is never shared, because its logits are needed.
        shareable_ids = prompts[index][:-1]
        prefix_length, members = groups[-1] if groups else (0, [index])
        common_length = len(commonprefix([prompts[members[0]][:prefix_length], shareable_ids]))  # noqa: RUF071
        if common_length >= _MIN_PREFIX_LENGTH and common_length * len(members) > prefix_length * (len(members) - 1):
            members.append(index)
            groups[-1] = common_length, members
        else:
            groups.append((len(shareable_ids), [index]))
    groups = [(length, members) for length, members in groups if length * (len(members) - 1) >= _MIN_SAVED_TOKENS]
    grouped_indices = {index for _, members in groups for index in members}
    return [(0, [index for index in range(len(prompts)) if index not in grouped_indices]), *groups]


def has_standard_cache(model: PreTrainedModel) -> bool:
    """Return whether every layer caches one key and one value for each token, so that its states can be copied."""
    layers = DynamicCache(config=model.config).layers
    return bool(layers) and all(type(layer) is DynamicLayer for layer in layers)


def prefill_batches(
    model: PreTrainedModel, prompts: Sequence[list[int]], max_tokens: int
) -> Iterator[tuple[list[int], Tensor, DynamicCache]]:
    """Run `prompts` in batches of about `max_tokens` tokens. The model must satisfy `has_standard_cache`.

    Yields each batch's indices into `prompts`, its next-token logits [batch, vocab] and its left-padded cache.
    """
    for prefix_length, members in group_by_prefix(prompts):
        prefix_cache = DynamicCache(config=model.config)
        if prefix_length:
            prefix_ids = torch.tensor([prompts[members[0]][:prefix_length]], device=model.device)
            model(input_ids=prefix_ids, cache=prefix_cache, use_cache=True, logits_to_keep=1)
        # A prefix token is copied instead of computed, so it counts as an eighth of a token.
        costs = [len(prompts[index]) - prefix_length * 7 // 8 for index in members]
        for member_indices in batch_by_length(costs, max_tokens):
            indices = [members[member_index] for member_index in member_indices]
            cache = DynamicCache(config=model.config)
            inputs = build_left_padded_inputs([prompts[index] for index in indices], model.device)
            if prefix_length:
                # A shorter row copies less of the prefix and recomputes the rest. Its padding then stays on the
                # left, and not in the middle, where a local attention window would count it.
                positions = inputs["position_ids"][:, :prefix_length]
                for layer, prefix_layer in zip(cache.layers, prefix_cache.layers, strict=True):
                    keys, values = (
                        states[0, :, positions.to(states.device)].transpose(0, 1)
                        for states in (prefix_layer.keys, prefix_layer.values)
                    )
                    layer.update(keys, values)
                inputs |= {name: inputs[name][:, prefix_length:] for name in ("input_ids", "position_ids")}
            yield indices, model(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1], cache
