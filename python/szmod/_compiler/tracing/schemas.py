"""Properties of a torch op, derived from its schema and its arguments."""

import functools
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from szmod._core.arrays import iterate_tensors
from szmod._torch_compat import get_schema, has_composite_kernel

aten = torch.ops.aten


class OpKind(Enum):
    FUNCTIONAL = auto()
    COMPOSITE = auto()
    VIEW = auto()
    IN_PLACE_VIEW = auto()
    MUTATING = auto()
    METADATA_ONLY = auto()


@functools.cache
def classify_op(op: Any) -> OpKind:
    name = op.overloadpacket.__name__
    if has_composite_kernel(op):
        return OpKind.COMPOSITE
    if torch.Tag.inplace_view in op.tags:
        return OpKind.IN_PLACE_VIEW
    if op.is_view or name == "_unsafe_view":
        return OpKind.VIEW
    if name.endswith("_like") or name.startswith("new_"):
        return OpKind.METADATA_ONLY
    return OpKind.MUTATING if get_schema(op).is_mutable else OpKind.FUNCTIONAL


@functools.cache
def find_functional_variant(op: Any) -> Any:
    """The out-of-place overload of an op such as add_ or add.out, or None."""
    namespace, name = getattr(torch.ops, op.namespace), op.overloadpacket.__name__
    packet = getattr(namespace, name.removesuffix("_"), None)
    expected_types = [
        str(argument.type) for argument in get_schema(op).arguments if argument.name != "out"
    ]
    for variant in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        types = [str(argument.type) for argument in get_schema(variant).arguments]
        if types == expected_types and not get_schema(variant).is_mutable:
            return variant
    return None


def bind_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((a.name for a in get_schema(op).arguments), args, strict=False)) | kwargs


def get_mutated_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    arguments = bind_arguments(op, args, kwargs)
    return list(
        iterate_tensors([arguments.get(a.name) for a in get_schema(op).arguments if a.is_write])
    )


def is_same_view(a: Tensor, b: Tensor) -> bool:
    axes = zip(a.shape, a.stride(), b.stride(), strict=False)
    return (a.shape, a.data_ptr()) == (b.shape, b.data_ptr()) and all(
        extent == 1 or first == second for extent, first, second in axes
    )


def is_masked_fill(op: Any, args: Any) -> bool:
    """As in y[y < 0] = 0."""
    if op.overloadpacket is aten.index or len(args[1]) != 1 or any(args[3:]):
        return False
    return bool(args[1][0].shape == args[0].shape and args[2].ndim == 0)


def _broadcast_fill_mask(op: Any, args: Any) -> Tensor | None:
    """For y[:, mask] = 0, a mask that broadcasts to y. Its indices would take a synchronization."""
    if op.overloadpacket is aten.index or args[2].ndim or any(args[3:]):
        return None
    (axis, mask), *others = ((i, index) for i, index in enumerate(args[1]) if index is not None)
    if others or mask.dtype != torch.bool or mask.device != args[0].device:
        return None
    return mask[(..., *[None] * (args[0].ndim - axis - mask.ndim))]


def functionalize_call(op: Any, args: Any) -> tuple[Any, Any]:
    """An equivalent call that mutates nothing, and so can be replayed with other inputs."""
    if op.overloadpacket is aten.native_batch_norm and args[5]:
        return op, (*args[:3], None, None, *args[5:])
    if op.overloadpacket in (aten.index, aten.index_put):
        if is_masked_fill(op, args) and args[1][0].dtype == torch.bool:
            return aten.where.self, (args[1][0], args[2], args[0])
        if (mask := _broadcast_fill_mask(op, args)) is not None:
            return aten.where.self, (mask, args[2], args[0])
        indices: list[Tensor | None] = []
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            indices += index.nonzero().unbind(1) if is_mask else [index]
        return op, (args[0], indices, *args[2:])
    return op, args
