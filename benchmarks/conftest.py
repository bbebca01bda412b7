"""Times szmod and its peers, and prints each speedup with its target.

pytest benchmarks [--threads 1] [--device cuda]
"""

import ctypes
import math
import os
import time
from collections import defaultdict
from statistics import median

import pytest
import torch

MEDIAN_SECONDS = defaultdict(dict)  # (row, case) -> implementation -> seconds
TARGET_SPEEDUPS = {}
BENCHMARK_GROUP = {}  # the implementations of the current case
ROUND_SECONDS, GROUP_SECONDS = 0.01, 1.0


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, help="threads for every implementation (default: all)")
    parser.addoption("--device", default="cpu")


def pytest_configure(config):
    if thread_count := config.getoption("threads"):
        # JAX sizes its pool by the cores that the process may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:thread_count])
        torch.set_num_threads(thread_count)
    # Otherwise earlier allocations decide whether glibc releases large blocks, which adds page
    # faults to peers that allocate. The options are M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
    for option, limit in ((-1, 2**30), (-3, 2**25)):
        ctypes.CDLL(None).mallopt(option, limit)
    if config.getoption("device") != "cpu":
        # A GPU's speed does not drift as a shared CPU's does.
        global GROUP_SECONDS
        GROUP_SECONDS = 0.1
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture
def cpu_only(device):
    if device.type != "cpu":
        pytest.skip("requires --device cpu")


@pytest.fixture
def gpu_only(device):
    if device.type != "cuda":
        pytest.skip("requires --device cuda")


@pytest.fixture
def register_benchmark(benchmark, device):
    """Returns a function that adds `workload` to the benchmark group of `(row, case)`.

    An `implementation` is a peer unless it starts with "szmod", or with "(" for a reference.
    Times are divided by `unit_count`. `get_seconds`, if passed, returns the time to record for the
    latest call, instead of its wall time.
    """

    def register(
        row, case, implementation, workload, *, unit_count=1, target=None, get_seconds=None
    ):
        def time_workload():
            start_time = time.perf_counter()
            workload()
            if device.type == "cuda":
                torch.cuda.synchronize()
            return (get_seconds() if get_seconds else time.perf_counter() - start_time) / unit_count

        if (row, case) not in TARGET_SPEEDUPS:
            run_benchmark_group()
        benchmark.group, TARGET_SPEEDUPS[row, case] = f"{row}: {case}", target
        benchmark.pedantic(time_workload, warmup_rounds=1)
        if benchmark.stats:
            BENCHMARK_GROUP[row, case, implementation] = time_workload, benchmark.stats["median"]

    return register


def run_benchmark_group():
    """Times the implementations in interleaved rounds, so that speed drift affects all equally."""
    repeat_counts = {
        entry: math.ceil(ROUND_SECONDS / call_seconds)
        for entry, (_, call_seconds) in BENCHMARK_GROUP.items()
    }
    rounds, start_time = [], time.perf_counter()
    while BENCHMARK_GROUP and (len(rounds) < 3 or time.perf_counter() - start_time < GROUP_SECONDS):
        rounds.append(
            {
                entry: median(BENCHMARK_GROUP[entry][0]() for _ in range(repeat_counts[entry]))
                for entry in BENCHMARK_GROUP
            }
        )
    for row, case, implementation in BENCHMARK_GROUP:
        MEDIAN_SECONDS[row, case][implementation] = median(
            round_seconds[row, case, implementation] for round_seconds in rounds
        )
    BENCHMARK_GROUP.clear()


def format_duration(seconds):
    unit, unit_seconds = next(
        candidate
        for candidate in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 0))
        if seconds >= candidate[1]
    )
    return f"{seconds / (unit_seconds or 1e-9):.3g} {unit}"


def pytest_terminal_summary(terminalreporter, config):
    run_benchmark_group()
    on_gpu = config.getoption("device") != "cpu"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} thread(s)"
    write = terminalreporter.write_line
    write(f"\nMedian times on {hardware}\n")
    write("| row | case | szmod | best peer | ratio | target | others |\n" + "|---" * 7 + "|")
    for (row, case), times in sorted(MEDIAN_SECONDS.items(), key=lambda entry: entry[0][0]):
        peers = {
            implementation: seconds
            for implementation, seconds in times.items()
            if not implementation.startswith(("szmod", "("))
        }
        if "szmod" not in times or not peers:
            continue
        fastest_peer = min(peers, key=peers.get)
        speedup, target = peers[fastest_peer] / times["szmod"], TARGET_SPEEDUPS[row, case]
        target_cell = "" if target is None else f"{target:g}×" + " MISSED" * (speedup < target)
        others = [
            f"{implementation} {format_duration(seconds)}"
            for implementation, seconds in times.items()
            if implementation not in ("szmod", fastest_peer)
        ]
        write(
            f"| {row} | {case} | {format_duration(times['szmod'])} "
            f"| {fastest_peer} {format_duration(peers[fastest_peer])} "
            f"| {speedup:.{1 if speedup >= 3 else 2}f}× | {target_cell} | {', '.join(others)} |"
        )
