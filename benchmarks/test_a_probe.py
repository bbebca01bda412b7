"""Row A: one probe of a fast black-box function."""

import numpy as np
import pytest
import torch

import szmod

SIZE = 1000
pytestmark = pytest.mark.usefixtures("cpu_only")


@pytest.mark.parametrize("implementation", ["szmod", "torchzero", "(bare call)"])
def test_closure(register_benchmark, implementation):
    x = torch.nn.Parameter(torch.linspace(-1, 1, SIZE))

    # One objective, since torchzero supports only one.
    def closure(backward=False):
        return x.square().sum()

    if implementation == "szmod":
        optimizer = szmod.SZMOD([x], lr=1e-3)
    elif implementation == "torchzero":
        tz = pytest.importorskip("torchzero")
        optimizer = tz.Optimizer([x], tz.m.FDM(formula="forward"), tz.m.LR(1e-3))

    @torch.no_grad()
    def workload():
        if implementation == "(bare call)":
            for _ in range(SIZE + 1):
                closure()
        else:
            optimizer.step(closure)

    register_benchmark(
        "A", "probe of a torch closure", implementation, workload, unit_count=SIZE + 1, target=3
    )


@pytest.mark.parametrize("implementation", ["szmod", "SciPy", "(bare call)"])
def test_numpy_function(register_benchmark, implementation):
    from scipy.optimize._numdiff import approx_derivative

    x, ones = np.linspace(-1, 1, SIZE), np.ones(SIZE)

    def fn(x):
        return np.array([x @ x, x @ ones])

    workload = {
        "szmod": lambda: szmod.jacobian(fn, x),
        "SciPy": lambda: approx_derivative(fn, x, method="2-point"),
        "(bare call)": lambda: [fn(x) for _ in range(SIZE + 1)],
    }[implementation]
    register_benchmark(
        "A", "probe of a NumPy function", implementation, workload, unit_count=SIZE + 1, target=2.5
    )
