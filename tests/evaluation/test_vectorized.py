"""A vectorized function may retain its argument and reuse its output array."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close
from known_fronts import are_results_equal, evaluate_quadratics

import szmod

pytestmark = pytest.mark.usefixtures("small_chunks")


class AliasingObjective:
    """Retains every argument with a copy, and returns views of one output array."""

    def __init__(self, fn):
        self.fn, self.retained, self.output = fn, [], np.empty((1024, 2))

    def __call__(self, x, *sample):
        self.retained.append((x, np.asarray(x).copy()))
        output = self.output[: len(x)]
        output[:] = self.fn(x, *sample)
        return torch.from_numpy(output) if isinstance(x, torch.Tensor) else output

    def assert_arguments_unchanged(self):
        assert all(np.array_equal(*pair) for pair in self.retained)


def evaluate_shifted(x, z=None):
    return evaluate_quadratics(np.asarray(x) - (0 if z is None else float(z.mean())))


# A sweep of 5 variables is one call, and a sweep of 400 is several.
parametrize_size = pytest.mark.parametrize("size", [5, 400])
parametrize_array_type = pytest.mark.parametrize(
    "convert", [np.array, torch.tensor], ids=["numpy", "torch"]
)
SEARCHES = {
    "coordinates": partial(szmod.minimize, lr=0.5, steps=4),
    "three samples": partial(szmod.minimize, lr=0.5, steps=4, data=np.arange(9.0), batch_size=2),
    "random": partial(szmod.minimize, lr=0.5, steps=4, directions=szmod.Random(4)),
    "no lr": partial(szmod.minimize, steps=3),
    "front": lambda fn, x0, **options: szmod.pareto_front(
        fn, bounds=(x0 - 2, x0 + 2), max_evals=100 + 2 * len(x0), **options
    ),
}


@parametrize_size
@parametrize_array_type
@pytest.mark.parametrize("central", [False, True])
def test_jacobian_of_aliasing_function_is_accurate(central, convert, size):
    x, fn = np.linspace(-1, 2, size), AliasingObjective(evaluate_shifted)
    actual = szmod.jacobian(fn, convert(x), vectorized=True, central=central)
    fn.output[:] = np.nan
    assert_close(actual, 2 * np.stack([x, x - 1]) / size, 1e-6)
    fn.assert_arguments_unchanged()


@parametrize_size
@parametrize_array_type
@pytest.mark.parametrize("name", SEARCHES)
def test_search_on_aliasing_function_matches_pure_function(name, convert, size):
    x0, fn = convert(np.linspace(-1, 2, size)), AliasingObjective(evaluate_shifted)
    actual, expected = (
        SEARCHES[name](objective, x0, vectorized=True, seed=0)
        for objective in (fn, evaluate_shifted)
    )
    fn.output[:] = np.nan
    assert are_results_equal(actual, expected)
    assert name == "front" or are_identical(vars(actual.history), vars(expected.history))
    fn.assert_arguments_unchanged()


@parametrize_array_type
def test_runs_of_aliasing_function_report_their_final_values(convert):
    x0 = convert(np.linspace(-1, 2, 15).reshape(3, 5))
    fn = AliasingObjective(evaluate_shifted)
    result = szmod.minimize(fn, x0, runs=3, lr=0.5, steps=3, vectorized=True, seed=0)
    assert_close(result.fun, evaluate_shifted(result.x), 0)
    assert_close(result.history.fun[:, 0], evaluate_shifted(x0), 0)


def test_memory_of_sweep_does_not_grow_with_chunk_count():
    script = r"""
import re, torch, szmod
def get_peak_mb():
    return int(re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1]) / 1024
initial_mb = get_peak_mb()
x = torch.ones(12_000).double()
szmod.minimize(lambda x: x[:, :2] ** 2, x, lr=0.1, steps=1, vectorized=True)
print(get_peak_mb() - initial_mb)
"""
    # All points together take 1,100 MB.
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 300
