"""Weights on the probability simplex."""

from typing import Any

import torch
from torch import Tensor

from szmod._core.arrays import check_finite, convert_like_input, get_working_dtype, to_real_tensor
from szmod._core.validation import check_argument
from szmod_ext import MAX_OBJECTIVES, get_ops


def project_simplex(v: object) -> Any:
    """Project onto the probability simplex, along the last axis.

    Args:
        v: A tensor, a NumPy array or a list.

    Returns:
        The nearest weights that are not negative and sum to one, in the shape of `v`.

    Raises:
        TypeError, ValueError: `v` has a wrong type or shape.
        NonFiniteError: `v` has a NaN or an infinity.

    Example:
        >>> import szmod
        >>> szmod.project_simplex([1.0, 0.5, -1.0])
        array([0.75, 0.25, 0.  ])
    """
    tensor = to_real_tensor("v", v)
    is_valid = tensor.ndim and tensor.shape[-1]
    check_argument(is_valid, "v must have a last axis that is not empty", tensor.shape)
    ops = get_ops(tensor.device)
    check_finite("v", tensor)
    rows = tensor.to(get_working_dtype(tensor.dtype)).reshape(-1, tensor.shape[-1]).contiguous()
    projected = torch.empty_like(rows)
    ops.project_simplex(rows, projected)
    return convert_like_input(v, projected.view(tensor.shape).to(tensor.dtype))


def min_norm(jacobian: object) -> Any:
    """Find the simplex weights w that minimize |J^T w|, exactly up to rounding.

    Args:
        jacobian: Matrices J of shape (..., M, d).

    Returns:
        Weights of shape (..., M). Where several are optimal, one of them.

    Raises:
        TypeError, ValueError: `jacobian` has a wrong type or shape.
        NonFiniteError: `jacobian` has a NaN or an infinity.

    Example:
        >>> import szmod
        >>> szmod.min_norm([[3.0, 0.0], [-1.0, 0.0]]).round(2)
        array([0.25, 0.75])
    """
    tensor = check_jacobians(jacobian)
    batch = tensor.to(get_working_dtype(tensor.dtype)).unsqueeze(0).flatten(0, -3).contiguous()
    weights = batch.new_empty(batch.shape[:2])
    get_ops(tensor.device).min_norm(batch, weights)
    if weights.sum().isnan():
        check_finite("jacobian", tensor)
    return convert_like_input(jacobian, weights.view(tensor.shape[:-1]).to(tensor.dtype))


def check_jacobians(jacobian: object) -> Tensor:
    tensor = to_real_tensor("jacobian", jacobian)
    if tensor.ndim < 2 or not 1 <= tensor.shape[-2] <= MAX_OBJECTIVES:
        expected = f"(..., M, d) with M from 1 to {MAX_OBJECTIVES}"
        raise ValueError(f"jacobian must have shape {expected}, got {tuple(tensor.shape)}")
    return tensor
