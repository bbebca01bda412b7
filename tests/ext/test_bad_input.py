"""Every op, through each binding, on arguments that the product never passes.

`make sanitize` runs these too, and so finds out-of-bounds accesses that do not crash.
"""

import copy
import itertools
import math
import re

import pytest
import torch
from helpers import are_identical

import szmod_ext.libraries
from szmod_ext.libraries import OP_NAMES

HUGE = 2**40
EXTREME_INTEGERS = (-(2**63), -1, 0, 2**31, 2**62, 2**63 - 1)
EXTREME_FLOATS = (math.nan, math.inf, -math.inf, -1.0, 0.0, 3e38)

parametrize_ops = pytest.mark.parametrize("name", OP_NAMES)


@pytest.fixture(params=["dispatcher", "direct", "emulated"])
def ops(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated_ops")
    return torch.ops.szmod if request.param == "dispatcher" else szmod_ext.libraries.direct


def generate_variants(arguments, value_type, make_replacements):
    """Copies of the arguments, each with one value of `value_type` replaced, also inside lists."""
    for argument_index, argument in enumerate(arguments):
        is_tensor_list = isinstance(argument, list | tuple) and value_type is torch.Tensor
        for item_index, original in enumerate(argument if is_tensor_list else [argument]):
            for replacement in make_replacements(original) if type(original) is value_type else ():
                variant = list(copy.deepcopy(arguments))
                if is_tensor_list:
                    replacement = [
                        *variant[argument_index][:item_index],
                        replacement,
                        *variant[argument_index][item_index + 1 :],
                    ]
                variant[argument_index] = replacement
                yield variant


def clone_tensors(arguments):
    values = itertools.chain(*(a if isinstance(a, list | tuple) else [a] for a in arguments))
    return [v.clone() for v in values if isinstance(v, torch.Tensor) and v.numel() < HUGE]


def is_rejected(op, arguments):
    """Whether `op` raises ValueError. If so, asserts the message format and unchanged arguments."""
    before = clone_tensors(arguments)
    try:
        op(*arguments)
    except ValueError as error:
        message = str(error)
    else:
        return False
    assert " must be " in message
    assert ", got " in message
    assert are_identical(clone_tensors(arguments), before)
    return True


@parametrize_ops
def test_ops_reject_invalid_dtypes_ranks_and_strides(recorded_calls, ops, name):
    def generate_invalid_tensors(tensor):
        yield from (tensor.to(dtype) for dtype in (torch.int32, torch.bool, torch.complex64))
        yield tensor.unsqueeze(0)
        yield tensor.reshape(1, 1, 1, 1, 1, *tensor.shape)
        if tensor.ndim:
            yield tensor.new_zeros(())
            yield tensor.new_zeros(()).expand(HUGE, *tensor.shape[1:])
        if tensor.numel() > 1:
            yield torch.stack([tensor, tensor], dim=-1)[..., 0]

    for arguments in generate_variants(
        recorded_calls[name], torch.Tensor, generate_invalid_tensors
    ):
        assert is_rejected(getattr(ops, name), arguments)


@parametrize_ops
def test_ops_run_or_reject_other_shapes_and_float_dtypes(recorded_calls, ops, name):
    def generate_resized_tensors(tensor):
        for axis in range(tensor.ndim):
            yield tensor.narrow(axis, 0, 0).clone()
            yield torch.cat([tensor, tensor], dim=axis)
            yield tensor.new_empty([0 if i == axis else 2**20 for i in range(tensor.ndim)][:4])
        yield from (tensor.to(dtype) for dtype in (torch.float16, torch.float32, torch.float64))

    variants = generate_variants(recorded_calls[name], torch.Tensor, generate_resized_tensors)
    assert sum(is_rejected(getattr(ops, name), arguments) for arguments in variants) >= 2


@parametrize_ops
def test_ops_run_or_reject_other_list_lengths(recorded_calls, ops, name):
    for value_type in (list, tuple):
        for arguments in generate_variants(recorded_calls[name], value_type, lambda tensors: [[]]):
            is_rejected(getattr(ops, name), arguments)
        for arguments in generate_variants(
            recorded_calls[name], value_type, lambda tensors: [tensors * 100]
        ):
            assert is_rejected(getattr(ops, name), arguments)


@parametrize_ops
def test_ops_run_or_reject_extreme_values(recorded_calls, ops, name):
    def generate_extreme_tensors(tensor):
        for value in EXTREME_FLOATS if tensor.is_floating_point() else EXTREME_INTEGERS:
            yield torch.full_like(tensor, value)
            yield tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)

    for arguments in itertools.chain(
        generate_variants(recorded_calls[name], torch.Tensor, generate_extreme_tensors),
        generate_variants(recorded_calls[name], int, lambda value: EXTREME_INTEGERS),
        generate_variants(recorded_calls[name], float, lambda value: EXTREME_FLOATS),
        generate_variants(recorded_calls[name], bool, lambda value: [not value]),
    ):
        is_rejected(getattr(ops, name), arguments)


@parametrize_ops
def test_ops_reject_sparse_meta_and_non_tensor_arguments(recorded_calls, ops, name):
    def make_unsupported_values(tensor):
        return [tensor.to_sparse(), "text"] + [tensor.to("meta")] * (ops is not torch.ops.szmod)

    for arguments in generate_variants(recorded_calls[name], torch.Tensor, make_unsupported_values):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            getattr(ops, name)(*arguments)


def make_empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("axis_size", [HUGE, 2**62])
def test_ops_return_immediately_for_empty_tensors_with_huge_axis(ops, axis_size):
    ops.project_simplex(make_empty(0, axis_size), make_empty(0, axis_size))
    ops.min_norm(make_empty(0, 1, axis_size), make_empty(0, 1))
    ops.draw_rows(make_empty(0, axis_size, dtype=torch.int64), 5, 0, 0)
    ops.draw_rows(make_empty(axis_size, 0, dtype=torch.int64), 5, 0, 0)
    ops.shuffle(make_empty(0, dtype=torch.int64), min(axis_size, 2**60), 0, 0, 0)
    with pytest.raises(ValueError, match=r"rows\.shape\[1\] must be at least 1, got 0"):
        ops.project_simplex(make_empty(axis_size, 0), make_empty(axis_size, 0))
    message = f"jacobians.shape[1] (the objective count) must be from 1 to 1024, got {axis_size}"
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.min_norm(make_empty(0, axis_size, 1), make_empty(0, axis_size))


@pytest.mark.parametrize("index", [-1, 3, 2**62])
def test_form_points_writes_within_bounds_for_out_of_range_index(ops, index):
    x, memory, indices = torch.ones(3), torch.zeros(4, 3), torch.full((2,), index)
    stencil = torch.full((2, 1), 7.0, dtype=torch.float64)
    ops.form_points(x, stencil, indices[:1], 0, memory[1:3])
    assert not memory[[0, 3]].any()
