"""Piecewise-constant objectives decrease under the default settings."""

import math

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close, f64
from known_fronts import RecordingObjective
from torch import nn

import szmod

parametrize_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def make_quantized_objective(target):
    return lambda x: ((x * 16).round() / 16 - target).square().sum()


@parametrize_dtype
@pytest.mark.parametrize(
    "directions", [None, szmod.Random(8), szmod.Coordinates(block=6)], ids=repr
)
def test_optimizer_reduces_error_rate(dtype, directions):
    inputs, model = torch.randn(200, 5, dtype=dtype), nn.Linear(5, 2, dtype=dtype)
    labels = inputs[:, 0] + inputs[:, 1] > 0
    optimizer = szmod.SZMOD(model.parameters(), 0.5, directions=directions)
    error_rates = [
        optimizer.step(lambda: (model(inputs).argmax(1) != labels).to(dtype).mean())
        for _ in range(60)
    ]
    assert error_rates[0] > 0.25
    assert error_rates[-1] < 0.06


@parametrize_dtype
@pytest.mark.parametrize("wrap", [lambda fn: fn, szmod.compile])
def test_minimize_solves_quantized_objective(dtype, wrap):
    target = torch.linspace(-1, 1, 9, dtype=dtype)
    result = szmod.minimize(
        wrap(make_quantized_objective(target)), target.flip(0) + 0.01, lr=0.1, steps=60
    )
    assert_close(result.x, target, 0.13)
    assert (result.backend is szmod.Backend.FUSED) == (wrap is szmod.compile)


def test_fused_loop_solves_finely_quantized_objective():
    fn = szmod.compile(lambda x: (x * 4096).round().abs().sum() / 4096)
    result = szmod.minimize(fn, f64(0.3, -0.6, 0.9), lr=0.02, steps=60)
    assert result.backend is szmod.Backend.FUSED
    assert_close(result.x, [0, 0, 0], 0.03)


@pytest.mark.parametrize("seed", range(3))
def test_minimize_without_lr_solves_quantized_objective(seed):
    rng = np.random.default_rng(seed)
    x0, target = rng.uniform(-1, 1, (2, 8))
    result = szmod.minimize(lambda x: np.square(np.round(8 * x) / 8 - target).sum(), x0, seed=seed)
    assert_close(result.x, target, 0.25)


def test_minimize_reduces_coarsely_quantized_objective():
    x0 = np.random.default_rng(0).uniform(-1, 1, 40)
    result = szmod.minimize(lambda x: np.abs(np.round(2 * x) - 6).sum(), x0, lr=0.1, steps=60)
    assert result.fun < 0.2 * result.history.fun[0]


@pytest.mark.parametrize(
    ("second_objective", "sweep_count"),
    [
        (lambda x: x.sum(), 1),
        (lambda x: x[0], 2),
        (lambda x: 0 * x[0], 2),
        (lambda x: (x - 1.05).relu().sum(), 3),
    ],
)
def test_smooth_objectives_keep_small_step_size(second_objective, sweep_count):
    x = torch.ones(5, dtype=torch.float64)
    optimizer = szmod.SZMOD([x], 0.25, weighting=szmod.Static([1, 0]))
    optimizer.step(lambda: (x.exp().sum(), second_objective(x)))
    assert_close(x, [1 - np.e / 4] * 5, 1e-6)
    noise_check_count = 5 if sweep_count == 1 else 25  # a constant objective extends it
    assert optimizer.nfev == noise_check_count + 6 * sweep_count


@pytest.mark.parametrize("sqrt", [math.sqrt, lambda value: value.sqrt()])
def test_plateau_detection_tolerates_domain_errors(sqrt):
    x = f64(0.96, 0, 0)
    szmod.SZMOD([x], 0.1).step(lambda: sqrt(1 - x[0]) * -0.04)
    assert_close(x, [0.95, 0, 0], 1e-6)


def test_jacobian_and_explicit_smoothing_skip_plateau_detection():
    x, fn = f64(0.01, 0.26, 0.51), make_quantized_objective(1.0)
    assert not szmod.jacobian(fn, x).any()
    assert are_identical(szmod.minimize(fn, x, lr=0.1, steps=2, smoothing=1e-6).x, x)


def test_plateau_detection_respects_max_evals():
    fn = RecordingObjective(lambda x: [np.exp(x).sum(), x[0]])
    assert szmod.minimize(fn, np.ones(5), lr=0.1, max_evals=8).nit == 1
    assert len(fn.points) <= 8


def test_state_dict_holds_plateau_step_size():
    x, fn = torch.linspace(0, 1, 7).double(), make_quantized_objective(-1.0)
    optimizer = szmod.SZMOD([x], 0.1)
    optimizer.step(lambda: fn(x))
    resumed_x = x.clone()
    resumed = szmod.SZMOD([resumed_x], 0.1)
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step(lambda: fn(x)), resumed.step(lambda: fn(resumed_x))
    assert are_identical(resumed_x, x)
    assert resumed.nfev == optimizer.nfev
