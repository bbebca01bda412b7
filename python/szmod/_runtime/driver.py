"""The driver of every solver: iterations, budget, callback, progress, checkpoint and errors."""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.counter import BudgetExhaustedError
from szmod._core.function import Function
from szmod._core.requests import EvaluationGenerator, PointRequest
from szmod._core.status import Backend, Status
from szmod._evaluation.evaluator import Evaluator, make_backend
from szmod._evaluation.guards.precision import ProbingMode
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._runtime.checkpoint import Checkpoint
from szmod._runtime.journal import Journal
from szmod._runtime.progress import ProgressBar
from szmod._solvers.base import Search, Solver


def serve_requests[T](requests: EvaluationGenerator[T], evaluate: Callable[[Any], Any]) -> T:
    """Runs a generator to its end. An evaluation's exception is raised where it was requested."""
    resume: Callable[[Any], Any] = requests.send
    result = None
    try:
        while True:
            try:
                request = resume(result)
            except StopIteration as stop:
                return stop.value
            except RuntimeError as error:
                # A generator replaces a StopIteration that passes through it.
                if isinstance(result, StopIteration) and error.__cause__ is result:
                    raise result from None
                raise
            try:
                resume, result = requests.send, evaluate(request)
            except BaseException as error:
                resume, result = requests.throw, error
    finally:
        result = None  # an exception's traceback holds this frame, which would make a cycle
        requests.close()


class Driver[R]:
    def __init__(
        self,
        solver: Solver,
        make_result: Callable[["Driver[R]", Status, str | None], R],
        checkpoint: Checkpoint | None = None,
        function: Function | None = None,
        executor: Executor | None = None,
    ) -> None:
        """`make_result` gets a message only where the solver does not know why it stopped."""
        self.journal = Journal(solver, bool(checkpoint)) if isinstance(solver, Search) else None
        self.solver, self.checkpoint = self.journal or solver, checkpoint
        self.make_result, self.guard = make_result, SideEffectGuard()
        self.backend, self.evaluator = Backend.EXTERNAL, None
        if function:  # a journal counts evaluations itself, as their results arrive
            backend = make_backend(function, None if self.journal else solver.counter, executor)
            self.backend = solver.backend or backend.kind
            self.evaluator = Evaluator(backend, self.guard)

    def resume(self) -> bool:
        """Whether there was a run to resume."""
        if stored := self.checkpoint and self.checkpoint.resume(self.solver.settings):
            self.solver.load_state_dict(stored["progress"])
            self.guard.set_random_sources(stored.get("random_sources", ()))
        return bool(stored)

    def save(self) -> None:
        if self.checkpoint:
            progress, sources = self.solver.state_dict(), self.guard.random_sources
            self.checkpoint.save({"progress": progress, "random_sources": sources})

    def generate_requests(
        self, should_stop: Callable[[bool], bool] | None = None
    ) -> EvaluationGenerator[Status]:
        """All requests of a run. `should_stop` is told whether an iteration was completed."""
        solver, status = self.solver, Status.MAX_EVALS
        with suppress(BudgetExhaustedError):
            while solver.get_status() is Status.RUNNING:
                iteration = solver.get_iteration()
                try:
                    yield from solver.iterate()
                finally:
                    self.guard.finish(has_advanced := solver.get_iteration() > iteration)
                if should_stop and should_stop(has_advanced):
                    status = Status.CALLBACK
                    break
            else:
                status = solver.get_status()
        yield from solver.finalize()
        return status

    def run(self, progress: bool | None, callback: Any = None, evaluate: Any = None) -> R:
        """A solver with requests of its own has `evaluate`, and its driver no `function`."""
        mode, bar = ProbingMode(), ProgressBar(self.solver.get_progress, progress)
        serve: Any = self.evaluator.evaluate if self.evaluator else evaluate

        def report() -> None:
            bar.update()
            if self.checkpoint and self.checkpoint.is_due():
                self.save()

        def should_stop(has_advanced: bool) -> bool:
            report()
            if callback is None or not has_advanced:
                return False
            with mode.suspend():
                return _call_callback(callback, self.make_result(self, Status.RUNNING, None))

        def serve_and_report(request: PointRequest) -> None:
            def on_results(*results: Any) -> None:  # slow evaluations are saved as they arrive
                request.on_results(*results)
                report()

            serve(request._replace(on_results=on_results))

        self.resume()
        self.save()
        try:
            with ExitStack() as stack, closing(bar), mode if self.evaluator else nullcontext():
                stack.callback(self.save)
                requests = self.generate_requests(should_stop)
                status = serve_requests(requests, serve_and_report if self.journal else serve)
        except BaseException as error:  # a save that fails must not lose the result either
            completed, _, unit = self.solver.get_progress()
            message = f"{type(error).__name__} after {completed} {unit}"
            error.result = self.make_result(self, Status.ERROR, message)  # type: ignore[attr-defined]
            error.add_note(f"{completed} {unit} were completed; this error's .result holds them")
            if isinstance(error, BrokenExecutor):
                error.add_note("with checkpoint=, the same call on a new executor resumes the run")
            raise
        return self.make_result(self, status, None)


def _call_callback(callback: Callable[[Any], object], result: object) -> bool:
    try:
        returned = callback(result)
    except StopIteration:
        return True
    # A callback that returns what it logged is not asking to stop.
    if isinstance(returned, Tensor):
        return returned.dtype == torch.bool and bool(returned)
    return isinstance(returned, bool | np.bool_) and bool(returned)
