"""What the two solvers that take SZMOD steps share: limits, records and stored state."""

import math
from abc import abstractmethod
from array import array
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import check_finite
from szmod._core.config import RunConfig
from szmod._core.counter import BudgetExhaustedError, EvaluationCounter
from szmod._core.requests import EvaluationGenerator
from szmod._core.status import Status
from szmod._core.validation import check_argument
from szmod._core.variables import ParameterSpec, Variables
from szmod._solvers.base import Progress, Solver

DEFAULT_STEPS, MAX_STEPS, MAX_RECORDS = 500, 2**55, 10**6


class GradientSolver(Solver):
    """Independent runs that advance together. `x` has a leading axis of runs."""

    kind: ClassVar[str]

    def __init__(self, config: RunConfig, x: Tensor) -> None:
        self.config, self.x, self.iteration, self._shape = config, x, 0, (len(x), x[0].numel())
        # Far apart, so that the runs of nearby seeds do not repeat each other.
        self.seeds = [(config.seed + run * 0x9E3779B97F4A7C15) % 2**63 for run in range(len(x))]
        steps, max_evals, cost = config.steps, config.max_evals or math.inf, self._get_step_cost()
        requirement = f"allow one step and the final evaluation, which take {cost + len(x):,}"
        fits = max_evals >= cost + len(x) or steps == 0
        check_argument(fits, f"max_evals must {requirement}", max_evals)
        self.counter = EvaluationCounter(max_evals - len(x))
        # Without the evaluations of a step that failed, which a resumed run repeats.
        self.committed_count = 0
        if steps is None:
            steps = MAX_STEPS if config.max_evals else DEFAULT_STEPS
        self._max_steps = steps
        self._expected_steps = int(min(steps, max(0, self.counter.limit / cost)))
        record_count = max(self._expected_steps, 1) * len(x)
        self.record_interval = 1 if config.has_callback else -(-record_count // MAX_RECORDS)
        self.recorded_steps, self.records = array("q"), array("d")
        self._final_losses: Tensor | None = None
        step, data = config.step, config.data
        self.settings = {
            "x0": x, "data": data and data.arrays, "batch_size": data and data.batch_size,
            "lr": config.lr, "seed": config.seed, "bounds": config.bounds, "update": step.update,
            "smoothing": config.smoothing, "weighting": step.weighting, "central": step.central,
            "directions": step.directions, "weight_directions": step.weight_directions,
            "loop": self.kind,
        }  # fmt: skip

    @abstractmethod
    def run_steps(self, max_count: int) -> EvaluationGenerator[None]: ...

    @abstractmethod
    def evaluate_final_points(self) -> EvaluationGenerator[Tensor]:
        """The objectives at x on all the data, for each run."""

    @abstractmethod
    def get_latest_record(self) -> Tensor:
        """Runs x (losses, weights) x M."""

    @abstractmethod
    def compute_step_sizes(self) -> Tensor | None: ...

    def _get_step_cost(self) -> int:
        (run_count, size), sample_count = self._shape, 1 if self.config.data is None else 3
        return run_count * self.config.step.count_evaluations(size, self.iteration, sample_count)

    def make_variables(self, x: Tensor) -> Variables:
        # Detached, x is its own tensor and not a view, so that autograd can track it.
        bounds, smoothing = self.config.bounds, self.config.smoothing
        return Variables([ParameterSpec(x.detach(), "x", 0, bounds, smoothing)])

    def get_status(self) -> Status:
        return Status.RUNNING if self.iteration < self._max_steps else Status.MAX_STEPS

    def iterate(self) -> EvaluationGenerator[None]:
        self.step_cost = self._get_step_cost()
        count = min(self.counter.remaining / self.step_cost, self._max_steps - self.iteration)
        if count < 1:
            raise BudgetExhaustedError
        return self.run_steps(int(count))

    def finalize(self) -> EvaluationGenerator[None]:
        self.counter.limit = math.inf
        losses = yield from self.evaluate_final_points()
        name = "every objective at the final x"
        check_finite(name, losses if self.config.has_run_axis else losses[0])
        self._final_losses = losses

    def get_progress(self) -> Progress:
        return self.iteration, self._expected_steps, "steps"

    def get_point(self) -> tuple[Tensor, Tensor, Tensor]:
        losses, weights = self.get_latest_record().unbind(1)
        if self._final_losses is None:
            return self.x.clone(), losses, weights
        return self.x, self._final_losses, weights

    def get_history(self) -> tuple[Tensor, Tensor]:
        steps, records = map(torch.from_numpy, map(np.array, (self.recorded_steps, self.records)))
        return steps, records.view(len(steps), len(self.x), 2, self.counter.objective_count)

    def summarize(self, status: Status) -> tuple[Status, bool, str]:
        steps = f"{self.iteration}{' fused' * (self.kind == 'fused')} steps"
        success = status is not Status.MAX_EVALS or self.config.steps is None
        return status, success, self.config.describe_ending(status, steps)

    def state_dict(self) -> dict[str, Any]:
        steps, records = self.get_history()
        return {
            "x": self.x, "step": self.iteration, "nfev": self.committed_count, "records": records,
            "objectives": self.counter.objective_count, "recorded_steps": steps,
        }  # fmt: skip

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.x.copy_(state["x"])
        self.iteration, self.counter.objective_count = state["step"], state["objectives"] or 0
        self.counter.count = self.committed_count = state["nfev"]
        self.recorded_steps = array("q", state["recorded_steps"].numpy().tobytes())
        self.records = array("d", state["records"].numpy().tobytes())
