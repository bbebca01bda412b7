"""A whole front as one call."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from itertools import zip_longest
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._api.objective import check_run_options, check_smoothing, make_function
from szmod._api.results import Front
from szmod._core.arrays import Floats, to_real_tensor
from szmod._core.bounds import is_pair, parse_bounds
from szmod._core.box import MAX_FINITE_BOUND, Box
from szmod._core.function import ArraySpec
from szmod._core.status import Status
from szmod._core.validation import check_argument, check_bool, check_integer, check_type
from szmod._runtime.checkpoint import open_checkpoint
from szmod._runtime.driver import Driver
from szmod._solvers.pareto.solver import ParetoSolver

MAX_VARIABLES, MAX_POINTS = 100_000, 2000


def pareto_front(
    fn: Any,
    *,
    bounds: Any = None,
    max_evals: int,
    constraints: Callable[..., Any] | None = None,
    n_points: int = 100,
    vectorized: bool = False,
    executor: Executor | None = None,
    callback: Callable[[Front], object] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
    smoothing: float | None = None,
    seed: int | None = None,
) -> Front:
    """Find points that show the whole trade-off between the objectives of `fn`.

    Args:
        fn: `fn(x)` returns the objectives, or NaN if it fails. Or a pymoo `Problem`.
        bounds: Finite `(low, high)`; at least one is an array of x's shape. `fn` and the result
            use tensors if either is a tensor, and else NumPy. A pymoo problem has its own.
        max_evals: A limit on evaluations, counting every point of a vectorized call.
        constraints: `constraints(x)` returns numbers, none above zero where x is feasible.
        n_points: The maximum number of points to return.
        vectorized: Whether both functions take x with a leading axis of points, and return a row
            for each.
        executor: Evaluates the points, as many at once as it has workers.
        callback: Gets a `Front` after each round, and returns True to stop.
        checkpoint: A file to save progress to, and to resume from if it exists.
        progress: Whether to show a bar; by default, for long runs on a terminal.
        smoothing: The finite-difference step size. By default it suits the measured noise.
        seed: Fixes all randomness. By default it is random, and kept in the result.

    Returns:
        A `Front`. An exception that ends the run, Ctrl-C included, has one as its `result`.

    Raises:
        TypeError, ValueError: An argument, what a function returns, or the checkpoint is invalid.
        NonFiniteError: The first 256 evaluations all failed, or all that `max_evals` allows.
        ImportError: moocore is missing; it comes with `szmod[fronts]`.

    Example:
        >>> import numpy as np, szmod
        >>> def fn(x):
        ...     return np.sum(x**2), np.sum((x - 1) ** 2)
        >>> bounds = np.full(3, -2.0), 2.0
        >>> front = szmod.pareto_front(fn, bounds=bounds, max_evals=1000, n_points=20, seed=0)
        >>> front.X.shape, front.F.min(0).round(2)
        ((20, 3), array([0., 0.]))
    """
    returns_constraints, vectorized = False, check_bool("vectorized", vectorized)
    if hasattr(fn, "n_obj") and hasattr(fn, "evaluate"):
        _check_pymoo_problem(fn, constraints)
        # An elementwise problem goes point by point, unless it has a parallel runner of its own.
        is_looped = type(fn.elementwise_runner).__name__ == "LoopedElementwiseEvaluation"
        returns_constraints, vectorized = fn.n_ieq_constr > 0, not (fn.elementwise and is_looped)
        bounds = (fn.xl, fn.xu) if bounds is None else bounds
        fn = partial(fn.evaluate, return_values_of=["F", "G"] if returns_constraints else ["F"])
    check_type("constraints", constraints, Callable | None, "callable")
    check_run_options(executor, callback, progress)
    file, seed = open_checkpoint(checkpoint, seed)
    solver, spec = make_pareto_solver(bounds, n_points, smoothing, max_evals, seed)
    function = make_function(fn, spec, vectorized, constraints, returns_constraints)
    driver = Driver(solver, partial(make_front, solver, spec), file, function, executor)
    return driver.run(progress, callback)


def _check_pymoo_problem(problem: Any, constraints: object) -> None:
    name = type(problem).__name__
    if constraints is not None:
        raise ValueError(f"constraints must be None for a pymoo problem; {name} gives its own as G")
    if problem.n_eq_constr:
        actual = f"{name} has n_eq_constr={problem.n_eq_constr}"
        raise ValueError(f"only inequality constraints are supported, but {actual}")
    if getattr(problem, "vars", None) or problem.vtype in (int, bool):
        raise ValueError(f"only real variables are supported, but {name} has other kinds")


def make_pareto_solver(
    bounds: Any, n_points: Any, smoothing: Any, max_evals: Any, seed: int
) -> tuple[ParetoSolver, ArraySpec]:
    n_points = check_integer("n_points", n_points, 1, MAX_POINTS)
    smoothing, max_evals = check_smoothing(smoothing), check_integer("max_evals", max_evals, 1)
    sides = bounds if is_pair(bounds) else ()
    # Views can be huge, and so can two shapes together: measure them before any is read.
    axes = zip_longest(*(getattr(side, "shape", ())[::-1] for side in sides), fillvalue=1)
    _check_size(tuple(map(max, axes))[::-1])
    requirement = "be (low, high) with at least one an array, which gives the shape of x"
    check_argument(
        (parsed := parse_bounds(bounds)).has_arrays, f"bounds must {requirement}", bounds
    )
    _check_size(shape := np.broadcast_shapes(*(side.shape for side in parsed.to_tensors())))
    tensors = [to_real_tensor("bounds", side) for side in sides if isinstance(side, Tensor)]
    template = tensors[0] if tensors else torch.empty(0, dtype=torch.float64, device="cpu")
    box = Box(parsed, shape, template.dtype)
    limit = min(box.max_value, MAX_FINITE_BOUND)
    check_argument(box.is_closed, f"bounds must be finite, and below {limit:g} in size", bounds)
    fixes_both = shape == (2,) and not len(box.movable) and box.low[0] < box.low[1]
    requirement = "be (low, high), not a pair for each variable, which would fix both"
    check_argument(not fixes_both, f"bounds must {requirement}", bounds)
    spec = ArraySpec(shape, template.dtype, template.device, not tensors)
    return ParetoSolver(box, n_points, smoothing, seed, max_evals), spec


def _check_size(shape: tuple[int, ...]) -> None:
    requirement = f"bounds must describe 1 to {MAX_VARIABLES:,} variables"
    check_argument(1 <= math.prod(shape) <= MAX_VARIABLES, requirement, torch.Size(shape))


def make_front(
    solver: ParetoSolver, spec: ArraySpec, driver: Any, status: Status, message: str | None
) -> Front:
    def convert(array: Floats) -> Any:
        return spec.to_output_type(torch.from_numpy(array.copy()))

    counter, count, history = solver.counter, solver.counter.objective_count, [*solver.history]
    with np.errstate(all="ignore"):
        archive = solver.merge_archive(*driver.journal.get_unrecorded())
    rows, values = np.empty(0, np.int64), np.empty((0, count + counter.constraint_count))
    if archive.is_feasible:
        values = archive.values[rows := archive.select_rows(solver.n_points)]
        if not history or history[-1][0] < counter.count:
            history.append([counter.count, archive.values[:, :count]])
    if has_ended := message is None and status is not Status.RUNNING:
        ending = "stopped by the callback" if status is Status.CALLBACK else "finished"
        message = f"{ending} after {counter.count} evaluations"
        if len(archive) and not archive.is_feasible:
            status, violation = Status.INFEASIBLE, archive.values[0, count:].clip(0).sum()
            message += f", with no feasible point; the least total violation was {violation:.3g}"
    return Front(
        spec.make_points(archive.get_points(rows)), convert(values[:, :count]),
        convert(values[:, count:]), counter.count, counter.failure_count,
        has_ended and len(rows) > 0, message or "running", solver.seed,
        [(nfev, convert(objectives)) for nfev, objectives in history], status, driver.backend,
        convert(solver.basis.get_step_sizes(solver.box.low).reshape(spec.shape)),
    )  # fmt: skip
