"""Nodes that only rearrange elements."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from szmod._compiler.ir.dirty_regions import DirtyRegion, Span, make_full_region
from szmod._compiler.ir.expressions import FALSE, TRUE, Expression, is_less_than, where
from szmod._compiler.ir.indices import Index, Position, Shape, compute_strides, ravel, unravel
from szmod._compiler.ir.nodes import ElementReader, Node, Operand, Probe, as_node

# For one axis of the operand: its first index, and the (view axis, step) pairs that advance it.
AxisMap = tuple[int, tuple[tuple[int, int], ...]]


class View(Node):
    def build_delta(self, probe: Probe, position: Position) -> Expression:
        return self.build_element(probe.get_delta, position)


class Strided(View):
    """Slices, transposes, broadcasts, flips, diagonals and sliding windows."""

    def __init__(self, operand: Node, shape: Shape, axis_maps: tuple[AxisMap, ...]) -> None:
        super().__init__(shape, operand)
        self.axis_maps = axis_maps

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        source = (
            sum((position[axis] * step for axis, step in steps), Index(first))
            for first, steps in self.axis_maps
        )
        return read(self.operands[0], tuple(source))

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        extents = self.operands[0].shape
        for region in probe.get_dirty_regions(self.operands[0]):
            spans = list(make_full_region(self.shape))
            for source_span, extent, (first, steps) in zip(
                region, extents, self.axis_maps, strict=True
            ):
                if len(steps) == 1 and (self.shape[steps[0][0]], steps[0][1]) == (extent, 1):
                    spans[steps[0][0]] = source_span
                    continue
                span = source_span.to_contiguous(extent)
                start = span.start - first
                if not steps and not start.min_value <= 0 < start.max_value + span.length:
                    break
                if steps:
                    axis, preimage = self._find_preimage(start, span.length, steps)
                    spans[axis] = min(spans[axis], preimage, key=lambda span: span.length)
            else:
                yield tuple(spans)

    def _find_preimage(
        self, start: Index, length: int, steps: tuple[tuple[int, int], ...]
    ) -> tuple[int, Span]:
        """The span of the longest axis that can map into a source span, for any other indices."""
        (axis, step), *others = sorted(steps, key=lambda entry: -self.shape[entry[0]])
        for other, other_step in others:
            max_offset = other_step * (self.shape[other] - 1)
            start, length = start - max(max_offset, 0), length + abs(max_offset)
        if step < 0:
            start, step = start * -1 - (length - 1), -step
        return axis, Span(divmod(start + (step - 1), step)[0], (length - 1) // step + 1)


class Reshaped(View):
    def __init__(self, operand: Node, shape: Shape) -> None:
        super().__init__(shape, operand)
        self.groups = list(_group_axes(operand.shape, shape))

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        operand, source = self.operands[0], list[Index]()
        for source_axes, result_axes in self.groups:
            source += unravel(
                ravel(position[result_axes], compute_strides(self.shape[result_axes])),
                operand.shape[source_axes],
            )
        return read(operand, tuple(source))

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        for region in probe.get_dirty_regions(self.operands[0]):
            spans: list[Span] = []
            for source_axes, result_axes in self.groups:
                extents = self.operands[0].shape[source_axes]
                if extents == self.shape[result_axes]:
                    spans += region[source_axes]
                    continue
                source_spans = list(map(Span.to_contiguous, region[source_axes], extents))
                strides = compute_strides(extents)
                start = ravel((span.start for span in source_spans), strides)
                length = (
                    1 + ravel((Index(span.length - 1) for span in source_spans), strides).constant
                )
                spans += _unflatten_span(Span(start, length), self.shape[result_axes])
            yield tuple(spans)


def _group_axes(source_shape: Shape, result_shape: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest ranges of axes that hold the same elements in both shapes."""
    i = j = 0
    while i < len(source_shape) or j < len(result_shape):
        if source_shape[i : i + 1] == (1,) or result_shape[j : j + 1] == (1,):
            ends = i + (source_shape[i : i + 1] == (1,)), j + (result_shape[j : j + 1] == (1,))
        else:
            ends = i + 1, j + 1
        while (
            size_difference := math.prod(source_shape[i : ends[0]])
            - math.prod(result_shape[j : ends[1]])
        ) != 0:
            ends = ends[0] + (size_difference < 0), ends[1] + (size_difference > 0)
        yield slice(i, ends[0]), slice(j, ends[1])
        i, j = ends


def _unflatten_span(span: Span, shape: Shape) -> DirtyRegion:
    """A region in `shape` that covers a span of its flat indices."""
    if len(shape) <= 1:
        return (span,) * len(shape)
    row_size = math.prod(shape[1:])
    first, offset = divmod(span.start, row_size)
    row_count = (offset.max_value + span.length - 1) // row_size + 1
    inner = (
        _unflatten_span(Span(offset, span.length), shape[1:])
        if row_count == 1
        else make_full_region(shape[1:])
    )
    return (Span(first, row_count), *inner)


class Concatenated(View):
    def __init__(self, axis: int, *pieces: Node) -> None:
        self.axis = axis
        self.starts = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
        super().__init__(replace_item(pieces[0].shape, axis, self.starts[-1]), *pieces)
        self.recompute_cost = max(piece.recompute_cost for piece in pieces) + 1

    def build_element(self, read: ElementReader, position: Position) -> Expression:
        index, choices = position[self.axis], []
        for piece, (start, end) in zip(self.operands, itertools.pairwise(self.starts), strict=True):
            is_inside = TRUE if end == self.starts[-1] else is_less_than(index, end)
            if is_inside is not FALSE:
                piece_index = index - start if end - start > 1 else Index()
                choices.append(
                    (is_inside, read(piece, replace_item(position, self.axis, piece_index)))
                )
            if is_inside is TRUE:
                break
        result = choices.pop()[1]
        for is_inside, value in reversed(choices):
            result = where(is_inside, value, result)
        return result

    def find_dirty_regions(self, probe: Probe) -> Iterable[DirtyRegion]:
        for piece, start in zip(self.operands, self.starts, strict=False):
            for region in probe.get_dirty_regions(piece):
                span = region[self.axis].to_contiguous(piece.shape[self.axis])
                yield replace_item(region, self.axis, Span(span.start + start, span.length))


def replace_item[T](items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def reshape(node: Node, shape: Sequence[int]) -> Node:
    if isinstance(node, Reshaped):
        node = node.operands[0]
    return node if node.shape == tuple(shape) else Reshaped(node, tuple(shape))


def as_strided(node: Node, shape: Sequence[int], axis_maps: Iterable[AxisMap]) -> Node:
    nontrivial_maps = (
        (first, tuple(s for s in steps if shape[s[0]] > 1)) for first, steps in axis_maps
    )
    return Strided(node, tuple(shape), tuple(nontrivial_maps))


def broadcast_in_dim(node: Node, shape: Sequence[int], axes: Iterable[int]) -> Node:
    """Maps each axis of `node` to its entry in `axes`, and broadcasts the other axes of `shape`."""
    pairs = zip(axes, node.shape, strict=True)
    return as_strided(node, shape, ((0, ((axis, 1),) if n > 1 else ()) for axis, n in pairs))


def expand(value: Operand, shape: Sequence[int]) -> Node:
    node = as_node(value)
    axes = range(len(shape) - len(node.shape), len(shape))
    return node if node.shape == tuple(shape) else broadcast_in_dim(node, shape, axes)


def narrow(node: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    axis_maps = [(0, ((other, 1),)) for other in range(len(node.shape))]
    shape = replace_item(node.shape, axis, length)
    return as_strided(node, shape, replace_item(axis_maps, axis, (start, ((axis, step),))))


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    nonempty = [piece for piece in pieces if piece.size]
    return (
        nonempty[0]
        if len(nonempty) == 1
        else Concatenated(axis % len(nonempty[0].shape), *nonempty)
    )


def pad(node: Node, axis: int, before: int, after: int, value: Operand) -> Node:
    """A negative `before` or `after` crops."""
    length = node.shape[axis] + min(before, 0) + min(after, 0)
    borders = [expand(value, replace_item(node.shape, axis, max(n, 0))) for n in (before, after)]
    inner = node if length == node.shape[axis] else narrow(node, axis, max(-before, 0), length)
    return concatenate([borders[0], inner, borders[1]], axis)
