"""The Jacobian estimator of every solver."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import Floats, check_finite, compute_max_abs
from szmod._core.requests import (
    EvaluationGenerator,
    Evaluations,
    ProbeRequest,
    RngKey,
    Sample,
    ValueRequest,
)
from szmod._core.validation import NonFiniteError
from szmod._differences.bases import Basis
from szmod._differences.box_basis import BoxCoordinates
from szmod._differences.calibration import calibrate, detect_piecewise_constant

# A probe that fails is tried again, on one side only, at these multiples of the step.
RETRY_FACTORS = (-1.0, 1.5)


@dataclass(slots=True)
class JacobianEstimate:
    """All on the variables' device, so that making one does not wait for a GPU."""

    basis: Basis
    jacobian: Tensor  # M x directions
    summary: Tensor  # its largest magnitude, then the M losses
    evaluations: Evaluations | None = None  # None if it is exact

    def check_finite(self) -> None:
        if all(map(math.isfinite, self.summary.tolist())):
            return
        basis = self.basis
        if self.evaluations is None:
            check_finite("every objective at x itself", self.summary[1:])
            return check_finite("the Jacobian (objective, coordinate)", self.jacobian)
        stencil, values = basis.stencil, self.evaluations.values
        basis.check_underflow()
        for probe, objective in (~values.isfinite()).nonzero()[:1].tolist():
            direction = basis.describe(max(0, probe - 1) // (len(stencil) - 1))
            point = f"a probe along {direction}" if probe else "x itself"
            value = values[probe, objective].item()
            raise NonFiniteError(f"objective {objective} is {value} at {point}")
        objective, column = (~self.jacobian.isfinite()).nonzero()[0].tolist()
        raise NonFiniteError(
            f"the derivative of objective {objective} along {basis.describe(column)} "
            f"is not finite in {self.jacobian.dtype}"
        )


class JacobianEstimator[B: Basis]:
    def __init__(self, basis: B, is_exact: bool = False) -> None:
        self.basis, self.is_exact = basis, is_exact
        self._outputs: dict[object, tuple[Tensor, Tensor]] = {}

    def estimate(
        self, sample: Sample, key: RngKey, synchronize: bool = True
    ) -> EvaluationGenerator[JacobianEstimate]:
        """The caller must check it. See `ProbeRequest` for `synchronize`."""
        basis = self.basis
        if self.is_exact:
            losses, jacobian = yield ValueRequest(basis.variables, sample, key, True)
            summary = torch.cat([compute_max_abs(jacobian).double().view(1), losses])
            return JacobianEstimate(basis, jacobian, summary)
        variables, scales = basis.variables, basis.step_sizes.scales
        request = ProbeRequest(
            variables, basis.get_probes, sample, key, basis.is_random, synchronize
        )
        evaluations = yield request
        if scales.hidden_eps is None or scales.plateau is None or scales.unchecked:
            evaluations = yield from calibrate(basis, request, evaluations)
        return self.compute_jacobian(evaluations, key[2])

    def compute_jacobian(self, evaluations: Evaluations, sweep: int) -> JacobianEstimate:
        """It is valid until the next estimate with this `sweep` number."""
        basis, (values, are_differences) = self.basis, evaluations
        stencil, variables = basis.stencil, basis.variables
        if (key := (sweep, values.shape)) not in self._outputs:
            jacobian = stencil.new_empty(
                values.shape[1], stencil.shape[1], dtype=variables.jacobian_dtype
            )
            self._outputs[key] = jacobian, stencil.new_empty(1 + len(jacobian))
        jacobian, summary = self._outputs[key]
        variables.ops.differences(values, stencil, jacobian, summary, are_differences)
        if basis.may_underflow and not variables.is_cpu:
            summary[0].masked_fill_(basis.underflow > 0, math.inf)
        basis.remove_bias(jacobian)
        return JacobianEstimate(basis, jacobian, summary, evaluations)

    def estimate_with_retries(
        self: "JacobianEstimator[BoxCoordinates]", x: Floats
    ) -> EvaluationGenerator[tuple[Floats, Floats, bool]]:
        """The values at x, their Jacobian, and whether it lacks a derivative.

        A derivative that no probe could give is zero.
        """
        movable, retry, base = self.basis.box.movable, None, None
        for factor in (*RETRY_FACTORS, None):
            self.basis.select_point(x, retry)
            evaluations = yield ProbeRequest(self.basis.variables, self.basis.get_probes)
            values = evaluations.values.numpy()
            if math.isnan(values[0, 0]):
                # Every derivative needs x itself, which is cheaper to repeat than all its probes.
                tries = (yield np.tile(x, (4, 1))) if base is None else base[None]
                values = np.vstack([tries[np.isnan(tries[:, 0]).argmin()], values[1:]])
                evaluations = Evaluations(torch.from_numpy(values))
            base, columns = (
                values[0],
                self.compute_jacobian(evaluations, bool(retry)).jacobian.numpy(),
            )
            if retry is None:
                compact, self._first_sweep = columns, evaluations
            else:
                compact[:, retry[1]] = columns
            missing = np.flatnonzero(~np.isfinite(compact).all(0))
            if factor is None or not len(missing):
                break
            retry = factor, missing
        compact[:, missing] = 0
        jacobian = np.zeros((len(compact), len(x)))
        jacobian[:, movable if len(movable) < len(x) else slice(None)] = compact
        return values[0], jacobian, len(missing) > 0

    def detect_piecewise_constant(
        self: "JacobianEstimator[BoxCoordinates]", x: Floats
    ) -> EvaluationGenerator[bool]:
        """After `estimate_with_retries` at x. It is tested once, when an objective is flat."""
        basis, sizes = self.basis, self.basis.step_sizes
        if sizes.scales.plateau is not None:
            return False
        basis.select_point(x)
        request = ProbeRequest(basis.variables, basis.get_probes)
        yield from detect_piecewise_constant(basis, request, self._first_sweep)
        sizes.central |= bool(sizes.scales.plateau)
        return bool(sizes.scales.plateau)
