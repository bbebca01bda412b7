"""Time and peak memory of each interface at one size, and at ten times that size.

python benchmarks/scaling.py [WORD ...]      Only cases whose name has a WORD. Linux only.
"""

import argparse
import io
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from memory import get_peak_bytes, reset_peak_bytes

import szmod

RANDOM, BLOCK = {"directions": szmod.Random(4)}, {"directions": szmod.Coordinates(block=8)}


def square_first_two(x, z=None):
    """Has a cost independent of d, so that szmod's overhead dominates."""
    return x[..., :2] ** 2


def make_optimizer_workload(
    size=2,
    tensor_count=1,
    objective_count=2,
    dtype=torch.float32,
    stride=1,
    groups=False,
    **options,
):
    """Builds the optimizer, takes three steps, and saves and loads its state."""
    parameters = [torch.rand(size * stride, dtype=dtype)[::stride] for _ in range(tensor_count)]
    scales = torch.linspace(1, 2, objective_count)

    def workload():
        params = [{"params": [tensor]} for tensor in parameters] if groups else parameters
        optimizer = szmod.SZMOD(params, 1e-4, **options)
        for _ in range(3):
            optimizer.step(lambda: (parameters[-1][0] - scales) ** 2)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    return workload


def make_minimize_workload(size=10, fn=square_first_two, rows=None, **options):
    x = torch.rand(*[options["runs"]] if "runs" in options else [], size, dtype=torch.float64)
    data = None if rows is None else torch.randn(rows, size, dtype=torch.float64)
    return partial(szmod.minimize, fn, x, data=data, **{"lr": 1e-4, "steps": 3} | options)


def make_fused_workload(size=10, rows=50, **options):
    return make_minimize_workload(size, szmod.problems.Quadratic.random(size), rows, **options)


def compute_chain(x):
    return torch.stack([(x[1:] - x[:-1] ** 2).square().mean(), x.cos().mean()])


def make_serialization_workload(steps):
    path = Path(tempfile.mkdtemp()) / "result"
    result = make_minimize_workload(steps=steps, vectorized=True)()
    return lambda: (result.save(path), szmod.Result.load(path), result.to_csv(path))


def make_checkpoint_workload(**options):
    return lambda: make_minimize_workload(checkpoint=Path(tempfile.mkdtemp()) / "run", **options)()


def make_jacobian_workload(size, objective_count=2, **options):
    matrix = np.ones((2, objective_count))
    return partial(szmod.jacobian, lambda x: x[..., :2] ** 2 @ matrix, np.ones(size), **options)


def make_threaded_workload(size):
    return make_jacobian_workload(size, executor=ThreadPoolExecutor(2))


def make_random_input_workload(function, *shape):
    return partial(function, torch.randn(shape))


# name -> (size name, base size, exponent of the expected complexity, workload factory)
CASES = {
    "SZMOD, Random": ("d", 10**6, 1, lambda n: make_optimizer_workload(n, **RANDOM)),
    "SZMOD, Random, bfloat16, Adam": (
        "d", 10**6, 1,
        lambda n: make_optimizer_workload(n, dtype=torch.bfloat16, update="adam", **RANDOM)
    ),
    "SZMOD, Random, non-dense, bounds": (
        "d", 10**6, 1,
        lambda n: make_optimizer_workload(n, stride=2, bounds=(0, torch.ones(n)), **RANDOM)
    ),
    "SZMOD, Random, MoCo": (
        "d", 10**6, 1, lambda n: make_optimizer_workload(n, weighting=szmod.MoCo(), **RANDOM)
    ),
    "SZMOD, Random, many tensors": (
        "tensors", 1000, 1, lambda n: make_optimizer_workload(16, n, **RANDOM)
    ),
    "SZMOD, Random, many groups": (
        "groups", 100, 1,
        lambda n: make_optimizer_workload(16, n, groups=True, bounds=(0, 1), **RANDOM)
    ),
    "SZMOD, Random, many directions": (
        "count", 1000, 1, lambda n: make_optimizer_workload(100, directions=szmod.Random(n))
    ),
    "SZMOD, Random, many objectives": (
        "M", 100, 1, lambda n: make_optimizer_workload(1000, objective_count=n, **RANDOM)
    ),
    "SZMOD, a block": ("d", 10**6, 1, lambda n: make_optimizer_workload(n, **BLOCK)),
    "SZMOD, Coordinates": ("d", 3000, 1, make_optimizer_workload),
    "SZMOD, Coordinates, non-dense": ("d", 3000, 1, lambda n: make_optimizer_workload(n, stride=2)),
    "SZMOD, Coordinates, many tensors": (
        "tensors", 500, 1, lambda n: make_optimizer_workload(2, n)
    ),
    "SZMOD, Coordinates, many non-dense": (
        "tensors", 100, 1, lambda n: make_optimizer_workload(2, n, stride=2)
    ),
    "SZMOD, Coordinates, many objectives": (
        "M", 100, 1, lambda n: make_optimizer_workload(1000, objective_count=n)
    ),
    "SZMOD, MGDA": (
        "M", 100, 2,
        lambda n: make_optimizer_workload(100, objective_count=n, weighting=szmod.MGDA())
    ),
    "SZMOD, Autograd": (
        "M", 100, 1,
        lambda n: make_optimizer_workload(objective_count=n, directions=szmod.Autograd())
    ),
    "minimize": ("steps", 300, 1, lambda n: make_minimize_workload(steps=n)),
    "minimize, Random": ("d", 10**5, 1, lambda n: make_minimize_workload(n, **RANDOM)),
    "minimize, a block": (
        "d", 10**5, 1, lambda n: make_minimize_workload(n, vectorized=True, **BLOCK)
    ),
    "minimize, a callback": (
        "steps", 300, 1, lambda n: make_minimize_workload(steps=n, callback=id)
    ),
    "minimize, a checkpoint": (
        "steps", 1000, 1, lambda n: make_checkpoint_workload(steps=n, vectorized=True)
    ),
    "minimize, data": ("rows", 10**5, 1, lambda n: make_minimize_workload(rows=n, steps=30)),
    "minimize, batches": (
        "batch_size", 10**4, 1, lambda n: make_minimize_workload(rows=2 * n, batch_size=n)
    ),
    "minimize, runs": ("runs", 100, 1, lambda n: make_minimize_workload(runs=n)),
    "minimize, vectorized": ("d", 3000, 2, lambda n: make_minimize_workload(n, vectorized=True)),
    "minimize, fused": ("d", 200, 2, lambda n: make_fused_workload(n, steps=100)),
    "minimize, fused, long": ("steps", 10**5, 1, lambda n: make_fused_workload(steps=n)),
    "minimize, fused, runs": ("runs", 1000, 1, lambda n: make_fused_workload(runs=n, steps=10)),
    "minimize, compiled": (
        "d", 10**5, 1, lambda n: make_minimize_workload(n, szmod.compile(compute_chain))
    ),
    "Result: save, load, to_csv": ("steps", 1000, 1, make_serialization_workload),
    "jacobian": ("d", 2000, 2, make_jacobian_workload),
    "jacobian, an executor": ("d", 1000, 2, make_threaded_workload),
    "jacobian, vectorized": (
        "M", 100, 1, lambda n: make_jacobian_workload(1000, n, vectorized=True)
    ),
    "jacobian, compiled": (
        "d", 10**5, 1,
        lambda n: partial(szmod.jacobian, szmod.compile(compute_chain), torch.rand(n))
    ),
    "project_simplex": ("M", 10**6, 1, partial(make_random_input_workload, szmod.project_simplex)),
    "project_simplex, rows": (
        "rows", 10**5, 1, lambda n: make_random_input_workload(szmod.project_simplex, n, 3)
    ),
    "min_norm": ("d", 10**6, 1, partial(make_random_input_workload, szmod.min_norm, 3)),
    "min_norm, many objectives": (
        "M", 100, 3, lambda n: make_random_input_workload(szmod.min_norm, n, 2 * n)
    ),
}  # fmt: skip


def measure_case(name, size):
    """Returns the CPU seconds and the peak bytes beyond the input. Run it in a new process."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    make_workload = CASES[name][3]
    make_workload(10)()  # warm-up
    workload, times = make_workload(size), []
    initial_bytes = reset_peak_bytes()
    while len(times) < 2 or (len(times) < 5 and sum(times) < 1):
        start_time = time.process_time()
        workload()
        times.append(time.process_time() - start_time)
    return min(times), get_peak_bytes() - initial_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    torch.optim.SGD([torch.zeros(1)])  # triggers torch.optim's lazy imports before forking
    print("| case | size | time | at 10× | growth | the job's | memory | at 10× |")
    print("|---" * 8 + "|")
    for name in (name for name in CASES if any(word in name for word in words)):
        size_name, size, exponent, _ = CASES[name]
        results = []
        for scaled_size in (size, 10 * size):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results.append(pool.submit(measure_case, name, scaled_size).result())
        (base_seconds, base_bytes), (scaled_seconds, scaled_bytes) = results
        print(
            f"| {name} | {size_name} = {size:,} "
            f"| {base_seconds * 1e3:,.1f} ms | {scaled_seconds * 1e3:,.0f} ms "
            f"| {scaled_seconds / base_seconds:.0f}× | {10**exponent}× "
            f"| {base_bytes / 1e6:.0f} MB | {scaled_bytes / 1e6:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
