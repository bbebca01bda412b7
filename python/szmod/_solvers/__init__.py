"""Solvers request evaluations, consume their results and report a status."""
