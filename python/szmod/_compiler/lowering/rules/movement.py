"""Ops that rearrange, concatenate, pad and gather elements."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from szmod._compiler.ir.gather import Gathered, InvertibleGathered
from szmod._compiler.ir.indices import compute_strides
from szmod._compiler.ir.nodes import Input, Node, Range, compute_broadcast_shape, where
from szmod._compiler.ir.views import (
    as_strided,
    broadcast_in_dim,
    concatenate,
    narrow,
    pad,
    replace_item,
    reshape,
)


def lower_view(op: Callable[..., Any], node: Node, *args: Any, **kwargs: Any) -> list[Node]:
    """Infers a view's index map from its strides on a contiguous meta tensor."""
    result = op(torch.empty(node.shape, device="meta"), *args, **kwargs)

    def unravel_offset(flat: int) -> list[int]:
        return [
            flat // stride % n
            for stride, n in zip(compute_strides(node.shape), node.shape, strict=True)
        ]

    def make_node(view: torch.Tensor) -> Node:
        steps = [unravel_offset(stride) for stride in view.stride()]
        axis_maps = (
            (
                first,
                tuple(
                    (axis, step[source_axis])
                    for axis, step in enumerate(steps)
                    if step[source_axis]
                ),
            )
            for source_axis, first in enumerate(unravel_offset(int(view.storage_offset())))
        )
        return as_strided(node, view.shape, axis_maps)

    return [make_node(view) for view in ([result] if isinstance(result, torch.Tensor) else result)]


def _lower_stack(pieces: Sequence[Node], dim: int = 0) -> Node:
    shape = list(pieces[0].shape)
    shape.insert(dim % (len(shape) + 1), 1)
    return concatenate([reshape(piece, shape) for piece in pieces], dim)


def _lower_flip(node: Node, dims: Sequence[int]) -> Node:
    for axis in (dim % len(node.shape) for dim in dims if node.shape):
        node = narrow(node, axis, node.shape[axis] - 1, node.shape[axis], -1)
    return node


def _lower_roll(node: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    node = node if dims else reshape(node, [node.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, extent = dim % len(node.shape), node.shape[dim]
        split = -shift % extent
        node = concatenate(
            [narrow(node, axis, split, extent - split), narrow(node, axis, 0, split)], axis
        )
    return node


def _lower_pad(node: Node, padding: Sequence[int], value: float = 0) -> Node:
    for axis, before, after in zip(
        reversed(range(len(node.shape))), padding[::2], padding[1::2], strict=False
    ):
        node = pad(node, axis, before, after, value)
    return node


def _lower_repeat(node: Node, repeats: Sequence[int]) -> Node:
    shape = (1,) * (len(repeats) - len(node.shape)) + node.shape
    tiled = [extent for pair in zip(repeats, shape, strict=True) for extent in pair]
    return broadcast_in_dim(reshape(node, shape), tiled, range(1, len(tiled), 2))


def _lower_slice_scatter(
    node: Node,
    source: Node,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Node:
    if step != 1:
        raise NotImplementedError
    axis, extent = dim % len(node.shape), node.shape[dim]
    first = slice(start, end).indices(extent)[0]
    last = first + source.shape[axis]
    return concatenate(
        [narrow(node, axis, 0, first), source, narrow(node, axis, last, extent - last)], axis
    )


def _lower_select_scatter(node: Node, source: Node, dim: int, index: int) -> Node:
    return _lower_slice_scatter(
        node, reshape(source, replace_item(node.shape, dim % len(node.shape), 1)), dim, index
    )


def lower_gather(node: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if not node.shape or not index.shape:
        node, index = reshape(node, [node.size]), reshape(index, [index.size])
    selectors: Sequence[int | Node] = range(len(node.shape))
    return Gathered(node, index.shape, *replace_item(selectors, dim % len(node.shape), index))


def _lower_index(node: Node, indices: Sequence[Node | None]) -> Node:
    """NumPy's rule: the axes of adjacent index arrays stay in position, and others go first."""
    indices_by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    index_shape = compute_broadcast_shape(indices_by_axis.values())
    other_axes = [axis for axis in range(len(node.shape)) if axis not in indices_by_axis]
    insert_axis = (
        min(indices_by_axis)
        if max(indices_by_axis) - min(indices_by_axis) < len(indices_by_axis)
        else 0
    )
    other_extents = [node.shape[axis] for axis in other_axes]
    selectors: dict[int, int | Node] = {
        a: n + len(index_shape) * (n >= insert_axis) for n, a in enumerate(other_axes)
    }
    for axis, index in indices_by_axis.items():
        is_invertible = isinstance(index, Input) and index.fanout
        wrapped = index if is_invertible else where(index < 0, index + node.shape[axis], index)
        selectors[axis] = reshape(wrapped, index.shape + (1,) * (len(other_axes) - insert_axis))
    ordered = [selectors[axis] for axis in sorted(selectors)]
    if (
        len(indices_by_axis) == 1
        and isinstance(index := indices_by_axis[insert_axis], Input)
        and index.fanout
    ):
        return InvertibleGathered(node, insert_axis, index, *ordered)
    return Gathered(
        node, (*other_extents[:insert_axis], *index_shape, *other_extents[insert_axis:]), *ordered
    )


def _make_diagonal_offsets(node: Node) -> Node:
    row_count, column_count = node.shape[-2:]
    return Range(column_count) - reshape(Range(row_count), (row_count, 1))


def _lower_identity(node: Node, *args: Any, **kwargs: Any) -> Node:
    """The caller converts the result to the op's shape and dtype."""
    return node


_RESHAPE_OPS = ("view", "reshape", "squeeze", "unsqueeze", "view_of", "collapse_view", "split_dim")
_COPY_OPS = ("alias", "detach", "lift_fresh", "clone", "_to_copy", "convert_element_type")

RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_RESHAPE_OPS + _COPY_OPS, _lower_identity),
    "broadcast_in_dim": broadcast_in_dim,
    "cat": lambda pieces, dim=0: concatenate(pieces, dim),
    "stack": _lower_stack,
    **dict.fromkeys(("flip", "rev"), _lower_flip),
    "roll": _lower_roll,
    "constant_pad_nd": _lower_pad,
    "repeat": _lower_repeat,
    "slice_scatter": _lower_slice_scatter,
    "select_scatter": _lower_select_scatter,
    "gather": lower_gather,
    **dict.fromkeys(("index", "_unsafe_index"), _lower_index),
    "index_select": lambda node, dim, index: _lower_index(
        node, [None] * (dim % len(node.shape)) + [index]
    ),
    "embedding": lambda table, index, *unused: _lower_index(table, [index]),
    "tril": lambda node, diagonal=0: where(_make_diagonal_offsets(node) <= diagonal, node, 0),
    "triu": lambda node, diagonal=0: where(_make_diagonal_offsets(node) >= diagonal, node, 0),
}
