"""Reads the machine code of a CUDA library, with the tools in Triton's wheel."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest

# Spilled registers, and 40 bytes for the argument reduction of sin. An array that a
# fused kernel indexed at run time would exceed it.
MAX_STACK_BYTES = 128


def run_cuobjdump(option, library):
    triton = importlib.util.find_spec("triton") or pytest.skip("no Triton")
    directory = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    environment = os.environ | {"NVDISASM_PATH": str(directory)}
    command = [directory / "cuobjdump", option, "-arch=sm_90", library]
    output = subprocess.check_output(command, env=environment)
    return subprocess.check_output(["c++filt"], input=output).decode().replace("szmod::", "")


def read_stack_sizes(library):
    """Bytes for each thread, by kernel."""
    pattern = r"Function (.*):\n.*STACK:(\d+)"
    return {
        name: int(size) for name, size in re.findall(pattern, run_cuobjdump("-res-usage", library))
    }


def read_memory_instructions(library):
    """The global loads and stores with their modifiers, by kernel."""
    kernels = (
        text.split("\n", 1) for text in run_cuobjdump("-sass", library).split("Function : ")[1:]
    )
    return {name: set(re.findall(r"\b(?:LDG|STG)[.\w]*", code)) for name, code in kernels}
