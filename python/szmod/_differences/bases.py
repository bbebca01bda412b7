"""Sets of directions: where a sweep's probes go, and how its Jacobian's columns move x."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import get_working_dtype
from szmod._core.directions import MAX_RANDOM_DIRECTIONS, Coordinates, Directions, Random
from szmod._core.requests import CoordinateProbes, Precision, Probes, RandomProbes
from szmod._differences.step_sizes import StepSizes, check_resolution, compute_step_sizes
from szmod_ext import Setting, get_ops

CHUNK_SIZE = 2**20  # bounds the memory of a stencil that is only reported


class Basis:
    """All coordinates. Subclasses have other directions."""

    # Makes the product of two Jacobians an unbiased estimate of J1 J2^T.
    product_scale = 1.0
    is_random = False

    def __init__(self, step_sizes: StepSizes, settings: Tensor | None = None) -> None:
        self.step_sizes, self.variables = step_sizes, (variables := step_sizes.variables)
        self.settings = variables.make_settings() if settings is None else settings
        self.table = self.settings.numpy()
        self.arguments = variables.tensors, variables.low, variables.high, self.settings
        # For each parameter that the probes move, the columns that move it.
        self.columns = dict(enumerate(map(slice, variables.offsets, variables.offsets[1:])))
        self.column_count = variables.size
        self.indices: Tensor | None = None
        self.host_indices: Tensor | None = None
        self.underflow = self.stencil = torch.zeros(
            (), dtype=torch.float64, device=variables.device
        )
        self.may_underflow = not np.isnan(step_sizes.smoothing).all()
        self.precision = Precision(0.0, 0.0)
        self._probes: Probes | None = None
        self._step_inputs: object = None

    def select_directions(self, seed: int, step: int, is_for_update: bool) -> None:
        """Must be called whenever x has changed."""
        self._probes = None

    def get_probes(self, precision: Precision) -> Probes:
        sizes = self.step_sizes
        if self._step_inputs != (sizes.scales, sizes.tracked_sizes, precision):
            self.precision, self._probes, self._step_inputs = precision, None, None
            sizes.measure_new_variables()
            self.write_steps()
            self._step_inputs = sizes.scales, sizes.tracked_sizes, precision
        if self._probes is None:
            self._probes = self.make_probes()
            self.stencil = self._probes.stencil
        return self._probes

    def write_steps(self) -> None:
        self.step_sizes.write_coordinate_steps(self.table, self.precision)

    def make_probes(self) -> Probes:
        if self.stencil.shape != (shape := (2 + self.step_sizes.central, self.column_count)):
            self.stencil = self.stencil.new_empty(shape)
        self.variables.ops.place_probes(*self.arguments, self.stencil, self.underflow)
        if self.may_underflow and self.variables.is_cpu:
            self.check_underflow()
        return CoordinateProbes(self.stencil, self.indices, self.host_indices)

    def compute_step_sizes(self) -> list[Tensor] | None:
        """For each parameter and in its shape, at the current x; None before the first sweep."""
        if self._step_inputs is None:
            return None
        variables, results = self.variables, []
        for i, flat in enumerate(variables.tensors):
            steps = torch.empty_like(flat, dtype=get_working_dtype(flat.dtype))
            for start in range(0, len(flat), CHUNK_SIZE):
                part = slice(start, start + CHUNK_SIZE)
                low, high = ([b[i][part]] if b else [] for b in (variables.low, variables.high))
                steps[part] = compute_step_sizes([flat[part]], low, high, self.settings[i : i + 1])
            results.append(variables.unflatten(i, steps))
        return results

    def check_underflow(self) -> None:
        def get_excess(i: int, columns: slice) -> tuple[float, int, int]:
            size, column = self.stencil[0, columns].abs().max(0)
            resolution, step = self.table[i, [Setting.RESOLUTION, Setting.STEP_SIZE]].tolist()
            return size.item() * resolution / step, i, columns.start + int(column)

        if self.underflow.item():
            self.underflow.zero_()
            _, i, column = max(itertools.starmap(get_excess, self.columns.items()))
            smoothing, value = self.step_sizes.smoothing[i], self.stencil[0, column].item()
            check_resolution(smoothing, value, self.precision.inputs, f"{self.describe(column)} =")

    def describe(self, column: int) -> str:
        return self.variables.describe(
            column if self.indices is None else int(self.indices[column])
        )

    def remove_bias(self, jacobian: Tensor) -> None:
        """In place, if the directions allow it."""

    def mark_free(self, first: Tensor, second: Tensor, rule_state: Tensor) -> Tensor | None:
        """Zero for the columns that descent pushes against a bound, if they can be told."""
        mask = first.new_empty(first.shape[1])
        self.variables.ops.mark_free(*self.arguments, first, second, rule_state, mask)
        return mask

    def update(
        self, jacobian: Tensor, rule_state: Tensor, moments: Sequence[Tensor], seed: int, step: int
    ) -> None:
        self.variables.ops.update(*self.arguments, moments, jacobian, rule_state, seed, step)

    def combine(self, jacobian: Tensor, rule_state: Tensor, scale: float = 1.0) -> Tensor:
        combined = jacobian.new_empty(jacobian.shape[1])
        self.variables.ops.combine(jacobian, rule_state, scale, combined)
        return combined

    def expand(self, jacobian: Tensor) -> Tensor:
        """A column for each variable, from one for each direction."""
        return jacobian


class CoordinateBlock(Basis):
    """Some coordinates. The kernels work on compact copies, which `update` writes back."""

    def __init__(self, step_sizes: StepSizes, directions: Coordinates) -> None:
        super().__init__(step_sizes)
        self.directions = directions

    def select_directions(self, seed: int, step: int, is_for_update: bool) -> None:
        super().select_directions(seed, step, is_for_update)
        variables, block = self.variables, self.directions.block or 1
        self.column_count = self.directions.get_count(variables.size, step)
        self.product_scale = variables.size / self.column_count
        self._epoch, block_index = divmod(step, -(-variables.size // block))
        self.host_indices = host = torch.empty(self.column_count, dtype=torch.int64, device="cpu")
        get_ops(host.device).shuffle(host, variables.size, block_index * block, seed, self._epoch)
        host.numpy().sort()
        self.indices = indices = host.to(variables.device, non_blocking=True)
        ends = np.searchsorted(host.numpy(), variables.offsets)
        self.columns = {i: slice(*ends[i : i + 2]) for i in np.flatnonzero(np.diff(ends)).tolist()}
        self._flat_indices = {i: indices[c] - variables.offsets[i] for i, c in self.columns.items()}
        x, low, high = map(self._gather, (variables.tensors, variables.low, variables.high))
        self.arguments = x, low, high, self.settings.new_empty(len(x), Setting.WIDTH)

    def _gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[i].index_select(-1, at) for i, at in self._flat_indices.items() if tensors]

    def _copy_settings(self) -> None:
        table = self.arguments[3].numpy()
        table[:] = self.table[list(self.columns)]
        # Each pass over the coordinates updates a coordinate's moments once.
        table[:, Setting.UPDATE_COUNT] = self._epoch + 1

    def make_probes(self) -> Probes:
        self._copy_settings()
        return super().make_probes()

    def update(
        self, jacobian: Tensor, rule_state: Tensor, moments: Sequence[Tensor], seed: int, step: int
    ) -> None:
        self._copy_settings()
        super().update(jacobian, rule_state, compact_moments := self._gather(moments), seed, step)
        for position, (i, flat_indices) in enumerate(self._flat_indices.items()):
            self.variables.tensors[i].index_copy_(0, flat_indices, self.arguments[0][position])
            if moments:
                moments[i].index_copy_(1, flat_indices, compact_moments[position])

    def expand(self, jacobian: Tensor) -> Tensor:
        assert self.indices is not None
        expanded = jacobian.new_zeros(len(jacobian), self.variables.size)
        return expanded.index_copy_(1, self.indices, jacobian)


class RandomSigns(Basis):
    """Random directions, which the kernels regenerate."""

    is_random = True

    def __init__(self, step_sizes: StepSizes, directions: Random) -> None:
        super().__init__(step_sizes)
        self.column_count, self.may_underflow = directions.count, False
        self.columns = dict.fromkeys(self.columns, slice(None))
        # Curvature adds the same amount to every forward difference, in proportion to d.
        # Subtracting their mean removes it, at the cost of one degree of freedom.
        self._is_centered = not step_sizes.central and directions.count >= 4
        self._degrees_of_freedom = directions.count - self._is_centered
        self.product_scale = 1 / self._degrees_of_freedom

    def select_directions(self, seed: int, step: int, is_for_update: bool) -> None:
        super().select_directions(seed, step, is_for_update)
        # The weights must not depend on the directions that move x.
        self._key = seed, step, 0 if is_for_update else MAX_RANDOM_DIRECTIONS

    def write_steps(self) -> None:
        distance = self.step_sizes.write_random_steps(self.table, self.precision)
        self._scale = distance / self._degrees_of_freedom
        column = [[0.0], [distance], [-distance]][: 2 + self.step_sizes.central]
        self.stencil = self.underflow.new_tensor(column).repeat(1, self.column_count)

    def make_probes(self) -> Probes:
        return RandomProbes(self.stencil, self.variables, self.settings, self._key)

    def describe(self, column: int) -> str:
        return f"random direction {column}"

    def remove_bias(self, jacobian: Tensor) -> None:
        if self._is_centered:
            jacobian.sub_(jacobian.cumsum(1)[:, -1:], alpha=1 / self.column_count)

    def mark_free(self, first: Tensor, second: Tensor, rule_state: Tensor) -> None:
        return None

    def update(
        self, jacobian: Tensor, rule_state: Tensor, moments: Sequence[Tensor], seed: int, step: int
    ) -> None:
        coefficients = self.combine(jacobian, rule_state, self._scale)
        self.variables.ops.update_random(*self.arguments, moments, coefficients, *self._key)

    def expand(self, jacobian: Tensor) -> Tensor:
        expanded = jacobian.new_empty(len(jacobian), self.variables.size)
        for coefficients, row in zip(jacobian * self._scale, expanded, strict=True):
            self.variables.ops.estimate_random(*self.arguments, coefficients, *self._key, row)
        return expanded


def make_basis(step_sizes: StepSizes, directions: Directions) -> Basis:
    if isinstance(directions, Random):
        return RandomSigns(step_sizes, directions)
    size = step_sizes.variables.size
    if isinstance(directions, Coordinates) and directions.get_count(size, 0) < size:
        return CoordinateBlock(step_sizes, directions)
    return Basis(step_sizes)
