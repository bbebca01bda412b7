"""Learning rate schedules, and the settings of the paper's theorems.

A schedule is any function from the zero-based step index to a rate. The theorems' settings are
keyword arguments of `minimize`: `minimize(fn, x0, data=z, **conflict_avoidance(10_000))`.
"""

import math
from dataclasses import dataclass
from typing import TypedDict

from szmod._core.validation import check_integer, check_number
from szmod._core.weighting import MoDo

__all__ = ["Power", "conflict_avoidance", "non_convex", "strongly_convex"]


@dataclass(frozen=True)
class Power:
    """The power-law schedule `initial * (step + 1) ** -decay`.

    Args:
        initial: The rate at step 0.
        decay: The exponent of the decay. 0 gives a constant rate.

    Returns:
        A callable that maps the zero-based step index to the rate.

    Raises:
        TypeError: If `initial` or `decay` is not a number.
        ValueError: If `initial` or `decay` is negative or not finite.

    Example:
        >>> import szmod
        >>> schedule = szmod.schedules.Power(0.1, decay=0.5)
        >>> [round(schedule(step), 6) for step in (0, 3, 99)]
        [0.1, 0.05, 0.01]
    """

    initial: float
    decay: float = 0.5

    def __post_init__(self) -> None:
        vars(self).update({name: check_number(name, value) for name, value in vars(self).items()})

    def __call__(self, step: int) -> float:
        return self.initial * math.pow(step + 1, -self.decay)


class _TheoremSettings(TypedDict):
    steps: int
    lr: float
    weighting: MoDo
    smoothing: float


def conflict_avoidance(steps: int) -> _TheoremSettings:
    """Returns the settings of the conflict avoidance theorem.

    With T steps, the mean E_ca decreases as T^(-1/4), and the mean R_opt as T^(-1/8).

    Args:
        steps: The number of steps T.

    Returns:
        A dict of keyword arguments for `minimize`: `steps` = T, `lr` = T^(-3/4),
        `weighting` = MoDo(T^(-1/4)) and `smoothing` = T^(-1/4) / 10.

    Raises:
        TypeError: If `steps` is not an integer.
        ValueError: If `steps` is not from 1 to 2**63 - 1.

    Example:
        >>> import szmod
        >>> settings = szmod.schedules.conflict_avoidance(10_000)
        >>> round(settings["lr"], 6), round(settings["smoothing"], 6)
        (0.001, 0.01)
    """
    gamma = check_integer("steps", steps, 1) ** -0.25
    return _TheoremSettings(
        steps=steps, lr=steps**-0.75, weighting=MoDo(gamma), smoothing=gamma / 10
    )


def non_convex(samples: int) -> _TheoremSettings:
    """Returns the settings of the theorem for non-convex objectives.

    With n samples, the population risk R_pop decreases as n^(-1/6).

    Args:
        samples: The number of training samples n.

    Returns:
        A dict of keyword arguments for `minimize`: `steps` = T = round(n^(2/3)), `lr` = T^(-1/2),
        `weighting` = MoDo(T^(-1/2)) and `smoothing` = n^(-1/6).

    Raises:
        TypeError: If `samples` is not an integer.
        ValueError: If `samples` is not from 1 to 2**63 - 1.

    Example:
        >>> import szmod
        >>> settings = szmod.schedules.non_convex(1000)
        >>> settings["steps"], round(settings["lr"], 6)
        (100, 0.1)
    """
    steps = round(check_integer("samples", samples, 1) ** (2 / 3))
    rate = steps**-0.5
    return _TheoremSettings(
        steps=steps, lr=rate, weighting=MoDo(rate), smoothing=samples ** (-1 / 6)
    )


def strongly_convex(samples: int, variables: int) -> _TheoremSettings:
    """Returns the settings of the theorem for strongly convex objectives.

    With n samples, the population risk R_pop decreases as n^(-1/2). The theorem requires a weight
    rate in o(1 / T).

    Args:
        samples: The number of training samples n.
        variables: The number of variables d.

    Returns:
        A dict of keyword arguments for `minimize`: `steps` = T = n^2, `lr` = T^(-1/2),
        `weighting` = MoDo(T^(-3/2)) and `smoothing` = 1 / (n d).

    Raises:
        TypeError: If `samples` or `variables` is not an integer.
        ValueError: If `samples` or `variables` is not from 1 to 2**63 - 1.

    Example:
        >>> import szmod
        >>> settings = szmod.schedules.strongly_convex(samples=50, variables=10)
        >>> settings["steps"], round(settings["lr"], 6), round(settings["smoothing"], 6)
        (2500, 0.02, 0.002)
    """
    steps = check_integer("samples", samples, 1) ** 2
    smoothing = 1 / (samples * check_integer("variables", variables, 1))
    return _TheoremSettings(
        steps=steps, lr=steps**-0.5, weighting=MoDo(steps**-1.5), smoothing=smoothing
    )
