import numpy as np
import pytest
import torch
from helpers import assert_close, f64
from scipy.optimize import minimize_scalar

import szmod
from szmod import metrics, schedules


def test_metrics_of_orthogonal_gradients_match_closed_form():
    jacobian = f64([3, 0], [0, 4])
    assert_close(metrics.stationarity(jacobian), f64(2.4)[0])
    assert_close(metrics.conflict_error(jacobian, [1, 0]), f64(9 - 2.4**2)[0])


def test_stationarity_ignores_components_blocked_by_bounds():
    jacobians, x = torch.randn(30, 2, 6, dtype=torch.float64), f64(0, 0, 0, 1, 1, 0.5)
    actual = metrics.stationarity(jacobians, x=x.expand(30, 6), bounds=(0, 1))
    for jacobian, value in zip(jacobians.numpy(), actual, strict=True):

        def compute_norm(weight, jacobian=jacobian):
            g = weight * jacobian[0] + (1 - weight) * jacobian[1]
            return np.linalg.norm([*np.minimum(g[:3], 0), *np.maximum(g[3:5], 0), g[5]])

        best = minimize_scalar(compute_norm, bounds=(0, 1), options={"xatol": 1e-12})
        assert value.item() == pytest.approx(
            min(best.fun, compute_norm(0), compute_norm(1)), abs=1e-6
        )


def test_errors_are_zero_on_quadratic_pareto_set():
    problem, data = szmod.problems.Quadratic.random(), 1 + torch.randn(50, 10, dtype=torch.float64)
    x = 1.5 * torch.linalg.solve(problem.A, data.mean(0))
    errors = metrics.errors(problem, x, [0.5, 0, 0.5], train=data, population=torch.ones(1, 10))
    assert errors.r_opt < 1e-7
    assert errors.e_ca < 1e-14
    assert errors.r_gen == pytest.approx(errors.r_pop, abs=1e-7)
    assert errors.r_pop > 0.1


def test_schedules_match_theorem_formulas():
    assert schedules.conflict_avoidance(10_000) == {
        "steps": 10_000, "lr": pytest.approx(1e-3), "weighting": szmod.MoDo(0.1), "smoothing": 0.01,
    }  # fmt: skip
    assert schedules.non_convex(10**6)["steps"] == 10_000
    assert schedules.non_convex(10**6)["smoothing"] == pytest.approx(0.1)
    problem, data = szmod.problems.Quadratic.random(), 1 + torch.randn(50, 10, dtype=torch.float64)
    result = szmod.minimize(
        problem, data[0], data=data, **schedules.strongly_convex(50, 10), seed=0
    )
    assert result.nit == 2500
    assert schedules.Power(2, 0.5)(3) == 1


def test_hypervolume_and_igd_plus_match_closed_form():
    front = torch.tensor([[1.0, 3], [2, 1], [9, 0]])
    assert szmod.metrics.hypervolume(front, [4, 4]) == 1 * 1 + 2 * 3
    assert szmod.metrics.igd_plus(front, [[1, 1], [5, 5]]) == (1 + 0) / 2
    assert szmod.metrics.hypervolume(front[:0], [4, 4]) == 0
    with pytest.raises(ValueError, match=r"reference must have shape \(2,\)"):
        szmod.metrics.hypervolume(front, [4, 4, 4])
    with pytest.raises(ValueError, match="front must be finite"):
        szmod.metrics.igd_plus(front / 0, front)


def test_hypervolume_above_exact_limit_requires_samples():
    front = 1 - np.eye(20)
    # The dominated region is the unit cube [1, 2]^20 plus one unit cube on each of 20 faces.
    with pytest.raises(ValueError, match="got 20; pass samples="):
        metrics.hypervolume(front, np.full(20, 2))
    assert metrics.hypervolume(front, [2] * 20, samples=2**14) == pytest.approx(21, rel=0.1)
    dominated = np.linspace(1, 1.5, 100)[:, None] * np.ones(20)
    assert metrics.hypervolume(dominated, [2] * 20) == 1


def test_stationarity_avoids_float32_overflow_and_underflow():
    for scale in (1e-30, 1e30):
        actual = metrics.stationarity(scale * torch.tensor([[3.0, 0], [0, 4]]))
        assert actual.item() / scale == pytest.approx(2.4)


def test_metrics_reject_invalid_input():
    with pytest.raises(TypeError, match="tensors that require grad"):
        metrics.errors(lambda x, z: x.detach(), [1, 2], [1, 0], train=None, population=None)
    with pytest.raises(ValueError, match="weights must be finite"):
        metrics.conflict_error(np.eye(2), [np.nan, 1])
    with pytest.raises(ValueError, match="x must be finite"):
        metrics.stationarity(np.eye(2), x=[np.nan, 1], bounds=(0, 1))
    with pytest.raises(ValueError, match="front may have at most"):
        metrics.hypervolume(torch.ones(2).expand(2**31, 2), [2, 2])
    with pytest.raises(ValueError, match="comparisons"):
        metrics.igd_plus(np.ones((300_000, 2)), np.ones((300_000, 2)))


@pytest.mark.parametrize(
    ("jacobian", "message"),
    [
        (torch.ones(3), r"jacobian must have shape \(\.\.\., M, d\)"),
        (torch.ones(1).expand(2**20, 2**20), "jacobian may have at most"),
        (torch.ones(2, 3, device="meta"), "jacobian must hold values"),
    ],
    ids=["vector", "oversized", "meta"],
)
def test_invalid_jacobian_error_includes_argument_name(jacobian, message):
    with pytest.raises(ValueError, match=message):
        szmod.metrics.conflict_error(jacobian, [0.5, 0.5])
