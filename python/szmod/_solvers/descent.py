"""Descent to one stationary point, with a line search and a convergence test."""

import numpy as np
from numpy.random import Generator

from szmod._core.arrays import Floats
from szmod._core.requests import EvaluationGenerator
from szmod._core.serialization import Serializable
from szmod._core.simplex import min_norm
from szmod._core.status import Status
from szmod._core.validation import NonFiniteError
from szmod._differences.box_basis import BoxCoordinates
from szmod._solvers.lbfgs import LBFGSHistory
from szmod._solvers.local_search import LocalSearch
from szmod._solvers.scalarization import Scalarization
from szmod.metrics import stationarity

# A point is stationary if the shortest combination of its unit gradients is below this.
STATIONARITY_TOLERANCE = 1e-6
# Each objective counts a little in every term, so that none stays needlessly high.
AUGMENTATION_WEIGHT = 1e-4
MIN_PREFERENCE = 1e-6  # replaces a preference of zero, for the same reason
MAX_STEPS_PER_IDEAL_VALUE = 200
DIVERGENCE_FACTOR = 1e60  # times the size of x0


class DescentRun(Serializable):
    """With a preference, it first minimizes each objective alone, to find the ideal point."""

    state_attributes = (
        "local_search", "x", "values", "initial_values", "weights", "rows", "reference_point",
        "center", "ideal", "steps", "stall_count", "status", "message",
    )  # fmt: skip

    def __init__(self, x0: Floats, basis: BoxCoordinates, preference: Floats | None) -> None:
        self.x, self.x0, self.basis, self.preference = x0, x0, basis, preference
        self.box, self.local_search = basis.box, LocalSearch(basis)
        self._limit = min(DIVERGENCE_FACTOR * max(1, float(np.abs(x0).max())), self.box.max_value)
        empty: Floats = np.empty(0)
        self.values = self.initial_values = self.weights = self.ideal = empty
        self.rows = self.reference_point = self.center = empty  # of the scalarization
        self.steps, self.stall_count, self.status, self.message = 0, 0, Status.RUNNING, ""
        if not self.box.is_closed:
            self.local_search.rescale(x0)

    @property
    def seeks_ideal(self) -> bool:
        return self.preference is not None and len(self.ideal) < len(self.preference)

    def begin(self, rng: Generator) -> EvaluationGenerator[None]:
        if np.isnan((values := (yield self.x[None]))[0, 0]):
            values = yield np.tile(self.x, (4, 1))
        if not len(values := values[~np.isnan(values[:, 0])]):
            raise NonFiniteError(
                "every objective must be finite at x0, but 5 tries gave NaN or inf"
            )
        self.values = self.initial_values = values[0]
        self.weights = np.full(len(self.values), 1 / len(self.values))
        if len(self.box.movable):
            yield from self.basis.estimate_noise(self.x, rng)
        else:
            self._end(Status.CONVERGED, "converged: the bounds fix every variable")

    def run_step(self, rng: Generator) -> EvaluationGenerator[None]:
        search, basis, x = self.local_search, self.basis, self.x
        self.steps += 1
        if not (yield from search.linearize(x)):
            return (yield from self._handle_stall(rng, has_failures=True))
        self.values, jacobian = search.values, search.jacobian
        if basis.typical < 1 and not jacobian.any():
            return (yield from self._reset_typical_size(rng))
        if (yield from search.estimator.detect_piecewise_constant(x)):
            search.lbfgs = LBFGSHistory()
            return self._reset_scalarization()
        is_exact = not (basis.sigma.any() or search.is_incomplete)
        if self.preference is None and is_exact and self._is_stationary(jacobian):
            free = ~self.box.is_blocked(x, self.weights @ jacobian)
            self.weights = min_norm(jacobian * free) if free.any() else self.weights
            if search.rescale(x):  # it may only look stationary because of the variables' units
                return self._reset_scalarization()
            return self._end(Status.CONVERGED, "converged: reached a stationary point")
        merit = self._update_scalarization(jacobian)
        noise = 3 * float(merit.center @ merit.rows @ basis.sigma) if basis.sigma.any() else 0.0
        result = yield from search.advance(merit, merit.center, noise)
        self.x, self.values, self.center = result.x, result.values, result.direction.weights
        self.weights = (weights := self.center @ merit.rows) / weights.sum()
        if (max_abs := np.abs(self.x).max()) >= self._limit:
            message = f"objective may be unbounded below: max(abs(x)) = {max_abs:.3g}; pass bounds"
            self._end(Status.UNBOUNDED, message)
        elif self.seeks_ideal and self.steps >= MAX_STEPS_PER_IDEAL_VALUE:
            self._record_ideal_value()
        elif result.decrease > noise and (np.abs(self.x - x) > self._get_resolution(x)).any():
            self.stall_count = 0
        else:
            yield from self._handle_stall(rng, result.has_failures or search.is_incomplete)

    def _get_resolution(self, x: Floats) -> Floats:
        return self.basis.get_sizes(x) * self.box.eps ** (0.6 if self.basis.central else 0.5)

    def _update_scalarization(self, jacobian: Floats) -> Scalarization:
        is_new = not len(self.rows)
        if self.preference is None:
            # An objective that was flat is included as soon as it has a gradient.
            if is_new := is_new or bool((jacobian.any(1) & ~self.rows.any(0)).any()):
                self.rows = self._make_balancing_rows(jacobian)
                self.reference_point = self.rows @ self.values
        elif self.seeks_ideal:
            self.rows, self.reference_point = np.eye(len(jacobian))[[len(self.ideal)]], np.zeros(1)
        else:
            self.rows = np.diag(np.where(self.preference > 0, self.preference, MIN_PREFERENCE))
            self.reference_point = self.rows @ self.ideal
        if is_new:
            self.center = np.full(len(self.rows), 1 / len(self.rows))
        max_term = (self.rows @ self.values - self.reference_point).max()
        resolution = self._get_resolution(self.x) / self.local_search.lengths
        smoothing = 0.1 * abs(max_term) + (np.abs(self.rows @ jacobian) @ resolution).min() + 1e-150
        return Scalarization(self.rows, self.reference_point, smoothing, self.center)

    def _make_balancing_rows(self, jacobian: Floats) -> Floats:
        """Gradients of equal size, so that units do not matter. Flat objectives are left out."""
        norms = _compute_norms(jacobian * ~self.box.is_blocked(self.x, jacobian))
        if not (norms := np.where(norms > 0, norms, _compute_norms(jacobian))).any():
            return np.ones((1, len(norms)))
        rows = np.eye(len(norms))[norms > 0] / norms[norms > 0, None]
        return rows + AUGMENTATION_WEIGHT * rows.sum(0)

    def _is_stationary(self, jacobian: Floats) -> bool:
        """Whether no direction decreases all the objectives that could still decrease."""
        x, box = self.x, self.box
        if not (norms := _compute_norms(jacobian * ~box.is_blocked(x, jacobian))).any():
            return True
        gradients = jacobian[norms > 0] / norms[norms > 0, None]
        bounds = (box.low, box.high) if ((x <= box.low) | (x >= box.high)).any() else None
        return bool(stationarity(gradients, x=x, bounds=bounds) <= STATIONARITY_TOLERANCE)

    def _reset_typical_size(self, rng: Generator) -> EvaluationGenerator[None]:
        """A start that seemed to have a tiny scale was merely near zero."""
        self.basis.typical = 1.0
        return self.basis.estimate_noise(self.x, rng, has_converged=self.steps > 1)

    def _handle_stall(self, rng: Generator, has_failures: bool) -> EvaluationGenerator[None]:
        """Before ending, try central differences, a new noise estimate and other step sizes."""
        basis, sigma = self.basis, self.basis.sigma.max()
        self.stall_count += 1
        if self.stall_count == 1 and self.preference is None:
            # Measured from a distant start, small decreases are below rounding error.
            self.rows = np.empty(0)
        if self.stall_count == 1 and not basis.central:
            basis.step_sizes.central = True
            yield from basis.estimate_noise(self.x, rng, has_converged=True)
        elif basis.typical < 1 and basis.ratio > 1e-6:
            yield from self._reset_typical_size(rng)
        elif self.stall_count < (4 if has_failures or sigma else 2):
            return
        elif self.local_search.rescale(self.x):
            self._reset_scalarization()
        elif self.seeks_ideal:
            self._record_ideal_value()
        elif has_failures:
            self._end(Status.NON_FINITE, "the descent direction gives NaN or infinite values")
        else:
            limit = f"the noise level {sigma:.3g}" if sigma else "rounding error"
            self._end(Status.CONVERGED, f"converged: predicted decrease is below {limit}")

    def _reset_scalarization(self) -> None:
        self.rows, self.stall_count = np.empty(0), 0

    def _record_ideal_value(self) -> None:
        self.ideal = np.append(self.ideal, self.values[len(self.ideal)])
        self.x, self.values, self.steps = self.x0, self.initial_values, 0
        self._reset_scalarization()

    def _end(self, status: Status, message: str) -> None:
        self.status, self.message = status, message


def _compute_norms(rows: Floats) -> Floats:
    """Of each row, even if its squares would overflow or underflow."""
    powers = np.frexp(np.abs(rows).max(1))[1]
    return np.ldexp(np.linalg.norm(np.ldexp(rows, -powers[:, None]), axis=1), powers)
