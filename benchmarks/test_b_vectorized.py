"""Row B: a step on a vectorized black box, and the part of it spent outside the objective."""

import time

import peers
import pytest
import torch

import szmod

pytestmark = pytest.mark.usefixtures("cpu_only")


class TimedObjective:
    def __init__(self, size):
        self.centers = torch.linspace(-1, 1, 3 * size, dtype=torch.float64).view(3, size)
        self.seconds = 0.0

    def __call__(self, x, z=None):
        start_time = time.perf_counter()
        centers = self.centers if z is None else self.centers + z.mean(0)
        values = torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / 2 - x @ centers.T
        self.seconds += time.perf_counter() - start_time
        return values


@torch.no_grad()
def run_torch_baseline(fn, x, data, steps, reuse_offsets):
    x, weights = x.clone(), torch.full((3,), 1 / 3, dtype=x.dtype)
    if reuse_offsets:
        offsets = torch.cat(
            [x.new_zeros(1, len(x)), torch.diag(torch.full_like(x, peers.SMOOTHING))]
        )

    def compute_jacobian(*sample):
        if reuse_offsets:
            points = x + offsets
        else:
            points = x.repeat(len(x) + 1, 1)
            points.diagonal(-1).add_(peers.SMOOTHING)
        values = fn(points, *sample)
        return (values[1:] - values[0]).T / peers.SMOOTHING

    rows = None if data is None else torch.randint(len(data), (steps, 3, 16))
    for step in range(steps):
        jacobians = (
            [compute_jacobian()] * 3
            if data is None
            else [compute_jacobian(z) for z in data[rows[step]]]
        )
        x, weights = peers.run_torch_step(x, weights, *jacobians)


@pytest.mark.parametrize("implementation", ["szmod", "torch, offsets", "torch, repeat"])
@pytest.mark.parametrize("overhead_only", [True, False])
@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize(("size", "steps"), [(10, 500), (100, 500), (1000, 100), (10_000, 1)])
def test_step(register_benchmark, size, steps, samples, overhead_only, implementation):
    fn, x = TimedObjective(size), torch.ones(size, dtype=torch.float64)
    data = torch.randn(50, size, dtype=torch.float64) if samples == 3 else None
    options = {
        "lr": peers.ALPHA,
        "weighting": szmod.MoDo(peers.GAMMA),
        "smoothing": peers.SMOOTHING,
    }
    options |= {} if data is None else {"data": data, "batch_size": 16}
    overhead_seconds = []

    def workload():
        fn.seconds, start_time = 0.0, time.perf_counter()
        if implementation == "szmod":
            szmod.minimize(fn, x, steps=steps, vectorized=True, **options)
        else:
            run_torch_baseline(fn, x, data, steps, implementation == "torch, offsets")
        overhead_seconds.append(time.perf_counter() - start_time - fn.seconds)

    case = f"{'outside fn' if overhead_only else 'whole step'}, d = {size}, {samples} sweep(s)"
    get_seconds = (lambda: overhead_seconds[-1]) if overhead_only else None
    register_benchmark(
        "B",
        case,
        implementation,
        workload,
        unit_count=steps,
        target=3 if overhead_only else 1,
        get_seconds=get_seconds,
    )
