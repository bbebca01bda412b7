"""The searches of `pareto_front` and `minimize`, for evaluations that happen elsewhere."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from szmod._api.minimize import make_result
from szmod._api.objective import check_smoothing, copy_start
from szmod._api.pareto_front import make_front, make_pareto_solver
from szmod._api.results import Front, Result
from szmod._core.arrays import Floats, Indices, to_real_tensor
from szmod._core.bounds import parse_bounds
from szmod._core.config import RunConfig, StepConfig
from szmod._core.status import Status
from szmod._core.validation import check_argument, check_bool, check_integer, format_value
from szmod._runtime.checkpoint import Checkpoint, open_checkpoint
from szmod._runtime.driver import Driver
from szmod._runtime.journal import Batch
from szmod._runtime.storage import check_writable_path
from szmod._solvers.quasi_newton import QuasiNewtonSolver
from szmod_ext import MAX_OBJECTIVES

MAX_ASKED_ELEMENTS = 2**24


class AskTell:
    """Hands out points, and takes their values in any order.

    It searches for a front, or with `x0` for one stationary point. For the same seed, the result
    is that of `pareto_front` or of `minimize` without `lr`.

    Args:
        x0: The start of a search for one point; None searches for a front.
        bounds: `(low, high)`. A front needs finite ones, at least one an array of x's shape.
        max_evals: A limit on evaluations; required for a front.
        n_points: The maximum number of points in a front.
        preference: A weight for each objective, with `x0`, as in `minimize`.
        checkpoint: A file that holds every `tell` when it returns. Any number of processes may
            share it.
        smoothing: The finite-difference step size. By default it suits the measured noise.
        seed: Fixes all randomness. By default it is random, and kept in the result.

    Raises:
        TypeError, ValueError: An argument or the checkpoint is invalid.

    Example:
        >>> import szmod
        >>> search = szmod.AskTell([3.0, -2.0], seed=0)
        >>> while not search.done:
        ...     ids, points = search.ask()
        ...     search.tell(ids, ((points - 1) ** 2).sum(1))
        >>> search.result().x.round(3)
        array([1., 1.])
    """

    def __init__(
        self,
        x0: Any = None,
        *,
        bounds: Any = None,
        max_evals: int | None = None,
        n_points: int = 100,
        preference: Any = None,
        checkpoint: str | PathLike[str] | None = None,
        smoothing: float | None = None,
        seed: int | None = None,
    ) -> None:
        if x0 is None and preference is not None:
            raise ValueError(f"preference={format_value(preference)} needs x0, got None")
        self._path = None if checkpoint is None else check_writable_path("checkpoint", checkpoint)
        self._lock = nullcontext() if self._path is None else FileLock(f"{self._path}.lock")
        self._next_id, self._is_front = 0, x0 is None  # all lower ids have been handed out
        solver: Any
        with self._lock:
            file, seed = open_checkpoint(checkpoint, seed)
            if x0 is None:
                solver, self._spec = make_pareto_solver(
                    bounds, n_points, smoothing, max_evals, seed
                )
            else:
                x, self._spec = copy_start("x0", x0, box := parse_bounds(bounds))
                step = StepConfig(None, None, None, False, "sgd")
                limit = None if max_evals is None else check_integer("max_evals", max_evals, 1)
                config = RunConfig(step, box, check_smoothing(smoothing), seed, limit)
                solver = QuasiNewtonSolver(config, x, preference)
            convert: Any = make_front if x0 is None else make_result
            self._driver = Driver(solver, partial(convert, solver, self._spec), file)
            self._journal: Any = self._driver.journal
            self._load()

    @property
    def done(self) -> bool:
        """Whether the search has ended."""
        with self._lock_batch() as batch:
            return batch is None

    def ask(self, count: int | None = None, *, again: bool = False) -> tuple[Indices, Any]:
        """Get points to evaluate. There are none while the search waits for values.

        Args:
            count: The maximum number of points; by default, all that are ready.
            again: Whether to include pending points that this object has handed out before.

        Returns:
            The ids, and the points with a leading axis.

        Raises:
            TypeError, ValueError: An argument is invalid.
        """
        spec, again, size = self._spec, check_bool("again", again), math.prod(self._spec.shape)
        max_count = MAX_ASKED_ELEMENTS // size
        if count is not None:
            max_count = min(max_count, check_integer("count", count, 1))
        with self._lock_batch() as batch:
            rows = np.flatnonzero(~batch.is_completed) if batch else np.empty(0, np.int64)
            if batch and not again:
                rows = rows[rows.searchsorted(self._next_id - batch.first_id) :]
            if batch is None or not len(rows := rows[:max_count]):
                return rows, spec.make_points(np.empty((0, size)))
            ranges = np.split(rows, 1 + np.flatnonzero(np.diff(rows) > 1))
            points = np.concatenate([batch.points[part[0] : part[-1] + 1] for part in ranges])
            self._next_id = max(self._next_id, batch.first_id + int(rows[-1]) + 1)
            return batch.first_id + rows, spec.make_points(points)

    def tell(self, ids: Any, values: Any, constraints: Any = None) -> None:
        """Report evaluations. An invalid call changes nothing.

        Args:
            ids: One id from `ask`, or several.
            values: The objectives: one row, or a row for each id. NaN reports a failure.
            constraints: In the same form, numbers that are not above zero at a feasible point.

        Raises:
            TypeError, ValueError: An id is not pending, or the rows have a wrong shape.
            NonFiniteError: All first evaluations of the search have failed.
        """
        ids = _check_ids(ids)
        if constraints is not None:
            check_argument(self._is_front, "constraints need x0=None", constraints)
        objectives = _parse_table("values", values, ids)
        limits = None if constraints is None else _parse_table("constraints", constraints, ids)
        if not ids.size:
            return
        with self._lock_batch() as batch:
            first_id, is_completed = (batch.first_id, batch.is_completed) if batch else (0, ())
            rows = [i - first_id for i in ids.ravel().tolist()]
            for row in rows:
                if not 0 <= row < len(is_completed) or is_completed[row]:
                    raise ValueError(f"id {first_id + row} is not pending")
            check_argument(len(set(rows)) == len(rows), "ids must not repeat", ids.tolist())
            self._journal.submit(rows, objectives, limits)
            try:
                if np.all(is_completed):
                    self._advance()
            finally:
                self._record_state()

    def result(self) -> Front | Result:
        """Get the result so far. It does not change the search.

        Returns:
            A `Front`, or with `x0` a `Result`.
        """
        with self._lock_batch() as batch:
            message = f"{self._journal.counter.count} evaluations so far" if batch else None
            return self._driver.make_result(self._driver, self._status, message)

    def _advance(self) -> None:
        """Run the driver up to its next request."""
        self._status = Status.RUNNING
        try:
            next(self._driver.generate_requests())
        except StopIteration as stop:
            self._status = stop.value

    def _load(self) -> None:
        is_stored = self._driver.resume()
        stored_batch = self._journal.batch
        self._advance()
        # The points must be on disk before they are handed out.
        self._record_state(not is_stored or self._journal.batch is not stored_batch)

    def _record_state(self, needs_save: bool = True) -> None:
        if needs_save:
            self._driver.save()
        self._file_stamp = self._read_file_stamp()

    @contextmanager
    def _lock_batch(self) -> Iterator[Batch | None]:
        """The pending batch, with all that other processes have told, and with the file locked."""
        with self._lock:
            if self._read_file_stamp() not in (None, self._file_stamp):
                self._driver.checkpoint = Checkpoint(self._path)
                self._load()
            batch = self._journal.batch
            if self._status is Status.RUNNING and (batch is None or batch.is_completed.all()):
                self._advance()  # an exception interrupted it
            yield self._journal.batch if self._status is Status.RUNNING else None

    def _read_file_stamp(self) -> tuple[int, int, int] | None:
        """It differs after each save, as a save replaces the file."""
        if self._path is None or not self._path.exists():
            return None
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size


def _check_ids(ids: Any) -> Indices:
    with suppress(TypeError, ValueError):
        if (array := np.asarray(ids)).ndim <= 1 and (array.dtype.kind in "iu" or not array.size):
            return array
    raise TypeError(f"ids must be integers from ask(), got {format_value(ids)}")


def _parse_table(name: str, values: Any, ids: Indices) -> Floats:
    if ids.ndim and isinstance(values, list | tuple):
        values = _expand_failures(values)
    table = to_real_tensor(name, values)
    shape, width = table.shape, math.prod(table.shape[ids.ndim :])
    fits = len(shape) <= ids.ndim + 1 and (1 <= width <= MAX_OBJECTIVES or not ids.size)
    expected = f"a row for each of the {ids.size} ids" if ids.ndim else "one row for one id"
    requirement = f"{name} must hold {expected}, of 1 to {MAX_OBJECTIVES} numbers"
    check_argument(fits and shape[: ids.ndim] == ids.shape, requirement, shape)
    return table.to("cpu", torch.float64).numpy().reshape(ids.size, width)


def _expand_failures(rows: Any) -> list[Any]:
    """A failed simulation may give a single NaN, whatever the others' width."""
    failed = [isinstance(row, float | np.floating) and not math.isfinite(row) for row in rows]
    if all(failed) or not any(failed):
        return list(rows)
    nan_row = np.full(np.shape(rows[failed.index(False)]), np.nan)
    return [nan_row if failure else row for row, failure in zip(rows, failed, strict=True)]
