"""The quasi-Newton solver, which minimize uses when lr is None."""

import numpy as np
import pytest
import scipy.optimize
import torch
from known_fronts import RecordingObjective, evaluate_quadratics
from pymoo.problems import get_problem

import szmod
from szmod import Status

X0 = np.array([3.0, -1, 0.5, 2, -2])


def run_minimize(fn=evaluate_quadratics, x0=X0, **options):
    return szmod.minimize(fn, x0, seed=0, **options)


def compute_pareto_distance(x):
    return np.abs(x - np.clip(x.mean(), 0, 1)).max()


@pytest.mark.parametrize("x0", [X0, 1e6 * X0, 1e-20 * X0, 0 * X0, 1 + 0 * X0])
@pytest.mark.parametrize("scales", [1, [1e-6, 1e6], [1e-200, 1e200]])
def test_minimize_converges_without_increasing_any_objective(x0, scales):
    result = run_minimize(fn := RecordingObjective(lambda x: evaluate_quadratics(x) * scales), x0)
    assert result.success
    assert result.nfev == len(fn.points) < 400
    assert compute_pareto_distance(result.x) < 1e-5
    assert (evaluate_quadratics(result.x) <= evaluate_quadratics(x0) + 1e-9).all()
    assert np.array_equal(result.fun, evaluate_quadratics(result.x) * scales)
    assert len(result.history) == result.nit


@pytest.mark.parametrize("offset", [1e7, 1e9, -1e11])
def test_minimize_converges_with_large_constant_offset(offset):
    assert compute_pareto_distance(run_minimize(lambda x: evaluate_quadratics(x) + offset).x) < 0.02


@pytest.mark.parametrize("preference", [None, [1, 4]])
def test_minimize_converges_with_badly_scaled_variable(preference):
    scales = np.array([1e9, 1, 1, 1, 1])
    with_large_x = run_minimize(
        lambda x: evaluate_quadratics(x / scales), X0 * scales, preference=preference
    )
    with_wide_bounds = run_minimize(bounds=(-4 * scales, 4 * scales), preference=preference)
    assert (
        max(
            compute_pareto_distance(with_large_x.x / scales),
            compute_pareto_distance(with_wide_bounds.x),
        )
        < 1e-5
    )


def test_tiny_preference_compensates_for_large_objective_scale():
    result = run_minimize(lambda x: evaluate_quadratics(x) * [1, 1e9], preference=[1, 4e-9])
    assert np.allclose(result.x, 2 / 3, atol=1e-5)


def test_result_weights_cancel_gradients():
    result = run_minimize()
    assert np.allclose(result.weights, [1 - result.x[0], result.x[0]], atol=1e-4)


@pytest.mark.parametrize(("magnitude", "offset"), [(1e-6, 0), (1e-20, 3)])
def test_minimize_converges_from_tiny_x0(magnitude, offset):
    scale = 1 if offset else magnitude
    assert (
        compute_pareto_distance(
            run_minimize(lambda x: evaluate_quadratics(x / scale + offset), magnitude * X0).x
            / scale
            + offset
        )
        < 1e-5
    )


@pytest.mark.parametrize("fn", [scipy.optimize.rosen, lambda x: [7.0, scipy.optimize.rosen(x)]])
def test_minimize_solves_single_objective(fn):
    assert np.allclose(run_minimize(fn, np.zeros(8)).x, 1, atol=1e-5)


def test_minimize_converges_at_active_bound():
    def fn(x):
        assert (x >= 0).all()
        return 1000 * x[0] + evaluate_quadratics(x[1:]) * [1, 2]

    result = run_minimize(fn, np.abs(X0), bounds=(0, None))
    assert (result.success, result.x[0]) == (True, 0)
    assert compute_pareto_distance(result.x[1:]) < 1e-5


@pytest.mark.parametrize("offset", [0, -50])
@pytest.mark.parametrize(
    ("preference", "expected"), [([1, 4], 2 / 3), ([9, 1], 1 / 4), ([0, 1], 1)]
)
def test_preference_selects_pareto_point(preference, expected, offset):
    result = run_minimize(lambda x: evaluate_quadratics(x) + offset, preference=preference)
    assert np.allclose(result.x, expected, atol=1e-5 if all(preference) else 2e-3)


def test_preference_selects_point_on_concave_front():
    problem = get_problem("dtlz2", n_var=8)
    result = run_minimize(
        problem.evaluate, np.linspace(0.2, 0.9, 8), bounds=(0, 1), preference=[1, 2, 3]
    )
    assert np.allclose(result.fun, np.array([6, 3, 2]) / 7, atol=1e-5)


@pytest.mark.parametrize(("sigma", "max_distance"), [(1e-6, 1e-3), (1e-3, 0.05)])
def test_minimize_converges_to_noise_level(sigma, max_distance):
    rng = np.random.default_rng(0)
    result = run_minimize(lambda x: evaluate_quadratics(x) + sigma * rng.standard_normal(2))
    assert (result.success, result.status) == (True, Status.CONVERGED)
    assert "noise" in result.message
    assert compute_pareto_distance(result.x) < max_distance


def test_minimize_tolerates_random_failures():
    rng = np.random.default_rng(0)
    result = run_minimize(lambda x: np.nan if rng.random() < 0.15 else evaluate_quadratics(x))
    assert result.failures > 0
    assert compute_pareto_distance(result.x) < 1e-5


@pytest.mark.parametrize(
    ("fn", "options", "status", "message"),
    [
        (lambda x: [x.sum(), x[0]], {}, Status.UNBOUNDED, "unbounded below"),
        (lambda x: np.nan if x[0] < 2 else evaluate_quadratics(x), {}, Status.NON_FINITE, "NaN"),
        (lambda x: -x[0], {"x0": np.float32([0, 0])}, Status.UNBOUNDED, "unbounded below"),
        (
            lambda x: evaluate_quadratics(x) if (x == X0).all() else np.nan,
            {},
            Status.NON_FINITE,
            "NaN",
        ),
        (
            evaluate_quadratics,
            {"preference": [1, 4], "steps": 2},
            Status.MAX_STEPS,
            "each objective's own minimum",
        ),
        (scipy.optimize.rosen, {"steps": 3}, Status.MAX_STEPS, "took 3 steps"),
        (scipy.optimize.rosen, {"max_evals": 50}, Status.MAX_EVALS, "max_evals=50"),
    ],
)
def test_minimize_reports_failure_unless_converged(fn, options, status, message):
    result = run_minimize(fn, **options)
    assert (result.success, result.status) == (False, status)
    assert message in result.message
    assert result.nfev <= options.get("max_evals", 10_000)
    assert np.array_equal(result.fun, np.ravel(fn(result.x)))


def test_minimize_converges_for_each_run_of_tensor_x0():
    def fn(x):
        return x.square().mean((1, 2)), (x - 1).square().mean((1, 2))

    result = run_minimize(fn, torch.randn(3, 2, 4), runs=3, vectorized=True)
    assert (result.x.dtype, result.history.fun.shape) == (torch.float32, (3, result.nit, 2))
    assert max(compute_pareto_distance(x.numpy()) for x in result.x) < 0.01


def test_callback_stops_minimize():
    assert (
        run_minimize(scipy.optimize.rosen, callback=lambda intermediate: intermediate.nit == 4).nit
        == 4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": lambda x: [np.nan, 1]}, "must be finite at x0"),
        ({"preference": [1, 2, 3]}, "preference has 3 entries, but there are 2"),
        ({"preference": [1, -1]}, "preference must be"),
        ({"preference": [1, 1], "lr": 0.1}, "preference needs lr=None"),
        ({"weighting": szmod.MGDA()}, "lr is required with weighting=MGDA"),
        ({"update": "adam"}, "lr is required with update='adam'"),
        ({"x0": np.zeros(300_000)}, "300,000 variables"),
    ],
)
def test_minimize_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        run_minimize(**options)
