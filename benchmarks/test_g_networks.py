"""Row G: a probe of a network's weights, in float32 on a batch of 64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import szmod

SMOOTHING, SAMPLED_PROBE_COUNT = 1e-3, 128


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.branch(x)


def make_residual_network():
    return nn.Sequential(nn.Linear(784, 32), ResidualBlock(32), nn.Linear(32, 10)), (784,), 10


def make_gated_network():
    layers = (
        nn.Unflatten(1, (49, 16)),
        nn.Linear(16, 24),
        nn.GLU(),
        nn.Flatten(),
        nn.Linear(588, 48),
    )
    return nn.Sequential(*layers, nn.BatchNorm1d(48), nn.ELU(), nn.Linear(48, 10)), (784,), 10


def make_temporal_network():
    layers = nn.Conv1d(6, 32, 9), nn.SiLU(), nn.AvgPool1d(4), nn.Flatten(), nn.Linear(960, 24)
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Linear(24, 10)), (6, 128), 10


# The compiler was not tuned on the last two.
NETWORKS = {
    "784-512-10": lambda: (nn.Sequential(nn.Linear(784, 512), nn.Linear(512, 10)), (784,), 500),
    "residual, layer norm": make_residual_network,
    "1-D convolution": make_temporal_network,
    "gated patches, batch norm": make_gated_network,
}


def compute_losses(scores, labels, targets):
    probabilities = scores.softmax(1)
    losses = F.mse_loss(probabilities, targets), F.huber_loss(probabilities, targets, delta=0.1)
    return torch.stack([F.cross_entropy(scores, labels), *losses])


@pytest.mark.parametrize("implementation", ["szmod", "in-place loop", "torch.vmap"])
@pytest.mark.parametrize("name", NETWORKS)
def test_probe(register_benchmark, device, name, implementation):
    model, shape, target = NETWORKS[name]()
    model, inputs = model.to(device).eval(), torch.rand(64, *shape, device=device)
    labels = torch.randint(10, (64,), device=device)
    targets = F.one_hot(labels, 10).float()
    # A full sweep would take the peers minutes, so they probe part of the largest tensor.
    largest_name, largest_parameter = max(
        model.named_parameters(), key=lambda named: named[1].numel()
    )
    flat_parameter, probe_count = largest_parameter.detach().view(-1), SAMPLED_PROBE_COUNT

    def closure():
        return compute_losses(model(inputs), labels, targets)

    def evaluate_with_weight(weight):
        return compute_losses(
            torch.func.functional_call(model, {largest_name: weight}, inputs), labels, targets
        )

    @torch.no_grad()
    def probe_in_place():
        for j, original_value in enumerate(flat_parameter[:probe_count].tolist()):
            flat_parameter[j] = original_value + SMOOTHING
            closure()
            flat_parameter[j] = original_value

    @torch.no_grad()
    def probe_with_vmap():
        for start in range(0, probe_count, 16):
            points = flat_parameter.repeat(16, 1)
            points.diagonal(start).add_(SMOOTHING)
            torch.vmap(evaluate_with_weight)(points.view(16, *largest_parameter.shape))

    workload = probe_in_place if implementation == "in-place loop" else probe_with_vmap
    if implementation == "szmod":
        optimizer, compiled = szmod.SZMOD(model.parameters(), 1e-3), szmod.compile(closure)
        workload, probe_count = (
            lambda: optimizer.step(compiled),
            sum(p.numel() for p in model.parameters()),
        )
    register_benchmark(
        "G",
        name,
        implementation,
        workload,
        unit_count=probe_count,
        target=target if device.type == "cpu" else 2,
    )
