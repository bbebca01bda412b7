"""Each launch layout of a GPU gives the same results, and is selected for the expected shapes."""

import pytest
import torch
from helpers import assert_close, assert_fused_equals_stepwise, count_runs

import szmod
from szmod.problems import Quadratic, Toy

RULES = [szmod.Balanced(), szmod.MoDo(0.01), szmod.MGDA()]


def make_quadratic(size):
    noise = torch.randn(size, size, dtype=torch.float64) / size
    return Quadratic(torch.eye(size) + noise, b1=(1, 2, 1.5))


def assert_fused_loop_matches_reference(problem, x0, **options):
    options |= {"data": torch.randn(9, x0.shape[1], dtype=torch.float64), "batch_size": 5}
    assert_fused_equals_stepwise(problem, lambda *a: problem(*a), x0, 1e-7, **options)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize(
    ("size", "threads_per_run"), [(3, 2), (10, 8), (31, 32), (70, 64), (200, 256), (300, 768)]
)
def test_run_quadratic_matches_stepwise_in_each_layout(device, size, threads_per_run, rule):
    run_count = max(2, count_runs(device, threads_per_run))
    x0 = torch.rand(run_count, size, dtype=torch.float64, device=device)
    options = {"central": True, "update": "adam"} if rule == RULES[0] else {}
    assert_fused_loop_matches_reference(
        make_quadratic(size), x0, weighting=rule, bounds=(0, 1), **options
    )


def test_run_toy_matches_stepwise_with_one_thread_per_run(device):
    assert_fused_loop_matches_reference(
        Toy(), torch.randn(count_runs(device, 1), 2, dtype=torch.float64, device=device)
    )


@pytest.mark.parametrize(("size", "run_count"), [(5, 40), (300, 2)])
def test_minimize_stops_all_runs_at_last_finite_step_of_diverging_run(device, size, run_count):
    x0 = torch.rand(run_count, size, device=device)
    x0[1] *= 1e12
    problem, options = make_quadratic(size), {"lr": 100.0, "runs": run_count, "seed": 0}
    with pytest.raises(szmod.NonFiniteError) as raised:
        szmod.minimize(problem, x0, **options)
    result = raised.value.result
    assert 0 < result.nit < 9
    with pytest.raises(szmod.NonFiniteError) as repeated:
        szmod.minimize(problem, x0, callback=lambda result: None, **options)
    assert result.x.isfinite().all() and torch.equal(result.x, repeated.value.result.x)


@pytest.mark.parametrize(
    ("size", "run_count", "expected"),
    [
        (2, 100_000, (1563, 64, 0)),  # a thread for each run
        (10, 4096, (1024, 64, 0)),  # half a warp
        (100, 4096, (2048, 64, 0)),  # a warp
        (500, 1000, (1000, 64, 0)),  # a block
        (1000, 8, (264, 256, 1)),  # 33 blocks
        (1000, 1, (125, 256, 1)),
    ],
)
def test_fused_loop_launches_expected_grid_on_h100(
    emulated_kernels, read_launches, monkeypatch, size, run_count, expected
):
    monkeypatch.setenv("SZMOD_EMULATED_MULTIPROCESSORS", "132")
    monkeypatch.setenv("SZMOD_EMULATED_DRY_RUN", "1")
    problem = Toy() if size == 2 else make_quadratic(size)
    x0 = torch.ones(run_count, size, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="dry run"):
        szmod.minimize(problem, x0, runs=run_count, lr=0.1)
    assert read_launches()[0] == expected


@pytest.mark.parametrize("shape", [(1600, 3), (200, 40), (5, 700), (2, 150_000)], ids=str)
def test_project_simplex_matches_sort_reference_in_each_layout(device, shape):
    rows = torch.randn(shape, dtype=torch.float64) / shape[1] ** 0.5
    means = (rows.sort(descending=True).values.cumsum(1) - 1) / torch.arange(1, shape[1] + 1)
    expected = (rows - means.amax(1, keepdim=True)).clamp(min=0)
    assert_close(szmod.project_simplex(rows.to(device)), expected, 1e-12)


@pytest.mark.parametrize(
    "shape", [(1600, 2, 3), (100, 8, 3), (2, 70, 50), (1, 45, 300), (1, 3, 9000)], ids=str
)
def test_min_norm_is_optimal_in_each_layout(device, shape):
    jacobians = torch.randn(shape, dtype=torch.float64) + torch.randn(shape[0], 1, shape[2]) / 4
    weights = szmod.min_norm(jacobians.to(device)).cpu()
    assert (weights >= 0).all()
    assert_close(weights.sum(1), torch.ones(shape[0]), 1e-14)
    # The optimality condition: dot(row, direction) >= dot(direction, direction) for each row.
    direction = (weights[:, :, None] * jacobians).sum(1, keepdim=True)
    assert ((jacobians - direction) * direction).sum(2).min() > -1e-9 * shape[2]
