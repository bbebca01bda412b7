"""Recording and `Program.compute_differences` without synchronization, on the fake CUDA device."""

import pytest
import torch
import torch.nn.functional as F
from emulation.fake_cuda import DeviceCheckMode, use_fake_cuda
from helpers import assert_close
from torch import Tensor

from szmod._compiler.runtime.program_cache import ProgramCache
from szmod._compiler.tracing.recorder import record_tape

STEP_SIZE = 0.25


@pytest.fixture
def gpu():
    with use_fake_cuda() as device:
        yield device


class SweepRunner:
    """Records `fn(*parameters)` at each sweep, and computes its central differences."""

    def __init__(self, fn, parameters, coordinates=None):
        self.fn, self.parameters, self.programs = fn, parameters, ProgramCache()
        self.x = torch.cat([parameter.view(-1) for parameter in parameters])
        self.coordinates = coordinates or range(len(self.x))
        self.host_indices = None if coordinates is None else torch.tensor(coordinates)
        self.indices = None if coordinates is None else self.host_indices.to(self.x.device)
        base = self.x if coordinates is None else self.x[self.indices]
        self.stencil = torch.stack([base, base + STEP_SIZE, base - STEP_SIZE])

    def record_call(self, with_source_lines=False):
        parameters = self.parameters
        return record_tape(lambda: self.fn(*parameters), parameters, None, with_source_lines)[0]

    def run_sweep(self, synchronize):
        """Returns the differences, and how often the host waited for the device."""
        initial_waits, tape = DeviceCheckMode.synchronization_count, self.record_call()
        names = [f"p{index}" for index in range(len(self.parameters))]
        program = self.programs.get_program(tape, names, lambda: self.record_call(True))
        flat_tensors = [parameter.view(-1) for parameter in self.parameters]
        differences = program.compute_differences(
            tape, flat_tensors, self.stencil, self.indices, self.host_indices, synchronize
        )
        assert differences.device == self.x.device
        return differences, DeviceCheckMode.synchronization_count - initial_waits

    def evaluate_losses(self, x):
        chunks = x.split([parameter.numel() for parameter in self.parameters])
        losses = self.fn(*map(Tensor.view_as, chunks, self.parameters))
        return torch.tensor([float(loss) for loss in losses], dtype=torch.float64)

    def compute_reference(self):
        rows = []
        for coordinate in self.coordinates:
            for offset in (STEP_SIZE, -STEP_SIZE):
                perturbed = self.x.clone()
                perturbed[coordinate] += offset
                rows.append(self.evaluate_losses(perturbed) - self.evaluate_losses(self.x))
        return torch.stack(rows).view(len(self.coordinates), 2, -1)

    def list_generated_routes(self):
        return [route.is_generated for route in self.programs.latest[0].plan.routes]


def make_random(device, *shape):
    return torch.randn(shape, dtype=torch.float64).to(device)


def make_generated_case(device):
    center = make_random(device, 3, 4)
    host_scale, host_row = torch.tensor(1.5, dtype=torch.float64), torch.tensor(1)

    def fn(x):
        return (2.5 * x - center).square().sum(), (x[host_row].sin() * host_scale).sum(), 1.0

    return fn, [make_random(device, 3, 4)]


def make_fallback_case(device):
    matrix, host_loss = make_random(device, 4, 5), torch.tensor(2.0)

    def fn(x):
        scores = x.sin() @ matrix
        scores.mT[0] += 1
        row_sums = (x[1:] * x[1:].cos()).sum(1)
        differences = (x[1:] - x[:-1]).mean()
        return (
            (x.sort().values * x).sum(),
            scores.tanh().sum(),
            row_sums.prod(),
            differences,
            host_loss,
        )

    return fn, [make_random(device, 3, 4)]


def make_mixed_case(device):
    def fn(x, y):
        return [(x.sort().values.cumsum(0) * y).square().sum()]

    return fn, [make_random(device, 6), make_random(device, 6)]


def make_embedding_case(device):
    tokens = torch.randint(4, (2, 5)).to(device)
    is_padding = tokens == 0

    def fn(table):
        embeddings = F.embedding(tokens, table)
        embeddings[is_padding] = 0.5
        return [embeddings.sin().sum()]

    return fn, [make_random(device, 4, 3)]


def make_graph_case(device, edges=None):
    edges = (torch.arange(32) % 16).to(device) if edges is None else edges
    weights = make_random(device, 32)
    return lambda x: [(x[edges] * weights).sin().sum()], [make_random(device, 16)]


@pytest.mark.parametrize("coordinates", [None, [1, 2, 7, 11]], ids=["all", "block"])
@pytest.mark.parametrize(
    ("make_case", "generated_routes"),
    [
        (make_generated_case, [True]),
        (make_fallback_case, [False]),
        (make_mixed_case, [False, True]),
        (make_embedding_case, [True]),
        (make_graph_case, [True]),
    ],
)
def test_compute_differences_does_not_synchronize_for_known_signature(
    gpu, make_case, generated_routes, coordinates
):
    runner = SweepRunner(*make_case(gpu), coordinates)
    expected = runner.compute_reference()
    assert_close(runner.run_sweep(synchronize=False)[0], expected)
    actual, wait_count = runner.run_sweep(synchronize=False)
    assert wait_count == 0
    assert runner.list_generated_routes() == generated_routes
    assert_close(actual, expected)
    actual, wait_count = runner.run_sweep(synchronize=True)
    assert wait_count > 0
    assert_close(actual, expected)


def assert_only_synchronized_sweep_is_finite(runner):
    actual, wait_count = runner.run_sweep(synchronize=False)
    assert wait_count == 0
    assert not actual.isfinite().all()
    assert_close(runner.run_sweep(synchronize=True)[0], runner.compute_reference(), 1e-6)


def make_infinite_term_case(device):
    offsets = torch.tensor([torch.inf, 0, 0], dtype=torch.float64, device=device)
    return lambda x: [1 / (x + offsets).exp().sum()], [make_random(device, 3)]


def make_infinite_fallback_sum_case(device):
    def fn(x):
        return [x.sort().values.sum() * (x.relu().log().sum() > -1e9)]

    return fn, [torch.tensor([-0.125, 1, 2], dtype=torch.float64, device=device)]


def make_large_integer_case(device):
    keys = torch.tensor([2**24, 2**24 + 1], device=device)

    def fn(x):
        return [x.sum() * (keys[x.argmax(0, keepdim=True)].sum() - 2**24)]

    return fn, [torch.tensor([1, 0.875], device=device)]


@pytest.mark.parametrize(
    "make_case", [make_infinite_term_case, make_infinite_fallback_sum_case, make_large_integer_case]
)
def test_compute_differences_is_not_finite_where_it_needs_a_readback(gpu, make_case):
    runner = SweepRunner(*make_case(gpu))
    runner.run_sweep(synchronize=True)
    assert_only_synchronized_sweep_is_finite(runner)


@pytest.mark.parametrize("first_index", [1, -1], ids=["higher fanout", "negative"])
def test_compute_differences_is_not_finite_if_indices_invalidate_plan(gpu, first_index):
    edges = (torch.arange(32) % 16).to(gpu)
    runner = SweepRunner(*make_graph_case(gpu, edges))
    runner.run_sweep(synchronize=True)
    edges.copy_(edges.roll(3))
    assert_close(runner.run_sweep(synchronize=False)[0], runner.compute_reference())
    edges[0] = first_index
    assert_only_synchronized_sweep_is_finite(runner)
    assert_close(runner.run_sweep(synchronize=False)[0], runner.compute_reference())
