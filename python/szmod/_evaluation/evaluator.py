"""The evaluator: a backend, and the guards that it runs under."""

from typing import Any

import numpy as np
import torch

from szmod._core.counter import EvaluationCounter
from szmod._core.function import Function
from szmod._core.requests import (
    CoordinateProbes,
    PointRequest,
    ProbePoints,
    ProbeRequest,
    ValueRequest,
)
from szmod._core.variables import ParameterSpec, Variables
from szmod._evaluation.backends.base import EvaluationBackend
from szmod._evaluation.backends.batched import BatchedBackend
from szmod._evaluation.backends.executor import ExecutorBackend
from szmod._evaluation.backends.sequential import SequentialBackend
from szmod._evaluation.guards.side_effects import SideEffectGuard


def make_backend(
    function: Function, counter: Any = None, executor: Any = None, shard: tuple[int, int] = (0, 1)
) -> EvaluationBackend:
    backend_type: Any = BatchedBackend if function.vectorized else SequentialBackend
    if native := function.native:
        backend_type = native.backend_type or (BatchedBackend if function.spec else backend_type)
    backend_type = backend_type if executor is None else ExecutorBackend
    return backend_type(function, counter or EvaluationCounter(), executor, shard)


class Evaluator:
    def __init__(self, backend: EvaluationBackend, guard: SideEffectGuard | None = None) -> None:
        self.backend, self.guard = backend, guard or SideEffectGuard()
        self._scratch: Variables | None = None

    def evaluate(self, request: ProbeRequest | ValueRequest | PointRequest) -> Any:
        if isinstance(request, PointRequest):
            return self._evaluate_points(request)
        result: Any = None
        try:
            if isinstance(request, ProbeRequest):
                result = self.backend.evaluate_probes(request, self.guard)
            else:
                result = self.backend.evaluate_value(request, self.guard)
        finally:
            self.guard.end(result is not None)
        return result

    def _evaluate_points(self, request: PointRequest) -> None:
        """Native code takes a whole sweep at once, and computes only what each probe changes."""
        points, backend, spec = request.points, self.backend, self.backend.function.spec
        is_native = backend.function.native and not backend.executor
        if not (spec and is_native and isinstance(points, ProbePoints)) or request.is_partial:
            return backend.dispatcher.evaluate(request)
        host: Any = points.probes
        if self._scratch is None:
            x = torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
            self._scratch = Variables([ParameterSpec(x, "x")])
        self._scratch.tensors[0].copy_(points.x)
        indices = None if host.indices is None else host.indices.to(spec.device)
        probes = CoordinateProbes(host.stencil.to(spec.device), indices, host.indices)
        try:
            result = self.evaluate(ProbeRequest(self._scratch, lambda _: probes, (), request.key))
        finally:
            self.guard.finish(False)
        values = result.values.to("cpu", torch.float64).numpy()
        if np.isfinite(values[0]).all():
            request.on_results(slice(len(values)), values, None, result.are_differences)
        else:  # there are no differences from a failure, so the probes are left for plain calls
            request.on_results(slice(1), values[:1], None)
