"""Generated CUDA code in each launch layout, against the uncompiled function."""

import pytest
import torch
from helpers import (
    assert_close,
    assert_compiled_equals_eager,
    assert_fused_equals_stepwise,
    count_runs,
    f64,
)

import szmod


def compute_chain_losses(x, z):
    y = x - z
    rosenbrock = (y[:, 1:] - y[:, :-1] ** 2).square().mean()
    return rosenbrock, (y * y - y.cos()).mean(), 1 - torch.exp(-((y + 0.1) ** 2).mean())


def make_layered_objective(size):
    """Reductions along both axes and in several phases, extremes, and loops within a probe."""
    matrix = torch.randn(size, 90, dtype=torch.float64) / size**0.5

    def fn(x, z):
        hidden = ((x + z.mean(0)) @ matrix.to(x)).tanh()
        scores = (z * x).softmax(1)
        return (hidden - hidden.mean()).square().sum(), scores.amax(1).sum(), (x / x.norm()).amin()

    return fn


def vectorize_objective(fn):
    return lambda points, z: torch.stack(torch.vmap(fn, (0, None))(points, z), dim=1)


@pytest.mark.parametrize(
    ("make_objective", "size"),
    [
        (lambda size: compute_chain_losses, 4),
        (make_layered_objective, 24),
        (make_layered_objective, 700),
    ],
)
def test_fused_minimize_matches_stepwise_in_each_layout(target, make_objective, size):
    fn = make_objective(size)
    data, compiled = torch.randn(9, size, dtype=torch.float64), szmod.compile(fn)
    for run_count in (1, 3, count_runs(target, 2 if size < 10 else 128)):
        x0 = torch.rand(run_count, size, dtype=torch.float64, device=target)
        options = {"data": data, "batch_size": 6, "central": run_count == 3, "steps": 2}
        assert_fused_equals_stepwise(compiled, vectorize_objective(fn), x0, **options)


def test_base_point_caches_all_of_partially_summed_node(target):
    """The first row of `sines` keeps its flat indices in a concatenation of the same size."""
    scales = f64([1], [3]).to(target)

    def fn(x):
        sines = (scales * x).sin()
        return torch.cat([sines[0], x]).square().sum(), (sines * x).sum()

    assert_compiled_equals_eager(fn, torch.randn(6, dtype=torch.float64, device=target))


def test_jacobian_is_correct_with_many_long_reduction_rows(target):
    weights = torch.randn(70, 4100, dtype=torch.float64, device=target) / 64
    x = torch.randn(4100, dtype=torch.float64, device=target)
    compiled = szmod.compile(lambda x: (weights @ x).square().sum())
    assert_close(szmod.jacobian(compiled, x, central=True)[0], 2 * weights @ x @ weights, 1e-7)
    assert "generated code" in compiled.explain()


@pytest.mark.parametrize(
    "call",
    [
        lambda fn, x: szmod.minimize(fn, x, data=x[None], lr=0.1),
        lambda fn, x: szmod.jacobian(fn, x),
    ],
    ids=["run", "sweep"],
)
def test_launch_uses_all_multiprocessors_for_one_large_run(
    emulated_toolchain, read_launches, monkeypatch, call
):
    monkeypatch.setenv("SZMOD_EMULATED_MULTIPROCESSORS", "132")
    monkeypatch.setenv("SZMOD_EMULATED_DRY_RUN", "1")
    compiled = szmod.compile(lambda x, z=0: compute_chain_losses(x[None], z))
    with pytest.raises(RuntimeError, match="dry run"):
        call(compiled, torch.ones(10**6, dtype=torch.float64))
    assert read_launches() == [(264, 256, 1)]
