"""The count of evaluations, and the budget that limits it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from szmod._core.serialization import Serializable


class BudgetExhaustedError(Exception):
    """The next evaluations would exceed max_evals."""


class EvaluationCounter(Serializable):
    state_attributes = ("count", "failure_count", "objective_count", "constraint_count")

    def __init__(self, limit: float | None = None) -> None:
        self.limit = math.inf if limit is None else limit
        self.count = self.failure_count = 0
        self.objective_count = self.constraint_count = 0  # until an evaluation has succeeded

    @property
    def remaining(self) -> float:
        return self.limit - self.count

    def add_evaluations(self, count: int) -> None:
        if self.count + count > self.limit:
            raise BudgetExhaustedError
        self.count += count

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Evaluations in the block are neither counted nor limited."""
        count, limit, self.limit = self.count, self.limit, math.inf
        try:
            yield
        finally:
            self.count, self.limit = count, limit
