"""Tracks tensors through views and in-place writes, so that the tape is in SSA form."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from szmod._compiler.errors import CompileError
from szmod._compiler.tracing.source_lines import find_user_line
from szmod._compiler.tracing.tape import Tape, ValueRef
from szmod._core.variables import get_memory_span

aten = torch.ops.aten

# record_op(op, args, kwargs, results) returns the results' value IDs; args may hold ValueRefs.
RecordFunction = Callable[[Any, Any, dict[str, Any], list[Tensor]], tuple[int, ...]]


@dataclass
class ViewOrigin:
    """The view op that produced the aliases in `results`."""

    parent: "Alias"
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list["Alias"]


class Alias:
    """One view of a storage, and the ID of the tape value that it currently holds."""

    def __init__(self, tensor: Tensor, origin: ViewOrigin | None = None) -> None:
        self.tensor, self.origin = tensor, origin
        self.base: Alias = origin.parent.base if origin else self
        self.value_id: int | None = None
        self.views: list[Alias] = []
        self.is_tracked = False  # of a base: it depends on the parameters or the batch
        if origin:
            self.base.views.append(self)

    def iterate_ancestry(self) -> Iterator["Alias"]:
        yield self
        if self.origin:
            yield from self.origin.parent.iterate_ancestry()


def _get_view_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_memory_overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = get_memory_span(a), get_memory_span(b)
    return a_start < b_end and b_start < a_end


def _unravel_indices(flat_indices: Tensor, shape: torch.Size) -> list[Tensor]:
    """`torch.unravel_index` would block while it copies `shape` to the device."""
    return [flat_indices // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape)]


class AliasTracker:
    """Aliases keep their tensors alive, so that no address is reused during a trace."""

    def __init__(self, tape: Tape, record_op: RecordFunction) -> None:
        self.tape, self.record_op = tape, record_op
        self._aliases: dict[tuple[Any, ...], Alias] = {}
        self._tracked_bases: dict[int, list[Alias]] = defaultdict(list)  # by storage
        self._value_ids: dict[int, list[int]] = defaultdict(list)  # by storage

    def is_tracked(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return False
        alias = self._aliases.get(_get_view_key(tensor))
        if alias and alias.base.is_tracked:
            return True
        if any(
            _has_memory_overlap(tensor, base.tensor)
            for base in self._tracked_bases.get(_get_storage_address(tensor), ())
        ):
            raise CompileError(
                "cannot trace a view that was created outside fn and shares memory with a tensor "
                f"that depends on the parameters, at {find_user_line()}\nCreate the view inside fn"
            )
        return False

    def get_alias(self, tensor: Tensor) -> Alias:
        key = _get_view_key(tensor)
        if key not in self._aliases:
            self._aliases[key] = Alias(tensor)
        return self._aliases[key]

    def add_value(self, tensor: Tensor, dependency_mask: int) -> int:
        value_id = self.tape.add_value(tensor, dependency_mask)
        self._value_ids[_get_storage_address(tensor)].append(value_id)
        return value_id

    def track_tensor(self, tensor: Tensor, value_id: int) -> None:
        alias = self._aliases[_get_view_key(tensor)] = Alias(tensor)
        alias.value_id, alias.is_tracked = value_id, True
        self._tracked_bases[_get_storage_address(tensor)].append(alias)

    def add_views(self, op: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        """A view is recorded on the tape only when it is read."""
        origin = ViewOrigin(self.get_alias(args[0]), op, args[1:], kwargs, [])
        for result in results:
            origin.results.append(alias := Alias(result, origin))
            existing = self._aliases.get(_get_view_key(result))
            if existing is None or (alias.base.is_tracked and not existing.base.is_tracked):
                self._aliases[_get_view_key(result)] = alias

    def preserve_shape(self, tensor: Tensor) -> Tensor:
        """Returns a view with the current shape, before an op changes that shape in place."""
        alias = self.get_alias(tensor)
        alias.tensor = old_view = tensor.as_strided(tensor.shape, tensor.stride())
        for value_id in self._value_ids[_get_storage_address(tensor)]:
            if self.tape.values[value_id] is tensor:
                self.tape.values[value_id] = old_view
        return old_view

    def get_ref(self, tensor: Tensor) -> ValueRef:
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return ValueRef(self.tape.add_value(tensor, 0))
        return self._get_alias_ref(self.get_alias(tensor))

    def _get_alias_ref(self, alias: Alias) -> ValueRef:
        origin = alias.origin
        if alias.value_id is None and origin and alias.base.is_tracked:
            tensors = [sibling.tensor for sibling in origin.results]
            args = self._get_alias_ref(origin.parent), *origin.args
            value_ids = self.record_op(origin.op, args, origin.kwargs, tensors)
            for sibling, value_id in zip(origin.results, value_ids, strict=True):
                sibling.value_id = value_id
        elif alias.value_id is None:
            alias.value_id = self.add_value(alias.tensor, 0)
        assert alias.value_id is not None
        return ValueRef(alias.value_id)

    def prepare_write(self, tensor: Tensor, is_tracked: bool) -> list[ValueRef]:
        """Copies the values that the write would overwrite. Returns the tensor's ancestors."""
        alias = self.get_alias(tensor)
        ancestor_refs = [
            self._get_alias_ref(ancestor)
            for ancestor in alias.iterate_ancestry()
            if ancestor is not alias and is_tracked
        ]
        for value_id in self._value_ids.pop(_get_storage_address(tensor), ()):
            self.tape.values[value_id] = self.tape.values[value_id].clone()
        for view in (alias.base, *alias.base.views):
            view.value_id = None
        return ancestor_refs

    def commit_write(self, tensor: Tensor, value_id: int, ancestor_refs: list[ValueRef]) -> None:
        alias = self.get_alias(tensor)
        for ancestor in ancestor_refs:
            assert alias.origin
            alias.value_id = value_id
            value_id = self._record_scatter(alias, ValueRef(value_id), ancestor)
            alias = alias.origin.parent
        alias.value_id = value_id
        if not alias.is_tracked:
            alias.is_tracked = True
            self._tracked_bases[_get_storage_address(tensor)].append(alias)

    def _record_scatter(self, view: Alias, written: ValueRef, parent: ValueRef) -> int:
        """The parent's value after a view of it was written."""
        origin = view.origin
        assert origin
        parent_tensor, packet = origin.parent.tensor, origin.op.overloadpacket
        if packet in (aten.view, aten.unsqueeze, aten.squeeze):
            return self.record_op(
                aten.view.default, (written, parent_tensor.shape), {}, [parent_tensor]
            )[0]
        if packet in (aten.slice, aten.select):
            op = (aten.slice_scatter if packet is aten.slice else aten.select_scatter).default
            return self.record_op(
                op, (parent, written, *origin.args), origin.kwargs, [parent_tensor]
            )[0]
        flat_indices = origin.op(make_flat_indices(parent_tensor), *origin.args, **origin.kwargs)
        if not isinstance(flat_indices, Tensor):
            flat_indices = flat_indices[origin.results.index(view)]
        indices = _unravel_indices(flat_indices, parent_tensor.shape)
        return self.record_op(
            aten.index_put.default, (parent, indices, written), {}, [parent_tensor]
        )[0]


def make_flat_indices(tensor: Tensor) -> Tensor:
    """Each element's index in row-major order."""
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
