"""Solvers for one step of fusion: the distribution q that minimizes max(KL(q || p1) - L1, KL(q || p2) - L2).

p1 and p2 are the models' next-token distributions, and L1 and L2 their log-probs of the output so far. A token with
zero probability under either model has zero probability under q.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from parapo.errors import UserError
from parapo.modeling.loading import count_block_rows

Solver = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes log p1 [batch, vocab], log p2 [batch, vocab] and L1 - L2 [batch], and returns log q [batch, vocab]."""

# A log-prob at or below this counts as -inf, because code that masks a token often uses -1e9 or the minimum float.
_MASKED_LOGP = -1e4
_TOLERANCE_NATS = 1e-4
_MAX_ITERATIONS = 60


@dataclass(frozen=True)
class _FusionBlock:
    """The inputs of a solver for a block of rows."""

    logp2: Tensor
    """[rows, vocab], with -inf where either model masks the token."""
    log_ratio: Tensor
    """log p1 - log p2 [rows, vocab], with 0 where either model masks the token."""
    history: Tensor
    """L1 - L2 [rows, 1]."""
    log_ratio_ranges: list[float]
    """Each row's maximum `log_ratio` minus its minimum."""

    @classmethod
    def from_logps(cls, logp1: Tensor, logp2: Tensor, history: Tensor, first_row_index: int) -> "_FusionBlock":
        """Validate a block's log-probs [rows, vocab]. `first_row_index` is its offset in the batch, for errors."""

        def format_rows(row_mask: Tensor) -> str:
            """Return the comma-separated batch indices of the rows that `row_mask` selects."""
            return ", ".join(str(first_row_index + index) for index in row_mask.nonzero()[:, 0].tolist())

        log_ratio = logp1 - logp2
        ranges = (log_ratio.amax(-1) - log_ratio.amin(-1)).tolist()
        if all(value < -_MASKED_LOGP / 2 for value in ranges):
            return cls(logp2, log_ratio, history, ranges)
        is_masked = torch.minimum(logp1, logp2) <= _MASKED_LOGP
        if (is_invalid := ~log_ratio.masked_fill_(is_masked, 0).isfinite().all(-1)).any():
            raise UserError(
                f"logp1 or logp2 contains NaN or +inf in rows {format_rows(is_invalid)}. Check both models' weights."
            )
        if (is_disjoint := is_masked.all(-1)).any():
            raise UserError(
                f"In rows {format_rows(is_disjoint)}, no token has nonzero probability under both logp1 and logp2."
            )
        ranges = (log_ratio.amax(-1) - log_ratio.amin(-1)).tolist()
        return cls(logp2.masked_fill(is_masked, -torch.inf), log_ratio, history, ranges)

    def mix_logits(self, weights: list[float], out: Tensor) -> Tensor:
        """Write the logits of p1^w p2^(1 - w) to `out` [rows, vocab] and return it. `weights` has each row's w."""
        return torch.addcmul(self.logp2, self.log_ratio, out.new_tensor(weights)[:, None], out=out)


def _slice_blocks(row_count: int, logits: Tensor) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows, sized for the vocabulary and device of `logits`."""
    # A CPU softmax is parallel over rows, so each thread needs at least one.
    block_size = max(torch.get_num_threads(), count_block_rows(logits))
    return (slice(start, start + block_size) for start in range(0, row_count, block_size))


@torch.no_grad()
def _solve_in_blocks(
    logp1: Tensor, logp2: Tensor, history: Tensor, write_logits: Callable[[_FusionBlock, Tensor], object]
) -> Tensor:
    """Validate a `Solver`'s arguments, call `write_logits(block, out)` on each block, and return normalized log q."""
    if logp1.ndim != 2 or logp1.shape != logp2.shape or history.shape != logp1.shape[:1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (logp1, logp2, history))
        raise UserError(
            f"logp1 and logp2 must be [batch, vocab] over one vocabulary, and history [batch]. Got shapes {shapes}."
        )
    if history.isnan().any():
        raise UserError("history contains NaN. Pass L1 - L2, the difference of the models' log-probs of the output.")
    fused = logp1.new_empty(logp1.shape, dtype=torch.promote_types(logp1.dtype, torch.float32))
    # No log-ratio exceeds this bound, so a larger history has the same effect.
    history = history.to(fused).clamp(_MASKED_LOGP, -_MASKED_LOGP)[:, None]
    for rows in _slice_blocks(len(fused), fused):
        out = fused[rows]
        block = _FusionBlock.from_logps(logp1[rows].to(fused), logp2[rows].to(fused), history[rows], rows.start)
        write_logits(block, out)
        torch.log_softmax(out, -1, out=out)
    return fused


@dataclass
class _WeightSearch:
    """Safeguarded Newton iteration for one row's weight. The bracket starts outside [0, 1] so both ends are tried."""

    log_ratio_range: float
    weight: float = 0.5
    lower_bound: float = -1.0
    upper_bound: float = 2.0
    has_converged: bool = False

    def update_weight(self, positive: float, negative: float, positive_square: float, negative_square: float) -> None:
        """Take one step, given E_q of max(e, 0), of max(-e, 0) and of their squares. `fuse` defines e."""
        previous = self.weight
        if self.has_converged or positive == negative:
            self.has_converged = True
            return
        if positive > negative:
            self.upper_bound = previous
        else:
            self.lower_bound = previous
        if min(positive, negative, positive_square, negative_square) > 0:
            slope = positive_square / positive + negative_square / negative
            proposal = min(1, max(0, previous - math.log(positive / negative) / slope))
        else:
            proposal = float(positive < negative)
        is_accepted = proposal == previous or self.lower_bound < proposal < self.upper_bound
        self.weight = proposal if is_accepted else (max(0, self.lower_bound) + min(1, self.upper_bound)) / 2
        # No token's log-prob changes by more than this, which bounds the error that remains after the step.
        max_change = abs(self.weight - previous) * self.log_ratio_range
        error_bound = max_change * (abs(positive - negative) if is_accepted else self.log_ratio_range)
        self.has_converged = max_change < 1 and error_bound < _TOLERANCE_NATS


def _write_exact_logits(block: _FusionBlock, out: Tensor) -> None:
    """Search for each row's optimal fusion weight, and write the mixed logits to `out` [rows, vocab].

    Raises `RuntimeError` if a search does not converge in `_MAX_ITERATIONS` iterations.
    """
    # These are the four terms whose expectations `update_weight` takes: [rows, 4, vocab].
    terms = out.new_empty((len(out), 4, out.shape[1]))
    excess = torch.add(block.log_ratio, block.history, out=out)
    torch.sub(torch.clamp(excess, min=0, out=terms[:, 0]), excess, out=terms[:, 1])
    torch.mul(terms[:, :2], terms[:, :2], out=terms[:, 2:])
    searches = list(map(_WeightSearch, block.log_ratio_ranges))
    for _ in range(_MAX_ITERATIONS):
        logits = block.mix_logits([search.weight for search in searches], out)
        if all(search.has_converged for search in searches):
            return
        expectations = torch.softmax(logits, -1, out=out)[:, None] @ terms.mT
        for search, (row_expectations,) in zip(searches, expectations.tolist(), strict=True):
            search.update_weight(*row_expectations)
    raise RuntimeError(f"The fusion weight did not converge in {_MAX_ITERATIONS} iterations.")


def fuse(logp1: Tensor, logp2: Tensor, history: Tensor) -> Tensor:
    """Return one step of CP-Fuse: the optimal log-probs [batch, vocab], to about 1e-4 nats.

    `logp1` and `logp2` [batch, vocab] are the models' next-token log-probs. `history` [batch] is L1 - L2, the first
    model's log-prob of the output so far minus the second's.

    By duality, the optimum q is proportional to p1^w p2^(1 - w). With e = log p1 - log p2 + L1 - L2, w solves
    E_q[e] = 0, or is the nearer end of [0, 1]. E_q[e] is a steep sigmoid in w, so Newton's method runs on
    log E_q[max(e, 0)] - log E_q[max(-e, 0)], which has the same root and is nearly linear. It takes 2 or 3 iterations.
    """
    return _solve_in_blocks(logp1, logp2, history, _write_exact_logits)


def _write_grid_logits(block: _FusionBlock, out: Tensor) -> None:
    """Write to `out` [rows, vocab] each row's logits a log p1 + b log p2 for the best grid point (a, b).

    The best point minimizes the larger of the two KL divergences, offset by the row's history.
    """
    exponents = torch.cat([torch.linspace(0, 2, 10)[:-1], torch.arange(2, 11)]).to(out)
    grid = torch.cartesian_prod(exponents, exponents)
    for logp2, log_ratio, history, logits in zip(block.logp2, block.log_ratio, block.history, out, strict=True):
        is_allowed = logp2 > _MASKED_LOGP
        logps = torch.stack([(logp2 + log_ratio)[is_allowed], logp2[is_allowed]])
        expected_logps = out.new_empty((2, len(grid)))
        log_normalizers = out.new_empty(len(grid))
        for points in _slice_blocks(len(grid), logps):
            mixed_logits = grid[points] @ logps
            max_logits = mixed_logits.amax(-1)
            # The floor avoids subnormal numbers, which are slow on a CPU.
            q = mixed_logits.clamp_(min=max_logits[:, None] - 60).softmax(-1)
            expected_logps[:, points] = logps @ q.T
            log_normalizers[points] = max_logits - q.amax(-1).log()
        # KL(q || p) = E_q[log q] - E_q[log p], and log q = a log p1 + b log p2 - log Z.
        kl1, kl2 = (grid.T * expected_logps).sum(0) - log_normalizers - expected_logps
        logits.fill_(-torch.inf)[is_allowed] = grid[torch.maximum(kl1 - history, kl2).argmin()] @ logps


def fuse_on_grid(logp1: Tensor, logp2: Tensor, history: Tensor) -> Tensor:
    """Return the best of the paper's 324 distributions proportional to p1^a p2^b. Shapes are as in `fuse`."""
    return _solve_in_blocks(logp1, logp2, history, _write_grid_logits)


def fuse_evenly(logp1: Tensor, logp2: Tensor, history: Tensor) -> Tensor:
    """Return CP-Delta (Vyas et al. 2023), the geometric mean, whatever `history` is. Shapes are as in `fuse`."""
    return _solve_in_blocks(logp1, logp2, history, lambda block, out: block.mix_logits([0.5] * len(out), out))


SOLVERS: dict[str, Solver] = {"cpfuse": fuse, "cpfuse_grid": fuse_on_grid, "cp_delta": fuse_evenly}
