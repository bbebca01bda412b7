import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import are_identical, make_quadratic_objectives

import szmod
from szmod_ext.libraries import CUDA_LIBRARY


def make_large_workload():
    torch.manual_seed(0)
    problem, x0 = szmod.problems.Quadratic.random(700), torch.randn(700, dtype=torch.float64)
    options = {"data": torch.randn(9, 700), "batch_size": 2, "lr": 0.01, "steps": 3, "seed": 1}
    x, jacobian = torch.randn(300_000), torch.randn(3, 300_000)
    autograd_optimizer = szmod.SZMOD([x], 0.1, directions=szmod.Autograd(), bounds=(-9, 9))
    y = torch.randn(300_000).bfloat16()
    random_optimizer = szmod.SZMOD([y], 1e-3, directions=szmod.Random(5), seed=3)

    def run_workload():
        for _ in range(2):
            autograd_optimizer.step(lambda: (jacobian * x).sum(1))
            random_optimizer.step(lambda: make_quadratic_objectives(torch.eye(2, 9))(y[:9].float()))
        single_run = szmod.minimize(problem, x0, **options)
        multiple_runs = szmod.minimize(problem, x0.repeat(5, 1), runs=5, **options)
        return x, autograd_optimizer.weights, y, single_run.x, single_run.weights, multiple_runs.x

    return run_workload


def test_seeded_results_are_identical_at_any_thread_count(set_thread_count):
    workloads, results = [make_large_workload() for _ in range(3)], []
    for count, run_workload in zip((1, 2, 5), workloads, strict=True):
        set_thread_count(count)
        results.append(run_workload())
    assert are_identical(results[1], results[0])
    assert are_identical(results[2], results[0])


def test_baseline_library_matches_native_library():
    script = (
        "import szmod, szmod_ext.libraries as libraries, torch; x = torch.arange(37.).double();"
        "problem = szmod.problems.Quadratic(torch.diag(1 + x / 37));"
        "result = szmod.minimize(problem, x, lr=0.01, steps=50);"
        "print(libraries.CPU_LIBRARY.name, result.x.sum().item())"
    )
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | overrides, text=True
        ).split()
        for overrides in ({"ATEN_CPU_CAPABILITY": "default"}, {})
    ]
    assert outputs[0][0] == "libszmod_cpu.so"
    assert float(outputs[0][1]) == pytest.approx(float(outputs[1][1]), rel=1e-12)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_cuda_library_is_built_if_nvcc_is_installed():
    assert b"szmod_run_blocks" in CUDA_LIBRARY.read_bytes()
