import numpy as np
import pytest
import torch
from helpers import assert_close, f64
from scipy.optimize import brentq

import szmod


def compute_sum_residual(threshold, row):
    return np.maximum(row - threshold, 0).sum() - 1


@pytest.mark.parametrize("size", [1, 2, 7, 300])
def test_project_simplex_solves_threshold_equation(device, size):
    rows = torch.randn(131, size, dtype=torch.float64) * torch.logspace(-3, 2, 131)[:, None]
    for row, actual in zip(rows, szmod.project_simplex(rows.to(device)), strict=True):
        max_value = row.max().item()
        threshold = brentq(
            compute_sum_residual, max_value - 2, max_value, args=(row.numpy(),), xtol=1e-14
        )
        assert_close(actual, (row - threshold).clamp(min=0))


def test_project_simplex_is_exact_for_huge_values(device):
    assert_close(szmod.project_simplex(torch.tensor([3e8, 3e8, 0], device=device)), [0.5, 0.5, 0])
    assert_close(szmod.project_simplex(f64(1e308, -1e308).to(device)), [1, 0])


def test_outputs_keep_input_dtype_and_batch_shape():
    assert szmod.project_simplex([0, 2]).tolist() == [0, 1]
    assert szmod.project_simplex(np.ones((2, 0, 3), np.float32)[..., ::-1]).shape == (2, 0, 3)
    assert szmod.min_norm(torch.randn(4, 5, 3, 2).bfloat16().mT).dtype == torch.bfloat16
    assert szmod.min_norm(np.zeros((0, 3, 2))).shape == (0, 3)


@pytest.mark.parametrize(
    ("row_count", "column_count"), [(1, 3), (2, 1), (3, 2), (5, 40), (12, 3), (9, 2051)]
)
@pytest.mark.parametrize("log_scale", [0, 6])
def test_min_norm_meets_optimality_conditions(device, row_count, column_count, log_scale):
    jacobians = torch.randn(6, row_count, column_count, dtype=torch.float64) + torch.randn(
        6, 1, column_count
    )
    jacobians[0, -1] = jacobians[0, 0]
    jacobians *= 10 ** (log_scale * (2 * torch.rand(6, row_count, 1) - 1))
    weights = szmod.min_norm(jacobians.to(device)).cpu()
    assert (weights >= 0).all()
    assert_close(weights.sum(1), torch.ones(6), 1e-14)
    direction = (weights[:, :, None] * jacobians).sum(1, keepdim=True)
    norms = jacobians.norm(dim=2)
    slack = (jacobians * direction).sum(2) - direction.square().sum(2)
    assert (slack >= -1e-9 * norms * (weights * norms).sum(1, keepdim=True)).all()


def test_min_norm_solves_degenerate_problems():
    jacobians = torch.randint(-2, 3, (3000, 8, 3)).double()
    jacobians += 1e-9 * torch.randn_like(jacobians) * (torch.arange(3000) % 2)[:, None, None]
    direction = (szmod.min_norm(jacobians)[:, :, None] * jacobians).sum(1, keepdim=True)
    assert ((jacobians * direction).sum(2) - direction.square().sum(2)).min() > -1e-7


@pytest.mark.parametrize("scale", [1e-300, 1e4, 1e300])
def test_min_norm_is_scale_invariant(device, scale):
    assert_close(szmod.min_norm((scale * f64([3, 0], [0, 4])).to(device)), f64(0.64, 0.36), 1e-14)


def test_min_norm_puts_all_weight_on_zero_rows(device):
    assert_close(szmod.min_norm(torch.zeros(2, 3, device=device)), [0.5, 0.5])
    assert_close(szmod.min_norm(torch.tensor([[1.0], [0.0]], device=device)), [0, 1])


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        (szmod.project_simplex, [1, np.nan], r"v must be finite, got nan at index \(1,\)"),
        (szmod.project_simplex, [], "v must have a last axis"),
        (szmod.project_simplex, "ab", "v must be an array of numbers, got 'ab'"),
        (szmod.project_simplex, [1j], "v must be real"),
        (szmod.min_norm, [[1, np.inf]], "jacobian must be finite"),
        (szmod.min_norm, [1, 2], r"jacobian must have shape .* got \(2,\)"),
        (szmod.min_norm, torch.zeros(1025, 1), "M from 1 to 1024"),
        (szmod.min_norm, torch.zeros(2, 2, device="meta"), "on the meta device"),
    ],
)
def test_simplex_functions_reject_invalid_input(function, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(value)


def test_min_norm_is_exact_across_column_shards(device):
    jacobian = torch.randn(20, 3 * 2048 + 5, dtype=torch.float64)
    jacobian[:, :2048] *= 2.0**-3
    jacobian[:, 2048:4200] = 0
    # Nearly orthogonal rows all have positive weight, so one linear system gives the solution.
    expected = torch.linalg.solve(jacobian @ jacobian.T, torch.ones(20, dtype=torch.float64))
    assert_close(szmod.min_norm(jacobian.to(device)), expected / expected.sum(), 1e-12)
    jacobian[3, -1] = np.nan
    with pytest.raises(szmod.NonFiniteError):
        szmod.min_norm(jacobian.to(device))
