"""Random transitions from one change to the next, all of which stay within the budget."""

import numpy as np

from szmod._core.arrays import Floats, Indices
from szmod.robustness._trials import Change, Trials

CHROMA = 0.7  # most of a classifier's gradient lies along brightness


class ChangeSampler:
    def __init__(self, trials: Trials, random: np.random.Generator) -> None:
        self._budget, self._random = trials.budget, random
        self._max_decrease, self._max_increase = trials.max_decrease, trials.max_increase
        groups, self._channels, self._area = trials.max_increase.shape
        self.groups = np.arange(groups)
        self._planes = np.arange(0, trials.max_increase.size, self._area).reshape(groups, -1, 1)

    def sample_color(self) -> Floats:
        """A direction for one pixel of each group, whose channels have a mean square of one."""
        noise = self._random.standard_normal((len(self.groups), 1 + self._channels))
        colors: Floats = np.sign(noise[:, :1]) + CHROMA * noise[:, 1:]
        colors /= np.sqrt(np.square(colors).sum(1, keepdims=True) / self._channels)
        return colors

    def orient_inward(self, indices: Indices, grays: Floats) -> Floats:
        """Each of `grays`, or its opposite where black or white would cut off half of it."""
        low, high = self._get_range(indices)
        headroom = np.where(grays > 0, high.mean(1), -low.mean(1))
        return np.where(2 * headroom < np.minimum(abs(grays), self._budget.levels), -grays, grays)

    def quantize(self, indices: Indices, deltas: Floats) -> Floats:
        """Rounds at random, so that small deltas do not all vanish."""
        limit = self._budget.levels
        noise = self._random.random((len(indices), self._channels, indices.shape[1]))
        if self._budget.three_valued:
            signs: Floats = np.floor(deltas / limit + noise).clip(-1, 1)
            return signs * limit
        low, high = self._get_range(indices)
        return np.minimum(np.maximum(np.floor(deltas + noise), low), high)

    def set_pixel(self, change: Change, spare: Indices, pixels: Indices, deltas: Floats) -> Change:
        """Sets one pixel of each group. It takes the `spare` slot, unless it has one already."""
        current = (change.indices == pixels[:, None]).argmax(1)
        slots = np.where(change.indices[self.groups, current] == pixels, current, spare)
        result = Change(change.indices.copy(), change.deltas.copy())
        result.indices[self.groups, slots] = pixels
        result.deltas[self.groups, :, slots] = deltas
        return result

    def set_slot(self, change: Change, slots: Indices, deltas: Floats) -> Change:
        """Sets one slot of each group to about these deltas."""
        indices, result = change.indices[self.groups, slots, None], change.deltas.copy()
        result[self.groups, :, slots] = self.quantize(indices, deltas[..., None])[..., 0]
        return Change(change.indices, result)

    def scale(self, change: Change, factors: Floats) -> Change:
        indices, deltas = change
        return Change(indices, self.quantize(indices, deltas * factors[:, None, None]))

    def resample_pixels(self, change: Change, count: int) -> Change:
        """`count` pixels are replaced by random ones, changed as far as they may be."""
        group_rows = self.groups[:, None]
        slots, sampled = (
            self._sample_distinct(self._budget.pixels, count),
            self._sample_distinct(self._area, count),
        )
        is_used = np.zeros((len(group_rows), self._area), bool)
        is_used[group_rows, change.indices] = True
        sampled = np.where(is_used[group_rows, sampled], change.indices[group_rows, slots], sampled)
        low, high = self._get_range(sampled)
        # A channel goes more often to the side with the farther bound.
        up = self._random.random(high.shape) * (high - low) < high
        if self._budget.three_valued:
            low = -(high := np.full_like(high, self._budget.levels))
        result = Change(change.indices.copy(), change.deltas.copy())
        result.indices[group_rows, slots] = sampled
        result.deltas[group_rows, :, slots] = np.where(up, high, low).swapaxes(1, 2)
        return result

    def _sample_distinct(self, total: int, count: int) -> Indices:
        """`count` different numbers below `total` for each group: one sample, shifted at random."""
        shifts = (total * self._random.random((len(self.groups), 1))).astype(np.int64)
        return (self._random.choice(total, count, replace=False) + shifts) % total

    def _get_range(self, indices: Indices) -> tuple[Floats, Floats]:
        entries = self._planes + indices[:, None]
        low, high = self._max_decrease.take(entries), self._max_increase.take(entries)
        return -low.astype(float), high.astype(float)
