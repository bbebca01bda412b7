"""Seconds to the first result in a new process that has imported torch; the minimum of three."""

import os
import subprocess
import sys
import tempfile

SCRIPT = """
import time, numpy as np, torch
x, data = torch.rand(100).double(), torch.randn(50, 100).double()
def compute_chain(x, z):
    y = x - z
    rosenbrock = (100 * (y[:, 1:] - y[:, :-1] ** 2) ** 2 + (1 - y[:, :-1]) ** 2).mean()
    return torch.stack([rosenbrock, (y * y - 10 * torch.cos(2 * torch.pi * y)).mean()])
quadratics = lambda x: np.array([x @ x, (x - 1) @ (x - 1)])
start_time = time.perf_counter()
{}
print(time.perf_counter() - start_time)
"""
EAGER_CASES = {
    "import szmod": "import szmod",
    "jacobian": "import szmod; szmod.jacobian(quadratics, x.numpy())",
    "  approx_fprime": (
        "from scipy.optimize import approx_fprime; approx_fprime(x.numpy(), quadratics)"
    ),
    "minimize": "import szmod; szmod.minimize(quadratics, 3 * x.numpy())",
    "  BFGS": (
        "from scipy.optimize import minimize; minimize(lambda x: quadratics(x).sum(), x.numpy())"
    ),
    "a step of SZMOD": "import szmod; szmod.SZMOD([x], 1e-4).step(lambda: compute_chain(x, data))",
    "  torch's SGD": (
        "torch.optim.SGD([x.requires_grad_()]).step(compute_chain(x, data).sum().backward)"
    ),
}
COMPILED_CASES = {
    "minimize": "szmod.minimize(szmod.compile(compute_chain), x, data=data, lr=1e-4, steps=1)",
    "jacobian": "szmod.jacobian(szmod.compile(lambda x: compute_chain(x, data)), x)",
}


def measure_seconds(code, cache_directory):
    command = [sys.executable, "-c", SCRIPT.format(code)]
    return float(
        subprocess.check_output(command, env=os.environ | {"SZMOD_CACHE_DIR": cache_directory})
    )


def measure_min_seconds(code, cache_directory):
    return min(measure_seconds(code, cache_directory) for _ in range(3))


with tempfile.TemporaryDirectory() as cache_directory:
    for name, code in EAGER_CASES.items():
        print(f"{name}: {measure_min_seconds(code, cache_directory):.3f} s")
    for name, statement in COMPILED_CASES.items():
        code = f"import szmod; {statement}"
        cold_seconds = measure_seconds(code, cache_directory)
        warm_seconds = measure_min_seconds(code, cache_directory)
        print(f"{name}, compiled: {cold_seconds:.2f} s once, then {warm_seconds:.2f} s")
