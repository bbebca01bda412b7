"""The memory-bound kernels give the same bits at any alignment, and write only within bounds."""

import pytest
import torch
from helpers import are_identical, assert_close

from szmod._core.variables import ParameterSpec, Variables
from szmod_ext import RuleKind, RuleState, Setting

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PADDING, SENTINEL = 16, 7.0


def run_kernels(device, arrays, unaligned_name):
    """Each array lies between sentinels. The named one starts one element past alignment."""
    buffers, views = [], {}
    for name, array in arrays.items():
        buffers.append(array.new_full((array.numel() + 2 * PADDING,), SENTINEL, device=device))
        start = PADDING + (name == unaligned_name)
        views[name] = buffers[-1][start : start + array.numel()].view_as(array).copy_(array)
    x, jacobian, moments, out = (views[name] for name in ("x", "jacobian", "moments", "out"))
    stencil, variables = views["stencil"], Variables([ParameterSpec(x, "x")])
    settings, ops = variables.make_settings(), variables.ops
    settings[:, : Setting.RESOLUTION] = torch.tensor([0.01, 0.9, 0.99, 1, 1 / 16, 0])
    arguments = [x], [views["low"]], [views["high"]], settings
    state, coefficients = (
        RuleState.make_initial([0.1, 0.2, 0.3, 0.4], device),
        jacobian[0, :5].clone(),
    )
    proposed_state, results = state.clone(), []
    for call in (
        lambda: ops.perturb(*arguments, [views["origin"]], 1, 2, 3, False),
        lambda: ops.place_probes(*arguments, stencil, stencil.new_zeros(())),
        lambda: ops.update(*arguments, [moments], jacobian, state, 1, 2),
        lambda: ops.update_random(*arguments, [], coefficients, 1, 2, 3),
        lambda: ops.estimate_random(*arguments, coefficients, 1, 2, 3, out),
        lambda: ops.combine(jacobian, state, 2.0, out),
        lambda: ops.mark_free(*arguments, jacobian, jacobian, state, out),
    ):
        call()
        results.append([tensor.clone() for tensor in (x, moments, out, stencil)])
    ops.weigh(jacobian, None, out, state, proposed_state, int(RuleKind.MODO), 1e-4, 0.0, 1.0)
    for buffer, view in zip(buffers, views.values(), strict=True):
        view.fill_(SENTINEL)
        assert (buffer == SENTINEL).all()
    return results, proposed_state


@pytest.mark.parametrize("size", [2048 + 1024 + 8, 4096 + 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ops_match_aligned_results_on_unaligned_arrays(device, dtype, size):
    compute_dtype = torch.promote_types(dtype, torch.float32)
    arrays = {
        "x": torch.zeros(size, dtype=dtype),
        "origin": (torch.rand(size) - 0.5).to(dtype),
        "low": torch.full((size,), -0.5, dtype=dtype),
        "high": torch.full((size,), 0.5, dtype=dtype),
        "moments": torch.rand(2, size, dtype=compute_dtype),
        "jacobian": torch.randn(4, size, dtype=compute_dtype),
        "stencil": torch.zeros(3, size, dtype=torch.float64),
        "out": torch.zeros(size, dtype=compute_dtype),
    }
    expected, expected_state = run_kernels(device, arrays, None)
    for name in arrays:
        actual, proposed_state = run_kernels(device, arrays, name)
        assert are_identical(actual, expected), name
        assert_close(proposed_state, expected_state, 1e-6)
