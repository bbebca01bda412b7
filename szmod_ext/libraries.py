"""Loads the CPU library for the processor's instruction set, and the CUDA one if torch has CUDA."""

import ctypes
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch

from szmod_ext import _native
from szmod_ext.ops import ObjectiveOps, Ops

LIBRARY_DIRECTORY = Path(_native.__file__).parent
CUDA_LIBRARY = LIBRARY_DIRECTORY / "libszmod_cuda.so"
# A wheel holds a copy of the headers, and a checkout has them beside this package.
_PACKAGED_HEADERS = LIBRARY_DIRECTORY / "csrc"
HEADERS = _PACKAGED_HEADERS if _PACKAGED_HEADERS.is_dir() else LIBRARY_DIRECTORY.parent / "csrc"

_CPU = torch.device("cpu")


def bind_library(path: Path) -> Ops:
    """The ops of a library, as functions that bypass torch's dispatcher."""
    return _native.bind(_get_address(ctypes.CDLL(str(path)), "szmod_op_table"))


def bind_objective(path: Path) -> ObjectiveOps:
    library, ops = ctypes.CDLL(str(path)), SimpleNamespace()
    for name, bind in (("run", _native.bind_run), ("sweep", _native.bind_sweep)):
        if hasattr(library, f"szmod_{name}_op"):
            setattr(ops, name, bind(_get_address(library, f"szmod_{name}_op")))
    return cast(ObjectiveOps, ops)


def _get_address(library: ctypes.CDLL, getter_name: str) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_void_p)((getter_name, library))())


def get_ops(device: torch.device) -> Ops:
    """The direct binding of the ops, whose calls take a fifth of the dispatcher's time."""
    if device == _CPU or device.type == "cpu":  # reading the type builds a string
        return direct
    if device.type != "cuda":
        raise ValueError(f"szmod runs on cpu and cuda tensors, got device {device}")
    if direct_cuda is None:
        raise RuntimeError(
            "szmod was built without CUDA; install it again with nvcc 12 or newer on PATH, "
            "and CMake 3.25.2 or newer"
        )
    return direct_cuda


_isa_suffix = {"AVX2": "_avx2", "AVX512": "_avx512"}.get(
    torch.backends.cpu.get_cpu_capability(), ""
)
CPU_LIBRARY = LIBRARY_DIRECTORY / f"libszmod_cpu{_isa_suffix}.so"
direct = bind_library(CPU_LIBRARY)
direct_cuda = bind_library(CUDA_LIBRARY) if CUDA_LIBRARY.exists() and torch.version.cuda else None

OP_NAMES = [name for name in vars(direct) if not name.startswith("_")]


def _run_fake_kernel(name: str, *arguments: Any) -> None:
    """No op returns anything or changes a shape, so one fake kernel serves them all."""
    # One argument on the meta device dispatches here, and real outputs would be left unwritten.
    schema_arguments = getattr(torch.ops.szmod, name).default._schema.arguments
    for argument, value in zip(schema_arguments, arguments, strict=False):
        tensors = value if isinstance(value, list) else [value]
        if argument.is_write and any(t is not None and not t.is_meta for t in tensors):
            raise ValueError(f"{argument.name} must be on meta if another argument is")


_fake_kernels = torch.library.Library("szmod", "IMPL")
for _name in OP_NAMES:
    _fake_kernels.impl(_name, partial(_run_fake_kernel, _name), "Meta")
