"""The default step sizes of jacobian, minimize and SZMOD adapt to the objective's noise."""

import numpy as np
import pytest
import torch
from known_fronts import RecordingObjective, evaluate_quadratics

import szmod
from szmod._differences.noise import get_first_distances, measure_noise
from szmod._runtime.driver import serve_requests

X0 = np.array([3.0, -1, 0.5, 2])
EXACT_JACOBIAN = [X0 / 2, (X0 - 1) / 2]


def make_noisy_objective(sigma):
    rng = np.random.default_rng(0)
    return lambda x: evaluate_quadratics(x) + sigma * rng.standard_normal((*x.shape[:-1], 2))


def measure_line_noise(line):
    def evaluate(distances):
        return (yield distances)

    first_values = line(get_first_distances(2.2e-16))[:, None]
    requests = measure_noise(first_values, evaluate, 2.2e-16)
    return serve_requests(requests, lambda distances: line(distances)[:, None])


@pytest.mark.parametrize("sigma", [1e-10, 1e-6, 1e-3])
def test_measure_noise_estimates_sigma_and_curvature(sigma):
    rng = np.random.default_rng(0)
    noise = measure_line_noise(lambda t: 5 + 10 * t**2 + sigma * rng.standard_normal(len(t)))
    assert sigma / 2 < noise.sigma[0] < 2 * sigma
    assert noise.sigma[0] / noise.ratio == pytest.approx(20, rel=0.3)


@pytest.mark.parametrize(
    "line",
    [np.exp, np.zeros_like, lambda t: 1 + t**2, lambda t: np.maximum(t - 1e-4, 0),
     lambda t: np.sign(t - 0.01)],
)  # fmt: skip
def test_measure_noise_returns_none_without_noise(line):
    assert measure_line_noise(line) is None


def test_noise_check_of_noiseless_function_takes_five_evaluations():
    szmod.jacobian(fn := RecordingObjective(evaluate_quadratics), X0)
    assert len(fn.points) == 5 + 1 + len(X0)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize(
    ("fn", "central", "max_error"),
    [
        (make_noisy_objective(1e-6), False, 1e-2),
        (make_noisy_objective(1e-6), True, 1e-3),
        (make_noisy_objective(1e-3), True, 0.05),
        (lambda x: evaluate_quadratics(x).round(6), False, 1e-2),
    ],
)
def test_jacobian_is_accurate_under_noise(fn, central, max_error, vectorized):
    assert np.allclose(
        szmod.jacobian(fn, X0, central=central, vectorized=vectorized), EXACT_JACOBIAN, 0, max_error
    )


def test_noise_estimation_stays_within_bounds():
    low, high = np.array([3, -1, 0.5, 1.9]), X0
    szmod.jacobian(fn := RecordingObjective(make_noisy_objective(1e-6)), X0, bounds=(low, high))
    assert len(fn.points) > 20
    assert ((low <= fn.points) & (fn.points <= high)).all()


@pytest.mark.parametrize("directions", [None, szmod.Random(8), szmod.Coordinates(block=2)])
def test_minimize_with_lr_converges_under_noise(directions):
    x = szmod.minimize(
        make_noisy_objective(1e-6), X0, lr=0.3, steps=200, directions=directions, seed=0
    ).x
    assert np.ptp(x) < 0.02
    assert 0 < x.mean() < 1.01


@pytest.mark.parametrize("directions", [None, szmod.Random(8), szmod.Coordinates(block=2)])
@pytest.mark.parametrize("sigma", [1e-6, 1e-4])
def test_optimizer_converges_under_noise_without_smoothing(sigma, directions):
    x, fn = torch.tensor(X0), make_noisy_objective(sigma)
    optimizer = szmod.SZMOD([x], 0.3, directions=directions, seed=0)
    for _ in range(200):
        optimizer.step(lambda: fn(x.numpy()))
    # The error of a forward difference with the best step size is proportional to sqrt(sigma).
    assert np.ptp(x.numpy()) < 20 * sigma**0.5
    assert 0 < x.mean() < 1.05


def test_optimizer_and_minimize_take_same_steps_under_noise():
    x, fn = torch.tensor(X0), make_noisy_objective(1e-6)
    optimizer = szmod.SZMOD([x], 0.3, seed=0)
    for _ in range(5):
        optimizer.step(lambda: fn(x.numpy()))
    expected = szmod.minimize(make_noisy_objective(1e-6), X0, lr=0.3, steps=5, seed=0)
    assert np.allclose(x, expected.x, rtol=0, atol=1e-9)
