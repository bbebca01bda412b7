"""The torch ops of one call of an objective that depend on the parameters or the batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ROUNDING_OPS = {
    *("round", "floor", "ceil", "trunc", "floor_divide", "sign", "sgn"),
    "fake_quantize_per_tensor_affine_cachemask",
}


class ValueRef(NamedTuple):
    """A tensor operand, as an index into `Tape.values`."""

    value_id: int


class LiftedScalar(NamedTuple):
    """A Python scalar that is a run-time operand, so that a new value needs no new build."""

    position: int
    python_type: type


class Entry(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result_ids: tuple[int, ...]

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def input_ids(self) -> list[int]:
        return [ref.value_id for ref in _iterate_refs((self.args, self.kwargs))]

    def resolve_arguments(
        self, resolve: Callable[[ValueRef | LiftedScalar], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def resolve_item(item: Any) -> Any:
            if isinstance(item, ValueRef | LiftedScalar):
                return resolve(item)
            return list(map(resolve_item, item)) if isinstance(item, tuple) else item

        return resolve_item(self.args), {name: resolve_item(item) for name, item in self.kwargs}


def _iterate_refs(item: Any) -> Iterator[ValueRef]:
    if isinstance(item, ValueRef):
        yield item
    elif isinstance(item, tuple):
        for inner in item:
            yield from _iterate_refs(inner)


@dataclass
class Tape:
    """`values` begins with the parameters, followed by the batch if it is tracked.

    Any other value that no entry produces is a constant, which depends on neither.
    """

    parameter_count: int = 0
    has_batch: bool = False
    entries: list[Entry] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    # For each value, a bit for each parameter that it depends on, and then one for the batch.
    dependency_masks: list[int] = field(default_factory=list)
    scalars: dict[tuple[type, float], int] = field(default_factory=dict)
    output_ids: list[int] = field(default_factory=list)
    source_lines: list[str] = field(default_factory=list)  # of each entry, if requested
    uses_rng: bool = False  # a constant was sampled from a random generator
    batch_escapes: bool = False  # the batch left torch, so the tape is valid for no other batch

    def add_value(self, tensor: Tensor, dependency_mask: int) -> int:
        self.values.append(tensor)
        self.dependency_masks.append(dependency_mask)
        return len(self.values) - 1

    def depends_on_parameters(self, value_id: int) -> int:
        """A bit for each parameter that the value depends on."""
        return self.dependency_masks[value_id] & ((1 << self.parameter_count) - 1)

    def get_scalar(self, scalar: LiftedScalar) -> Any:
        return list(self.scalars)[scalar.position][1]

    def get_max_eps(self) -> float:
        """The largest machine epsilon of the values that depend on the parameters."""
        dtypes = {
            tensor.dtype
            for value_id, tensor in enumerate(self.values)
            if self.depends_on_parameters(value_id)
        }
        return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)

    def has_discontinuities(self) -> bool:
        """Whether the losses depend on the parameters through rounding, booleans or integers."""
        return any(
            entry.name in _ROUNDING_OPS or not self.values[value_id].is_floating_point()
            for entry in map(self.entries.__getitem__, self.find_live_entry_indices())
            for value_id in entry.input_ids
            if self.depends_on_parameters(value_id)
        )

    def find_live_entry_indices(self) -> list[int]:
        """The indices of the entries that the losses depend on."""
        needed_ids, live_indices = set(self.output_ids), []
        for entry_index, entry in reversed(list(enumerate(self.entries))):
            if needed_ids.intersection(entry.result_ids):
                needed_ids.update(entry.input_ids)
                live_indices.append(entry_index)
        return live_indices[::-1]

    def find_dependent_entries(self, parameter_index: int) -> list[Entry]:
        """The live entries that depend on one parameter."""
        entries = (self.entries[entry_index] for entry_index in self.find_live_entry_indices())
        return [
            entry
            for entry in entries
            if entry.result_ids
            and self.dependency_masks[entry.result_ids[0]] >> parameter_index & 1
        ]

    def get_signature(self) -> tuple[Any, ...]:
        """What generated code depends on, except for the fanouts. It reads no tensor data."""
        shapes_and_dtypes = tuple((tensor.shape, tensor.dtype) for tensor in self.values)
        strides = tuple(tensor.stride() for tensor in self.values[: self.parameter_count])
        return (
            self.has_batch,
            strides,
            tuple(self.entries),
            shapes_and_dtypes,
            tuple(self.output_ids),
        )
