"""Nodes that gather elements by index tensors."""

import itertools
from collections.abc import Iterable

from szmod._compiler.ir.dirty_regions import DirtyRegion, Span, make_full_span
from szmod._compiler.ir.expressions import (
    Expression,
    IndexValue,
    Load,
    Lookup,
    apply_op,
    is_in_range,
    logical_and,
    logical_not,
    make_number,
    to_bool,
    where,
)
from szmod._compiler.ir.indices import Index, Position, Shape
from szmod._compiler.ir.nodes import (
    ElementReader,
    Input,
    Node,
    Probe,
    broadcast_regions,
    unbroadcast_position,
)
from szmod._compiler.ir.views import replace_item


class Gathered(Node):
    """Each axis of `source` is indexed by an axis of the result, or by an index tensor."""

    def __init__(self, source: Node, shape: Shape, *selectors: int | Node) -> None:
        indices = [selector for selector in selectors if isinstance(selector, Node)]
        super().__init__(shape, source, *indices, cost=4)
        self.selectors = selectors

    def _get_source_position(self, read: ElementReader, position: Position) -> Position:
        return tuple(
            Index.from_atom(
                Lookup(read(selector, unbroadcast_position(position, selector)), extent)
            )
            if isinstance(selector, Node)
            else position[selector]
            for selector, extent in zip(self.selectors, self.operands[0].shape, strict=True)
        )

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        return read(self.operands[0], self._get_source_position(read, position))

    def build_delta(self, probe: Probe, position: Position) -> Expression:
        if any(probe.get_dirty_regions(indices) for indices in self.operands[1:]):
            return apply_op(
                "sub",
                probe.get_perturbed_value(self, position),
                probe.get_base_value(self, position),
            )
        return probe.get_delta(
            self.operands[0], self._get_source_position(probe.get_base_value, position)
        )

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        for region in probe.get_dirty_regions(self.operands[0]):
            spans_by_selector = dict(zip(self.selectors, region, strict=True))
            yield tuple(
                spans_by_selector.get(axis, make_full_span(n)) for axis, n in enumerate(self.shape)
            )
        for indices in self.operands[1:]:
            yield from broadcast_regions(probe, indices, self.shape)


class InvertibleGathered(Gathered):
    """Gathers along one axis by constant indices, such as a graph's edges or a mesh's faces.

    `inverse_table` lists the rows of `indices` that refer to each element of that axis.
    """

    def __init__(self, source: Node, axis: int, indices: Input, *selectors: int | Node) -> None:
        shape = (*source.shape[:axis], *indices.shape, *source.shape[axis + 1 :])
        super().__init__(source, shape, *selectors)
        self.axis, self.indices = axis, indices
        self.inverse_table = Input(
            ("inverse", indices.source), (source.shape[axis], indices.fanout)
        )

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        source_regions = probe.get_dirty_regions(self.operands[0])
        for source_region, region in zip(
            source_regions, super().find_dirty_regions(probe), strict=True
        ):
            span = source_region[self.axis]
            gathering_span = Span(span.start, self.indices.fanout, self)
            yield replace_item(region, self.axis, gathering_span) if span.length == 1 else region

    def get_index(self, element: Index, offset: Index) -> Index:
        row_count, exists = self.indices.shape[0], is_in_range(element, self.inverse_table.shape[0])
        row = where(
            exists, Load(self.inverse_table, False, element, offset), make_number(row_count)
        )
        return Index.from_atom(Lookup(row, row_count + 1))

    def contains_index(self, element: Index, index: Index) -> Expression:
        columns = itertools.product(*map(range, self.indices.shape[1:]))
        loads = (Load(self.indices, False, index, *map(Index, column)) for column in columns)
        return logical_not(
            logical_and(*(to_bool(apply_op("ne", load, IndexValue(element))) for load in loads))
        )
