"""Evaluates probes with a function of many points, a bounded chunk of them at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from szmod._core.arrays import EPS, get_working_dtype
from szmod._core.requests import (
    Evaluations,
    Precision,
    ProbeRequest,
    Request,
    Sample,
)
from szmod._core.status import Backend
from szmod._evaluation.backends.base import EvaluationBackend
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._evaluation.losses import get_output_eps

# Chunks that stay in the cache are fastest, but matrix products, and GPUs, need many rows.
CHUNK_BYTES_PER_THREAD, CHUNK_ROWS, MAX_CHUNK_BYTES = 2**22, 256, 2**24
# For an objective with no side effects, this many sweeps check only the global generators.
UNGUARDED_SWEEP_COUNT = 1024
REAL_DTYPES = (torch.float32, torch.float64)  # which kernels read


class BatchedBackend(EvaluationBackend):
    kind = Backend.BATCHED

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        spec: Any = self.function.spec
        self._spec, self._precision = spec, Precision(EPS[spec.dtype], EPS[spec.dtype])
        row_bytes = math.prod(spec.shape) * spec.dtype.itemsize
        rows = max(CHUNK_ROWS, CHUNK_BYTES_PER_THREAD * torch.get_num_threads() // row_bytes)
        max_rows = max(1, MAX_CHUNK_BYTES // row_bytes)
        self._chunk_size = min(rows, max_rows) if spec.device.type == "cpu" else max_rows
        self._unguarded_sweep_count, self._has_tested_rng = 0, False

    def bind(self, request: Request) -> Callable[[], object]:
        x, parse = request.variables.parameter_tensors[0], self.parser.parse_loss_matrix
        return lambda: parse(self._call(x.reshape(1, -1).clone(), request.sample), 1)[0]

    def evaluate_probes(self, request: ProbeRequest, guard: SideEffectGuard) -> Evaluations:
        # The base point is in the first chunk, so its probes assume the previous precision.
        variables, _, sample, key, *_ = request
        x, precision, chunk_size = variables.tensors[0], self._precision, self._chunk_size
        probe_count = (probes := request.make_probes(precision)).count
        values, reset, start, size = None, None, 0, variables.size
        if checks_rng := self._unguarded_sweep_count > 0:
            guard.randomness.begin(key)
            self._unguarded_sweep_count -= 1
        else:
            points = x.new_empty(start := min(chunk_size, probe_count), size)

            def count_and_call() -> object:
                self.counter.add_evaluations(start)
                return self._call(probes.write_points(x, 0, points), sample)

            result = guard.observe(count_and_call, [points], sample, key)
            values = _store_rows(None, self._parse(result, start), 0, probe_count)
            points = x  # frees the chunk, so that the next one gets memory that is in the cache
            output_eps = max(variables.eps, get_output_eps(result))
            self._precision, reset = guard.get_precision(variables, output_eps), guard.make_reset()
            if reset and guard.randomness.is_active and not self._has_tested_rng and start > 1:
                reset()
                self._test_rng_sharing(x, sample)
            if (self._precision, self._chunk_size) != (precision, chunk_size):
                guard.end()
                return self.evaluate_probes(request, guard)
            self._unguarded_sweep_count = 0 if reset else UNGUARDED_SWEEP_COUNT
        self.counter.add_evaluations(probe_count - start)
        for first in range(start, probe_count, chunk_size):
            if reset:
                reset()
            count = min(chunk_size, probe_count - first)
            result = self._call(probes.write_points(x, first, x.new_empty(count, size)), sample)
            matrix = self._parse(result, count)
            is_whole = count == probe_count
            values = matrix if is_whole else _store_rows(values, matrix, first, probe_count)
        if checks_rng and guard.randomness.detect_new_generators([]):
            self._unguarded_sweep_count, guard.trace_next_call = 0, True
            return self.evaluate_probes(request, guard)
        assert values is not None
        return Evaluations(values)

    def _test_rng_sharing(self, x: Tensor, sample: Sample) -> None:
        """Points that get different random numbers in one call must be sent one at a time."""
        self.counter.add_evaluations(8)
        values = self._parse(self._call(x.repeat(8, 1), sample), 8)
        self._has_tested_rng = True
        if not torch.allclose(values, values[:1], rtol=16 * max(self._precision), atol=0):
            self._chunk_size = 1

    def _call(self, points: Tensor, sample: Sample) -> Any:
        shape, _, _, as_numpy = self._spec
        points = points if len(shape) == 1 else points.view(-1, *shape)
        return self.function.fn(points.numpy() if as_numpy else points, *sample)

    def _parse(self, result: Any, row_count: int) -> Tensor:
        shape, device = (row_count, self.counter.objective_count), self._spec.device
        if type(result) is not Tensor or result.shape != shape or result.dtype not in REAL_DTYPES:
            result = self.parser.parse_loss_matrix(result, row_count)
            result = result.to(get_working_dtype(result.dtype))
        if result.device != device:
            result = result.to(device, non_blocking=result.is_cpu)
        return result.contiguous()


def _store_rows(values: Tensor | None, rows: Tensor, first: int, row_count: int) -> Tensor:
    """Into one matrix: a small tensor kept for each chunk stops the heap from reusing chunks."""
    values = rows.new_empty(row_count, rows.shape[1]) if values is None else values
    values[first : first + len(rows)] = rows
    return values
