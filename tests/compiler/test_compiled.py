"""szmod.compile through minimize and jacobian: no stale results, and errors that name the line."""

import ctypes
import pickle

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close, assert_compiled_equals_eager, f64

import szmod


def compute_chain_losses(x, z=0.0):
    y = x - z
    rosenbrock = (100 * (y[..., 1:] - y[..., :-1] ** 2) ** 2 + (1 - y[..., :-1]) ** 2).mean()
    rastrigin = (y * y - 10 * torch.cos(2 * torch.pi * y)).mean()
    return rosenbrock / 1000, rastrigin / 10, 1 - torch.exp(-((y + 0.1) ** 2).mean())


def assert_minimize_matches_reference(fn, x, backend="fused", compiled=None, **options):
    options = {"lr": 0.05, "steps": 8, "seed": 3, "smoothing": 1e-3} | options
    actual, expected = (
        szmod.minimize(f, x, **options) for f in (compiled or szmod.compile(fn), fn)
    )
    assert ("fused" in actual.message) == (backend == "fused")
    for name in ("x", "fun", "weights"):
        assert_close(getattr(actual, name), getattr(expected, name))
    assert_close(actual.history.fun, expected.history.fun)


@pytest.mark.parametrize("central", [False, True])
def test_fused_minimize_matches_uncompiled(target, central):
    x, data = torch.rand(2, 11, dtype=torch.float64), torch.randn(9, 11, dtype=torch.float64)
    options = {"runs": 2, "batch_size": 3, "central": central, "bounds": (0, 1)}
    assert_minimize_matches_reference(
        compute_chain_losses, x.to(target), data=data.to(target), **options
    )


def test_fused_minimize_supports_matrix_variables_and_integer_data():
    matrix = torch.randn(6, 6, dtype=torch.float64)

    def fn(x, z):
        return x.flatten() @ matrix @ x.flatten(), x.flatten()[z].sin().mean()

    assert_minimize_matches_reference(
        fn, torch.randn(2, 3, dtype=torch.float64), data=torch.randint(6, (20, 2, 2)), batch_size=4
    )


def test_fused_minimize_returns_numpy_for_numpy_input():
    result = szmod.minimize(
        szmod.compile(compute_chain_losses), np.linspace(0, 1, 11), lr=0.05, steps=5
    )
    expected = szmod.minimize(
        compute_chain_losses, torch.linspace(0, 1, 11, dtype=torch.float64), lr=0.05, steps=5
    )
    assert isinstance(result.x, np.ndarray) and "fused" in result.message
    assert_close(result.x, expected.x, 1e-7)


def test_compile_supports_vectorized_objectives():
    compiled = szmod.compile(lambda x: (x.square().sum(1), (x - 1).square().sum(1)))
    assert_close(szmod.jacobian(compiled, f64(1, 2), vectorized=True), [[2, 4], [0, 2]], 1e-6)
    assert szmod.minimize(compiled, np.array([3.0, -1.0]), vectorized=True).success
    front = szmod.pareto_front(
        compiled, bounds=(np.zeros(2), np.ones(2)), max_evals=300, vectorized=True
    )
    assert_close(front.F[:, 0], np.square(front.X).sum(1))


def test_minimize_uses_captured_values_changed_by_callback():
    center, results = [0.0], []

    def fn(x):
        return (x - center[0]).square().sum()

    def shift_center(result):
        center[0] += 0.1

    for objective in (szmod.compile(fn), fn):
        center[0] = 0.0
        results.append(
            szmod.minimize(objective, f64(1, 2), lr=0.1, steps=5, callback=shift_center).x
        )
    assert_close(*results, 1e-7)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, z: (x * z.mean(0) * torch.rand(3)).sum(),
        lambda x, z: (x * z.mean(0) * torch.from_numpy(np.random.rand(3))).sum(),
        lambda x, z: (x * (z.mean(0) if z.sum() > 0 else z[0])).sum(),
        lambda x, z: (x * z.median(0).values).sum(),
    ],
)
def test_minimize_runs_stepwise_if_each_batch_needs_python(fn):
    assert_minimize_matches_reference(
        fn, f64(1, 2, 3), "stepwise", data=torch.randn(9, 3, dtype=torch.float64), batch_size=3
    )


def test_jacobian_uses_current_captured_values_shapes_and_dtypes():
    captured = {"scale": 2.0, "center": f64(1.0)}
    compiled = szmod.compile(
        lambda x: captured["scale"] * (x - captured["center"].to(x)).square().sum()
    )

    def check_jacobian(x):
        expected = 2 * captured["scale"] * (x - captured["center"])
        assert_close(szmod.jacobian(compiled, x, central=True)[0], expected, 1e-3)

    check_jacobian(f64(1, 2, 3))
    captured["scale"] = 3.5
    check_jacobian(f64(1, 2, 3))
    captured["center"].numpy()[0] = 7
    check_jacobian(f64(1, 2, 3))
    check_jacobian(torch.ones(4))


def test_minimize_derives_step_size_from_internal_casts():
    compiled = szmod.compile(lambda x: x.float().square().sum().double())
    for _ in range(2):
        assert_close(szmod.minimize(compiled, f64(1, 2), lr=0.1, steps=1).x, [0.8, 1.6], 1e-3)


def test_jacobian_is_accurate_for_long_float32_sums(target):
    def fn(x):
        mean_square = x.square().mean()
        return (
            mean_square.neg().exp(),
            x.norm(),
            x.sum() / mean_square,
            (mean_square - 0.1).relu(),
            x.logsumexp(0),
        )

    x = torch.rand(20_000, device=target)
    actual = szmod.jacobian(szmod.compile(fn), x)
    exact = torch.stack(torch.autograd.functional.jacobian(fn, x.double()))
    assert ((actual - exact).norm(dim=1) < 0.01 * exact.norm(dim=1)).all()


def test_jacobian_is_finite_with_infinite_intermediate_term():
    offsets = f64(torch.inf, 0, 0)
    assert_compiled_equals_eager(lambda x: (1 / (x + offsets).exp().sum(), x.sum()), f64(1, 2, 3))


def test_non_finite_error_names_objective_and_coordinate():
    with pytest.raises(szmod.NonFiniteError, match=r"objective 0 is nan .* coordinate 1"):
        szmod.jacobian(szmod.compile(lambda x: (2 - x).sqrt().sum()), f64(1, 2))


def test_jacobian_is_exact_for_integers_beyond_float32():
    keys = torch.tensor([2**24, 2**24 + 1])
    assert_compiled_equals_eager(
        lambda x: x.sum() * (keys[x.argmax()] - 2**24), torch.tensor([1, 0.9]), tolerance=1e-5
    )


call_counter = iter(range(10**6))


def read_first_element(x):
    """Reads memory as a C extension would."""
    return ctypes.c_double.from_address(x.untyped_storage().data_ptr()).value


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x.sum() if x[0] > 0 else -x.sum(), "data-dependent control flow"),
        (lambda x: x.sum() * x[0].item(), "data-dependent control flow"),
        (lambda x: np.sin(x).sum(), "reading a tensor outside torch"),
        (lambda x: sum(x.tolist()), "reading a tensor outside torch"),
        (lambda x: torch.tensor([x[0], x[1]]), "conversion to Python scalars"),
        (lambda x: print(x) or x.sum(), "printing a tensor"),
        (lambda x: x[x > 1].sum(), "data-dependent shape"),
        (lambda x: torch.bernoulli(x.sigmoid()).sum(), "data-dependent random distribution"),
        (lambda x: torch.add(x, 1, out=x.new_empty(0)).sum(), "mutation of arguments"),
        (lambda x: x.sum() * next(call_counter), "two traces of fn differ at mul"),
        (lambda x: x.sum() * read_first_element(x), "reads parameters outside torch ops"),
    ],
)
def test_compile_error_names_untraceable_line(fn, cause):
    line = f"test_compiled.py:{fn.__code__.co_firstlineno}: "
    for entry_point in (szmod.jacobian, lambda f, x: szmod.minimize(f, x, lr=0.1)):
        with pytest.raises(szmod.CompileError, match=cause) as caught:
            entry_point(szmod.compile(fn), f64(1, 2))
        assert line in str(caught.value)


def test_step_rejects_untracked_aliases_and_preserves_parameters():
    weight = f64(1, 2)
    array, view = weight.numpy(), weight[1:]
    for closure in (lambda: weight.sum() * float(array[0]), lambda: weight.sum() * view.sum()):
        with pytest.raises(szmod.CompileError, match=r"test_compiled\.py"):
            szmod.SZMOD([weight], 0.1).step(szmod.compile(closure))
        assert are_identical(weight, f64(1, 2))


def test_compile_returns_picklable_callable_and_is_idempotent():
    compiled, x = szmod.compile(compute_chain_losses), torch.rand(4)
    assert are_identical(pickle.loads(pickle.dumps(compiled))(x), compute_chain_losses(x))
    assert szmod.compile(compiled) is compiled and "not compiled yet" in compiled.explain()
    with pytest.raises(TypeError, match="fn must be callable, got 3"):
        szmod.compile(3)
