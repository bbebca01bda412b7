"""Box bounds, rounded to what the variables' dtype can represent."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from szmod._core.arrays import to_real_tensor
from szmod._core.validation import check_argument, format_value

Bound = float | Tensor


class Bounds(NamedTuple):
    """Scalars stay Python numbers, so that they cost no memory."""

    low: Bound = -math.inf
    high: Bound = math.inf

    @property
    def has_arrays(self) -> bool:
        return isinstance(self.low, Tensor) or isinstance(self.high, Tensor)

    @property
    def is_unbounded(self) -> bool:
        return not self.has_arrays and self == UNBOUNDED

    def to_tensors(self) -> list[Tensor]:
        return [torch.as_tensor(bound, dtype=torch.float64, device="cpu") for bound in self]

    def round_inward(self, dtype: torch.dtype) -> "Bounds":
        """Finite bounds that `dtype` holds exactly, and that allow no more than these do."""
        limit = torch.finfo(dtype).max
        if self.is_unbounded:
            return Bounds(-limit, limit)
        low, high = self.to_tensors()
        near_low, near_high = (bound.clamp(-limit, limit).to(dtype) for bound in (low, high))
        up = near_low.where(near_low >= low, near_low.nextafter(near_low.new_tensor(limit)))
        down = near_high.where(near_high <= high, near_high.nextafter(near_high.new_tensor(-limit)))
        # Bounds too close to hold a number, such as (0.1, 0.1), fix the variable at the nearest.
        empty = up > down
        up, down = torch.where(empty, near_low, up), torch.where(empty, near_low, down)
        return Bounds(up, down) if self.has_arrays else Bounds(up.item(), down.item())

    def check_inside(self, name: str, x: Tensor) -> None:
        """A value such as float32(0.1) counts as inside the bound 0.1 that it was rounded from."""
        if self.is_unbounded:
            return
        low, high = (bound.to(x) for bound in self.to_tensors())
        if not self.has_arrays and low <= x.min() and x.max() <= high:
            return
        for index in map(tuple, ((x < low) | (x > high)).nonzero()[:1].tolist()):
            actual, *box = (t.expand_as(x)[index].item() for t in (x, low, high))
            location = f"at index {index}, outside {box}"
            raise ValueError(f"{name} must lie within bounds, got {actual} {location}")

    def check_shape(self, name: str, shape: torch.Size) -> None:
        for actual in (tuple(bound.shape) for bound in self if isinstance(bound, Tensor)):
            pairs = zip(reversed(actual), reversed(shape), strict=False)
            if len(actual) > len(shape) or any(a not in (1, b) for a, b in pairs):
                raise ValueError(f"bounds of shape {actual} do not fit {name} of shape {(*shape,)}")


UNBOUNDED = Bounds()


def parse_bounds(bounds: Any) -> Bounds:
    """From `(low, high)`, each a number, an array or None."""
    if bounds is None:
        return UNBOUNDED
    check_argument(is_pair(bounds), "bounds must be a pair (low, high)", bounds)
    if isinstance(bounds, list) and all(map(is_pair, bounds)):
        raise ValueError(
            f"bounds must be a tuple (low, high), got the list {format_value(bounds)}, which SciPy "
            "would read as a pair for each variable; for that, pass tuple(zip(*bounds))"
        )
    sides = (UNBOUNDED[i] if bound is None else bound for i, bound in enumerate(bounds))
    low, high = (to_real_tensor("bounds", s).to("cpu", torch.float64, copy=True) for s in sides)
    pairs = zip(reversed(low.shape), reversed(high.shape), strict=False)
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"bounds have shapes {tuple(low.shape)} and {tuple(high.shape)}")
    is_ordered = ((low <= high) & (low < math.inf) & (high > -math.inf)).all()
    check_argument(is_ordered, "bounds must have low <= high and no NaN", bounds)
    return Bounds(*(bound if bound.ndim else bound.item() for bound in (low, high)))


def is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
