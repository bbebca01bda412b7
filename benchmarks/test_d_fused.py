"""Row D: a fused step on the paper's quadratic, in float64 with three batches of 16."""

import peers
import pytest
import torch

import szmod

OPTIONS = {"lr": peers.ALPHA, "weighting": szmod.MoDo(peers.GAMMA), "smoothing": peers.SMOOTHING}


@pytest.mark.parametrize("implementation", ["szmod", "JAX"])
@pytest.mark.parametrize(
    ("size", "steps", "runs", "target"),
    [(10, 20_000, 1, 5), (100, 2000, 1, 10), (1000, 20, 1, 50), (10, 50, 4096, None)],
)
def test_quadratic(register_benchmark, device, size, steps, runs, target, implementation):
    problem = szmod.problems.Quadratic.random(size)
    x = torch.randn(runs, size, dtype=torch.float64)
    data = 1 + torch.randn(50, size, dtype=torch.float64)
    if implementation == "szmod":
        problem, x, data = (
            szmod.problems.Quadratic(problem.A.to(device)),
            x.to(device),
            data.to(device),
        )

        def workload():
            szmod.minimize(problem, x, data=data, batch_size=16, steps=steps, runs=runs, **OPTIONS)
    else:
        jax = pytest.importorskip("jax")
        run = peers.make_jax_run(
            lambda x, z: b1 * (x @ matrix @ x) / 2 - b2 * (z.mean(0) @ x), 3, steps, 16
        )
        b1, b2 = jax.numpy.array([[1.0, 2, 1], [1, 3, 2]])
        matrix, x, data = (jax.numpy.asarray(t.numpy()) for t in (problem.A, x, data))

        def workload():
            jax.block_until_ready(run(x, data))

    case = f"d = {size}" + f", {runs} runs" * (runs > 1)
    register_benchmark(
        "D",
        case,
        implementation,
        workload,
        unit_count=steps * runs,
        target=target if device.type == "cpu" else 2,
    )
