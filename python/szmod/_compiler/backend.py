"""The backend that records each sweep's base call, and evaluates its probes from that tape.

Recording every time keeps results current: whatever the objective captured or sampled is on the
tape as it was in this call.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from szmod._compiler.tracing.recorder import record_tape
from szmod._compiler.tracing.tape import Tape
from szmod._core.requests import (
    CoordinateProbes,
    Evaluations,
    ProbeRequest,
    Request,
)
from szmod._core.status import Backend
from szmod._core.variables import Variables
from szmod._evaluation.backends.sequential import SequentialBackend
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._evaluation.losses import get_output_eps
from szmod._torch_compat import copy_tensors


class CompiledBackend(SequentialBackend):
    """A random direction changes everything, so its probes are plain calls."""

    kind = Backend.COMPILED

    def bind(self, request: Request) -> Callable[[], object]:
        return lambda: self._prepare_call(request)[0]()

    def _prepare_call(self, request: Request) -> tuple[Callable[[], Any], list[Tensor]]:
        """A call of the objective, and the tensors that hold the variables in it."""
        compiled: Any = self.function.fn
        tensors = request.variables.parameter_tensors
        points = [tensors[0].clone()] if self.function.spec else []
        return lambda: compiled.point_fn(*points, *request.sample), points or tensors

    def evaluate_probes(self, request: ProbeRequest, guard: SideEffectGuard) -> Evaluations:
        if request.is_random:
            return super().evaluate_probes(request, guard)
        variables, programs = request.variables, self.function.fn.programs  # type: ignore[attr-defined]

        def trace(with_source_lines: bool = False) -> tuple[Tape, Any]:
            return record_tape(*self._prepare_call(request), None, with_source_lines)

        if self.function.spec:
            # The tape shows all that the dtype tracker would, apart from private generators.
            guard.trace_next_call &= programs.may_use_rng
        tape, result = self.observe(trace, request, guard)
        base = self.parser.parse_losses(result).clone()
        guard.variables.undo_writes()
        precision = guard.get_precision(variables, get_output_eps(result))
        input_eps = max(precision.inputs, tape.get_max_eps())
        probes = request.make_probes(precision._replace(inputs=input_eps))
        assert isinstance(probes, CoordinateProbes)
        values = probes.stencil.new_full((probes.count, len(base)), math.nan)
        values[0].copy_(base, non_blocking=base.is_cpu)
        if not request.synchronize or all(map(math.isfinite, base.tolist())):
            self.count_shard(probes)
            names = [parameter.name for parameter in variables.parameters]
            program = programs.get_program(
                tape, names, lambda: _trace_perturbed(trace, variables, probes, guard)
            )
            differences = program.compute_differences(
                tape, variables.tensors, probes.stencil, probes.indices, probes.host_indices,
                request.synchronize,
            )  # fmt: skip
            values[1:].view(differences.shape).copy_(differences)
        return Evaluations(values, are_differences=True)


def _trace_perturbed(
    trace: Callable[[bool], tuple[Tape, Any]],
    variables: Variables,
    probes: CoordinateProbes,
    guard: SideEffectGuard,
) -> Tape:
    """With all the probed variables perturbed at once, which exposes any hidden read of them."""
    if reset := guard.make_reset():
        reset()
    guard.variables.save(variables)
    perturbed = torch.cat([flat.double() for flat in variables.tensors])
    perturbed[slice(None) if probes.indices is None else probes.indices] = probes.stencil[1]
    try:
        copy_tensors(variables.tensors, variables.split(perturbed))
        variables.copy_to_parameters()
        return trace(True)[0]
    finally:
        guard.variables.restore()
