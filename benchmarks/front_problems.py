"""The problems of benchmarks/fronts.py, each with its true front."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
from pymoo.problems import get_problem
from pymoo.util.ref_dirs import get_reference_directions

FRONT_GRID = np.linspace(0, 1, 1000)


class BenchmarkProblem(NamedTuple):
    fn: Callable  # points x d -> points x M
    low: np.ndarray
    high: np.ndarray
    front: np.ndarray
    noise: float = 0.0
    failure_rate: float = 0.0


def make_zdt(name, size):
    problem = get_problem(name, n_var=size)
    return BenchmarkProblem(
        problem.evaluate, problem.xl, problem.xu, problem.pareto_front(len(FRONT_GRID))
    )


def make_dtlz2(size, off_center=False):
    problem = get_problem("dtlz2", n_var=size, n_obj=3)
    shift = np.random.default_rng(0).uniform(-0.3, 0.3, size) * off_center
    shift[:2] = 0
    front = problem.pareto_front(get_reference_directions("das-dennis", 3, n_partitions=60))
    return BenchmarkProblem(lambda x: problem.evaluate(x + shift), problem.xl, problem.xu, front)


def make_rotated_quadratics(size, condition=100.0, **fault_options):
    """Two quadratics with independent dense rotations. Each is 1 at the other's minimum."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(-1, 1, (2, size))
    roots = [_make_rotation(rng, size) * np.geomspace(1, condition, size) ** 0.5 for _ in centers]
    roots = [root / np.linalg.norm((centers[0] - centers[1]) @ root) for root in roots]

    def fn(x):
        pairs = zip(centers, roots, strict=True)
        return np.column_stack([np.square((x - center) @ root).sum(1) for center, root in pairs])

    # In the basis that makes both diagonal, weighted sums are minimised coordinate by coordinate.
    ratios, basis = scipy.linalg.eigh(roots[1] @ roots[1].T, roots[0] @ roots[0].T)
    weighted_ratios = FRONT_GRID[:, None] * ratios
    offsets = (
        weighted_ratios
        / (1 - FRONT_GRID[:, None] + weighted_ratios)
        * np.linalg.solve(basis, centers[1] - centers[0])
    )
    optima = centers[0] + offsets @ basis.T
    bound = np.full(size, max(2.0, np.abs(optima).max()))
    return BenchmarkProblem(fn, -bound, bound, _resample_curve(fn(optima)), **fault_options)


def make_rotated_l1(size):
    rng = np.random.default_rng(0)
    centers, rotation = rng.uniform(-1, 1, (2, size)), _make_rotation(rng, size)
    rotation /= np.abs((centers[0] - centers[1]) @ rotation).sum()

    def fn(x):
        return np.column_stack([np.abs((x - center) @ rotation).sum(1) for center in centers])

    return BenchmarkProblem(
        fn, np.full(size, -2.0), np.full(size, 2.0), np.column_stack([FRONT_GRID, 1 - FRONT_GRID])
    )


def make_uf1(size):
    def fn(x):
        phases = np.arange(2, size + 1) * np.pi / size
        errors = np.square(x[:, 1:] - np.sin(6 * np.pi * x[:, :1] + phases))
        odd_term, even_term = 2 * errors[:, 1::2].mean(1), 2 * errors[:, ::2].mean(1)
        return np.column_stack([x[:, 0] + odd_term, 1 - np.sqrt(x[:, 0]) + even_term])

    low = np.append(0.0, np.full(size - 1, -1.0))
    return BenchmarkProblem(
        fn, low, np.ones(size), np.column_stack([FRONT_GRID, 1 - np.sqrt(FRONT_GRID)])
    )


def make_wfg4(size):
    problem, angles = get_problem("wfg4", n_var=size, n_obj=2, k=4), FRONT_GRID * np.pi / 2
    front = np.column_stack([2 * np.sin(angles), 4 * np.cos(angles)])
    return BenchmarkProblem(problem.evaluate, problem.xl, problem.xu, front)


def _make_rotation(rng, size):
    return np.linalg.qr(rng.standard_normal((size, size))).Q


def _resample_curve(curve):
    """Resamples the curve at equal arc length intervals."""
    arc_lengths = np.append(0, np.linalg.norm(np.diff(curve, axis=0), axis=1).cumsum())
    return np.column_stack(
        [np.interp(FRONT_GRID * arc_lengths[-1], arc_lengths, column) for column in curve.T]
    )


SCALABLE_PROBLEMS = {
    "ZDT1": partial(make_zdt, "zdt1"),
    "ZDT2": partial(make_zdt, "zdt2"),
    "ZDT3": partial(make_zdt, "zdt3"),
    "DTLZ2": make_dtlz2,
    "Rotated": make_rotated_quadratics,
    "ZDT4": partial(make_zdt, "zdt4"),
}
HARD_PROBLEMS = {
    "DTLZ2-off-centre": partial(make_dtlz2, off_center=True),
    "Rotated-1e4": partial(make_rotated_quadratics, condition=1e4),
    "Rotated-L1": make_rotated_l1,
    "UF1": make_uf1,
    "WFG4": make_wfg4,
    "Rotated-noisy": partial(make_rotated_quadratics, noise=1e-3),
    "Rotated-failing": partial(make_rotated_quadratics, failure_rate=0.02),
}
ROWS = [(name, size) for name in SCALABLE_PROBLEMS for size in (3, 10, 30, 300, 1000)]
ROWS += [(name, 100) for name in HARD_PROBLEMS]


@cache
def get_benchmark_problem(name, size):
    return (SCALABLE_PROBLEMS | HARD_PROBLEMS)[name](size)
