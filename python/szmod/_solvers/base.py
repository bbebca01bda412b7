"""The protocol between solvers and the driver."""

from abc import ABC, abstractmethod

import numpy as np

from szmod._core.arrays import Floats
from szmod._core.box import Box
from szmod._core.counter import EvaluationCounter
from szmod._core.requests import EvaluationGenerator
from szmod._core.serialization import Serializable
from szmod._core.status import Backend, Status

# How much is completed, of what total, and in what unit.
type Progress = tuple[int, float, str]


class Solver(Serializable, ABC):
    """Between iterations, all that it needs in order to continue is in its `state_dict`."""

    settings: dict[str, object]  # those that a checkpoint must have been made with
    counter: EvaluationCounter
    backend: Backend | None = None  # if it evaluates most points without requests

    @abstractmethod
    def get_status(self) -> Status:
        """`Status.RUNNING` if it needs another iteration."""

    @abstractmethod
    def iterate(self) -> EvaluationGenerator[None]:
        """Complete at least one iteration, or raise `BudgetExhaustedError`."""

    def finalize(self) -> EvaluationGenerator[None]:
        """Runs after the last iteration, unless an exception ended it."""
        yield from ()

    @abstractmethod
    def get_progress(self) -> Progress: ...

    def get_iteration(self) -> int:
        """It increases when a step has been committed."""
        return self.get_progress()[0]


class Search(Solver):
    """A solver on the host that tolerates failed evaluations. It runs under a `Journal`.

    Besides a `ProbeRequest`, it may yield a matrix of points, and is sent a row of values for each.
    A row holds the objectives and then the constraints, and is all NaN after a failure.
    """

    def __init__(self, box: Box, seed: int, max_evals: int | None) -> None:
        self.box, self.seed, self.counter = box, seed, EvaluationCounter(max_evals)
        self.round_count = 0

    def iterate(self) -> EvaluationGenerator[None]:
        yield from self.run_round(np.random.default_rng([self.seed, self.round_count]))
        self.round_count += 1

    def get_progress(self) -> Progress:
        return self.counter.count, self.counter.limit, "evaluations"

    def get_iteration(self) -> int:
        return self.round_count

    @abstractmethod
    def run_round(self, rng: np.random.Generator) -> EvaluationGenerator[None]: ...

    @abstractmethod
    def check_objective_count(self, count: int) -> None: ...

    def record_evaluations(self, points: Floats, values: Floats) -> None:
        """Gets each matrix of points with its values, even one that the budget truncated."""
