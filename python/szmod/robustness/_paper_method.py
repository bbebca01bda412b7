"""The method as the paper states it: full sweeps, MoDo's weights and a gradient step.

Its probes are too small for 8 bits and move one pixel beyond the budget, so they are counted but
never returned. The sample is always the same, so one sweep stands for the step's three.
"""

import math

import numpy as np
import torch
from torch import Tensor

from szmod._api.jacobian import jacobian
from szmod._core.arrays import Indices
from szmod._core.requests import EvaluationGenerator
from szmod._core.validation import get_scheduled_rate
from szmod.robustness._trials import AttackSolver, Budget, Change, Trials
from szmod.robustness._weights import Rule
from szmod_ext import RuleState, get_ops

LR, SMOOTHING = 0.1, 1e-4


def check_paper_arguments(images: Tensor, budget: Budget) -> None:
    if images.element_size() < 4:
        raise ValueError(
            "images must be uint8, float32 or float64 for method='paper', whose probes of "
            f"{SMOOTHING} underflow in 16 bits, got {images.dtype}"
        )
    if budget.queries <= _get_step_cost(images):
        raise ValueError(
            f"max_queries must be at least {_get_step_cost(images) + 1:,} for one step of "
            f"method='paper', which probes every channel of every pixel, got {budget.queries:,}"
        )


class PaperAttack(AttackSolver):
    def __init__(self, trials: Trials, rule: Rule) -> None:
        super().__init__(trials)
        self._rule, self.queries_per_iteration = rule, _get_step_cost(trials.images)
        device, self._step = trials.images.device, 0
        self._low = torch.from_numpy(trials.max_decrease).to(device, torch.float32) / -255
        self._high = torch.from_numpy(trials.max_increase).to(device, torch.float32) / 255
        self._x = torch.zeros_like(self._low)
        initial = RuleState.make_initial(rule.get_initial_weights(2), device)
        self._states = initial.repeat(len(self._x), 1)

    def iterate(self) -> EvaluationGenerator[None]:
        trials, rule, x = self._trials, self._rule, self._x
        settings = rule.kind, get_scheduled_rate("the rule's lr", rule.lr, self._step), rule.rho, 1
        for rows, point, state in zip(trials.rows, x, self._states, strict=True):
            derivatives = _estimate_jacobian(trials, rows, point)
            get_ops(x.device).weigh(derivatives, derivatives, None, state.clone(), state, *settings)
            point -= LR * (RuleState.get_coefficients(state).to(derivatives) @ derivatives).view_as(
                point
            )
        trials.query_count += self.queries_per_iteration - 1
        indices = x.clamp_(self._low, self._high).square().sum(1).topk(self._budget.pixels).indices
        strongest = indices[:, None].expand(-1, x.shape[1], -1)
        kept = x.gather(2, strongest)
        x.zero_().scatter_(2, strongest, kept)
        unit = self._budget.levels if self._budget.three_valued else 1
        deltas = (kept.cpu().double() * 255 / unit).round() * unit
        yield Change(indices.cpu().numpy(), deltas.numpy())
        self._step += 1


def _get_step_cost(images: Tensor) -> int:
    """A sweep, and the check of the new point in 8 bits."""
    return math.prod(images.shape[1:]) + 2


def _estimate_jacobian(trials: Trials, rows: Indices, x: Tensor) -> Tensor:
    images, classifier = trials.images[rows], trials.classifier

    def compute_objectives(points: Tensor) -> tuple[Tensor, Tensor]:
        # Each point meets each image, but only one batch of these pairs is in memory at a time.
        pairs = torch.arange(len(points) * len(rows), device=x.device).split(classifier.batch_size)
        added = points.view(-1, *images.shape[1:])
        batches = (
            (images[part % len(rows)] + added[part // len(rows)]).clamp_(0, 1) for part in pairs
        )
        losses = classifier.compute_losses(batches, np.tile(rows, len(points))).reshape(
            len(points), -1
        )
        return torch.from_numpy(losses.mean(1)).to(x.device), points.norm(dim=1)

    derivatives: Tensor = jacobian(
        compute_objectives, x.flatten(), smoothing=SMOOTHING, vectorized=True
    )
    return derivatives.contiguous()
