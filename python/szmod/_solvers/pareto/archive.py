"""The feasible evaluations that no other dominates, thinned evenly to a bounded number."""

import numpy as np
from numpy.typing import NDArray

from szmod._core.arrays import Floats, Indices, Mask
from szmod._core.serialization import Serializable
from szmod._solvers.scalarization import compute_violation

# A point that gains less than this for each unit that it loses counts as dominated. Otherwise
# points that are barely best in one objective, and far worse in another, would set the scales.
MIN_TRADE_OFF = 1e-3
BLOCK_SIZE = 2**17  # regrets computed at once, which stay in the cache
MAX_ELEMENTS = 2**28

type Singles = NDArray[np.float32]


class Archive(Serializable):
    """Until a point is feasible, it holds the one that has the least violation."""

    state_attributes = ("points", "values", "ideal", "scale", "spread", "span")

    def __init__(self, size: int, n_points: int) -> None:
        # An extra, whose absence must show before any evaluation.
        import moocore  # type: ignore[import-untyped]

        self.capacity, self._is_nondominated = 6 * n_points + 200, moocore.is_nondominated
        if (max_capacity := MAX_ELEMENTS // size) < self.capacity:
            raise ValueError(
                f"n_points={n_points} of {size:,} variables would take too much memory; "
                f"at most {(max_capacity - 200) // 6} fit"
            )
        self.points, self.values = np.empty((0, size)), np.empty((0, 0))
        self.ideal = self.scale = np.empty(0)  # the front's lowest values and its extent
        self.spread = self.span = np.empty(0)  # the usual range of the first values, and of all

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def points(self) -> Floats:
        return self._store[self._slots]

    @points.setter
    def points(self, points: Floats) -> None:
        # Points stay where they were first written, so that adding a few does not copy them all.
        self._store = points
        self._slots: Indices = np.arange(len(points))

    def get_points(self, rows: Indices | np.integer | int) -> Floats:
        """A copy of some points."""
        return self._store.take(self._slots[rows], 0)

    def get_entries(self, rows: Indices, variables: Indices) -> Floats:
        return self._store[self._slots[rows], variables]

    @property
    def is_feasible(self) -> bool:
        return len(self) > 0 and not compute_violation(self.values[0], len(self.ideal))

    def normalize(self, values: Floats | None = None) -> Floats:
        """Objectives as fractions of the front's extent."""
        # NumPy is several times as fast when each objective is contiguous.
        columns = np.asfortranarray(
            (self.values if values is None else values)[:, : len(self.ideal)]
        )
        return (columns - self.ideal) / self.scale

    def passes_through(self, values: Floats, margin: float) -> bool:
        """Whether a point neither dominates one of these by `margin` nor is dominated by one."""
        gaps = self.normalize() - self.normalize(values[None])
        return bool(gaps.min(1).max() < margin and gaps.max(1).min() > -margin)

    def add(self, points: Floats, values: Floats, objective_count: int) -> None:
        """It overwrites nothing that is in use, so adding to a shallow copy leaves this as is."""
        old = len(self)
        values = np.concatenate([self.values, values]) if old else values
        kept = np.flatnonzero(~np.isnan(values[:, 0]))
        if not len(kept):
            return
        if not old:
            first = values[kept, :objective_count]
            spread = np.median(np.abs(first - np.median(first, axis=0)), axis=0)
            self.scale = self.spread = self.span = np.where(spread > 0, spread, 1.0)
        if values.shape[1] > objective_count:
            excess = compute_violation(values[kept], objective_count)
            kept = kept[excess == 0] if excess.min() == 0 else kept[[excess.argmin()]]
        kept = kept[self._filter(values[kept, :objective_count])]
        split = np.searchsorted(kept, old)
        self._store_points(kept[:split], points[kept[split:] - old])
        self.values = values[kept]

    def _store_points(self, rows: Indices, new: Floats) -> None:
        if len(self) + len(new) > len(self._store):
            store = np.empty((max(self.capacity, len(self)) + 2 * len(new), new.shape[1]))
            self._store.take(self._slots, 0, store[: len(self)], "clip")
            self._store, self._slots = store, np.arange(len(self))
        is_free = np.ones(len(self._store), bool)
        is_free[self._slots] = False
        slots = np.flatnonzero(is_free)[: len(new)]
        self._store[slots] = new
        self._slots = np.concatenate([self._slots[rows], slots])

    def _filter(self, values: Floats) -> Indices:
        columns = np.ascontiguousarray(values.T)
        excess = columns - columns.min(1, keepdims=True)
        self.span = np.maximum(self.span, excess.max(1))
        is_kept = self._find_nondominated(excess / self.scale[:, None])
        # A front that is still narrow in one objective must not reject the points that widen it.
        if (fractions := self.scale / self.span).max() > 30 * fractions.min():
            is_kept |= self._find_nondominated(excess / self.span[:, None])
        kept = np.flatnonzero(is_kept)
        columns = columns.take(kept, 1)
        self.ideal = columns.min(1)
        extent = columns.max(1) - self.ideal
        # A front that has shrunk to a point says nothing of the objectives' units.
        self.scale = np.where(extent > 1e-6 * self.spread, extent, self.scale)
        if len(kept) > self.capacity:
            kept = kept[thin_on_grid(self.normalize(columns.T), self.capacity * 2 // 3)]
        return kept

    def _find_nondominated(self, columns: Floats) -> Mask:
        columns = np.fmin(columns, 1e300)
        # Of equal points the newest stays, which lets the search move across a plateau.
        newest_first = (columns + MIN_TRADE_OFF * columns.sum(0)).T[::-1]
        return np.asarray(self._is_nondominated(newest_first))[::-1]

    def select_rows(self, count: int) -> Indices:
        """The rows that represent the front best, in the order of their objectives."""
        objectives = self.values[:, : len(self.ideal)]
        rows = np.flatnonzero(self._is_nondominated(objectives))
        rows = rows[select_representatives(self.normalize(self.values[rows]), count)]
        return rows[np.lexsort(objectives[rows].T[::-1])]


def thin_on_grid(front: Floats, max_count: int) -> Indices:
    """The best point in each cell of a grid that leaves at most `most`, and the extremes."""
    order = np.argsort(front.sum(1), kind="stable")
    objectives = front.shape[1]
    # One number identifies a cell, as no integer combination of these is zero.
    codes = np.sqrt(np.arange(2, objectives + 2) + np.pi)
    cells = 2 * max_count ** (1 / (objectives - 1))
    was_too_fine = False
    ordered = front[order]
    for _ in range(60):
        cell_ids = np.floor(ordered * cells) @ codes
        filled = 1 + np.count_nonzero(np.diff(np.sort(cell_ids)))
        if not was_too_fine and filled < max_count / 2 and cells < 4 * max_count:
            cells *= 2
        elif filled > max_count:
            cells *= min(0.9, (max_count / filled) ** (1 / (objectives - 1)))
            was_too_fine = True
        else:
            break
    return np.union1d(order[np.unique(cell_ids, return_index=True)[1]], front.argmin(0))


def select_representatives(front: Floats, count: int) -> Indices:
    """The points that represent all best: those that leave the least regret, as IGD+ measures it.

    They start evenly spread, and each then moves to the best of the points in its cluster.
    The best point of each objective stays.
    """
    if len(front) <= count:
        return np.arange(len(front))
    extremes = list(dict.fromkeys(front.argmin(0).tolist()))[:count]
    columns = np.ascontiguousarray(front.T, np.float32)
    selected: list[int] = []
    regret = np.full(len(front), np.inf, np.float32)
    while len(selected) < count:
        selected.append(
            extremes[len(selected)] if extremes[len(selected) :] else int(regret.argmax())
        )
        np.minimum(regret, _compute_regret(columns[:, selected[-1], None], columns), out=regret)
        regret[selected[-1]] = -1
    centers = np.array(selected)
    blocks = np.array_split(columns[:, :, None], 1 + columns.size * count // BLOCK_SIZE, axis=1)
    for _ in range(4):
        candidates = columns.take(centers, 1)[:, None]
        cluster = np.concatenate([_compute_regret(candidates, block).argmin(1) for block in blocks])
        cluster[centers] = np.arange(count)
        order, sizes = np.argsort(cluster, kind="stable"), np.bincount(cluster)
        starts = np.cumsum(sizes) - sizes
        # All pairs of points in one cluster.
        repeats = sizes[cluster[order]]
        candidate = np.repeat(order, repeats)
        offset = np.arange(len(candidate)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
        member = order[starts[cluster[candidate]] + offset]
        cost = np.bincount(
            candidate, np.sqrt(_compute_regret(columns.take(candidate, 1), columns.take(member, 1)))
        )
        centers[len(extremes) :] = np.lexsort((cost, cluster))[starts][len(extremes) :]
    return centers


def _compute_regret(candidates: Singles, targets: Singles) -> Singles:
    """The squared distance by which one point is worse than another; objectives lead the axes."""
    excess = np.maximum(candidates - targets, 0)
    return np.square(excess, out=excess).sum(0)
