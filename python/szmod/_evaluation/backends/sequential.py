"""Evaluates probes one call at a time, perturbing the variables in place."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from szmod._core.arrays import iterate_tensors
from szmod._core.requests import (
    CoordinateProbes,
    Evaluations,
    ProbeRequest,
    Probes,
    RandomProbes,
    Request,
)
from szmod._core.status import Backend
from szmod._core.variables import Variables
from szmod._evaluation.backends.base import EvaluationBackend
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._evaluation.losses import get_output_eps
from szmod_ext import run_probe_loop


class SequentialBackend(EvaluationBackend):
    """A function of x gets a copy of it in each call, which it may keep or change."""

    kind = Backend.SEQUENTIAL

    def bind(self, request: Request) -> Callable[[], object]:
        fn, spec, sample = self.function.fn, self.function.spec, request.sample
        if spec is None:
            return partial(fn, *sample) if sample else fn
        x = request.variables.parameter_tensors[0]
        copy_x = x.detach().numpy().copy if spec.as_numpy else x.clone
        return (lambda: fn(copy_x(), *sample)) if sample else lambda: fn(copy_x())

    def evaluate_probes(self, request: ProbeRequest, guard: SideEffectGuard) -> Evaluations:
        variables, call, parser = request.variables, self.bind(request), self.parser
        result = self.observe(call, request, guard)
        # Losses stay where the objective puts them: on a GPU, reading one would wait for it.
        on_host = variables.is_cpu or all(loss.is_cpu for loss in iterate_tensors(result))
        base = parser.parse_floats(result) if on_host else parser.parse_losses(result).clone()
        guard.variables.undo_writes()
        probes = request.make_probes(guard.get_precision(variables, get_output_eps(result)))
        if isinstance(base, Tensor):
            values = base.new_full((probes.count, len(base)), math.nan, dtype=torch.float64)
            values[0] = base
        else:
            rows = np.full((probes.count, len(base)), np.nan)
            rows[0], values = base, torch.from_numpy(rows)
            if not all(map(math.isfinite, base)):
                return Evaluations(values.to(variables.device))

        shard, reset = self.count_shard(probes), guard.make_reset()
        if isinstance(probes, CoordinateProbes) and variables.is_cpu:
            # A closure's caches may depend on the versions of the parameters.
            increment = None if self.function.spec else increment_version
            run_probe_loop(
                call, parser.parse_floats, reset, increment, variables.views,
                probes.stencil, probes.indices, values, shard.start, shard.step,
            )  # fmt: skip
            return Evaluations(values)
        guard.variables.save(variables)
        try:
            for probe in _perturb_each(variables, guard.variables.origin, probes, shard, reset):
                if on_host:
                    rows[probe] = losses = parser.parse_floats(call())
                    if not all(map(math.isfinite, losses)):
                        break
                else:
                    values[probe].copy_(parser.parse_losses(call()), non_blocking=True)
        finally:
            guard.variables.restore()
        return Evaluations(values.to(variables.device, non_blocking=True))

    def count_shard(self, probes: Probes) -> range:
        """Count the probes that this process evaluates, and return their numbers."""
        shard = range(1 + self.shard[0], probes.count, self.shard[1])
        self.counter.add_evaluations(len(shard))
        return shard


def _perturb_each(
    variables: Variables,
    origin: list[Tensor],
    probes: Probes,
    shard: range,
    reset: Callable[[], None] | None,
) -> Iterator[int]:
    """Yields each probe's number while the variables hold that probe."""
    for probe in shard:
        if reset:
            reset()
        if isinstance(probes, RandomProbes):
            probes.write(probe, origin, variables.tensors)
            variables.mark_changed()
            yield probe
            continue
        assert isinstance(probes, CoordinateProbes)
        column, side = divmod(probe - 1, len(probes.stencil) - 1)
        indices = probes.host_indices
        i, flat_index = variables.locate(column if indices is None else int(indices[column]))
        element = variables.views[i][np.unravel_index(flat_index, variables.views[i].shape)]
        element.copy_(probes.stencil[1 + side, column])
        yield probe
        element.copy_(origin[i][flat_index])
