"""Every use of a private name of torch, so that a new release can break only this module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes a second


def apply_vmap[T](fn: Callable[..., T], *batches: Tensor) -> T:
    """`torch.vmap`, without a warning each time it loops over an op that has no batching rule."""
    enable_warning = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    enable_warning(False)
    try:
        result: T = torch.vmap(fn)(*batches)
    finally:
        enable_warning(True)
    return result


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """On a GPU, this takes a few launches for any number of tensors."""
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def get_version(array: object) -> int:
    """The count of in-place writes that torch has seen; zero for an object that keeps none."""
    return array._version if isinstance(array, Tensor) and not array.is_inference() else 0


def get_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers. Writing to it runs no registration hook."""
    return module._buffers


def get_fp32_precision(backend: str, op: str) -> str:
    # torch.backends takes ten times as long.
    return torch._C._get_fp32_precision_getter(backend, op)


def set_fp32_precision(backend: str, op: str, precision: str) -> None:
    torch._C._set_fp32_precision_setter(backend, op, precision)


def disable_torch_function() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, it leaves the other flags unchanged."""
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def get_schema(op: Any) -> Any:
    return op._schema


def has_composite_kernel(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def get_decomposition_table() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table  # slow to import

    return decomposition_table
