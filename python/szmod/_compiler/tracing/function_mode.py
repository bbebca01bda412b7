"""Intercepts the torch functions whose effects are not visible to the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from szmod._compiler.tracing.transfers import copy_to_device
from szmod._core.arrays import iterate_tensors

_EXPORT_FUNCTIONS = {
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.tolist,
    Tensor.data_ptr,
}
_FORMAT_FUNCTIONS = {Tensor.__repr__, Tensor.__format__}
_TENSOR_CONSTRUCTORS = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class FunctionInterceptor(TorchFunctionMode):
    def __init__(
        self,
        is_tracked: Callable[[Tensor], bool],
        reject_if_dependent: Callable[[Sequence[Tensor], str, str], object],
    ) -> None:
        super().__init__()
        self.is_tracked, self.reject_if_dependent = is_tracked, reject_if_dependent

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _EXPORT_FUNCTIONS or func in _FORMAT_FUNCTIONS) and self.is_tracked(args[0]):
            is_format = func in _FORMAT_FUNCTIONS
            problem = "printing a tensor" if is_format else "reading a tensor outside torch"
            self.reject_if_dependent(args[:1], f"{problem}: {func.__name__}", "use torch ops")
        elif func in _TENSOR_CONSTRUCTORS:
            lists = [item for item in args if isinstance(item, tuple | list)]
            tracked = [tensor for tensor in iterate_tensors(lists) if self.is_tracked(tensor)]
            self.reject_if_dependent(
                tracked, f"a conversion to Python scalars: {func.__name__}", "use torch.stack"
            )
        elif func is Tensor.__getitem__:
            return _index_tensor(*args)
        elif func is F.one_hot and args and self.is_tracked(args[0]):
            return _encode_one_hot(*args, **kwargs)
        elif func in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
            with sdpa_kernel(SDPBackend.MATH):  # decomposes into ops that have rules
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _index_tensor(tensor: Tensor, index: Any) -> Tensor:
    """Avoids torch's conversion of a 0-d index, such as x.argmax(), to a Python integer."""
    *leading, last = index if isinstance(index, tuple) and index else (index,)
    is_scalar_index = isinstance(last, Tensor) and last.ndim == 0 and last.dtype == torch.int64
    if is_scalar_index and all(isinstance(item, slice) for item in leading):
        indices = copy_to_device(last[None], tensor.device) if last.is_cpu else last[None]
        return tensor[(*leading, indices)].squeeze(len(leading))
    return tensor[index]


def _encode_one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    """Avoids torch's range check, which reads the labels on the host."""
    if num_classes < 0:
        return F.one_hot(labels)
    return (labels[..., None] == torch.arange(num_classes, device=labels.device)).long()
