"""All guards of one objective. Each costs a probe time only if the objective needs it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from szmod._core.arrays import EPS
from szmod._core.requests import Precision, RngKey, Sample
from szmod._core.variables import Variables
from szmod._evaluation.guards.buffers import BufferGuard
from szmod._evaluation.guards.precision import DtypeTracker
from szmod._evaluation.guards.randomness import RandomnessGuard
from szmod._evaluation.guards.variables import VariableGuard


class SideEffectGuard:
    """A sweep calls `observe`, the result of `make_reset` before each further call, and `end`."""

    def __init__(self, random_sources: Sequence[str] = (), stream: int = 0) -> None:
        self.randomness = RandomnessGuard(stream)
        self.buffers = BufferGuard()
        self.variables = VariableGuard()
        self.set_random_sources(random_sources)
        self.trace_next_call, self._is_observing = True, False
        self._cast_eps = 0.0
        self._pure_key: RngKey | None = None  # of this step's latest call without side effects

    def set_random_sources(self, names: Sequence[str]) -> None:
        """The global generators that completed steps have used; part of a run's stored state."""
        self.random_sources = self.randomness.used = tuple(names)

    def observe[T](
        self, call: Callable[[], T], roots: Sequence[Tensor], sample: Sample, key: RngKey
    ) -> T:
        """Make a sweep's base call; again, if it uses a generator that was not being replayed."""
        self._is_observing = True
        if (
            key == self._pure_key and not self.trace_next_call
        ):  # calibration repeats a sweep's base call
            return call()
        while True:
            self.randomness.begin(key)
            if self.trace_next_call:
                with DtypeTracker(roots) as tracker:
                    result = self.buffers.observe(call, sample)
                self._cast_eps, generators = tracker.eps, tracker.generators
            else:
                result, generators = self.buffers.observe(call, sample), []
            self.trace_next_call = False
            if not self.randomness.detect_new_generators(generators):
                is_pure = not (self.randomness.is_active or self.buffers.is_active)
                self._pure_key = key if is_pure else None
                return result
            self.randomness.end()
            self.buffers.end()
            self.variables.undo_writes()

    def get_precision(self, variables: Variables, output_eps: float) -> Precision:
        input_eps = max(variables.eps, self._cast_eps)
        # The tracker sees neither compiled code nor an autocast block that begins later.
        if torch.is_autocast_enabled(device_type := "cpu" if variables.is_cpu else "cuda"):
            input_eps = max(input_eps, EPS[torch.get_autocast_dtype(device_type)])
        return Precision(input_eps, output_eps)

    def make_reset(self) -> Callable[[], None] | None:
        """None if the objective has no side effects."""
        candidates = (
            (self.randomness.is_active, self.randomness.replay),
            (self.buffers.is_active, self.buffers.reset),
            (self._cast_eps > EPS[torch.float32], torch.clear_autocast_cache),
            (self.variables.has_writes, self.variables.restore),
        )
        actions = [action for is_needed, action in candidates if is_needed]

        def reset() -> None:
            for action in actions:
                action()

        return reset if actions else None

    def end(self, success: bool = True) -> None:
        if self._is_observing:
            self.randomness.end()
            self.buffers.end()
            self.variables.end(success)
            torch.clear_autocast_cache()  # it may hold a cast of the last probe
            self._is_observing = False

    def finish(self, success: bool) -> None:
        """End a step: keep the side effects of one call of the objective, or of none."""
        self._pure_key = None
        self.buffers.finish(success)
        self.set_random_sources(self.randomness.used if success else self.random_sources)
