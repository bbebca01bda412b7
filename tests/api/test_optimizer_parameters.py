"""SZMOD handles parameters of any dtype and memory layout."""

import pytest
import torch
from emulation.fake_cuda import use_fake_cuda
from helpers import (
    NOISE_CHECK_COUNT,
    are_identical,
    assert_close,
    f64,
)
from torch import nn

import szmod
from szmod._core.variables import Variables

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_step_handles_tied_frozen_empty_and_mixed_dtype_parameters(device):
    def make_parameter(*values, dtype=torch.float32, requires_grad=True):
        return nn.Parameter(torch.tensor(values, dtype=dtype, device=device), requires_grad)

    tied, frozen, double = (
        make_parameter(3.0),
        make_parameter(5.0, requires_grad=False),
        make_parameter(1, 2, dtype=torch.float64),
    )
    alias = nn.Parameter(tied.data)
    groups = [{"params": [tied, frozen, make_parameter(), alias]}, {"params": [double], "lr": 0.5}]
    optimizer = szmod.SZMOD(groups, 0.1)
    losses = optimizer.step(lambda: (tied * alias + frozen).sum() + double.sum())
    assert_close(losses, [17])
    assert_close(torch.cat([tied, frozen, double]), [2.4, 5, 0.5, 1.5], 1e-3)
    assert optimizer.nfev == NOISE_CHECK_COUNT + 4


@pytest.mark.parametrize("directions", [None, szmod.Random(4000), szmod.Autograd()], ids=repr)
def test_step_handles_any_memory_layout(directions):
    base = torch.zeros(4, 6, dtype=torch.float64)
    tensors = [
        torch.zeros(2, 3, 2, 2).double().to(memory_format=torch.channels_last),
        base[:, ::2],
        f64(0)[0],
    ]
    gradients = [torch.rand(tensor.shape).double() for tensor in tensors]
    groups = [
        {"params": [x], "bounds": (-gradient / 2, 1)}
        for x, gradient in zip(tensors, gradients, strict=True)
    ]
    optimizer = szmod.SZMOD(groups, 1.0, directions=directions)

    def closure():
        return sum((x * gradient).sum() for x, gradient in zip(tensors, gradients, strict=True))

    optimizer.backward(closure)
    optimizer.step(closure)
    for x, gradient in zip(tensors, gradients, strict=True):
        assert_close(x.grad, gradient, 0.4 if isinstance(directions, szmod.Random) else 1e-6)
        assert_close(x, -gradient / 2, 0.3 if isinstance(directions, szmod.Random) else 1e-6)
    assert (base[:, 1::2] == 0).all()


def test_step_tracks_parameter_changes_between_steps():
    model, added_parameter = nn.Linear(1, 1), nn.Parameter(f64(0))
    optimizer = szmod.SZMOD(model.parameters(), 0.5, update="adam")

    def measure_update():
        initial_values = torch.cat([model.weight[0], model.bias, added_parameter]).detach()
        optimizer.step(lambda: model(model.bias.new_ones(1)) + added_parameter)
        return initial_values - torch.cat([model.weight[0], model.bias, added_parameter])

    assert_close(measure_update(), [0.5, 0.5, 0], 1e-3)
    model.bias.requires_grad_(False)
    model.double()
    optimizer.add_param_group({"params": [added_parameter], "lr": 0.25})
    assert_close(measure_update(), [0.5, 0, 0.25], 1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("directions", [szmod.Coordinates(block=6), szmod.Random(6)], ids=repr)
def test_probes_restore_parameters_bitwise(dtype, directions):
    x = (0.02 * torch.randn(10_000)).to(dtype)
    x[0] = -0.0
    initial_x, optimizer = x.clone(), szmod.SZMOD([x], 0.0, directions=directions)
    for _ in range(20):
        optimizer.step(lambda: x.float().square().sum())
    assert are_identical(x, initial_x)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_updates_below_16_bit_resolution_accumulate(dtype):
    x = torch.ones(30, dtype=dtype)
    optimizer = szmod.SZMOD([x], 1e-4)
    for _ in range(1000):
        optimizer.step(lambda: x.float().sum())
    assert x.float().mean().item() == pytest.approx(0.9, abs=0.012)


@pytest.mark.parametrize("wrap", [lambda closure: closure, szmod.compile])
def test_probes_of_non_dense_parameter_make_no_copies(wrap, monkeypatch):
    base, gradient = torch.zeros(2, 30, 40).double(), torch.rand(8, 30).double()
    x, copies, copy_to_parameters = base[1, :, 2::5].T, [], Variables.copy_to_parameters
    monkeypatch.setattr(
        Variables, "copy_to_parameters", lambda self: copies.append(copy_to_parameters(self))
    )
    szmod.SZMOD([x], 1.0).step(wrap(lambda: (x * gradient).cummax(0).values[-1].sum()))
    assert_close(x, -gradient, 1e-6)
    assert base.count_nonzero() == x.numel()
    assert len(copies) < 5


def test_gpu_step_perturbs_non_dense_and_scalar_parameters():
    with use_fake_cuda() as device:
        ones = torch.ones(3, 3, 8, dtype=torch.float64, device=device)
        tensors = [ones[0, :, ::2].T, ones[1, 0, 0], ones[2]]
        expected = [0.8 * tensor for tensor in tensors]
        szmod.SZMOD(tensors, 0.1, central=True).step(lambda: sum(x.square().sum() for x in tensors))
    for pair in zip(tensors, expected, strict=True):
        assert_close(*pair)
