import pytest
import torch
from helpers import assert_close, f64, make_quadratic_objectives

import szmod

RULES = [szmod.Balanced(), szmod.MoDo(0.01), szmod.MoCo(0.01), szmod.MGDA(), szmod.Static([1, 2])]
DIRECTIONS = [szmod.Coordinates(), szmod.Coordinates(block=3), szmod.Random(8), szmod.Autograd()]
CENTERS = f64([1, 0, 0, 2, 0], [0, 1, 1, 0, 0])


def compute_pareto_distance(x):
    direction = CENTERS[1] - CENTERS[0]
    fraction = ((x.cpu() - CENTERS[0]) @ direction / direction.square().sum()).clamp(0, 1)
    return (x.cpu() - CENTERS[0] - fraction * direction).norm()


@pytest.mark.parametrize("step_kind", ["one sweep", "three samples", "weight directions"])
@pytest.mark.parametrize("directions", DIRECTIONS, ids=repr)
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_every_rule_reaches_pareto_set_with_all_directions(rule, directions, step_kind):
    x, fn = f64(3, -2, 4, 1, -3), make_quadratic_objectives(CENTERS)
    weight_directions = szmod.Random(4) if step_kind == "weight directions" else None
    optimizer = szmod.SZMOD(
        [x], 0.05, weighting=rule, directions=directions, weight_directions=weight_directions
    )
    initial_distance = compute_pareto_distance(x)
    for _ in range(200):
        optimizer.step(lambda z: fn(x), samples=[0] if step_kind == "one sweep" else [0, 1, 2])
        assert (optimizer.weights >= 0).all()
        assert optimizer.weights.sum().item() == pytest.approx(1)
    assert compute_pareto_distance(x) < 0.03 * initial_distance


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("derivative", [0.0, 1.0])
def test_weights_stay_on_simplex_for_degenerate_gradients(device, rule, derivative):
    x = torch.ones(3, device=device)
    optimizer = szmod.SZMOD([x], 0.1, weighting=rule)
    for _ in range(3):
        optimizer.step(lambda: [derivative * x.sum()] * 2)
    assert optimizer.weights.sum().item() == pytest.approx(1)
    assert (x < 1).all() if derivative else (x == 1).all()


def run_linear_step(rule, jacobians, device="cpu"):
    x = torch.zeros(jacobians[0].shape[1], dtype=torch.float64, device=device)
    optimizer = szmod.SZMOD([x], 1.0, weighting=rule)
    optimizer.step(lambda z: z.to(device) @ x, samples=jacobians)
    return optimizer.weights, x


def test_modo_pairs_different_samples(device):
    eye = torch.eye(2, dtype=torch.float64)
    weights, x = run_linear_step(szmod.MoDo(0.1), [eye, f64(-1, 2).diag(), 2 * eye], device)
    assert_close(weights, f64(0.575, 0.425))
    assert_close(x, f64(-1.15, -0.85))


def test_mgda_uses_exact_weights_in_first_step(device):
    weights, x = run_linear_step(szmod.MGDA(), [f64([3e4, 0], [0, 4e4])], device)
    assert_close(weights, f64(0.64, 0.36))
    assert_close(x, f64(-0.64 * 3e4, -0.36 * 4e4), 1e-4)


def test_moco_matches_reference_implementation():
    x, fn = f64(3, -2, 4, 1, -3), make_quadratic_objectives(CENTERS)
    expected, weights, mean = x.clone(), f64(0.2, 0.8), 0
    optimizer = szmod.SZMOD(
        [x], 0.1, weighting=szmod.MoCo(0.05, 0.7, 0.1, initial=[1, 4]), central=True
    )
    for _ in range(20):
        optimizer.step(lambda: fn(x))
        mean = 0.7 * mean + 0.3 * (expected - CENTERS)
        expected -= 0.1 * weights @ mean
        weights = szmod.project_simplex(weights - 0.05 * (mean @ mean.T @ weights + 0.1 * weights))
    assert_close(x, expected)
    assert_close(optimizer.weights, weights)


def test_balanced_matches_reference_implementation(device):
    x, scales = f64(3, -2, 4, 1, -3).to(device), f64(0.1, 3)
    fn = make_quadratic_objectives(CENTERS.to(device), scales.to(device))
    optimizer = szmod.SZMOD([x], 0.02, central=True)
    expected, weights, mean = x.cpu().clone(), f64(0.5, 0.5), 0
    for step in range(1, 111):
        optimizer.step(lambda: fn(x))
        jacobian = scales[:, None] * (expected - CENTERS)
        mean = 0.9 * mean + 0.1 * jacobian.square().sum(1)
        rms_norms = (mean / (1 - 0.9**step)).sqrt()
        if step <= 100:
            norms, common_norm = rms_norms, rms_norms.mean()
        norms = torch.maximum(norms, rms_norms.clamp(max=common_norm))
        jacobian = jacobian * (common_norm / norms)[:, None]
        expected -= 0.02 * weights @ jacobian
        rate = 0.05 / (common_norm / norms * rms_norms).square().sum() * (step > 1)
        weights = szmod.project_simplex(weights - rate * jacobian @ jacobian.T @ weights)
    assert_close(x, expected, 1e-7)
    assert_close(optimizer.weights, weights / norms / (weights / norms).sum(), 1e-7)


class TestBalancedReachesStationarity:
    @staticmethod
    def minimize_and_check(fn, x0, lr, bounds=None):
        x = szmod.minimize(fn, x0, lr=lr, steps=3000, bounds=bounds, directions=szmod.Autograd()).x
        jacobian = torch.autograd.functional.jacobian(fn, x)
        jacobian = jacobian[jacobian.norm(dim=1) > 0]
        jacobian = jacobian / jacobian.norm(dim=1, keepdim=True)
        is_at_individual_minimum = (fn(x) < 1e-20).any()
        assert (
            is_at_individual_minimum
            or szmod.metrics.stationarity(jacobian, x=x, bounds=bounds) < 1e-10
        )
        return x

    def test_from_minimum_of_one_objective(self):
        assert (
            compute_pareto_distance(
                self.minimize_and_check(make_quadratic_objectives(CENTERS), CENTERS[0], 0.1)
            )
            < 1e-10
        )
        x = szmod.minimize(make_quadratic_objectives(CENTERS), CENTERS[0], lr=0.1, steps=1000).x
        assert compute_pareto_distance(x) < 1e-6

    def test_with_constant_objective(self):
        fn = make_quadratic_objectives(CENTERS)
        x = self.minimize_and_check(lambda x: torch.cat([fn(x), f64(7)]), f64(3, -2, 4, 1, -3), 0.1)
        assert compute_pareto_distance(x) < 1e-10

    def test_with_badly_scaled_objectives(self):
        x = self.minimize_and_check(
            make_quadratic_objectives(CENTERS, f64(1e-6, 1e6)), f64(3, -2, 4, 1, -3), 2e-7
        )
        assert compute_pareto_distance(x) < 1e-10
        assert (x - CENTERS).norm(dim=1).min() > 0.3

    def test_with_large_gradient_at_active_bound(self):
        fn, low = make_quadratic_objectives(CENTERS), f64(-9, -9, -9, -9, 0)
        x = self.minimize_and_check(
            lambda x: fn(x) + f64(1000, 0) * x[4], f64(3, -2, 4, 1, 0), 0.1, (low, None)
        )
        assert compute_pareto_distance(x) < 1e-10
        assert (x - CENTERS).norm(dim=1).min() > 0.3


def test_balanced_equals_gradient_descent_for_one_objective():
    result = szmod.minimize(lambda x: x @ x / 2, f64(1, 2), lr=0.01, steps=150, central=True)
    assert_close(result.x, 0.99**150 * f64(1, 2))
    assert result.weights.tolist() == [1]


def test_balanced_weights_objective_that_stops_being_constant():
    x, fn = f64(3, -2, 4, 1, -3), make_quadratic_objectives(CENTERS)
    optimizer = szmod.SZMOD([x], 1e-3)
    for step in range(305):
        optimizer.step(lambda step=step: fn(x) * f64(1, step >= 300))
        assert step >= 300 or optimizer.weights[1] == 0
    assert optimizer.weights[1] > 0.3


@pytest.mark.parametrize("variant", ["modo", "paper"])
def test_balanced_reaches_toy_front_from_all_initial_points(variant):
    toy, data = szmod.problems.Toy(variant), torch.randn(20, 2, dtype=torch.float64)
    result = szmod.minimize(
        toy, f64([-8.5, 7.5], [-10, -3], [9, 9]), runs=3, data=data, batch_size=16, seed=0,
        lr=szmod.schedules.Power(0.005, 0.05), update="adam", steps=50_000,
    )  # fmt: skip
    for x, weights in zip(result.x, result.weights, strict=True):
        assert x[1] < 0
        assert szmod.metrics.errors(toy, x, weights, train=data, population=data).r_opt < 0.1


def test_single_sweep_steps_reach_pareto_set_under_unequal_noise():
    x, fn, noise = f64(3, -2, 4, 1, -3), make_quadratic_objectives(CENTERS), f64([0.1], [3.0])
    optimizer = szmod.SZMOD([x], 0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 50))
    for _ in range(3000):
        optimizer.step(lambda z: fn(x) + z @ x, samples=[noise * torch.randn_like(CENTERS)])
        scheduler.step()
    assert compute_pareto_distance(x) < 0.05


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: szmod.MoDo(-1), "lr must be at least 0 and finite, got -1"),
        (lambda: szmod.MoDo(0.1, float("nan")), "rho must be"),
        (lambda: szmod.MoCo(momentum=1), "momentum must be at least 0 and below 1, got 1"),
        (lambda: szmod.Balanced("fast"), "lr must be a number, got 'fast'"),
        (lambda: szmod.Static([1, -1]), r"weights must be .* got \[1, -1\]"),
        (lambda: szmod.MGDA(initial=[]), "initial must be"),
        (lambda: szmod.Random(0), "count must be at least 1, got 0"),
        (lambda: szmod.Coordinates(block=1.5), "block must be an integer, got 1.5"),
        (lambda: run_linear_step(szmod.Static([1, 1, 1]), [CENTERS]), "3 weights, but there are 2"),
        (lambda: run_linear_step(szmod.MoDo(lambda step: -1), [CENTERS]), "lr at step 0 must be"),
    ],
)
def test_rules_and_directions_reject_invalid_settings(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()
