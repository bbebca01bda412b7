"""Propagates a probe through the nodes. One set of expressions serves a partition of x."""

import math
from collections.abc import Callable
from typing import NamedTuple

from szmod._compiler.errors import TooLargeError
from szmod._compiler.ir.dirty_regions import (
    DirtyRegion,
    Span,
    contains_position,
    fix_indices,
    merge_regions,
)
from szmod._compiler.ir.expressions import FALSE, ZERO, Expression, Load, apply_op, where
from szmod._compiler.ir.indices import (
    FIRST_LOOP_LEVEL,
    Index,
    Position,
    Shape,
    compute_strides,
    make_outer_position,
    ravel,
)
from szmod._compiler.ir.nodes import ElementReader, Input, Node
from szmod._compiler.ir.views import View

# With more element expressions than this, generated code would take too long to compile.
MAX_ELEMENTS = 6000


class Partition(NamedTuple):
    """A range of the flat variables, with the shape in which the objective uses it."""

    start: int
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def coordinate(self) -> Index:
        return ravel(make_outer_position(self.shape), compute_strides(self.shape)) + self.start


class BaseValues:
    """Elements at the base point x."""

    def __init__(self) -> None:
        self._base_values: dict[tuple[Node, Position], Expression] = {}

    def get_base_value(self, node: Node, position: Position) -> Expression:
        if node.is_cached:
            return Load(node, node.is_sampled, *position)
        if (node, position) not in self._base_values:
            self._base_values[node, position] = node.build_element(self.get_base_value, position)
        return self._base_values[node, position]


class PartitionProbe(BaseValues):
    def __init__(self, variables: Input, partition: Partition, is_float32: bool) -> None:
        super().__init__()
        self.is_float32 = is_float32
        self.variables, self.coordinate = variables, partition.coordinate
        self.perturbed_value = Load("perturbed", False, self.coordinate)
        self.perturbation = apply_op(
            "sub", self.perturbed_value, self.get_base_value(variables, (self.coordinate,))
        )
        self._dirty_regions: dict[Node, list[DirtyRegion]] = {
            variables: [(Span(self.coordinate, 1),)]
        }
        self._expressions: dict[tuple[bool, Node, Position], Expression] = {}

    def get_dirty_regions(self, node: Node) -> list[DirtyRegion]:
        if node not in self._dirty_regions:
            self._dirty_regions[node] = merge_regions(node.find_dirty_regions(self), node.shape)
        return self._dirty_regions[node]

    def get_perturbed_value(self, node: Node, position: Position) -> Expression:
        return self._propagate(False, node, position)

    def get_delta(self, node: Node, position: Position) -> Expression:
        return self._propagate(True, node, position)

    def _propagate(self, as_delta: bool, node: Node, position: Position) -> Expression:
        key = as_delta, node, position
        if key not in self._expressions:
            if len(self._expressions) > MAX_ELEMENTS:
                raise TooLargeError
            self._expressions[key] = self._build_expression(as_delta, node, position)
        return self._expressions[key]

    def _build_expression(self, as_delta: bool, node: Node, position: Position) -> Expression:
        candidates = (
            (region, contains_position(region, position, node.shape))
            for region in self.get_dirty_regions(node)
        )
        hits = [(region, is_inside) for region, is_inside in candidates if is_inside is not FALSE]
        build_dirty_value: Callable[..., Expression] = (
            node.build_delta if as_delta else node.build_perturbed_value
        )
        if node is self.variables:
            build_dirty_value = lambda *_: self.perturbation if as_delta else self.perturbed_value  # noqa: E731
        elif hits and (isinstance(node, View) or not _fixes_loop_variable(hits, position)):
            return build_dirty_value(self, position)
        # The changed elements are computed outside the loop, which then only selects among them.
        result = ZERO if as_delta else self.get_base_value(node, position)
        for region, is_inside in hits:
            result = where(
                is_inside, build_dirty_value(self, fix_indices(region, position)), result
            )
        return result


def _fixes_loop_variable(hits: list[tuple[DirtyRegion, Expression]], position: Position) -> bool:
    is_loop_axis = [
        any(variable.level >= FIRST_LOOP_LEVEL for variable in index.free_variables)
        for index in position
    ]
    return all(
        any(
            is_loop and span.length == 1 for span, is_loop in zip(region, is_loop_axis, strict=True)
        )
        for region, _ in hits
    )


def build_definition(node: Node, read: ElementReader) -> Expression:
    """A cached node's element, at the position of a kernel's outer variables."""
    return node.build_element(read, make_outer_position(node.shape))
