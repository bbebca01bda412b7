"""Runs in the fused loop, which returns to Python only between chunks of steps."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import EPS, Floats, to_real_tensor
from szmod._core.config import ADAM_BETAS, RunConfig
from szmod._core.data import BatchSampler
from szmod._core.directions import Coordinates
from szmod._core.function import FusedKernel, FusedProblem
from szmod._core.requests import EvaluationGenerator, Precision
from szmod._core.status import Backend
from szmod._core.validation import NonFiniteError, get_scheduled_rate
from szmod._core.weighting import MoCo
from szmod._differences import step_sizes
from szmod._differences.bases import Basis
from szmod._differences.estimator import JacobianEstimator
from szmod._solvers.gradient import GradientSolver
from szmod._solvers.step import StepState
from szmod._solvers.stepwise import Run
from szmod._torch_compat import copy_tensors
from szmod_ext import RuleState, Setting

SECONDS_PER_CHUNK = 0.25


def make_fused_problem(config: RunConfig, x: Tensor) -> FusedProblem | None:
    """None unless the fused loop supports these settings."""
    step, data = config.step, config.data
    rows: Any = None
    if x.itemsize < 4 or isinstance(step.weighting, MoCo) or (data and data.is_tuple):
        return None
    if step.directions != Coordinates() or step.weight_directions:
        return None
    if data and isinstance(rows := data.all_rows, np.ndarray) and rows.dtype.kind in "biu":
        rows = torch.tensor(rows.astype(rows.dtype.newbyteorder("=")))
    if rows is not None:
        rows = (rows if isinstance(rows, Tensor) else to_real_tensor("data", rows)).to(x.device)
    return FusedProblem(x[0], config.bounds, rows, data.batch_size if data else 1)


class FusedSolver(GradientSolver):
    kind, backend = "fused", Backend.FUSED

    def __init__(
        self, config: RunConfig, x: Tensor, fn: Any, problem: FusedProblem, kernel: FusedKernel
    ) -> None:
        super().__init__(config, x)
        self._fn, self._problem, self._kernel, data = fn, problem, kernel, problem.data
        self._rows = None if data is None else data.to(x).reshape(len(data), -1).contiguous()
        self.counter.objective_count = kernel.objective_count
        self._flat, box = x.view(len(x), -1), x.new_empty(2, *x.shape[1:])
        box[0], box[1] = config.bounds.round_inward(x.dtype)
        self._box = box.view(2, -1)
        self._seeds = torch.tensor(self.seeds, device=x.device)
        self._completed = torch.empty_like(self._seeds)
        weights = config.step.weighting.get_initial_weights(kernel.objective_count)
        self._rule_state = RuleState.make_initial(weights, x.device).repeat(len(x), 1)
        self._moments = x.new_zeros(len(x), 2, len(box[0].view(-1))) if config.step.adam else None
        self._chunk_size = 1
        # Each run's typical size, and its step across plateaus or zero.
        self._typical, self._plateaus = self._measure_sizes(), np.zeros(len(x))
        is_uncertain = (self._typical < step_sizes.SMALL_SIZE) | kernel.may_be_piecewise_constant
        uncalibrated = np.flatnonzero(is_uncertain & (config.smoothing is None)).tolist()
        self._uncalibrated_starts = {run: x[run].clone() for run in uncalibrated}
        self._settings: Tensor | None = None

    def _measure_sizes(self) -> Floats:
        return step_sizes.get_typical_size(
            self._flat.abs().amax(1).cpu().numpy().astype(np.float64)
        )

    def _calibrate(self) -> EvaluationGenerator[None]:
        config = self.config
        for run, start in self._uncalibrated_starts.items():
            sizes = step_sizes.StepSizes(self.make_variables(start), config.step.central)
            sample = BatchSampler(config.data, self.seeds[run]).get_samples(0)[0]
            (yield from JacobianEstimator(Basis(sizes)).estimate(sample, (0, 0, 0))).check_finite()
            self._typical[run] = typical = sizes.scales.typical[0]
            # Narrow plateaus may be detected as hidden rounding, which the loop has no setting for.
            rounding_step = sizes.relative * typical if sizes.scales.hidden_eps else 0.0
            self._plateaus[run] = sizes.get_plateau_steps()[0] or rounding_step
        self._uncalibrated_starts = {}
        self._settings = self._make_settings(self._typical).to(self.x.device)

    def _make_settings(self, typical: Floats) -> Tensor:
        table, eps = np.zeros((len(typical), Setting.WIDTH)), EPS[self.x.dtype]
        smoothing, central = np.array(self.config.smoothing or math.nan), self.config.step.central
        step_sizes.write_coordinate_steps(table, typical, smoothing, Precision(eps, eps), central)
        step_sizes.write_plateau_steps(table, self._plateaus)
        table[:, Setting.BETA1], table[:, Setting.BETA2] = ADAM_BETAS
        return torch.from_numpy(table)

    def run_steps(self, max_count: int) -> EvaluationGenerator[None]:
        if self._settings is None:
            with self.counter.suspend():
                yield from self._calibrate()
        if self.iteration and self.config.has_callback:
            self._refresh_kernel()
        start_time, count = time.perf_counter(), min(max_count, self._chunk_size)
        rates, failed_run = self._get_rates(count), None
        mutated = [t for t in (self._flat, self._rule_state, self._moments) if t is not None]
        backup = [tensor.clone() for tensor in mutated]
        try:
            steps, records = self._launch(rates, count)
            if (completed := int(self._completed.min())) < count:
                # Bring all runs to the last step that every one of them completed.
                count, failed_run = completed, int(self._completed.argmin())
                copy_tensors(mutated, backup)
                steps, records = self._launch(rates[: max(count, 1)], count)
            record_bytes = records.cpu().numpy().tobytes()
        except BaseException:
            copy_tensors(mutated, backup)
            raise
        self.recorded_steps.frombytes(steps.tobytes())
        self.records.frombytes(record_bytes)
        self.counter.count = self.committed_count = self.counter.count + count * self.step_cost
        self.iteration += count
        if failed_run is not None:
            with self.counter.suspend():
                yield from self._explain_failure(failed_run)
        if not self.config.has_callback:
            growth = min(SECONDS_PER_CHUNK / (time.perf_counter() - start_time), 1000)
            self._chunk_size = max(1, int(count * growth))

    def _refresh_kernel(self) -> None:
        """A callback may have changed what fn has captured."""
        kernel, count = self._fn.make_kernel(self._problem), self._kernel.objective_count
        if kernel is None or kernel.objective_count != count:
            raise ValueError(
                f"fn changed after {self.iteration} steps, and no longer fits the fused loop with "
                f"{count} objectives; start a new run from this error's result"
            )
        self._kernel = kernel

    def _get_rates(self, count: int) -> Tensor:
        schedules = {"lr": self.config.lr, "the rule's lr": self.config.step.weighting.lr}
        rates = np.empty((count if any(map(callable, schedules.values())) else 1, 2))
        steps = range(self.iteration, self.iteration + len(rates))
        for column, (name, rate) in enumerate(schedules.items()):
            rates[:, column] = [get_scheduled_rate(name, rate, step) for step in steps]
        return torch.from_numpy(rates).to(self.x.device)

    def _launch(self, rates: Tensor, count: int) -> tuple[Any, Tensor]:
        """The numbers of the recorded steps, and their records."""
        first, interval, step = self.iteration, self.record_interval, self.config.step
        steps = np.arange(first + -first % interval, first + count, interval)
        records = rates.new_empty(len(steps), len(self.x), 2, self._kernel.objective_count)
        assert self._settings is not None
        self._kernel.run(
            self._flat, self._kernel.constants, self._rows, self._box, self._settings,
            self._moments, self._rule_state, self._seeds, rates, records, self._completed,
            step.weighting.kind, step.weighting.rho, step.central, self._problem.batch_size,
            first, count, interval,
        )  # fmt: skip
        return steps, records

    def _explain_failure(self, run: int) -> EvaluationGenerator[None]:
        """Repeats the step outside the loop, where errors can name objective and coordinate."""
        typical = float(self._typical[run])
        scales = step_sizes.Scales(
            {0: typical}, {0: 0.0}, (), 0.0, float(self._plateaus[run]) / typical
        )
        state = StepState(self.seeds[run], self.iteration, self._rule_state[run], scales)
        yield from Run(self.config, self.make_variables(self.x[run].clone()), state).advance()
        raise NonFiniteError(f"the derivatives of run {run} overflow {self.x.dtype}; lower lr")

    def get_latest_record(self) -> Tensor:
        weights = RuleState.get_weights(self._rule_state).cpu()
        latest = np.array(self.records[-2 * weights.numel() :] or [math.nan] * 2 * weights.numel())
        return torch.stack([torch.from_numpy(latest).view(len(weights), 2, -1)[:, 0], weights], 1)

    def evaluate_final_points(self) -> EvaluationGenerator[Tensor]:
        yield from ()
        self.counter.add_evaluations(len(self.x))
        return self._fn.evaluate_points(self.x, self._problem.data)

    def compute_step_sizes(self) -> Tensor:
        typical = self._typical
        if (is_tracked := typical < step_sizes.SMALL_SIZE).any():
            typical = np.maximum(typical, self._measure_sizes() * is_tracked)
        low, high = ([bound] * len(self.x) for bound in self._box)
        sizes = step_sizes.compute_step_sizes(
            self._flat.unbind(), low, high, self._make_settings(typical)
        )
        return sizes.view_as(self.x).to(self.x.dtype)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "fused": {"rule": self._rule_state, "moments": self._moments}
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rule_state.copy_(state["fused"]["rule"])
        if self._moments is not None:
            self._moments.copy_(state["fused"]["moments"])
