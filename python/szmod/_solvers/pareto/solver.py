"""The search for a whole front. Each round goes to the method that has lately gained the most."""

import copy
import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.random import Generator

from szmod._core.arrays import Floats
from szmod._core.box import Box
from szmod._core.requests import EvaluationGenerator, ProbeRequest
from szmod._core.status import Status
from szmod._differences.box_basis import BoxCoordinates, make_host_probes
from szmod._solvers.base import Search
from szmod._solvers.local_search import MAX_REPAIRS, LocalSearch
from szmod._solvers.pareto import proposals
from szmod._solvers.pareto.archive import MIN_TRADE_OFF, Archive
from szmod._solvers.scalarization import Scalarization, compute_violation

MAX_OBJECTIVES, MAX_BATCH_ELEMENTS = 20, 2**21
INITIAL_SAMPLE_SIZE, MIN_BATCH = 32, 200
FIRST_SOLVE_STEPS, SOLVE_STEPS, MAX_EXTREME_SOLVE_STEPS = 14, 10, 40
SMOOTHING_PARAMETER = 0.05
# A solve ends when a step gains less than this fraction of the front's extent.
SMALL_GAIN = 1e-4
# No method gets a smaller fraction of the budget than this, relative to the best.
MIN_FRACTION = 0.05
# A step of a solve takes as much of szmod's time as some hundreds of other evaluations. Solves that
# only find the known front again are delayed more and more, up to this for each of their steps.
STEP_OVERHEAD_EVALUATIONS = 400
REFERENCE_POINT_COUNT = 16  # random targets by which a round's gain is measured
REFINE, FILL, SCAN, EVOLVE, RESTART = range(METHOD_COUNT := 5)


class ParetoSolver(Search):
    state_attributes = (
        "round_count", "archive", "local_search", "visited", "solve_count", "rewards", "costs",
        "evaluations_since_selected", "completed_evaluations", "history", "delay_factors",
    )  # fmt: skip

    def __init__(self, box: Box, n_points: int, smoothing: float | None, seed: int, limit: int):
        super().__init__(box, seed, limit)
        self.n_points, self.basis = n_points, BoxCoordinates(box, math.inf, smoothing, False)
        self.local_search, self.archive = LocalSearch(self.basis), Archive(box.size, n_points)
        self.visited = np.empty((0, 0))  # the objectives where solves have ended
        self.solve_count = self.completed_evaluations = 0
        self.history: list[list[Any]] = []  # evaluations, and the archive's objectives after them
        self._pending_points: list[tuple[Floats, Floats]] = []
        # For each method: its gain per evaluation, its last cost, and the evaluations since.
        self.rewards, self.costs, self.evaluations_since_selected = np.zeros((3, METHOD_COUNT))
        self.delay_factors = np.ones(METHOD_COUNT)
        self.settings = {
            "loop": "front", "bounds": (box.low, box.high), "dtype": box.dtype,
            "n_points": n_points, "smoothing": smoothing, "seed": seed,
        }  # fmt: skip

    def get_status(self) -> Status:
        is_fixed = len(self.archive) and not len(self.box.movable)
        return Status.CONVERGED if is_fixed else Status.RUNNING

    def check_objective_count(self, count: int) -> None:
        if not 2 <= count <= MAX_OBJECTIVES:
            hint = "; szmod.minimize takes a single one" if count == 1 else ""
            raise ValueError(f"a front needs 2 to {MAX_OBJECTIVES} objectives, got {count}{hint}")

    def record_evaluations(self, points: Floats, values: Floats) -> None:
        self._pending_points.append((points, values))

    def merge_archive(self, *batches: tuple[Floats, Floats]) -> Archive:
        """A copy of the archive, with the pending points and these."""
        archive = copy.copy(self.archive)
        if pairs := [pair for pair in (*self._pending_points, *batches) if pair[1].shape[1] > 1]:
            points, values = map(np.concatenate, zip(*pairs, strict=True))
            archive.add(points, values, self.counter.objective_count)
        return archive

    def _flush_pending_points(self) -> None:
        if self._pending_points:
            self.archive, self._pending_points = self.merge_archive(), []

    def state_dict(self) -> dict[str, Any]:
        self._flush_pending_points()
        return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending_points = []
        super().load_state_dict(state)

    def run_round(self, rng: Generator) -> EvaluationGenerator[None]:
        self._flush_pending_points()  # of a round that was interrupted
        counter, history, start_count = self.counter, self.history, self.counter.count
        previous, self._found_known_front = self.archive.values, False
        method = self._select_method() if len(self.visited.T) else None
        methods = self._refine, self._fill, self._scan, self._evolve, self._restart
        yield from (self._begin if method is None else methods[method])(rng)
        self._flush_pending_points()
        self.completed_evaluations += (cost := max(counter.count - start_count, 1))
        if method is not None:
            self._update_reward(method, self._measure_gain(previous, rng), cost)
        if self.archive.is_feasible and (not history or counter.count > 1.2 * history[-1][0]):
            history.append([counter.count, self.archive.values[:, : counter.objective_count]])

    def _update_reward(self, method: int, gain: float, cost: int) -> None:
        # The first solves gain far more than any later one can.
        is_early = self.solve_count <= self.counter.objective_count + 2
        rate = gain / cost
        self.rewards[method] = ((rate if is_early else self.rewards[method]) + 2 * rate) / 3
        self.evaluations_since_selected += cost
        self.evaluations_since_selected[method], self.costs[method] = 0, cost
        # That a random start leads to the known front says more than that a point of it does.
        delay = float(self.delay_factors[method]) * (16 if method == RESTART else 2)
        delay = min(delay, 1 + STEP_OVERHEAD_EVALUATIONS / self._get_step_cost())
        is_redundant = self._found_known_front and gain < 10 * SMALL_GAIN
        self.delay_factors[method] = delay if is_redundant else 1

    def _begin(self, rng: Generator) -> EvaluationGenerator[None]:
        size, cheap = len(self.box.movable), [FILL, SCAN, EVOLVE]
        yield self.box.sample(rng, INITIAL_SAMPLE_SIZE if size else 1)
        self._flush_pending_points()
        if len(self.archive) and size:
            self.costs[:] = MIN_BATCH
            self.costs[SCAN], self.costs[RESTART] = max(size, MIN_BATCH), SOLVE_STEPS * size
            # The cheap methods are selected early, as only a round shows what they gain.
            self.evaluations_since_selected[cheap] = self.costs[cheap] / MIN_FRACTION
            yield from self.basis.estimate_noise(self.archive.get_points(0), rng)
            self.visited = np.empty((0, self.counter.objective_count))

    def _select_method(self) -> int:
        remaining, count = self.counter.remaining, self.counter.objective_count
        step_cost, fits = self._get_step_cost(), np.ones(METHOD_COUNT, bool)
        fits[REFINE] = remaining > step_cost + 30 * count
        fits[SCAN] = remaining > max(self.box.size, MIN_BATCH) + 40
        fits[FILL], fits[RESTART] = len(self.archive) > 1, remaining > SOLVE_STEPS * step_cost
        if fits[REFINE] and self.solve_count <= count:
            return REFINE
        if fits[FILL] and remaining <= self._limit_count(100 * count):
            return FILL
        # Where all gains are negligible, the methods get equal fractions of the budget.
        rewards = self.rewards + 1e-3 * SMALL_GAIN / step_cost
        if len(self.archive) > self.archive.capacity / 3:
            # Filling gaps that are narrower than the result's own gains it little.
            rewards[FILL] /= 10
        fractions = np.maximum(rewards / rewards[fits].max(), MIN_FRACTION)
        if self.rewards[REFINE] * self.costs[REFINE] > SMALL_GAIN / 3:
            # The gain of one solve varies widely, so solves continue until they have stalled.
            fractions[REFINE] = max(fractions[REFINE], 0.6)
        due = (self.evaluations_since_selected + 1) * fractions / (self.costs * self.delay_factors)
        return int(np.where(fits, due, -1).argmax())

    def _measure_gain(self, previous: Floats, rng: Generator) -> float:
        """How much nearer the front has come, on average, to random targets around it."""
        archive, count = self.archive, self.counter.objective_count
        if violation := float(compute_violation(previous[0], count)):
            return 1 - float(compute_violation(archive.values[0], count)) / violation
        targets = rng.dirichlet(np.ones(count), REFERENCE_POINT_COUNT).astype(np.float32)

        def get_distance(values: Floats) -> float:
            columns = archive.normalize(values).T.astype(np.float32)
            return float(reduce(np.maximum, columns[:, None] - targets.T[:, :, None]).min(1).mean())

        return min(1.0, max(0.0, get_distance(previous) - get_distance(archive.values)))

    def _get_step_cost(self) -> int:
        return 17 + (1 + self.basis.central) * len(self.box.movable)  # a sweep and a line search

    def _limit_count(self, count: int) -> int:
        return max(1, min(count, MAX_BATCH_ELEMENTS // self.box.size))

    def _get_batch_size(self, min_size: int) -> int:
        """Batches grow with the run, which then spends less time on selection and the archive."""
        completed, remaining = self.completed_evaluations, int(self.counter.remaining)
        size = min(completed // 6, remaining // 4, 1000)
        if self.delay_factors[RESTART] > 1:  # with one local front only, selection matters less
            size = min(completed // 3, remaining // 2, 1500)
        return self._limit_count(max(min_size, size))

    def _make_merit(self, target: Floats) -> Scalarization:
        """For a target point in fractions of the front's extent."""
        archive, count = self.archive, len(target)
        rows = (np.eye(count) + 2 * MIN_TRADE_OFF) / archive.scale
        reference_point = rows @ (archive.ideal + target * archive.scale)
        return Scalarization(rows, reference_point, SMOOTHING_PARAMETER, np.full(count, 1 / count))

    def _refine(self, rng: Generator) -> EvaluationGenerator[None]:
        """Solve for equal weights, for each objective, and then where no solve has lately been."""
        archive, index, count = self.archive, self.solve_count, self.counter.objective_count
        self.solve_count += 1
        steps, axes = SOLVE_STEPS, np.eye(count)
        if index == 0:
            merit, steps = Scalarization.from_weights(1 / archive.spread), FIRST_SOLVE_STEPS
        elif index <= count:
            merit = Scalarization.from_weights(
                (axes[index - 1] + 4 * MIN_TRADE_OFF) / archive.scale
            )
            # All later solves start between the extremes, so those get what the budget can spare.
            spare = int(self.counter.limit) // (self._get_step_cost() * (count + 2))
            steps = min(max(steps, spare), MAX_EXTREME_SOLVE_STEPS)
        elif rng.random() < 0.2 or not len(self.visited):
            weights = 10 ** rng.uniform(-3, -1) + axes[rng.integers(count)]
            merit = Scalarization.from_weights(weights / archive.scale)
        else:
            points, recent = archive.normalize(), archive.normalize(self.visited)
            distances = (np.square(recent).sum(1)[:, None] - 2 * recent @ points.T).min(0)
            merit = self._make_merit(points[(distances + np.square(points).sum(1)).argmax()])
        start = archive.get_points(merit.evaluate(archive.values).argmin())
        return self._solve(start, merit, rng, steps)

    def _restart(self, rng: Generator) -> EvaluationGenerator[None]:
        merit = self._make_merit(rng.dirichlet(np.ones(self.counter.objective_count)))
        return self._solve(self.box.sample(rng, 1)[0], merit, rng, SOLVE_STEPS)

    def _solve(
        self, x: Floats, merit: Scalarization, rng: Generator, max_steps: int
    ) -> EvaluationGenerator[None]:
        """Descend from x, and then try points along the front from where the descent ends."""
        search, count, result = self.local_search, self.counter.objective_count, None
        # The error of forward differences leaves about this fraction of the objectives ungained.
        if (self.basis.sigma[:count] / self.archive.scale).max() * len(x) > SMALL_GAIN:
            self.basis.step_sizes.central = True
        for _ in range(max_steps):
            if self.counter.remaining < self._get_step_cost() or not (
                yield from search.linearize(x)
            ):
                break
            weights = merit.center if result is None else result.direction.weights
            x = (result := (yield from search.advance(merit, weights, SMALL_GAIN))).x
            if result.decrease < SMALL_GAIN:
                break
        if result is None:
            return (yield from self._evolve(rng))
        self._found_known_front = self.archive.passes_through(result.values, SMALL_GAIN)
        self.visited = np.vstack([self.visited[-8 * count :], result.values[:count]])
        tangents = search.estimate_tangents(merit, direction := result.direction)
        points = proposals.sample_tangents(
            self.box, x, tangents, self._limit_count(30 * count), rng
        )
        max_repairs = MAX_REPAIRS if direction.multipliers.any() else 0
        yield from search.evaluate_and_repair(points, direction, max_repairs)

    def _fill(self, rng: Generator) -> EvaluationGenerator[None]:
        count = self._get_batch_size(100 * self.counter.objective_count)
        yield proposals.interpolate_neighbors(self.box, self.archive, count, rng)

    def _evolve(self, rng: Generator) -> EvaluationGenerator[None]:
        count = self._get_batch_size(MIN_BATCH)
        yield proposals.crossover_and_mutate(self.box, self.archive, count, rng)

    def _scan(self, rng: Generator) -> EvaluationGenerator[None]:
        """Resample each variable alone, and then apply the changes that helped all together."""
        archive, count, movable = self.archive, self.counter.objective_count, self.box.movable
        self.basis.select_point(x := archive.get_points(rng.integers(len(archive))))
        repeats = max(1, max(MIN_BATCH, self._get_batch_size(1)) // len(movable))
        indices = np.repeat(movable, repeats)
        targets = self.box.sample(rng, repeats)[:, movable].T.ravel()
        probes = make_host_probes(np.vstack([x[indices], targets]), indices)
        evaluations = yield ProbeRequest(self.basis.variables, lambda _: probes)
        base, values = evaluations.values.numpy()[:1], evaluations.values.numpy()[1:]
        values = values + base if evaluations.are_differences else values  # for the archive
        changes = archive.normalize(values) - archive.normalize(base)
        gains = -(changes + 10 * MIN_TRADE_OFF * changes.sum(1, keepdims=True)).max(1)
        kept = rng.permutation(np.flatnonzero(changes.min(1) < -0.01))[: self._limit_count(64)]
        points = np.tile(x, (len(kept), 1))
        points[range(len(kept)), indices[kept]] = targets[kept]
        self.record_evaluations(points, values[kept])
        violation_decrease = compute_violation(base, count) - compute_violation(values, count)
        if ((gains := np.where(violation_decrease == 0, gains, violation_decrease)) > 0).any():
            others = archive.get_points(rng.permutation(len(archive))[: self._limit_count(32)])
            yield proposals.combine_perturbations(x, indices, targets, gains, others)
