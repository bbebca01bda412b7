"""A trade-off as one number to minimize: a smoothed maximum of weighted objectives."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch

from szmod._core.arrays import Floats
from szmod_ext import get_ops

CPU_OPS = get_ops(torch.device("cpu"))


class Scalarization(NamedTuple):
    """The maximum of w.u - smoothing |w - center|^2 / 2 on the simplex, for the terms u."""

    rows: Floats
    reference_point: Floats
    smoothing: float
    center: Floats

    @classmethod
    def from_weights(cls, weights: Floats) -> Self:
        return cls(weights[None], np.zeros(1), 1.0, np.ones(1))

    def compute_terms(self, values: Floats) -> Floats:
        return values[..., : self.rows.shape[1]] @ self.rows.T - self.reference_point

    def evaluate(self, values: Floats) -> Floats:
        """One number for each row of values; NaN for those that failed."""
        terms = self.compute_terms(values)
        if len(self.rows) == 1:
            return terms[:, 0]
        weights = np.empty_like(terms)
        unprojected = np.fmax(terms / self.smoothing + self.center, -1e300).clip(None, 1e300)
        CPU_OPS.project_simplex(torch.from_numpy(unprojected), torch.from_numpy(weights))
        return (weights * terms - self.smoothing / 2 * (weights - self.center) ** 2).sum(1)


def maximize_on_simplex(linear: Floats, quadratic: Floats) -> Floats:
    """The w on the simplex that maximizes w.linear - w.quadratic.w / 2.

    With quadratic = L L^T this is the shortest combination of the rows of L - L^-1 linear.
    """
    if len(linear) == 1 or not math.isfinite(quadratic.sum() + linear.sum()):
        return np.full(len(linear), 1 / len(linear))
    sizes = np.sqrt(quadratic.diagonal()) + 1e-150
    eigenvalues, axes = np.linalg.eigh(quadratic / sizes / sizes[:, None])
    roots = np.sqrt(np.maximum(eigenvalues, 1e-12))
    rows = sizes[:, None] * axes * roots - ((linear - linear.max()) / sizes) @ axes / roots
    weights = np.empty((1, len(linear)))
    CPU_OPS.min_norm(torch.from_numpy(rows[None]), torch.from_numpy(weights))
    return weights.ravel()


def compute_violation(values: Floats, objective_count: int) -> Floats:
    return np.maximum(values[..., objective_count:], 0).sum(-1)
