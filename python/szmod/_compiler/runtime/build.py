"""Builds an objective's source into a shared library in the disk cache."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import szmod_ext
from szmod._compiler.errors import CompileError
from szmod._compiler.runtime.disk_cache import (
    compute_cache_key,
    get_cache_directory,
    get_or_build_file,
)
from szmod._core.files import write_atomically

_TORCH_DIRECTORY = Path(torch.__file__).parent
_INCLUDES = (
    '#include "{device_type}/device.h"\n'
    '#include "ops/objective_library.h"\n#include "szmod/pack_math.h"\n'
)
_ISA_FLAGS = {"AVX2": "-march=x86-64-v3", "AVX512": "-march=x86-64-v4 -mprefer-vector-width=512"}
# Without contraction, equal inputs give equal bits wherever in the code they are computed.
_HOST_FLAGS = (
    "-O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-trapping-math -fvisibility=hidden "
    "-fPIC -w"
)


class Toolchain(NamedTuple):
    device_type: str  # "cpu" or "cuda", like the directories in csrc/
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    suffix: str


def select_toolchain(device: torch.device) -> Toolchain:
    if device.type == "cuda":
        return make_cuda_toolchain(*torch.cuda.get_device_capability(device))
    flags = f"{_HOST_FLAGS} {_ISA_FLAGS.get(torch.backends.cpu.get_cpu_capability(), '')}"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    return Toolchain("cpu", tuple(compiler), (*flags.split(), "-ltorch_cpu"), ".cpp")


def make_cuda_toolchain(major: int, minor: int) -> Toolchain:
    flags = (
        f"-O2 -arch=sm_{major}{minor} -fmad=false -w -Xcompiler=-fPIC,-fvisibility=hidden "
        # Otherwise a call into host code, even std::max, only warns and leaves the kernel empty.
        "--expt-relaxed-constexpr -Werror=cross-execution-space-call "
        "-DUSE_CUDA -DTORCH_TARGET_VERSION=0x020b000000000000 -ltorch_cpu -ltorch_cuda"
    )
    compiler = shlex.split(os.environ.get("CUDACXX", "nvcc"))
    return Toolchain(
        "cuda", tuple(compiler), (*flags.split(), f"-I{_TORCH_DIRECTORY / 'include'}"), ".cu"
    )


def build_library(source: str, ops: Sequence[str], toolchain: Toolchain) -> Path:
    """`source` defines `Objective`, and `ops` are "run", "sweep" or both."""
    key = compute_cache_key(source, ops, toolchain)
    exports = "".join(f"SZMOD_EXPORT_OP({op}, Objective)\n" for op in ops)
    text = f"{_INCLUDES.format(device_type=toolchain.device_type)}\n{source}\n{exports}"
    source_path = get_cache_directory() / f"szmod_{key}{toolchain.suffix}"
    return get_or_build_file(
        f"szmod_{key}.so", functools.partial(_run_compiler, text, toolchain, source_path)
    )


def _run_compiler(text: str, toolchain: Toolchain, source_path: Path, library_path: Path) -> None:
    if not shutil.which(toolchain.compiler[0]):
        requirement, variable = (
            ("nvcc", "CUDACXX") if toolchain.device_type == "cuda" else ("g++ 11 or newer", "CXX")
        )
        raise CompileError(
            f"compiler '{toolchain.compiler[0]}' not found. "
            f"Install {requirement}, or set {variable} to its path"
        )
    with write_atomically(source_path) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    search_flags = [
        f"-I{szmod_ext.HEADERS}",
        f"-I{szmod_ext.HEADERS / 'include'}",
        f"-L{_TORCH_DIRECTORY / 'lib'}",
    ]
    command = [*toolchain.compiler, "-std=c++20", "-shared", str(source_path)]
    # A compiler that outlives a killed process must not write to the next build's output.
    with tempfile.TemporaryDirectory(prefix="scratch_", dir=library_path.parent) as directory:
        output_path = Path(directory, "library.so")
        command += [*toolchain.flags, *search_flags, "-o", str(output_path)]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise CompileError(
                f"{toolchain.compiler[0]} could not build {source_path}:\n{process.stderr[:4000]}"
            )
        output_path.replace(library_path)


def load_objective(source: str, ops: Sequence[str], device: torch.device) -> szmod_ext.ObjectiveOps:
    return szmod_ext.bind_objective(build_library(source, ops, select_toolchain(device)))
