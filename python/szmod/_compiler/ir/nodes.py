"""The tensor nodes that torch's ops are lowered to.

Each node type defines one element's value, the elements that a probe can change, and their deltas.
Booleans and integers are represented as floating-point numbers.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from szmod._compiler.ir import expressions
from szmod._compiler.ir.dirty_regions import DirtyRegion, Span, make_full_span
from szmod._compiler.ir.expressions import (
    COMPARISON_OPERATORS,
    ZERO,
    Expression,
    Float64Delta,
    IndexValue,
    apply_op,
    get_op_cost,
)
from szmod._compiler.ir.indices import Index, Position, Shape
from szmod._compiler.ir.interning import Interned

ElementReader = Callable[["Node", Position], Expression]
type Operand = Node | float

# A node whose elements cost more than this is cached instead of recomputed at each use.
MAX_RECOMPUTE_COST = 3
# A long float32 sum rounds away one term's delta, so small nodes after it use float64.
MIN_FLOAT64_DELTA_TERMS, MAX_FLOAT64_DELTA_SIZE = 256, 16


class Probe(Protocol):
    """Elements at the base point, at the perturbed point, and their difference."""

    is_float32: bool

    def get_base_value(self, node: "Node", position: Position) -> Expression: ...
    def get_perturbed_value(self, node: "Node", position: Position) -> Expression: ...
    def get_delta(self, node: "Node", position: Position) -> Expression: ...
    def get_dirty_regions(self, node: "Node") -> list[DirtyRegion]: ...


class Node(Interned):
    def __init__(self, shape: Shape, *operands: "Node", cost: float = 0) -> None:
        self.shape, self.operands = shape, operands
        self.is_sampled: bool = any(operand.is_sampled for operand in operands)
        # The length of the longest sum that the node depends on.
        self.max_term_count: int = max((node.max_term_count for node in operands), default=1)
        local_cost, cost = cost, cost + sum(operand.recompute_cost for operand in operands)
        self.is_cached = local_cost > 0 and cost > MAX_RECOMPUTE_COST
        self.recompute_cost: float = 0 if self.is_cached else cost

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        raise NotImplementedError

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        return ()

    def build_perturbed_value(self, probe: Probe, position: Position) -> Expression:
        return self.build_element(probe.get_perturbed_value, position)

    def build_delta(self, probe: Probe, position: Position) -> Expression:
        return apply_op(
            "sub", probe.get_perturbed_value(self, position), probe.get_base_value(self, position)
        )

    # fmt: off
    def __add__(self, other: Operand) -> "Node": return map_op("add", self, other)
    def __radd__(self, other: Operand) -> "Node": return map_op("add", other, self)
    def __sub__(self, other: Operand) -> "Node": return map_op("sub", self, other)
    def __rsub__(self, other: Operand) -> "Node": return map_op("sub", other, self)
    def __mul__(self, other: Operand) -> "Node": return map_op("mul", self, other)
    def __rmul__(self, other: Operand) -> "Node": return map_op("mul", other, self)
    def __truediv__(self, other: Operand) -> "Node": return map_op("div", self, other)
    def __rtruediv__(self, other: Operand) -> "Node": return map_op("div", other, self)
    def __neg__(self) -> "Node": return map_op("neg", self)
    def __lt__(self, other: Operand) -> "Node": return map_op("lt", self, other)
    def __le__(self, other: Operand) -> "Node": return map_op("le", self, other)
    def __gt__(self, other: Operand) -> "Node": return map_op("lt", other, self)
    def __ge__(self, other: Operand) -> "Node": return map_op("le", other, self)
    # fmt: on


class Input(Node):
    """`source` is "variables", "batch", "scalars", or the ID of a constant on the tape."""

    def __init__(self, source: Any, shape: Shape, fanout: int = 0) -> None:
        super().__init__(shape, cost=math.inf)
        self.source, self.is_sampled = source, source == "batch"
        self.is_constant = source not in ("variables", "batch")
        self.fanout = fanout  # see tracing/index_tables.py


class Literal(Node):
    def __init__(self, value: Expression) -> None:
        super().__init__(())
        self.value = value

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        return self.value


class Range(Node):
    def __init__(self, extent: int) -> None:
        super().__init__((extent,))

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        return IndexValue(*position)


class Elementwise(Node):
    """Its operands broadcast."""

    def __init__(self, op: str, *operands: Node) -> None:
        super().__init__(compute_broadcast_shape(operands), *operands, cost=get_op_cost(op))
        self.op = op

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        return apply_op(
            self.op, *(read(node, unbroadcast_position(position, node)) for node in self.operands)
        )

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        return [
            region
            for node in self.operands
            for region in broadcast_regions(probe, node, self.shape)
        ]

    def build_delta(self, probe: Probe, position: Position) -> Expression:
        """Linear ops propagate the delta itself, which avoids cancellation."""
        first, *others = ((node, unbroadcast_position(position, node)) for node in self.operands)
        if self.op in ("add", "sub", "neg"):
            return self.build_element(probe.get_delta, position)
        if self.op == "mul":
            return apply_op("add", *apply_product_rule(probe, first, others[0]))
        if self.op == "div":
            shift = apply_op(
                "mul", probe.get_base_value(self, position), probe.get_delta(*others[0])
            )
            return apply_op(
                "div",
                apply_op("sub", probe.get_delta(*first), shift),
                probe.get_perturbed_value(*others[0]),
            )
        needs_float64 = (
            probe.is_float32
            and self.max_term_count >= MIN_FLOAT64_DELTA_TERMS
            and self.size <= MAX_FLOAT64_DELTA_SIZE
        )
        if self.op == "where" and (needs_float64 or not probe.get_dirty_regions(first[0])):
            selected_delta = apply_op(
                "where",
                probe.get_base_value(*first),
                *(probe.get_delta(*other) for other in others),
            )
            if not probe.get_dirty_regions(first[0]):
                return selected_delta
            is_flipped = apply_op(
                "ne", probe.get_base_value(*first), probe.get_perturbed_value(*first)
            )
            return apply_op(
                "where", is_flipped, super().build_delta(probe, position), selected_delta
            )
        if needs_float64 and self.op not in ("to_float32", *COMPARISON_OPERATORS):
            pairs = first, *others
            return Float64Delta(
                self.op,
                *(probe.get_base_value(*p) for p in pairs),
                *(probe.get_delta(*p) for p in pairs),
            )
        return super().build_delta(probe, position)


class ProductTerms(Elementwise):
    """The terms of a matrix product or a convolution, which are too many to cache."""

    def __init__(self, first: Node, second: Node) -> None:
        super().__init__("mul", first, second)
        self.is_cached = False


class Cached(Elementwise):
    """Materializes `operand`. If `is_frozen`, probes keep its base values."""

    def __init__(self, operand: Node, is_frozen: bool) -> None:
        super().__init__("cached", operand)
        self.is_frozen, self.is_cached, self.recompute_cost = is_frozen, True, 0

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        return read(self.operands[0], position)

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        return () if self.is_frozen else probe.get_dirty_regions(self.operands[0])

    def build_delta(self, probe: Probe, position: Position) -> Expression:
        return self.build_element(probe.get_delta, position)


def apply_product_rule(
    probe: Probe, first: tuple[Node, Position], second: tuple[Node, Position]
) -> tuple[Expression, Expression]:
    """delta(a * b) == delta(a) * base(b) + perturbed(a) * delta(b), exactly."""
    left, right = probe.get_delta(*first), probe.get_delta(*second)
    return (
        ZERO if left is ZERO else apply_op("mul", left, probe.get_base_value(*second)),
        ZERO if right is ZERO else apply_op("mul", probe.get_perturbed_value(*first), right),
    )


def compute_broadcast_shape(nodes: Iterable[Node]) -> Shape:
    shapes = [node.shape for node in nodes]
    rank = max(map(len, shapes))
    return tuple(
        map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    )


def unbroadcast_position(position: Position, operand: Node) -> Position:
    """The position in `operand` that is broadcast to `position`."""
    trailing = position[len(position) - len(operand.shape) :]
    return tuple(i if n > 1 else Index() for i, n in zip(trailing, operand.shape, strict=True))


def broadcast_regions(probe: Probe, operand: Node, shape: Shape) -> list[DirtyRegion]:
    """The dirty regions of `operand` after it is broadcast to `shape`."""
    new_axis_count = len(shape) - len(operand.shape)
    extents, new_spans = (1,) * new_axis_count + operand.shape, (Span(Index(), 1),) * new_axis_count
    return [
        tuple(
            span if extent > 1 else make_full_span(target)
            for span, extent, target in zip(new_spans + region, extents, shape, strict=True)
        )
        for region in probe.get_dirty_regions(operand)
    ]


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else Literal(expressions.make_number(value))


def map_op(op: str, *operands: Operand) -> Node:
    return Elementwise(op, *map(as_node, operands))


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Node:
    return map_op("where", condition, if_true, if_false)
