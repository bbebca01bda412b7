"""The memory-bound kernels on a GPU, compared with a copy of the same number of bytes."""

import pytest
import torch

from szmod._core.variables import ParameterSpec, Variables
from szmod_ext import RuleKind, RuleState, Setting

pytestmark = pytest.mark.usefixtures("gpu_only")

SIZE, CALL_COUNT, OBJECTIVE_COUNT = 2**27, 5, 3
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KERNELS = ["perturb", "update", "update with Adam", "update_random", "product"]


def make_kernel(name, dtype, size, device):
    """Returns a function that calls the kernel, and the number of bytes it reads and writes."""
    x = torch.randn(size, dtype=dtype, device=device).mul_(0.02)
    variables, working_dtype = (
        Variables([ParameterSpec(x, "x")]),
        torch.promote_types(dtype, torch.float32),
    )
    settings, ops = variables.make_settings(), variables.ops
    settings[:, : Setting.RESOLUTION] = torch.tensor([1e-6, 0.9, 0.99, 1, 1e-3, 2 * variables.eps])
    arguments = [x], [], [], settings
    if name == "perturb":
        origin = [x.clone()]
        return lambda: ops.perturb(*arguments, origin, 0, 0, 0, False), 2 * x.nbytes
    if name == "update_random":
        coefficients = torch.full((1,), 1e-3, dtype=working_dtype, device=device)
        return lambda: ops.update_random(*arguments, [], coefficients, 0, 0, 0), 2 * x.nbytes
    jacobian = torch.randn(OBJECTIVE_COUNT, size, dtype=working_dtype, device=device)
    state = RuleState.make_initial([1 / OBJECTIVE_COUNT] * OBJECTIVE_COUNT, device)
    if name == "product":
        second, proposal, rule = jacobian.clone(), state.clone(), int(RuleKind.MODO)
        return (
            lambda: ops.weigh(jacobian, second, None, state, proposal, rule, 1e-9, 0.0, 1.0),
            2 * jacobian.nbytes,
        )
    moments = [jacobian.new_zeros(2, size)] if name == "update with Adam" else []
    byte_count = jacobian.nbytes + 2 * sum(tensor.nbytes for tensor in (x, *moments))
    return lambda: ops.update(*arguments, moments, jacobian, state, 0, 0), byte_count


@pytest.mark.parametrize("implementation", ["szmod", "copy"])
@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [(n, dtype, SIZE) for n in KERNELS for dtype in DTYPES if n != "product" or dtype.itemsize > 2]
    + [(name, torch.float32, SIZE + 1) for name in ("update", "product")],
    ids=str,
)
def test_bandwidth(register_benchmark, device, name, dtype, size, implementation):
    call, byte_count = make_kernel(name, dtype, size, device)
    if implementation == "copy":
        source, destination = torch.rand(2, byte_count // 4096 * 512, device=device)

        def call():
            destination.copy_(source)

    def workload():
        for _ in range(CALL_COUNT):
            call()

    case = f"{name}, {str(dtype)[6:]}" + ", unaligned rows" * (size % 2)
    register_benchmark(
        "bandwidth", case, implementation, workload, unit_count=CALL_COUNT, target=0.8
    )
