"""Every interface reproduces SciPy's finite differences combined with TorchJD's MoDo."""

import numpy as np
import pytest
import torch
from helpers import assert_close, f64
from scipy.optimize._numdiff import approx_derivative

import szmod
from szmod._core.data import BatchSampler, Data

ALPHA, GAMMA, RHO, V, STEPS, SEED = 0.05, 0.01, 0.1, 1e-4, 12, 5


def make_problem(name):
    if name == "toy":
        return szmod.problems.Toy(), f64(-3.0, -2.0), torch.randn(20, 2, dtype=torch.float64)
    size = int(name)
    data = 1 + torch.randn(50, size, dtype=torch.float64)
    return szmod.problems.Quadratic.random(size), torch.randn(size, dtype=torch.float64), data


def compute_reference_trajectory(problem, x0, samples, central, uses_adam):
    aggregation = pytest.importorskip("torchjd.aggregation")
    rule = aggregation.MoDoWeighting(GAMMA, RHO)
    x = x0.clone()
    optimizer = (torch.optim.Adam if uses_adam else torch.optim.SGD)([x], ALPHA)

    def compute_jacobian(z):
        method = "3-point" if central else "2-point"
        return torch.tensor(approx_derivative(problem, x.numpy(), method, abs_step=V, args=(z,)))

    trajectory, weights = [], None
    for step_samples in samples:
        jacobians = [compute_jacobian(z) for z in step_samples]
        previous_weights = (
            torch.full_like(jacobians[0][:, 0], 1 / len(jacobians[0]))
            if weights is None
            else weights
        )
        weights = rule(jacobians[0] @ jacobians[len(step_samples) // 2].T)
        x.grad = (weights if len(step_samples) == 3 else previous_weights) @ jacobians[-1]
        optimizer.step()
        trajectory.append(torch.cat([x, weights]))
    return torch.stack(trajectory)


def compute_optimizer_trajectory(problem, x0, samples, options, uses_backward):
    x, trajectory = x0.clone(), []
    halves = x.tensor_split(2)
    optimizer = szmod.SZMOD(halves, ALPHA, **options)
    torch_optimizer = (torch.optim.Adam if options["update"] == "adam" else torch.optim.SGD)(
        halves, ALPHA
    )
    for step_samples in samples:
        if uses_backward:
            torch_optimizer.zero_grad()
            optimizer.backward(lambda z: problem(x, z), samples=step_samples)
            torch_optimizer.step()
        else:
            optimizer.step(lambda z: problem(x, z), samples=step_samples)
        trajectory.append(torch.cat([x.cpu(), optimizer.weights]))
    return torch.stack(trajectory)


def compute_minimize_trajectory(problem, x0, data, options, path_name):
    fn = problem if path_name == "fused" else lambda *arguments: problem(*arguments)
    if path_name == "numpy":
        x0, data = x0.cpu().numpy(), None if data is None else data.cpu().numpy()
    trajectory = []
    result = szmod.minimize(
        fn, x0, data=data, batch_size=1 if data is None else 7, lr=ALPHA, steps=STEPS, seed=SEED,
        vectorized=path_name == "vectorized", **options,
        callback=lambda intermediate: trajectory.append(
            torch.cat([torch.as_tensor(v).cpu() for v in (intermediate.x, intermediate.weights)])
        ),
    )  # fmt: skip
    assert ("fused" in result.message) == (path_name == "fused")
    return torch.stack(trajectory)


@pytest.mark.parametrize("path", ["step", "backward", "sequential", "numpy", "vectorized", "fused"])
@pytest.mark.parametrize(
    ("name", "uses_three_samples", "central", "uses_adam"),
    [("10", True, False, False), ("37", True, True, True), ("3", False, False, False),
     ("toy", True, False, True), ("toy", False, True, False)],
)  # fmt: skip
def test_trajectory_matches_scipy_and_torchjd(
    device, path, name, uses_three_samples, central, uses_adam
):
    problem, x0, data = make_problem(name)
    sampler = BatchSampler(Data(data, 7, False), SEED)
    samples = [
        sum(sampler.get_samples(step), ()) if uses_three_samples else [None]
        for step in range(STEPS)
    ]
    expected = compute_reference_trajectory(problem, x0, samples, central, uses_adam)
    options = {"weighting": szmod.MoDo(GAMMA, RHO), "smoothing": V, "central": central}
    options["update"] = "adam" if uses_adam else "sgd"
    if path in ("step", "backward"):
        found = compute_optimizer_trajectory(
            problem, x0.to(device), samples, options, path == "backward"
        )
    else:
        found = compute_minimize_trajectory(
            problem, x0.to(device), data.to(device) if uses_three_samples else None, options, path
        )
    assert_close(found, expected, 1e-8)


def test_distance_from_autograd_is_linear_in_smoothing():
    problem, x0, data = make_problem("10")
    options = {
        "data": data,
        "batch_size": 16,
        "lr": ALPHA,
        "weighting": szmod.MoDo(1e-3),
        "seed": 0,
    }
    exact = szmod.minimize(problem, x0, directions=szmod.Autograd(), **options).x
    steps = np.logspace(-6, -2, 5)
    distances = [
        (szmod.minimize(problem, x0, smoothing=v, **options).x - exact).norm() for v in steps
    ]
    assert np.polyfit(np.log(steps), np.log(distances), 1)[0] == pytest.approx(1, abs=0.01)
