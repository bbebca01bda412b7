import pytest
import torch
from helpers import NOISE_CHECK_COUNT, assert_close, compute_jacobian_by_backward, f64

import szmod


@pytest.mark.parametrize(
    "options",
    [
        {"directions": szmod.Coordinates()},
        {"directions": szmod.Coordinates(block=4)},
        {"directions": szmod.Random(2)},
        {"directions": szmod.Random(6)},
        {"directions": szmod.Random(3), "central": True},
        {"weight_directions": szmod.Random(5)},
    ],
    ids=repr,
)
def test_three_sample_product_is_unbiased(options):
    """While the projection is inactive, the weights change by `weight_lr` times the product."""
    mean = f64([2, -1, 0, 1, 1, 0], [1, 1, 1, 0, -1, 0])
    x, weight_lr, step_count = f64(0.1, -3, 2, 0.5, 1, 0), 1e-9, 1500
    optimizer = szmod.SZMOD(x.split(3), 0.0, weighting=szmod.MoDo(weight_lr), seed=0, **options)
    weights = [f64(0.5, 0.5)]
    for _ in range(step_count):
        # A product of one sample with itself would be 3 larger for the first objective.
        samples = [mean + f64([1], [0]) * torch.randn_like(mean) for _ in range(3)]
        optimizer.step(lambda z: z @ x, samples=samples)
        weights.append(optimizer.weights)
    differences = -2 * torch.stack(weights)[:, 0].diff() / weight_lr
    weight_gradient = mean @ mean.T @ weights[0]
    standard_error = differences.std() / step_count**0.5
    assert standard_error < 0.25
    assert (
        abs(differences.mean() - (weight_gradient[0] - weight_gradient[1])) < 3.5 * standard_error
    )


@pytest.mark.parametrize("central", [False, True])
@pytest.mark.parametrize("bounds", [None, (0, 2)])
def test_random_estimates_are_unbiased_at_bounds(central, bounds):
    jacobian = f64([2, -1, 0.5], [1, 1, -3])
    options = {"directions": szmod.Random(20_000), "central": central, "bounds": bounds}
    assert_close(
        compute_jacobian_by_backward(lambda x: jacobian @ x, f64(0, 2, 1), **options),
        jacobian,
        0.12,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("central", [False, True])
def test_random_gradient_is_accurate_for_small_16_bit_weights(dtype, central):
    x, matrix = (0.02 * torch.randn(40)).to(dtype), torch.randn(30, 40)

    def fn(x):
        return ((matrix @ x.float() - 1).square().mean(),)

    expected = torch.autograd.functional.jacobian(fn, x.float())[0]
    actual = compute_jacobian_by_backward(fn, x, directions=szmod.Random(2000), central=central)[0]
    assert torch.corrcoef(torch.stack([actual.float(), expected]))[0, 1] > 0.97


def test_random_gradient_is_accurate_for_badly_scaled_tensors():
    small, large = torch.full((3,), 1e-6), torch.full((2,), 1e6)
    optimizer = szmod.SZMOD([small, large], 0.0, directions=szmod.Random(10_000))
    optimizer.backward(lambda: (1e6 * small).square().sum() + (1e-6 * large).square().sum())
    assert_close(small.grad, [2e6] * 3, 0, 0.05)
    assert_close(large.grad, [2e-6] * 2, 0, 0.3)


@pytest.mark.parametrize("update", ["sgd", "adam"])
def test_block_epoch_updates_every_coordinate_once(device, update):
    tensors = [torch.zeros(size, device=device) for size in (5, 1, 11)]
    optimizer = szmod.SZMOD(tensors, 0.5, directions=szmod.Coordinates(block=5), update=update)
    updated_indices = []
    for epoch in (1, 2):
        for block_size in (5, 5, 5, 2):
            previous = torch.cat(tensors)
            optimizer.step(lambda: torch.cat(tensors).double().sum())
            updated_indices.append((torch.cat(tensors) != previous).nonzero().flatten().tolist())
            assert len(updated_indices[-1]) == block_size
        assert_close(torch.cat(tensors), [-0.5 * epoch] * 17, 1e-5)
    assert updated_indices[:4] != updated_indices[4:]
    assert optimizer.nfev == NOISE_CHECK_COUNT + 2 * (17 + 4)


def test_weight_directions_reduce_evaluation_count():
    x = torch.ones(100)
    optimizer = szmod.SZMOD([x], 0.1, weight_directions=szmod.Random(8))
    optimizer.step(lambda z: (x.sum(), x[0]), samples=(0, 1, 2))
    assert (
        optimizer.nfev == 2 * NOISE_CHECK_COUNT + 101 + 2 * 9
    )  # x[0] is constant in the noise check


@pytest.mark.parametrize("directions", [szmod.Random(5), szmod.Coordinates(block=3)], ids=repr)
def test_all_backends_give_same_trajectory(device, directions):
    problem = szmod.problems.Quadratic.random(7)
    x = torch.randn(7, dtype=torch.float64, device=device)
    options = {"directions": directions, "seed": 4, "central": True, "bounds": (-4, 4)}
    batched = szmod.minimize(problem, x, lr=0.05, steps=6, **options)
    sequential = szmod.minimize(lambda x: problem(x), x, lr=0.05, steps=6, **options)
    optimizer = szmod.SZMOD([x], 0.05, **options)
    for _ in range(6):
        optimizer.step(lambda: problem(x))
    assert_close(batched.x, x, 1e-8)
    assert_close(sequential.x, x, 1e-8)


class NumpyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, output_gradient):
        return torch.from_numpy(2 * output_gradient.numpy())


@pytest.mark.parametrize("double", [lambda x: 2 * x, NumpyBackward.apply])
def test_autograd_step_is_exact_for_many_objectives(double):
    matrix, weights = torch.randn(130, 6).double(), torch.rand(130).double()
    x, unused = torch.zeros(3, 2).double().T, torch.zeros(2).double()
    options = {"directions": szmod.Autograd(), "weighting": szmod.Static(weights)}
    szmod.SZMOD([x, unused], 1.0, **options).step(lambda: matrix @ double(x).flatten())
    assert_close(x.flatten(), -2 * weights @ matrix / weights.sum())
    assert not unused.any()
