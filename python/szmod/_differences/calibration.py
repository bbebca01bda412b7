"""Enlarges step sizes whose differences are below rounding error or noise, or are zero."""

import numpy as np
import torch

from szmod._core.arrays import EPS, Floats
from szmod._core.requests import (
    CoordinateProbes,
    EvaluationGenerator,
    Evaluations,
    Precision,
    ProbeRequest,
    RngKey,
    Sample,
)
from szmod._core.variables import Variables
from szmod._differences.bases import Basis
from szmod._differences.noise import get_first_distances, measure_noise
from szmod._differences.piecewise_constant import find_plateau_step
from szmod._differences.step_sizes import StepSizes

type Calibration = EvaluationGenerator[Evaluations]


def _get_unchecked(basis: Basis) -> dict[int, slice]:
    """The columns of the small parameters that a sweep moves for the first time, by their keys."""
    columns = {basis.variables.keys[i]: span for i, span in basis.columns.items()}
    return {key: columns[key] for key in basis.step_sizes.scales.unchecked if key in columns}


def calibrate(basis: Basis, request: ProbeRequest, evaluations: Evaluations) -> Calibration:
    """May repeat `request`. Returns the evaluations for the step sizes that it leaves."""
    sizes = basis.step_sizes
    if None not in (sizes.scales.hidden_eps, sizes.scales.plateau) and not _get_unchecked(basis):
        return evaluations
    evaluations = evaluations._replace(values=evaluations.values.clone())
    if not np.isfinite(evaluations.values.cpu().numpy()).all():
        return evaluations
    if sizes.scales.hidden_eps is None:
        evaluations = yield from _detect_hidden_rounding(basis, request, evaluations)
    if _get_unchecked(basis):
        evaluations = yield from _check_small_parameters(basis, request, evaluations)
    if sizes.scales.plateau is None:
        evaluations = yield from detect_piecewise_constant(basis, request, evaluations)
        sizes.update_scales(plateau=sizes.scales.plateau or 0.0)
    basis.get_probes(basis.precision)  # those of these evaluations
    return evaluations


def _repeat(request: ProbeRequest) -> Calibration:
    values, are_differences = yield request._replace(synchronize=True)
    return Evaluations(values.clone(), are_differences)


def _detect_hidden_rounding(
    basis: Basis, request: ProbeRequest, evaluations: Evaluations
) -> Calibration:
    """Detects a simulator that computes in float32 but takes and returns float64."""
    sizes, eps = basis.step_sizes, EPS[torch.float32]
    if max(basis.precision) < eps and sizes.is_automatic and _fits_float32(evaluations):
        sizes.update_scales(hidden_eps=eps)
        coarse = yield from _repeat(request)
        if _fits_float32(coarse) and coarse.get_differences().any():
            return coarse
    sizes.update_scales(hidden_eps=0.0)
    return evaluations


def _fits_float32(evaluations: Evaluations) -> bool:
    """Whether the 29 bits that float64 has beyond it are all zero."""
    return not (evaluations.values.cpu().numpy().astype(np.float64).view(np.int64) << 35).any()


def _check_small_parameters(
    basis: Basis, request: ProbeRequest, evaluations: Evaluations
) -> Calibration:
    """Variables that start tiny may have a tiny scale, or merely be near zero."""
    sizes, pending, base = basis.step_sizes, _get_unchecked(basis), evaluations.values[0]
    sizes.update_scales(unchecked=tuple(k for k in sizes.scales.unchecked if k not in pending))
    typical = sizes.scales.typical

    def get_max_change(evaluations: Evaluations, key: int) -> torch.Tensor:
        by_column = evaluations.get_differences().view(-1, 1 + sizes.central, len(base))
        return by_column[pending[key]].abs().amax((0, 1))

    rounding = 2 * sizes.get_eps(basis.precision) ** 0.75 * base.abs()
    is_rounding = {key: get_max_change(evaluations, key) <= rounding for key in pending}
    if not (candidates := [key for key in pending if is_rounding[key].any()]):
        return evaluations
    sizes.update_scales(typical=typical | dict.fromkeys(candidates, 1.0))
    wide = yield from _repeat(request)
    # An objective that does not depend on a tensor stays constant at any step.
    improved = [k for k in candidates if (is_rounding[k] & (get_max_change(wide, k) > 0)).any()]
    if not improved or not wide.values.isfinite().all():
        sizes.update_scales(typical=typical)
        return evaluations
    sizes.update_scales(typical=typical | dict.fromkeys(improved, 1.0))
    return wide if improved == candidates else (yield from _repeat(request))


def detect_piecewise_constant(
    basis: Basis, request: ProbeRequest, evaluations: Evaluations
) -> Calibration:
    """Sets the scales' `plateau`, unless no objective is flat enough to need the test."""
    sizes, sweeps = basis.step_sizes, {0.0: evaluations}
    is_flat = (evaluations.get_differences().cpu().numpy() == 0) & sizes.is_automatic

    def sweep(step: float) -> EvaluationGenerator[Floats]:
        sizes.update_scales(plateau=step)
        try:
            sweeps[step] = yield from _repeat(request)
        except Exception:  # the objective, or the budget, need not allow probes this far
            return np.full(is_flat.shape, np.nan)
        return sweeps[step].get_differences().cpu().numpy()

    base, eps, step = evaluations.values[0].cpu().numpy(), basis.precision.outputs, None
    try:
        step = yield from find_plateau_step(base, is_flat, sweep, sizes.relative, eps)
    finally:
        sizes.update_scales(plateau=step)
    return sweeps[step or 0.0]


def estimate_noise(sizes: StepSizes, sample: Sample, key: RngKey) -> EvaluationGenerator[None]:
    """Measures the noise along one coordinate of the first tensor, and makes steps allow for it.

    Random numbers that the evaluator replays are no noise, as they cancel in every difference.
    """
    variables, x, eps = sizes.variables, sizes.variables.tensors[0], 0.0
    if not sizes.is_automatic or variables.eps > EPS[torch.float32]:
        return
    sizes.measure_new_variables()
    index, value, low, high = _select_widest_coordinate(variables)
    size = min(max(abs(value), sizes.scales.typical[variables.keys[0]]), high - low)
    unit = size if high - value >= value - low else -size

    def evaluate(distances: Floats | None = None) -> EvaluationGenerator[Floats]:
        def make_probes(precision: Precision) -> CoordinateProbes:
            nonlocal eps
            eps = max(precision)
            offsets = get_first_distances(eps) if distances is None else distances
            stencil = np.full((2, len(offsets)), value)
            stencil[1] = np.minimum(np.maximum(value + unit * offsets, low), high)
            indices = torch.from_numpy(np.full(len(offsets), index))
            rounded = torch.from_numpy(stencil).to(x).double()
            return CoordinateProbes(rounded, indices.to(x.device), indices)

        evaluations: Evaluations = yield ProbeRequest(variables, make_probes, sample, key)
        values = evaluations.values[1:].to("cpu", torch.float64).numpy()
        return np.where(np.isfinite(values), values, np.nan)

    if size == 0 or not np.isfinite(values := (yield from evaluate())).all():
        return
    if noise := (yield from measure_noise(values, evaluate, eps)):
        sizes.update_scales(hidden_eps=noise.get_eps(sizes.central))


def _select_widest_coordinate(variables: Variables) -> tuple[int, float, float, float]:
    """A coordinate that can move if any of the first tensor can, its value and its bounds."""
    x = variables.tensors[0]
    if not variables.low:
        low, high = map(float, variables.box[0])
        return len(x) // 2, x[len(x) // 2].item(), low, high
    index = int((variables.high[0] - variables.low[0]).argmax())
    return index, x[index].item(), variables.low[0][index].item(), variables.high[0][index].item()
