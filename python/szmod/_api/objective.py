"""The arguments that describe a function of one array, as several interfaces take them."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from torch import Tensor

from szmod._core import validation
from szmod._core.arrays import check_finite, to_real_tensor
from szmod._core.bounds import Bounds
from szmod._core.function import ArraySpec, Function, FusedObjective
from szmod._core.validation import check_argument, check_bool, check_integer, check_type


def make_function(fn: Any, spec: ArraySpec, vectorized: bool, *constraints: Any) -> Function:
    validation.check_callable("fn", fn)
    vectorized = check_bool("vectorized", vectorized)
    if isinstance(fn, FusedObjective):
        fn = fn.adapt_signature(vectorized, spec.as_numpy)
    return Function(fn, spec, vectorized, *constraints)


def copy_start(name: str, x: Any, bounds: Bounds, runs: Any = None) -> tuple[Tensor, ArraySpec]:
    """A contiguous copy of x, exactly within the bounds, with a leading axis of runs."""
    tensor, as_numpy = to_real_tensor(name, x), not isinstance(x, Tensor)
    check_argument(tensor.numel(), f"{name} must not be empty", tensor.shape)
    if runs is not None:
        fits = tensor.shape[:1] == (check_integer("runs", runs, 1),)
        requirement = f"with runs={runs}, {name} must have a leading axis of {runs}"
        check_argument(fits, requirement, tensor.shape)
    check_finite(name, tensor)
    copy = tensor.new_empty((1, *tensor.shape) if runs is None else tensor.shape).copy_(tensor)
    if not bounds.is_unbounded:
        bounds.check_shape(name, copy.shape[1:])
        bounds.check_inside(name, tensor)
        copy.clamp_(*(bound.to(copy) for bound in bounds.round_inward(copy.dtype).to_tensors()))
    return copy, ArraySpec(tuple(copy.shape[1:]), copy.dtype, copy.device, as_numpy)


def check_smoothing(smoothing: Any) -> float | None:
    return None if smoothing is None else validation.check_number("smoothing", smoothing, True)


def check_run_options(executor: object, callback: object = None, progress: object = None) -> None:
    description = "a concurrent.futures.Executor (for Dask, client.get_executor())"
    check_type("executor", executor, Executor | None, description)
    check_type("callback", callback, Callable | None, "callable")
    check_type("progress", progress, bool | np.bool_ | None, "True or False")
