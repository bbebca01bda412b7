"""The solver for a whole Pareto front."""
