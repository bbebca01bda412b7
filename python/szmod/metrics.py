"""The paper's metrics of a solution, from exact gradients, and quality indicators of a front.

Jacobians are M x d, with optional leading batch dimensions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import Floats, check_finite, check_size, convert_like_input, to_real_tensor
from szmod._core.bounds import parse_bounds
from szmod._core.simplex import check_jacobians, min_norm
from szmod._core.validation import check_argument, check_callable, check_integer

__all__ = ["conflict_error", "errors", "hypervolume", "igd_plus", "stationarity"]

_MAX_ELEMENTS, _MAX_COMPARISONS = 2**27, 10**11
# Objective count -> the maximum point count whose exact hypervolume takes about two minutes.
_MAX_EXACT_POINTS = {
    3: _MAX_ELEMENTS, 4: 500_000, 5: 75_000, 6: 3000, 7: 700, 8: 250, 9: 150, 10: 100, 12: 50,
    15: 25, 20: 16, 31: 12,
}  # fmt: skip

_ClipFunction = Callable[[Tensor], Tensor]


class Errors(NamedTuple):
    """The result of `errors`."""

    r_opt: float  # stationarity on the training data
    r_pop: float  # stationarity on the population
    r_gen: float  # r_pop - r_opt
    e_ca: float  # the conflict error on the training data


def stationarity(jacobian: Any, *, x: Any = None, bounds: Any = None) -> Any:
    """Computes the norm of the shortest convex combination of the gradients.

    The norm is zero on the Pareto set.

    Args:
        jacobian: The gradients, as a tensor or array of shape `(..., M, d)`.
        x: The point, with one value for each batch entry and variable. Required with `bounds`.
        bounds: `(low, high)`, each a number, an array or None. Components of the descent
            direction that an active bound blocks are set to zero.

    Returns:
        The norms, of shape `(...)`: a tensor if `jacobian` is one, and otherwise a NumPy array.

    Raises:
        TypeError: If an argument is not a dense array of real numbers.
        ValueError: If a shape or `bounds` is invalid, or `bounds` is passed without `x`.
        NonFiniteError: If `jacobian`, or `x` with `bounds`, contains NaN or infinity.

    Example:
        >>> import szmod
        >>> jacobian = [[3.0, 0.0], [0.0, 4.0]]
        >>> round(float(szmod.metrics.stationarity(jacobian)), 6)
        2.4
        >>> float(szmod.metrics.stationarity(jacobian, x=[0.0, 0.0], bounds=(0, 1)))
        0.0
    """
    gradients = check_jacobians(jacobian)
    direction = _compute_min_norm_gradient(gradients, _make_clip_function(gradients, x, bounds))
    # Squared float32 gradients may overflow or underflow.
    return convert_like_input(jacobian, direction.double().norm(dim=-1).to(gradients.dtype))


def conflict_error(jacobian: Any, weights: Any, *, x: Any = None, bounds: Any = None) -> Any:
    """Computes the squared distance from the weighted gradient to the conflict-avoiding one.

    The conflict-avoiding gradient is the shortest convex combination of the gradients.

    Args:
        jacobian: The gradients, as a tensor or array of shape `(..., M, d)`.
        weights: The objectives' weights, of shape `(..., M)`.
        x: The point, with one value for each batch entry and variable. Required with `bounds`.
        bounds: `(low, high)`, each a number, an array or None. Components that an active bound
            blocks are set to zero in both gradients.

    Returns:
        The squared distances, of shape `(...)`: a tensor if `jacobian` is one, and otherwise a
        NumPy array.

    Raises:
        TypeError: If an argument is not a dense array of real numbers.
        ValueError: If a shape or `bounds` is invalid, or `bounds` is passed without `x`.
        NonFiniteError: If `jacobian`, `weights`, or `x` with `bounds`, contains NaN or infinity.

    Example:
        >>> import szmod
        >>> jacobian = [[3.0, 0.0], [0.0, 4.0]]
        >>> round(float(szmod.metrics.conflict_error(jacobian, [1.0, 0.0])), 6)
        3.24
    """
    gradients = check_jacobians(jacobian)
    weight_tensor = to_real_tensor("weights", weights)
    if weight_tensor.shape != gradients.shape[:-1]:
        raise ValueError(
            f"weights must have shape {tuple(gradients.shape[:-1])}, "
            f"got {tuple(weight_tensor.shape)}"
        )
    check_finite("weights", weight_tensor)
    clip = _make_clip_function(gradients, x, bounds)
    direction = _combine_gradients(weight_tensor.to(gradients), gradients)
    optimum = _compute_min_norm_gradient(gradients, clip)
    difference = (clip(direction) if clip else direction) - optimum
    return convert_like_input(jacobian, difference.square().sum(-1))


def errors(
    fn: Callable[..., Any], x: Any, weights: Any, *, train: Any, population: Any, bounds: Any = None
) -> Errors:
    """Computes the paper's four error metrics at one point, with autograd.

    Args:
        fn: A differentiable `fn(x, z)` that returns the M objectives as a tensor, or as a tuple
            or list of tensors.
        x: The point. `fn` receives it as a tensor.
        weights: The objectives' weights, of shape `(M,)`.
        train: The `z` that represents the training data.
        population: The `z` that represents the population.
        bounds: `(low, high)`, as for `stationarity`.

    Returns:
        A named tuple of floats: `r_opt` and `r_pop`, the stationarity on `train` and on
        `population`; `r_gen`, which is `r_pop - r_opt`; and `e_ca`, the conflict error on `train`.

    Raises:
        TypeError: If `fn` is not callable or does not return differentiable tensors, or if `x`
            or `weights` is not an array of real numbers.
        ValueError: If the shape of `weights` is not `(M,)`, or `bounds` is invalid.
        NonFiniteError: If a gradient or `weights` contains NaN or infinity.

    Example:
        >>> import szmod
        >>> def fn(x, z):
        ...     return (x - z).square().sum(), (x - z - 1).square().sum()
        >>> result = szmod.metrics.errors(fn, [2.0], [0.5, 0.5], train=0.0, population=-1.0)
        >>> {name: round(value, 6) for name, value in result._asdict().items()}
        {'r_opt': 2.0, 'r_pop': 4.0, 'r_gen': 2.0, 'e_ca': 1.0}
    """
    check_callable("fn", fn)
    point = to_real_tensor("x", x)

    def compute_jacobian(z: Any) -> Tensor:
        def compute_losses(x: Tensor) -> Tensor:
            losses = fn(x, z)
            parts = losses if isinstance(losses, tuple | list) else [losses]
            # Autograd would return a zero Jacobian for losses that are detached from x.
            are_tensors = all(isinstance(part, Tensor) for part in parts)
            is_valid = are_tensors and any(part.requires_grad for part in parts)
            check_argument(is_valid, "fn must return tensors that require grad", losses, TypeError)
            return torch.cat([part.reshape(-1) for part in parts])

        gradients: Tensor = torch.autograd.functional.jacobian(compute_losses, point)
        return gradients.reshape(len(gradients), -1)

    jacobians, box = [*map(compute_jacobian, (train, population))], {"x": point, "bounds": bounds}
    r_opt, r_pop = (float(stationarity(jacobian, **box)) for jacobian in jacobians)
    return Errors(r_opt, r_pop, r_pop - r_opt, float(conflict_error(jacobians[0], weights, **box)))


def hypervolume(front: Any, reference: Any, *, samples: int | None = None) -> float:
    """Computes the volume that a front dominates, up to a reference point. Higher is better.

    Requires the `fronts` extra.

    Args:
        front: A `Front`, a pymoo result, or objective values of shape `(points, M)`.
        reference: The reference point, of shape `(M,)`.
        samples: The number of fixed directions for an estimate, from 1 to 2**24, whose time is
            linear in all sizes. None computes the exact volume, whose time grows steeply with M.

    Returns:
        The volume, which is 0.0 for an empty front.

    Raises:
        TypeError: If `front` or `reference` is not an array of real numbers, or `samples` is not
            an integer.
        ValueError: If a shape or `samples` is invalid, or if `front` has more than 31 objectives,
            more than 2**27 elements, or too many nondominated points for an exact volume.
        NonFiniteError: If `front` or `reference` contains NaN or infinity.

    Example:
        >>> import szmod
        >>> szmod.metrics.hypervolume([[1.0, 3.0], [2.0, 1.0]], reference=[4.0, 4.0])
        7.0
    """
    import moocore  # type: ignore[import-untyped]

    points, corner = _to_objective_matrix("front", front), _to_finite_array("reference", reference)
    if samples is not None:
        samples = check_integer("samples", samples, 1, 2**24)
    if corner.shape != (count := points.shape[1],) and (count or corner.ndim != 1):
        raise ValueError(f"reference must have shape ({count},), got {corner.shape}")
    if not len(points):
        return 0.0
    if count > max(_MAX_EXACT_POINTS):
        raise ValueError(f"front may have at most {max(_MAX_EXACT_POINTS)} objectives, got {count}")
    if samples is not None:
        return float(moocore.hv_approx(points, ref=corner, nsamples=samples))
    max_points = next(limit for key, limit in _MAX_EXACT_POINTS.items() if count <= key)
    if len(points) > max_points:
        points = moocore.filter_dominated(points[(points < corner).all(1)])
    if len(points) > max_points:
        raise ValueError(
            f"front may have at most {max_points:,} nondominated points for an exact volume "
            f"in {count} objectives, got {len(points):,}; pass samples=16384 for an estimate"
        )
    return float(moocore.hypervolume(points, ref=corner))


def igd_plus(front: Any, reference: Any) -> float:
    """Computes IGD+, the mean distance from a reference front to a front. Lower is better.

    Each reference point contributes its distance to the nearest point of `front`, counting only
    the objectives in which that point is worse. Requires the `fronts` extra.

    Args:
        front: A `Front`, a pymoo result, or objective values of shape `(points, M)`.
        reference: The reference front, in any of the same forms.

    Returns:
        The mean distance, which is infinite for an empty `front`.

    Raises:
        TypeError: If `front` or `reference` is not an array of real numbers.
        ValueError: If a shape is invalid, `reference` is empty, an argument has more than 2**27
            elements, or points x reference points x M exceeds 10**11.
        NonFiniteError: If `front` or `reference` contains NaN or infinity.

    Example:
        >>> import szmod
        >>> szmod.metrics.igd_plus([[1.0, 3.0], [2.0, 1.0]], reference=[[1.0, 1.0], [5.0, 5.0]])
        0.5
    """
    import moocore

    points = _to_objective_matrix("front", front)
    reference_points = _to_objective_matrix("reference", reference)
    if points.shape[1] not in (0, reference_points.shape[1]) or not len(reference_points):
        raise ValueError(
            f"reference must have shape (points, {points.shape[1]}), got {reference_points.shape}"
        )
    if points.size * len(reference_points) > _MAX_COMPARISONS:
        raise ValueError(
            f"front and reference may need at most {_MAX_COMPARISONS:.0e} comparisons, "
            f"got shapes {points.shape} and {reference_points.shape}"
        )
    return float(moocore.igd_plus(points, ref=reference_points)) if len(points) else math.inf


def _to_objective_matrix(name: str, front: Any) -> Floats:
    """Returns the objectives of a `Front`, a pymoo result or an array, as points x M.

    M is zero only for a front that has had no evaluation.
    """
    points = _to_finite_array(name, getattr(front, "F", front))
    if points.ndim != 2 or (len(points) and not points.shape[1]):
        raise ValueError(f"{name} must have shape (points, M), got {points.shape}")
    return points


def _to_finite_array(name: str, value: Any) -> Floats:
    check_size(name, value, math.prod(getattr(value, "shape", ())), _MAX_ELEMENTS)
    # Converting through torch takes longer than the hypervolume of a typical front.
    if type(value) is np.ndarray and value.dtype == np.float64 and np.isfinite(value).all():
        return value
    check_finite(name, tensor := to_real_tensor(name, value))
    return tensor.to("cpu", torch.float64).numpy()


def _combine_gradients(weights: Tensor, gradients: Tensor) -> Tensor:
    return (weights.unsqueeze(-1) * gradients).sum(-2)


def _make_clip_function(gradients: Tensor, x: Any, bounds: Any) -> _ClipFunction | None:
    """Returns a function that zeroes the components blocked by active bounds, or None."""
    if bounds is None:
        return None
    if x is None:
        raise ValueError("bounds requires x, got x=None")
    point, parsed_bounds = to_real_tensor("x", x), parse_bounds(bounds)
    shape = (*gradients.shape[:-2], *gradients.shape[-1:])
    if point.numel() != torch.Size(shape).numel():
        raise ValueError(f"x must have shape {shape}, got {tuple(point.shape)}")
    check_finite("x", point)
    parsed_bounds.check_shape("x", point.shape)
    low, high = (bound.to(point) for bound in parsed_bounds.round_inward(point.dtype).to_tensors())
    at_low, at_high = (
        mask.reshape(shape).to(gradients.device) for mask in (point <= low, point >= high)
    )
    return lambda g: g.masked_fill((at_low & (g > 0)) | (at_high & (g < 0)), 0)


def _compute_min_norm_gradient(gradients: Tensor, clip: _ClipFunction | None) -> Tensor:
    """Minimizes |clip(J^T w)|, whose square is convex and piecewise quadratic, over the simplex."""
    direction = _combine_gradients(min_norm(gradients), gradients)
    if clip is None:
        return direction
    for _ in range(100):
        is_free = clip(direction) == direction
        target = _combine_gradients(min_norm(gradients * is_free.unsqueeze(-2)), gradients)
        if torch.equal(clip(target) == target, is_free):
            return clip(target)
        # The target is on another piece: bisect for the minimum on the segment to it.
        lower, upper = direction, target
        for _ in range(50):
            middle = (lower + upper) / 2
            is_decreasing = (clip(middle) * (target - direction)).sum(-1, keepdim=True) < 0
            lower, upper = middle.where(is_decreasing, lower), upper.where(is_decreasing, middle)
        if torch.equal(upper, direction):
            break
        direction = upper
    return clip(direction)
