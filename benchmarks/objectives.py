"""Objectives for the compiled rows, each written once for torch and for JAX.

Each factory takes the array module, a function that converts a tensor for it, and the size of x.
"""

import math

import torch

import szmod


def make_quadratic(xp, convert_constant, size):
    matrix = convert_constant(szmod.problems.Quadratic.random(size).A)
    b1, b2 = convert_constant(torch.tensor([[1.0, 2, 1], [1, 3, 2]], dtype=torch.float64))
    return lambda x, z: b1 * (x @ matrix @ x) / 2 - b2 * (z.mean(0) @ x)


def make_chain(xp, convert_constant, size):
    def fn(x, z):
        y = x - z
        rosenbrock = 100 * (y[:, 1:] - y[:, :-1] ** 2) ** 2 + (1 - y[:, :-1]) ** 2
        rastrigin = 10 + y**2 - 10 * xp.cos(2 * math.pi * y)
        return xp.stack([rosenbrock.mean(), rastrigin.mean(), 1 - xp.exp(-((y + 0.1) ** 2).mean())])

    return fn


# The compiler was not tuned on the objectives below.


def make_ackley_and_tang(xp, convert_constant, size):
    def fn(x, z):
        y = x - z.mean(0)
        ackley = -20 * xp.exp(-0.2 * xp.sqrt((y**2).mean())) - xp.exp(
            xp.cos(2 * math.pi * y).mean()
        )
        return xp.stack([ackley, (y**4 - 16 * y**2 + 5 * y).mean()])

    return fn


def make_denoising(xp, convert_constant, size):
    def fn(x, z):
        image = x.reshape(-1, 20)
        vertical_differences, horizontal_differences = (
            image[1:, :-1] - image[:-1, :-1],
            image[:-1, 1:] - image[:-1, :-1],
        )
        return xp.stack(
            [
                ((x - z) ** 2).mean(),
                xp.sqrt(vertical_differences**2 + horizontal_differences**2 + 1e-3).mean(),
            ]
        )

    return fn


def make_graph_cut(xp, convert_constant, size):
    first, second = convert_constant(
        torch.randint(size, (2, 3 * size), generator=_make_generator())
    )

    def fn(x, z):
        partition = xp.tanh(x + z.mean(0))
        return xp.stack([-(partition[first] * partition[second]).mean(), partition.mean() ** 2])

    return fn


def make_portfolio(xp, convert_constant, size):
    factors = convert_constant(
        torch.randn(20, size, generator=_make_generator(), dtype=torch.float64) / size
    )

    def fn(x, z):
        risk = ((factors @ x) ** 2).sum() + (x**2).mean()
        return xp.stack([risk, xp.log1p(xp.exp(-(z @ x))).mean(), xp.abs(x - 0.5).mean()])

    return fn


def make_quantized_filter(xp, convert_constant, size):
    def fn(x, z):
        quantized = xp.round(x * 4096) / 4096
        filtered = (quantized[:-2] + 2 * quantized[1:-1] + quantized[2:]) / 4
        return xp.stack([xp.abs(filtered - z[:, 1:-1]).mean(), xp.abs(filtered).max()])

    return fn


def make_sorted_spacings(xp, convert_constant, size):
    """The first op has no difference rule, so every probe is evaluated densely."""

    def fn(x, z):
        ordered = (x + z.mean(0)).sort()
        ordered = ordered.values if xp is torch else ordered
        return xp.stack([((ordered[1:] - ordered[:-1]) ** 2).sum(), (x**2).mean()])

    return fn


def make_spectrum(xp, convert_constant, size):
    """Like `make_sorted_spacings`, with an op that has no incremental update either."""

    def fn(x, z):
        return xp.stack([abs(xp.fft.rfft(x + z.mean(0))).sum(), (x**2).mean()])

    return fn


def _make_generator():
    return torch.Generator().manual_seed(0)
