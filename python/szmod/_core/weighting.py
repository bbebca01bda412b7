"""Weight rules. These are frozen settings; the formulas are in csrc/include/szmod/rules.h."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from szmod._core.arrays import Array, to_real_tensor
from szmod._core.validation import Schedule, check_argument, check_number, check_schedule
from szmod_ext import MAX_OBJECTIVES, RuleKind

Weights = Sequence[float] | Array


class Weighting:
    """The settings that the step reads from every rule."""

    kind: ClassVar[int]
    lr: Schedule
    rho: float
    initial: Weights | None

    def __post_init__(self) -> None:
        # Kernels take all three from every rule, whichever of them are its own fields.
        fields = vars(self)
        fields["lr"] = check_schedule("the rule's lr", fields.get("lr", 0.0))
        fields["rho"] = check_number("rho", fields.get("rho", 0.0))
        initial = fields.get("initial")
        fields["initial"] = None if initial is None else normalize_weights("initial", initial)

    def get_initial_weights(self, count: int) -> list[float]:
        if self.initial is None:
            return [1 / count] * count
        if (length := len(self.initial)) != count:
            raise ValueError(f"{self} has {length} weights, but there are {count} objectives")
        return list(self.initial)


@dataclass(frozen=True)
class Balanced(Weighting):
    """MoDo's rule on gradients scaled to equal size, so that units do not matter.

    Args:
        lr: The rule's learning rate, or a function of the step's number.
        initial: The first weights, scaled to sum to one; by default they are equal.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x**2).sum(), ((x - 1) ** 2).sum())
        >>> result = szmod.minimize(fn, [3.0, -2.0], lr=0.1, weighting=szmod.Balanced())
        >>> result.x.round(1)
        array([0.5, 0.5])
    """

    kind = RuleKind.BALANCED
    lr: Schedule = 0.05
    _: KW_ONLY
    initial: Weights | None = None


@dataclass(frozen=True)
class MoDo(Weighting):
    """The paper's rule: w <- project_simplex(w - lr * (J1 J2^T w + rho * w)).

    Args:
        lr: The rule's learning rate, or a function of the step's number.
            A good one is proportional to the inverse square of the gradients' size.
        rho: Regularizes the weights towards equality.
        initial: The first weights, scaled to sum to one; by default they are equal.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x**2).sum(), ((x - 1) ** 2).sum())
        >>> result = szmod.minimize(fn, [3.0, -2.0], lr=0.1, weighting=szmod.MoDo(0.01))
        >>> result.x.round(1)
        array([0.5, 0.5])
    """

    kind = RuleKind.MODO
    lr: Schedule = 1e-3
    rho: float = 0.0
    _: KW_ONLY
    initial: Weights | None = None


@dataclass(frozen=True)
class MoCo(Weighting):
    """MoDo's rule on a running average of the Jacobians, which also moves x.

    The average takes M x d numbers.

    Args:
        lr: The rule's learning rate, or a function of the step's number.
        momentum: The weight of the previous average, from 0 to below 1.
        rho: Regularizes the weights towards equality.
        initial: The first weights, scaled to sum to one; by default they are equal.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x**2).sum(), ((x - 1) ** 2).sum())
        >>> result = szmod.minimize(fn, [3.0, -2.0], lr=0.1, weighting=szmod.MoCo(0.01))
        >>> result.x.round(1)
        array([0.5, 0.5])
    """

    kind = RuleKind.MODO
    lr: Schedule = 0.1
    momentum: float = 0.9
    rho: float = 0.0
    _: KW_ONLY
    initial: Weights | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["momentum"] = check_number("momentum", self.momentum, below=1)


@dataclass(frozen=True, kw_only=True)
class MGDA(Weighting):
    """The exact min-norm weights of each step's gradients.

    Args:
        initial: The first weights, scaled to sum to one; by default they are equal.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x**2).sum(), ((x - 1) ** 2).sum())
        >>> result = szmod.minimize(fn, [3.0, -2.0], lr=0.1, weighting=szmod.MGDA())
        >>> result.x.round(1)
        array([0.5, 0.5])
    """

    kind = RuleKind.MIN_NORM
    initial: Weights | None = None


@dataclass(frozen=True)
class Static(Weighting):
    """Fixed weights.

    Args:
        weights: One for each objective, none negative. They are scaled to sum to one.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x**2).sum(), ((x - 1) ** 2).sum())
        >>> result = szmod.minimize(fn, [3.0, -2.0], lr=0.1, weighting=szmod.Static([4, 1]))
        >>> result.x.round(1)
        array([0.2, 0.2])
    """

    kind = RuleKind.STATIC
    weights: Weights

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["weights"] = vars(self)["initial"] = normalize_weights("weights", self.weights)


def normalize_weights(name: str, weights: object) -> tuple[float, ...]:
    tensor = to_real_tensor(name, weights, MAX_OBJECTIVES).double()
    total = tensor.sum().item()
    is_valid = tensor.ndim == 1 and 0 < total < math.inf and tensor.min() >= 0
    requirement = "be a list of finite weights, none negative and not all zero"
    check_argument(is_valid, f"{name} must {requirement}", weights)
    return tuple((tensor / total).tolist())
