"""The quadratic program that gives the local search its weights."""

import numpy as np
import pytest
import scipy.optimize

from szmod._solvers.scalarization import maximize_on_simplex


@pytest.mark.parametrize(("objective_count", "rank"), [(2, 2), (6, 6), (6, 2)])
def test_simplex_maximum_matches_scipy(objective_count, rank):
    rng = np.random.default_rng(0)
    root, linear = (
        rng.standard_normal((objective_count, rank)),
        rng.standard_normal(objective_count),
    )

    def compute_loss(w):
        return np.square(w @ root).sum() / 2 - w @ linear

    simplex = {
        "bounds": [(0, 1)] * objective_count,
        "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1},
    }
    expected = scipy.optimize.minimize(
        compute_loss, np.ones(objective_count) / objective_count, tol=1e-12, **simplex
    )
    assert compute_loss(maximize_on_simplex(linear, root @ root.T)) == pytest.approx(
        expected.fun, abs=1e-4
    )
