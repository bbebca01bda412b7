"""One step of a local solve: a Jacobian, a quasi-Newton direction and a line search."""

from typing import Any, NamedTuple

import numpy as np

from szmod._core.arrays import Floats
from szmod._core.requests import EvaluationGenerator
from szmod._core.serialization import Serializable
from szmod._differences.box_basis import BoxCoordinates
from szmod._differences.estimator import JacobianEstimator
from szmod._solvers.lbfgs import LBFGSHistory
from szmod._solvers.scalarization import Scalarization, compute_violation, maximize_on_simplex

INITIAL_LENGTHS = np.array([0.25, 0.5, 0.75, 1, 1.4, 2, 3, 8])
LENGTH_FACTORS = 3.0 ** np.arange(1, 9)
# Constraints enter a step as objectives that are this much steeper, and only the nearest of them.
CONSTRAINT_WEIGHT, MAX_NEAR_CONSTRAINTS, MAX_REPAIRS = 30.0, 64, 3
MAX_DISTORTION = 1e3  # of one variable's length against another's, relative to their sizes


class Direction(NamedTuple):
    step: Floats
    weights: Floats  # of the scalarization's terms
    free: Floats  # one for the variables that no bound blocks, and else zero
    multipliers: Floats  # of the constraints


class LineSearchResult(NamedTuple):
    x: Floats
    values: Floats
    decrease: float  # of the merit function; infinite for a step towards feasibility
    direction: Direction
    has_failures: bool  # most points of a batch along the line could not be evaluated


class LocalSearch(Serializable):
    """`linearize` sets the point, with its values and Jacobian, that the other methods work at."""

    state_attributes = ("basis", "lbfgs", "lengths")

    def __init__(self, basis: BoxCoordinates) -> None:
        self.box, self.basis, self.lbfgs = (box := basis.box), basis, LBFGSHistory()
        self.estimator = JacobianEstimator(basis)
        # Directions and Jacobians are in units of these lengths.
        self.lengths: Floats = np.where(box.is_closed & (box.width > 0), box.width, 1.0)

    def rescale(self, x: Floats) -> bool:
        """Take the variables' sizes as lengths, if the current ones would hide some of them."""
        sizes = self.basis.get_sizes(x)
        ratios = (sizes / self.lengths)[self.box.movable]
        if not len(ratios) or ratios.max() <= MAX_DISTORTION * ratios.min():
            return False
        self.lengths, self.lbfgs = np.where(sizes > 0, sizes, 1.0), LBFGSHistory()
        return True

    def linearize(self, x: Floats) -> EvaluationGenerator[bool]:
        """False if x cannot be evaluated."""
        values, jacobian, self.is_incomplete = yield from self.estimator.estimate_with_retries(x)
        if is_valid := not np.isnan(values[0]):
            self.x, self.values, self.jacobian = x, values, jacobian * self.lengths
            self.lbfgs.add(x / self.lengths, self.jacobian)
        return is_valid

    def advance(
        self, merit: Scalarization, initial_weights: Floats, min_decrease: float
    ) -> EvaluationGenerator[LineSearchResult]:
        """The history is cleared if it finds nothing, and steepest descent `min_decrease`."""
        direction = self._compute_direction(merit, initial_weights, use_history=True)
        result = yield from self._search_line(merit, direction)
        if result.x is self.x and len(self.lbfgs.steps):
            steepest = self._compute_direction(merit, initial_weights, use_history=False)
            if (result := (yield from self._search_line(merit, steepest))).decrease > min_decrease:
                self.lbfgs.clear()
        return result._replace(direction=direction)

    def _compute_direction(
        self, merit: Scalarization, initial_weights: Floats, use_history: bool
    ) -> Direction:
        (term_count, objective_count), rows = merit.rows.shape, merit.rows
        linear = merit.compute_terms(self.values) + merit.smoothing * merit.center
        if len(self.jacobian) > objective_count:
            rows, linear = self._add_constraint_terms(merit, linear)
        gradients, (smoothing, weights) = rows @ self.jacobian, np.zeros((2, len(rows)))
        smoothing[:term_count] = merit.smoothing * (term_count > 1)
        weights[:term_count] = initial_weights
        # The weights decide the curvature and which bounds block, and those decide the weights.
        for _ in range(3):
            free = np.where(self.box.is_blocked(self.x, weights @ gradients), 0.0, 1.0)
            projected, previous = gradients * free, weights
            steps: Any = self.lbfgs.solve(projected, weights @ rows, free) if use_history else None
            if steps is None:  # the variable with the largest gradient moves by a tenth of its size
                max_step = 0.1 * (self.basis.get_sizes(self.x) / self.lengths).max()
                steps = projected * (max_step / (np.abs(projected[:term_count]).max() or np.inf))
            weights = maximize_on_simplex(linear, steps @ projected.T + np.diag(smoothing))
            if len(rows) == term_count and np.abs(weights - previous).max() < 0.1:
                break
        multipliers = (weights @ rows)[objective_count:]
        return Direction(-(weights @ steps), weights[:term_count], free, multipliers)

    def _add_constraint_terms(self, merit: Scalarization, linear: Floats) -> tuple[Floats, Floats]:
        """Terms that reach the objectives' level where a constraint is zero."""
        (count, first), jacobian = merit.rows.shape, self.jacobian
        max_norm = np.linalg.norm(merit.rows @ jacobian[:first], axis=1).max() or 1.0
        near = np.flatnonzero(norms := np.linalg.norm(jacobian[first:], axis=1))
        near = near[np.argsort(-self.values[first + near] / norms[near])[:MAX_NEAR_CONSTRAINTS]]
        rows = np.zeros((count + len(near), len(jacobian)))
        rows[:count, :first] = merit.rows
        rows[range(count, len(rows)), first + near] = CONSTRAINT_WEIGHT * max_norm / norms[near]
        weights = maximize_on_simplex(linear, merit.smoothing * np.eye(count))
        level = weights @ (linear - merit.smoothing * (count > 1) * weights)
        return rows, np.append(linear, level + rows[count:] @ self.values)

    def _search_line(
        self, merit: Scalarization, direction: Direction
    ) -> EvaluationGenerator[LineSearchResult]:
        """The best point along a direction, clipped to the bounds; x itself if none is better."""
        length, lengths, step = 0.0, INITIAL_LENGTHS, direction.step * self.lengths
        x, x_values, decrease, best_rank, has_failures = self.x, self.values, 0.0, None, False
        for attempt in range(3 if 0 < np.abs(step).max() < np.inf else 0):
            points = self.box.clip_to_bounds(self.x + lengths[:, None] * step)
            points, values = yield from self.evaluate_and_repair(points, direction)
            has_failures |= bool(np.isnan(values[:, 0]).sum() > len(values) / 2)
            start_rank, *ranks = _rank(np.concatenate([self.values[None], values]), merit)
            if (rank := min(ranks)) < (best_rank or start_rank):
                i, best_rank = ranks.index(rank), rank
                x, x_values, length = points[i], values[i], lengths[i]
                decrease = np.inf if rank[0] < start_rank[0] else start_rank[1] - rank[1]
            if length == 0 and (attempt == 0 or not len(self.lbfgs.steps)):
                lengths = lengths.min() / LENGTH_FACTORS
            elif length == lengths[-1] > 1 and (points[-1] != points[-2]).any():
                lengths = length * LENGTH_FACTORS
            else:
                break
        return LineSearchResult(x, x_values, decrease, direction, has_failures)

    def estimate_tangents(self, merit: Scalarization, direction: Direction) -> Floats:
        """Three estimates of the Pareto set's tangent space."""
        gradients = self.jacobian[: merit.rows.shape[1]]
        free, is_blocked = gradients * direction.free, self.box.is_blocked(self.x, gradients).all(0)
        weights = np.append(direction.weights @ merit.rows, direction.multipliers)
        scaled = self.lbfgs.solve(free, weights, direction.free)
        return np.array([free, free if scaled is None else scaled, gradients * ~is_blocked])

    def evaluate_and_repair(
        self, points: Floats, direction: Direction, max_repairs: int = MAX_REPAIRS
    ) -> EvaluationGenerator[tuple[Floats, Floats]]:
        """Points that violate a curved constraint are moved back to just inside it."""
        values = yield points
        points, first = points.copy(), len(self.jacobian) - len(direction.multipliers)
        for _ in range(max_repairs * bool(len(direction.multipliers))):
            excess = np.fmax(values[:, first:], 0)
            if not len(outside := np.flatnonzero(excess.any(1))):
                break
            active = excess.any(0) | (direction.multipliers > 0)
            normals = np.nan_to_num(self.jacobian[first:][active] * direction.free)
            norms = np.linalg.norm(normals, axis=1) + 1e-150
            steps = (excess[outside][:, active] / norms) @ np.linalg.pinv(normals.T / norms, 1e-6)
            points[outside] = self.box.clip_to_bounds(points[outside] - 1.05 * steps * self.lengths)
            values[outside] = yield points[outside]
        return points, values


def _rank(values: Floats, merit: Scalarization) -> list[tuple[float, float]]:
    """Feasibility comes before merit. A failure is last."""
    merits, violations = merit.evaluate(values), compute_violation(values, merit.rows.shape[1])
    violations[np.isnan(merits)] = np.inf
    return list(zip(violations.tolist(), merits.tolist(), strict=True))
