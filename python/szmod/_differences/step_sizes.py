"""How far a probe moves each variable. docs/method.md gives the reasons for these rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import EPS, Floats, Indices, check_finite, compute_max_abs
from szmod._core.requests import Precision
from szmod._core.serialization import Serializable
from szmod._core.variables import Variables
from szmod_ext import Setting, get_ops

# Below this typical size, the first differences are checked against their rounding error.
SMALL_SIZE = 0.1
# A step of up to this many epsilons of a value may underflow.
UNDERFLOW_EPSILONS = 0.51


class Scales(NamedTuple):
    """What calibration has measured, by the parameters' keys. It is replaced, never changed."""

    typical: dict[int, float]
    rms: dict[int, float]
    unchecked: tuple[int, ...] = ()
    hidden_eps: float | None = None  # of noise, or rounding that no dtype shows; None until known
    plateau: float | None = None  # the relative step that spans plateaus, or 0; None until known


def get_typical_size(max_abs: Floats | float) -> Floats:
    return 10 * np.minimum(max_abs, 0.1) + (max_abs == 0)


def get_relative_step(eps: float, central: bool) -> float:
    # Not 4, which would make float64 steps powers of two, and results fit float32 by chance.
    return float(eps ** (1 / 3)) if central else 4.01 * math.sqrt(eps)


def write_coordinate_steps(
    table: Floats, typical: Floats, smoothing: Floats, precision: Precision, central: bool
) -> float:
    """`smoothing` is the user's, or NaN where there is none. Returns the relative step."""
    relative = min(get_relative_step(max(precision), central), 0.05 if central else 0.03)
    is_auto = np.isnan(smoothing)
    table[:, Setting.STEP_SIZE] = np.where(is_auto, relative * typical, smoothing)
    table[:, Setting.RELATIVE_STEP_SIZE] = np.where(is_auto, relative, 0)
    table[:, Setting.RESOLUTION] = np.where(is_auto, 0, UNDERFLOW_EPSILONS * precision.inputs)
    return relative


def write_plateau_steps(table: Floats, steps: Floats) -> None:
    """Rows with a step take it as they would the user's, so that no narrow box shortens it."""
    table[steps > 0, Setting.STEP_SIZE] = steps[steps > 0]
    table[steps > 0, Setting.RELATIVE_STEP_SIZE] = 0


def compute_step_sizes(
    x: Sequence[Tensor], low: Sequence[Tensor], high: Sequence[Tensor], settings: Tensor
) -> Tensor:
    """The distance by which a forward probe moves each variable, in flat order."""
    stencil = x[0].new_empty((2, sum(map(len, x))), dtype=torch.float64)
    get_ops(stencil.device).place_probes(x, low, high, settings, stencil, stencil.new_zeros(()))
    return (stencil[1] - stencil[0]).abs_()


def check_resolution(smoothing: float, size: float, eps: float, location: str = "") -> None:
    """Raises if `smoothing` underflows at this size of a variable, or if it did at `location`."""
    if location or smoothing <= UNDERFLOW_EPSILONS * eps * size:
        location = location or "variables of size"
        dtype = max((dtype for dtype in EPS if EPS[dtype] <= eps), key=EPS.__getitem__)
        raise ValueError(
            f"smoothing={smoothing:g} is below the resolution of {dtype} at {location} {size:g}; "
            "pass a larger one, or None to have it chosen"
        )


class StepSizes(Serializable):
    state_attributes = ("scales", "central")

    def __init__(self, variables: Variables, central: bool, scales: Scales | None = None) -> None:
        self.variables, self.central = variables, central
        self.scales = scales or Scales({}, {})
        self.relative = 0.0  # the latest automatic step, over the variables' size
        self.tracked_sizes: dict[int, float] = {}  # by the parameters' indices
        self.smoothing = np.array([p.smoothing or math.nan for p in variables.parameters])
        self._automatic = [
            (i, p.key) for i, p in enumerate(variables.parameters) if not p.smoothing
        ]
        self.is_automatic = bool(self._automatic)

    def update_scales(self, **changes: object) -> None:
        self.scales = self.scales._replace(**changes)  # type: ignore[arg-type]

    def measure_new_variables(self) -> None:
        """Sizes are taken at a tensor's first sweep, as its values may be loaded until then."""
        for parameter, flat in zip(self.variables.parameters, self.variables.tensors, strict=True):
            if (key := parameter.key) in (scales := self.scales).typical:
                continue
            if not math.isfinite(max_abs := compute_max_abs(flat).item()):
                check_finite(parameter.name, parameter.tensor.detach())
            typical = float(get_typical_size(max_abs))
            is_small = typical < SMALL_SIZE and parameter.smoothing is None
            self.update_scales(
                typical=scales.typical | {key: typical},
                rms=scales.rms | {key: min(_estimate_rms(flat), max_abs)},
                unchecked=scales.unchecked + (key,) * is_small,
            )

    def measure_small_tensors(self) -> dict[int, Tensor]:
        """Their magnitudes: a step that suited their start could later be below rounding error."""
        typical, tensors = self.scales.typical, self.variables.tensors
        small = (i for i, key in self._automatic if typical.get(key, 1) < SMALL_SIZE)
        return {i: compute_max_abs(tensors[i]).double().view(1) for i in small}

    def track_magnitudes(self, magnitudes: dict[int, float]) -> bool:
        """Whether a size has changed. They are powers of 8, so that this is rare."""
        previous, self.tracked_sizes = self.tracked_sizes, {}
        for i, magnitude in magnitudes.items():
            size = 8.0 ** math.floor(math.log(min(1, 10 * magnitude) or 1e-300, 8))
            if size > self.scales.typical[self.variables.keys[i]]:
                self.tracked_sizes[i] = size
        return previous != self.tracked_sizes

    def _gather(self, by_key: dict[int, float]) -> Floats:
        return np.array([by_key[key] for key in self.variables.keys])

    def _get_typical_sizes(self) -> Floats:
        sizes = self._gather(self.scales.typical)
        for i, size in self.tracked_sizes.items():
            sizes[i] = max(sizes[i], size)
        return sizes

    def get_eps(self, precision: Precision) -> float:
        return max(*precision, self.scales.hidden_eps or 0.0)

    def get_plateau_steps(self) -> Floats:
        """Zero for tensors that have none."""
        sizes = np.maximum(self._gather(self.scales.typical), self._gather(self.scales.rms))
        return np.where(np.isnan(self.smoothing), (self.scales.plateau or 0) * sizes, 0)

    def write_coordinate_steps(self, table: Floats, precision: Precision) -> None:
        effective = Precision(precision.inputs, self.get_eps(precision))
        self.relative = write_coordinate_steps(
            table, self._get_typical_sizes(), self.smoothing, effective, self.central
        )
        if self.scales.plateau:
            write_plateau_steps(table, self.get_plateau_steps())

    def write_random_steps(self, table: Floats, precision: Precision) -> float:
        """Returns the root mean square of the steps."""
        eps, counts = self.get_eps(precision), np.diff(self.variables.offsets)
        relative = get_relative_step(eps, self.central) / math.sqrt(self.variables.size)
        self.relative = relative = max(relative, min(100 * eps, 1e-3))
        rms = self._gather(self.scales.rms)
        size = np.maximum(self._get_typical_sizes(), rms)
        # Unequal steps amplify the noise in some variables, so tensors of like size share one.
        common = _get_weighted_median(size, counts)
        size = np.where((size > common / 32) & (size < common * 32), common, size)
        is_auto, floor = np.isnan(self.smoothing), 2 * precision.inputs
        steps = np.where(is_auto, np.maximum(relative * size, floor * np.minimum(rms, common)), 0)
        underflows = self.smoothing <= UNDERFLOW_EPSILONS * precision.inputs * rms
        if counts[underflows].sum() > counts.sum() / 2:
            check_resolution(self.smoothing[underflows][0], rms[underflows][0], precision.inputs)
        table[:, Setting.STEP_SIZE] = np.where(is_auto, steps, self.smoothing)
        table[:, Setting.RELATIVE_STEP_SIZE] = np.where(is_auto, max(relative / 8, floor), floor)
        if self.scales.plateau:
            write_plateau_steps(table, np.maximum(self.get_plateau_steps(), steps))
        return math.sqrt(np.average(table[:, Setting.STEP_SIZE] ** 2, weights=counts))


def _estimate_rms(flat: Tensor) -> float:
    # An evenly spread sample is enough, and needs no wider copy of a large 16-bit tensor.
    sample = flat[:: 1 + 2 * (flat.numel() >> 17)].to("cpu", torch.float64).numpy()
    return math.sqrt(np.einsum("i,i", sample, sample) / len(sample))


def _get_weighted_median(values: Floats, counts: Indices) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(np.cumsum(counts[order]), counts.sum() / 2)]])
