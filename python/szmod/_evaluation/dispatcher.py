"""Calls a function on many points, here or on an executor, and reports results as they arrive."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from queue import SimpleQueue

from szmod._core.function import Function
from szmod._core.requests import PointRequest
from szmod._evaluation.losses import LossParser
from szmod._evaluation.tasks import (
    SideEffectProfile,
    Task,
    TaskResults,
    get_worker_id,
    stack_results,
)

# Fast calls are grouped into tasks of about this duration; slow ones each have their own.
SECONDS_PER_TASK = 0.02
MAX_TASK_BYTES, MAX_PENDING_BYTES, MAX_PENDING_TASKS = 2**20, 2**28, 4096
MIN_TASK_COUNT = 16


class TaskDispatcher:
    def __init__(self, function: Function, executor: Executor | None) -> None:
        assert function.spec is not None
        self.function, self.executor = function, executor
        self.profile: SideEffectProfile | None = None
        self._parsers = LossParser(), LossParser("constraints")
        self._caller_id, size = get_worker_id(), math.prod(function.spec.shape)
        self._max_rows = max(MAX_TASK_BYTES // (8 * size), 128 if size <= 2**14 else 1)
        self._seconds_per_call = SECONDS_PER_TASK

    @property
    def objective_count(self) -> int:
        return self._parsers[0].counter.objective_count

    def evaluate(self, request: PointRequest) -> None:
        if self.executor is not None:
            return self._evaluate_on_executor(self.executor, request)
        for first, task in self._make_tasks(request):
            try:
                task.run(results := TaskResults())
            finally:
                self._report(request, first, results)

    def _make_tasks(self, request: PointRequest) -> Iterator[tuple[int, Task]]:
        seed, step, sweep = request.key
        max_rows = self._max_rows
        if self.executor is not None:
            max_rows = min(max_rows, -(-len(request.points) // MIN_TASK_COUNT))
        for rows in request.rows:
            first = rows.start
            while first < rows.stop:
                count = min(max_rows, rows.stop - first)
                # A vectorized function's rounding may depend on its chunks, so timing must not.
                if not self.function.vectorized:
                    count = max(1, min(count, int(SECONDS_PER_TASK / self._seconds_per_call)))
                key = seed, step if request.shares_rng else step + first, sweep
                yield first, Task(
                    self.function, request.points[first : first + count], request.sample, key,
                    request.shares_rng, self.profile, self._caller_id,
                )  # fmt: skip
                first += count

    def _report(self, request: PointRequest, first: int, results: TaskResults) -> None:
        if call_count := len(results.objectives):
            self.profile = self.profile or results.profile
            seconds = results.seconds / call_count
            self._seconds_per_call = max(seconds, self._seconds_per_call / 4, 1e-9)
            objectives = stack_results(results.objectives, self._parsers[0])
            blocks = results.constraints[:call_count]
            constraints = stack_results(blocks, self._parsers[1]) if blocks else None
            request.on_results(slice(first, first + len(objectives)), objectives, constraints)

    def _evaluate_on_executor(self, executor: Executor, request: PointRequest) -> None:
        pending: dict[Future[TaskResults], tuple[int, int]] = {}
        completed: SimpleQueue[Future[TaskResults]] = SimpleQueue()
        free_bytes = MAX_PENDING_BYTES

        def collect(future: Future[TaskResults]) -> int:
            first, byte_count = pending.pop(future)
            self._report(request, first, future.result())
            return byte_count

        try:
            for first, task in self._make_tasks(request):
                byte_count = max(task.points.nbytes, MAX_PENDING_BYTES // MAX_PENDING_TASKS)
                pending[future := executor.submit(task)] = first, byte_count
                future.add_done_callback(completed.put)
                free_bytes -= byte_count
                # The first task shows what guards the others need.
                while pending and (free_bytes <= 0 or self.profile is None):
                    free_bytes += collect(completed.get())
            while pending:
                collect(completed.get())
        except BaseException as error:
            # Tasks that have started are awaited, except after Ctrl-C.
            for future in [future for future in pending if not future.cancel()]:
                if (isinstance(error, Exception) or future.done()) and not future.exception():
                    collect(future)
            raise
