"""Detects a piecewise-constant objective, such as a count, and a step that spans its plateaus.

Steps are in units of the variables' size. docs/method.md describes the test.
"""

import itertools
from collections.abc import Callable

import numpy as np

from szmod._core.arrays import Floats, Mask
from szmod._core.requests import EvaluationGenerator

# Until detection, no probe goes much further than the first of these.
FIRST_STEP, SHORTER_STEPS, LONGER_STEPS = 0.1, (0.03, 0.01, 0.003, 0.001), (0.3, 1.0)
MIN_CHANGED_FRACTION = 0.8

# Gives the differences of a sweep with this step.
type Sweep = Callable[[float], EvaluationGenerator[Floats]]


def find_plateau_step(
    base: Floats, is_flat: Mask, sweep: Sweep, usual_step: float, eps: float
) -> EvaluationGenerator[float | None]:
    """`is_flat` tells which differences were zero with the usual step.

    The result is zero if no objective is piecewise constant, and None if none needed the test.
    """
    if not (is_candidate := is_flat.mean(0) > 0.5).any():
        return None
    if not np.isfinite(wide := (yield from sweep(FIRST_STEP))).all():
        return 0.0
    offset = min(usual_step, FIRST_STEP) / 4
    # A smooth objective's rounding makes small plateaus too.
    rounding = eps * (np.abs(base) + np.abs(wide))
    jumps = is_candidate & is_flat & (np.abs(wide) * offset / FIRST_STEP > 4 * rounding)
    if not jumps.any():
        return 0.0
    # After a jump the value is constant again, but after the kink of a hinge it keeps changing.
    is_level = jumps & ((yield from sweep(FIRST_STEP + offset)) == wide)
    detected = (2 * is_level.sum(0) > jumps.sum(0)) & (jumps.sum(0) >= (~is_flat).sum(0))
    return (yield from _select_step(detected, wide, sweep)) if detected.any() else 0.0


def _select_step(detected: Mask, wide: Floats, sweep: Sweep) -> EvaluationGenerator[float]:
    """The next after the shortest that changes about as many probes as a longer one."""

    def get_changed_fraction(differences: Floats) -> float:
        is_finite = np.isfinite(differences).all()
        return float((differences[:, detected] != 0).mean(0).min()) if is_finite else 0

    step, fraction = FIRST_STEP, get_changed_fraction(wide)
    for longer in LONGER_STEPS:
        if fraction >= MIN_CHANGED_FRACTION:
            break
        longer_fraction = get_changed_fraction((yield from sweep(longer)))
        if MIN_CHANGED_FRACTION * longer_fraction <= fraction:
            break
        step, fraction = longer, longer_fraction
    for longer, shorter in itertools.pairwise((FIRST_STEP, *SHORTER_STEPS)):
        if step > FIRST_STEP:
            break
        if get_changed_fraction((yield from sweep(shorter))) < MIN_CHANGED_FRACTION * fraction:
            break
        step = longer
    return step
