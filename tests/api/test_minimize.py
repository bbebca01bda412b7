import itertools
import os
import signal
import threading

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close, f64, make_quadratic_objectives

import szmod
from szmod.problems import Quadratic

FN = make_quadratic_objectives(f64([0, 0, 0], [1, 1, 1]))


def test_minimize_fills_result_fields():
    calls = []
    x0 = np.array([3, 0, -1])
    result = szmod.minimize(
        lambda x: calls.append(x) or [x @ x, (x - 1) @ (x - 1)], x0, lr=0.1, steps=200
    )
    assert x0.tolist() == [3, 0, -1]
    assert (result.success, result.nit, result.nfev) == (True, 200, len(calls))
    assert len({id(x) for x in calls}) == len(calls) == 5 + 200 * 4 + 1  # five estimate the noise
    assert all(isinstance(v, np.ndarray) for v in (result.x, result.fun, result.history.weights))
    assert_close(result.x, [result.x.mean()] * 3, 1e-4)
    assert_close(result.fun, 2 * FN(torch.from_numpy(result.x)))
    assert result.history.step.tolist() == list(range(200))
    assert result.history.fun[0].tolist() == [10, 9]
    assert are_identical(result.history.weights[-1], result.weights)


def test_minimize_samples_aligned_rows_from_all_data():
    batches = []

    def fn(x, z):
        assert torch.equal(z[0][:, 0], z[1].double())
        batches.append(z[1].tolist())
        return x

    data = torch.arange(10.0).double()[:, None], torch.arange(10)
    szmod.minimize(fn, f64(1), data=data, batch_size=4, lr=0.1, steps=100, seed=0)
    assert batches[-1] == list(range(10))
    assert batches[5] == batches[6] != batches[7]
    assert np.bincount(np.ravel(batches[:-1])).min() > 170


@pytest.mark.parametrize("fn", [FN, Quadratic.random(3), lambda x: FN(x + torch.rand(1))])
@pytest.mark.parametrize("max_evals", [5, 6, 9, 50])
def test_minimize_respects_max_evals(fn, max_evals):
    result = szmod.minimize(fn, f64(1, 2, 3), lr=0.1, max_evals=max_evals)
    assert max_evals - 5 < result.nfev <= max_evals
    assert result.success
    assert not szmod.minimize(fn, f64(1, 2, 3), lr=0.1, max_evals=max_evals, steps=99).success


def test_callback_stops_minimize_only_by_returning_true():
    result = szmod.minimize(
        FN, f64(1, 2, 3), lr=0.1, callback=lambda intermediate: intermediate.nit == 7
    )
    assert (result.nit, result.success) == (7, True)
    assert (
        szmod.minimize(
            FN, f64(1, 2, 3), lr=0.1, steps=9, callback=lambda intermediate: intermediate.fun
        ).nit
        == 9
    )


@pytest.mark.parametrize(
    "rule", [szmod.Balanced(), szmod.MGDA(), szmod.Static([1, 2, 3])], ids=repr
)
@pytest.mark.parametrize(
    ("size", "dtype", "with_data"),
    [(70, torch.float64, True), (5, torch.float64, False), (33, torch.float32, True)],
)
def test_fused_loop_matches_stepwise_loop(device, rule, size, dtype, with_data):
    # Without data the default has two equal objectives, between which rounding would choose.
    problem = Quadratic(Quadratic.random(size).A, b1=(1, 2, 1.5))
    x0 = torch.rand(2, size, dtype=dtype, device=device) * torch.tensor(
        [[1], [1e-9]], device=device
    )
    options = {
        "lr": szmod.schedules.Power(0.1),
        "weighting": rule,
        "runs": 2,
        "seed": 3,
        "steps": 8,
    }
    options |= {"bounds": (0, torch.linspace(1, 2, size)), "central": True}
    if with_data:
        options |= {"data": torch.randn(9, size, dtype=dtype, device=device), "batch_size": 3}
    fused = szmod.minimize(problem, x0, **options)
    stepwise = szmod.minimize(lambda *a: problem(*a), x0, vectorized=True, **options)
    assert fused.backend is szmod.Backend.FUSED
    tolerance = 1e-6 if dtype == torch.float64 else 2e-2
    assert_close(fused.x, stepwise.x, tolerance)
    assert_close(fused.history.fun, stepwise.history.fun, tolerance, tolerance)
    assert_close(fused.history.weights, stepwise.history.weights, tolerance)


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: lambda *a: fn(*a)])
def test_minimize_runs_are_independent(wrap):
    fn, x0 = wrap(Quadratic.random(4)), torch.ones(3, 4).double()
    options = {"data": torch.randn(9, 4).double(), "lr": 0.1, "steps": 9, "seed": 2}
    multiple, single = (
        szmod.minimize(fn, x0, runs=3, **options),
        szmod.minimize(fn, x0[0], **options),
    )
    assert are_identical(multiple.x[0], single.x)
    assert len({tuple(x.tolist()) for x in multiple.x}) == 3
    assert (multiple.history.fun.shape, multiple.fun.shape, multiple.nfev) == (
        (3, 9, 3),
        (3, 3),
        3 * single.nfev,
    )


def test_minimize_solves_quadratic_problem():
    problem, data = Quadratic.random(), 1 + torch.randn(50, 10).double()
    result = szmod.minimize(
        problem, torch.randn(10).double(), data=data, batch_size=50, lr=0.05, steps=3000
    )
    multiple = problem.A @ result.x / data.mean(0)
    assert_close(multiple, [multiple.mean()] * 10, 1e-5)
    assert 1 <= multiple.mean() <= 2


def test_problem_subclass_does_not_inherit_fused_kernel():
    class Shifted(Quadratic):
        def __call__(self, x, z=None):
            return super().__call__(x - 5, z)

    assert_close(szmod.minimize(Shifted(torch.eye(2)), f64(0, 0), lr=0.3).x, [5, 5], 1e-5)


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: lambda *a: fn(*a)])
def test_divergence_raises_with_last_finite_point(wrap):
    with pytest.raises(szmod.NonFiniteError) as raised:
        szmod.minimize(wrap(Quadratic.random(3)), f64([0, 0, 1], [1e9, 0, 0]), runs=2, lr=50)
    result = raised.value.result
    assert not result.success
    assert 10 < result.nit == len(result.history) < 500
    assert result.x.isfinite().all()


def test_non_finite_final_value_raises():
    with pytest.raises(szmod.NonFiniteError, match="final x"):
        szmod.minimize(lambda x: x.sqrt(), f64(1), lr=10, steps=1)


def test_sigint_stops_fused_loop_with_partial_result():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        szmod.minimize(Quadratic.random(3), f64(1, 2, 3), lr=0.1, steps=10**13)
    assert raised.value.result.nit > 0


def test_minimize_prints_progress_only_on_request(capsys):
    szmod.minimize(FN, f64(1, 2, 3), lr=0.1, steps=30)
    assert capsys.readouterr().err == ""
    szmod.minimize(FN, f64(1, 2, 3), lr=0.1, steps=30, progress=True)
    assert "30/30" in capsys.readouterr().err


@pytest.mark.parametrize(
    "side_effect", ["none", "retains", "retains a view", "writes later", "writes through numpy"]
)
def test_vectorized_function_may_retain_or_mutate_its_argument(side_effect):
    retained, call_counter, gradient = [], itertools.count(), torch.randn(700).double()

    def fn(x):
        values = x @ gradient
        if side_effect.startswith("retains"):
            retained.append(
                (
                    x if side_effect == "retains" else x.detach()[1:],
                    x[int(side_effect != "retains") :].clone(),
                )
            )
        elif side_effect == "writes later" and next(call_counter) > 3:
            x.zero_()
        elif side_effect == "writes through numpy":
            x.numpy()[:] *= next(call_counter) < 4
        return values

    assert_close(
        szmod.minimize(fn, torch.zeros(700).double(), lr=1, steps=3, vectorized=True).x,
        -3 * gradient,
        1e-3,
    )
    assert all(torch.equal(*pair) for pair in retained)


def test_minimize_ignores_default_device():
    x0, data, problem = f64(1, 2, 3), torch.ones(5, 3).double(), Quadratic.random(3)
    with torch.device("meta"):
        for fn, directions in itertools.product(
            (problem, lambda *a: problem(*a)), (None, szmod.Random(), szmod.Coordinates(block=2))
        ):
            result = szmod.minimize(
                fn,
                x0,
                data=data,
                lr=0.01,
                steps=3,
                directions=directions,
                bounds=(0, [3, 3, 3]),
                update="adam",
            )
            assert (result.x != x0).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "fn must be callable, got 3"),
        ({"x0": []}, "x0 must not be empty"),
        ({"x0": [1, np.nan, 0]}, "x0 must be finite, got nan"),
        ({"lr": None, "data": torch.ones(3)}, "lr is required"),
        ({"lr": lambda step: np.nan}, "lr at step 0 must be"),
        ({"steps": 1e3}, "steps must be an integer, got 1000.0"),
        ({"max_evals": 4}, "max_evals must allow one step.* 5, got 4"),
        ({"runs": 2}, r"leading axis of 2, got shape \(3,\)"),
        ({"batch_size": 2}, "batch_size=2 needs data"),
        ({"data": (torch.ones(2), torch.ones(3))}, "equally many rows"),
        ({"data": torch.ones(0, 3)}, "equally many rows"),
        ({"data": "file.csv"}, "data must be an array"),
        ({"bounds": [(0, 1)] * 3}, r"bounds must be a pair \(low, high\)"),
        ({"bounds": (0, 2)}, r"x0 must lie within bounds, got 3.0 at index \(2,\)"),
        ({"vectorized": True, "fn": lambda x: FN(x).T}, r"must return shape \(5, M\)"),
        ({"fn": Quadratic.random(2)}, r"x0 must have shape \(2,\), got \(3,\)"),
        ({"x0": torch.zeros(300_000)}, "300,000 variables"),
    ],
)
def test_minimize_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        szmod.minimize(**{"fn": FN, "x0": f64(1, 2, 3), "lr": 0.1} | options)


@pytest.mark.parametrize("make_view", [lambda z: z, lambda z: z[1:], lambda z: z.numpy()])
def test_objective_may_retain_its_batches(make_view):
    retained = []

    def fn(x, z):
        if not retained:
            retained.extend([make_view(z), torch.as_tensor(make_view(z)).clone()])
        return (x - z).square().mean()

    szmod.minimize(fn, torch.zeros(2), data=torch.randn(50, 2), batch_size=4, lr=0.1, steps=140)
    assert are_identical(torch.as_tensor(retained[0]), retained[1])
