"""Row C: the product, the projection and the update, on three stored float32 Jacobians."""

import peers
import pytest
import torch

from szmod._core.variables import ParameterSpec, Variables
from szmod_ext import RuleKind, RuleState, Setting


def make_kernel_workload(ops, x, jacobians):
    settings = Variables([ParameterSpec(x, "x")]).make_settings()
    settings[:, Setting.RATE] = peers.ALPHA
    states = [RuleState.make_initial([1 / 3] * 3, x.device) for _ in range(2)]
    first, second, third = jacobians
    rule = int(RuleKind.MODO)

    def workload():
        states.reverse()
        ops.weigh(first, second, None, states[0], states[1], rule, peers.GAMMA, 0.0, 1.0)
        ops.update([x], [], [], settings, [], third, states[1], 0, 0)

    return workload


@pytest.mark.parametrize(
    "implementation", ["szmod", "szmod, dispatched", "eager torch", "torch.compile"]
)
@pytest.mark.parametrize(("size", "target"), [(100, 8), (10**4, 3), (10**7, 3)])
def test_update(register_benchmark, device, size, target, implementation):
    x = torch.zeros(size, device=device)
    jacobians = [torch.randn(3, size, device=device) / size**0.5 for _ in range(3)]
    weights = torch.full((3,), 1 / 3, device=device)
    if implementation.startswith("szmod"):
        ops = (
            Variables([ParameterSpec(x, "x")]).ops if implementation == "szmod" else torch.ops.szmod
        )
        workload = make_kernel_workload(ops, x, jacobians)
    else:
        step = (
            peers.run_torch_step
            if implementation == "eager torch"
            else torch.compile(run_fusable_step, dynamic=False)
        )

        def workload():
            step(x, weights, *jacobians)

    # The target is relative to eager torch; torch.compile is only a reference.
    register_benchmark(
        "C",
        f"d = {size:,}",
        f"({implementation})" if implementation == "torch.compile" else implementation,
        workload,
        target=target,
    )


def run_fusable_step(x, weights, first, second, third):
    """Uses sums instead of matrix products, so that torch.compile can fuse them."""
    weight_gradient = (first * (weights[:, None] * second).sum(0)).sum(1)
    weights = peers.project_simplex(weights - peers.GAMMA * weight_gradient)
    return x.sub_(peers.ALPHA * (weights[:, None] * third).sum(0)), weights
