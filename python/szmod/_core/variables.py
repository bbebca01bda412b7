"""Any list of tensors, seen as one flat vector of variables."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from szmod._core.arrays import EPS, FLOAT_DTYPES
from szmod._core.bounds import UNBOUNDED, Bounds
from szmod._torch_compat import copy_tensors
from szmod_ext import Setting, get_ops


class ParameterSpec(NamedTuple):
    """One of the user's tensors. `key` names it in stored state, and `name` in messages."""

    tensor: Tensor
    name: str
    key: int = 0
    bounds: Bounds = UNBOUNDED
    smoothing: float | None = None


class Variables:
    """Flat views of the tensors, in the order of their memory.

    A non-dense tensor has a flat copy instead, which the two `copy_*` methods synchronize.
    `views` always share the tensors' own memory.
    """

    def __init__(self, parameters: Sequence[ParameterSpec]) -> None:
        self.parameters, self.keys = list(parameters), [parameter.key for parameter in parameters]
        self.parameter_tensors = originals = [parameter.tensor for parameter in parameters]
        self.device, self.is_cpu = originals[0].device, originals[0].is_cpu
        self.ops = get_ops(self.device)
        for parameter in parameters:
            _check_parameter(parameter, self.device)
        self._axes = [None if t.is_contiguous() else get_memory_order(t) for t in originals]
        self.views = [self._permute(i, tensor.detach()) for i, tensor in enumerate(originals)]
        self.tensors = [view.contiguous().view(-1) for view in self.views]
        non_dense = [i for i, view in enumerate(self.views) if not view.is_contiguous()]
        self._non_dense_views = [self.views[i] for i in non_dense]
        self._copies = [self.tensors[i].view(self.views[i].shape) for i in non_dense]
        self.offsets = [0, *itertools.accumulate(tensor.numel() for tensor in self.tensors)]
        self.size, dtypes = self.offsets[-1], {tensor.dtype for tensor in self.tensors}
        self.jacobian_dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.eps = max(EPS[dtype] for dtype in dtypes)
        self.max_value = min(torch.finfo(dtype).max for dtype in dtypes)
        self.is_bounded = any(not parameter.bounds.is_unbounded for parameter in parameters)
        self.box = [p.bounds.round_inward(p.tensor.dtype) for p in parameters]
        # The bounds as flat arrays, unless all are scalars.
        indices = range(len(originals) * any(bounds.has_arrays for bounds in self.box))
        self.low, self.high = ([self._expand_bound(i, side) for i in indices] for side in (0, 1))

    def _expand_bound(self, i: int, side: int) -> Tensor:
        tensor = self.parameter_tensors[i]
        bound = torch.as_tensor(self.box[i][side], dtype=tensor.dtype, device=self.device)
        return self.flatten(i, bound.expand_as(tensor))

    def make_settings(self) -> Tensor:
        """A table for the kernels, with the scalar bounds filled in."""
        table = np.zeros((len(self.box), Setting.WIDTH))
        if not self.low:
            table[:, [Setting.LOW, Setting.HIGH]] = self.box
        return torch.from_numpy(table)

    def _permute(self, i: int, tensor: Tensor) -> Tensor:
        axes = self._axes[i]
        return tensor if axes is None else tensor.permute(axes)

    def flatten(self, i: int, tensor: Tensor) -> Tensor:
        """`tensor`, shaped as parameter i, in that parameter's flat order."""
        return self._permute(i, tensor).contiguous().view(-1)

    def unflatten(self, i: int, flat: Tensor) -> Tensor:
        axes, shape = self._axes[i], self.parameter_tensors[i].shape
        if axes is None:
            return flat.view(shape)
        return flat.view([shape[axis] for axis in axes]).permute(np.argsort(axes).tolist())

    def split(self, columns: Tensor) -> tuple[Tensor, ...]:
        """Each parameter's slice of the last axis."""
        return columns.split_with_sizes([tensor.numel() for tensor in self.tensors], dim=-1)

    def locate(self, coordinate: int) -> tuple[int, int]:
        """The index of the parameter that holds a coordinate, and the flat index in it."""
        i = bisect.bisect_right(self.offsets, coordinate) - 1
        return i, coordinate - self.offsets[i]

    def describe(self, coordinate: int) -> str:
        i, flat_index = self.locate(coordinate)
        shape = self.parameter_tensors[i].shape
        axes = self._axes[i] or list(range(len(shape)))
        ordered = np.unravel_index(flat_index, [shape[axis] for axis in axes])
        index = ", ".join(str(position) for _, position in sorted(zip(axes, ordered, strict=True)))
        return f"coordinate {coordinate} ({self.parameters[i].name}[{index}])"

    def copy_from_parameters(self) -> None:
        copy_tensors(self._copies, self._non_dense_views)

    def copy_to_parameters(self) -> None:
        copy_tensors(self._non_dense_views, self._copies)

    def mark_changed(self) -> None:
        """Tell autograd and the users' caches that a kernel wrote to the tensors."""
        self.copy_to_parameters()
        increment_version(self.parameter_tensors)


def get_memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost."""
    axes, strides = list(range(tensor.ndim)), tensor.stride()
    return axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -strides[axis])


def get_memory_span(tensor: Tensor) -> tuple[int, int]:
    """The addresses at which it begins and ends."""
    last = math.sumprod((size - 1 for size in tensor.shape), tensor.stride())
    return tensor.data_ptr(), tensor.data_ptr() + int(last + 1) * tensor.element_size()


def _check_parameter(parameter: ParameterSpec, device: torch.device) -> None:
    tensor, name = parameter.tensor, parameter.name
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must have a 16, 32 or 64-bit float dtype, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but other variables are on {device}")
    for dim, (stride, size) in enumerate(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == 0 and size > 1:
            raise ValueError(f"{name} has overlapping memory (stride 0 in dimension {dim})")
    parameter.bounds.check_shape(name, tensor.shape)
    parameter.bounds.check_inside(name, tensor.detach())
