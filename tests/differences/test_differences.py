"""Jacobians are accurate with the default step sizes, through every interface."""

import itertools

import numpy as np
import pytest
import torch
from helpers import JACOBIAN_INTERFACES, assert_close, f64

import szmod


@pytest.fixture(params=JACOBIAN_INTERFACES)
def compute_jacobian(request):
    return JACOBIAN_INTERFACES[request.param]


def evaluate_parabolas(x):
    return x.square().sum(), (x - 1).square().sum()


@pytest.mark.parametrize("central", [False, True])
@pytest.mark.parametrize(("dtype", "max_error"), [(torch.float32, 1e-2), (torch.float64, 1e-6)])
def test_jacobian_matches_autograd(device, dtype, max_error, central):
    matrix, x = (
        torch.randn(3, 35, dtype=dtype, device=device),
        torch.randn(5, 7, dtype=dtype, device=device),
    )

    def fn(x):
        return (matrix @ x.flatten().sin()).tanh() + x.square().mean()

    expected = torch.autograd.functional.jacobian(fn, x)
    assert (szmod.jacobian(fn, x, central=central) - expected).norm() < max_error * expected.norm()


def test_jacobian_raises_on_step_underflow(compute_jacobian):
    with pytest.raises(
        ValueError, match=r"smoothing=1e-08 is below the resolution of torch\.float32"
    ):
        compute_jacobian(evaluate_parabolas, torch.tensor([3.0]), smoothing=1e-8)


def test_jacobian_raises_on_step_underflow_in_cast():
    with pytest.raises(
        ValueError, match=r"smoothing=0.0001 is below the resolution of torch\.bfloat16"
    ):
        szmod.jacobian(lambda x: x.bfloat16().float().sum(), torch.ones(2), smoothing=1e-4)


@pytest.mark.parametrize("fn", [szmod.problems.Toy(), lambda x: x])
@pytest.mark.parametrize("directions", [None, szmod.Random(), szmod.Coordinates(block=1)])
def test_minimize_raises_on_step_underflow(fn, directions):
    with pytest.raises(ValueError, match=r"smoothing=1e-08 .*float32"):
        szmod.minimize(fn, torch.full((2,), 3.0), lr=0.1, smoothing=1e-8, directions=directions)


def test_jacobian_is_accurate_for_huge_variables(compute_jacobian):
    assert_close(compute_jacobian(evaluate_parabolas, torch.tensor([1e6])), [[2e6], [2e6]], 0, 0.01)


def test_jacobian_is_accurate_for_tiny_scale_variables(compute_jacobian):
    actual = compute_jacobian(
        lambda x: ((1e6 * x).square().sum(), 0 * x.sum() + 1), torch.tensor([1e-6, -2e-6])
    )
    assert_close(actual, [[2e6, -4e6], [0, 0]], 0, 0.02)


def test_jacobian_is_accurate_for_unit_scale_variables_near_zero(compute_jacobian):
    assert_close(
        compute_jacobian(lambda x: evaluate_parabolas(x + 3), torch.tensor([1e-9])),
        [[6], [4]],
        0,
        0.01,
    )


def test_step_sizes_grow_with_initially_tiny_variables():
    def fn(x):
        return x.square().sum() / 2 - x[0] - x[0] * x[1] / 2

    result = szmod.minimize(fn, torch.tensor([1e-9, 0]), lr=0.5, steps=100)
    assert_close(result.x, [4 / 3, 2 / 3], 0.01)


def test_narrow_bounds_scale_step_size(compute_jacobian):
    actual = compute_jacobian(
        lambda x: evaluate_parabolas(1e6 * x + 3), torch.zeros(1), bounds=(0, 1e-6)
    )
    assert_close(actual, [[6e6], [4e6]], 0, 0.01)


def test_jacobian_detects_float32_inside_float64_objective(compute_jacobian):
    def cast_through_python(x):
        return [f64(float(loss))[0] for loss in evaluate_parabolas(torch.tensor(x.tolist()))]

    for fn in (
        cast_through_python,
        lambda x: [loss.double() for loss in evaluate_parabolas(x.float())],
    ):
        assert_close(compute_jacobian(fn, f64(0.3, 3)), [[0.6, 6], [-1.4, 4]], 0.01)


@pytest.mark.parametrize("central", [False, True])
def test_probes_stay_within_bounds(compute_jacobian, central):
    def fn(x):
        assert 0 <= x <= 2
        return ((2 - x) ** 1.5 + x).sum(), x.square().sum()

    assert_close(compute_jacobian(fn, f64(2), bounds=(0, 2), central=central), [[1], [4]], 0.01)


def test_minimize_respects_unrepresentable_bounds():
    def fn(x):
        assert ((x.double() >= 0.1) & (x.double() <= 0.3)).all()
        return x[0] - x[1]

    result = szmod.minimize(fn, torch.tensor([0.3, 0.1]), lr=0.1, bounds=(0.1, 0.3), steps=5)
    assert_close(result.x, [0.1, 0.3], 1e-7)


@pytest.mark.parametrize("central", [False, True])
def test_variable_with_equal_bounds_is_never_perturbed(compute_jacobian, central):
    options = {"bounds": ([-9, 3], [9, 3]), "central": central}

    def fn(x):
        assert x[1] == 3
        return x[0] ** 2 + x[1], x[0] * x[1]

    assert_close(compute_jacobian(fn, f64(1, 3), **options), [[2, 0], [3, 0]], 1e-6)
    assert (
        szmod.minimize(fn, f64(1, 3), lr=0.1, steps=3, directions=szmod.Random(), **options).x[1]
        == 3
    )


def test_objective_may_mutate_its_argument(compute_jacobian):
    def fn(x):
        x *= 2
        return x.sum(), x[0]

    x = f64(1, 3)
    assert_close(compute_jacobian(fn, x), [[2, 2], [2, 0]], 1e-6)
    assert x.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("is_nan", "message"),
    [(lambda x: x[0] == 1, "objective 1 is nan at x itself"),
     (lambda x: x[2] > 3, r"objective 1 is nan at a probe along coordinate 2")],
)  # fmt: skip
def test_jacobian_names_non_finite_objective_and_probe(compute_jacobian, is_nan, message):
    with pytest.raises(szmod.NonFiniteError, match=message):
        compute_jacobian(lambda x: (x.sum(), torch.where(is_nan(x), torch.nan, x[0])), f64(1, 2, 3))


def test_numpy_function_may_retain_or_mutate_its_argument():
    retained, call_counter = [], itertools.count()

    def fn(x):
        assert x.shape == (2, 3) and x.dtype == np.float64 and x.flags.writeable
        value, case = (x * x).sum(), next(call_counter) % 5
        if case == 0:
            retained.append((x[1], x[1].copy()))
        elif case == 1:
            x.resize(6, refcheck=False)
        elif case == 2:
            x.flags.writeable = False
        else:
            x[:] = np.nan
        return value

    x = np.arange(6.0).reshape(2, 3)
    assert_close(szmod.jacobian(fn, x, central=True)[0], 2 * x, 1e-6)
    assert all(np.array_equal(view, copy) for view, copy in retained)


@pytest.mark.parametrize("interface", ["jacobian", "optimizer"])
def test_jacobian_resolves_negative_view_of_loss(interface):
    assert_close(
        JACOBIAN_INTERFACES[interface](lambda x: [(1j * x.sum()).conj().imag], f64(1, 2)),
        [[-1, -1]],
        1e-6,
    )
