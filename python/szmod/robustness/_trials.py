"""Applies changes to the images, and keeps the best of all that were tried.

Each change belongs to a group of images: one image, or all of them for a universal perturbation.
Changes list only their own pixels and live in NumPy arrays, whose small operations are several
times faster than torch's. A query thus costs one copy of the images, on their device, and little
more.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from szmod._core.arrays import Floats, Indices, Mask
from szmod._core.status import Status
from szmod._solvers.base import Progress, Solver
from szmod.robustness._classifier import Classifier

type Levels = NDArray[np.uint8]


@dataclass(frozen=True)
class Budget:
    pixels: int
    levels: int  # the largest change of a channel
    queries: int  # for each image
    three_valued: bool


class Change(NamedTuple):
    """One slot for each pixel of the budget. A slot that is not in use holds zeros."""

    indices: Indices  # groups x slots: pixels, all different within a group
    deltas: Floats  # groups x channels x slots, in integer 8-bit levels

    def select(self, chosen: Mask, other: "Change") -> "Change":
        """This change for the chosen groups, and the other one for the rest."""
        if (count := np.count_nonzero(chosen)) in (0, len(chosen)):
            return self if count else other
        return Change(
            np.where(chosen[:, None], self.indices, other.indices),
            np.where(chosen[:, None, None], self.deltas, other.deltas),
        )


class Trials:
    """The evaluator of both attack solvers."""

    def __init__(
        self,
        classifier: Classifier,
        images: Tensor,
        levels: Levels,
        rows: Indices,
        budget: Budget,
    ) -> None:
        """`levels` are the images' 8-bit values. `rows`, groups x images, numbers the images."""
        self.classifier, self.images, self.rows, self.budget = classifier, images, rows, budget
        self.query_count = 1
        (groups, image_count), (channels, height, width) = rows.shape, images.shape[1:]
        self.levels = levels[rows].reshape(groups, image_count, channels, height * width)
        # How far each channel can move to any effect in some image, within the budget.
        self.max_decrease = np.minimum(self.levels.max(1), budget.levels)
        self.max_increase = np.minimum(255 - self.levels.min(1), budget.levels)
        self._planes = np.arange(0, self.levels.size, height * width).reshape(
            -1, image_count, channels, 1
        )
        self._sources = torch.from_numpy(rows.ravel()).to(images.device)

        self.clean_margins = classifier.clean_margins[rows]
        self.is_adversarial = self.clean_margins < 0
        self.first_success = self.is_adversarial.astype(np.int64)
        indices = np.tile(np.arange(budget.pixels), (groups, 1))
        self.best = Change(indices, np.zeros((groups, channels, budget.pixels)))
        self._best_size = np.zeros(groups)

    def evaluate(self, change: Change) -> tuple[Floats, Floats]:
        """The margins, groups x images, and the root mean square of each group's L2 norms."""
        applied, batches = self.apply(change)
        margins = self.classifier.compute_margins(batches, self.rows.ravel()).reshape(
            self.rows.shape
        )
        size = np.sqrt(np.square(applied).sum((1, 2, 3)) / self.rows.shape[1]) / 255
        self.query_count += 1
        is_adversarial = margins < 0
        self.first_success[is_adversarial & (self.first_success == 0)] = self.query_count
        gain = is_adversarial.sum(1) - self.is_adversarial.sum(1)
        better = np.where(gain == 0, size < self._best_size, gain > 0)
        if better.any():
            self.best = change.select(better, self.best)
            self.is_adversarial[better], self._best_size[better] = (
                is_adversarial[better],
                size[better],
            )
        return margins, size

    def apply(self, change: Change) -> tuple[Floats, Iterator[Tensor]]:
        """The deltas in each image after clipping, and the changed images."""
        entries = self._planes + change.indices[:, None, None]
        before = self.levels.take(entries)
        after: Floats = np.minimum(np.maximum(before + change.deltas[:, None], 0), 255)
        applied = after - before
        return applied, self._batches(entries, after, applied != 0)

    def _batches(self, entries: Indices, after: Floats, is_changed: Mask) -> Iterator[Tensor]:
        count, batch_size = self.rows.size, self.classifier.batch_size
        entries, after = entries.reshape(count, -1), after.reshape(count, -1)
        is_changed = is_changed.reshape(count, -1)
        for first in range(0, count, batch_size):
            part = slice(first, first + batch_size)
            batch = self.images.index_select(0, self._sources[part])
            written = entries[part][is_changed[part]] - first * (self.levels.size // count)
            values = torch.from_numpy(after[part][is_changed[part]] / 255).to(batch)
            batch.view(-1).index_copy_(0, torch.from_numpy(written).to(batch.device), values)
            yield batch


class AttackSolver(Solver):
    """It requests changes, and is sent what `Trials.evaluate` returns."""

    queries_per_iteration = 1

    def __init__(self, trials: Trials) -> None:
        self._trials, self._budget = trials, trials.budget

    def get_status(self) -> Status:
        fits = self._trials.query_count + self.queries_per_iteration <= self._budget.queries
        return Status.RUNNING if fits else Status.MAX_EVALS

    def get_progress(self) -> Progress:
        return self._trials.query_count, self._budget.queries, "queries"
