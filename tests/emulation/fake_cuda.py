"""A fake CUDA device that enforces torch's device rules on a CPU.

Tensors that are put on "cuda" stay in host memory, and their storage is marked. They report that
device, and raise in NumPy conversions, in CPU ops, and where torch forbids mixing devices.
Streams, CUDA generators, autocast and torch's GPU-specific op selection are not modeled.
"""

import contextlib
import threading
import types

import pytest
import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import szmod_ext
from szmod._compiler.runtime import build
from szmod._core.arrays import iterate_tensors
from szmod_ext import libraries

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_INDEXING_OPS = ("index", "index_put", "index_put_", "_index_put_impl_")
_SYNCHRONIZING_OPS = ("_local_scalar_dense", "equal", "nonzero")
# These take a tensor as well as a device.
_CONVERSIONS = (torch.as_tensor, torch.asarray)


class _CallState(threading.local):
    is_gpu_requested = None  # None if the current call names no device
    has_gpu_argument = False  # if so, the call's temporary tensors are on the GPU too


_call_state = _CallState()


def is_on_gpu(tensor):
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def _mark_as_gpu(result):
    with torch._C.DisableTorchFunction():
        for tensor in iterate_tensors(result):
            if tensor.layout == torch.strided and not functorch.is_batchedtensor(tensor):
                tensor.untyped_storage().on_gpu = True
    return result


def _check_device(description, tensors, expects_gpu):
    if any(is_on_gpu(tensor) != expects_gpu for tensor in iterate_tensors(tensors)):
        raise RuntimeError(f"{description} must be on {GPU if expects_gpu else HOST}")


def _check_native_arguments(name, args):
    """szmod's ops take their settings table on the host, and all other tensors on the GPU."""
    schema = getattr(torch.ops.szmod, name).default._schema
    arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=True))
    if "constants" in arguments:
        *arguments["constants"], table = arguments["constants"]
    else:
        table = arguments.pop("settings", None)
    _check_device(f"the table of {name}", table, False)
    for argument, value in arguments.items():
        _check_device(f"{argument} of {name}", value, True)


class DeviceCheckMode(TorchDispatchMode):
    """Checks the devices of each op's arguments, and marks its results."""

    synchronization_count = 0  # host synchronizations that a real GPU would need

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = list(iterate_tensors((args, [*kwargs.values()])))
        uses_gpu = any(map(is_on_gpu, tensors)) if tensors else _call_state.has_gpu_argument
        if uses_gpu and op.namespace == "szmod":
            _check_native_arguments(name, args)
        elif name in ("copy_", "_foreach_copy_"):
            writes_to_host = not any(map(is_on_gpu, iterate_tensors(args[0])))
            DeviceCheckMode.synchronization_count += uses_gpu and writes_to_host
            uses_gpu = False
        elif uses_gpu and name in _INDEXING_OPS:
            _check_device(f"the tensor of {op}", [args[0], *(t for t in args[2:3] if t.ndim)], True)
        elif uses_gpu:
            outputs = args[:1] if op._schema.is_mutable else ()
            _check_device(f"all tensors of {op}", [outputs, [t for t in tensors if t.ndim]], True)
        DeviceCheckMode.synchronization_count += uses_gpu and name in _SYNCHRONIZING_OPS
        if _call_state.is_gpu_requested is not None:
            uses_gpu = _call_state.is_gpu_requested
        if uses_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"the generator of {op} must be on {GPU}")
        if kwargs.get("device") == GPU:
            kwargs, uses_gpu = kwargs | {"device": HOST}, True
        with torch._C.DisableTorchFunction():
            result = op(*args, **kwargs)
        allocates = not op.is_view and not op._schema.is_mutable
        return _mark_as_gpu(result) if uses_gpu and allocates else result


@contextlib.contextmanager
def _set_call_state(is_gpu_requested, has_gpu_argument=False):
    previous = _call_state.is_gpu_requested, _call_state.has_gpu_argument
    _call_state.is_gpu_requested, _call_state.has_gpu_argument = is_gpu_requested, has_gpu_argument
    try:
        yield
    finally:
        _call_state.is_gpu_requested, _call_state.has_gpu_argument = previous


def _move_tensor(tensor, to_gpu, dtype=None, copy=False, **options):
    DeviceCheckMode.synchronization_count += is_on_gpu(tensor) and not to_gpu
    with _set_call_state(to_gpu):
        return tensor.to(dtype or tensor.dtype, copy=copy or is_on_gpu(tensor) != to_gpu, **options)


def _emulate_tensor_to(tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
    if args and isinstance(args[0], Tensor):
        return _move_tensor(tensor, is_on_gpu(args[0]), args[0].dtype, copy)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
    return _move_tensor(tensor, to_gpu, dtype, copy, memory_format=memory_format)


class DeviceRequestMode(TorchFunctionMode):
    """Intercepts calls with a device argument before torch initializes a real device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.to:
            return _emulate_tensor_to(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.cuda):
            return _move_tensor(args[0], func is Tensor.cuda)
        if func in (Tensor.numpy, Tensor.__array__):
            _check_device("a tensor that becomes a NumPy array", args[0], False)
        if func is Tensor.tolist:
            DeviceCheckMode.synchronization_count += is_on_gpu(args[0])
        if func is Tensor.__deepcopy__ and is_on_gpu(args[0]):
            return _mark_as_gpu(func(*args))
        device = kwargs.get("device") or (args[0].device if func is Tensor.new_tensor else None)
        if device is None or torch.device(device).type not in ("cpu", "cuda"):
            with _set_call_state(None, any(map(is_on_gpu, iterate_tensors(args)))):
                return func(*args, **kwargs)
        uses_gpu = torch.device(device).type == "cuda"
        if func in _CONVERSIONS and isinstance(args[0], Tensor):
            return _move_tensor(args[0], uses_gpu, kwargs.get("dtype"))
        with _set_call_state(uses_gpu):
            result = func(*args, **kwargs | {"device": HOST})
        return _mark_as_gpu(result) if uses_gpu else result


def _add_device_checks(ops, expects_gpu):
    """Wraps the native functions so that they reject tensors on the wrong device."""

    def wrap_op(name):
        def call(*arguments):
            if expects_gpu and name in libraries.OP_NAMES:
                _check_native_arguments(name, arguments)
            else:
                _check_device(f"the arguments of the direct {name}", arguments, expects_gpu)
            return getattr(ops, name)(*arguments)

        return call

    return types.SimpleNamespace(**{name: wrap_op(name) for name in vars(ops) if name[0] != "_"})


def _read_losses(result, max_count):
    """The native reader skips real CUDA tensors, but would read fake ones without synchronizing."""
    has_gpu_tensor = any(map(is_on_gpu, iterate_tensors(result)))
    return None if has_gpu_tensor else szmod_ext.read_losses(result, max_count)


class BlockingUploadCounter(TorchFunctionMode):
    """Adds blocking host-to-device copies to `DeviceCheckMode.synchronization_count`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cuda, Tensor.copy_) and not kwargs.get("non_blocking"):
            DeviceCheckMode.synchronization_count += is_on_gpu(result) and not is_on_gpu(
                args[func is Tensor.copy_]
            )
        elif func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            DeviceCheckMode.synchronization_count += is_on_gpu(result)
        return result


class DynamicShapeCounter(TorchDispatchMode):
    """Counts a synchronization for each op that reads its output shape from the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            indices = [index for index in args[1] if index is not None]
            is_blocking = any(
                index.dtype == torch.bool or not is_on_gpu(index) for index in indices
            )
            # torch turns the assignment of a scalar through one mask into masked_fill_.
            if op is torch.ops.aten.index_put_.default and len(indices) == 1 and not args[2].ndim:
                is_blocking = not is_on_gpu(indices[0])
        else:
            is_blocking = torch.Tag.dynamic_output_shape in op.tags
        DeviceCheckMode.synchronization_count += is_blocking and is_on_gpu(args[0])
        return op(*args, **kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def _load_objective(source, ops, device):
    library = build.build_library(source, ops, build.select_toolchain(device))
    return _add_device_checks(szmod_ext.bind_objective(library), device.type == "cuda")


@contextlib.contextmanager
def use_fake_cuda():
    def make_property(name, gpu_value):
        descriptor = getattr(torch._C.TensorBase, name)
        return property(
            lambda tensor: gpu_value if is_on_gpu(tensor) else descriptor.__get__(tensor)
        )

    toolchain = build.select_toolchain(HOST)
    with pytest.MonkeyPatch.context() as patch, DeviceCheckMode(), DeviceRequestMode():
        for name, gpu_value in (("device", GPU), ("is_cpu", False), ("is_cuda", True)):
            patch.setattr(Tensor, name, make_property(name, gpu_value))
        patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        patch.setattr(libraries, "direct_cuda", _add_device_checks(libraries.direct, True))
        patch.setattr(libraries, "direct", _add_device_checks(libraries.direct, False))
        patch.setattr(build, "select_toolchain", lambda device: toolchain)
        patch.setattr(build, "load_objective", _load_objective)
        patch.setattr("szmod._evaluation.losses.read_losses", _read_losses)
        with BlockingUploadCounter(), DynamicShapeCounter():
            yield GPU
