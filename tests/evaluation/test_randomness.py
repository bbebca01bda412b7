"""All probes of a sweep get the same random numbers, which the seed determines."""

import itertools
import random

import numpy as np
import pytest
import torch
from helpers import JACOBIAN_INTERFACES, assert_close, f64
from torch import nn

import szmod

RANDOM_MASKS = {
    "dropout": lambda x: nn.functional.dropout(x, 0.5),
    "numpy": lambda x: 2 * x * torch.from_numpy(np.random.normal(size=x.shape) > 0),
    "python": lambda x: 2 * x * f64(*[random.random() > 0.5 for _ in range(x.numel())]).view_as(x),
}


@pytest.mark.parametrize("interface", JACOBIAN_INTERFACES)
@pytest.mark.parametrize("source", RANDOM_MASKS)
def test_probes_of_one_sweep_share_random_numbers(interface, source):
    actual = JACOBIAN_INTERFACES[interface](
        lambda x: [RANDOM_MASKS[source](x).sum()], torch.ones(41).double()
    )
    assert set(actual.round(decimals=5).flatten().tolist()) == {0, 2}


def test_private_generator_is_replayed():
    x, generator = torch.ones(40).double(), torch.Generator().manual_seed(1)
    actual = szmod.jacobian(lambda x: x @ (torch.rand(40, generator=generator) > 0.5).double(), x)
    assert set(actual.round(decimals=5).flatten().tolist()) == {0, 1}


def test_vectorized_objective_with_shared_mask_stays_batched():
    batch_sizes = []

    def fn(x):
        batch_sizes.append(len(x))
        return x @ nn.functional.dropout(torch.ones(300).double(), 0.5)

    actual = szmod.jacobian(fn, torch.ones(300).double(), vectorized=True)
    assert set(actual.round(decimals=4).flatten().tolist()) == {0, 2}
    assert len(batch_sizes) < 6


@pytest.mark.parametrize("source", RANDOM_MASKS)
def test_random_numbers_depend_on_seed_and_step(source):
    def collect_masks(seed):
        x, masks = torch.ones(40).double(), []
        optimizer = szmod.SZMOD([x], 0.0, seed=seed)
        for _ in range(3):
            x.grad = None
            optimizer.backward(lambda: RANDOM_MASKS[source](x).sum())
            masks.append(tuple(x.grad.round().tolist()))
        return masks

    assert len({*collect_masks(0), *collect_masks(1)}) == 6
    assert collect_masks(0) == collect_masks(0)


def test_global_rng_state_is_unchanged():
    def sample_after(run_optimizers):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        run_optimizers()
        return torch.rand(3).tolist(), np.random.rand(), random.random()

    def run_optimizers():
        x = torch.ones(4)
        szmod.SZMOD([x], 0.1, directions=szmod.Random()).step(lambda: x.square())
        szmod.minimize(lambda x, z: x.square(), x, data=torch.ones(9), lr=0.1, steps=2)

    assert sample_after(run_optimizers) == sample_after(lambda: None)


@pytest.mark.parametrize(
    "sample_normal", [np.random.randn, lambda: random.gauss(0, 1)], ids=["numpy", "python"]
)
def test_cached_normal_deviate_is_detected_as_rng_use(sample_normal):
    np.random.seed(0), random.seed(0), sample_normal()
    x = f64(1, 2, 3)
    szmod.SZMOD([x], 1.0).step(lambda: x.sum() + sample_normal())
    assert_close(x, [0, 1, 2], 1e-6)


GLOBAL_SAMPLERS = {"numpy": np.random.rand, "python": random.random}


@pytest.mark.parametrize("loop_samples_from", [0, 3, 4, 99], ids="loop from step {}".format)
@pytest.mark.parametrize("source", GLOBAL_SAMPLERS)
def test_optimizer_replays_generator_first_used_in_later_step(source, loop_samples_from):
    sample, x = GLOBAL_SAMPLERS[source], f64(1, 2, 3)
    np.random.seed(0), random.seed(0)
    optimizer, offsets = szmod.SZMOD([x], 0.0, seed=0), set()
    for step in range(7):
        if step >= loop_samples_from:
            sample()
        optimizer.zero_grad()
        losses = optimizer.backward(lambda step=step: 2 * x.sum() + (step >= 3 and sample()))
        # An offset that differed between probes would add about 1e7 to the gradient.
        assert_close(x.grad, [2, 2, 2], 1e-6)
        offsets.add(losses.item())
    assert len(offsets) == 5


@pytest.mark.parametrize("source", GLOBAL_SAMPLERS)
def test_replay_does_not_repeat_training_loop_samples(source):
    sample, x = GLOBAL_SAMPLERS[source], f64(1, 2, 3)
    np.random.seed(0), random.seed(0)
    optimizer, loop_samples = szmod.SZMOD([x], 0.1, seed=0), set()
    for step in range(7):
        loop_samples.add(sample())
        optimizer.step(lambda step=step: x.sum() + (step >= 3 and sample()))
    assert len(loop_samples) == 7


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("vectorized", [False, True], ids=["sequential", "vectorized"])
@pytest.mark.parametrize("callback_samples", [False, True])
@pytest.mark.parametrize("source", GLOBAL_SAMPLERS)
def test_minimize_replays_generator_first_used_in_later_step(source, callback_samples, vectorized):
    sample = GLOBAL_SAMPLERS[source]
    np.random.seed(0), random.seed(0)

    def fn(x):
        return x.sum(-1) + (sample() if x.max() < -2.5 else 0)

    # So many variables that a vectorized sweep takes several calls.
    result = szmod.minimize(
        fn, np.zeros(400), lr=1.0, steps=6, seed=0, vectorized=vectorized,
        callback=lambda _: callback_samples and sample(),
    )  # fmt: skip
    assert_close(result.x, np.full(400, -6), 1e-3)


@pytest.mark.parametrize("source", GLOBAL_SAMPLERS)
def test_single_call_sweep_detects_generator_first_used_in_later_step(source):
    def fn(x):
        return x.sum(-1) + np.array([GLOBAL_SAMPLERS[source]() if p[0] < -2.5 else 0 for p in x])

    result = szmod.minimize(fn, np.zeros(4), lr=1.0, steps=6, seed=0, vectorized=True)
    assert_close(result.x, np.full(4, -6), 1e-3)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("source", GLOBAL_SAMPLERS)
def test_vectorized_jacobian_replays_generator_first_used_after_noise_check(source):
    call_indices = itertools.count()

    def fn(x):
        return x.sum(-1) + (GLOBAL_SAMPLERS[source]() if next(call_indices) else 0)

    assert_close(szmod.jacobian(fn, np.zeros(400), vectorized=True), np.ones((1, 400)), 1e-3)
