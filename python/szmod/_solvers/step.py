"""One SZMOD step: estimate the Jacobians, update the weights, and update x.

Nothing changes until every probe has been evaluated and checked, so a step that fails leaves x and
the state as they were. One readback from the device serves all checks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from szmod._core.arrays import get_working_dtype
from szmod._core.config import StepConfig
from szmod._core.directions import Autograd, Directions
from szmod._core.requests import EvaluationGenerator, Sample
from szmod._core.serialization import Serializable
from szmod._core.validation import NonFiniteError, get_scheduled_rate
from szmod._core.variables import Variables
from szmod._core.weighting import MoCo
from szmod._differences.bases import Basis, CoordinateBlock, make_basis
from szmod._differences.calibration import estimate_noise
from szmod._differences.estimator import JacobianEstimate, JacobianEstimator
from szmod._differences.step_sizes import Scales, StepSizes
from szmod_ext import RuleKind, RuleState, Setting


@dataclass
class StepState(Serializable):
    """All that a run carries between steps, apart from x.

    Dictionaries go by the parameters' keys, and hold tensors in the variables' flat order.
    """

    state_attributes = ("seed", "step", "rule", "scales", "moments", "first_updates", "filtered")

    seed: int
    step: int = 0
    rule: Tensor | None = None  # replaced, never changed
    scales: Scales = field(default_factory=lambda: Scales({}, {}))
    moments: dict[int, Tensor] = field(default_factory=dict)
    first_updates: dict[int, int] = field(default_factory=dict)  # the step of each one's first
    filtered: dict[int, Tensor] = field(default_factory=dict)  # MoCo's average Jacobian


class Step:
    def __init__(self, variables: Variables, config: StepConfig, state: StepState) -> None:
        self.variables, self.config, self.state = variables, config, state
        self.losses: list[float] = []  # before the latest step
        self.weights: list[float] = []  # after it
        self.step_sizes = StepSizes(variables, config.central, state.scales)
        self.estimator = self._make_estimator(config.directions)
        directions, rule = config.weight_directions, config.weighting
        self._weight_estimator = directions and self._make_estimator(directions)
        self._masks = variables.is_bounded and rule.kind in (RuleKind.BALANCED, RuleKind.MIN_NORM)
        self._momentum = rule.momentum if isinstance(rule, MoCo) else None
        self._max_rate = 0.0
        self._moments: list[Tensor] = []
        # Checking each sweep at once saves evaluations after a failure, but waits for a GPU.
        self._synchronize, self._is_first = variables.is_cpu, True

    def _make_estimator(self, directions: Directions) -> JacobianEstimator[Basis]:
        return JacobianEstimator(make_basis(self.step_sizes, directions), directions == Autograd())

    def set_rates(self, rates: ArrayLike, max_rate: float, betas: ArrayLike | None = None) -> None:
        """One rate and one pair of Adam's betas for all tensors, or one for each."""
        table, self._max_rate = self.estimator.basis.table, max_rate
        table[:, Setting.RATE] = rates
        if betas is not None:
            table[:, [Setting.BETA1, Setting.BETA2]] = betas

    def run(
        self, samples: Sequence[Sample], may_be_noisy: bool, updates_x: bool = True
    ) -> EvaluationGenerator[tuple[Tensor, Tensor | None]]:
        """The losses on the last sample, and unless it `updates_x`, the flat gradient estimate."""
        state, gradient = self.state, None
        try:
            if may_be_noisy and state.step == 0 and not self.estimator.is_exact:
                yield from estimate_noise(self.step_sizes, samples[0], (state.seed, 0, 0))
            estimate, proposal, average = yield from self._propose(samples, updates_x)
            basis, jacobian = estimate.basis, estimate.jacobian
            if not updates_x:
                gradient = basis.expand(basis.combine(jacobian, proposal)[None])[0]
            elif self.config.adam:
                self._prepare_adam()
        except BaseException:
            self.step_sizes.scales = state.scales
            raise
        try:
            if updates_x:
                basis.update(jacobian, proposal, self._moments, state.seed, state.step)
        finally:  # Ctrl-C arrives only after the kernel has updated x
            state.rule, state.scales, state.step = proposal, self.step_sizes.scales, state.step + 1
            if average is not None:
                parts = self.variables.split(average)
                state.filtered.update(zip(self.variables.keys, parts, strict=True))
        return estimate.summary, gradient

    def _propose(
        self, samples: Sequence[Sample], updates_x: bool
    ) -> EvaluationGenerator[tuple[JacobianEstimate, Tensor, Tensor | None]]:
        """The checked estimate that x descends along, the rule's next state, and MoCo's average."""
        rate = get_scheduled_rate("the rule's lr", self.config.weighting.lr, self.state.step)
        sizes, synchronize = self.step_sizes, self._synchronize or self._is_first
        small = sizes.measure_small_tensors()
        if synchronize and small:
            sizes.track_magnitudes({i: magnitude.item() for i, magnitude in small.items()})
        estimates = yield from self._estimate_jacobians(samples, synchronize)
        *pair, last = estimates
        average = None
        if self._momentum is not None:
            last, average = self._update_jacobian_average(estimates, self._momentum)
            pair = [last] * len(pair)
        proposal = self._update_weights(rate, *pair or [last])

        if synchronize:
            rule_entries, others = proposal.tolist(), last.summary.tolist()
        else:
            summaries = [estimate.summary for estimate in estimates]
            entries = torch.cat([proposal, *small.values(), *summaries]).tolist()
            rule_entries, others = entries[: len(proposal)], entries[len(proposal) :]
            # The sweeps assumed the previous magnitudes, and compiled code skipped its checks.
            self._synchronize = not all(map(math.isfinite, others)) and any(
                estimate.evaluations and estimate.evaluations.are_differences
                for estimate in estimates
            )
            if sizes.track_magnitudes(dict(zip(small, others, strict=False))) or self._synchronize:
                return (yield from self._propose(samples, updates_x))
        for estimate in () if math.isfinite(sum(others)) else estimates:
            estimate.check_finite()
        max_derivative, *losses = others[-last.summary.shape[0] :]
        self._check_update(rule_entries, max_derivative, updates_x)
        self.losses, self._is_first = losses, False
        return last, proposal, average

    def _estimate_jacobians(
        self, samples: Sequence[Sample], synchronize: bool
    ) -> EvaluationGenerator[list[JacobianEstimate]]:
        """Up to two for the weights, and then the one for x."""
        seed, step, estimates = self.state.seed, self.state.step, []
        if len(samples) == 3 or self._weight_estimator:
            estimator = self._weight_estimator or self.estimator
            # MoCo averages its three sweeps, so they share their directions.
            estimator.basis.select_directions(seed, step, self._momentum is not None)
            for sweep, sample in enumerate(samples[:2]):
                estimate = yield from estimator.estimate(sample, (seed, step, sweep), synchronize)
                estimates.append(estimate)
                if synchronize:
                    estimate.check_finite()
        if not estimates or self._weight_estimator or self.estimator.basis.is_random:
            self.estimator.basis.select_directions(seed, step, True)
        last = yield from self.estimator.estimate(samples[-1], (seed, step, 2), synchronize)
        return [*estimates, last]

    def _update_jacobian_average(
        self, estimates: list[JacobianEstimate], momentum: float
    ) -> tuple[JacobianEstimate, Tensor]:
        """MoCo's running average: the estimate that replaces the step's, and the whole average."""
        variables, basis = self.variables, estimates[-1].basis
        jacobian = sum((e.jacobian for e in estimates[1:]), estimates[0].jacobian) / len(estimates)
        if basis.is_random:
            jacobian, basis = basis.expand(jacobian), Basis(self.step_sizes, basis.settings)
        average, is_block = jacobian.mul_(1 - momentum), isinstance(basis, CoordinateBlock)
        if is_block:
            average = jacobian.new_zeros(len(jacobian), variables.size)
        for key, part in zip(variables.keys, variables.split(average), strict=True):
            for row, previous in zip(part, self.state.filtered.get(key, ()), strict=False):
                row.add_(previous.to(row) * (1 if is_block else momentum))
        if is_block:
            average[:, basis.indices] = jacobian.add_(average[:, basis.indices] * momentum)
        return replace(estimates[-1], basis=basis, jacobian=jacobian), average

    def _update_weights(
        self, rate: float, first: JacobianEstimate, second: JacobianEstimate | None = None
    ) -> Tensor:
        rule, current, device = self.config.weighting, self.state.rule, self.variables.device
        if current is None:
            current = RuleState.make_initial(rule.get_initial_weights(len(first.jacobian)), device)
        elif self._is_first:  # the state may come from another device
            current = current.to(device)
        mask, proposal = None, torch.empty_like(current)
        if self._masks:
            mask = first.basis.mark_free(first.jacobian, (second or first).jacobian, current)
        self.variables.ops.weigh(
            first.jacobian, second.jacobian if second else None, mask, current, proposal,
            rule.kind, rate, rule.rho, first.basis.product_scale,
        )  # fmt: skip
        return proposal

    def _check_update(self, entries: list[float], max_derivative: float, updates_x: bool) -> None:
        dtype = self.variables.jacobian_dtype
        if not math.isfinite(sum(entries)):
            raise NonFiniteError(
                f"the product of derivatives as large as {max_derivative:.3g} overflows {dtype}; "
                "scale the objectives down, or lower lr if x has diverged"
            )
        coefficients, weights = RuleState.split_entries(entries)
        max_gradient = max_derivative * sum(coefficients)
        if updates_x and self.config.adam:
            fits = max_gradient * max_gradient < torch.finfo(dtype).max
        else:
            fits = max_gradient * (self._max_rate if updates_x else 1) < self.variables.max_value
        if not fits:
            raise NonFiniteError(
                f"a step with lr={self._max_rate:g} along a gradient of {max_gradient:.3g} "
                "overflows the variables' dtype"
            )
        self.weights = weights

    def _prepare_adam(self) -> None:
        state, keys = self.state, self.variables.keys
        if not self._moments:
            for key, flat in zip(keys, self.variables.tensors, strict=True):
                dtype = get_working_dtype(flat.dtype)
                if key not in state.moments:
                    state.moments[key] = flat.new_zeros(2, len(flat), dtype=dtype)
                    state.first_updates[key] = state.step
                state.moments[key] = state.moments[key].to(flat.device, dtype)
            self._moments = [state.moments[key] for key in keys]
            self._first_updates = np.array([state.first_updates[key] for key in keys])
        self.estimator.basis.table[:, Setting.UPDATE_COUNT] = state.step + 1 - self._first_updates
