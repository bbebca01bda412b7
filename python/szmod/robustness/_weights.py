"""The weights on the two objectives, margin and L2, for a whole batch of searches."""

import numpy as np

from szmod._core.arrays import Floats, Mask
from szmod._core.simplex import project_simplex
from szmod._core.validation import get_scheduled_rate
from szmod._core.weighting import Balanced, MoDo, Static

Rule = Balanced | MoDo | Static

# How much of the running product one probe replaces.
AVERAGING_RATE = 0.05
# Neither objective is ever ignored: a probe that changes only one of them is ranked by that one.
MIN_WEIGHT = 0.02


class Weights:
    """MoDo's rule on a running mean of J J^T, to which each probe adds one column of J.

    `Balanced` scales the rows to equal size and adds a penalty on the first objective. Without
    it, the weights would settle on any Pareto point, not on the one at the decision boundary.
    The `weigh` op cannot take this step: it has no penalty, keeps scales of its own that stop
    shrinking, and serves one search in a call.
    """

    def __init__(self, rule: Rule, groups: int) -> None:
        self._rule, self._step = rule, 0
        self._balanced = isinstance(rule, Balanced)
        self._weights: Floats = np.tile(rule.get_initial_weights(2), (groups, 1))
        self._product = np.zeros((groups, 2, 2))
        self._scales: Floats = np.tile([1.0, 0.0 if self._balanced else 1.0], (groups, 1))

    def observe(self, derivatives: Floats, valid: Mask) -> None:
        """Takes both objectives' derivatives along one direction of unit length."""
        product = derivatives[:, :, None] * derivatives[:, None, :]
        self._product += AVERAGING_RATE * valid[:, None, None] * (product - self._product)
        if self._balanced:
            squares = self._product.diagonal(0, 1, 2)
            measured = (squares > 0).all(1)
            self._scales[measured] = squares[measured] ** -0.5

    def update(self, penalty: Floats) -> None:
        scales, weights = self._scales, self._weights
        gradient = scales * (self._product @ (scales * weights)[..., None])[..., 0]
        gradient += self._rule.rho * weights
        if self._balanced:
            gradient[:, 0] -= penalty
        rate = get_scheduled_rate("the rule's lr", self._rule.lr, self._step)
        self._weights = project_simplex(weights - rate * gradient)
        self._step += 1

    def get_coefficients(self) -> Floats:
        if self._balanced:
            return np.maximum(self._weights, MIN_WEIGHT) * self._scales
        return self._weights
