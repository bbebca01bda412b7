"""Counts the host synchronizations of each step loop on a fake CUDA device."""

import pytest
from emulation.fake_cuda import DeviceCheckMode, use_fake_cuda
from helpers import make_quadratic_objectives, make_sine_tensor
from torch import nn

import szmod


def make_minimize_loop(fn=None, scale=1, **options):
    def run(device, steps):
        objective, x0 = (
            fn or make_quadratic_objectives(make_sine_tensor(device, 2, 20)),
            make_sine_tensor(device, 2 if fn else 20),
        )
        szmod.minimize(objective, scale * x0, lr=1e-3 * scale, steps=steps, **options)

    return run


def run_minimize_with_data(device, steps):
    options = {
        "data": make_sine_tensor(device, 50, 20),
        "batch_size": 4,
        "vectorized": True,
        "lr": 1e-3,
    }
    szmod.minimize(
        lambda x, z: make_quadratic_objectives(z[:2])(x),
        make_sine_tensor(device, 20),
        steps=steps,
        **options,
    )


def make_optimizer_loop(wrap=lambda closure: closure, method="step", samples=None, **options):
    def run(device, steps):
        x, objective = (
            make_sine_tensor(device, 20),
            make_quadratic_objectives(make_sine_tensor(device, 2, 20) * 2),
        )
        optimizer, closure = szmod.SZMOD([x], 1e-3, **options), wrap(lambda *_: objective(x))
        for _ in range(steps):
            getattr(optimizer, method)(closure, samples)

    return run


def train_network(device, steps):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double().to(device)
    model[2].register_buffer("constant", make_sine_tensor(device, 3))
    optimizer = szmod.SZMOD(model.parameters(), 1e-3, directions=szmod.Random(4))
    for _ in range(steps):
        optimizer.step(lambda z: (model(z).square().mean(), 1.0), [make_sine_tensor(device, 5, 2)])


BLOCK = szmod.Coordinates(block=6)
STEP_LOOPS = {
    "vectorized": make_minimize_loop(vectorized=True),
    "vectorized, on data": run_minimize_with_data,
    "vectorized, tiny variables": make_minimize_loop(scale=1e-6, vectorized=True),
    "sequential": make_minimize_loop(),
    "optimizer": make_optimizer_loop(),
    "three samples": make_optimizer_loop(samples=(0, 1, 2), weighting=szmod.MGDA()),
    "explicit smoothing": make_optimizer_loop(smoothing=1e-4, central=True, bounds=(-1, 1)),
    "random": make_optimizer_loop(directions=szmod.Random(4), update="adam"),
    "block": make_optimizer_loop(directions=BLOCK, weighting=szmod.MoCo()),
    "autograd": make_optimizer_loop(directions=szmod.Autograd()),
    "backward": make_optimizer_loop(method="backward"),
    "buffers": train_network,
    "compiled closure": make_optimizer_loop(szmod.compile),
    "compiled block": make_optimizer_loop(szmod.compile, directions=szmod.Coordinates(block=5)),
}


def count_synchronizations_per_step(run, steps):
    def count_synchronizations(steps):
        with use_fake_cuda() as device:
            initial_count = DeviceCheckMode.synchronization_count
            run(device, steps)
        return DeviceCheckMode.synchronization_count - initial_count

    return (count_synchronizations(2 * steps) - count_synchronizations(steps)) / steps


@pytest.mark.parametrize("name", STEP_LOOPS)
def test_step_synchronizes_with_host_once(name):
    assert count_synchronizations_per_step(STEP_LOOPS[name], 4) == 1


def test_fused_loop_synchronizes_only_between_chunks():
    assert count_synchronizations_per_step(make_minimize_loop(szmod.problems.Toy()), 2000) < 0.01
