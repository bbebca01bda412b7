"""The default search: SZMOD's step on margin and L2, one probe at a time.

A deep network's derivatives hold only very near where they were measured, so x moves to a probe
if that lowers the weighted objectives, and not along a whole estimated gradient. Every probe is
then an allowed 8-bit image, and a candidate for the result.

Until the first misclassification, only the margin counts and probes are as large as they may be.
"""

from collections.abc import Iterator

import numpy as np
import torch

from szmod._core.arrays import Floats, Indices, Mask
from szmod._core.requests import EvaluationGenerator
from szmod.robustness._perturbations import ChangeSampler
from szmod.robustness._saliency import Saliency
from szmod.robustness._trials import AttackSolver, Change, Trials
from szmod.robustness._weights import Rule, Weights

SWAPS, ADJUSTMENTS = 12, 6  # in each round
MIN_SIZE = 0.15  # probes are sized for a perturbation whose L2 is at least this
MAX_STRONG_PIXELS = 20  # and which is spread over at most this many pixels
PENALTY_OUTSIDE, PENALTY_INSIDE = 0.5, 4.0
SET_FRACTION = 0.8  # of the queries go to more misclassifications in a set, if not all succeed
RESAMPLED_FRACTION, RESAMPLING_HALF_LIFE = (
    0.3,
    40,
)  # of the pixels are resampled at once; queries until it halves
RANKING_NOISE = 0.3  # of the logarithm, so that the same pixels are not chosen in every round

Probes = Iterator[Change]


class SearchAttack(AttackSolver):
    def __init__(self, trials: Trials, rule: Rule, seed: int) -> None:
        groups, image_count = trials.rows.shape
        super().__init__(trials)
        self._random = np.random.default_rng(seed)
        self._sampler = ChangeSampler(trials, self._random)
        self._weights = Weights(rule, groups)
        self._saliency = Saliency(trials.levels.reshape(groups, -1, *trials.images.shape[2:]))
        self._x = trials.best
        self._values = self._probed = np.zeros((groups, 2))  # at x, and at the latest probe
        self._accepted = self._forced = np.zeros(groups, bool)
        self._is_initial = np.ones(groups, bool)
        self._goal = np.full(groups, image_count)  # how many images must be misclassified
        self._proposals = self._generate_probes()

    def iterate(self) -> EvaluationGenerator[None]:
        probe = next(self._proposals)
        is_initial, query_count = self._is_initial, self._trials.query_count
        if any_initial := is_initial.any():
            fraction = (
                RESAMPLED_FRACTION * 0.5 ** (query_count / RESAMPLING_HALF_LIFE)
                if query_count > 1
                else 1
            )
            resampled = self._sampler.resample_pixels(
                self._x, max(1, round(fraction * self._budget.pixels))
            )
            probe = resampled.select(is_initial, probe)
        margins, size = yield probe
        loss = self._get_goal_margin(margins)
        if any_initial:
            # The root favors the images of a set that are nearly misclassified.
            loss = np.where(is_initial, np.sqrt(np.maximum(margins, 0)).sum(1), loss)
        self._probed = np.array([loss, size]).T
        increase = self._probed - self._values
        lower = (self._weights.get_coefficients() * increase).sum(1) < 0
        self._accepted = np.where(is_initial, increase[:, 0] <= 0, lower) | self._forced
        self._x = probe.select(self._accepted, self._x)
        self._values = np.where(self._accepted[:, None], self._probed, self._values)

    def _get_goal_margin(self, margins: Floats) -> Floats:
        """Negative when as many images are misclassified as the goal requires."""
        return np.sort(margins)[self._sampler.groups, self._goal - 1]

    def _generate_probes(self) -> Probes:
        while True:
            yield from self._rescale()
            yield from self._swap()
            for _ in range(ADJUSTMENTS):
                yield from self._adjust()
                remaining = self._get_relative_margin()
                penalty_weight = PENALTY_OUTSIDE / (1.05 - self._get_used_fraction()) ** 2
                penalty = remaining * np.where(remaining > 0, penalty_weight, PENALTY_INSIDE)
                self._weights.update(penalty * ~self._is_initial)

    def _get_used_fraction(self) -> float:
        return self._trials.query_count / self._budget.queries

    def _get_relative_margin(self) -> Floats:
        """The margin as a fraction of the clean one."""
        clean = np.maximum(self._get_goal_margin(self._trials.clean_margins), 1e-30)
        return np.minimum(np.maximum(self._values[:, 0] / clean, -1), 1)

    def _get_amplitude(self) -> Floats:
        """The typical change of a channel, in levels, as a column."""
        size = self._values[:, 1:]
        if self._budget.three_valued:
            return np.full_like(size, self._budget.levels)
        entries = min(self._budget.pixels, MAX_STRONG_PIXELS) * self._x.deltas.shape[1]
        typical: Floats = 255 / entries**0.5 * np.hypot(size, MIN_SIZE)
        return np.minimum(typical, self._budget.levels)

    def _rescale(self) -> Probes:
        """Scales all pixels: a little towards the boundary, or far back after a first success."""
        is_adversarial = self._trials.is_adversarial.sum(1)
        if self._get_used_fraction() > SET_FRACTION:
            self._goal = np.where(self._is_initial, np.maximum(is_adversarial, 1), self._goal)
        has_succeeded = self._is_initial & (is_adversarial >= self._goal)
        self._is_initial = self._is_initial & ~has_succeeded
        # Growing again on better pixels is better than shrinking, if enough queries remain.
        restart = min(1, max(0, 3 * (self._get_used_fraction() - 0.05)))
        factors = np.where(has_succeeded, restart, 1 + self._get_relative_margin().clip(-0.2, 0.1))
        self._forced = has_succeeded | (self._trials.query_count == 1)
        yield self._sampler.scale(self._trials.best.select(has_succeeded, self._x), factors)
        self._forced = np.zeros_like(has_succeeded)

    def _swap(self) -> Probes:
        """Tries promising pixels in place of a weak one, and then the worst of them reversed."""
        sampler, start, amplitude = self._sampler, self._x, self._get_amplitude()
        energy = np.square(start.deltas).sum(1)
        weak = (energy * self._random.lognormal(0, RANKING_NOISE, energy.shape)).argmin(1)
        pixels = self._select_pixels(start.indices, energy == 0)
        known = self._saliency.get_derivatives(pixels)
        sides = np.sign(np.where(known != 0, -known, self._random.standard_normal(known.shape)))
        grays = sampler.orient_inward(pixels, sides * amplitude)
        deltas = sampler.quantize(pixels, grays[:, None])

        base = sampler.set_slot(start, weak, np.zeros_like(amplitude))
        yield base
        base_loss, increases = self._probed[:, 0], np.empty_like(grays)
        for i in range(pixels.shape[1]):
            yield sampler.set_pixel(base, weak, pixels[:, i], deltas[..., i])
            increases[:, i] = self._probed[:, 0] - base_loss
        derivatives = increases * np.sign(grays) / np.maximum(np.linalg.norm(deltas, axis=1), 1)
        self._saliency.record(~self._is_initial, pixels, derivatives)

        largest = sampler.groups, increases.argmax(1)
        opposite = sampler.quantize(pixels, -grays[:, None]).swapaxes(1, 2)
        yield sampler.set_pixel(base, weak, pixels[largest], opposite[largest])

    def _select_pixels(self, indices: Indices, unused: Mask) -> Indices:
        """The best pixels to try beside those that are changed already, the very best first."""
        scores, group_rows = self._saliency.compute_scores(), self._sampler.groups[:, None]
        scores *= np.exp(RANKING_NOISE * self._random.standard_normal(scores.shape, np.float32))
        scores[group_rows, indices] *= unused
        return torch.from_numpy(scores).topk(min(SWAPS, scores.shape[1])).indices.numpy()

    def _adjust(self) -> Probes:
        """Probes one changed pixel, and then further on or the other way."""
        sampler, start, before = self._sampler, self._x, self._values
        slots = (self._random.random(start.indices.shape) + start.deltas.any(1)).argmax(1)
        old = start.deltas[sampler.groups, :, slots]
        step = (
            sampler.sample_color() * self._get_amplitude() * (0.5 - self._get_used_fraction() / 4)
        )
        probe = sampler.set_slot(start, slots, old + step)
        yield probe
        step = probe.deltas[sampler.groups, :, slots] - old
        length = np.sqrt(np.square(step).sum(1))
        derivatives = 255 * (self._probed - before) / np.maximum(length, 1)[:, None]
        self._weights.observe(derivatives, (length > 0) & ~self._is_initial)
        yield sampler.set_slot(
            start, slots, old + step * np.where(self._accepted, 2, -0.8)[:, None]
        )
