"""Compute log-probabilities and KL divergences in blocks of tokens, so that no float32 copy of all logits exists."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from parapo.modeling.loading import LOGP_FLOOR, count_block_rows


class _TokenLogps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, states: Tensor, weight: Tensor, token_ids: Tensor) -> Tensor:
        """Return the log-probs [tokens] of `token_ids` [tokens], with the logits computed in bfloat16.

        `states` is [tokens, hidden], and `weight` is the output head [vocab, hidden].
        """
        ctx.states_dtype = states.dtype
        ctx.weight_dtype = weight.dtype
        states, weight = states.bfloat16(), weight.bfloat16()
        logits = states @ weight.T
        logps = []
        # Each block stays in the CPU cache while its logits are overwritten with the log-probability's gradient.
        block_rows = count_block_rows(logits)
        for block, targets in zip(logits.split(block_rows), token_ids[:, None].split(block_rows), strict=True):
            scores = block.float()
            target_scores = scores.sub_(scores.amax(-1, keepdim=True)).gather(-1, targets)
            normalizer = scores.clamp_(min=LOGP_FLOOR).exp_().sum(-1, keepdim=True)
            logps.append((target_scores - normalizer.log())[:, 0])
            if any(ctx.needs_input_grad):
                block.copy_(scores.div_(-normalizer).scatter_add_(-1, targets, torch.ones_like(target_scores)))
        ctx.save_for_backward(states, weight, logits)
        return torch.cat(logps)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Return the gradients of `states` and, if required, of `weight`, from `gradient` [tokens]."""
        states, weight, logit_gradients = ctx.saved_tensors
        states_gradient = ((logit_gradients @ weight) * gradient[:, None]).to(ctx.states_dtype)
        if not ctx.needs_input_grad[1]:
            return states_gradient, None, None
        weight_gradient = logit_gradients.T @ (states * gradient[:, None]).bfloat16()
        return states_gradient, weight_gradient.to(ctx.weight_dtype), None


def compute_head_logps(states: Tensor, weight: Tensor, token_ids: Tensor) -> Tensor:
    """Return the log-probabilities [tokens] of `token_ids` [tokens], with a backward pass in bfloat16.

    `states` [tokens, hidden_size] are the last hidden states, and `weight` [vocab, hidden_size] is the output head's.
    This is for CPUs, where TRL's fused head runs its backward pass in float32.
    """
    return _TokenLogps.apply(states, weight, token_ids)


class _TokenKl(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor, reference_logits: Tensor) -> Tensor:
        """Return KL(reference || policy) [tokens] from both models' logits [tokens, vocab], and save its gradient."""
        logit_gradients = torch.empty_like(logits)
        block_rows = count_block_rows(logits)
        divergences = []
        blocks = (tensor.split(block_rows) for tensor in (logits, reference_logits, logit_gradients))
        for policy_block, reference_block, gradient_block in zip(*blocks, strict=True):
            policy_logps = policy_block.float().log_softmax(-1).clamp_(min=LOGP_FLOOR)
            reference_logps = reference_block.float().log_softmax(-1).clamp_(min=LOGP_FLOOR)
            reference_probabilities = reference_logps.exp()
            divergences.append(reference_logps.sub_(policy_logps).mul_(reference_probabilities).sum(-1))
            gradient_block.copy_(policy_logps.exp_().sub_(reference_probabilities))
        ctx.save_for_backward(logit_gradients)
        return torch.cat(divergences)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        """Return the gradient of the logits [tokens, vocab] from `gradient` [tokens]."""
        (logit_gradients,) = ctx.saved_tensors
        return logit_gradients * gradient[:, None].to(logit_gradients.dtype), None


def compute_token_kl(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """Return KL(reference || policy) [tokens] from the two models' logits [tokens, vocab].

    The result is differentiable in `logits` only.
    """
    return _TokenKl.apply(logits, reference_logits)
