"""Selects generated code or the vmap fallback for each parameter."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor

from szmod._compiler.codegen.cpu_generator import CpuGenerator
from szmod._compiler.codegen.cuda_generator import CudaGenerator
from szmod._compiler.codegen.generator import Kernel
from szmod._compiler.codegen.plan import CPP_SCALAR_TYPES, Plan, Route
from szmod._compiler.errors import TooLargeError
from szmod._compiler.ir.dirty_regions import count_elements
from szmod._compiler.ir.expressions import get_op_cost
from szmod._compiler.ir.nodes import Elementwise, Input, Node, ProductTerms
from szmod._compiler.ir.partitioning import partition_variables
from szmod._compiler.ir.propagation import Partition, PartitionProbe
from szmod._compiler.ir.reductions import Reduced
from szmod._compiler.ir.views import View, broadcast_in_dim, narrow, reshape
from szmod._compiler.lowering.tape_lowering import Lowering
from szmod._compiler.tracing.tape import Tape
from szmod._core.variables import get_memory_order

# These limit a build to about a minute. Compile time is superlinear in a function's length.
MAX_LINES, MAX_PARTITION_LINES, MAX_CACHED_NODES = 12_000, 2000, 1000
# The cost of one element in one torch op, in lane operations.
TORCH_PASS_COST = 36
TORCH_SWEEP_COST = 10**7

_CODE_SIZE_REASON = "the generated code would exceed its size limit"
_DENSE_DELTA_REASON = "the delta is so dense that torch's kernels are faster"


def make_plan(tape: Tape, fanouts: dict[int, int], device_type: str) -> Plan:
    """`fanouts` is from `find_fanouts`, and `device_type` is "cpu" or "cuda"."""
    fallback_reasons: dict[int, str] = {}  # by parameter index
    parameter_count = tape.parameter_count
    dtypes = {parameter.dtype for parameter in tape.values[:parameter_count]}
    if len(dtypes) > 1:
        return Plan([Route(False, reason="the variables have several dtypes")] * parameter_count, 0)
    if dtypes.isdisjoint(CPP_SCALAR_TYPES):
        return Plan([Route(False, reason="the variables are 16-bit")] * parameter_count, 0)
    while len(fallback_reasons) < parameter_count:
        planner = _Planner(tape, fanouts, fallback_reasons, device_type)
        if plan := planner.try_plan():
            return plan
    return Plan([Route(False, reason=fallback_reasons[i]) for i in range(parameter_count)], 0)


class _Planner:
    def __init__(
        self,
        tape: Tape,
        fanouts: dict[int, int],
        fallback_reasons: dict[int, str],
        device_type: str,
    ) -> None:
        self.generator_type = CudaGenerator if device_type == "cuda" else CpuGenerator
        self.tape, self.fallback_reasons, self.dtype = tape, fallback_reasons, tape.values[0].dtype
        parameters = tape.values[: tape.parameter_count]
        self.offsets = [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]
        self.variables = Input("variables", (self.offsets[-1],))
        input_nodes: dict[int, Node | None] = dict(
            enumerate(map(self._make_parameter_node, parameters, self.offsets))
        )
        if tape.has_batch:
            input_nodes[tape.parameter_count] = Input(
                "batch", tuple(tape.values[tape.parameter_count].shape)
            )
        self.lowering = Lowering(tape, self.dtype, input_nodes, fanouts)
        self.lowered_entry_indices: list[int] = []

    def _make_parameter_node(self, parameter: Tensor, start: int) -> Node:
        """The flat variables are in memory order."""
        order = get_memory_order(parameter)
        flat = narrow(self.variables, 0, start, parameter.numel())
        return broadcast_in_dim(
            reshape(flat, [parameter.shape[axis] for axis in order]), parameter.shape, order
        )

    def _use_fallback(self, parameter_mask: int, reason: str) -> None:
        for parameter_index in range(self.tape.parameter_count):
            if parameter_mask >> parameter_index & 1 or self.tape.has_batch:
                self.fallback_reasons.setdefault(parameter_index, reason)

    def try_plan(self) -> Plan | None:
        """Returns None if it added parameters to `fallback_reasons`; the caller then retries."""
        fallback_count = len(self.fallback_reasons)
        outputs = self._lower_outputs()
        if len(self.fallback_reasons) > fallback_count:
            return None
        try:
            return self._generate_plan(outputs)
        except (TooLargeError, RecursionError):
            self._use_fallback(-1, "the objective is too large for generated code")
            return None

    def _lower_outputs(self) -> list[Node]:
        tape = self.tape
        # Values that depend on no generated parameter are constants, taken from the tape.
        generated_mask = ~sum(1 << parameter_index for parameter_index in self.fallback_reasons)
        outputs = []
        for entry_index in tape.find_live_entry_indices():
            entry = tape.entries[entry_index]
            if (
                entry.result_ids
                and (dependency_mask := tape.dependency_masks[entry.result_ids[0]]) & generated_mask
            ):
                try:
                    self.lowering.lower_entry(entry)
                    self.lowered_entry_indices.append(entry_index)
                except NotImplementedError:
                    dtype = tape.values[entry.result_ids[0]].dtype
                    self._use_fallback(
                        dependency_mask,
                        f"no rule covers {entry.op} in {dtype} with these arguments",
                    )
                    generated_mask &= ~dependency_mask
        for value_id in tape.output_ids:
            try:
                flat = reshape(self.lowering.get_node(value_id), [tape.values[value_id].numel()])
                outputs += [reshape(narrow(flat, 0, i, 1), ()) for i in range(flat.size)]
            except NotImplementedError:
                self._use_fallback(
                    tape.dependency_masks[value_id] or -1, "no rule computes one of the losses"
                )
        return outputs

    def _generate_plan(self, outputs: list[Node]) -> Plan | None:
        tape, nodes = self.tape, _sort_topologically(outputs)
        if sum(node.is_cached and not isinstance(node, Input) for node in nodes) > MAX_CACHED_NODES:
            raise TooLargeError
        generator = self.generator_type(
            self.variables, outputs, CPP_SCALAR_TYPES[self.dtype], tape.has_batch
        )
        partitions = partition_variables(self.variables, nodes, self.offsets)
        probes: dict[int, dict[Partition, PartitionProbe]] = {}
        for parameter_index, (start, end) in enumerate(itertools.pairwise(self.offsets)):
            if parameter_index not in self.fallback_reasons:
                parameter_probes = {
                    partition: PartitionProbe(self.variables, partition, self.dtype.itemsize == 4)
                    for partition in partitions
                    if start <= partition.start < end
                }
                with suppress(TooLargeError, RecursionError):
                    for partition, probe in parameter_probes.items():
                        for node in nodes:
                            probe.get_dirty_regions(node)
                        generator.derive_deltas(partition, probe)
                    probes[parameter_index] = parameter_probes
        routes = [
            Route(False, reason=self.fallback_reasons.get(index, _CODE_SIZE_REASON))
            for index in range(tape.parameter_count)
        ]
        accepted_kernels: dict[Partition, Kernel] = {}
        # The largest parameters gain the most from the line budget.
        for parameter_index in sorted(probes, key=lambda index: -tape.values[index].numel()):
            kernels = {
                partition: generator.emit_partition(partition)
                for partition in probes[parameter_index]
            }
            routes[parameter_index] = self._select_route(
                nodes, probes[parameter_index], kernels, accepted_kernels
            )
            accepted_kernels |= kernels if routes[parameter_index].is_generated else {}
        call_cost = sum(_estimate_node_cost(node) for node in nodes)
        if not accepted_kernels or (
            tape.has_batch and not all(route.is_generated for route in routes)
        ):
            return Plan([route._replace(is_generated=False) for route in routes], call_cost)
        source, memory = generator.emit_source(accepted_kernels), generator.memory
        constants = tuple(
            (
                node.source,
                node.shape,
                allocation.strides,
                memory.constants.padding + allocation.offset,
            )
            for node, allocation in memory.allocations.items()
            if isinstance(node, Input) and allocation.region is memory.constants
        )
        return Plan(routes, call_cost, source, memory.constants.size, constants)

    def _select_route(
        self,
        nodes: list[Node],
        probes: dict[Partition, PartitionProbe],
        kernels: dict[Partition, Kernel],
        accepted: dict[Partition, Kernel],
    ) -> Route:
        size = sum(partition.size for partition in probes)
        cost = sum(kernel.cost * kernel.pack_count * 8 for kernel in kernels.values()) / size
        fallback_cost = sum(
            _estimate_fallback_cost(nodes, probe) * partition.size
            for partition, probe in probes.items()
        )
        largest_partition = max(probes, key=lambda partition: partition.size)
        dense_entry_index = min(
            self._find_dense_entry_indices(probes[largest_partition]), default=None
        )
        if cost * size > (3 if self.tape.has_batch else 1) * (fallback_cost + TORCH_SWEEP_COST):
            return Route(False, None, dense_entry_index, _DENSE_DELTA_REASON)
        line_counts = [kernel.line_count for kernel in (*kernels.values(), *accepted.values())]
        if sum(line_counts) > MAX_LINES or max(line_counts) > MAX_PARTITION_LINES:
            return Route(False, None, dense_entry_index, _CODE_SIZE_REASON)
        return Route(True, cost, dense_entry_index)

    def _find_dense_entry_indices(self, probe: PartitionProbe) -> Iterator[int]:
        for entry_index in self.lowered_entry_indices:
            node = self.lowering.nodes[self.tape.entries[entry_index].result_ids[0]]
            if (
                node
                and node.size > 16
                and 2 * sum(map(count_elements, probe.get_dirty_regions(node))) > node.size
            ):
                yield entry_index


def _sort_topologically(outputs: list[Node]) -> list[Node]:
    visited, pending = set(outputs), list(outputs)
    while pending:
        unvisited = set(pending.pop().operands) - visited
        visited |= unvisited
        pending += unvisited
    return sorted(visited, key=lambda node: node.serial)


def _estimate_node_cost(node: Node) -> float:
    if isinstance(node, Reduced):
        return 0 if isinstance(node.operand, ProductTerms) else node.operand.size
    return node.size * get_op_cost(node.op) if isinstance(node, Elementwise) else 0


def _estimate_fallback_cost(nodes: list[Node], probe: PartitionProbe) -> float:
    def is_view_of_variables(node: Node) -> bool:
        if isinstance(node, View):
            return all(map(is_view_of_variables, node.operands))
        return node is probe.variables

    total = 0.0
    for node in nodes:
        if isinstance(node, ProductTerms):
            dirty_factors = [factor for factor in node.operands if probe.get_dirty_regions(factor)]
            # A matrix product of the variables themselves is updated incrementally.
            total += node.size * any(
                len(f.shape) > 3 or not is_view_of_variables(f) for f in dirty_factors
            )
        elif not isinstance(node, View) and probe.get_dirty_regions(node):
            total += _estimate_node_cost(node) + TORCH_PASS_COST * node.size
    return total
