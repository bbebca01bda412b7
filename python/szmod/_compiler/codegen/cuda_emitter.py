"""Emits expressions as CUDA code, where a pack is one scalar."""

import math

from szmod._compiler.codegen.emitter import Emitter, format_reduction_lambda
from szmod._compiler.codegen.memory import MAX_REGION_SIZE, MemoryLayout
from szmod._compiler.codegen.scopes import Scope
from szmod._compiler.errors import TooLargeError
from szmod._compiler.ir.expressions import (
    SAMPLE,
    TRUE,
    Expression,
    Load,
    Loop,
    find_reachable,
    is_in_range,
)
from szmod._compiler.ir.indices import FIRST_LOOP_LEVEL, Index, Variable, compute_strides, ravel
from szmod._compiler.ir.nodes import Input

MIN_SHARED_LOOP_EXTENT, MAX_EARLY_LOADS = 16, 24
# Unrolling lets the loads of several iterations overlap, but takes compile time and registers.
MAX_UNROLLED_LINES, MAX_UNROLLED_SAMPLE_LINES = 6, 120


def is_shared_loop(variable: Variable) -> bool:
    """Whether the threads of one probe divide its loops. Those at one level are never nested."""
    return variable.level == FIRST_LOOP_LEVEL and variable.extent >= MIN_SHARED_LOOP_EXTENT


class CudaEmitter(Emitter):
    MAX_PACK_WIDTH = 1
    # The driver reserves a kernel's stack for every thread that the GPU can hold.
    MAX_TABLE_ENTRIES = 1024

    def __init__(
        self, memory: MemoryLayout, roots: list[Expression], has_lanes: bool = False
    ) -> None:
        """With `has_lanes`, the code runs on all the threads of the group `lanes`."""
        super().__init__(memory, None, roots)
        self.has_lanes = has_lanes

    def format_scalars(self, expressions: list[Expression], scope: Scope) -> str:
        scalars = ", ".join(
            f"{self.emit_value(expression, scope)}[0]" for expression in expressions
        )
        return f"Vec<T, {len(expressions)}>{{{scalars}}}"

    def emit_loads(self, scope: Scope) -> None:
        """Emits the loads that need no loop and no other value. The compiler would not move them
        ahead of a store, a division or a call, and each would then add its own latency.
        """
        loads = [load for load in find_reachable(scope.roots) if isinstance(load, Load)]
        independent = [
            load
            for load in loads
            if not load.operands
            and all(variable.level < FIRST_LOOP_LEVEL for variable in load.free_variables)
        ]
        # More would only take registers.
        for load in independent[:MAX_EARLY_LOADS]:
            self.emit_value(load, scope)

    def format_index(self, index: Index) -> str:
        return self._format_scalar_index(index, self.root)

    def _format_loop_header(self, scope: Scope, variable: Variable) -> str:
        name, line_count = variable.name, len(scope.lines)
        if variable is SAMPLE:
            count = 3 if line_count <= MAX_UNROLLED_SAMPLE_LINES else 1
            return f'_Pragma("unroll {count}") for (int row = 0; row < kMaxSamples; ++row) {{'
        pragma = '_Pragma("unroll 8") ' * (line_count <= MAX_UNROLLED_LINES and variable.extent > 8)
        first, step = "0", "1"
        if self.has_lanes and is_shared_loop(variable):
            first, step = "lanes.get_rank()", "lanes.get_size()"
        return (
            f"{pragma}for (int {name} = {first}; {name} < {variable.extent}; {name} += {step}) {{"
        )

    def _needs_multiple_accumulators(self, body: Scope, parent: Scope) -> bool:
        return False

    def _format_lane_reduction(self, loop: Loop, accumulator: str) -> tuple[str, int]:
        if not (self.has_lanes and is_shared_loop(loop.variable)):
            return accumulator, 0
        return f"reduce_lanes(lanes, {accumulator}, {format_reduction_lambda(loop.op)})", 0

    def _format_load(self, load: Load, scope: Scope) -> tuple[str, int]:
        """x and the batch are read in place, which saves a copy and a barrier."""
        array = load.array
        if array == "perturbed":
            return "P(perturbed)", 1
        if not isinstance(array, Input) or array.is_constant:
            return super()._format_load(load, scope)
        if not array.is_sampled:
            return f"P(x[{self._format_clamped_index(load.position[0], array.size, scope)}])", 1
        row = self._format_clamped_index(load.position[0], array.shape[0], scope)
        flat = ravel(load.position[1:], compute_strides(array.shape[1:]))
        column = self._format_clamped_index(flat, math.prod(array.shape[1:]), scope)
        return f"P(samples.get_batch(sample).row({row})[{column}])", 1

    def _format_clamped_index(self, index: Index, extent: int, scope: Scope) -> str:
        """An index outside the array is that of a term whose value is discarded."""
        if extent > MAX_REGION_SIZE:
            raise TooLargeError
        text = self._format_scalar_index(index, scope)
        return (
            text if is_in_range(index, extent) is TRUE else f"clamp<int>({text}, 0, {extent - 1})"
        )
