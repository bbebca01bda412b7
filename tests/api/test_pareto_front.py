import itertools
import random

import numpy as np
import pytest
import torch
from known_fronts import (
    BOUNDS,
    FRACTIONS,
    QUADRATIC_FRONT,
    RecordingObjective,
    are_results_equal,
    compute_igd_plus,
    evaluate_noisy_quadratics,
    evaluate_quadratics,
)
from pymoo.core.problem import ElementwiseProblem, Problem
from pymoo.problems import get_problem
from pymoo.util.ref_dirs import get_reference_directions

import szmod
from szmod.metrics import igd_plus


def find_front(fn=evaluate_quadratics, **options):
    return szmod.pareto_front(fn, **{"bounds": BOUNDS, "max_evals": 2000, "seed": 0} | options)


@pytest.mark.parametrize("max_evals", [1, 7, 40, 123, 1500])
def test_front_rows_are_evaluations_within_max_evals_and_bounds(max_evals):
    low, high = np.array([0.1, -1, 0.3, 0]), np.array([0.7, 2, 0.3, 1e-3])
    front = find_front(
        fn := RecordingObjective(evaluate_quadratics),
        bounds=(low, high),
        max_evals=max_evals,
        n_points=20,
    )
    points = np.array(fn.points)
    assert front.success
    assert front.nfev == len(points) == max_evals
    assert ((low <= points) & (points <= high)).all()
    assert 1 <= len(front.X) <= 20
    assert all((points == x).all(1).any() for x in front.X)
    assert np.array_equal(front.F, [evaluate_quadratics(x) for x in front.X])
    assert not any((a <= b).all() for a, b in itertools.permutations(front.F, 2))


@pytest.mark.parametrize(("name", "max_igd"), [("zdt1", 0.003), ("zdt2", 0.003), ("zdt3", 0.002)])
def test_pareto_front_solves_zdt_problems(name, max_igd):
    problem = get_problem(name, n_var=50)
    front = szmod.pareto_front(problem, max_evals=6000, seed=0)
    assert igd_plus(front, problem.pareto_front()) < max_igd


@pytest.mark.parametrize(
    ("name", "objective_count", "max_igd"),
    [("dtlz2", 3, 0.03), ("dtlz4", 3, 0.1), ("dtlz2", 5, 0.12), ("dtlz2", 10, 0.35)],
)
def test_pareto_front_solves_many_objective_problems(name, objective_count, max_igd):
    problem = get_problem(name, n_var=25, n_obj=objective_count)
    rays = get_reference_directions(
        "das-dennis", objective_count, n_partitions=40 // objective_count
    )
    sphere = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    assert igd_plus(szmod.pareto_front(problem, max_evals=10_000, seed=0), sphere) < max_igd


def test_global_search_escapes_local_fronts():
    # Descent from a random point ends at about 60, as each variable has 21 local minima.
    problem = get_problem("zdt4", n_var=10)
    assert (
        igd_plus(szmod.pareto_front(problem, max_evals=10_000, seed=0), problem.pareto_front()) < 1
    )


def test_pareto_front_solves_piecewise_constant_problem():
    front = find_front(lambda x: evaluate_quadratics(np.round(4 * x) / 4), max_evals=4000)
    assert igd_plus(front, evaluate_quadratics(np.linspace(0, 1, 5)[:, None])) < 0.06


@pytest.mark.parametrize(("scales", "offset"), [(1, 0), ([1e-9, 1e9], 0), (1, [-1e4, 1e4])])
def test_pareto_front_is_invariant_to_scale_and_offset(scales, offset):
    variable_scales = np.geomspace(1e-6, 1e6, 6)
    bounds = BOUNDS[0] * variable_scales, BOUNDS[1] * variable_scales
    front = find_front(
        lambda x: evaluate_quadratics(x / variable_scales) * scales + offset, bounds=bounds
    )
    front.X[:] /= variable_scales
    assert compute_igd_plus(front) < 0.0025


def test_pareto_front_satisfies_nonlinear_constraint():
    def constraints(x):
        return [x @ x - 1, 0.6 - x[2]]

    front = find_front(
        lambda x: x[:2], constraints=constraints, bounds=(-2, np.full(20, 2)), max_evals=6000
    )
    assert np.array_equal(front.G, [constraints(x) for x in front.X])
    assert (front.G <= 0).all()
    angles = FRACTIONS * np.pi / 2
    assert igd_plus(front, -0.8 * np.column_stack([np.cos(angles), np.sin(angles)])) < 0.006


def test_pareto_front_satisfies_elementwise_pymoo_constraints():
    class ConstrainedProblem(ElementwiseProblem):
        def _evaluate(self, x, out):
            out["F"], out["G"] = evaluate_quadratics(x), x.mean() - 0.5

    front = find_front(
        ConstrainedProblem(n_var=3, n_obj=2, n_ieq_constr=1, xl=-1, xu=2), bounds=None
    )
    assert front.X.mean(1).max() <= 0.5
    assert np.allclose(front.F[[0, -1]], [[0, 1], [0.25, 0.25]], atol=0.02)


def test_pareto_front_reports_infeasible_problem():
    front = find_front(constraints=lambda x: 3 - x[0], max_evals=300)
    assert (front.success, front.X.shape, front.F.shape) == (False, (0, 6), (0, 2))
    assert front.status is szmod.Status.INFEASIBLE
    assert "least total violation was 1" in front.message


@pytest.mark.parametrize(
    "add_noise",
    [lambda f, rng: f + 1e-6 * rng.standard_normal(2),
     lambda f, rng: f + 1e-3 * rng.standard_normal(2),
     lambda f, rng: f.round(4),
     lambda f, rng: f.astype(np.float32)],
)  # fmt: skip
def test_pareto_front_tolerates_noise(add_noise):
    rng, bounds = np.random.default_rng(0), (np.full(40, -1.0), 2)
    assert (
        compute_igd_plus(
            find_front(
                lambda x: add_noise(evaluate_quadratics(x), rng), bounds=bounds, max_evals=4000
            )
        )
        < 0.004
    )


@pytest.mark.parametrize("failure", [np.nan, [np.nan, 1.0], [-np.inf, 0.0]])
def test_pareto_front_counts_and_tolerates_random_failures(failure):
    rng, failed = np.random.default_rng(0), []

    def fn(x):
        failed.append(not failed or rng.random() < 0.1)
        return failure if failed[-1] else evaluate_quadratics(x)

    front = find_front(fn)
    assert front.failures == sum(failed)
    assert compute_igd_plus(front) < 0.0025


def test_pareto_front_raises_if_every_evaluation_fails(tmp_path):
    with pytest.raises(szmod.NonFiniteError, match="all of the first 256 evaluations gave NaN"):
        find_front(lambda x: np.nan, checkpoint=tmp_path / "run")
    assert are_results_equal(find_front(checkpoint=tmp_path / "run"), find_front())


def test_pareto_front_preserves_tensor_shape_and_dtype():
    def fn(x):
        assert (x.shape, x.dtype) == ((2, 3), torch.float32)
        return x.square().mean(), (x - 1).square().mean()

    front = find_front(fn, bounds=(torch.full((2, 3), -1.1), 2))
    assert torch.equal(front.F.float(), torch.tensor([fn(x) for x in front.X]))
    assert igd_plus(evaluate_quadratics(front.X.flatten(1).numpy()), QUADRATIC_FRONT) < 0.0025


def test_front_of_fused_objective_matches_python_function():
    problem = szmod.problems.Quadratic(torch.eye(6).double(), (1, -1), (0, 0))
    fused, expected = (find_front(fn, max_evals=500) for fn in (problem, lambda x: problem(x)))
    assert np.allclose(fused.F, problem(fused.X))
    assert np.allclose(fused.F[[0, -1]], expected.F[[0, -1]], atol=1e-3)


def test_objective_may_mutate_its_argument_and_reuse_its_output():
    output = np.empty(2)

    def fn(x):
        output[:] = evaluate_quadratics(x)
        x *= 2
        return output

    assert are_results_equal(find_front(fn, max_evals=500), find_front(max_evals=500))
    assert are_results_equal(find_front(vectorized=True, max_evals=500), find_front(max_evals=500))


def test_pareto_front_seeds_and_restores_global_generators():
    def get_rng_states():
        return np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist()

    expected = find_front(evaluate_noisy_quadratics, max_evals=200)
    np.random.standard_normal()
    initial_states = get_rng_states()
    assert are_results_equal(find_front(evaluate_noisy_quadratics, max_evals=200), expected)
    assert get_rng_states() == initial_states


def test_pareto_front_restores_module_buffers():
    norm = torch.nn.BatchNorm1d(2)
    find_front(lambda x: norm(x.view(3, 2))[0], bounds=(torch.zeros(6), 1), max_evals=50)
    assert norm.num_batches_tracked == 0


def test_callback_stops_pareto_front_and_progress_shows_nfev(capsys):
    front = find_front(callback=lambda intermediate: len(intermediate.X) > 30, progress=True)
    assert (front.success, len(front.X) > 30, front.nfev < 2000) == (True, True, True)
    assert f"{front.nfev}/2000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "fn must be callable, got 3"),
        ({"fn": lambda x: x.sum()}, "needs 2 to 20 objectives, got 1"),
        ({"fn": lambda x: None}, "fn must return its losses"),
        ({"fn": lambda x: x[: 2 + (x[0] > 0)]}, "same number of losses"),
        (
            {"fn": lambda x: evaluate_quadratics(x).T, "vectorized": True},
            r"must return shape \(32, M\)",
        ),
        ({"bounds": None}, "bounds must be"),
        ({"bounds": (0, 1)}, "at least one an array"),
        ({"bounds": (np.zeros(3), None)}, "bounds must be finite"),
        ({"bounds": (np.zeros(100_001), 1)}, "1 to 100,000 variables"),
        ({"bounds": (np.zeros(100_000), 1), "n_points": 1000}, "too much memory"),
        ({"bounds": (np.zeros((10**5, 1)), np.ones(10**5))}, r"got shape \(100000, 100000\)"),
        ({"bounds": ((-5, 5), (-5, 5))}, "not a pair for each variable"),
        ({"max_evals": 1e4}, "max_evals must be an integer"),
        ({"n_points": 0}, "n_points must be at least 1"),
        ({"constraints": [abs]}, "constraints must be callable"),
        ({"constraints": lambda x: "no"}, "constraints must return"),
        ({"executor": 4}, "executor must be a concurrent.futures.Executor"),
        ({"smoothing": 1e-20}, "smoothing=1e-20 is below the resolution"),
        ({"fn": Problem(n_var=2, n_obj=2, n_eq_constr=1, xl=0, xu=1)}, "only inequality"),
        ({"fn": Problem(n_var=2, n_obj=2, xl=0, xu=1, vtype=int)}, "only real variables"),
    ],
)
def test_pareto_front_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_front(**options)
