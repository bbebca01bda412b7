"""The reported `smoothing` is the distance by which recorded probes moved each variable."""

import numpy as np
import pytest
import torch
from helpers import assert_close, f64
from known_fronts import RecordingObjective, evaluate_quadratics

import szmod

X0 = np.array([[3.0, -0.01, 0.5], [200.0, 0.0, -7.0]])
# The first variable is at its upper bound, and the third has a narrow range.
BOUNDS = np.array([[0, -1, 0.5], [-900, -1, -9]]), np.array([[3, 1, 0.5001], [900, 1, 9]])
FIXED_BOUNDS = np.array([[0, -1, 0.5], [-900, -1, -9]]), np.array([[3, 1, 0.5], [900, 1, 9]])
OPTIONS = {
    "default": {},
    "central": {"central": True},
    "explicit": {"smoothing": 1e-3},
    "bounds": {"bounds": BOUNDS},
    "fixed variable": {"bounds": FIXED_BOUNDS},
    "explicit, fixed variable": {"bounds": FIXED_BOUNDS, "smoothing": 1e-3},
    "explicit, narrow bounds": {"bounds": BOUNDS, "smoothing": 1e-3},
}


def evaluate_matrix(x):
    return evaluate_quadratics(x.reshape(-1))


def measure_coordinate_distances(points, base):
    """For each variable, the distance of the last probe of `base` that moved only it, or 0."""
    distances = np.zeros(base.size)
    for point in points:
        if np.count_nonzero(offset := np.abs(point - base).ravel()) == 1:
            index = offset.argmax()
            # At a bound, a central difference probes one side at one and at two step sizes.
            if not np.isclose(offset[index], 2 * distances[index], rtol=1e-3, atol=0):
                distances[index] = offset[index]
    return distances.reshape(base.shape)


def assert_distances_equal(actual, expected):
    # The tolerance covers the rounding of x + smoothing.
    assert_close(actual, expected, 0, 1e-6)


def record_next_sweeps(x0, step_count, extra_step_count=1, **options):
    """The result of `step_count` steps, and the points of a longer run after those steps."""
    options = {"lr": 0.01, "seed": 0} | options
    result = szmod.minimize(evaluate_matrix, x0, steps=step_count, **options)
    fn = RecordingObjective(evaluate_matrix)
    szmod.minimize(fn, x0, steps=step_count + extra_step_count, **options)
    run_count = options.get("runs", 1)
    # Each run ends with one evaluation of its final x.
    return result, np.array(fn.points[result.nfev - run_count : -run_count])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", OPTIONS)
def test_smoothing_with_lr_equals_probe_distances(case, dtype):
    result, points = record_next_sweeps(X0.astype(dtype), 3, **OPTIONS[case])
    assert isinstance(result.smoothing, np.ndarray)
    # A central difference evaluates the backward probe last, and it rounds differently.
    rtol = 1e-4 if case == "central" else 1e-6
    assert_close(result.smoothing, measure_coordinate_distances(points, result.x), 0, rtol)


def test_smoothing_of_coordinate_blocks_covers_every_variable():
    result, points = record_next_sweeps(X0, 3, 3, lr=0, directions=szmod.Coordinates(block=2))
    assert_distances_equal(result.smoothing, measure_coordinate_distances(points, X0))


@pytest.mark.parametrize("case", ["default", "central", "explicit"])
def test_smoothing_of_random_directions_equals_probe_distances(case):
    result, points = record_next_sweeps(X0, 3, directions=szmod.Random(4), **OPTIONS[case])
    assert np.array_equal(points[0], result.x)
    assert len(points) == (9 if case == "central" else 5)
    for point in points[1:]:
        assert_distances_equal(result.smoothing, np.abs(point - result.x))


@pytest.mark.parametrize("case", ["bounds", "fixed variable", "explicit, narrow bounds"])
def test_smoothing_of_random_directions_is_largest_probe_distance_within_bounds(case):
    result, points = record_next_sweeps(X0, 3, directions=szmod.Random(32), **OPTIONS[case])
    assert_distances_equal(result.smoothing, np.abs(points - result.x).max(0))


def test_smoothing_with_lr_has_row_for_each_run():
    result, points = record_next_sweeps(np.stack([X0, 1e-3 * X0 + 0.02]), 3, runs=2)
    expected = [measure_coordinate_distances(points, x) for x in result.x]
    assert_distances_equal(result.smoothing, np.array(expected))


@pytest.mark.parametrize("case", OPTIONS)
def test_fused_smoothing_equals_stepwise_smoothing(case):
    problem, x0 = szmod.problems.Quadratic.random(6), torch.tensor(X0).view(1, 6).repeat(2, 1)
    x0[1, [0, 3, 5]] *= 1e-4
    options = {"lr": 0.01, "steps": 3, "runs": 2, "seed": 0} | OPTIONS[case]
    if "bounds" in options:
        options["bounds"] = tuple(side.ravel() for side in options["bounds"])
    fused, stepwise = (szmod.minimize(fn, x0, **options) for fn in (problem, lambda x: problem(x)))
    assert (fused.backend, stepwise.backend) == (szmod.Backend.FUSED, szmod.Backend.SEQUENTIAL)
    assert (fused.smoothing.shape, fused.smoothing.dtype) == (x0.shape, x0.dtype)
    assert_close(fused.smoothing, stepwise.smoothing, 0, 1e-5)


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: lambda x: fn(x)], ids=["fused", "step"])
def test_smoothing_of_resumed_run_equals_uninterrupted(wrap, tmp_path):
    fn, options = wrap(szmod.problems.Quadratic.random(3)), {"lr": 0.1, "seed": 0}
    _, actual, expected = (
        szmod.minimize(fn, f64(1, 2, 30), steps=steps, checkpoint=tmp_path / name, **options)
        for steps, name in ((2, "resumed"), (3, "resumed"), (3, "uninterrupted"))
    )
    assert_distances_equal(actual.smoothing, expected.smoothing)


@pytest.mark.parametrize("case", OPTIONS)
def test_smoothing_without_lr_equals_probe_distances(case):
    result = szmod.minimize(fn := RecordingObjective(evaluate_matrix), X0, seed=0, **OPTIONS[case])
    assert result.status is szmod.Status.CONVERGED
    assert_distances_equal(result.smoothing, measure_coordinate_distances(fn.points, result.x))


def test_smoothing_without_lr_has_row_for_each_run():
    fn = RecordingObjective(evaluate_matrix)
    result = szmod.minimize(fn, np.stack([X0, 1 - X0]), runs=2, seed=0)
    expected = [measure_coordinate_distances(fn.points, x) for x in result.x]
    assert_distances_equal(result.smoothing, np.array(expected))


def test_front_smoothing_is_clipped_to_narrow_bounds():
    options = OPTIONS["explicit, narrow bounds"]
    front = szmod.pareto_front(evaluate_matrix, max_evals=300, seed=0, **options)
    assert_distances_equal(front.smoothing, np.minimum(1e-3, BOUNDS[1] - BOUNDS[0]))


@pytest.mark.parametrize("case", ["bounds", "fixed variable", "explicit, fixed variable"])
def test_front_smoothing_equals_probe_distances(case):
    fn = RecordingObjective(evaluate_matrix)
    front = szmod.pareto_front(fn, max_evals=300, seed=0, **OPTIONS[case])
    assert front.smoothing.shape == X0.shape
    # The base point of the last sweep is not reported, so every evaluated point is a candidate.
    points = np.array(fn.points)
    errors = (
        np.abs(measure_coordinate_distances(points, base) - front.smoothing) for base in points
    )
    assert any((error <= 1e-4 * front.smoothing).all() for error in errors)


@pytest.mark.parametrize("directions", [None, szmod.Random(4)], ids=repr)
def test_optimizer_smoothing_maps_parameters_to_probe_distances(directions):
    matrix, vector, scalar = torch.tensor(X0).T, f64(1, 2), f64(5)[0]
    frozen, points = torch.nn.Parameter(f64(1), requires_grad=False), []
    groups = [{"params": [matrix, frozen, scalar]}, {"params": [vector], "smoothing": 1e-3}]
    optimizer = szmod.SZMOD(groups, 0.01, directions=directions, seed=0)
    assert optimizer.smoothing == {}

    def closure():
        points.append(torch.cat([matrix.flatten(), scalar.view(1), vector]).numpy())
        return evaluate_quadratics(points[-1])

    optimizer.step(closure)
    smoothing = optimizer.smoothing
    assert [id(parameter) for parameter in smoothing] == [id(matrix), id(scalar), id(vector)]
    assert all(distances.shape == parameter.shape for parameter, distances in smoothing.items())
    points.clear()
    optimizer.step(closure)
    actual = torch.cat([distances.flatten() for distances in smoothing.values()])
    assert_distances_equal(actual, np.abs(np.array(points) - points[0]).max(0))


def test_optimizer_smoothing_respects_bounds():
    x, points = torch.tensor(X0), []
    optimizer = szmod.SZMOD([x], 0.0, bounds=FIXED_BOUNDS, smoothing=1e-3)
    optimizer.step(lambda: points.append(x.numpy().copy()) or evaluate_matrix(points[-1]))
    assert_distances_equal(optimizer.smoothing[x], measure_coordinate_distances(points, X0))
