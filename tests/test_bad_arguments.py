"""Passes invalid values for each public argument: the call succeeds, or the error names it."""

import math
import re

import numpy as np
import pytest
import torch

import szmod
from szmod import problems, schedules

HUGE_SIZE = 2**40
INVALID_VALUES = [
    *(None, "ab", object(), [], [[1], [1, 2]], range(HUGE_SIZE), True, 1j),
    *(-1, 0, 2.5, math.nan, math.inf, 1e-320, 10**400),
    *(torch.zeros(0), torch.zeros(2, 0), torch.full((2,), math.nan), torch.ones(3, 2, 2)),
    *(torch.ones(2).to(dtype) for dtype in (torch.bool, torch.complex64, torch.float8_e5m2)),
    *(torch.ones(2, device="meta"), torch.ones((), device="meta"), torch.ones(2).to_sparse()),
    *(torch.ones(1).expand(HUGE_SIZE), np.broadcast_to(1.0, HUGE_SIZE), np.array(["a", "b"])),
    torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
]


def compute_losses(x, z=None):
    return (x * x).reshape(-1)[0], (x - 1).reshape(-1)[0]


def run_optimizer_step(closure, samples, **options):
    szmod.SZMOD(**{"params": [torch.ones(2)]} | options).step(closure, samples)


def make_minimize_call(option_type, name):
    return lambda **arguments: szmod.minimize(
        compute_losses, [1.0], lr=0.1, steps=2, **{name: option_type(**arguments)}
    )


def make_none_arguments(names):
    return dict.fromkeys(names.split())


PROBE_ARGUMENTS = make_none_arguments("smoothing bounds") | {"central": False}
STEP_ARGUMENTS = (
    PROBE_ARGUMENTS
    | make_none_arguments("weighting directions weight_directions seed")
    | {"lr": 0.1, "update": "sgd"}
)
FUNCTION_ARGUMENTS = {"fn": compute_losses, "vectorized": False, "executor": None}
MINIMIZE_ARGUMENTS = (
    STEP_ARGUMENTS
    | FUNCTION_ARGUMENTS
    | make_none_arguments("max_evals callback progress runs preference")
)
MINIMIZE_ARGUMENTS |= {"x0": torch.ones(2), "data": torch.ones(5, 2), "batch_size": 1, "steps": 2}
OPTIMIZER_ARGUMENTS = (
    STEP_ARGUMENTS
    | make_none_arguments("samples process_group")
    | {"closure": lambda: 1.0, "split": "data"}
)
VALID_CALLS = {
    "minimize": (szmod.minimize, MINIMIZE_ARGUMENTS),
    "minimize, fused": (szmod.minimize, MINIMIZE_ARGUMENTS | {"fn": problems.Toy()}),
    "SZMOD": (run_optimizer_step, OPTIMIZER_ARGUMENTS),
    "params": (
        lambda params: szmod.SZMOD(params, 1).step(lambda: 1.0),
        make_none_arguments("params"),
    ),
    "parameter": (
        lambda params: szmod.SZMOD([params], 1).step(lambda: 1.0),
        make_none_arguments("params"),
    ),
    "lower bound": (
        lambda bounds: szmod.jacobian(compute_losses, [1.0], bounds=(bounds, None)),
        make_none_arguments("bounds"),
    ),
    "lr schedule": (
        lambda lr: szmod.minimize(compute_losses, [1.0], lr=lambda _: lr, steps=1),
        make_none_arguments("lr"),
    ),
    "losses": (lambda fn: szmod.jacobian(lambda _: fn, [1.0]), make_none_arguments("fn")),
    "loss matrix": (
        lambda fn: szmod.jacobian(lambda _: fn, [1.0], vectorized=True),
        make_none_arguments("fn"),
    ),
    "jacobian": (szmod.jacobian, PROBE_ARGUMENTS | FUNCTION_ARGUMENTS | {"x": torch.ones(2)}),
    "project_simplex": (szmod.project_simplex, make_none_arguments("v")),
    "min_norm": (szmod.min_norm, make_none_arguments("jacobian")),
    "compile": (szmod.compile, make_none_arguments("fn")),
    "CppObjective": (szmod.CppObjective, {"source": "", "objectives": 2, "constants": ()}),
    "Balanced": (make_minimize_call(szmod.Balanced, "weighting"), {"lr": 0.1, "initial": None}),
    "MoCo": (make_minimize_call(szmod.MoCo, "weighting"), {"lr": 0.1, "momentum": 0.5, "rho": 0}),
    "Static": (make_minimize_call(szmod.Static, "weighting"), make_none_arguments("weights")),
    "Coordinates": (
        make_minimize_call(szmod.Coordinates, "directions"),
        make_none_arguments("block"),
    ),
    "Random": (make_minimize_call(szmod.Random, "directions"), make_none_arguments("count")),
    "Quadratic": (problems.Quadratic, {"A": torch.eye(2), "b1": (1, 2), "b2": (1, 2)}),
    "Quadratic.random": (problems.Quadratic.random, {"size": 2, "seed": 0}),
    "Toy": (problems.Toy, make_none_arguments("variant")),
    "Toy.__call__": (problems.Toy(), {"x": np.ones(2), "z": None}),
    "Power": (schedules.Power, {"initial": 1, "decay": 1}),
    "conflict_avoidance": (schedules.conflict_avoidance, make_none_arguments("steps")),
    "non_convex": (schedules.non_convex, make_none_arguments("samples")),
    "strongly_convex": (schedules.strongly_convex, {"samples": 1, "variables": 1}),
    "Result.load": (szmod.Result.load, make_none_arguments("path")),
}
# Regular expressions for arguments that error messages may name differently.
NAME_PATTERNS = {"params": "param", "fn": "(fn|objective)", "path": "(path|'ab')", "x0": "x0?"}


@pytest.mark.parametrize("case", VALID_CALLS)
def test_errors_name_invalid_argument(case):
    function, arguments = VALID_CALLS[case]
    unclear_errors, error_count = [], 0
    for name in arguments:
        for index, value in enumerate(INVALID_VALUES):
            try:
                function(**arguments | {name: value})
            except Exception as error:
                error_count += 1
                has_expected_type = isinstance(error, TypeError | ValueError | FileNotFoundError)
                if not has_expected_type or not re.search(
                    rf"(^|\W){NAME_PATTERNS.get(name, name)}", str(error)
                ):
                    unclear_errors.append(f"{name}=INVALID_VALUES[{index}]: {error!r:.100}")
    assert unclear_errors == []
    assert error_count >= 10 * len(arguments)


@pytest.mark.parametrize("vectorized", [False, True])
def test_jacobian_treats_masked_value_as_nan(vectorized):
    with pytest.raises(szmod.NonFiniteError, match="objective 1 is nan at a probe"):
        szmod.jacobian(lambda x: np.ma.sqrt(-x), [-1.0, 0.0], smoothing=0.1, vectorized=vectorized)


def test_minimize_rejects_scipy_style_bounds():
    pairs = [(0.5, 2), (2.5, 4)]
    with pytest.raises(ValueError, match="SciPy"):
        szmod.minimize(np.sum, [1.0, 3], lr=1.0, bounds=pairs)
    bounds = tuple(zip(*pairs, strict=True))
    assert szmod.minimize(np.sum, [1.0, 3], lr=1.0, bounds=bounds).x.tolist() == [0.5, 2.5]
