"""The vmap fallback's incremental updates, against the uncompiled function."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_compiled_equals_eager, reduce_to_losses

import szmod

CONSTANT = torch.linspace(-2, 3, 20, dtype=torch.float64).cos().view(4, 5)


def apply_elementwise_ops(x):
    y = (x * CONSTANT + CONSTANT[0]).tanh()
    yield from (y * x, x > 0.1, x.float().double(), torch.where(x > 0, y, CONSTANT[:, :1]))
    yield from (x[1:] - x[:-1], x[0] * x[1], x[0] + x, x[0, 1, 2] * torch.tensor(0.5), x.mT.exp())


def apply_sums(x):
    yield from (x.sum(), x.square().mean(), x.mT.sum(1), x.mean((0, -1), keepdim=True), x[1].sum())
    yield from (x[0, 0, 0].sum(), (x > 0).sum(), x[:, :0].sum(), x.float().sum(dtype=torch.float64))
    yield (x.relu().log().sum() > -1e9) * x.abs().sum()


def apply_products(x):
    yield from (x[0].sin() @ CONSTANT.T, CONSTANT.T @ x[1], CONSTANT @ x[2, 1], x[1] @ CONSTANT[0])
    yield from (
        F.linear(CONSTANT, x[0].sign(), CONSTANT[:, 0]),
        F.linear(CONSTANT, CONSTANT, x[0, :, 0]),
    )
    yield from (x[0] @ x[0].T, x[0, :, :1] @ CONSTANT[:1], CONSTANT[:, :1] @ x[0, :1])


@pytest.mark.parametrize("family", [apply_elementwise_ops, apply_sums, apply_products])
@pytest.mark.parametrize("options", [{}, {"central": True, "smoothing": 0.01}])
def test_incremental_updates_match_uncompiled(family, options, monkeypatch):
    monkeypatch.setattr("szmod._compiler.runtime.replay.MAX_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("szmod._compiler.runtime.replay.CHUNK_ELEMENTS", 60 * 8)

    def fn(x):  # the first op has no rule
        return reduce_to_losses([x.cummax(0).values, *family(x)])

    assert_compiled_equals_eager(fn, torch.randn(3, 4, 5, dtype=torch.float64), False, **options)


def test_fallback_supports_permuted_parameter():
    def fn(x):
        return reduce_to_losses([x.sort().values, x.sum(0), x[0] @ CONSTANT.T])

    x = torch.randn(5, 3, 4, dtype=torch.float64).permute(1, 2, 0)
    expected = x.clone()
    szmod.SZMOD([x], 0.1, smoothing=0.3).step(szmod.compile(lambda: fn(x)))
    szmod.SZMOD([expected], 0.1, smoothing=0.3).step(lambda: fn(expected))
    assert_close(x, expected)


@pytest.mark.parametrize("use_autocast", [False, True])
def test_16_bit_product_update_preserves_small_steps(use_autocast):
    weight, inputs = torch.randn(4, 300), torch.randn(512, 300)
    weight, inputs = (t if use_autocast else t.bfloat16() for t in (weight, inputs))
    signs = inputs[:, :1].sign().float()
    closure = szmod.compile(lambda: (F.linear(inputs, weight).float() * signs).mean(0).sum())
    with torch.autocast("cpu", torch.bfloat16, use_autocast):
        szmod.SZMOD([weight], 0.0, smoothing=1 / 32).backward(closure)
    assert_close(weight.grad[:, 0].float().mean(), inputs[:, 0].float().abs().mean(), 0.06)
