"""Conversions and checks of the tensors, NumPy arrays and lists that users pass."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from szmod._core.validation import NonFiniteError, format_value

type Array = Tensor | NDArray[Any]
type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]

# In the order of the native Dtype.
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
EPS = {dtype: torch.finfo(dtype).eps for dtype in FLOAT_DTYPES}
# A broadcast view can be far larger than any memory.
MAX_ELEMENTS = 2**33


def to_real_tensor(
    name: str, value: object, max_count: int = MAX_ELEMENTS, detach: bool = True
) -> Tensor:
    """A floating-point tensor that may share memory with `value`. Integers become float64."""
    tensor = value if isinstance(value, Tensor) else _from_numpy(name, value, max_count)
    check_dense(name, tensor)
    check_size(name, value, tensor.numel(), max_count)
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got dtype {tensor.dtype}")
    if detach and tensor is value:
        tensor = tensor.detach()
    return tensor.resolve_neg() if tensor.dtype in FLOAT_DTYPES else tensor.double()


def _from_numpy(name: str, value: Any, max_count: int) -> Tensor:
    if isinstance(value, np.ndarray | range):
        check_size(name, value, len(value) if isinstance(value, range) else value.size, max_count)
    try:
        # A masked entry counts as NaN.
        masked = isinstance(value, np.ndarray) and hasattr(value, "mask")
        array = np.where(value.mask, np.nan, value.data) if masked else np.asarray(value)
        # torch takes neither read-only, reversed nor byte-swapped arrays.
        if array.flags.carray and array.dtype.isnative and min((0, *array.strides)) == 0:
            return torch.from_numpy(array)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {format_value(value)}") from error


def check_size(name: str, value: object, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{name} may have at most {limit:,} elements, got {format_value(value)}")


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be dense, got {layout}")
    if tensor.is_meta:
        raise ValueError(f"{name} must hold values, got a tensor on the meta device")


def check_finite(name: str, tensor: Tensor) -> None:
    # A finite sum takes one pass, and no mask as large as the tensor.
    if math.isfinite(tensor.sum()) or (non_finite := ~torch.isfinite(tensor)).sum() == 0:
        return
    index = tuple(non_finite.nonzero()[0].tolist())
    raise NonFiniteError(f"{name} must be finite, got {tensor[index].item()} at index {index}")


def compute_max_abs(tensor: Tensor) -> Tensor:
    """The largest absolute value, or NaN, with no copy of the tensor."""
    minimum, maximum = torch.aminmax(tensor)
    return torch.maximum(maximum, -minimum)


def have_same_contents(a: Any, b: Any) -> bool:
    """NaN equals NaN here."""
    if not isinstance(a, Tensor):
        return bool(a.tobytes() == b.tobytes())
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | (b != b)).all()))


def convert_like_input(argument: object, result: Tensor) -> Array:
    """`result` as a tensor if `argument` is one, and else as a NumPy array."""
    return result if isinstance(argument, Tensor) else result.numpy()


def get_working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on stored values is done in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def iterate_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from iterate_tensors(item)
