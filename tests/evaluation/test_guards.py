"""Objectives with side effects, and torch settings that corrupt finite differences."""

import copy

import pytest
import torch
from helpers import are_identical, assert_close, f64
from torch import nn

import szmod


@pytest.mark.parametrize("directions", [None, szmod.Random(3), szmod.Autograd()], ids=repr)
@pytest.mark.parametrize("sample_count", [1, 3])
def test_batch_norm_is_updated_once_per_step(directions, sample_count):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.5))
    batch = torch.tensor([[4.0, 3], [6, 7]])
    optimizer = szmod.SZMOD(model.parameters(), 0.01, directions=directions)
    for expected in (0.5, 0.95):
        optimizer.step(lambda z: model(z).square().mean(0), samples=[batch] * sample_count)
        assert_close(model[0].running_mean, [expected] * 2, 1e-6)
    assert model[0].num_batches_tracked == 2


def test_failed_step_restores_buffers():
    model = nn.BatchNorm1d(2)
    initial_state, optimizer = (
        copy.deepcopy(model.state_dict()),
        szmod.SZMOD(model.parameters(), 0.1),
    )
    for closure in (
        lambda: model(torch.rand(3, 2)).sum() / 0,
        lambda: [model(torch.rand(3, 2)), 1 / 0],
    ):
        with pytest.raises((szmod.NonFiniteError, ZeroDivisionError)):
            optimizer.step(closure)
        assert are_identical(dict(model.state_dict()), dict(initial_state))


def test_probes_use_same_buffers_as_base_evaluation():
    class CountingLinear(nn.Linear):
        def forward(self, x):
            self.calls = self.calls + 1
            return super().forward(x) * self.calls

    model = CountingLinear(1, 1, bias=False)
    model.register_buffer("calls", torch.zeros(()))
    optimizer = szmod.SZMOD(model.parameters(), 0.0)
    for expected in (1, 2):
        optimizer.zero_grad()
        optimizer.backward(lambda: model(torch.ones(1)))
        assert_close(model.weight.grad, [[expected]], 1e-3)
    assert model.calls == 2


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("vectorized", [False, True])
def test_objective_may_mutate_its_sample(as_numpy, vectorized):
    def fn(x, z):
        z *= 2
        return x @ z[0]

    x, data = (t.numpy() if as_numpy else t for t in (f64(0, 0), f64([1, 2])))
    result = szmod.minimize(fn, x, data=data, lr=1.0, steps=3, vectorized=vectorized)
    assert_close(result.x, [-6, -12], 1e-5)
    assert data.tolist() == [[1, 2]]


def test_step_disables_and_restores_reduced_precision_matmul():
    weight, recorded_settings = torch.ones(64, 64), set()

    def closure():
        recorded_settings.add(
            (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32)
        )
        return (weight @ torch.eye(64)).sum()

    torch.set_float32_matmul_precision("medium")
    try:
        szmod.SZMOD([weight], 0.0, directions=szmod.Coordinates(block=5)).backward(closure)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert recorded_settings == {("highest", False)}
    assert_close(weight.grad[weight.grad != 0], [1] * 5, 0.2)


@pytest.mark.parametrize("smoothing", [0.125, None])
@pytest.mark.parametrize("autocast_scope", ["around", "inside", "both"])
def test_step_bypasses_autocast_cache(autocast_scope, smoothing):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = szmod.SZMOD(model.parameters(), 0.25, smoothing=smoothing)

    def closure():
        with torch.autocast("cpu", cache_enabled=True):
            return model(torch.tensor([2.0])).float()

    with torch.autocast("cpu", enabled=autocast_scope != "inside"):
        closure()
        optimizer.step(
            closure if autocast_scope != "around" else lambda: model(torch.tensor([2.0]))
        )
        assert torch.is_autocast_cache_enabled()
        assert_close(closure(), [1], 0.05)
    assert_close(model.weight, [[0.5]], 0 if smoothing else 0.025)


def test_every_probe_increments_tensor_version():
    tensors, cache = [f64(1, 2), f64(3)], {}

    def closure():
        for i, x in enumerate(tensors):
            if cache.get(i, (-1,))[0] != x._version:
                cache[i] = x._version, x.square().sum()
        return cache[0][1] + cache[1][1]

    szmod.SZMOD(tensors, 0.25).step(closure)
    assert_close(torch.cat(tensors), [0.5, 1, 1.5], 1e-6)
    assert_close(closure(), 3.5, 1e-5)


def test_torch_compiled_model_matches_eager_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.2)).double()
    eager_model, batch = copy.deepcopy(model), torch.randn(8, 2).double()
    for module, forward in (
        (model, torch.compile(model, backend="aot_eager")),
        (eager_model, eager_model),
    ):
        optimizer = szmod.SZMOD(module.parameters(), 0.1, seed=0)
        for _ in range(2):
            optimizer.step(lambda forward=forward: forward(batch).sin().mean(0))
    for actual, expected in zip(
        model.state_dict().values(), eager_model.state_dict().values(), strict=True
    ):
        assert_close(actual, expected, 1e-6)
