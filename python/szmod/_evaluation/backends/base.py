"""The interface of backends, and what they do unless they have a faster way."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar

from szmod._core.counter import EvaluationCounter
from szmod._core.function import Function
from szmod._core.requests import Evaluations, ProbeRequest, Request, ValueRequest, Values
from szmod._core.status import Backend
from szmod._core.validation import format_value
from szmod._evaluation.autograd import compute_exact_jacobian, track_gradients
from szmod._evaluation.dispatcher import TaskDispatcher
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._evaluation.losses import LossParser


class EvaluationBackend(ABC):
    kind: ClassVar[Backend]

    def __init__(
        self, function: Function, counter: EvaluationCounter, executor: Any, shard: tuple[int, int]
    ) -> None:
        """With `shard=(i, n)`, the backend need only evaluate probes 1 + i, 1 + i + n, ..."""
        self.function, self.counter, self.executor, self.shard = function, counter, executor, shard
        self.parser = LossParser("fn" if function.spec else "the closure", counter)

    @cached_property
    def dispatcher(self) -> TaskDispatcher:
        return TaskDispatcher(self.function, self.executor)

    @abstractmethod
    def bind(self, request: Request) -> Callable[[], object]:
        """A function that returns the losses at the variables' current values."""

    @abstractmethod
    def evaluate_probes(self, request: ProbeRequest, guard: SideEffectGuard) -> Evaluations: ...

    def evaluate_value(self, request: ValueRequest, guard: SideEffectGuard) -> Values:
        variables = request.variables
        with track_gradients(variables) if request.with_jacobian else nullcontext():
            losses = self.parser.parse_losses(self.observe(self.bind(request), request, guard))
            if not request.with_jacobian:
                return losses.detach().clone(), None
            if not losses.requires_grad:
                raise ValueError(
                    "directions=Autograd() needs losses that torch can differentiate, "
                    f"but {self.parser.name} returned {format_value(losses)}"
                )
            return losses.detach().double(), compute_exact_jacobian(losses, variables)

    def observe[T](self, call: Callable[[], T], request: Request, guard: SideEffectGuard) -> T:
        """Make the base call under the guards."""

        def count_and_call() -> T:
            self.counter.add_evaluations(1)
            return call()

        if self.function.spec is None and isinstance(request, ProbeRequest):
            guard.variables.begin(request.variables, guard.trace_next_call)
        roots = request.variables.parameter_tensors
        return guard.observe(count_and_call, roots, request.sample, request.key)
