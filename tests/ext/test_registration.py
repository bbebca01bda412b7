"""The registration of the ops with torch's dispatcher."""

import pytest
import torch

from szmod_ext import RuleState, Setting


def test_fake_kernel_rejects_meta_input_with_real_output():
    real, meta = torch.ones(1, 2), torch.ones(1, 2, device="meta")
    torch.ops.szmod.project_simplex(meta, meta)
    with pytest.raises(ValueError, match="projected must be on meta"):
        torch.ops.szmod.project_simplex(meta, real)


def test_dispatcher_releases_tensor_handles_on_success_and_error():
    x, jacobian, state = torch.zeros(3), torch.ones(1, 3), RuleState.make_initial([1], "cpu")
    settings = torch.zeros(1, Setting.WIDTH, dtype=torch.float64)
    torch.ops.szmod.update([x], [], [], settings, [], jacobian, state, 0, 0)
    with pytest.raises(ValueError, match="mask must be of shape"):
        torch.ops.szmod.weigh(jacobian, jacobian, jacobian, state, state.clone(), 0, 0.0, 0.0, 1.0)
    assert [tensor._use_count() for tensor in (x, jacobian, state, settings)] == [1] * 4
