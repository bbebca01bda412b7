"""SZMOD.step: its closures, its errors and its use in training loops."""

import contextlib
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from helpers import (
    NOISE_CHECK_COUNT,
    are_identical,
    assert_close,
    f64,
    make_quadratic_objectives,
    take_snapshot,
)
from torch import nn

import szmod

DIRECTIONS = [None, szmod.Coordinates(block=6), szmod.Random(6)]


@pytest.mark.parametrize("kind", ["step", "one cycle"])
def test_step_uses_scheduled_lr(kind):
    x, schedulers = f64(0), torch.optim.lr_scheduler
    optimizer, lr_sum = szmod.SZMOD([x], 1.0), 0
    scheduler = (
        schedulers.StepLR(optimizer, 1, 0.5)
        if kind == "step"
        else schedulers.OneCycleLR(optimizer, 1, 9)
    )
    for _ in range(4):
        lr_sum += optimizer.param_groups[0]["lr"]
        optimizer.step(lambda: x)
        scheduler.step()
    assert_close(x, f64(-lr_sum))


@pytest.mark.parametrize(
    "wrap",
    [lambda v: v, tuple, lambda v: v.tolist(), lambda v: v.numpy(), lambda v: v[:, None],
     lambda v: [v[:1], np.float64(v[1])], lambda v: v.repeat_interleave(2)[::2]],
)  # fmt: skip
def test_step_accepts_each_loss_container(wrap):
    x = f64(1, 2)
    assert_close(
        szmod.SZMOD([x], 1.0, weighting=szmod.Static([3, 1])).step(lambda: wrap(x * 2)), [2, 4]
    )
    assert_close(x, [-0.5, 1.5], 1e-6)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError, szmod.NonFiniteError])
@pytest.mark.parametrize("directions", DIRECTIONS, ids=repr)
@pytest.mark.parametrize("prior_step_count", [0, 2])
def test_failed_step_leaves_state_unchanged(device, error_type, directions, prior_step_count):
    fn = make_quadratic_objectives(torch.randn(2, 8, device=device))
    x, reference_x = torch.ones(2, 8, device=device).unbind()
    options = {"directions": directions, "update": "adam", "weighting": szmod.MoCo(), "seed": 0}
    optimizer, reference_optimizer = (
        szmod.SZMOD([x], 0.1, **options),
        szmod.SZMOD([reference_x], 0.1, **options),
    )
    for _ in range(prior_step_count):
        optimizer.step(lambda: fn(x))
    initial_state, call_counter = take_snapshot(optimizer), itertools.count()

    def failing_closure():
        if next(call_counter) != 5:
            return fn(x)
        if error_type is szmod.NonFiniteError:
            return fn(x) * torch.inf
        raise error_type

    with pytest.raises(error_type):
        optimizer.step(failing_closure)
    assert are_identical(take_snapshot(optimizer), initial_state)
    optimizer.step(lambda: fn(x))
    for _ in range(prior_step_count + 1):
        reference_optimizer.step(lambda: fn(reference_x))
    assert are_identical(take_snapshot(optimizer), take_snapshot(reference_optimizer))


@pytest.mark.parametrize(("gradient", "lr"), [(1e25, 1e-30), (1e10, 1e30)])
def test_step_raises_on_overflow(gradient, lr):
    x = torch.ones(2)
    with pytest.raises(szmod.NonFiniteError, match="overflows"):
        szmod.SZMOD([x], lr).step(lambda: gradient * x)
    assert x.tolist() == [1, 1]


def test_step_rejects_invalid_closures():
    x, call_counter = nn.Parameter(torch.ones(3)), itertools.count(1)

    def replace_data():
        x.data = x.data.clone()
        return x.sum()

    for closure, message in [
        (lambda: x.sum().backward(), r"must not call backward\(\)"),
        (lambda: None, "must return its losses.* got None"),
        (lambda: {"a": 1}, "must return its losses"),
        (lambda: [], "1 to 1024 losses, got 0"),
        (lambda: x.outer(x), r"one number for each objective, got shape \(3, 3\)"),
        (lambda: (x, x), "one number for each objective"),
        (lambda: x[: next(call_counter)], "returned 2 losses after returning 1"),
        (replace_data, r"replaced the data of params\[0\]"),
        (None, "closure must be a function"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            szmod.SZMOD([x], 0.1).step(closure)
        assert x.tolist() == [1, 1, 1]


def test_step_rejects_too_many_coordinates_by_default():
    x = torch.zeros(11_000_000)
    with pytest.raises(ValueError, match=r"11,000,000 .*Random.*Coordinates\(block=.*compile"):
        szmod.SZMOD([x], 0.1).step(lambda: x[0])
    with pytest.raises(ZeroDivisionError):
        szmod.SZMOD([x], 0.1, directions=szmod.Coordinates()).step(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be at least 0 and finite, got -1"),
        ({"smoothing": 0}, "smoothing must be above 0"),
        ({"update": "rms"}, "update must be 'sgd' or 'adam', got 'rms'"),
        ({"weighting": szmod.MoDo}, "weighting must be a rule"),
        ({"directions": 16}, "directions must be .* got 16"),
        ({"bounds": (1, 0)}, r"low <= high .* got \(1, 0\)"),
        ({"bounds": (2, 3)}, r"params\[0\] must lie within bounds, got 1.0"),
        ({"bounds": (torch.zeros(5), 2)}, r"bounds of shape \(5,\) do not fit"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"split": "model"}, "split must be"),
        ({"params": [torch.ones(2, dtype=torch.int64)]}, "float dtype, got torch.int64"),
        ({"params": [torch.ones(1).expand(3)]}, "has overlapping memory"),
        ({"params": [(base := torch.ones(4))[:3], base[2:]]}, "overlap in memory"),
        ({"params": [nn.Parameter(torch.ones(2), False)]}, "nothing to train"),
        ({"params": [f64(1, torch.nan)]}, r"params\[0\] must be finite"),
        ({"params": [{"params": [torch.ones(2)], "momentum": 0.9}]}, "no option momentum"),
    ],
)
def test_optimizer_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        szmod.SZMOD(**{"params": [torch.ones(2)], "lr": 0.1} | options).step(lambda: 1.0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_optimizer_trains_and_resumes_in_lightning(precision, tmp_path):
    lightning = pytest.importorskip("lightning")
    inputs = torch.randn(64, 3)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.layer = nn.Linear(3, 1)

        def compute_losses(self, batch):
            error = self.layer(batch)[:, 0].float() - batch.sum(1)
            return error.square().mean(), error.abs().mean()

        def training_step(self, batch):
            self.optimizers().step(closure=lambda: self.compute_losses(batch))

        def configure_optimizers(self):
            return szmod.SZMOD(self.parameters(), 0.1)

    def fit(module, epochs, **options):
        trainer = lightning.Trainer(
            max_epochs=epochs, precision=precision, accelerator="cpu", logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(module, torch.utils.data.DataLoader(inputs, 16), **options)
        return trainer

    fit(Module(), 2).save_checkpoint(tmp_path / "saved")
    trainer = fit(module := Module(), 10, ckpt_path=tmp_path / "saved")
    assert trainer.optimizers[0].nfev == NOISE_CHECK_COUNT + 40 * 5
    assert module.compute_losses(inputs)[0] < 0.05


def test_step_works_inside_and_outside_inference_mode():
    x = f64(0, 0)
    optimizer = szmod.SZMOD([x], 0.1, update="adam", directions=szmod.Coordinates(block=1))
    for is_inference in (True, False, True, False):
        with torch.inference_mode(is_inference):
            optimizer.step(lambda: x.sum())
    assert_close(x, [-0.2, -0.2], 1e-6)


def test_failed_step_leaves_no_reference_cycle():
    """A cycle would keep the parameters' copy after an out-of-memory error, and a process group."""
    x = torch.ones(3)
    szmod.SZMOD([x], 0.1)  # torch's first optimizer is held by the frames of its lazy imports
    gc.disable()
    try:
        reference = weakref.ref(optimizer := szmod.SZMOD([x], 0.1))
        with contextlib.suppress(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        del optimizer
        assert reference() is None
    finally:
        gc.enable()
