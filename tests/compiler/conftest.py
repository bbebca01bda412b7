from pathlib import Path

import pytest
import torch

from szmod._compiler.runtime import build

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def project_cache_directory(monkeypatch):
    monkeypatch.setenv("SZMOD_CACHE_DIR", str(ROOT / "build" / "compiled"))


@pytest.fixture
def emulated_toolchain(monkeypatch):
    """Generates CUDA code for CPU tensors, and builds it for the emulation."""
    flags = "-O1", "-ffp-contract=off", "-fPIC", "-w", f"-I{ROOT / 'tests' / 'emulation'}"
    emulation = build.Toolchain("cuda", ("c++",), (*flags, "-fvisibility=hidden"), ".cpp")
    monkeypatch.setattr(build, "select_toolchain", lambda device: emulation)


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def target(request):
    """Builds generated code for the CPU, as CUDA under the emulation, and for a GPU."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        return torch.device("cuda", 0)
    if request.param == "emulated":
        request.getfixturevalue("emulated_toolchain")
    return torch.device("cpu")
