"""IGD+ of szmod.pareto_front, NSGA-II, SMS-EMOA and weighted sums with L-BFGS-B.

    OMP_NUM_THREADS=1 python benchmarks/fronts.py

It also runs the checks of front_scaling.py.
Each finished run is stored under --results, so the command resumes where it stopped.
"""

import argparse
import json
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import moocore
import numpy as np
import scipy.optimize
from front_problems import ROWS, get_benchmark_problem
from front_scaling import CHECKS
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.core.problem import Problem
from pymoo.optimize import minimize
from pymoo.util.ref_dirs import get_reference_directions

import szmod

POINT_COUNT = 100
# The peers do not accept NaN, so a failed evaluation returns this value to them.
FAILURE_PENALTY = 1e3


class Simulator:
    """A problem's function with noise and failures. Counts its evaluations and their CPU time."""

    def __init__(self, problem, seed):
        self.problem, self.rng = problem, np.random.default_rng([seed, 1])
        self.evaluations, self.seconds = 0, 0.0

    def __call__(self, points):
        start_time, problem = time.process_time(), self.problem
        values = problem.fn(points)
        values += problem.noise * self.rng.standard_normal(values.shape)
        values[self.rng.random(len(values)) < problem.failure_rate] = np.nan
        self.evaluations += len(points)
        self.seconds += time.process_time() - start_time
        return values


def run_szmod(fn, problem, budget, seed):
    bounds = problem.low, problem.high
    return szmod.pareto_front(fn, bounds=bounds, max_evals=budget, vectorized=True, seed=seed).X


def run_pymoo(algorithm, fn, problem, budget, seed):
    class PymooProblem(Problem):
        def _evaluate(self, x, out):
            out["F"] = np.nan_to_num(fn(x), nan=FAILURE_PENALTY)

    shape = {"n_var": len(problem.low), "n_obj": problem.front.shape[1]}
    pymoo_problem = PymooProblem(**shape, xl=problem.low, xu=problem.high)
    # Real-valued offspring are rarely equal, and duplicate elimination dominates pymoo's time.
    method = algorithm(pop_size=POINT_COUNT, eliminate_duplicates=False)
    return np.atleast_2d(minimize(pymoo_problem, method, ("n_eval", budget), seed=seed).X)


def run_weighted_sums(fn, problem, budget, seed):
    """Splits the budget among about ten weight vectors, each starting from the best point so far.

    Every line search point is a candidate for the front. The step size uses the true noise level.
    """
    size, objective_count = len(problem.low), problem.front.shape[1]
    partitions = 9 if objective_count == 2 else 3
    weights = (
        get_reference_directions("das-dennis", objective_count, n_partitions=partitions) + 1e-3
    )
    step_size = max(1e-7, problem.noise**0.5)
    points = [np.random.default_rng(seed).uniform(problem.low, problem.high)]
    values = [np.nan_to_num(fn(points[0][None])[0], nan=FAILURE_PENALTY)]

    def compute_value_and_gradient(x, weight, max_evaluations):
        if fn.evaluations + size + 1 > max_evaluations:
            raise TimeoutError
        step_sizes = np.where(x + step_size > problem.high, -step_size, step_size)
        probe_values = fn(np.vstack([x, x + np.diag(step_sizes)]))
        points.append(x.copy())
        values.append(np.nan_to_num(probe_values[0], nan=FAILURE_PENALTY))
        return values[-1] @ weight, np.nan_to_num(
            (probe_values[1:] - probe_values[0]) @ weight / step_sizes
        )

    for completed_count, weight in enumerate(weights):
        max_evaluations = fn.evaluations + (budget - fn.evaluations) // (
            len(weights) - completed_count
        )
        with suppress(TimeoutError):
            scipy.optimize.minimize(
                compute_value_and_gradient, points[np.argmin(values @ weight)],
                (weight, max_evaluations), "L-BFGS-B", jac=True,
                bounds=scipy.optimize.Bounds(problem.low, problem.high),
            )  # fmt: skip
    nondominated_indices = np.flatnonzero(moocore.is_nondominated(values))
    return np.array(points)[nondominated_indices[-POINT_COUNT:]]


METHODS = {
    "szmod": run_szmod,
    "NSGA-II": partial(run_pymoo, NSGA2),
    "SMS-EMOA": partial(run_pymoo, SMSEMOA),
    "L-BFGS-B": run_weighted_sums,
}


def run_trial(method, name, size, seed):
    problem, budget = get_benchmark_problem(name, size), max(10_000, 100 * size)
    fn, start_time = Simulator(problem, seed), time.process_time()
    points = METHODS[method](fn, problem, budget, seed)
    overhead_seconds = time.process_time() - start_time - fn.seconds
    assert len(points) <= POINT_COUNT
    assert fn.evaluations <= budget
    # Score the noise-free objective values.
    score = moocore.igd_plus(problem.fn(points), ref=problem.front)
    return {"igd_plus": score, "own_us": 1e6 * overhead_seconds / fn.evaluations}


def get_result_path(options, method, name, size, seed):
    return options.results / f"{method}_{name}_{size}_{seed}.json"


def print_tables(options, rows):
    def format_cell(method, name, size, field):
        paths = [
            get_result_path(options, method, name, size, seed) for seed in range(options.seeds)
        ]
        values = [json.loads(path.read_text())[field] for path in paths if path.exists()]
        if not values:
            return ""
        text = f"{float(f'{np.median(values):.2g}'):g}"
        if method == "szmod" and field == "igd_plus":
            text += f" (worst {float(f'{max(values):.2g}'):g})"
        return text if len(values) == options.seeds else f"{text} (n = {len(values)})"

    titles = {"igd_plus": "IGD+", "own_us": "CPU time outside the objective, µs an evaluation"}
    for field, title in titles.items():
        print(f"\n{title}; median of {options.seeds} seeds, or of n\n")
        print("| problem | d |", " | ".join(options.methods), "|")
        print("|---" * (2 + len(options.methods)) + "|")
        for name, size in rows:
            cells = (format_cell(method, name, size, field) for method in options.methods)
            print(f"| {name} | {size} |", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("build/fronts"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--problems", nargs="+", choices=dict(ROWS), default=list(dict(ROWS)))
    parser.add_argument("--sizes", nargs="+", type=int, default=[size for _, size in ROWS])
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--report", action="store_true", help="only print the stored runs")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    rows = [
        (name, size) for name, size in ROWS if name in options.problems and size in options.sizes
    ]
    for seed in range(0 if options.report else options.seeds):
        for name, size in rows:
            for method in options.methods:
                if not (path := get_result_path(options, method, name, size, seed)).exists():
                    path.write_text(json.dumps(result := run_trial(method, name, size, seed)))
                    print(method, name, size, seed, result, flush=True)
    print_tables(options, rows)
    print()
    for name in options.checks:
        if not (path := options.results / f"{name}.txt").exists() and not options.report:
            path.write_text(CHECKS[name]())
        if path.exists():
            print(path.read_text())


if __name__ == "__main__":
    main()
