"""Runs that return to Python for every sweep."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.config import ADAM_BETAS, RunConfig
from szmod._core.data import BatchSampler
from szmod._core.requests import EvaluationGenerator, ValueRequest
from szmod._core.validation import get_scheduled_rate
from szmod._core.variables import Variables
from szmod._differences.noise import MAX_NOISE_EVALUATIONS
from szmod._solvers.gradient import GradientSolver
from szmod._solvers.step import Step, StepState
from szmod_ext import RuleState


class Run(Step):
    """A step with its learning rate and its batches."""

    def __init__(self, config: RunConfig, variables: Variables, state: StepState) -> None:
        super().__init__(variables, config.step, state)
        self._lr, self._sampler = config.lr, BatchSampler(config.data, state.seed)
        rate = 0.0 if callable(config.lr) else config.lr
        self.set_rates(rate, rate, ADAM_BETAS)

    def advance(self, may_be_noisy: bool = False) -> EvaluationGenerator[object]:
        if callable(self._lr):
            rate = get_scheduled_rate("lr", self._lr, self.state.step)
            self.set_rates(rate, rate)
        return self.run(self._sampler.get_samples(self.state.step), may_be_noisy)


class StepwiseSolver(GradientSolver):
    kind = "stepwise"

    def __init__(self, config: RunConfig, x: Tensor, may_be_noisy: bool) -> None:
        super().__init__(config, x)
        self._may_be_noisy = may_be_noisy
        variables, states = map(self.make_variables, x), map(StepState, self.seeds)
        self._runs = [Run(config, *pair) for pair in zip(variables, states, strict=True)]

    def run_steps(self, max_count: int) -> EvaluationGenerator[None]:
        """One step, so that a failure leaves the runs at most one apart."""
        counter, iteration, runs = self.counter, self.iteration, self._runs
        for run in runs:
            if run.state.step > iteration:
                continue
            noise_cost = self.step_cost // len(runs) + MAX_NOISE_EVALUATIONS
            try:
                yield from run.advance(self._may_be_noisy and counter.remaining >= noise_cost)
            finally:
                if run.state.step > iteration:
                    self.committed_count = counter.count
                    if run is runs[-1]:
                        self._end_iteration()

    def _end_iteration(self) -> None:
        if self.iteration % self.record_interval == 0:
            self.recorded_steps.append(self.iteration)
            for run in self._runs:
                self.records.fromlist(self._get_record(run))
        self.iteration += 1

    def _get_record(self, run: Run) -> list[float]:
        count, weights = self.counter.objective_count, run.weights
        if not weights and run.state.rule is not None:
            weights = RuleState.get_weights(run.state.rule).tolist()
        elif not weights and count:
            weights = self.config.step.weighting.get_initial_weights(count)
        return (run.losses or [math.nan] * count) + weights

    def get_latest_record(self) -> Tensor:
        records = torch.from_numpy(np.array(list(map(self._get_record, self._runs))))
        return records.view(len(records), 2, self.counter.objective_count)

    def evaluate_final_points(self) -> EvaluationGenerator[Tensor]:
        sample, losses = (self.config.data.all_rows,) if self.config.data else (), []
        for run in self._runs:
            key = run.state.seed, run.state.step, 3
            losses.append((yield ValueRequest(run.variables, sample, key))[0])
        return torch.stack(losses)

    def compute_step_sizes(self) -> Tensor | None:
        sizes = [run.estimator.basis.compute_step_sizes() for run in self._runs]
        return torch.stack([size[0] for size in sizes if size]) if all(sizes) else None

    def state_dict(self) -> dict[str, Any]:
        ahead = [[self._get_record(r)] * (r.state.step > self.iteration) for r in self._runs]
        states = [run.state.state_dict() for run in self._runs]
        return super().state_dict() | {"stepwise": {"states": states, "records_ahead": ahead}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for i, run in enumerate(self._runs):
            run.state.load_state_dict(state["stepwise"]["states"][i])
            run.step_sizes.scales = run.state.scales
            for record in state["stepwise"]["records_ahead"][i]:
                run.losses = record[: self.counter.objective_count]
