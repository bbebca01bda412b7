"""The finite-difference Jacobian estimator, and the choice of its step sizes."""
