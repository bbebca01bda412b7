"""Backends call the objective: point by point, in batches, on workers or across ranks."""
