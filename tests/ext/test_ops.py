"""Each op against a reference implementation, at sizes with a partial vector, warp and tile."""

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close

import szmod
from szmod._core.bounds import Bounds
from szmod._core.variables import ParameterSpec, Variables
from szmod_ext import RuleKind, RuleState, Setting, get_ops

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIZES = [1, 33, 2049, *[3] * 25, 4500]


def make_variables(device, dtypes, bounds=None):
    tensors = [
        (torch.rand(size) - 0.5).to(device, dtypes[i % len(dtypes)]) for i, size in enumerate(SIZES)
    ]
    box = {None: Bounds(), "scalar": Bounds(-0.5, 0.5), "array": Bounds(torch.tensor([-0.5]), 0.5)}
    variables = Variables([ParameterSpec(x, "x", i, box[bounds]) for i, x in enumerate(tensors)])
    settings = variables.make_settings()
    settings[:, Setting.STEP_SIZE] = 1 / 16
    return variables, (variables.tensors, variables.low, variables.high, settings)


def flatten_to_float64(tensors):
    return torch.cat([tensor.double() for tensor in tensors])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_place_probes_rounds_every_16_bit_value_like_torch(device, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = x[x.abs() < torch.finfo(dtype).max / 2].to(device)
    variables = Variables([ParameterSpec(x, "x")])
    settings, stencil = variables.make_settings(), x.new_empty(2, len(x), dtype=torch.float64)
    settings[:, Setting.RELATIVE_STEP_SIZE] = 0.3
    variables.ops.place_probes([x], [], [], settings, stencil, stencil.new_zeros(()))
    assert torch.equal(stencil[0], x.double())
    assert torch.equal(stencil[1], (x.float() + 0.3 * x.float().abs()).to(dtype).double())


@pytest.mark.parametrize("rule", [RuleKind.MODO, RuleKind.MIN_NORM])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 5), (2, 2049), (5, 4133), (3, 1)])
@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_weigh_matches_reference(device, dtype, row_count, column_count, rule):
    first, second = (
        torch.randn(2, row_count, column_count, dtype=dtype, device=device) / column_count**0.5
    )
    mask = (torch.arange(column_count, device=device) % 3 == 0).to(dtype)
    state = RuleState.make_initial([1 / row_count] * row_count, device)
    proposed_state = torch.empty_like(state)
    get_ops(device).weigh(first, second, mask, state, proposed_state, int(rule), 0.3, 0.1, 2.0)
    weights, first, second = (
        RuleState.get_weights(state),
        (first * mask).double(),
        (second * mask).double(),
    )
    if rule == RuleKind.MODO:
        expected = szmod.project_simplex(
            weights - 0.3 * (2 * first @ second.T @ weights + 0.1 * weights)
        )
        assert_close(RuleState.get_weights(proposed_state), expected, 1e-6)
    else:
        norms = [
            (w @ (first + second)).norm()
            for w in (RuleState.get_weights(proposed_state), szmod.min_norm(first + second))
        ]
        assert_close(*norms, 1e-6)


@pytest.mark.parametrize("bounds", [None, "scalar", "array"])
@pytest.mark.parametrize("use_adam", [False, True])
def test_update_matches_torch_optimizers(device, use_adam, bounds):
    variables, arguments = make_variables(device, DTYPES[2:], bounds)
    settings, reference = arguments[3], flatten_to_float64(variables.tensors)
    settings[:, :3] = torch.tensor([0.1, 0.8, 0.9], dtype=torch.float64)
    optimizer = (
        torch.optim.Adam([reference], 0.1, (0.8, 0.9))
        if use_adam
        else torch.optim.SGD([reference], 0.1)
    )
    moments = [x.new_zeros(2, len(x)) for x in variables.tensors] * use_adam
    state = RuleState.make_initial([0.1, 0.2, 0.3, 0.4], device)
    for step in range(2):
        jacobian = torch.randn(4, variables.size, dtype=torch.float64, device=device)
        settings[:, Setting.UPDATE_COUNT] = step + 1
        variables.ops.update(*arguments, moments, jacobian, state, 0, step)
        reference.grad = RuleState.get_weights(state) @ jacobian
        optimizer.step()
        reference.clamp_(-0.5, 0.5) if bounds else None
    assert_close(flatten_to_float64(variables.tensors), reference, 1e-6)


@pytest.mark.parametrize("bounds", [None, "array"])
def test_random_ops_regenerate_directions_of_perturb(device, bounds):
    variables, arguments = make_variables(device, DTYPES, bounds)
    origin, endpoints = [x.clone() for x in variables.tensors], []
    for direction in range(3, 9):
        for is_negated in (False, True):
            variables.ops.perturb(*arguments, origin, 7, 2**33, direction, is_negated)
            endpoints.append(flatten_to_float64(variables.tensors))
    torch._foreach_copy_(variables.tensors, origin)
    half_steps = (torch.stack(endpoints[::2]) - torch.stack(endpoints[1::2])) / 2
    assert bounds is None or torch.stack(endpoints).abs().max() == 0.5
    signs = half_steps.sign()
    assert_close(signs @ signs.T / variables.size, torch.eye(6), 0.05)

    coefficients = torch.randn(6, dtype=torch.float64, device=device)
    estimate = coefficients.new_empty(variables.size)
    variables.ops.estimate_random(*arguments, coefficients, 7, 2**33, 3, estimate)
    assert_close(estimate, coefficients @ (1 / half_steps), 1e-4)
    arguments[3][:, Setting.RATE] = 1e-3
    variables.ops.update_random(*arguments, [], coefficients, 7, 2**33, 3)
    expected = flatten_to_float64(origin) - 1e-3 * estimate
    assert_close(
        flatten_to_float64(variables.tensors),
        expected.clamp(-0.5, 0.5) if bounds else expected,
        1e-6,
        2**-7,
    )


def compute_philox(counter, key):
    """Philox4x32-10 in Python's integers."""
    for _ in range(10):
        a, b = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [
            b >> 32 ^ counter[1] ^ key[0],
            b % 2**32,
            a >> 32 ^ counter[3] ^ key[1],
            a % 2**32,
        ]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_draw_rows_matches_philox_reference(device):
    # The known-answer test vector that the generator's authors publish for zeros.
    assert compute_philox([0] * 4, [0, 0]) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    row_indices = torch.empty(150, 7, dtype=torch.int64, device=device)
    get_ops(device).draw_rows(row_indices, 1000, 5 + (9 << 32), 3)
    for step, row in enumerate(row_indices.tolist(), 3):
        words = compute_philox([0, 0, step, 0], [5, 9]) + compute_philox([1, 0, step, 0], [5, 9])
        assert row == [word * 1000 >> 32 for word in words[:7]]


@pytest.mark.parametrize("size", [1, 5, 16, 1001])
def test_shuffle_writes_permutation(device, size):
    indices = torch.empty(size, dtype=torch.int64, device=device)
    get_ops(device).shuffle(indices[: size // 2], size, 0, 1, 2)
    get_ops(device).shuffle(indices[size // 2 :], size, size // 2, 1, 2)
    assert indices.sort().values.tolist() == list(range(size))


def test_shuffle_is_uniform_at_each_position():
    indices, counts = torch.empty(5, dtype=torch.int64), np.zeros((5, 5))
    for epoch in range(5000):
        get_ops(indices.device).shuffle(indices, 5, 0, 0, epoch)
        counts[range(5), indices.numpy()] += 1
    assert np.abs(counts - 1000).max() < 120


def test_form_points_writes_range_of_probes(device):
    x = torch.rand(20_001, device=device)
    indices = torch.tensor([0, 7, 20_000], device=device)
    stencil = torch.stack([x[indices] + shift for shift in (0, 1, -1)]).double()
    points = x.new_empty(3, len(x))
    expected = x.repeat(9, 1)
    expected[range(1, 7), indices.repeat_interleave(2)] = stencil[1:].T.flatten().float()
    for first_probe in (0, 3, 6):
        get_ops(device).form_points(x, stencil, indices, first_probe, points)
        assert are_identical(points, expected[first_probe : first_probe + 3])


@pytest.mark.parametrize("are_differences", [False, True])
@pytest.mark.parametrize("offsets", [[0.25], [0.25, -0.25], [0.125, 0.5]], ids=str)
@pytest.mark.parametrize(("objective_count", "column_count"), [(1, 1), (3, 2049)])
@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_differences_matches_polynomial_fit(
    device, dtype, objective_count, column_count, offsets, are_differences
):
    offsets = torch.tensor(offsets, dtype=torch.float64)
    x = torch.randn(column_count, dtype=torch.float64)
    stencil = torch.cat([x[None], x + offsets[:, None]])
    values = torch.randn(1 + len(offsets) * column_count, objective_count, dtype=dtype)
    base_values, probe_values = values[0].double(), values[1:].double()
    deltas = probe_values if are_differences else probe_values - base_values
    # The linear coefficient of the polynomial through 0 and each (offset, delta).
    vandermonde = offsets[:, None] ** torch.arange(1, 1 + len(offsets))
    expected = (vandermonde.inverse() @ deltas.view(column_count, len(offsets), -1))[:, 0].T

    jacobian = torch.empty(objective_count, column_count, dtype=dtype, device=device)
    summary = torch.empty(1 + objective_count, dtype=torch.float64, device=device)
    get_ops(device).differences(
        values.to(device), stencil.to(device), jacobian, summary, are_differences
    )
    assert_close(jacobian, expected, 1e-11, torch.finfo(dtype).eps)
    assert summary.tolist() == [jacobian.abs().max().item(), *base_values.tolist()]


def test_differences_preserves_deltas_below_rounding_error_of_base_value(device):
    values = torch.tensor([[1e30], [2**-40]], device=device)
    stencil = torch.tensor([[1.0], [1.5]], dtype=torch.float64, device=device)
    jacobian = values.new_empty(1, 1)
    get_ops(device).differences(values, stencil, jacobian, stencil.new_empty(2), True)
    assert jacobian.item() == 2**-39


def test_weigh_and_update_match_reference_on_streamed_rows():
    jacobian, x = torch.randn(3, 2**20 + 77) / 2**10, torch.zeros(2**20 + 77, dtype=torch.bfloat16)
    variables, state = (
        Variables([ParameterSpec(x, "x")]),
        RuleState.make_initial([0.2, 0.3, 0.5], x.device),
    )
    settings, proposed_state = variables.make_settings(), torch.empty_like(state)
    settings[:, Setting.RATE] = 1
    variables.ops.weigh(
        jacobian, jacobian, None, state, proposed_state, int(RuleKind.MODO), 0.5, 0.0, 1.0
    )
    variables.ops.update([x], [], [], settings, [], jacobian, state, 0, 0)
    weights, jacobian = RuleState.get_weights(state), jacobian.double()
    expected = szmod.project_simplex(weights - 0.5 * jacobian @ (weights @ jacobian))
    assert_close(RuleState.get_weights(proposed_state), expected, 1e-6)
    assert_close(x, -weights @ jacobian, 1e-9, 2**-7)


@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (5, 2049)])
def test_combine_matches_reference(device, row_count, column_count):
    jacobian, weights = torch.randn(row_count, column_count, device=device), torch.rand(row_count)
    combined = jacobian.new_empty(column_count)
    get_ops(device).combine(
        jacobian, RuleState.make_initial(weights.tolist(), device), 3.0, combined
    )
    assert_close(combined, 3 * weights @ jacobian.cpu(), 1e-5)
