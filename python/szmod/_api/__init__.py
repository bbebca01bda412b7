"""The public interfaces. They validate arguments, and assemble a solver, a driver and a result."""
