"""torch.ops.szmod.*: opcheck on the calls that the product makes."""

import copy

import pytest
import torch
from helpers import are_identical

import szmod_ext.libraries
from szmod_ext.libraries import OP_NAMES


@pytest.mark.parametrize("name", OP_NAMES)
def test_ops_pass_opcheck(recorded_calls, name):
    results = torch.library.opcheck(getattr(torch.ops.szmod, name).default, recorded_calls[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OP_NAMES)
def test_direct_binding_matches_dispatcher(recorded_calls, name):
    direct, dispatched = copy.deepcopy(recorded_calls[name]), copy.deepcopy(recorded_calls[name])
    getattr(szmod_ext.libraries.direct, name)(*direct)
    getattr(torch.ops.szmod, name)(*dispatched)
    assert are_identical(direct, dispatched)
