"""Chooses which pixels to probe next. Derivatives are rugged, but their size varies smoothly."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from szmod._core.arrays import Floats, Indices, Mask
from szmod.robustness._trials import Levels

REGIONS = 6  # across the image, for the coarse estimate
STALENESS_RATE = 0.05
WINDOW, FLAT_VARIANCE = 7, 5e-4  # as in SSIM
# Large sets go through the filters in parts of about this many pixels, which stay in the cache.
PART_SIZE = 2**16

Maps = NDArray[np.float32]


class Saliency:
    def __init__(self, levels: Levels) -> None:
        """`levels` is groups x planes x height x width."""
        groups, _, height, width = levels.shape
        self._shape, self._group_rows = (height, width), np.arange(groups)[:, None]
        self._part = max(1, PART_SIZE // (height * width))
        parts = torch.from_numpy(levels).split(self._part)
        self._masking = (
            torch.cat([_compute_masking(part.float() / 255) for part in parts]).flatten(1).numpy()
        )
        self._derivatives = np.zeros_like(self._masking)
        self._probed = np.zeros_like(self._masking, bool)
        self._staleness = np.ones_like(self._masking)

    def record(self, groups: Mask, pixels: Indices, derivatives: Floats) -> None:
        entries = self._group_rows[groups], pixels[groups]
        self._derivatives[entries], self._probed[entries] = derivatives[groups], True
        self._staleness[entries] = 0

    def get_derivatives(self, pixels: Indices) -> Maps:
        """The margin's latest derivative towards white; zero for a pixel that was never probed."""
        return self._derivatives[self._group_rows, pixels]

    def compute_scores(self) -> Maps:
        """Each pixel's expected derivative, less if recently probed or if changes show."""
        self._staleness += STALENESS_RATE * (1 - self._staleness)
        scores: Maps = self._staleness * self._masking
        for first in range(0, len(scores), self._part):
            part = slice(first, first + self._part)
            sums = np.stack([abs(self._derivatives[part]), self._probed[part]], 1)
            expected = _smooth_derivatives(torch.from_numpy(sums).unflatten(2, self._shape))
            scores[part] *= expected.flatten(1).numpy() + 1e-30
        return scores


def _smooth_derivatives(sums: Tensor) -> Tensor:
    """A derivative for every pixel, from two planes: the measured sizes, and their count."""
    shape = sums.shape[2:]
    total, count = sums.sum((2, 3), keepdim=True).unbind(1)
    estimate = total / count.clamp(min=1)
    regions = functional.adaptive_avg_pool2d(sums, REGIONS) * (shape.numel() / REGIONS**2)
    near = sums + (_sum_windows(sums, 3) + _sum_windows(sums, 5)) / 2
    # The mean over a wider area counts as one more measurement in each narrower one.
    for totals in (functional.interpolate(regions, shape, mode="bilinear"), near):
        estimate = (totals[:, 0] + estimate) / (totals[:, 1] + 1)
    return estimate


def _sum_windows(planes: Tensor, size: int) -> Tensor:
    """Sums over the square around each pixel. Shifted sums are faster than torch's pooling."""
    sums = functional.pad(planes, (size // 2,) * 4)
    for axis in (2, 3):
        first, second, *others = sums.unfold(axis, size, 1).unbind(-1)
        sums = first + second
        for shifted in others:
            sums += shifted
    return sums


def _compute_masking(images: Tensor) -> Tensor:
    """How large a change each pixel's surroundings hide: texture hides more than a flat area."""
    counts = _sum_windows(torch.ones_like(images[:1, :1]), WINDOW)

    def average(planes: Tensor) -> Tensor:
        return _sum_windows(planes, WINDOW).div_(counts)

    variance = (average(images.square()) - average(images).square()).mean(1, keepdim=True)
    return average(1 / (variance + FLAT_VARIANCE))[:, 0].rsqrt()
