"""The elements of a tensor that a probe can change, as boxes whose corners depend on the probe.

The boxes are conservative: they may cover unchanged elements and exceed the tensor's bounds.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from szmod._compiler.ir.expressions import Expression, is_in_range, logical_and
from szmod._compiler.ir.indices import Index, Position, Shape

MAX_DIRTY_REGIONS = 8


class InverseIndex(Protocol):
    """Maps an element of a source tensor to the indices along an axis that gather it."""

    def get_index(self, element: Index, offset: Index) -> Index:
        """Out of range if fewer than `offset` + 1 indices gather `element`."""

    def contains_index(self, element: Index, index: Index) -> Expression: ...


class Span(NamedTuple):
    """A contiguous range of an axis; with `inverse_index`, the indices that gather `start`."""

    start: Index
    length: int
    inverse_index: InverseIndex | None = None

    def get_index(self, offset: Index) -> Index:
        return (
            self.inverse_index.get_index(self.start, offset)
            if self.inverse_index
            else self.start + offset
        )

    def contains_index(self, index: Index) -> Expression:
        if self.inverse_index:
            return self.inverse_index.contains_index(self.start, index)
        return is_in_range(index - self.start, self.length)

    def to_contiguous(self, extent: int) -> "Span":
        return make_full_span(extent) if self.inverse_index else self


DirtyRegion = tuple[Span, ...]


def make_full_span(extent: int) -> Span:
    return Span(Index(), extent)


def make_full_region(shape: Shape) -> DirtyRegion:
    return tuple(map(make_full_span, shape))


def count_elements(region: DirtyRegion) -> int:
    return math.prod(span.length for span in region)


def contains_position(region: DirtyRegion, position: Position, shape: Shape) -> Expression:
    """`position` must be inside the tensor."""
    spans = zip(region, position, shape, strict=True)
    return logical_and(
        *(
            span.contains_index(index)
            for span, index, extent in spans
            if span != make_full_span(extent)
        )
    )


def fix_indices(region: DirtyRegion, position: Position) -> Position:
    """Equal to `position` if `region` contains it, but with fewer loop variables."""
    return tuple(
        span.start if span.length == 1 else index
        for span, index in zip(region, position, strict=True)
    )


def merge_regions(regions: Iterable[DirtyRegion], shape: Shape) -> list[DirtyRegion]:
    """Merges regions whose bounding box is no larger than their sum. The largest comes first."""
    result: list[DirtyRegion] = []
    for unclipped in regions:
        region = tuple(
            _clip_span(span, extent) for span, extent in zip(unclipped, shape, strict=True)
        )
        if count_elements(region) == 0:
            continue
        for other in list(result):
            if count_elements(
                bounding_box := _compute_bounding_box(shape, region, other)
            ) <= count_elements(region) + count_elements(other):
                result.remove(other)
                region = bounding_box
        result.append(region)
    if len(result) > MAX_DIRTY_REGIONS:
        return [functools.reduce(functools.partial(_compute_bounding_box, shape), result)]
    return sorted(result, key=count_elements, reverse=True)


def _clip_span(span: Span, extent: int) -> Span:
    if span.inverse_index:
        return span
    low, high = max(span.start.min_value, 0), min(span.start.max_value + span.length, extent)
    return Span(Index(low), max(high - low, 0)) if high - low <= span.length else span


def _compute_bounding_box(shape: Shape, first: DirtyRegion, second: DirtyRegion) -> DirtyRegion:
    def enclose_spans(a: Span, b: Span, extent: int) -> Span:
        if a.inverse_index or b.inverse_index:
            return a if a == b else make_full_span(extent)
        offset = b.start - a.start
        low, high = min(offset.min_value, 0), max(offset.max_value + b.length, a.length)
        return _clip_span(Span(a.start + low, high - low), extent)

    return tuple(map(enclose_spans, first, second, shape))
