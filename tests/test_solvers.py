"""The fusion solvers, compared with dense grid searches in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parapo.errors import UserError
from parapo.fusion import fuse
from parapo.fusion.solvers import SOLVERS, fuse_evenly, fuse_on_grid

TOLERANCE = 2e-4
PAPER_EXPONENTS = torch.tensor([2 * index / 9 for index in range(9)] + list(range(2, 11)))
PAPER_GRID = torch.cartesian_prod(PAPER_EXPONENTS, PAPER_EXPONENTS)


@st.composite
def draw_solver_inputs(draw):
    """Return (logp1, logp2, history), with distributions from uniform to peaked and from independent to near-equal."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = 6, draw(st.sampled_from([2, 3, 17, 400]))
    logits1, noise = (
        draw(st.sampled_from([0.1, 1, 4, 15])) * torch.randn(shape, generator=generator) for _ in range(2)
    )
    logits2 = torch.lerp(logits1, noise, draw(st.sampled_from([0.01, 0.3, 1.0])))
    history = draw(st.sampled_from([0, 0.1, 2, 10, 1000])) * torch.randn(shape[0], generator=generator)
    return logits1.log_softmax(-1), logits2.log_softmax(-1), history


def compute_costs(logq, logp1, logp2, history):
    """Return KL(q || p) - L for each model, taking L2 as 0."""
    logq = logq.double().log_softmax(-1)
    kl1, kl2 = ((logq.exp() * (logq - logp.double())).nan_to_num(0).sum(-1) for logp in (logp1, logp2))
    return kl1 - history.double(), kl2


def compute_objective(logq, logp1, logp2, history):
    return torch.maximum(*compute_costs(logq, logp1, logp2, history))


def minimize_on_grid(grid, logp1, logp2, history):
    """Return each row's minimum objective over p1^a p2^b, for the exponents (a, b) in `grid` [points, 2]."""
    a, b = torch.as_tensor(grid, dtype=torch.float64).T[..., None, None]
    return compute_objective(a * logp1 + b * logp2, logp1, logp2, history).amin(0)


@given(draw_solver_inputs())
def test_fuse_is_never_worse_than_a_dense_grid(inputs):
    weights = torch.linspace(0, 1, 501)
    exponents = torch.linspace(0, 2, 21)
    grid = torch.cat([torch.stack([weights, 1 - weights], 1), torch.cartesian_prod(exponents, exponents), PAPER_GRID])
    fused = fuse(*inputs)
    assert fused.logsumexp(-1).abs().max() < 1e-5
    assert (compute_objective(fused, *inputs) <= minimize_on_grid(grid, *inputs) + TOLERANCE).all()


@given(draw_solver_inputs())
def test_no_nearby_distribution_is_better(inputs):
    fused = fuse(*inputs)
    perturbed = fused + 0.05 * torch.randn(50, *fused.shape, generator=torch.Generator().manual_seed(0))
    assert (compute_objective(fused, *inputs) <= compute_objective(perturbed, *inputs) + TOLERANCE).all()


@given(draw_solver_inputs())
def test_fuse_satisfies_the_balancing_property(inputs):
    """Lemma 3.3: either both costs are equal, or q is the distribution of the model with the higher cost."""
    logp1, logp2, history = inputs
    fused = fuse(*inputs)
    cost1, cost2 = compute_costs(fused, *inputs)
    costlier_logp = torch.where((cost1 > cost2)[:, None], logp1, logp2)
    assert (((cost1 - cost2).abs() < 5 * TOLERANCE) | ((fused - costlier_logp).abs().amax(-1) < 1e-3)).all()
    # So |L1 - L2| never grows in expectation, and q never equals only the model with the higher L.
    assert ((cost1 - cost2).abs() <= history.abs() + 5 * TOLERANCE).all()


@given(draw_solver_inputs())
def test_fuse_is_independent_of_model_order_and_batch(inputs):
    logp1, logp2, history = inputs
    fused = fuse(*inputs)
    assert torch.allclose(fuse(logp2, logp1, -history).exp(), fused.exp(), atol=1e-3)
    assert torch.allclose(fuse(logp1[2:3], logp2[2:3], history[2:3]), fused[2:3], atol=1e-4)


@given(draw_solver_inputs())
def test_fuse_on_grid_minimizes_over_the_paper_grid(inputs):
    assert len(PAPER_GRID) == 324
    actual = compute_objective(fuse_on_grid(*inputs), *inputs)
    assert torch.allclose(actual, minimize_on_grid(PAPER_GRID, *inputs), atol=1e-3)


def test_fuse_meets_the_tolerance_at_a_realistic_vocabulary_size():
    torch.manual_seed(0)
    scales = torch.tensor([[0.5], [2], [3], [6], [9]])
    logp1, logp2 = ((torch.randn(5, 128_256) * scales).log_softmax(-1) for _ in range(2))
    history = torch.tensor([0.1, -1, 4, -9, 0])
    cost1, cost2 = compute_costs(fuse(logp1, logp2, history), logp1, logp2, history)
    assert (cost1 - cost2).abs().max() < 5 * TOLERANCE


def test_solvers_return_known_values():
    logp1 = torch.tensor([[0.9, 0.1]]).log()
    logp2 = torch.tensor([[0.1, 0.9]]).log()
    for history, expected in ((0.0, [0.5, 0.5]), (50.0, [0.1, 0.9]), (-50.0, [0.9, 0.1])):
        assert fuse(logp1, logp2, torch.tensor([history])).exp()[0].tolist() == pytest.approx(expected, abs=1e-5)
    assert fuse_evenly(logp1, logp2, torch.tensor([50.0])).exp()[0].tolist() == pytest.approx([0.5, 0.5])
    assert torch.allclose(fuse(logp1, logp1, torch.tensor([3.0])), logp1)


@pytest.mark.parametrize("solver", SOLVERS.values())
@pytest.mark.parametrize("mask_value", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_token_masked_by_either_model_gets_zero_probability(solver, mask_value):
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 9)
    logits[0, :, [0, 2]] = logits[1, :, [1, 2]] = mask_value
    logp1, logp2 = logits.log_softmax(-1)
    history = torch.tensor([0.0, 99, -99])
    fused = solver(logp1, logp2, history)
    assert not fused[:, :3].exp().any()
    assert torch.allclose(fused[:, 3:], solver(logp1[:, 3:], logp2[:, 3:], history), atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_are_solved_in_at_least_float32_without_modifying_inputs(dtype):
    torch.manual_seed(0)
    inputs = [*torch.randn(2, 3, 50).log_softmax(-1).to(dtype), torch.randn(3).to(dtype)]
    originals = [tensor.clone() for tensor in inputs]
    assert torch.allclose(fuse(*inputs).float(), fuse(*(tensor.float() for tensor in inputs)), atol=1e-3)
    assert all(map(torch.equal, inputs, originals))


@pytest.mark.parametrize(
    ("logp1", "logp2", "history", "message"),
    [
        ([[0, -torch.inf]], [[-torch.inf, 0]], [0], "In rows 0, no token"),
        ([[-1, -1], [0, torch.nan]], [[-1, -1], [-1, -1]], [0, 0], r"contains NaN or \+inf in rows 1\."),
        ([[-1, -1]], [[-1, -1]], [torch.nan], "history contains NaN"),
        ([[-1, -1, -1]], [[-1, -1]], [0], "one vocabulary"),
        ([[-1, -1]], [[-1, -1]], [[0]], "one vocabulary"),
    ],
)
def test_invalid_inputs_are_rejected(logp1, logp2, history, message):
    with pytest.raises(UserError, match=message):
        fuse(*(torch.tensor(values, dtype=torch.float32) for values in (logp1, logp2, history)))
