"""An objective that the user writes in C++, for the CPU and for CUDA at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from szmod._compiler.codegen.plan import CPP_SCALAR_TYPES, MAX_FUSED_OBJECTIVES
from szmod._compiler.runtime import build
from szmod._core.arrays import convert_like_input, to_real_tensor
from szmod._core.function import FusedKernel, FusedObjective, FusedProblem
from szmod._core.validation import check_integer, format_value
from szmod_ext import MAX_OBJECTIVES, ObjectiveOps


class CppObjective(FusedObjective):
    """An objective in C++, for the CPU and CUDA: `fn(x)` or `fn(x, z)` for a vector x.

    Called from Python, x may have leading axes of points.

    Args:
        source: Defines `template <class T> struct Custom`, as docs/compile.md describes.
        objectives: The number of objectives.
        constants: Arrays that reach the code flat, with the dtype and the device of x.

    Raises:
        TypeError, ValueError: An argument is invalid.
        CompileError: At the first use, if `source` does not compile.

    Example:
        >>> import szmod
        >>> source = '''template <class T> struct Custom {
        ...   using Scalar = T;
        ...   using Values = szmod::Vec<T, 1>;
        ...   static constexpr int kObjectives = 1;
        ...   static Custom make(const szmod::ops::Constants<T>&, int64_t, int64_t) { return {}; }
        ...   SZMOD_INLINE int64_t point_cache_size() const { return 0; }
        ...   SZMOD_INLINE int64_t sample_cache_size() const { return 0; }
        ...   SZMOD_INLINE int64_t probe_cost() const { return 1; }
        ...   SZMOD_KERNEL void prepare(const auto& group, const T* x, T* point_cache) const {}
        ...   SZMOD_KERNEL void observe(const auto& group, szmod::Site<T>, szmod::Batch<T>) const {}
        ...   SZMOD_KERNEL Values values(const auto& group, szmod::Site<T> site) const {
        ...     return {2 * site.x[0]};
        ...   }
        ...   SZMOD_INLINE Values change(szmod::Site<T> site, int64_t j, T perturbed) const {
        ...     return {j == 0 ? 2 * (perturbed - site.x[0]) : 0};
        ...   }
        ... };'''
        >>> szmod.CppObjective(source, objectives=1)([3.0, 4.0])
        array([6.])
    """

    def __init__(self, source: str, objectives: int, constants: Sequence[Any] = ()) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source must be C++ code as a string, got {format_value(source)}")
        if not isinstance(constants, tuple | list):
            raise TypeError(f"constants must be a list of arrays, got {format_value(constants)}")
        self.source = source
        self.objectives = check_integer("objectives", objectives, 1, MAX_OBJECTIVES)
        self.constants = [to_real_tensor("constants", constant) for constant in constants]
        self._libraries: dict[tuple[str, torch.dtype, torch.device], ObjectiveOps] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CppObjective, (self.source, self.objectives, self.constants)

    def _get_library(self, op: str, x: Tensor) -> ObjectiveOps:
        if x.dtype not in CPP_SCALAR_TYPES:
            raise TypeError(f"x must be float32 or float64, got {x.dtype}")
        key = op, x.dtype, x.device
        if key not in self._libraries:
            source = f"{self.source}\nusing Objective = Custom<{CPP_SCALAR_TYPES[x.dtype]}>;\n"
            self._libraries[key] = build.load_objective(source, [op], x.device)
        return self._libraries[key]

    def _convert_constants(self, x: Tensor) -> list[Tensor]:
        return [constant.to(x).contiguous().view(-1) for constant in self.constants]

    def __call__(self, x: Any, z: Any = None) -> Any:
        tensor = torch.atleast_1d(to_real_tensor("x", x))
        points = tensor.reshape(-1, tensor.shape[-1]).contiguous()
        rows = None if z is None else torch.atleast_1d(to_real_tensor("z", z)).to(points)
        rows = None if rows is None else rows.reshape(len(rows), -1).contiguous()
        values = points.new_empty(len(points), self.objectives)
        self._get_library("sweep", points).sweep(
            points, self._convert_constants(points), rows, values, None, None
        )
        return convert_like_input(x, values.view(*tensor.shape[:-1], self.objectives))

    def make_kernel(self, problem: FusedProblem) -> FusedKernel | None:
        x = problem.x
        if x.ndim != 1:
            raise ValueError(f"x0 must be a vector, got shape {tuple(x.shape)}")
        if self.objectives > MAX_FUSED_OBJECTIVES:
            return None
        return FusedKernel(
            self._get_library("run", x).run, self._convert_constants(x), self.objectives
        )
