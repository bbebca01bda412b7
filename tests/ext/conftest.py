import copy
import types

import pytest
import torch

import szmod
import szmod_ext.libraries
from szmod_ext.libraries import OP_NAMES


def call_every_op(dtype):
    x0, data = torch.tensor([0.3, -0.2], dtype=dtype), torch.randn(9, 2, dtype=dtype)
    options = {
        "data": data,
        "lr": 0.01,
        "steps": 1,
        "bounds": (-torch.ones(2), 1),
        "update": "adam",
    }
    toy = szmod.problems.Toy()
    szmod.minimize(toy, x0, **options)
    szmod.minimize(szmod.problems.Quadratic.random(2), x0, **options)
    szmod.minimize(toy, x0, directions=szmod.Coordinates(block=1), **options)
    szmod.minimize(toy, x0, directions=szmod.Random(2), **options)
    szmod.minimize(toy, x0, directions=szmod.Random(2), weighting=szmod.MoCo(), **options)
    szmod.min_norm(szmod.project_simplex(data))


@pytest.fixture(scope="session", params=[torch.float32, torch.float64], ids=str)
def recorded_calls(request):
    """For each op, the arguments of a call that the product makes."""
    recorded = {}

    def make_recorder(name):
        def record_call(*arguments):
            recorded.setdefault(name, copy.deepcopy(arguments))
            getattr(torch.ops.szmod, name)(*arguments)

        return record_call

    with pytest.MonkeyPatch.context() as patch:
        ops = types.SimpleNamespace(**{name: make_recorder(name) for name in OP_NAMES})
        patch.setattr(szmod_ext.libraries, "direct", ops)
        call_every_op(request.param)
    for name, arguments in recorded.items():
        # Outputs begin as uninitialized memory, and opcheck treats NaN as a mismatch.
        getattr(torch.ops.szmod, name)(*arguments)
    return recorded
