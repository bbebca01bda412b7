"""Makes a search resumable in the middle of a round, whoever evaluates its points.

The stored state is a snapshot of the search before a recent round, and an entry for every batch of
points since, with its values. To resume is to load the snapshot and replay the values.
"""

import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from szmod._core import requests
from szmod._core.arrays import Floats, Indices, Mask
from szmod._core.counter import BudgetExhaustedError
from szmod._core.requests import EvaluationGenerator, ProbePoints, ProbeRequest
from szmod._core.serialization import Serializable, deserialize_state, serialize_state
from szmod._core.status import Status
from szmod._core.validation import NonFiniteError, check_argument
from szmod._solvers.base import Progress, Search, Solver
from szmod_ext import MAX_OBJECTIVES

MAX_INITIAL_FAILURES = 256


@dataclass
class Batch:
    points: Floats | ProbePoints
    first_id: int  # the number of its first point among all evaluations
    values: Floats  # fewer rows than points if the budget has truncated it
    is_completed: Mask
    are_differences: bool = False

    def get_ids(self) -> Indices:
        return np.arange(self.first_id, self.first_id + len(self.values))

    def get_pending_rows(self) -> list[range]:
        if not self.is_completed.any():
            return [range(len(self.values))]
        edges = np.flatnonzero(np.diff(~self.is_completed, prepend=False, append=False)).tolist()
        return list(map(range, edges[::2], edges[1::2]))

    def get_arrays(self) -> Any:
        """The points as a matrix, or as x, the stencil and its indices."""
        if not isinstance(points := self.points, ProbePoints):
            return points
        probes: Any = points.probes
        return [t if t is None else t.numpy() for t in (points.x, probes.stencil, probes.indices)]

    def compute_checksum(self) -> int:
        arrays, checksum = self.get_arrays(), len(self.values)
        for array in arrays[:2] if isinstance(arrays, list) else [arrays]:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


class Journal(Solver):
    """Turns each request of a search into a `Batch`, whose values may arrive in any order."""

    state_attributes = ("search", "counter")

    def __init__(self, search: Search, is_stored: bool) -> None:
        self.search, self.counter, self._is_stored = search, search.counter, is_stored
        self.batch: Batch | None = None
        self.settings = search.settings
        self._round: EvaluationGenerator[None] | None = None
        self._snapshot = self._initial_snapshot = Serializable.state_dict(self) if is_stored else {}
        self._batches: list[Batch] = []  # since the snapshot
        self._next_snapshot_time = 0.0
        self._is_over_budget = False

    def get_iteration(self) -> int:
        return self.search.get_iteration()

    def get_status(self) -> Status:
        if self._is_over_budget:
            return Status.MAX_EVALS
        return self.search.get_status() if self._round is None else Status.RUNNING

    def get_progress(self) -> Progress:
        return self.search.get_progress()

    def iterate(self) -> EvaluationGenerator[None]:
        """It may be abandoned at any request: the next call continues there."""
        if self._round is None:
            if self.counter.remaining <= 0:
                raise BudgetExhaustedError
            if time.monotonic() >= self._next_snapshot_time:
                self._take_snapshot()
            self._round = self.search.iterate()
        try:
            while batch := self._advance(self._round):
                key = self.search.seed, batch.first_id, 0
                yield requests.PointRequest(
                    batch.points, batch.get_pending_rows(), key, self.submit
                )
        except BudgetExhaustedError:
            self._round = None
            raise
        except NonFiniteError:
            if not (self.search.round_count and self.counter.objective_count):
                # A failed start must not be replayed once the objective has been fixed.
                self._snapshot, self._batches, self._round = {}, [], None
            raise
        self._round = None

    def finalize(self) -> EvaluationGenerator[None]:
        yield from ()
        if not self._is_over_budget:
            self._take_snapshot()

    def _advance(self, search_round: EvaluationGenerator[None]) -> Batch | None:
        """The batch that needs values, or None at the end of the round."""
        counter, batch, results = self.counter, self.batch, None
        if batch and not batch.is_completed.all():
            return batch
        if batch and isinstance(batch.points, ProbePoints):
            results = requests.Evaluations(torch.from_numpy(batch.values), batch.are_differences)
        elif batch:
            self.search.record_evaluations(batch.points[: len(batch.values)], batch.values)
        self.batch = None
        width = counter.objective_count + counter.constraint_count
        if not width and counter.count >= min(counter.limit, MAX_INITIAL_FAILURES):
            raise NonFiniteError(
                f"all of the first {counter.count} evaluations gave NaN or infinite values; "
                "check the objective and the bounds"
            )
        if batch and len(batch.values) < len(batch.points):
            raise BudgetExhaustedError
        try:
            # Searches expect failed and huge values, and check what they compute from them.
            with np.errstate(all="ignore"):
                points = search_round.send(results or (batch and batch.values.copy()))
                if isinstance(points, ProbeRequest):
                    probes = points.make_probes(requests.Precision(*[self.search.box.eps] * 2))
                    points = ProbePoints(points.variables.tensors[0].clone(), probes)
        except StopIteration:
            return None
        # Part of a sweep would tell the search nothing.
        if counter.remaining < (len(points) if isinstance(points, ProbePoints) else 1):
            raise BudgetExhaustedError
        values = np.full((int(min(len(points), counter.remaining)), width or 1), np.nan)
        self.batch = Batch(points, counter.count, values, np.zeros(len(values), bool))
        self._batches += [self.batch] * self._is_stored
        return self.batch

    def submit(
        self, rows: Any, objectives: Floats, constraints: Any, are_differences: bool = False
    ) -> None:
        """Rows that all failed may have any width."""
        batch = self.batch
        assert batch is not None
        values = objectives if constraints is None else np.hstack([objectives, constraints])
        failure_count = 0
        if not np.isfinite(values).all():
            failed = np.asarray(~np.isfinite(values).all(1))
            values, failure_count = np.where(failed[:, None], np.nan, values), int(failed.sum())
        if failure_count < len(values):
            self._check_widths(batch, objectives.shape[1], values.shape[1] - objectives.shape[1])
        batch.values[rows] = values if failure_count < len(values) else np.nan
        batch.is_completed[rows], batch.are_differences = True, are_differences
        self.counter.count += len(values)
        self.counter.failure_count += failure_count

    def _check_widths(self, batch: Batch, *counts: int) -> None:
        """`counts` are those of the objectives and of the constraints."""
        counter = self.counter
        if not counter.objective_count:
            self.search.check_objective_count(counts[0])
            requirement = f"objectives and constraints may number {MAX_OBJECTIVES} together"
            check_argument(sum(counts) <= MAX_OBJECTIVES, requirement, counts)
            counter.objective_count, counter.constraint_count = counts
            batch.values = np.full((len(batch.values), sum(counts)), np.nan)
        elif counts != (expected := (counter.objective_count, counter.constraint_count)):
            raise ValueError(
                f"every evaluation must give {expected[0]} objectives and {expected[1]} "
                f"constraints, as the first did, got {counts[0]} and {counts[1]}"
            )

    def get_unrecorded(self) -> list[tuple[Floats, Floats]]:
        """The evaluated points, with their values, of a batch that the search has not received."""
        if (batch := self.batch) is None or isinstance(batch.points, ProbePoints):
            return []
        rows = np.flatnonzero(batch.is_completed)
        return [(batch.points[rows], batch.values[rows])] if len(rows) else []

    def _take_snapshot(self) -> None:
        if self._is_stored:
            start_time = time.monotonic()
            self._snapshot, self._batches = Serializable.state_dict(self), []
            now = time.monotonic()
            self._next_snapshot_time = now + 10 * (now - start_time)

    def state_dict(self) -> dict[str, Any]:
        count = {"objective_count": self.counter.objective_count or 1}
        entries = [
            vars(b) | count | {"points": b.get_arrays(), "checksum": b.compute_checksum()}
            for b in self._batches
        ]
        return {"snapshot": self._snapshot, "entries": serialize_state(entries)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        Serializable.load_state_dict(self, state["snapshot"] or self._initial_snapshot)
        self._take_snapshot()
        entries, limit = deserialize_state(state["entries"]), (counter := self.counter).limit
        counter.limit = max(limit, counter.count + sum(len(entry["values"]) for entry in entries))
        self._round = self.batch = None
        self._is_over_budget = has_diverged = False
        for i, entry in enumerate(entries):
            batch = self._find_batch()
            if not has_diverged and (batch and batch.compute_checksum()) != entry["checksum"]:
                # Another budget or BLAS has led elsewhere. The stored batches come first.
                self._batches = [stored for stored in self._batches if stored is not batch]
                has_diverged, self.batch, self._round = True, None, _generate_points(entries[i:])
                self._find_batch()
            rows, split = np.flatnonzero(entry["is_completed"]), entry["objective_count"]
            values = entry["values"][rows]
            self.submit(rows, values[:, :split], values[:, split:], entry["are_differences"])
        counter.limit = limit
        # A smaller budget ends the run here, and leaves the journal for a larger one.
        self._is_over_budget = self.batch is not None and self.batch.get_ids()[-1] >= limit

    def _find_batch(self) -> Batch | None:
        with suppress(BudgetExhaustedError):
            while self.get_status() is Status.RUNNING and next(self.iterate(), None) is None:
                pass
        return self.batch


def _generate_points(entries: list[dict[str, Any]]) -> EvaluationGenerator[None]:
    for entry in entries:
        if isinstance(points := entry["points"], list):
            x, stencil = map(torch.from_numpy, points[:2])
            indices = None if points[2] is None else torch.from_numpy(points[2])
            points = ProbePoints(x, requests.CoordinateProbes(stencil, indices, indices))
        yield points
