"""The memory layout of cached nodes: their offsets and the order of their axes."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from szmod._compiler.errors import TooLargeError
from szmod._compiler.ir.expressions import Expression, Load, find_reachable
from szmod._compiler.ir.indices import Shape, Variable, compute_strides
from szmod._compiler.ir.nodes import Input, Node

# Lanes hold their indices as 32-bit integers.
MAX_REGION_SIZE = 2**31 - 2**20


@dataclass
class MemoryRegion:
    """Masked lanes read out of bounds, so the region is padded to cover every offset read."""

    name: str
    alignment: int
    allocated_size: int = 0
    min_read_offset: int = 0
    max_read_offset: int = 0

    @property
    def padding(self) -> int:
        return self._align(-self.min_read_offset)

    @property
    def size(self) -> int:
        return self.padding + self._align(max(self.allocated_size, self.max_read_offset + 1))

    def allocate(self, count: int) -> int:
        """Returns the offset of `count` new elements."""
        offset = self.allocated_size
        self.allocated_size += self._align(count)
        if self.allocated_size > MAX_REGION_SIZE:
            raise TooLargeError
        return offset

    def _align(self, count: int) -> int:
        return -(-count // self.alignment) * self.alignment


class Allocation(NamedTuple):
    region: MemoryRegion
    offset: int
    strides: Shape


class MemoryLayout:
    def __init__(self, alignment: int) -> None:
        names = "constants", "point", "cache"
        self.constants, self.point, self.sample = (MemoryRegion(name, alignment) for name in names)
        self.allocations: dict[Node, Allocation] = {}
        self._lane_read_counts: dict[Node, Counter[int]] = defaultdict(Counter)

    def count_lane_reads(self, outputs: list[Expression], lane: Variable, probe_count: int) -> None:
        """The axis that lanes read along most often becomes the innermost."""
        for load in find_reachable(outputs):
            if isinstance(load, Load) and isinstance(load.array, Node):
                read_count = probe_count * math.prod(
                    variable.extent for variable in load.free_variables if variable.level
                )
                for axis, index in enumerate(load.position):
                    self._lane_read_counts[load.array][axis] += read_count * (
                        (lane, 1) in index.terms
                    )

    def get_allocation(self, node: Node) -> Allocation:
        if node not in self.allocations:
            source = node.source if isinstance(node, Input) else None
            is_constant = isinstance(node, Input) and node.is_constant
            region = (
                self.constants if is_constant else self.sample if node.is_sampled else self.point
            )
            read_counts = Counter[int]() if source == "batch" else self._lane_read_counts[node]
            order = sorted(range(len(node.shape)), key=read_counts.__getitem__)
            strides = dict(
                zip(order, compute_strides([node.shape[axis] for axis in order]), strict=True)
            )
            self.allocations[node] = Allocation(
                region, region.allocate(node.size), tuple(map(strides.__getitem__, sorted(order)))
            )
        return self.allocations[node]
