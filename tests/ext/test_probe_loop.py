"""run_probe_loop: the native loop that evaluates a Python function at coordinate probes."""

import math
import re

import pytest
import torch
from helpers import are_identical

from szmod_ext import run_probe_loop


def make_zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


def make_arguments(**overrides):
    """Central probes of variables 0 and 3 of five, whose values are the five variables."""
    views = [torch.tensor([1.0, 2.0]), torch.tensor([3.0, 0.0, 4.0, 0.0, 5.0]).double()[::2]]
    return {
        "function": lambda: torch.cat(views),
        "parse": list,
        "reset": None,
        "increment_version": None,
        "views": views,
        "stencil": torch.tensor([[1.0, 4.0], [1.5, 4.5], [0.5, 3.5]], dtype=torch.float64),
        "indices": torch.tensor([0, 3]),
        "values": make_zeros(5, 5),
        "first_probe": 1,
        "stride": 1,
    } | overrides


def assert_rejected(arguments, message):
    original_views = [view.clone() for view in arguments["views"]]
    with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
        run_probe_loop(*arguments.values())
    assert are_identical(arguments["views"], original_views)


@pytest.mark.parametrize(("first_probe", "stride"), [(1, 1), (2, 2), (3, 2**63 - 1), (5, 1)])
def test_run_probe_loop_fills_selected_rows_and_restores_variables(first_probe, stride):
    arguments = make_arguments(first_probe=first_probe, stride=stride)
    run_probe_loop(*arguments.values())
    points = torch.arange(1.0, 6.0).double().repeat(5, 1)
    points[[1, 2, 3, 4], [0, 0, 3, 3]] = torch.tensor([1.5, 0.5, 4.5, 3.5]).double()
    expected, probes = make_zeros(5, 5), list(range(first_probe, 5, stride))
    expected[probes] = points[probes]
    assert are_identical(arguments["values"], expected)
    assert torch.cat(arguments["views"]).tolist() == [1, 2, 3, 4, 5]


def test_run_probe_loop_stops_after_nonfinite_row():
    results = iter([1.0, math.inf, 2.0, 3.0])
    arguments = make_arguments(function=lambda: next(results), values=make_zeros(5, 1))
    run_probe_loop(*arguments.values())
    assert arguments["values"].flatten().tolist() == [0, 1, math.inf, 0, 0]


INVALID_ARGUMENTS = [
    ("stencil", make_zeros(3, 2).float(), "stencil must be float64, got float32"),
    ("stencil", make_zeros(6), "stencil.ndim must be 2, got 1"),
    ("stencil", make_zeros(2, 3).T, "stencil must be contiguous, got a non-contiguous tensor"),
    ("stencil", make_zeros(1, 2), "stencil.shape[0] must be 2 or 3, got 1"),
    ("stencil", make_zeros(4, 2), "stencil.shape[0] must be 2 or 3, got 4"),
    ("values", make_zeros(5, 5).half(), "values must be float64, got float16"),
    ("values", make_zeros(5, 5, 1), "values.ndim must be 2, got 3"),
    ("values", make_zeros(5, 5).T, "values must be contiguous, got a non-contiguous tensor"),
    ("values", make_zeros(4, 5), "values.shape[0] must be 5, got 4"),
    ("first_probe", 0, "first_probe must be at least 1, got 0"),
    ("stride", 0, "stride must be at least 1, got 0"),
    ("indices", make_zeros(2), "indices must be int64, got float64"),
    ("indices", torch.tensor([[0, 3]]), "indices.ndim must be 1, got 2"),
    ("indices", torch.arange(4)[::2], "indices must be contiguous, got a non-contiguous tensor"),
    ("indices", torch.arange(3), "indices.shape[0] must be 2, got 3"),
    ("views", [make_zeros(2), torch.arange(3)], "views[1] must be floating point, got int64"),
]


@pytest.mark.parametrize(
    ("name", "value", "message"), INVALID_ARGUMENTS, ids=[case[2] for case in INVALID_ARGUMENTS]
)
def test_run_probe_loop_rejects_invalid_argument_before_evaluating(name, value, message):
    arguments = make_arguments(function=lambda: pytest.fail("evaluated"), **{name: value})
    assert_rejected(arguments, message)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 5], "the index in column 1 must be below the 5 elements of views, got 5"),
        ([-1, 3], "indices must be nonnegative and ascending, got -1 in column 0"),
        ([3, 0], "indices must be nonnegative and ascending, got 0 in column 1"),
    ],
)
def test_run_probe_loop_rejects_out_of_range_and_descending_indices(indices, message):
    assert_rejected(make_arguments(indices=torch.tensor(indices)), message)


def test_run_probe_loop_rejects_more_columns_than_variables_without_indices():
    arguments = make_arguments(indices=None, views=[make_zeros(1)])
    assert_rejected(arguments, "the index in column 1 must be below the 1 elements of views, got 1")


def test_run_probe_loop_rejects_wrong_length_from_parse():
    arguments = make_arguments(function=lambda: None, parse=lambda result: [1.0])
    assert_rejected(arguments, "parse must return 5 floats, got [1.0]")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", ["stencil", "values", "indices", "views[0]"])
def test_run_probe_loop_rejects_cuda_tensors(name):
    arguments = make_arguments()
    if name == "views[0]":
        arguments["views"] = [view.cuda(0) for view in arguments["views"]]
    else:
        arguments[name] = arguments[name].cuda(0)
    assert_rejected(arguments, f"{name} must be on cpu, got cuda:0")
