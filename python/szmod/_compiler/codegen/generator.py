"""The device-independent part of generating an objective (csrc/include/szmod/objective.h)."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from szmod._compiler.codegen.memory import MemoryLayout
from szmod._compiler.ir.expressions import Expression, Load, find_reachable
from szmod._compiler.ir.indices import Shape, Variable, make_outer_variables
from szmod._compiler.ir.nodes import Input, Node
from szmod._compiler.ir.propagation import BaseValues, Partition, PartitionProbe, build_definition


class Kernel(NamedTuple):
    text: str
    cost: float  # vector instructions for one pack of one vector
    pack_count: float  # of eight lanes
    line_count: int


class Generator(ABC):
    def __init__(
        self,
        variables: Input,
        outputs: Sequence[Node],
        scalar_type: str,
        is_fused: bool,
        memory: MemoryLayout,
    ) -> None:
        self.variables = variables
        self.outputs = outputs
        self.scalar_type = scalar_type
        self.is_fused = is_fused
        self.memory, self.base_values = memory, BaseValues()
        self.deltas: dict[Partition, list[Expression]] = {}

    def derive_deltas(self, partition: Partition, probe: PartitionProbe) -> None:
        """Call it for all partitions before emitting any, as together they decide the layout."""
        self.deltas[partition] = [probe.get_delta(output, ()) for output in self.outputs]
        if lane := choose_lane_axis(partition.shape):
            self.memory.count_lane_reads(self.deltas[partition], lane, partition.size)

    @abstractmethod
    def emit_partition(self, partition: Partition) -> Kernel:
        """The code that computes the deltas for the probes of one partition."""

    @abstractmethod
    def emit_source(self, kernels: dict[Partition, Kernel]) -> str:
        """C++ that defines `Objective`, with the code of `kernels`."""

    def get_values(self) -> list[Expression]:
        return [self.base_values.get_base_value(output, ()) for output in self.outputs]

    def get_roots(self, partitions: Iterable[Partition]) -> list[Expression]:
        """The expressions that are computed from the filled caches."""
        return [
            *self.get_values(),
            *(delta for partition in partitions for delta in self.deltas[partition]),
        ]

    def find_cached_nodes(self, roots: list[Expression]) -> list[Node]:
        """The variables, then the batch and the cached nodes that `roots` need, in order."""
        nodes: set[Node] = {self.variables}
        while roots:
            added = {node for node, _ in find_loads(roots)} - nodes
            nodes |= added
            roots = [
                build_definition(n, self.base_values.get_base_value)
                for n in added
                if not isinstance(n, Input)
            ]
        return sorted(
            (node for node in nodes if not (isinstance(node, Input) and node.is_constant)),
            key=lambda node: (not isinstance(node, Input), node.serial),
        )

    def estimate_probe_cost(self, kernels: dict[Partition, Kernel]) -> float:
        """The mean over all variables, for one pack and all its samples."""
        return (
            sum(kernel.cost * partition.size for partition, kernel in kernels.items())
            / self.variables.size
        )

    def format_objective(self, member_source: str, probe_cost: int, cache_slack: int) -> str:
        """`cache_slack` more elements let the code align its caches."""
        return _TEMPLATE.format(
            scalar=self.scalar_type,
            objectives=len(self.outputs),
            size=self.variables.size,
            memory=self.memory,
            slack=cache_slack,
            cost=probe_cost,
            members=member_source,
        )


def find_loads(roots: list[Expression]) -> list[tuple[Node, Load]]:
    loads = (load for load in find_reachable(roots) if isinstance(load, Load))
    return [(load.array, load) for load in loads if isinstance(load.array, Node)]


def choose_lane_axis(shape: Shape) -> Variable | None:
    variables = make_outer_variables(shape)
    longest = max(reversed(variables), key=lambda variable: variable.extent)
    return variables[-1] if shape[-1] >= 8 else longest if longest.extent > 1 else None


def indent(text: str, width: int = 4) -> str:
    return textwrap.indent(text, " " * width)


_TEMPLATE = """\
namespace szmod::packs {{

struct Generated {{
  using T = {scalar};
  using Scalar = T;
  static constexpr int kObjectives = {objectives};
  static constexpr int64_t kSampleSize = {memory.sample.size} + {slack};

  const T* packed_constants;

  static Generated make(const ops::Constants<T>& constants, int64_t size, int64_t) {{
    ops::check_range("x.shape[1] (the variable count)", size, {size}, {size});
    return {{constants.get(0, {memory.constants.size}) + {memory.constants.padding}}};
  }}

  SZMOD_INLINE int64_t point_cache_size() const {{ return {memory.point.size} + {slack}; }}
  SZMOD_INLINE int64_t sample_cache_size() const {{ return kSampleSize; }}
  SZMOD_INLINE int64_t probe_cost() const {{ return {cost}; }}

{members}}};

}}  // namespace szmod::packs

using Objective = szmod::packs::Generated;
"""
