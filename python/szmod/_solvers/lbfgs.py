"""One L-BFGS history for every trade-off: it keeps the changes of whole Jacobians."""

import numpy as np

from szmod._core.arrays import Floats
from szmod._core.serialization import Serializable

MAX_PAIRS, MAX_BYTES = 40, 2**27
_UPPER = np.triu(np.ones((MAX_PAIRS, MAX_PAIRS)))


class LBFGSHistory(Serializable):
    state_attributes = ("point", "jacobian", "steps", "changes")

    def __init__(self) -> None:
        self.point: Floats | None = None
        self.jacobian = self.steps = self.changes = np.empty(0)

    def add(self, point: Floats, jacobian: Floats) -> None:
        if self.point is None:
            self.steps, self.changes = np.empty((0, len(point))), np.empty((0, *jacobian.shape))
        elif (step := point - self.point).any():
            useful = min(len(point) + 4, 10 + len(point) // 3)
            kept = max(1, min(MAX_PAIRS - 1, useful, MAX_BYTES // jacobian.nbytes))
            self.steps = np.concatenate([self.steps[-kept:], step[None]])
            self.changes = np.concatenate([self.changes[-kept:], (jacobian - self.jacobian)[None]])
        self.point, self.jacobian = point, jacobian

    def clear(self) -> None:
        self.steps, self.changes = self.steps[:0], self.changes[:0]

    def solve(self, rows: Floats, weights: Floats, free: Floats) -> Floats | None:
        """Each row times the inverse Hessian of the weighted values, on the free variables.

        None if no step has shown positive curvature. This is the compact form of Byrd, Nocedal and
        Schnabel.
        """
        if not len(self.steps):
            return None
        s, y = self.steps * free, (weights @ self.changes) * free
        sy, ss, yy = (np.einsum("ij,ij->i", a, b) for a, b in ((s, y), (s, s), (y, y)))
        if not (usable := sy > 1e-6 * np.sqrt(ss * yy) + 1e-300).any():
            return None
        if not usable.all():
            s, y, sy, yy = s[usable], y[usable], sy[usable], yy[usable]
        inverse = np.linalg.inv((s @ y.T) * _UPPER[: len(s), : len(s)])
        coefficients = rows @ s.T @ inverse.T
        residual = (rows - coefficients @ y) * (sy[-1] / yy[-1])
        result = residual + (coefficients * sy - residual @ y.T) @ inverse @ s
        # With nearly parallel steps, rounding can dominate the result.
        sizes = np.einsum("ij,ij->i", result, rows)
        return result if 0 <= sizes.min() <= sizes.max() < np.inf else None
