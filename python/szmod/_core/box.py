"""The space that a search moves in: flat float64 points that the user's dtype holds exactly."""

import numpy as np
import torch
from numpy.typing import NDArray

from szmod._core.arrays import Floats
from szmod._core.bounds import Bounds

MAX_FINITE_BOUND = 1e150  # a bound beyond this counts as open, as its square would overflow


class Box:
    def __init__(self, bounds: Bounds, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.dtype, self.eps, self.max_value = dtype, torch.finfo(dtype).eps, torch.finfo(dtype).max
        inward = bounds.round_inward(dtype).to_tensors()
        self.low, self.high = (bound.expand(shape).flatten().numpy().copy() for bound in inward)
        self.size = len(self.low)
        self.is_closed = max(-self.low.min(), self.high.max()) < min(
            self.max_value, MAX_FINITE_BOUND
        )
        # An open side is at the dtype's largest number, and differences of two of those overflow.
        self.low, self.high = self.low.clip(-1e300), self.high.clip(None, 1e300)
        self.width = self.high - self.low
        self.movable = np.flatnonzero(self.width > 0)

    def clip_to_bounds(self, points: Floats) -> Floats:
        """The nearest points that are allowed; even NaN gets one. Overwrites `points`."""
        np.fmin(np.fmax(points, self.low, out=points), self.high, out=points)
        if self.dtype == torch.float64:
            return points
        return torch.from_numpy(points).to(self.dtype).double().numpy()

    def is_blocked(self, x: Floats, gradient: Floats) -> NDArray[np.bool_]:
        """Where descent along `gradient` would not move a variable off the bound it has reached."""
        return ((x <= self.low) & (gradient >= 0)) | ((x >= self.high) & (gradient <= 0))

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        return self.clip_to_bounds(self.low + self.width * rng.random((count, self.size)))
