"""A whole run as one call."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from os import PathLike
from typing import Any

from torch import Tensor

from szmod._api.objective import check_run_options, check_smoothing, copy_start, make_function
from szmod._api.results import History, Result
from szmod._core.bounds import parse_bounds
from szmod._core.config import RunConfig, StepConfig
from szmod._core.data import Data
from szmod._core.directions import Directions
from szmod._core.function import ArraySpec, FusedObjective
from szmod._core.status import Status
from szmod._core.validation import Schedule, check_integer, check_schedule, format_value
from szmod._core.weighting import Weighting
from szmod._evaluation.guards.precision import ProbingMode
from szmod._runtime.checkpoint import open_checkpoint
from szmod._runtime.driver import Driver
from szmod._solvers.fused import FusedSolver, make_fused_problem
from szmod._solvers.gradient import MAX_STEPS, GradientSolver
from szmod._solvers.quasi_newton import QuasiNewtonSolver
from szmod._solvers.stepwise import StepwiseSolver


def minimize(
    fn: Callable[..., Any],
    x0: Any,
    *,
    data: Any = None,
    batch_size: int = 1,
    lr: Schedule | None = None,
    steps: int | None = None,
    max_evals: int | None = None,
    vectorized: bool = False,
    executor: Executor | None = None,
    callback: Callable[[Result], object] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
    runs: int | None = None,
    preference: Any = None,
    weighting: Weighting | None = None,
    directions: Directions | None = None,
    weight_directions: Directions | None = None,
    smoothing: float | None = None,
    central: bool = False,
    bounds: Any = None,
    update: str = "sgd",
    seed: int | None = None,
) -> Result:
    """Descend from `x0` to a point where no objective can decrease without another increasing.

    Args:
        fn: `fn(x)`, or `fn(x, z)` with z a batch of rows of `data`; returns the M objectives.
        x0: The start: a tensor; or a NumPy array or a list, and then `fn` and the result use NumPy.
        data: An array, or a tuple of arrays. Each step samples three batches, with replacement.
        batch_size: The rows in a batch. If it covers all rows, every batch is the whole data.
        lr: The learning rate, or a function of the step's number. It is required with `data`,
            `weighting`, `directions`, `weight_directions` and `update`. Without it, a line search
            chooses the steps, failed evaluations are tolerated, and the run stops at convergence.
        steps: How many steps to take; 500 unless `max_evals` is given. Without `lr` it is a limit,
            by default 2000.
        max_evals: A limit on evaluations of `fn`, counting every point of a vectorized call.
        vectorized: Whether `fn` takes x with a leading axis of points, and returns points x M.
        executor: Evaluates the points, as many at once as it has workers.
        callback: Gets a `Result` after each step, and returns True to stop.
        checkpoint: A file to save progress to, and to resume from if it exists.
        progress: Whether to show a bar; by default, for long runs on a terminal.
        runs: This many independent runs; `x0` and the results have a leading axis of them.
        preference: A weight for each objective, without `lr`. The run seeks the point where
            weight times excess over the objective's own minimum is the same for all.
        weighting: The weight rule; `Balanced()` by default.
        directions: Where derivatives are estimated; `Coordinates()` by default.
        weight_directions: Other, usually fewer, directions for the weight rule alone.
        smoothing: The finite-difference step size; by default it suits the dtype, x and the noise.
        central: Whether to probe on both sides, for twice the evaluations and less error.
        bounds: `(low, high)`, each a number, None or an array that broadcasts to x.
        update: "sgd" or "adam".
        seed: Fixes all randomness. By default it is random, and kept in the result.

    Returns:
        A `Result`. An exception that ends the run, Ctrl-C included, has one as its `result`.

    Raises:
        TypeError, ValueError: An argument, what `fn` returns, or the checkpoint is invalid.
        NonFiniteError: With `lr`, an objective or an update is NaN or infinite; without it, an
            objective at `x0` is.

    Example:
        >>> import numpy as np, szmod
        >>> def fn(x):
        ...     return np.sum(x**2), np.sum((x - 1) ** 2)
        >>> result = szmod.minimize(fn, [3.0, -2.0], preference=[1, 1], seed=0)
        >>> result.status, result.x.round(2)
        (<Status.CONVERGED: 'converged'>, array([0.5, 0.5]))
    """
    check_run_options(executor, callback, progress)
    x, spec = copy_start("x0", x0, box := parse_bounds(bounds), runs)
    function = make_function(fn, spec, vectorized)
    step = StepConfig(weighting, directions, weight_directions, central, update)
    if (batch_size := check_integer("batch_size", batch_size, 1)) != 1 and data is None:
        raise ValueError(f"batch_size={batch_size} needs data, but data is None")
    needs_lr = {"data": data, "weighting": weighting, "directions": directions}
    needs_lr |= {"weight_directions": weight_directions, "update": update if step.adam else None}
    for name, value in needs_lr.items():
        if lr is None and value is not None:
            raise ValueError(f"lr is required with {name}={format_value(value)}, got lr=None")
    if lr is not None and preference is not None:
        raise ValueError(
            f"preference needs lr=None, got lr={format_value(lr)}; with a learning rate, "
            "weighting=szmod.Static(weights) fixes a trade-off"
        )
    steps = None if steps is None else check_integer("steps", steps, 0, MAX_STEPS)
    max_evals = None if max_evals is None else check_integer("max_evals", max_evals, 1)
    rows = None if data is None else Data(data, batch_size, spec.as_numpy)
    file, seed = open_checkpoint(checkpoint, seed)
    config = RunConfig(
        step, box, check_smoothing(smoothing), seed, max_evals, steps, rows,
        0.0 if lr is None else check_schedule("lr", lr), callback is not None, runs is not None,
    )  # fmt: skip
    solver: GradientSolver | QuasiNewtonSolver
    if lr is None:
        solver = QuasiNewtonSolver(config, x, preference)
    else:
        solver = _make_gradient_solver(config, x, function.native, executor)
    driver = Driver(solver, partial(make_result, solver, spec), file, function, executor)
    return driver.run(progress, callback)


def _make_gradient_solver(
    config: RunConfig, x: Tensor, native: FusedObjective | None, executor: Executor | None
) -> GradientSolver:
    if native is None:
        config.step.check_coordinate_count(x[0].numel())
    elif executor is None and (problem := make_fused_problem(config, x)):
        with ProbingMode():
            if kernel := native.make_kernel(problem):
                return FusedSolver(config, x, native, problem, kernel)
    return StepwiseSolver(config, x, may_be_noisy=native is None)


def make_result(
    solver: GradientSolver | QuasiNewtonSolver,
    spec: ArraySpec,
    driver: Driver[Result],
    status: Status,
    message: str | None,
) -> Result:
    def convert(by_run: Tensor) -> Any:
        return spec.to_output_type(by_run if solver.config.has_run_axis else by_run[0])

    history = smoothing = None
    if status is Status.RUNNING and message is None:  # for a callback, after every step
        success, message = True, "running"
    else:
        steps, records = solver.get_history()
        history = History(spec.to_output_type(steps), *map(convert, records.permute(2, 1, 0, 3)))
        if status is not Status.ERROR and (sizes := solver.compute_step_sizes()) is not None:
            smoothing = convert(sizes)
        status, success, message = (status, False, message) if message else solver.summarize(status)
    (x, losses, weights), counter = map(convert, solver.get_point()), solver.counter
    return Result(
        x, losses, weights, counter.count, solver.get_iteration(), success, message,
        solver.config.seed, history, counter.failure_count, status, driver.backend, smoothing,
    )  # fmt: skip
