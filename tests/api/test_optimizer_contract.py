"""SZMOD follows the conventions of torch.optim.Optimizer."""

import io

import pytest
import torch
from helpers import assert_close, f64
from torch.optim import lr_scheduler

import szmod


def test_step_reads_tensor_lr_modified_in_place():
    x, lr = f64(0), torch.tensor(0.5)
    optimizer = szmod.SZMOD([x], lr)
    optimizer.step(lambda: x)
    lr.fill_(0.25)
    optimizer.step(lambda: x)
    assert_close(x, [-0.75])


@pytest.mark.parametrize("make_lr", [float, torch.tensor])
def test_load_state_dict_restores_lr_reduced_on_plateau(make_lr):
    x = f64(0)
    optimizer = szmod.SZMOD([x], make_lr(1.0))
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    for _ in range(2):
        scheduler.step(optimizer.step(lambda: x))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = szmod.SZMOD([x], 9.0)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.step(lambda: x)
    assert_close(x, [-2.5])


def replace_bounds(group):
    # The new pair is likely to reuse the id() of the old one.
    group["bounds"] = None
    group["bounds"] = (f64(-1.5), 9)


@pytest.mark.parametrize(
    "change_bounds", [replace_bounds, lambda group: group["bounds"][0].fill_(-1.5)]
)
def test_changed_bounds_apply_to_next_step(change_bounds):
    x = f64(0)
    optimizer = szmod.SZMOD([x], 1.0, bounds=(f64(-9), 9))
    optimizer.step(lambda: x)
    change_bounds(optimizer.param_groups[0])
    optimizer.step(lambda: x)
    assert_close(x, [-1.5])


def test_backward_tracks_data_transposed_in_place():
    weight = torch.zeros(2, 2, dtype=torch.float64)
    optimizer = szmod.SZMOD([weight], 1.0)
    optimizer.step(lambda: weight.sum())
    weight.data = weight.data.T
    optimizer.backward(lambda: weight[0, 1])
    assert_close(weight.grad, [[0, 1], [0, 0]])


def test_grad_scaler_unscales_gradient_from_backward():
    x, scaler = torch.ones(1), torch.amp.GradScaler("cpu")
    szmod.SZMOD([x], 0.0).backward(lambda: scaler.scale(3 * x))
    scaler.step(torch.optim.SGD([x], 0.1))
    assert_close(x, [0.7], 1e-4)


def test_param_group_aliases_the_argument_dict():
    x = f64(0)
    optimizer = szmod.SZMOD([group := {"params": [x]}], 1.0)
    group["lr"] = 0.25
    optimizer.step(lambda: x)
    assert_close(x, [-0.25])


def test_state_dict_hooks_receive_complete_state():
    x, recorded_counts = f64(0), []
    optimizer, resumed = szmod.SZMOD([x], 1.0), szmod.SZMOD([x], 1.0)
    optimizer.step(lambda: x)
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state}, prepend=True)
    resumed.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    resumed.register_load_state_dict_post_hook(
        lambda loaded: recorded_counts.append(loaded.nfev), prepend=True
    )
    resumed.load_state_dict(optimizer.state_dict())
    assert recorded_counts == [optimizer.nfev]


@pytest.mark.parametrize("reloads_state", [False, True])
def test_state_tracks_memory_format_change(reloads_state):
    gradient, results = torch.randn(2, 3, 2, 2, dtype=torch.float64), []
    options = {"update": "adam", "weighting": szmod.MoCo(), "smoothing": 0.125}
    for layout in (torch.contiguous_format, torch.channels_last):
        weight = torch.zeros_like(gradient)
        optimizer = szmod.SZMOD([weight], 0.1, **options)
        optimizer.step(lambda weight=weight: (weight * gradient).sum())
        weight.data = weight.clone(memory_format=layout)
        if reloads_state:
            state, optimizer = optimizer.state_dict(), szmod.SZMOD([weight], 0.1, **options)
            optimizer.load_state_dict(state)
        optimizer.step(lambda weight=weight: (weight * gradient).sum())
        results.append(weight)
    assert_close(*results)
