"""Lets the vmap fallback skip a tape's first ops, in which a probe changes only one element."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from szmod._compiler.runtime.replay import replay_entry
from szmod._compiler.tracing.aliases import make_flat_indices
from szmod._compiler.tracing.schemas import bind_arguments
from szmod._compiler.tracing.tape import Entry, Tape
from szmod._core.arrays import get_working_dtype

aten = torch.ops.aten

_RESHAPE_OPS = {"view", "unsqueeze", "squeeze"}
_INJECTIVE_VIEW_OPS = {"t", "transpose", "permute", "slice", "select"}

# Maps probe indices to a batch that holds one tape value at each of those probes.
BatchBuilder = Callable[[Tensor], Tensor]


class ElementPerturbations(NamedTuple):
    """For each probe, a flat index into a tensor and the value there, which may be unchanged."""

    indices: Tensor
    values: Tensor


class IncrementalUpdates:
    """`builders` has the values, by ID, that need no replay of `entries`.

    `entries` are those that depend on the parameter. Without `synchronize`, a builder is valid only
    if its 0-d boolean in `unchecked_conditions`, if any, is true.
    """

    def __init__(
        self,
        tape: Tape,
        entries: list[Entry],
        parameter_index: int,
        perturbations: ElementPerturbations,
        synchronize: bool,
    ) -> None:
        self._tape, self._synchronize = tape, synchronize
        self._view_indices: dict[object, tuple[Tensor, Tensor]] = {}
        self.builders: dict[int, BatchBuilder] = {}
        self.unchecked_conditions: dict[int, Tensor] = {}
        sparse_values = {parameter_index: perturbations}
        for entry in entries:
            dirty_ids = [
                i for i in entry.input_ids if tape.dependency_masks[i] >> parameter_index & 1
            ]
            if not all(value_id in sparse_values for value_id in dirty_ids):
                continue
            if result := self._propagate(entry, {i: sparse_values[i] for i in dirty_ids}):
                sparse_values[entry.result_ids[0]] = result
            elif len(dirty_ids) == 1 and entry.name in _SUM_UPDATES:
                self._add_sum_update(entry, dirty_ids[0], sparse_values[dirty_ids[0]])
        for value_id, value in sparse_values.items():
            self.builders[value_id] = _PerturbedCopies(tape.values[value_id], value)

    def _propagate(
        self, entry: Entry, inputs: dict[int, ElementPerturbations]
    ) -> ElementPerturbations | None:
        """The perturbations of the entry's result, if each is still a single element."""
        tape = self._tape
        (source_id, perturbations), *others = inputs.items()
        source, result = tape.values[source_id], tape.values[entry.result_ids[0]]
        if len(entry.result_ids) > 1 or not result.numel() or result.device != source.device:
            return None
        if entry.name in _RESHAPE_OPS and entry.op is not aten.view.dtype:
            return perturbations
        if entry.name in _INJECTIVE_VIEW_OPS:
            indices, is_outside = self._map_indices(entry, source_id, perturbations.indices)
            # A probe outside the view sets the view's first element to its base value.
            values = torch.where(is_outside, result[(0,) * result.ndim], perturbations.values)
            return ElementPerturbations(indices, values)
        indices = perturbations.indices
        if (
            not (torch.Tag.pointwise in entry.op.tags or entry.name == "_to_copy")
            or not result.ndim  # type promotion treats a 0-d tensor differently from a vector
            or any(tape.values[value_id].shape != result.shape for value_id in inputs)
            or not all(self._are_known_equal(other.indices, indices) for _, other in others)
            or any(tape.values[value_id].layout != torch.strided for value_id in entry.input_ids)
        ):
            return None
        overrides = {value_id: operand.values for value_id, operand in inputs.items()}
        for value_id in entry.input_ids:
            if value_id not in overrides and tape.values[value_id].ndim:
                overrides[value_id] = tape.values[value_id].expand_as(result).take(indices)
        return ElementPerturbations(indices, replay_entry(tape, entry, overrides)[0])

    def _map_indices(self, entry: Entry, source_id: int, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The flat indices in a view, and a mask of the probes outside it.

        Equal views share one result, so that `_are_known_equal` need not read it.
        """
        source = self._tape.values[source_id]
        key = id(indices), source.shape, entry.op, entry.args[1:], entry.kwargs
        if key not in self._view_indices:
            (view,) = replay_entry(self._tape, entry, {source_id: make_flat_indices(source)})
            view_indices = _invert_indices(view, source.numel())[indices]
            self._view_indices[key] = view_indices.clamp(min=0), view_indices < 0
        return self._view_indices[key]

    def _are_known_equal(self, a: Tensor, b: Tensor) -> bool:
        """A false negative only means that the op is replayed."""
        return a is b or ((self._synchronize or a.is_cpu) and a.equal(b))

    def _add_sum_update(
        self, entry: Entry, source_id: int, perturbations: ElementPerturbations
    ) -> None:
        tape, result_id = self._tape, entry.result_ids[0]
        source, result = tape.values[source_id], tape.values[result_id]
        if not source.is_floating_point() or result.dtype != source.dtype:
            return
        # An infinite term cannot be subtracted from a sum.
        is_finite = result.isfinite().all()
        if self._synchronize and not is_finite:
            return
        if builder := _SUM_UPDATES[entry.name](tape, entry, source_id, perturbations):
            self.builders[result_id] = builder
            if not self._synchronize:
                self.unchecked_conditions[result_id] = is_finite


class _PerturbedCopies:
    """Copies of `base`, each with one element perturbed. Later batches reuse the memory."""

    def __init__(self, base: Tensor, perturbations: ElementPerturbations) -> None:
        self.base, self.perturbations = base, perturbations
        self._latest: tuple[Tensor, Tensor] | None = None

    def __call__(self, probes: Tensor) -> Tensor:
        if self._latest is None:
            rows = _repeat_rows(self.base, len(probes))
        else:
            rows, indices = self._latest
            rows.scatter_(1, indices, self.base.take(indices))
        indices = self.perturbations.indices[probes, None]
        rows = rows[: len(probes)].scatter_(1, indices, self.perturbations.values[probes, None])
        self._latest = rows, indices
        return rows.view(len(probes), *self.base.shape)


def _make_matmul_update(
    tape: Tape, entry: Entry, source_id: int, perturbations: ElementPerturbations
) -> BatchBuilder | None:
    """A probe adds a multiple of one row or column of the other factor."""
    factor_ids = entry.input_ids[-2:]
    if source_id not in factor_ids or entry.kwargs:
        return None
    is_left, source = source_id == factor_ids[0], tape.values[source_id]
    other, width = tape.values[factor_ids[is_left]], source.numel() // len(source)
    if other.layout != torch.strided:
        return None
    rows, columns = perturbations.indices // width, perturbations.indices % width
    outer_indices, inner_indices = (rows, columns) if is_left else (columns, rows)
    other = other.reshape(len(other), -1) if is_left else other.mT
    base, deltas = _compute_unrounded_result(tape, entry), _compute_deltas(source, perturbations)

    def build_batch(probes: Tensor) -> Tensor:
        batch = _repeat_rows(base, len(probes)).view(len(probes), len(base), -1)
        vectors = batch if is_left else batch.mT
        updates = other[inner_indices[probes]] * deltas[probes, None]
        vectors[torch.arange(len(batch), device=batch.device), outer_indices[probes]] += updates
        return batch.view(len(probes), *base.shape).to(source.dtype)

    return build_batch


def _make_reduction_update(
    tape: Tape, entry: Entry, source_id: int, perturbations: ElementPerturbations
) -> BatchBuilder:
    """A probe changes one term of one sum or mean."""
    source, base = tape.values[source_id], _compute_unrounded_result(tape, entry)
    arguments = bind_arguments(entry.op, entry.args, dict(entry.kwargs))
    axes = {axis % max(source.ndim, 1) for axis in arguments.get("dim") or range(source.ndim)}
    reduced_shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    result_indices = make_flat_indices(base).view(reduced_shape).expand_as(source)
    indices = result_indices.take(perturbations.indices)
    scale = base.numel() / source.numel() if entry.name == "mean" else 1
    values = base.take(indices) + scale * _compute_deltas(source, perturbations)
    build_copies = _PerturbedCopies(base, ElementPerturbations(indices, values))
    return lambda probes: build_copies(probes).to(source.dtype)


_SUM_UPDATES: dict[str, Callable[[Tape, Entry, int, ElementPerturbations], BatchBuilder | None]] = {
    **dict.fromkeys(("mm", "addmm", "mv"), _make_matmul_update),
    **dict.fromkeys(("sum", "mean"), _make_reduction_update),
}


def _compute_unrounded_result(tape: Tape, entry: Entry) -> Tensor:
    """A sum in at least 32 bits, since small deltas are below the rounding error of 16 bits."""
    result = tape.values[entry.result_ids[0]]
    if result.dtype == get_working_dtype(result.dtype):
        return result
    return replay_entry(tape, entry, {i: tape.values[i].float() for i in entry.input_ids})[0]


def _compute_deltas(base: Tensor, perturbations: ElementPerturbations) -> Tensor:
    return perturbations.values.to(get_working_dtype(base.dtype)) - base.take(perturbations.indices)


def _repeat_rows(base: Tensor, row_count: int) -> Tensor:
    return base.reshape(1, -1).repeat(row_count, 1)


def _invert_indices(indices: Tensor, size: int) -> Tensor:
    """For each integer below `size`, its flat position in `indices`, or -1."""
    positions = indices.new_full((size,), -1)
    return positions.index_copy_(0, indices.reshape(-1), make_flat_indices(indices).view(-1))
