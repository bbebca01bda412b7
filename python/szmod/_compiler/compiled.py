"""szmod.compile."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._compiler.backend import CompiledBackend
from szmod._compiler.codegen.plan import MAX_FUSED_OBJECTIVES
from szmod._compiler.errors import CompileError
from szmod._compiler.runtime.program_cache import ProgramCache
from szmod._compiler.runtime.replay import Replay
from szmod._compiler.tracing.recorder import record_tape
from szmod._compiler.tracing.tape import Tape
from szmod._core.bounds import Bounds
from szmod._core.function import FusedKernel, FusedObjective, FusedProblem
from szmod._core.validation import check_callable
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._evaluation.losses import LossParser


class Compiled(FusedObjective):
    """A function whose coordinate probes recompute only what they change."""

    backend_type = CompiledBackend

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = self.point_fn = fn
        self.programs = ProgramCache()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.fn,)

    def explain(self) -> str:
        """For the latest use: what a probe of each tensor costs, and where it becomes dense."""
        if self.programs.latest is None:
            return "not compiled yet: that happens at its first sweep over coordinates"
        program, names = self.programs.latest
        return program.explain(names)

    def adapt_signature(self, vectorized: bool, as_numpy: bool) -> "Compiled":
        if not vectorized and not as_numpy:
            return self
        adapter = Compiled(functools.partial(_call_with_tensors, self.fn) if as_numpy else self.fn)
        if vectorized:
            adapter.point_fn = functools.partial(_call_with_one_point, adapter.fn)
        adapter.programs = self.programs
        return adapter

    def make_kernel(self, problem: FusedProblem) -> FusedKernel | None:
        x, bounds, data, batch_size = problem
        # The loop holds the data in the dtype of x.
        if data is not None and data.dtype != x.dtype and not data.to(x).to(data).equal(data):
            return None

        def trace(point: Tensor, rows: slice, with_source_lines: bool) -> tuple[Tape, Any]:
            copy, batch = point.clone(), x.new_empty(0) if data is None else data[rows].clone()
            arguments = (copy,) if data is None else (copy, batch)
            return record_tape(lambda: self.point_fn(*arguments), [copy], batch, with_source_lines)

        guard = SideEffectGuard()
        guard.trace_next_call = False
        try:
            trace_start = functools.partial(trace, x, slice(batch_size), False)
            tape, result = guard.observe(trace_start, [], (), (0, 0, 0))
            # Random numbers and modules with state need Python at every sweep.
            if guard.randomness.is_active or guard.buffers.has_writes or tape.uses_rng:
                return None
        finally:
            guard.end()
        count = len(LossParser().parse_losses(result))
        has_rounding = tape.get_max_eps() > torch.finfo(x.dtype).eps
        if count > MAX_FUSED_OBJECTIVES or tape.batch_escapes or has_rounding:
            return None
        try:
            retrace = functools.partial(
                trace, _make_nearby_point(x, bounds), slice(-batch_size, None), True
            )
            program = self.programs.get_program(tape, ["x"], lambda: retrace()[0])
        except CompileError:
            return None  # the batch may be all that escapes; if not, the first sweep says so
        constants = program.pack_constants(tape)
        if constants is None:
            return None
        return FusedKernel(program.ops.run, [constants], count, tape.has_discontinuities())

    def evaluate_points(self, points: Tensor, data: Tensor | None) -> Tensor:
        x, sample = points[0].clone(), () if data is None else (data.clone(),)
        tape = record_tape(lambda: self.point_fn(x, *sample), [x])[0]
        replay = Replay(tape, tape.find_dependent_entries(0), available_ids={0})
        parts = [
            replay.evaluate_batch(*[part][: len(replay.input_ids)]).expand(len(part), -1)
            for part in points.split(replay.chunk_size)
        ]
        return torch.cat(parts).to(points.dtype)


def _make_nearby_point(x: Tensor, bounds: Bounds) -> Tensor:
    low, high = (bound.to(x) for bound in bounds.round_inward(x.dtype).to_tensors())
    step = 1e-3 * x.abs().clamp(min=1e-3)
    return torch.where(x + step <= high, x + step, (x - step).clamp(min=low))


def _call_with_tensors(fn: Callable[..., Any], *arguments: Any) -> Any:
    return fn(*_to_tensors(arguments))


def _call_with_one_point(fn: Callable[..., Any], x: Tensor, *sample: Any) -> Any:
    values = fn(x[None], *sample)
    return [value[0] for value in values] if isinstance(values, tuple | list) else values[0]


def _to_tensors(sample: Any) -> Any:
    if isinstance(sample, tuple):
        return tuple(map(_to_tensors, sample))
    return torch.tensor(sample) if isinstance(sample, np.ndarray) else sample


def compile(fn: Callable[..., Any]) -> Compiled:
    """Make the coordinate probes of a torch function recompute only what they change.

    It is traced and built at its first use. Derivatives are still finite differences, equal to
    those of `fn` up to rounding.

    Args:
        fn: `fn(x)`, `fn(x, z)`, or a closure over the parameters of an optimizer.

    Returns:
        A callable that goes wherever `fn` goes. Its `explain()` describes the latest use.

    Raises:
        TypeError: `fn` is not callable.
        CompileError: At the first use, if `fn` cannot be traced or no C++ compiler is found.

    Example:
        >>> import szmod, torch
        >>> fn = szmod.compile(lambda x: (x.square().sum(), (x - 1).square().sum()))
        >>> szmod.minimize(fn, torch.ones(100), lr=0.1).backend
        <Backend.FUSED: 'fused'>
    """
    check_callable("fn", fn)
    return fn if isinstance(fn, Compiled) else Compiled(fn)
