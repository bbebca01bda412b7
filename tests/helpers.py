import copy

import numpy as np
import torch

import szmod

# The evaluations before the first step that show a smooth objective to be free of noise.
NOISE_CHECK_COUNT = 5


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def assert_close(actual, expected, atol=1e-9, rtol=0.0):
    actual, expected = (torch.as_tensor(v).detach().cpu().double() for v in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


def are_identical(actual, expected):
    """Bitwise equality, recursing into dicts, lists and tuples."""
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            are_identical(actual[k], expected[k]) for k in actual
        )
    if isinstance(expected, tuple | list):
        return len(actual) == len(expected) and all(map(are_identical, actual, expected))
    if isinstance(expected, torch.Tensor):
        bits = (
            t.detach().cpu().reshape(-1).contiguous().view(torch.uint8) for t in (actual, expected)
        )
        return actual.shape == expected.shape and torch.equal(*bits)
    return np.array_equal(actual, expected)


def take_snapshot(optimizer):
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    return copy.deepcopy(([tensor.detach() for tensor in tensors], optimizer.state_dict()))


def make_quadratic_objectives(centers, scales=None):
    """One isotropic quadratic for each row of `centers`; x may have leading axes."""
    scales = torch.ones_like(centers[:, 0]) if scales is None else scales
    return lambda x: scales * (x.unsqueeze(-2) - centers).square().sum(-1) / 2


def make_one_hot_rule(objective_index, objective_count):
    return szmod.Static([float(i == objective_index) for i in range(objective_count)])


def compute_jacobian_by_backward(fn, x, **options):
    objective_count = len(fn(x.clone()))
    rows = []
    for objective_index in range(objective_count):
        parameter = x.clone()
        optimizer = szmod.SZMOD(
            [parameter],
            0.0,
            weighting=make_one_hot_rule(objective_index, objective_count),
            **options,
        )
        optimizer.backward(lambda parameter=parameter: fn(parameter))
        assert are_identical(parameter, x)
        rows.append(parameter.grad)
    return torch.stack(rows)


def _vectorize_function(fn):
    return lambda points: torch.stack([torch.stack(list(fn(point))) for point in points])


# Each estimates the Jacobian of fn at x through a different interface.
JACOBIAN_INTERFACES = {
    "jacobian": szmod.jacobian,
    "vectorized": lambda fn, x, **options: szmod.jacobian(
        _vectorize_function(fn), x, vectorized=True, **options
    ),
    "numpy": lambda fn, x, **options: torch.from_numpy(
        szmod.jacobian(lambda a: np.array(list(fn(torch.from_numpy(a)))), x.numpy(), **options)
    ),
    "optimizer": compute_jacobian_by_backward,
}


def count_runs(device, threads_per_run):
    """The run count at which a real or emulated GPU assigns `threads_per_run` to each run."""
    is_real = device.type == "cuda"
    multiprocessor_count = (
        torch.cuda.get_device_properties().multi_processor_count if is_real else 3
    )
    return 512 * multiprocessor_count // threads_per_run - 1


def assert_fused_equals_stepwise(fused_fn, reference_fn, x0, tolerance=1e-8, **options):
    """Compares the first and the last run in `x0` with the stepwise loop on the CPU."""
    options = {"lr": 0.05, "steps": 3, "smoothing": 1e-3} | options
    fused = szmod.minimize(fused_fn, x0, runs=len(x0), seed=0, **options)
    assert fused.backend is szmod.Backend.FUSED
    for run in {0, len(x0) - 1}:
        seed = run * 0x9E3779B97F4A7C15 % 2**63
        expected = szmod.minimize(
            reference_fn, x0[run].cpu(), vectorized=True, seed=seed, **options
        )
        assert_close(fused.x[run], expected.x, tolerance)
        assert_close(fused.history.fun[run], expected.history.fun, tolerance, tolerance)
        assert_close(fused.history.weights[run], expected.history.weights, tolerance)


def reduce_to_losses(tensors):
    """One loss for each tensor: a sum of its elements with distinct coefficients."""
    tensors = [t if t.is_floating_point() else t.double() for t in tensors]
    return [(t * torch.arange(t.numel()).view(t.shape).to(t).cos()).sum() for t in tensors]


def assert_compiled_equals_eager(fn, x, expects_generated_code=True, tolerance=1e-10, **options):
    """The default `smoothing` is large, so that probes cross thresholds and expose curvature."""
    compiled, options = szmod.compile(fn), {"smoothing": 0.3} | options
    actual, expected = (szmod.jacobian(f, x, **options) for f in (compiled, fn))
    is_close = torch.isclose(actual, expected, rtol=tolerance, atol=tolerance)
    is_mismatch = ~is_close.reshape(len(is_close), -1).all(1)
    assert not is_mismatch.any(), (
        f"losses {is_mismatch.nonzero().flatten().tolist()}: {compiled.explain()}"
    )
    if expects_generated_code is not None:
        assert ("batched torch ops" not in compiled.explain()) == expects_generated_code, (
            compiled.explain()
        )
    return compiled


def make_sine_tensor(device, *shape):
    count = torch.Size(shape).numel()
    return torch.arange(1, 1 + count, dtype=torch.float64, device=device).sin().view(shape)
