import contextlib
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from emulation.fake_cuda import use_fake_cuda
from filelock import FileLock

import szmod_ext.libraries
from szmod._evaluation.backends import batched

ROOT = Path(__file__).parents[1]

# A background shell job starts with SIGINT ignored, so the tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def emulated_ops():
    build_directory = ROOT / "build" / "emulation"
    configure_command = [
        "cmake",
        "--fresh",
        "-G",
        "Ninja",
        "-S",
        ROOT,
        "-B",
        build_directory,
        "-DSZMOD_EMULATION=ON",
    ]
    with FileLock(f"{build_directory}.lock"):
        if not (build_directory / "build.ninja").exists():
            subprocess.run(configure_command, check=True)
        subprocess.run(["cmake", "--build", build_directory], check=True)
    return szmod_ext.bind_library(build_directory / "libszmod_emulated.so")


@pytest.fixture
def emulated_kernels(emulated_ops, monkeypatch):
    """Dispatches CPU tensors to the emulated CUDA kernels."""
    monkeypatch.setattr(szmod_ext.libraries, "direct", emulated_ops)


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def device(request):
    """Runs a test on the CPU kernels, on the CUDA kernels under emulation, and on a GPU."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        return torch.device("cuda", 0)
    if request.param == "emulated":
        request.getfixturevalue("emulated_kernels")
    return torch.device("cpu")


@pytest.fixture
def read_launches(monkeypatch, tmp_path):
    """A function that lists the emulated launches as (block_count, block_size, is_cooperative)."""
    log_path = tmp_path / "launches"
    log_path.touch()
    monkeypatch.setenv("SZMOD_EMULATED_LAUNCH_LOG", str(log_path))
    return lambda: [tuple(map(int, line.split())) for line in log_path.read_text().splitlines()]


@pytest.fixture
def small_chunks(monkeypatch):
    """A vectorized call gets 256 points, whatever the number of threads."""
    monkeypatch.setattr(batched, "CHUNK_BYTES_PER_THREAD", 0)


@pytest.fixture
def set_thread_count():
    initial_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(initial_count)


@pytest.fixture(params=["fake", "cuda"])
def gpu(request):
    """A context manager that yields a fake or a real CUDA device."""
    if request.param == "fake":
        return use_fake_cuda()
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return contextlib.nullcontext(torch.device("cuda", 0))
