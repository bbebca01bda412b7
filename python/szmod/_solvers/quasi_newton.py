"""The solver of `minimize` without a learning rate."""

import math

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import Floats
from szmod._core.box import Box
from szmod._core.config import MAX_DEFAULT_COORDINATES, RunConfig
from szmod._core.requests import EvaluationGenerator
from szmod._core.status import Status
from szmod._core.validation import check_argument
from szmod._core.weighting import normalize_weights
from szmod._differences.box_basis import BoxCoordinates
from szmod._differences.step_sizes import get_typical_size
from szmod._solvers.base import Search
from szmod._solvers.descent import DescentRun

DEFAULT_STEPS = 2000


class QuasiNewtonSolver(Search):
    """Independent runs, one from each row of x, that take their steps in turn."""

    state_attributes = ("round_count", "runs", "records")

    def __init__(self, config: RunConfig, x: Tensor, preference: object) -> None:
        steps, max_evals, central = config.steps, config.max_evals, config.step.central
        if (size := x[0].numel()) > MAX_DEFAULT_COORDINATES:
            raise ValueError(
                f"without lr, each step evaluates all {size:,} variables, and the limit is "
                f"{MAX_DEFAULT_COORDINATES:,}. Pass lr, with directions=szmod.Random(count) or "
                "szmod.Coordinates(block=...), or speed the objective up with szmod.compile"
            )
        fits = max_evals is None or max_evals >= len(x)
        check_argument(fits, f"max_evals must be at least runs={len(x)}", max_evals)
        self._preference: Floats | None = None
        if preference is not None:
            self._preference = np.array(normalize_weights("preference", preference))
        super().__init__(Box(config.bounds, x.shape[1:], x.dtype), config.seed, max_evals)
        self.config, self._x0, self.runs = config, x, []
        for start in x.reshape(len(x), -1).to("cpu", torch.float64).numpy():
            typical = float(get_typical_size(np.abs(start).max()))
            basis = BoxCoordinates(self.box, typical, config.smoothing, central)
            self.runs.append(DescentRun(start, basis, self._preference))
        self._max_steps = steps if steps is not None else math.inf if max_evals else DEFAULT_STEPS
        self.records: list[list[list[list[float]]]] = []  # steps x runs x (losses, weights) x M
        self.settings = {
            "loop": "own steps", "x0": x, "bounds": config.bounds, "smoothing": config.smoothing,
            "central": central, "preference": self._preference, "seed": config.seed,
        }  # fmt: skip

    def get_iteration(self) -> int:
        return len(self.records)

    def get_status(self) -> Status:
        if all(run.message for run in self.runs):
            return self._get_worst_run().status
        is_done = len(self.records) >= self._max_steps and all(len(r.values) for r in self.runs)
        return Status.MAX_STEPS if is_done else Status.RUNNING

    def _get_worst_run(self) -> DescentRun:
        return min(self.runs, key=lambda run: run.status is Status.CONVERGED)

    def check_objective_count(self, count: int) -> None:
        if self._preference is not None and (length := len(self._preference)) != count:
            raise ValueError(f"preference has {length} entries, but there are {count} objectives")

    def run_round(self, rng: np.random.Generator) -> EvaluationGenerator[None]:
        losses = [run.values.tolist() for run in self.runs]
        for run in self.runs:
            if not len(run.values):
                yield from run.begin(rng)
            elif all(losses) and not run.message:
                yield from run.run_step(rng)
        if all(losses):
            self.records.append([[losses[i], r.weights.tolist()] for i, r in enumerate(self.runs)])

    def get_point(self) -> tuple[Tensor, Tensor, Tensor]:
        unknown = np.full((2, self.counter.objective_count), np.nan)
        latest = [(run.values, run.weights) if len(run.values) else unknown for run in self.runs]
        losses, weights = torch.from_numpy(np.array(latest)).unbind(1)
        x = torch.from_numpy(np.array([run.x for run in self.runs]))
        return x.to(self._x0).view_as(self._x0), losses, weights

    def get_history(self) -> tuple[Tensor, Tensor]:
        shape = len(self.records), len(self.runs), 2, self.counter.objective_count
        records = torch.from_numpy(np.reshape(self.records, shape))
        return torch.arange(len(records), device="cpu"), records

    def compute_step_sizes(self) -> Tensor:
        sizes = np.array([run.basis.get_step_sizes(run.x) for run in self.runs])
        return torch.from_numpy(sizes).view_as(self._x0)

    def summarize(self, status: Status) -> tuple[Status, bool, str]:
        steps = f"{len(self.records)} steps"
        if all(run.message for run in self.runs):
            worst = self._get_worst_run()
            return worst.status, worst.status is Status.CONVERGED, f"{worst.message}, after {steps}"
        goal = ", before a stationary point"
        if any(run.seeks_ideal for run in self.runs):
            goal = ", still seeking each objective's own minimum for the preference"
        success = status is Status.CALLBACK
        return status, success, self.config.describe_ending(status, steps) + goal * (not success)
