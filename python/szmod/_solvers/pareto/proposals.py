"""Points to try that cost one evaluation each."""

import numpy as np
from numpy.random import Generator

from szmod._core.arrays import Floats, Indices
from szmod._core.box import Box
from szmod._solvers.pareto.archive import Archive

TOURNAMENT_SIZE = 24  # the nearest of this many random points counts as a neighbor
MAX_MUTATED_VARIABLES = 256


def sample_tangents(box: Box, x: Floats, tangents: Floats, count: int, rng: Generator) -> Floats:
    """Random combinations within each set of tangents, at all distances."""
    unit = tangents / (np.linalg.norm(tangents, axis=2, keepdims=True) + 1e-150)
    coefficients = rng.standard_normal((len(unit), -(-count // len(unit)), unit.shape[1]))
    steps = (coefficients @ unit).reshape(-1, box.size)[:count]
    steps *= (10 ** rng.uniform(-2, 0.2, count) / (np.abs(steps).max(1) + 1e-150))[:, None]
    steps *= box.width
    return box.clip_to_bounds(np.add(steps, x, out=steps))


def interpolate_neighbors(box: Box, archive: Archive, count: int, rng: Generator) -> Floats:
    """Mixes of points that are near each other on the front, most often across its gaps."""
    front = archive.normalize()
    if front.shape[1] == 2:
        order = np.argsort(front[:, 0])
        gaps = np.cumsum(np.minimum(np.abs(np.diff(front[order], axis=0)).sum(1), 0.1))
        indices = np.searchsorted(gaps, rng.random(count) * gaps[-1])
        first, second = order[indices], order[indices + 1]
    else:
        first = rng.integers(len(front), size=count)
        candidates = rng.integers(len(front), size=(count, TOURNAMENT_SIZE))
        distances = np.square(front[candidates] - front[first, None]).sum(2)
        distances[distances == 0] = np.inf
        second = candidates[np.arange(count), distances.argmin(1)]
    steps = archive.get_points(second) - (start := archive.get_points(first))
    steps *= rng.uniform(-0.25, 1.25, (count, 1))
    return box.clip_to_bounds(np.add(steps, start, out=steps))


def crossover_and_mutate(box: Box, archive: Archive, count: int, rng: Generator) -> Floats:
    """Mutations of all sizes, in few variables or many, and uniform crossover."""
    parents = rng.integers(len(archive), size=count)
    # The extremes of the front are few, and only they can extend it.
    parents[: count // 4] = rng.choice(archive.normalize().argmin(0), count // 4)
    children = archive.get_points(parents)
    counts = np.ceil(min(box.size, MAX_MUTATED_VARIABLES) ** rng.random(count) - 0.5).astype(int)
    rows = np.repeat(np.arange(count), counts)
    columns = rng.integers(box.size, size=len(rows))
    sizes = 10 ** rng.uniform(-2.5, -0.3, count)[rows] * box.width[columns]
    mutated = children[rows, columns] + sizes * rng.standard_normal(len(rows))
    is_crossed = (rng.random(count) < 0.3)[rows] & (len(archive) > 1)
    partners = rng.integers(len(archive), size=count)[rows]
    children[rows, columns] = np.where(is_crossed, archive.get_entries(partners, columns), mutated)
    return box.clip_to_bounds(children)


def combine_perturbations(
    x: Floats, indices: Indices, targets: Floats, gains: Floats, others: Floats
) -> Floats:
    """Those that gained: on x all of them, their better half and so on; and all on `others`."""
    best = np.flatnonzero(gains > 0)
    best = best[np.argsort(-gains[best])]
    best = best[np.sort(np.unique(indices[best], return_index=True)[1])]
    counts = np.unique(np.ceil(len(best) / 2.0 ** np.arange(8)))
    points = np.vstack([np.tile(x, (len(counts), 1)), others])
    is_applied = np.arange(len(best)) < np.append(counts, np.full(len(others), len(best)))[:, None]
    points[:, indices[best]] = np.where(is_applied, targets[best], points[:, indices[best]])
    return points
