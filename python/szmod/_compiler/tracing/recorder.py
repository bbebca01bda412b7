"""Records one call of the objective on a tape, and rejects what a tape cannot represent."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from szmod._compiler.errors import CompileError
from szmod._compiler.tracing.aliases import AliasTracker
from szmod._compiler.tracing.function_mode import FunctionInterceptor
from szmod._compiler.tracing.schemas import (
    OpKind,
    bind_arguments,
    classify_op,
    find_functional_variant,
    functionalize_call,
    get_mutated_tensors,
    is_masked_fill,
    is_same_view,
)
from szmod._compiler.tracing.source_lines import find_user_line
from szmod._compiler.tracing.tape import Entry, LiftedScalar, Tape, ValueRef
from szmod._compiler.tracing.transfers import copy_to_device
from szmod._core.arrays import iterate_tensors
from szmod._torch_compat import DispatchMode, disable_cudnn, disable_torch_function, get_schema

aten = torch.ops.aten

# The scalar arguments of these ops are run-time operands, and do not specialize generated code.
_SCALAR_LIFTING_OPS = {
    *("add", "sub", "rsub", "mul", "div", "pow", "remainder", "fmod", "lerp", "where"),
    *("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max", "masked_fill"),
}
_SPECIALIZED_EXPONENTS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)
_FILL_OPS = {
    "fill_",
    "zero_",
    "copy_",
    "bernoulli_",
    "normal_",
    "uniform_",
    "random_",
    "exponential_",
}


class Recorder(DispatchMode):
    def __init__(
        self, parameters: Sequence[Tensor], batch: Tensor | None, with_source_lines: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape(len(parameters), batch is not None)
        self.with_source_lines = with_source_lines
        self.aliases = AliasTracker(self.tape, self.record_op)
        for bit, tensor in enumerate([*parameters, *([] if batch is None else [batch])]):
            value_id = self.aliases.add_value(tensor, 1 << bit)
            if tensor.numel():
                self.aliases.track_tensor(tensor, value_id)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, classify_op(op)
        if kind is OpKind.COMPOSITE:
            with self:
                return op.decompose(*args, **kwargs)
        with disable_torch_function():
            return self._dispatch_op(kind, op, args, kwargs)

    def _dispatch_op(self, kind: OpKind, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.tape.uses_rng |= torch.Tag.nondeterministic_seeded in op.tags
        if kind is OpKind.METADATA_ONLY:
            return op(*args, **kwargs)
        tensors = list(iterate_tensors((args, [*kwargs.values()])))
        tracked = [tensor for tensor in tensors if self.aliases.is_tracked(tensor)]
        if kind in (OpKind.VIEW, OpKind.IN_PLACE_VIEW):
            return self._dispatch_view(kind, op, args, kwargs, tracked)
        if kind is OpKind.MUTATING:
            return self._dispatch_mutation(op, args, kwargs, tracked)
        if not tracked or not self._check_recordable(op, args, kwargs, tracked):
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        results = list(iterate_tensors(result))
        if op is aten.native_dropout.default:
            scale = torch.where(results[1], 1 / (1 - args[1]) if args[1] < 1 else 0.0, 0.0)
            op, args, results = aten.mul.Tensor, (args[0], scale.to(args[0].dtype)), results[:1]
        value_ids = self.record_op(*functionalize_call(op, args), kwargs, results)
        for tensor, value_id in zip(results, value_ids, strict=True):
            if tensor.numel():
                self.aliases.track_tensor(tensor, value_id)
        return result

    def _dispatch_view(
        self, kind: OpKind, op: Any, args: Any, kwargs: Any, tracked: list[Tensor]
    ) -> Any:
        if args[0].layout != torch.strided:
            return op(*args, **kwargs)
        source = args[0] if kind is OpKind.VIEW else self.aliases.preserve_shape(args[0])
        result = op(*args, **kwargs)
        results = list(iterate_tensors(result))
        functional_variant, args = (
            op if kind is OpKind.VIEW else find_functional_variant(op),
            (source, *args[1:]),
        )
        if functional_variant in (
            aten.as_strided.default,
            aten._unsafe_view.default,
            aten._reshape_alias.default,
        ):
            is_reshape = (
                is_same_view(source, result) or functional_variant is not aten.as_strided.default
            )
            functional_variant = aten.view.default if is_reshape else None
            args = (source, result.shape)
        if functional_variant is not None:
            self.aliases.add_views(functional_variant, args, kwargs, results)
        else:
            self.reject_if_dependent(
                tracked, f"an op that depends on the memory layout: {op}", "use views or unfold"
            )
        return result

    def _dispatch_mutation(
        self, op: Any, args: Any, kwargs: dict[str, Any], tracked: list[Tensor]
    ) -> Any:
        functional_variant = find_functional_variant(op)
        targets = get_mutated_tensors(op, args, kwargs)
        is_fill = op.overloadpacket.__name__ in _FILL_OPS
        if len(targets) == 1 and not targets[0].numel() and "out" not in kwargs:
            return op(*args, **kwargs)
        if (
            len(targets) != 1
            or (functional_variant is None and not is_fill)
            or not targets[0].numel()
        ):
            self.reject_if_dependent(
                tracked, f"a mutation of arguments: {op}", "use the op's return value"
            )
            for tensor in targets:
                self.aliases.prepare_write(tensor, False)
            return op(*args, **kwargs)
        (target,) = targets
        op_kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        input_tensors = [*iterate_tensors((args[is_fill:], [*op_kwargs.values()]))]
        tracked_inputs = [tensor for tensor in input_tensors if self.aliases.is_tracked(tensor)]
        is_recorded = bool(tracked_inputs) and self._check_recordable(
            op, args, kwargs, tracked_inputs
        )
        if is_recorded and is_fill:
            functional_variant, op_kwargs = aten.expand.default, {}
            op_args = self.aliases.get_ref(args[1]), target.shape
        elif is_recorded:
            functional_variant, op_args = functionalize_call(functional_variant, args)
            op_args = self._encode_argument(op_args)
            op_kwargs = {key: self._encode_argument(value) for key, value in op_kwargs.items()}
        ancestor_refs, shape = self.aliases.prepare_write(target, bool(tracked)), target.shape
        result = op(*args, **kwargs)
        if target.shape != shape:
            self.reject_if_dependent(
                tracked_inputs, f"the resizing of an argument: {op}", "use the op's return value"
            )
        elif is_recorded:
            value_id = self.record_op(functional_variant, op_args, op_kwargs, [target])[0]
            self.aliases.commit_write(target, value_id, ancestor_refs)
        elif tracked:
            self.aliases.commit_write(target, self.aliases.add_value(target, 0), ancestor_refs)
        return result

    def _check_recordable(self, op: Any, args: Any, kwargs: Any, tracked: list[Tensor]) -> bool:
        tags = op.tags
        if torch.Tag.data_dependent_output in tags:
            return self.reject_if_dependent(
                tracked, f"data-dependent control flow: {op}", "use torch.where"
            )
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            masks = [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
            tracked = [mask for mask in masks if self.aliases.is_tracked(mask)]
            if tracked and not is_masked_fill(op, args):
                return self.reject_if_dependent(
                    tracked, f"a data-dependent shape: {op}", "use torch.where"
                )
        elif torch.Tag.dynamic_output_shape in tags:
            return self.reject_if_dependent(
                tracked, f"a data-dependent shape: {op}", "use torch.where"
            )
        if torch.Tag.nondeterministic_seeded in tags and op is not aten.native_dropout.default:
            has_dropout = any(a.name == "dropout_p" for a in get_schema(op).arguments)
            if not has_dropout or bind_arguments(op, args, kwargs).get("dropout_p"):
                advice = "transform a sample from torch.rand or torch.randn"
                return self.reject_if_dependent(
                    tracked, f"a data-dependent random distribution: {op}", advice
                )
        return True

    def reject_if_dependent(self, tracked: Sequence[Tensor], problem: str, advice: str) -> bool:
        """Raises if `tracked` depends on the parameters; a batch dependency only sets a flag."""
        if any(
            self.tape.depends_on_parameters(self.aliases.get_ref(tensor).value_id)
            for tensor in tracked
        ):
            raise CompileError(
                f"cannot trace {problem} at {find_user_line()}\n"
                f"Either {advice}, or pass fn without szmod.compile"
            )
        self.tape.batch_escapes |= bool(tracked)
        return False

    def record_op(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> tuple[int, ...]:
        name = op.overloadpacket.__name__
        if name in _SCALAR_LIFTING_OPS and not (
            name == "pow" and _is_specialized_exponent(args[1])
        ):
            args = [self._lift_scalar(a) if type(a) in (int, float) else a for a in args]
        op_kwargs = tuple((key, self._encode_argument(value)) for key, value in kwargs.items())
        entry, dependency_mask = Entry(op, self._encode_argument(args), op_kwargs, ()), 0
        for value_id in entry.input_ids:
            dependency_mask |= self.tape.dependency_masks[value_id]
        value_ids = tuple(self.aliases.add_value(result, dependency_mask) for result in results)
        self.tape.entries.append(entry._replace(result_ids=value_ids))
        if self.with_source_lines:
            self.tape.source_lines.append(find_user_line())
        return value_ids

    def _lift_scalar(self, scalar: float) -> LiftedScalar:
        scalars = self.tape.scalars
        return LiftedScalar(scalars.setdefault((type(scalar), scalar), len(scalars)), type(scalar))

    def _encode_argument(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self.aliases.get_ref(item)
        if isinstance(item, tuple | list) and not isinstance(item, ValueRef | LiftedScalar):
            return tuple(map(self._encode_argument, item))
        return item


def record_tape(
    call: Callable[[], Any],
    parameters: Sequence[Tensor],
    batch: Tensor | None = None,
    with_source_lines: bool = False,
) -> tuple[Tape, Any]:
    """Runs `call` on real tensors, and returns its tape and its result."""
    recorder = Recorder(parameters, batch, with_source_lines)
    # cuDNN's batch norm and RNNs use memory that their schemas omit, so they cannot be replayed.
    with (
        disable_cudnn(),
        recorder,
        FunctionInterceptor(recorder.aliases.is_tracked, recorder.reject_if_dependent),
    ):
        result = call()
    for item in result if isinstance(result, tuple | list) else [result]:
        if isinstance(item, Tensor):
            recorder.aliases.is_tracked(item)  # raises for an untracked alias of a parameter
        elif isinstance(item, int | float) or hasattr(item, "__array__"):
            item = torch.as_tensor(item, dtype=parameters[0].dtype, device="cpu")
            item = copy_to_device(item, parameters[0].device)
        else:
            continue
        recorder.tape.output_ids.append(recorder.aliases.get_ref(item).value_id)
    return recorder.tape, result


def _is_specialized_exponent(exponent: object) -> bool:
    return isinstance(exponent, int | float) and exponent in _SPECIALIZED_EXPONENTS
