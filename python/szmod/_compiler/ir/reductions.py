"""Sums, products and extremes, which a probe updates through the few terms that it changes."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from szmod._compiler.ir import expressions
from szmod._compiler.ir.dirty_regions import (
    DirtyRegion,
    contains_position,
    count_elements,
    fix_indices,
    make_full_region,
    make_full_span,
    merge_regions,
)
from szmod._compiler.ir.expressions import (
    FALSE,
    IDENTITY_ELEMENTS,
    ZERO,
    Expression,
    IndexValue,
    Loop,
    apply_op,
    is_in_range,
    logical_and,
    logical_not,
)
from szmod._compiler.ir.indices import Index, Position, compute_strides, make_loop_variable, ravel
from szmod._compiler.ir.nodes import (
    ElementReader,
    Elementwise,
    Node,
    Probe,
    Range,
    apply_product_rule,
    broadcast_regions,
    map_op,
    unbroadcast_position,
    where,
)
from szmod._compiler.ir.views import replace_item, reshape

Term = Callable[[Position], Expression]

# Short loops are unrolled, so that it is known statically which of their terms change.
MAX_UNROLLED_EXTENT, MAX_UNROLLED_TERMS = 4, 9
# If k of many terms change, their extreme is computed from the cached top k + 1 base values.
MAX_TOP_K, MIN_TOP_K_TERMS = 4, 32


class Reduced(Node):
    """The reduced axes are kept, with extent 1."""

    def __init__(self, op: str, operand: Node, axes: tuple[int, ...]) -> None:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(operand.shape))
        super().__init__(shape, operand, cost=math.inf)
        self.op, self.operand, self.axes = op, operand, axes
        self.extents = [operand.shape[axis] for axis in axes]
        self.max_term_count = max(
            self.max_term_count, math.prod(self.extents) if op == "add" else 1
        )

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        full_region = make_full_region(self.operand.shape)
        return self._reduce_terms(full_region, position, functools.partial(read, self.operand), 1)

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        return map(self._reduce_region, probe.get_dirty_regions(self.operand))

    def build_perturbed_value(self, probe: Probe, position: Position) -> Expression:
        if self.op == "add":
            return apply_op(
                "add", probe.get_base_value(self, position), probe.get_delta(self, position)
            )
        regions = probe.get_dirty_regions(self.operand)
        changed_count = sum(
            count_elements(region) // count_elements(self._reduce_region(region))
            for region in regions
        )
        uses_top_k = changed_count <= MAX_TOP_K and math.prod(self.extents) >= MIN_TOP_K_TERMS
        if self.op == "mul" or not uses_top_k:
            return self.build_element(probe.get_perturbed_value, position)
        term_positions = [
            term_position
            for region in regions
            for term_position in self._list_positions(region, position)
        ]
        result = self._build_unchanged_extreme(probe, position, term_positions)
        for term_position in term_positions:
            value = probe.get_perturbed_value(self.operand, term_position)
            result = apply_op(self.op, result, self._mask_out_of_range(term_position, value))
        return result

    def build_delta(self, probe: Probe, position: Position) -> Expression:
        operand = self.operand
        if self.op != "add":
            return super().build_delta(probe, position)
        if not (isinstance(operand, Elementwise) and operand.op == "mul"):
            term = functools.partial(probe.get_delta, operand)
            return self._sum_regions(probe.get_dirty_regions(operand), position, term)
        # Summing each factor's deltas separately keeps a long sum from absorbing a short one.
        factor_regions = {
            factor: merge_regions(broadcast_regions(probe, factor, operand.shape), operand.shape)
            for factor in operand.operands
        }
        factors = sorted(
            operand.operands, key=lambda factor: -sum(map(count_elements, factor_regions[factor]))
        )

        def build_term(term_index: int, term_position: Position) -> Expression:
            first, second = (
                (factor, unbroadcast_position(term_position, factor)) for factor in factors
            )
            return apply_product_rule(probe, first, second)[term_index]

        sums = (
            self._sum_regions(
                factor_regions[factors[n]], position, functools.partial(build_term, n)
            )
            for n in (0, 1)
        )
        return apply_op("add", *sums)

    def _reduce_region(self, region: DirtyRegion) -> DirtyRegion:
        return tuple(
            make_full_span(1) if axis in self.axes else span for axis, span in enumerate(region)
        )

    def _sum_regions(
        self, regions: list[DirtyRegion], position: Position, term: Term
    ) -> Expression:
        """Sums `term` over the union of `regions`."""
        shape = self.operand.shape

        def build_unique_term(earlier: list[DirtyRegion], term_position: Position) -> Expression:
            is_unvisited = logical_and(
                *(
                    logical_not(contains_position(region, term_position, shape))
                    for region in earlier
                )
            )
            if is_unvisited is FALSE:
                return ZERO
            return expressions.where(
                is_unvisited, self._mask_out_of_range(term_position, term(term_position)), ZERO
            )

        total: Expression = ZERO
        for region_index, region in enumerate(regions):
            result_region = self._reduce_region(region)
            if (is_inside := contains_position(result_region, position, self.shape)) is not FALSE:
                unique_term = functools.partial(build_unique_term, regions[:region_index])
                terms = self._reduce_terms(
                    region, fix_indices(result_region, position), unique_term, MAX_UNROLLED_TERMS
                )
                total = apply_op("add", total, expressions.where(is_inside, terms, ZERO))
        return total

    def _is_inside(self, term_position: Position) -> Expression:
        return logical_and(
            *(is_in_range(term_position[axis], self.operand.shape[axis]) for axis in self.axes)
        )

    def _mask_out_of_range(self, term_position: Position, value: Expression) -> Expression:
        return expressions.where(self._is_inside(term_position), value, IDENTITY_ELEMENTS[self.op])

    def _reduce_terms(
        self, region: DirtyRegion, position: Position, term: Term, max_unrolled: int, depth: int = 0
    ) -> Expression:
        if depth == len(self.axes):
            return term(position)
        axis = self.axes[depth]
        length = region[axis].length

        def reduce_inner_axes(offset: Index, max_unrolled: int) -> Expression:
            term_position = replace_item(position, axis, region[axis].get_index(offset))
            return self._reduce_terms(region, term_position, term, max_unrolled, depth + 1)

        if length <= min(MAX_UNROLLED_EXTENT, max_unrolled):
            terms = (
                reduce_inner_axes(Index(offset), max_unrolled // length) for offset in range(length)
            )
            return functools.reduce(functools.partial(apply_op, self.op), terms)
        variable = make_loop_variable(length, position)
        body = reduce_inner_axes(Index.from_atom(variable), max_unrolled)
        return body if body is IDENTITY_ELEMENTS[self.op] else Loop(self.op, variable, body)

    def _list_positions(self, region: DirtyRegion, position: Position) -> list[Position]:
        term_positions = [position]
        for axis in self.axes:
            indices = [
                region[axis].get_index(Index(offset)) for offset in range(region[axis].length)
            ]
            term_positions = [
                replace_item(term_position, axis, index)
                for term_position in term_positions
                for index in indices
            ]
        return term_positions

    def _build_unchanged_extreme(
        self, probe: Probe, position: Position, term_positions: list[Position]
    ) -> Expression:
        top_k = [self]
        for _ in term_positions:
            is_selected = map_op("eq", top_k[-1].make_term_indices(), top_k[-1].make_arg_extreme())
            identity = math.inf if self.op == "minimum" else -math.inf
            top_k.append(
                Reduced(self.op, where(is_selected, identity, top_k[-1].operand), self.axes)
            )
        term_indices = [
            IndexValue(
                ravel((term_position[axis] for axis in self.axes), compute_strides(self.extents))
            )
            for term_position in term_positions
        ]
        result = probe.get_base_value(top_k.pop(), position)
        for extreme in reversed(top_k):
            arg_extreme = probe.get_base_value(extreme.make_arg_extreme(), position)
            is_changed = (
                logical_and(
                    self._is_inside(term_position),
                    expressions.to_bool(apply_op("eq", arg_extreme, term_index)),
                )
                for term_position, term_index in zip(term_positions, term_indices, strict=True)
            )
            is_unchanged = logical_and(*map(logical_not, is_changed))
            result = expressions.where(
                is_unchanged, probe.get_base_value(extreme, position), result
            )
        return result

    def make_term_indices(self) -> Node:
        """Each term's flat index within the reduced axes."""
        shape = [n if axis in self.axes else 1 for axis, n in enumerate(self.operand.shape)]
        return reshape(Range(math.prod(self.extents)), shape)

    def make_arg_extreme(self) -> Node:
        """The index of the first term that equals the extreme."""
        is_extreme = map_op("eq", self.operand, self)
        return Reduced("minimum", where(is_extreme, self.make_term_indices(), math.inf), self.axes)


def reduce_axes(op: str, node: Node, axes: int | Sequence[int] | None) -> Reduced:
    """Empty `axes` mean all axes, as in torch."""
    rank = len(node.shape)
    axis_list = [axes] if isinstance(axes, int) else axes or range(rank)
    return Reduced(op, node, tuple(sorted({axis % rank for axis in axis_list if rank})))
