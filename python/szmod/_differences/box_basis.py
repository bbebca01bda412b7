"""The coordinates of a point on the host, with a step size for each from its value and its box."""

import math

import numpy as np
import torch

from szmod._core.arrays import Floats, Indices
from szmod._core.box import Box
from szmod._core.requests import CoordinateProbes, EvaluationGenerator, Probes
from szmod._core.serialization import Serializable
from szmod._core.variables import ParameterSpec, Variables
from szmod._differences.bases import Basis
from szmod._differences.noise import MAX_OFFSET, Noise, get_first_distances, measure_noise
from szmod._differences.step_sizes import Scales, StepSizes, check_resolution, get_relative_step
from szmod_ext import Setting

MAX_RELATIVE_STEP = 0.25


class BoxCoordinates(Basis, Serializable):
    """Variables that the bounds fix are not probed."""

    state_attributes = ("step_sizes", "typical", "sigma", "ratio")

    def __init__(self, box: Box, typical: float, smoothing: float | None, central: bool) -> None:
        self.box, self.typical, self.smoothing, self.x = box, typical, smoothing, np.zeros(box.size)
        variables = Variables([ParameterSpec(torch.from_numpy(self.x), "x", smoothing=smoothing)])
        super().__init__(StepSizes(variables, central, Scales({0: 1}, {0: 1}, hidden_eps=0)))
        self.sigma, self.ratio, self.may_underflow = np.zeros(1), 0.0, False
        # Probes are placed around zero, in units of each variable's step.
        self.table[0, Setting.STEP_SIZE] = 1

    @property
    def central(self) -> bool:
        return self.step_sizes.central

    def get_sizes(self, x: Floats) -> Floats:
        return np.minimum(self.box.width, np.maximum(np.abs(x), self.typical))

    def _compute_stencil(self, x: Floats, factor: float, side_count: int) -> Floats:
        box, sizes, steps = self.box, self.step_sizes, np.full(len(x), self.smoothing or 0.0)
        if self.smoothing is None:
            noise_eps = max(box.eps, Noise(self.sigma, self.ratio).get_eps(sizes.central))
            sizes.relative = min(get_relative_step(noise_eps, sizes.central), MAX_RELATIVE_STEP)
            relative = max(sizes.relative, sizes.scales.plateau or 0)
            steps = np.maximum(relative * self.get_sizes(x), 4 * box.eps * np.abs(x) + 1e-300)
        steps, stencil = factor * steps, np.empty((1 + side_count, len(x)))
        ends = (box.low - x) / steps, (box.high - x) / steps
        arrays = np.zeros(len(x)), np.minimum(*ends).clip(-4), np.maximum(*ends).clip(None, 4)
        origin, low, high = ([torch.from_numpy(array)] for array in arrays)
        output = torch.from_numpy(stencil)
        self.variables.ops.place_probes(origin, low, high, self.settings, output, self.underflow)
        return box.clip_to_bounds(x + stencil * steps)

    def get_step_sizes(self, x: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.abs(self._compute_stencil(x, 1.0, 1 + self.central)[1] - x)

    def select_point(self, x: Floats, retry: tuple[float, Indices] | None = None) -> None:
        """A `retry` probes some of the columns, on one side, at a multiple of their steps."""
        self.x[:], self._retry, self._probes = x, retry, None

    def write_steps(self) -> None:
        """They depend on x, so `make_probes` computes them."""

    def make_probes(self) -> Probes:
        box, x, (factor, columns) = self.box, self.x, self._retry or (1.0, slice(None))
        if self.smoothing:
            check_resolution(self.smoothing, np.abs(x[box.movable]).max(), box.eps)
        stencil = self._compute_stencil(x, factor, 1 + (self.central and not self._retry))
        if not self._retry and len(box.movable) == box.size:
            return CoordinateProbes(torch.from_numpy(stencil))
        return make_host_probes(stencil[:, box.movable[columns]], box.movable[columns])

    def estimate_noise(
        self, x: Floats, rng: np.random.Generator, has_converged: bool = False
    ) -> EvaluationGenerator[None]:
        """Measure the noise near x, along a random line towards the middle of the box.

        Where a descent `has_converged`, values that hardly change are no sign of a large offset.
        """
        if self.smoothing is not None:
            return
        box, offset = self.box, np.zeros(1)
        line = rng.choice([-1.0, 1.0], box.size) * self.get_sizes(x) / math.sqrt(len(box.movable))
        end = x + MAX_OFFSET * line
        line[(end < box.low) | (end > box.high)] *= -1

        def evaluate(distances: Floats) -> EvaluationGenerator[Floats]:
            values: Floats = yield box.clip_to_bounds(x + distances[:, None] * line)
            return values - offset

        values = yield from evaluate(get_first_distances(box.eps))
        # The rounding of a value far larger than its changes is noise too, and shows without it.
        high, low = np.fmax.reduce(values), np.fmin.reduce(values)
        if not has_converged or self.sigma.any():
            offset = np.where(high - low < box.eps**0.8 * np.abs(high), high, 0)
        noise = yield from measure_noise(values - offset, evaluate, box.eps)
        self.sigma, self.ratio = noise or (np.zeros(1), 0.0)


def make_host_probes(stencil: Floats, indices: Indices) -> CoordinateProbes:
    index_tensor = torch.from_numpy(indices)
    return CoordinateProbes(torch.from_numpy(stencil).contiguous(), index_tensor, index_tensor)
