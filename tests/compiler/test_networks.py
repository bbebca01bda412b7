"""Compiled closures over modules, through the optimizer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import are_identical, assert_close
from torch import nn

import szmod


def compute_losses(model, batch):
    scores, labels = model(batch[0]), batch[1]
    probabilities, targets = scores.softmax(1), F.one_hot(labels, scores.shape[1]).to(scores)
    return (
        F.cross_entropy(scores, labels),
        F.mse_loss(probabilities, targets),
        F.huber_loss(probabilities, targets, delta=0.1),
    )


class TiedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(12, 12), nn.LayerNorm(12)
        self.norm.bias.requires_grad_(False)

    def forward(self, x):
        hidden = self.layer(x)
        hidden += x
        return self.layer(self.norm(hidden))[:, :3]


class SortLayer(nn.Module):
    def forward(self, x):
        return x.sort().values


MODELS = {
    "dense": lambda: nn.Sequential(
        nn.Linear(12, 20), nn.ReLU(True), nn.Linear(20, 7), nn.Tanh(), nn.Linear(7, 3)
    ),
    "dropout and batch norm": lambda: nn.Sequential(
        nn.Linear(12, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3)
    ),
    "convolutional": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2, 3)),
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(8, 3),
    ).to(memory_format=torch.channels_last),
    "tied weights": TiedWeights,
    "partly without rules": lambda: nn.Sequential(nn.Linear(12, 6), SortLayer(), nn.Linear(6, 3)),
}


def make_batches(count, device="cpu", dtype=torch.float64):
    inputs, labels = torch.randn(count, 5, 12, dtype=dtype), torch.randint(3, (count, 5))
    return list(zip(inputs.to(device), labels.to(device), strict=True))


def train_model(model, wrap, samples, steps=3, **options):
    model = copy.deepcopy(model)
    closure = wrap(lambda batch: compute_losses(model, batch))
    optimizer = szmod.SZMOD(model.named_parameters(), 0.1, seed=1, **{"smoothing": 1e-3} | options)
    losses = [optimizer.step(closure, samples=samples) for _ in range(steps)]
    return model, optimizer, torch.stack(losses), closure


def assert_training_matches_reference(model, samples, **options):
    actual, reference = (
        train_model(model, wrap, samples, **options) for wrap in (szmod.compile, lambda f: f)
    )
    for name, tensor in reference[0].state_dict().items():
        assert_close(actual[0].state_dict()[name], tensor)
    assert_close(actual[1].weights, reference[1].weights)
    assert_close(actual[2], reference[2])
    assert actual[1].nfev == reference[1].nfev
    return actual[3].explain()


@pytest.mark.parametrize("name", MODELS)
def test_step_matches_uncompiled_closure(name):
    explanation = assert_training_matches_reference(MODELS[name]().double(), make_batches(3))
    assert explanation.count("batched torch ops") == (2 if name == "partly without rules" else 0)


def test_step_uses_generated_code_on_every_target(target):
    explanation = assert_training_matches_reference(
        MODELS["dense"]().to(target, torch.float64), make_batches(1, target), steps=1
    )
    assert "0.weight, 240 variables: generated code" in explanation
    assert "becomes dense in addmm at" in explanation


@pytest.mark.parametrize(
    "options",
    [
        {"directions": szmod.Coordinates(block=50), "central": True, "bounds": (-0.4, 0.4)},
        {"directions": szmod.Random(4)},
        {"directions": szmod.Autograd()},
        {"weight_directions": szmod.Random(4), "update": "adam", "smoothing": 0.01},
    ],
)
@pytest.mark.parametrize("name", ["dense", "partly without rules"])
def test_step_matches_uncompiled_closure_for_each_direction_type(name, options):
    model = MODELS[name]().double()
    for parameter in model.parameters():
        parameter.data.clamp_(-0.4, 0.4)
    assert_training_matches_reference(model, make_batches(3), **options)


def test_backward_uses_current_training_mode():
    model, (batch,) = MODELS["dropout and batch norm"]().double(), make_batches(1)

    def reference():
        return compute_losses(model, batch)

    compiled = szmod.compile(reference)
    for training in (True, False, True):
        model.train(training)
        gradients = []
        for closure in (compiled, reference):
            state = copy.deepcopy(model.state_dict())
            model.zero_grad()
            szmod.SZMOD(model.parameters(), 0.0, smoothing=1e-3, seed=0).backward(closure)
            gradients.append(model[0].weight.grad)
            model.load_state_dict(state)
        assert_close(*gradients)


def test_backward_uses_fallback_for_bfloat16_and_autocast():
    weight, inputs = torch.ones(1, 2), torch.tensor([[2.0, 4.0]])
    for parameter, use_autocast in ((weight.bfloat16(), False), (weight, True)):
        closure = szmod.compile(
            lambda parameter=parameter: F.linear(inputs.to(parameter), parameter).sum()
        )
        with torch.autocast("cpu", torch.bfloat16, use_autocast):
            szmod.SZMOD([parameter], 0.0, smoothing=0.125).backward(closure)
        assert_close(parameter.grad, inputs)
        assert "batched torch ops" in closure.explain()


def test_backward_on_large_model_is_independent_of_thread_count(set_thread_count):
    model, inputs = nn.Linear(600, 500), torch.randn(4, 600)
    closure, gradients = szmod.compile(lambda: model(inputs).tanh().square().sum()), []
    for count in (1, 2):
        set_thread_count(count)
        model.zero_grad()
        szmod.SZMOD(model.parameters(), 0.0).backward(closure)
        gradients.append(model.weight.grad)
    assert are_identical(*gradients)
    (exact,) = torch.autograd.grad(closure(), model.weight)
    assert (gradients[0] - exact).norm() < 0.01 * exact.norm()
