"""Matrix products, convolution and pooling: reductions of terms that are never stored."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from szmod._compiler.ir.nodes import Cached, Node, ProductTerms, as_node
from szmod._compiler.ir.reductions import reduce_axes
from szmod._compiler.ir.views import as_strided, broadcast_in_dim, expand, pad, reshape
from szmod._compiler.lowering.rules.reductions import lower_mean

Sizes = Sequence[int]


def _cache_factor(node: Node) -> Node:
    """Each element of a factor is used many times."""
    return Cached(node, False) if node.recompute_cost else node


def _lower_matmul(a: Node, b: Node) -> Node:
    a, b = _cache_factor(a), _cache_factor(b)
    if len(b.shape) == 1:
        return reduce_axes("add", ProductTerms(a, b), -1)
    rows = reshape(a, (*a.shape, 1))
    return reduce_axes("add", ProductTerms(rows, reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))), -2)


def _lower_addmm(bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = reshape(_lower_matmul(a, b), a.shape[:-1] + b.shape[1:][-1:])
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _make_windows(
    node: Node,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    fill: float,
    ceil_mode: bool,
) -> Node:
    """Replaces the last axes by window positions, and appends the axes within a window."""
    rank, first = len(node.shape), len(node.shape) - len(size)
    axis_maps: list[Any] = [(0, ((axis, 1),)) for axis in range(first)]
    output_size = []
    for n, axis in enumerate(range(first, rank)):
        step, pad_width, spacing = (
            sizes[n % len(sizes)] for sizes in (stride or size, padding, dilation)
        )
        extent, window_extent = node.shape[axis], spacing * (size[n] - 1) + 1
        count = (extent + 2 * pad_width - window_extent + ceil_mode * (step - 1)) // step + 1
        count -= ceil_mode and (count - 1) * step >= extent + pad_width
        node = pad(
            node,
            axis,
            pad_width,
            max(0, (count - 1) * step + window_extent - extent - pad_width),
            fill,
        )
        axis_maps.append((0, ((axis, step), (rank + n, spacing))))
        output_size.append(count)
    return as_strided(_cache_factor(node), (*node.shape[:first], *output_size, *size), axis_maps)


def _lower_convolution(
    images: Node,
    weight: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Node:
    if transposed:
        raise NotImplementedError
    out_channels, channels, *size = weight.shape
    windows = _make_windows(images, size, stride, padding, dilation, 0, False)
    batch_size, output_size = windows.shape[0], windows.shape[2 : 2 + len(size)]
    windows = reshape(windows, (batch_size, groups, 1, channels, *output_size, *size))
    kernels = reshape(
        _cache_factor(weight), (groups, out_channels // groups, channels, *[1] * len(size), *size)
    )
    summed = reduce_axes("add", ProductTerms(windows, kernels), [3, *range(-len(size), 0)])
    result = reshape(summed, (batch_size, out_channels, *output_size))
    return result if bias is None else result + broadcast_in_dim(bias, result.shape, [1])


def _lower_max_pool(
    rank: int,
    node: Node,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Node, None]:
    size = (*size, *size, *size)[:rank]
    windows = _make_windows(node, size, stride, padding, dilation, -math.inf, ceil_mode)
    return reduce_axes("maximum", windows, range(-rank, 0)), None


def _lower_avg_pool(
    rank: int,
    node: Node,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    size = (*size, *size, *size)[:rank]

    def sum_windows(node: Node, padding: Sizes) -> Node:
        return reduce_axes(
            "add", _make_windows(node, size, stride, padding, (1,), 0, ceil_mode), range(-rank, 0)
        )

    total = sum_windows(node, padding)
    if divisor or not (ceil_mode or (any(padding) and not count_padding)):
        return total / (divisor or math.prod(size))
    if count_padding and any(padding):
        raise NotImplementedError
    return total / sum_windows(expand(as_node(1), node.shape[-rank:]), padding)


def _lower_adaptive_avg_pool(node: Node, output_size: Sizes) -> Node:
    pairs = list(zip(node.shape[-len(output_size) :], output_size, strict=True))
    if any(extent % count for extent, count in pairs):
        raise NotImplementedError
    size = [extent // count for extent, count in pairs]
    return lower_mean(_make_windows(node, size, size, (0,), (1,), 0, False), range(-len(size), 0))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _lower_matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _lower_addmm),
    "convolution": _lower_convolution,
    **{f"max_pool{rank}d_with_indices": partial(_lower_max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": partial(_lower_avg_pool, rank) for rank in (2, 3)},
    **{f"_adaptive_avg_pool{rank}d": _lower_adaptive_avg_pool for rank in (2, 3)},
}
