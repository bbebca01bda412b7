"""A function with some points to call it on, as one object that can be sent to a worker."""

import math
import os
import platform
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from szmod._core.arrays import Floats
from szmod._core.function import Function
from szmod._core.requests import RngKey, Sample
from szmod._evaluation.guards.buffers import BufferGuard
from szmod._evaluation.guards.precision import ProbingMode
from szmod._evaluation.guards.randomness import RandomnessGuard
from szmod._evaluation.losses import LossParser, get_output_eps

GLOBAL_GENERATORS = ("torch", "numpy", "python", "cuda:0")


class SideEffectProfile(NamedTuple):
    """What the first call showed."""

    generators: tuple[str, ...] = ()
    has_buffers: bool = False
    output_eps: float = 0.0


@dataclass
class TaskResults:
    """A block of rows for each call. A row of one NaN is a failure, whatever the others' width."""

    objectives: list[Any] = field(default_factory=list)
    constraints: list[Any] = field(default_factory=list)
    profile: SideEffectProfile = field(default_factory=SideEffectProfile)
    seconds: float = 0.0


def get_worker_id() -> tuple[str, int, int]:
    return platform.node(), os.getpid(), threading.get_ident()


@dataclass
class Task:
    function: Function
    points: Floats
    sample: Sample
    key: RngKey
    shares_rng: bool  # all points get the key's random numbers, and not those of successive steps
    profile: SideEffectProfile | None
    caller_id: tuple[str, int, int]

    def __call__(self) -> TaskResults:
        with ProbingMode():
            self.run(results := TaskResults())
        return results

    def run(self, results: TaskResults) -> None:
        """Fills `results` call by call, so that it keeps those before one that raises."""
        function, profile, start_time = self.function, self.profile, time.perf_counter()
        assert function.spec is not None
        is_guarded = profile is None or bool(profile.generators) or profile.has_buffers
        if is_guarded and (worker_id := get_worker_id()) != self.caller_id:
            # Threads share the generators and buffers, and would undo each other's guards.
            is_guarded = worker_id[:2] != self.caller_id[:2]
        is_one_call = function.vectorized and not (self.shares_rng and is_guarded)
        parsers = LossParser(), LossParser("constraints")
        copy_count = 2 if function.constraints else 1
        copies = [function.spec.make_points(self.points) for _ in range(copy_count)]
        for row in range(1 if is_one_call else len(self.points)):
            index: int | slice = row
            if function.vectorized:
                index = slice(None) if is_one_call else slice(row, row + 1)
            inputs = [copy[index] for copy in copies]
            outputs = self._call_guarded(inputs, row, results) if is_guarded else self._call(inputs)
            count = len(inputs[0]) if function.vectorized else None
            blocks = [_copy_block(*pair, count) for pair in zip(parsers, outputs, strict=False)]
            if self.profile is None:
                output_eps = get_output_eps(outputs[0])
                self.profile = results.profile = results.profile._replace(output_eps=output_eps)
            results.constraints += blocks[1:]
            results.objectives.append(blocks[0])
        results.seconds = time.perf_counter() - start_time

    def _call(self, inputs: list[Any]) -> Any:
        function = self.function
        result = function.fn(inputs[0], *self.sample)
        if function.constraints:
            return result, function.constraints(inputs[1])
        return result if function.returns_constraints else (result,)

    def _call_guarded(self, inputs: list[Any], row: int, results: TaskResults) -> Any:
        """A first call has all generators seeded, so that it need not be repeated."""
        seed, step, sweep = self.key
        key = self.key if self.shares_rng else (seed, step + row, sweep)
        seeder, detector, buffers = RandomnessGuard(), RandomnessGuard(), BufferGuard()
        seeder.used = GLOBAL_GENERATORS if self.profile is None else self.profile.generators
        try:
            seeder.begin(key)
            if self.profile is None:
                detector.begin(key)
            outputs = buffers.observe(lambda: self._call(inputs), self.sample)
            if self.profile is None:
                detector.detect_new_generators([])
                results.profile = SideEffectProfile(detector.used, buffers.is_active)
        finally:
            seeder.end()
            buffers.end()
        return outputs


def _copy_block(parser: LossParser, result: Any, row_count: int | None) -> Any:
    """One call's result as rows that own their memory. The usual types skip torch."""
    if row_count is None:
        parser.counter.objective_count = 0
        return [parser.parse_floats(result)]
    is_float64 = type(result) is np.ndarray and result.dtype == np.float64
    if is_float64 and result.shape[:-1] == (row_count,):
        return result.copy()
    matrix = parser.parse_loss_matrix(result, row_count)
    return matrix.detach().to("cpu", torch.float64, copy=True).numpy()


def stack_results(blocks: list[Any], parser: LossParser) -> Floats:
    """One matrix from a task's blocks. It has one column of NaN if no call gave more."""
    if len(blocks) == 1 and isinstance(matrix := blocks[0], np.ndarray):
        if matrix.shape[1] != 1 or np.isfinite(matrix).any():
            parser.check_objective_count(matrix.shape[1])
        return matrix
    rows = [row for block in blocks for row in block]
    widths = [len(row) if len(row) != 1 or math.isfinite(row[0]) else 0 for row in rows]
    for width in filter(None, dict.fromkeys(widths)):
        parser.check_objective_count(width)
    failure = [math.nan] * (parser.counter.objective_count or 1)
    return np.array([row if width else failure for row, width in zip(rows, widths, strict=True)])
