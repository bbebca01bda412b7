"""The directions along which derivatives are estimated. All objectives share them."""

from dataclasses import dataclass

from szmod._core.validation import check_integer

MAX_RANDOM_DIRECTIONS = 2**24


@dataclass(frozen=True)
class Coordinates:
    """Every coordinate in each step, or the next block of a shuffled pass over them.

    Args:
        block: The number of coordinates in a step; None for all.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x - 1) ** 2).sum()
        >>> blocks = szmod.Coordinates(block=2)
        >>> szmod.minimize(fn, [3.0, -2.0, 0.0], lr=0.1, directions=blocks).x.round(2)
        array([1., 1., 1.])
    """

    block: int | None = None

    def __post_init__(self) -> None:
        if self.block is not None:
            object.__setattr__(self, "block", check_integer("block", self.block, 1))

    def get_count(self, size: int, step: int) -> int:
        """How many directions a sweep has. The last block of a pass takes what is left."""
        if self.block is None:
            return size
        return min(self.block, size - step % -(-size // self.block) * self.block)


@dataclass(frozen=True)
class Random:
    """New directions of random signs in each step, averaged to an unbiased estimate.

    A learning rate that suits gradients must shrink by about count / (d + count - 1).

    Args:
        count: The number of directions in a sweep, at most 2^24.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x - 1) ** 2).sum()
        >>> szmod.minimize(fn, [3.0, -2.0], lr=0.1, directions=szmod.Random(8), seed=0).x.round(2)
        array([1., 1.])
    """

    count: int = 16

    def __post_init__(self) -> None:
        count = check_integer("count", self.count, 1, MAX_RANDOM_DIRECTIONS)
        object.__setattr__(self, "count", count)

    def get_count(self, size: int, step: int) -> int:
        return self.count


@dataclass(frozen=True)
class Autograd:
    """Exact Jacobians from autograd, for first-order baselines.

    Example:
        >>> import szmod
        >>> fn = lambda x: ((x - 1) ** 2).sum()
        >>> import torch
        >>> szmod.minimize(fn, torch.zeros(2), lr=0.5, steps=1, directions=szmod.Autograd()).x
        tensor([1., 1.])
    """

    def get_count(self, size: int, step: int) -> int:
        return 0


Directions = Coordinates | Random | Autograd
