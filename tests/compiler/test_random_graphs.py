"""Seeded random expression graphs: compiled and uncompiled differences must be equal."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled_equals_eager, reduce_to_losses


def make_constant(shape, rng, like):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(like)


def apply_unary_op(a, rng, pool):
    discontinuous_ops = [torch.sign, torch.round, lambda a: (a > 0.1).to(a.dtype)]
    return rng.choice(
        [torch.sin, torch.tanh, torch.abs, torch.relu, torch.sigmoid, *discontinuous_ops]
    )(a + 0.137)


def apply_binary_op(a, rng, pool):
    def is_broadcastable(b):
        return all(
            1 in (m, n) or m == n for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)
        )

    b = rng.choice([b for b in pool if is_broadcastable(b)] + [make_constant(a.shape[-1:], rng, a)])
    divide, select = (lambda a, b: a / (2 + b * b)), (lambda a, b: torch.where(b > 0.217, a, b))
    return rng.choice([torch.add, torch.sub, torch.mul, torch.maximum, divide, select])(a, b)


def apply_slice(a, rng, pool):
    axis = rng.randrange(a.ndim)
    start = rng.randrange((a.shape[axis] + 1) // 2)
    part = slice(start, rng.randint(start + 1, a.shape[axis]), rng.choice([1, 1, 2, 3]))
    return a[(slice(None),) * axis + (rng.choice([part, part, start]),)]


def apply_reshape(a, rng, pool):
    shape, remaining_size = [], a.numel()
    for _ in range(rng.randrange(3)):
        shape.append(
            rng.choice([n for n in range(1, remaining_size + 1) if remaining_size % n == 0])
        )
        remaining_size //= shape[-1]
    return a.reshape(*shape, remaining_size)


def apply_movement_op(a, rng, pool):
    axis, other = rng.randrange(a.ndim), rng.randrange(a.ndim)
    indices = torch.tensor([rng.randrange(a.shape[axis]) for _ in range(5)], device=a.device)
    return rng.choice([
        lambda: a.transpose(axis, other),
        lambda: a.flip(axis),
        lambda: a.roll(rng.randint(-3, 3), axis) - a / 3,
        lambda: F.pad(a, (rng.randint(0, 2), rng.randint(0, 2))),
        lambda: a.unfold(axis, min(3, a.shape[axis]), rng.randint(1, 2)),
        lambda: a.index_select(axis, indices),
        lambda: torch.cat([a.cos(), a.narrow(axis, 0, 1), a], axis),
        lambda: torch.stack([a, a.flip(other)], axis),
    ])()  # fmt: skip


def apply_reduction(a, rng, pool):
    ops = [torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp]
    return rng.choice(ops)(a, rng.randrange(a.ndim), keepdim=rng.random() < 0.5)


def apply_composite_op(a, rng, pool):
    signal, size = a.reshape(1, -1, a.shape[-1]), a.shape[-1]
    return rng.choice([
        lambda: a @ make_constant((size, rng.randint(1, 9)), rng, a) / size,
        lambda: signal[0] @ signal[0].T.sin() / size,
        lambda: a.softmax(rng.randrange(a.ndim)),
        lambda: F.conv1d(signal, make_constant((2, signal.shape[1], 3), rng, a), padding=1) / 3,
        lambda: F.max_pool1d(signal, 2, rng.randint(1, 2), padding=1),
    ])()  # fmt: skip


def evaluate_random_graph(x, seed):
    rng, pool = random.Random(seed), [x]
    for _ in range(rng.randint(3, 8)):
        apply_op = rng.choice(
            [
                apply_unary_op,
                apply_binary_op,
                apply_binary_op,
                apply_slice,
                apply_reshape,
                apply_movement_op,
                apply_movement_op,
                apply_reduction,
                apply_composite_op,
            ]
        )
        result = torch.atleast_1d(apply_op(rng.choice(pool[-2:]), rng, pool))
        pool += [result] * (result.numel() < 600 and result.ndim < 5)
    return pool[-1]


def make_random_objective(seed):
    return lambda x: reduce_to_losses(
        [evaluate_random_graph(x, 100 * seed + index) for index in range(8)]
    )


SHAPES = [(1,), (37,), (6, 9), (3, 4, 5), (130,), (17, 2), (2, 33), (70,)]


@pytest.mark.parametrize("seed", range(8))
def test_jacobian_matches_uncompiled(seed):
    x = torch.randn(SHAPES[seed % len(SHAPES)], dtype=torch.float64)
    assert_compiled_equals_eager(
        make_random_objective(seed), x, expects_generated_code=None, central=seed % 2 == 1
    )


@pytest.mark.parametrize("seed", [9, 10])
def test_float32_jacobian_matches_uncompiled_on_every_target(target, seed):
    x = torch.randn(SHAPES[seed % len(SHAPES)], device=target)
    assert_compiled_equals_eager(
        make_random_objective(seed), x, tolerance=1e-3, bounds=(x.min(), x.max())
    )


@pytest.mark.parametrize("seed", range(16))
def test_fallback_jacobian_matches_uncompiled(seed):
    def fn(x):  # the first op has no rule
        return [x.cummax(0).values.sum(), *make_random_objective(seed)(x)]

    x = torch.randn(SHAPES[seed % len(SHAPES)], dtype=torch.float64)
    assert_compiled_equals_eager(fn, x, expects_generated_code=False, central=seed % 2 == 1)
