"""Evaluates probes on the workers of an executor, which apply the guards themselves."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import Floats
from szmod._core.requests import (
    Evaluations,
    PointRequest,
    Precision,
    ProbePoints,
    ProbeRequest,
    Request,
    ValueRequest,
    Values,
)
from szmod._core.status import Backend
from szmod._evaluation.backends.base import EvaluationBackend
from szmod._evaluation.guards.side_effects import SideEffectGuard


class ExecutorBackend(EvaluationBackend):
    kind = Backend.EXECUTOR

    def bind(self, request: Request) -> Callable[[], object]:
        raise ValueError("directions=Autograd() needs executor=None, as graphs stay on the workers")

    def evaluate_value(self, request: ValueRequest, guard: SideEffectGuard) -> Values:
        if request.with_jacobian:
            self.bind(request)
        return self._stack(self._evaluate_base(request), request)[0], None

    def evaluate_probes(self, request: ProbeRequest, guard: SideEffectGuard) -> Evaluations:
        # Only the first sweep must wait for the base point, to learn the precision of the results.
        blocks = {} if self.dispatcher.profile else self._evaluate_base(request)
        assert self.dispatcher.profile is not None
        variables = request.variables
        probes = request.make_probes(Precision(variables.eps, self.dispatcher.profile.output_eps))
        blocks |= self._evaluate(ProbePoints(variables.tensors[0], probes), len(blocks), request)
        return Evaluations(self._stack(blocks, request))

    def _evaluate_base(self, request: Request) -> dict[int, Floats]:
        x = request.variables.tensors[0].to("cpu", torch.float64)
        return self._evaluate(x.numpy()[None], 0, request)

    def _evaluate(
        self, points: Floats | ProbePoints, first: int, request: Request
    ) -> dict[int, Floats]:
        """Blocks of values, by their first rows."""
        blocks: dict[int, Floats] = {}

        def on_results(rows: slice, objectives: Floats, constraints: None) -> None:
            blocks[rows.start] = objectives

        self.counter.add_evaluations(len(points) - first)
        rows, key = [range(first, len(points))], (request.key[0] or 0, *request.key[1:])
        self.dispatcher.evaluate(PointRequest(points, rows, key, on_results, True, request.sample))
        return blocks

    def _stack(self, blocks: dict[int, Floats], request: Request) -> Tensor:
        # A block of failures may have a single column.
        self.parser.check_objective_count(width := self.dispatcher.objective_count or 1)
        ordered = [np.broadcast_to(blocks[i], (len(blocks[i]), width)) for i in sorted(blocks)]
        return torch.from_numpy(np.concatenate(ordered)).to(request.variables.device)
