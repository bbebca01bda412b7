"""A GPU step defers its checks to one synchronization, and must still act on each of them."""

import pytest
import torch
from helpers import are_identical, assert_close, make_sine_tensor, take_snapshot

import szmod


@pytest.mark.parametrize("wrap", [lambda closure: closure, szmod.compile])
def test_failed_gpu_step_leaves_state_unchanged(gpu, wrap):
    with gpu as device:
        x, limit = make_sine_tensor(device, 3), make_sine_tensor(device, 3) + 1
        optimizer = szmod.SZMOD([x], 1e-3, update="adam")
        closure = wrap(lambda: ((limit - x).sqrt().sum(), x.sum()))
        optimizer.step(closure)
        limit[1], initial_state = x[1], take_snapshot(optimizer)
        with pytest.raises(szmod.NonFiniteError, match="nan at a probe along coordinate 1"):
            optimizer.step(closure)
        assert are_identical(take_snapshot(optimizer), initial_state)


def test_gpu_step_detects_underflow_after_first_step(gpu):
    with gpu as device:
        x = make_sine_tensor(device, 3).float()
        optimizer = szmod.SZMOD([x], 1e-3, smoothing=1e-3)
        optimizer.step(lambda: x.sum())
        x[2] = 1e6
        with pytest.raises(ValueError, match=r"below the resolution of .* at coordinate 2"):
            optimizer.step(lambda: x.sum())


def test_gpu_step_sizes_track_growing_variables(gpu):
    def train(device):
        x = 1e-9 * make_sine_tensor(device, 3)
        optimizer = szmod.SZMOD([x], 0.25)
        for target in (0, 0, 1, 1, 1):
            optimizer.step(lambda target=target: (x - target * x.new_ones(3)).square().sum())
        return x, optimizer.smoothing[x]

    expected = train(torch.device("cpu"))
    with gpu as device:
        actual = train(device)
    assert expected[1].min() > 1e-9
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-12, 1e-6)


def test_compiled_gpu_sweep_is_repeated_if_dropped_term_is_infinite(gpu):
    with gpu as device:
        x, scale = make_sine_tensor(device, 3), make_sine_tensor(device, 3)
        closure = szmod.compile(lambda: x.square().sum() + (x * scale).sum().clamp(max=1e3))
        optimizer = szmod.SZMOD([x], 0.25)
        optimizer.step(closure)
        scale[0], expected = torch.inf * x[0].sign(), x / 2
        optimizer.step(closure)
        assert_close(x, expected, 1e-3)
