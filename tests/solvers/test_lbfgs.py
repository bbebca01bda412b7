"""The L-BFGS history of several objectives."""

import numpy as np
import scipy.optimize

from szmod._solvers.lbfgs import LBFGSHistory


def test_lbfgs_history_matches_scipy_on_weighted_sum():
    rng = np.random.default_rng(0)
    hessians = [root @ root.T + np.eye(7) for root in rng.standard_normal((2, 7, 7))]
    points, history, weights = rng.standard_normal((5, 7)), LBFGSHistory(), np.array([0.3, 0.7])
    for x in points:
        history.add(x, np.array([hessian @ x for hessian in hessians]))
    s = np.diff(points, axis=0)
    y = s @ np.tensordot(weights, hessians, 1)
    initial_scale = s[-1] @ y[-1] / (y[-1] @ y[-1])
    expected = initial_scale * scipy.optimize.LbfgsInvHessProduct(s, initial_scale * y).todense()
    assert np.allclose(history.solve(np.eye(7), weights, np.ones(7)), expected)
