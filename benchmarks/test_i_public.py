"""Row I: the other public functions, and unusual shapes. The target is parity with a peer."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import peers
import pytest
import torch
from test_h_random import run_mezo_step
from torch import nn

import szmod

pytestmark = pytest.mark.usefixtures("cpu_only")


@pytest.mark.parametrize("implementation", ["szmod", "SciPy"])
@pytest.mark.parametrize(("size", "objective_count"), [(2, 2), (100, 1), (300, 100), (10_000, 2)])
def test_jacobian(register_benchmark, size, objective_count, implementation):
    from scipy.optimize._numdiff import approx_derivative

    x, matrix = np.linspace(-1, 1, size), np.ones((objective_count, size))

    def fn(x):
        return np.tanh(matrix @ x)

    workload = {
        "szmod": lambda: szmod.jacobian(fn, x),
        "SciPy": lambda: approx_derivative(fn, x, method="2-point"),
    }[implementation]
    register_benchmark(
        "I", f"jacobian, d = {size:,}, M = {objective_count}", implementation, workload, target=1
    )


@pytest.mark.parametrize("implementation", ["szmod", "by hand"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("size", "objective_count"), [(20, 2), (2000, 100)])
def test_vectorized_jacobian(register_benchmark, size, objective_count, dtype, implementation):
    x, matrix = (
        torch.rand(size, dtype=dtype),
        torch.randn(size, objective_count, dtype=dtype) / size,
    )

    def fn(x):
        return (x @ matrix).tanh()

    def run_baseline():
        points = x.repeat(size + 1, 1)
        points.diagonal(-1).add_(1e-3)
        values = fn(points)
        return (values[1:] - values[0]).T / 1e-3

    workload = (
        run_baseline
        if implementation == "by hand"
        else lambda: szmod.jacobian(fn, x, vectorized=True)
    )
    case = f"jacobian, vectorized, d = {size}, M = {objective_count}, {str(dtype)[6:]}"
    register_benchmark("I", case, implementation, workload, target=1)


@pytest.mark.parametrize("implementation", ["szmod", "SciPy"])
def test_jacobian_on_threads(register_benchmark, implementation):
    from scipy.optimize._numdiff import approx_derivative

    x, pool = np.linspace(-1, 1, 500), ThreadPoolExecutor(2)
    workload = {
        "szmod": lambda: szmod.jacobian(compute_two_quadratics, x, executor=pool),
        "SciPy": lambda: approx_derivative(
            compute_two_quadratics, x, method="2-point", workers=pool.map
        ),
    }[implementation]
    register_benchmark("I", "jacobian, d = 500, on two threads", implementation, workload, target=1)


def compute_two_quadratics(x):
    return np.array([x @ x, (x - 1) @ (x - 1)])


@pytest.mark.parametrize("implementation", ["szmod", "SciPy and NumPy"])
@pytest.mark.parametrize("size", [2, 30, 1000])
def test_minimize_on_numpy(register_benchmark, size, implementation):
    from scipy.optimize._numdiff import approx_derivative

    x0, steps = np.linspace(-1, 2, size), 200 if size < 1000 else 5

    def run_baseline():
        x, weights = x0, np.full(2, 0.5)
        for _ in range(steps):
            jacobian = approx_derivative(compute_two_quadratics, x, method="2-point")
            unprojected = weights - peers.GAMMA * jacobian @ (weights @ jacobian)
            weights = np.maximum(
                unprojected - ((np.sort(unprojected)[::-1].cumsum() - 1) / (1, 2)).max(), 0
            )
            x = x - peers.ALPHA * weights @ jacobian

    def run_szmod():
        szmod.minimize(compute_two_quadratics, x0, lr=peers.ALPHA, steps=steps)

    workload = run_szmod if implementation == "szmod" else run_baseline
    register_benchmark(
        "I",
        f"minimize step, NumPy, d = {size}",
        implementation,
        workload,
        unit_count=steps,
        target=1,
    )


LAYOUTS = {
    "1000 tensors of 16": lambda: [torch.randn(16) for _ in range(1000)],
    "one of 100": lambda: [torch.randn(100)],
    "transposed 1000 x 1000": lambda: [torch.randn(1000, 1000).T],
    "every other of 2 million": lambda: [torch.randn(2 * 10**6)[::2]],
    "a million in float64": lambda: [torch.randn(10**6, dtype=torch.float64)],
    "a million in float16": lambda: [torch.randn(10**6).half()],
}


@pytest.mark.parametrize("implementation", ["szmod", "MeZO"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_step(register_benchmark, layout, implementation):
    parameters = LAYOUTS[layout]()

    def compute_loss():
        return parameters[-1][:4].float().square().sum()

    optimizer = szmod.SZMOD(parameters, lr=1e-7, directions=szmod.Random(1))
    workload = (
        (lambda: run_mezo_step(parameters, compute_loss))
        if implementation == "MeZO"
        else lambda: optimizer.step(compute_loss)
    )
    register_benchmark("I", f"Random(1) step, {layout}", implementation, workload, target=1)


@pytest.mark.parametrize("implementation", ["szmod", "torchzero"])
@pytest.mark.parametrize(("tensor_count", "size"), [(1, 2), (1, 30), (300, 2)])
def test_coordinate_step(register_benchmark, tensor_count, size, implementation):
    parameters = [torch.nn.Parameter(torch.randn(size)) for _ in range(tensor_count)]

    def closure(backward=False):
        return parameters[-1].square().sum()

    if implementation == "szmod":
        optimizer = szmod.SZMOD(parameters, lr=1e-3)
    else:
        tz = pytest.importorskip("torchzero")
        optimizer = tz.Optimizer(parameters, tz.m.FDM(formula="forward"), tz.m.LR(1e-3))
    case = f"Coordinates step, {tensor_count} tensor(s) of {size}"
    register_benchmark("I", case, implementation, lambda: optimizer.step(closure), target=1)


@pytest.mark.parametrize("implementation", ["szmod", "TorchJD"])
@pytest.mark.parametrize(("width", "objective_count"), [(8, 2), (512, 3), (64, 100)])
def test_autograd_step(register_benchmark, width, objective_count, implementation):
    layers = nn.Linear(width, width), nn.Tanh(), nn.Linear(width, objective_count)
    model, inputs = nn.Sequential(*layers), torch.randn(32, width)

    def compute_losses():
        return model(inputs).square().mean(0)

    if implementation == "szmod":
        options = {"directions": szmod.Autograd(), "weighting": szmod.MGDA()}
        workload = partial(szmod.SZMOD(model.parameters(), 1e-4, **options).step, compute_losses)
    else:
        autojac = pytest.importorskip("torchjd.autojac")
        aggregator = pytest.importorskip("torchjd.aggregation").MGDA()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

        def workload():
            optimizer.zero_grad()
            autojac.backward(compute_losses())
            autojac.jac_to_grad(model.parameters(), aggregator)
            optimizer.step()

    register_benchmark(
        "I",
        f"Autograd step, width {width}, M = {objective_count}",
        implementation,
        workload,
        target=1,
    )
