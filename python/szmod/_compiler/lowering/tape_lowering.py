"""Lowers a tape's entries to nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from szmod._compiler.ir.nodes import Input, Node, Range, as_node, map_op
from szmod._compiler.ir.views import expand, narrow, reshape
from szmod._compiler.lowering.rules import INTEGER_RULES, RULES
from szmod._compiler.lowering.rules.movement import lower_view
from szmod._compiler.tracing.recorder import record_tape
from szmod._compiler.tracing.tape import Entry, LiftedScalar, Tape, ValueRef
from szmod._torch_compat import get_decomposition_table

_WIDE_INTEGER_DTYPES = (torch.int32, torch.int64)
_BOOLEAN_OP_NAMES = {
    **dict.fromkeys(("bitwise_and", "mul"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "add"), "logical_or"),
    **{"bitwise_not": "logical_not", "bitwise_xor": "logical_xor"},
}
_CAST_OPS = ("_to_copy", "convert_element_type", "expand")
_ARITHMETIC_OPS = ("add", "sub", "rsub", "neg", "abs", "sum", "cumsum")


def _has_standard_semantics(
    entry: Entry, input_dtype: torch.dtype, result_dtype: torch.dtype
) -> bool:
    if entry.op.namespace not in ("aten", "prims") or entry.op is torch.ops.aten.view.dtype:
        return False
    if result_dtype.is_floating_point or torch.bool in (input_dtype, result_dtype):
        return True
    # Excludes integer overflow, and terms that are truncated to integers before they are summed.
    if input_dtype.is_floating_point:
        return entry.name not in ("sum", "cumsum")
    return result_dtype in (*_WIDE_INTEGER_DTYPES, input_dtype)


class Lowering:
    """Raises NotImplementedError for what generated code in `dtype` cannot compute."""

    def __init__(
        self, tape: Tape, dtype: torch.dtype, nodes: dict[int, Node | None], fanouts: dict[int, int]
    ) -> None:
        self.tape, self.dtype, self.nodes, self.fanouts = tape, dtype, nodes, fanouts

    def get_node(self, value_id: int) -> Node:
        if value_id not in self.nodes:
            self.nodes[value_id] = self.lower_constant(value_id)
        if (node := self.nodes[value_id]) is None:
            raise NotImplementedError
        return node

    def lower_constant(self, value_id: int) -> Node:
        tensor = self.tape.values[value_id]
        if tensor.is_complex() or tensor.layout != torch.strided:
            raise NotImplementedError
        return Input(value_id, tuple(tensor.shape), self.fanouts.get(value_id, 0))

    def lower_scalar(self, scalar: LiftedScalar) -> Any:
        scalars = Input("scalars", (len(self.tape.scalars),))
        return reshape(narrow(scalars, 0, scalar.position, 1), ())

    def lower_entry(self, entry: Entry) -> None:
        """A rule may return None for a result that it cannot compute; using that result raises."""
        results = [self.tape.values[value_id] for value_id in entry.result_ids]
        inputs = [self.tape.values[value_id] for value_id in entry.input_ids]
        if not any(result.numel() for result in results):
            self.nodes.update(dict.fromkeys(entry.result_ids, Input("empty", (0,))))
            return
        if entry.name != "cat" and not all(tensor.numel() for tensor in inputs):
            raise NotImplementedError
        if not _has_standard_semantics(entry, inputs[0].dtype, results[0].dtype):
            raise NotImplementedError
        lowered = self._apply_rule(entry, results[0].dtype)
        is_cast = entry.name in _CAST_OPS and inputs[0].dtype != results[0].dtype
        for value_id, node, result in zip(entry.result_ids, lowered, results, strict=True):
            has_result_size = node is not None and node.size == result.numel()
            self.nodes[value_id] = (
                self._convert_like(result, node, is_cast) if node and has_result_size else None
            )

    def _apply_rule(self, entry: Entry, dtype: torch.dtype) -> Sequence[Node | None]:
        name = _BOOLEAN_OP_NAMES.get(entry.name, entry.name) if dtype == torch.bool else entry.name
        is_exact = name in INTEGER_RULES and (
            dtype in _WIDE_INTEGER_DTYPES or name not in _ARITHMETIC_OPS
        )
        args, kwargs = entry.resolve_arguments(self._resolve_argument)
        if name in RULES and (dtype.is_floating_point or is_exact):
            lowered = RULES[name](*args, **kwargs)
            return [lowered] if isinstance(lowered, Node) else lowered
        if entry.op.is_view and name != "as_strided":
            return lower_view(entry.op, *args, **kwargs)
        decomposition_table = get_decomposition_table()
        if name in RULES or entry.op not in decomposition_table:
            raise NotImplementedError
        return self._lower_decomposition(entry, decomposition_table[entry.op])

    def _resolve_argument(self, item: ValueRef | LiftedScalar) -> Any:
        return (
            self.get_node(item.value_id) if isinstance(item, ValueRef) else self.lower_scalar(item)
        )

    def _convert_like(self, result: Tensor, node: Node, is_cast: bool) -> Node:
        node = reshape(node, result.shape)
        if result.dtype == torch.bool:
            return map_op("ne", node, 0) if is_cast else node
        if not result.is_floating_point() and not result.is_complex():
            return map_op("trunc", node) if is_cast else node
        if result.dtype == self.dtype:
            return node
        if result.dtype == torch.float32:
            return map_op("to_float32", node)
        raise NotImplementedError

    def _lower_decomposition(
        self, entry: Entry, decomposition: Callable[..., Any]
    ) -> list[Node | None]:
        value_ids = list(dict.fromkeys(entry.input_ids))
        copies = {value_id: self.tape.values[value_id].clone() for value_id in value_ids}

        def resolve_argument(item: ValueRef | LiftedScalar) -> Any:
            if isinstance(item, LiftedScalar):
                raise NotImplementedError
            return copies[item.value_id]

        args, kwargs = entry.resolve_arguments(resolve_argument)
        try:
            tape, result = record_tape(
                lambda: decomposition(*args, **kwargs), list(copies.values())
            )
        except RuntimeError as error:
            raise NotImplementedError from error
        if result is NotImplemented or len(tape.output_ids) != len(entry.result_ids):
            raise NotImplementedError
        inner = _DecompositionLowering(
            tape, self.dtype, dict(enumerate(map(self.get_node, value_ids))), {}
        )
        for entry_index in tape.find_live_entry_indices():
            if tape.entries[entry_index].op is entry.op:
                raise NotImplementedError
            inner.lower_entry(tape.entries[entry_index])
        return [
            inner.get_node(value_id) if tape.values[value_id].numel() else None
            for value_id in tape.output_ids
        ]


class _DecompositionLowering(Lowering):
    """A decomposition's constants depend only on its shapes, so they become literals."""

    def lower_constant(self, value_id: int) -> Node:
        tensor = self.tape.values[value_id]
        flat = tensor.reshape(-1)
        if len(flat) and (flat == flat[0]).all():
            return expand(flat[0].item(), tensor.shape)
        if len(flat) and torch.equal(flat, torch.arange(len(flat)).to(flat)):
            return reshape(Range(len(flat)), tensor.shape)
        raise NotImplementedError

    def lower_scalar(self, scalar: LiftedScalar) -> Any:
        return as_node(self.tape.get_scalar(scalar))
