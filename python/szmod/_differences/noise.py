"""Measures an objective's noise along a line, in the manner of Moré and Wild's ECnoise.

Distances are in units of the variables' typical size. docs/fronts.md describes the method.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from szmod._core.arrays import Floats
from szmod._core.requests import EvaluationGenerator
from szmod._differences.step_sizes import get_relative_step

# Uneven, so that values rounded to a few decimals cannot lie on a polynomial by chance.
OFFSETS = np.arange(1, 13) + 0.4 * np.sin(np.arange(1, 13) ** 2)
FIRST_COUNT = 4
WIDENING = 30
MAX_OFFSET = 0.5
MAX_NOISE_EVALUATIONS = 48  # counting one at the line's start for each batch
# An error of up to this many epsilons of a value is the rounding that the usual step allows for.
ROUNDING = 100

# Gives a row of values for each distance.
type Line = Callable[[Floats], EvaluationGenerator[Floats]]


class Noise(NamedTuple):
    sigma: Floats  # of each objective
    ratio: float  # the largest quotient of noise and curvature

    def get_eps(self, central: bool) -> float:
        """The machine epsilon whose usual step would balance this noise against curvature."""
        return self.ratio * (3 if central else 0.25)


def _make_residual_map(offsets: Floats, degree: int) -> Floats:
    powers = np.vander(offsets, degree + 1)
    return np.eye(len(offsets)) - powers @ np.linalg.pinv(powers)


_THIRD_DIFFERENCE = _make_residual_map(OFFSETS[:FIRST_COUNT], 2)[1]


def _get_spacing(eps: float) -> float:
    return min(get_relative_step(eps, False), MAX_OFFSET / 16)


def get_first_distances(eps: float) -> Floats:
    """All that a noise-free function needs, unless it is constant along the line."""
    return _get_spacing(eps) * OFFSETS[:FIRST_COUNT]


def measure_noise(values: Floats, evaluate: Line, eps: float) -> EvaluationGenerator[Noise | None]:
    """`values` has a row for each of the first distances. None means no noise."""
    spacing = _get_spacing(eps)
    is_flat, residual = (values[1:] == values[:-1]).any(0), _get_third_difference(values)
    # An objective with a failed evaluation counts as rough.
    is_rough = ~(is_flat | (residual <= _estimate_rounding(values, spacing, eps)))
    if not (is_rough | is_flat).any():
        return None
    sigma = np.zeros(values.shape[1])
    if is_rough.any():
        values = np.vstack([values, (yield from evaluate(spacing * OFFSETS[FIRST_COUNT:]))])
        deviation = _estimate_sigma(values)
        sigma = np.where(
            is_rough & (deviation > _estimate_rounding(values, spacing, eps)), deviation, 0
        )
    # Values that do not change may have been rounded, and then change unevenly on a longer line.
    while is_flat.any() and 5 * WIDENING * spacing <= MAX_OFFSET:
        spacing *= WIDENING
        values = yield from evaluate(spacing * OFFSETS[:FIRST_COUNT])
        change, residual = np.abs(np.diff(values, axis=0)).min(0), _get_third_difference(values)
        estimate = np.maximum(residual, change / (3 * WIDENING))
        is_rounded = is_flat & (change > 0) & (residual > 1e-4 * change)
        sigma = np.where(
            is_rounded & (estimate > _estimate_rounding(values, spacing, eps)), estimate, sigma
        )
        is_flat &= ~(change > 0)
    if not sigma.any():
        return None
    return Noise(sigma, (yield from _estimate_ratio_to_curvature(sigma, evaluate)))


def _get_third_difference(values: Floats) -> Floats:
    return np.abs(_THIRD_DIFFERENCE @ (values - values[0]))


def _estimate_rounding(values: Floats, spacing: float, eps: float) -> Floats:
    """Both the values and the variables are rounded."""
    high, low = np.fmax.reduce(values), np.fmin.reduce(values)
    size: Floats = np.abs(high) + (high - low) / (spacing * len(values))
    return ROUNDING * eps * size


def _estimate_sigma(values: Floats) -> Floats:
    """The deviation from the best cubic, which is what fourth differences measure."""
    is_finite = np.isfinite(values).all(1)
    if is_finite.sum() < 7:
        return np.zeros(values.shape[1])
    residuals = _make_residual_map(OFFSETS[is_finite], 3) @ (
        values[is_finite] - values[is_finite][0]
    )
    return np.sqrt(np.square(residuals).sum(0) / (is_finite.sum() - 4))


def _estimate_ratio_to_curvature(sigma: Floats, evaluate: Line) -> EvaluationGenerator[float]:
    """Takes the curvature from the shortest second difference that clearly exceeds the noise."""
    spans = MAX_OFFSET / 2 / 4.0 ** np.arange(4, -1, -1)
    values = yield from evaluate(np.concatenate([[spans[0] / WIDENING], spans, 2 * spans]))
    base, near, far = values[0], *np.split(values[1:], 2)
    second_difference, first_difference = np.abs(base - 2 * near + far), np.abs(far - base)
    ratios = []
    for m in np.flatnonzero(sigma):
        # Along one line the curvature may vanish by chance; the derivative then estimates it.
        candidates = [
            (change[:, m] / span)[change[:, m] > 10 * sigma[m]][:1]
            for change, span in ((second_difference, spans**2), (first_difference, 2 * spans))
        ]
        if len(curvatures := np.concatenate(candidates)):
            ratios.append(sigma[m] / curvatures.max())
    return float(max(ratios, default=spans[-1] ** 2 / 10))
