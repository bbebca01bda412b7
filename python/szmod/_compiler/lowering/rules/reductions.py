"""Reductions and norms, and the ops composed of them: softmax and the NLL loss."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from szmod._compiler.ir.nodes import Cached, Node, ProductTerms, Range, map_op, where
from szmod._compiler.ir.reductions import reduce_axes
from szmod._compiler.ir.views import broadcast_in_dim, reshape
from szmod._compiler.lowering.rules.elementwise import RULES as ELEMENTWISE
from szmod._compiler.lowering.rules.movement import lower_gather

Axes = int | Sequence[int] | None


def _lower_reduction(
    op: str, node: Node, dim: Axes = None, keepdim: bool = False, **unused: Any
) -> Node:
    return reduce_axes(op, node, dim)


def lower_mean(node: Node, dim: Axes = None, keepdim: bool = False, **unused: Any) -> Node:
    total = reduce_axes("add", node, dim)
    return total / (node.size // total.size)


def _lower_extreme(op: str, node: Node, dim: Axes = None, keepdim: bool = False) -> Any:
    extreme = reduce_axes(op, node, dim)
    return extreme if dim is None else (extreme, extreme.make_arg_extreme())


def _lower_variance(
    node: Node, dim: Axes = None, correction: float | None = 1, **unused: Any
) -> Node:
    # The center is frozen at the base point; otherwise every term would change with the mean.
    centered = node - Cached(lower_mean(node, dim), True)
    total = reduce_axes("add", centered, dim)
    count = node.size // total.size
    squares = map_op(
        "maximum", reduce_axes("add", centered * centered, dim) - total * total / count, 0
    )
    return squares / max(count - (1 if correction is None else correction), 0)


def _lower_norm(
    node: Node, ord: float = 2, dim: Axes = None, keepdim: bool = False, **unused: Any
) -> Node:
    if math.isinf(ord):
        return reduce_axes("maximum" if ord > 0 else "minimum", map_op("abs", node), dim)
    if ord == 0:
        return reduce_axes("add", map_op("ne", node, 0), dim)
    power = ELEMENTWISE["pow"]
    total = reduce_axes("add", power(node if ord == 2 else map_op("abs", node), ord), dim)
    return power(map_op("maximum", total, 0), 1 / ord)


def _shift_by_maximum(node: Node, dim: Axes) -> tuple[Node, Node, Node]:
    """Returns the maximum, `node` minus the maximum, and the sum of exponentials of the latter."""
    maximum = reduce_axes("maximum", node, dim)
    return maximum, node - maximum, reduce_axes("add", map_op("exp", node - maximum), dim)


def _lower_softmax(node: Node, dim: int, *unused: Any) -> Node:
    _, shifted, total = _shift_by_maximum(node, dim)
    return map_op("exp", shifted) * (1 / total)


def _lower_log_softmax(node: Node, dim: int, *unused: Any) -> Node:
    _, shifted, total = _shift_by_maximum(node, dim)
    return shifted - map_op("log", total)


def _lower_logsumexp(node: Node, dim: Axes, keepdim: bool = False) -> Node:
    maximum, _, total = _shift_by_maximum(node, dim)
    return where(map_op("abs", maximum) < math.inf, maximum + map_op("log", total), maximum)


def _lower_nll_loss(
    scores: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int
) -> tuple[Node, Node]:
    axis = min(1, len(scores.shape) - 1)
    labels = reshape(target, (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]))
    weights = map_op("ne", labels, ignore_index)
    if weight is not None:
        weights *= reshape(lower_gather(weight, 0, reshape(labels, [labels.size])), labels.shape)
    # Selecting by a mask shares the loop over classes, and its inputs, with the softmax.
    classes = broadcast_in_dim(Range(scores.shape[axis]), scores.shape, [axis])
    target_scores = reduce_axes("add", where(map_op("eq", classes, labels), scores, 0), axis)
    losses = where(weights, -target_scores * weights, 0)
    total, count = reduce_axes("add", losses, None), reduce_axes("add", weights, None)
    return (losses, total / count, total)[reduction], count


def _lower_cumsum(node: Node, dim: int, **unused: Any) -> Node:
    if not node.shape:
        return node
    shape, axis = (*node.shape, node.shape[dim]), dim % len(node.shape)
    last = len(node.shape)
    terms = broadcast_in_dim(
        node, shape, [last if source_axis == axis else source_axis for source_axis in range(last)]
    )
    is_included = Range(shape[-1]) <= broadcast_in_dim(Range(shape[-1]), shape, [axis])
    return reduce_axes("add", ProductTerms(terms, is_included), last)


INTEGER_RULES: dict[str, Callable[..., Any]] = {
    "sum": partial(_lower_reduction, "add"),
    "cumsum": _lower_cumsum,
    "amax": partial(_lower_reduction, "maximum"),
    "amin": partial(_lower_reduction, "minimum"),
    "max": partial(_lower_extreme, "maximum"),
    "min": partial(_lower_extreme, "minimum"),
    "argmax": lambda node, dim=None, keepdim=False: reduce_axes(
        "maximum", node, dim
    ).make_arg_extreme(),
    "argmin": lambda node, dim=None, keepdim=False: reduce_axes(
        "minimum", node, dim
    ).make_arg_extreme(),
    "any": lambda node, *args: _lower_reduction("add", map_op("ne", node, 0), *args) > 0,
    "all": lambda node, *args: _lower_reduction("add", map_op("eq", node, 0), *args) <= 0,
}

RULES: dict[str, Callable[..., Any]] = {
    **INTEGER_RULES,
    "prod": partial(_lower_reduction, "mul"),
    "mean": lower_mean,
    "var": _lower_variance,
    "std": lambda *args, **kwargs: map_op("sqrt", _lower_variance(*args, **kwargs)),
    "linalg_vector_norm": _lower_norm,
    "logsumexp": _lower_logsumexp,
    "_softmax": _lower_softmax,
    "_log_softmax": _lower_log_softmax,
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _lower_nll_loss),
}
