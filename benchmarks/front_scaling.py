"""Scaling of time and memory with each size, speedup from a second worker, and metric timings."""

import multiprocessing
import tempfile
import time
import timeit
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import moocore
import numpy as np
from front_problems import get_benchmark_problem
from pymoo.indicators.hv import HV
from pymoo.indicators.igd_plus import IGDPlus

import szmod

LARGE_DIMENSION = 10_000
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def _run_large_problem():
    problem, start_time = get_benchmark_problem("ZDT1", LARGE_DIMENSION), time.process_time()
    bounds = problem.low, problem.high
    front = szmod.pareto_front(
        problem.fn, bounds=bounds, max_evals=100 * LARGE_DIMENSION, vectorized=True, seed=0
    )
    # Unlike ru_maxrss, this does not start from the parent's size.
    kilobytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return (
        f"ZDT1, d = {LARGE_DIMENSION:,}, {front.nfev:,} evaluations: "
        f"IGD+ {szmod.metrics.igd_plus(front, problem.front):.2g}, "
        f"{time.process_time() - start_time:.0f} s, peak memory {kilobytes * 1024 / 1e9:.2f} GB"
    )


def measure_memory():
    with ProcessPoolExecutor(1, SPAWN_CONTEXT) as pool:
        return pool.submit(_run_large_problem).result()


def _evaluate_with_busy_wait(x):
    deadline = time.process_time() + 0.01
    while time.process_time() < deadline:
        pass
    return [x @ x, (x - 1) @ (x - 1)]


def measure_worker_speedup():
    def time_search(executor):
        start_time, bounds = time.perf_counter(), (np.full(30, -2.0), 2)
        szmod.pareto_front(
            _evaluate_with_busy_wait, bounds=bounds, max_evals=1000, executor=executor, seed=0
        )
        return time.perf_counter() - start_time

    serial_seconds = time_search(None)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        parallel_seconds = time_search(pool)
    return (
        f"1,000 evaluations of 10 ms, d = 30: {serial_seconds:.2f} s with no executor, "
        f"{parallel_seconds:.2f} s on two processes, "
        f"{serial_seconds / parallel_seconds:.2f} times as fast"
    )


class _TimedQuadratics:
    """Quadratics with centers on the first axis. Counts its evaluations and their CPU time."""

    def __init__(self):
        self.objective_count, self.evaluations, self.seconds = 2, 0, 0.0

    def __call__(self, x):
        start_time = time.process_time()
        mean_square = np.einsum("ij,ij->i", x, x) / x.shape[1]
        values = (
            np.square(x[:, :1] - np.linspace(0, 1, self.objective_count)) + mean_square[:, None]
        )
        self.evaluations += len(x)
        self.seconds += time.process_time() - start_time
        return values


def _run_pareto_front(fn, d=30, objective_count=2, constraint_count=0, max_evals=20_000, **options):
    fn.objective_count, columns = objective_count, np.arange(constraint_count) % d
    szmod.pareto_front(
        fn, bounds=(np.full(d, -2.0), 2), max_evals=max_evals, vectorized=True, seed=0,
        constraints=(lambda x: x[:, columns] - 0.7) if constraint_count else None, **options,
    )  # fmt: skip


def _run_checkpointed_pareto_front(fn, d):
    with tempfile.TemporaryDirectory() as directory:
        _run_pareto_front(fn, d, checkpoint=Path(directory, "run"))


def _run_minimize(fn, d=300, objective_count=2):
    fn.objective_count = objective_count
    szmod.minimize(fn, np.linspace(2, 1, d), steps=3, vectorized=True, seed=0)


def _run_ask_tell(fn, d):
    search = szmod.AskTell(bounds=(np.full(d, -2.0), 2), max_evals=d + 500, seed=0)
    while not search.done:
        ids, points = search.ask(1)
        search.tell(ids, fn(points))


SCALING_CASES = {
    "`pareto_front`, d": (10_000, lambda fn, n: _run_pareto_front(fn, d=n)),
    "`pareto_front`, M": (2, lambda fn, n: _run_pareto_front(fn, objective_count=n)),
    "`pareto_front`, `max_evals`": (100_000, lambda fn, n: _run_pareto_front(fn, max_evals=n)),
    "`pareto_front`, `n_points`": (200, lambda fn, n: _run_pareto_front(fn, n_points=n)),
    "`pareto_front`, constraints": (
        100,
        lambda fn, n: _run_pareto_front(fn, d=300, constraint_count=n),
    ),
    "`pareto_front` with a checkpoint, d": (1000, _run_checkpointed_pareto_front),
    "`minimize`, d": (2000, _run_minimize),
    "`minimize`, M": (100, lambda fn, n: _run_minimize(fn, objective_count=n)),
    "`AskTell` point by point, d": (1000, _run_ask_tell),
}


def measure_scaling():
    def measure_search(search, size):
        fn, start_time = _TimedQuadratics(), time.process_time()
        search(fn, size)
        overhead_seconds = (time.process_time() - start_time - fn.seconds) / fn.evaluations
        tracemalloc.start()
        search(fn, size)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{size:,}", f"{1e6 * overhead_seconds:.1f}", f"{peak_bytes / 1e6:.1f}"

    _run_pareto_front(_TimedQuadratics(), max_evals=1000)
    lines = ["| what grows | size | own µs an evaluation | peak MB |", "|---|---|---|---|"]
    for name, (size, search) in SCALING_CASES.items():
        pairs = zip(measure_search(search, size), measure_search(search, 10 * size), strict=True)
        lines.append(f"| {name} | " + " | ".join(map(" to ".join, pairs)) + " |")
    return "\n".join(lines)


def measure_metrics():
    def format_rows(point_count):
        front, reference_front = (
            moocore.generate_ndset(n, 3, "sphere", seed=0) for n in (point_count, 1000)
        )
        reference_point = np.full(3, 1.1)
        calls = {
            "hypervolume": (
                lambda: szmod.metrics.hypervolume(front, reference_point),
                lambda: moocore.hypervolume(front, ref=reference_point),
                lambda: HV(ref_point=reference_point)(front),
            ),
            "igd_plus": (
                lambda: szmod.metrics.igd_plus(front, reference_front),
                lambda: moocore.igd_plus(front, ref=reference_front),
                lambda: IGDPlus(reference_front)(front),
            ),
        }
        for name, implementations in calls.items():
            times = (
                f"{1e6 * min(timeit.repeat(call, number=1, repeat=9)):,.0f}"
                for call in implementations
            )
            yield f"| `{name}` | {point_count:,} | {' | '.join(times)} |"

    header = ["| µs, M = 3 | points | szmod | moocore | pymoo |", "|---|---|---|---|---|"]
    return "\n".join(
        [*header, *sorted([*format_rows(100), *format_rows(1000)], key=lambda s: s[:5])]
    )


CHECKS = {
    "memory": measure_memory,
    "workers": measure_worker_speedup,
    "growth": measure_scaling,
    "metrics": measure_metrics,
}
