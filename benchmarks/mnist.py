"""Compares the paper's exact step on its 784-512-10 network with first-order MoDo.

python benchmarks/mnist.py MNIST_DIRECTORY
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

import szmod
from szmod.experiments.datasets import load_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=500)
arguments = parser.parse_args()
train, test = (load_mnist(arguments.directory, is_train) for is_train in (True, False))


def make_batch(data, indices):
    return data.images[indices].flatten(1) / 127.5, data.labels[indices]


def compute_losses(model, sample):
    scores = model(sample[0].to(model[0].weight))
    probabilities, targets = scores.softmax(1), F.one_hot(sample[1], 10).to(scores)
    errors = F.mse_loss(probabilities, targets), F.huber_loss(probabilities, targets, delta=0.1)
    return torch.stack([F.cross_entropy(scores, sample[1]), *errors])


def estimate_gradient(model, closure, objective, **options):
    model.zero_grad()
    weighting = szmod.Static(torch.eye(3)[objective])
    szmod.SZMOD(model.parameters(), 0.0, weighting=weighting, **options).backward(closure)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def report_row_errors(model, stage):
    """Compares with float64 differences of the uncompiled function at 4,000 random coordinates."""
    sample, float64_model = make_batch(train, slice(32)), copy.deepcopy(model).double()
    compiled, errors = szmod.compile(lambda: compute_losses(model, sample)), []
    for objective in range(3):
        block = {"directions": szmod.Coordinates(block=4000), "seed": 0}
        expected = estimate_gradient(
            float64_model, lambda: compute_losses(float64_model, sample), objective, **block
        )
        actual = estimate_gradient(model, compiled, objective)[expected != 0]
        errors.append(f"{(actual - expected[expected != 0]).norm() / expected.norm():.2%}")
    print(f"Errors of the Jacobian's rows {stage}: {', '.join(errors)}")


def train_model(name, directions, wrap):
    model = copy.deepcopy(initial_model)
    closure = wrap(lambda sample: compute_losses(model, sample))
    optimizer = szmod.SZMOD(
        model.parameters(), 0.05, weighting=szmod.MoDo(1e-3), directions=directions
    )
    start_time = time.perf_counter()
    for step_indices in batch_indices:
        optimizer.step(closure, samples=[make_batch(train, indices) for indices in step_indices])
    seconds, (images, labels) = time.perf_counter() - start_time, make_batch(test, slice(None))
    with torch.no_grad():
        test_losses, is_correct = (
            compute_losses(model, (images, labels)),
            model(images).argmax(1) == labels,
        )
    formatted_losses = ", ".join(f"{loss:.5f}" for loss in test_losses)
    print(
        f"{name}: {seconds:.0f} s, test losses {formatted_losses}, "
        f"accuracy {is_correct.float().mean():.2%}"
    )
    return model, test_losses


torch.manual_seed(0)
initial_model = nn.Sequential(nn.Linear(784, 512), nn.Linear(512, 10))
batch_indices = torch.randint(50_000, (arguments.steps, 3, 32))
report_row_errors(initial_model, "at the start")
model, szmod_losses = train_model("SZMOD", None, szmod.compile)
_, first_order_losses = train_model("First-order MoDo", szmod.Autograd(), lambda closure: closure)
max_difference = (szmod_losses / first_order_losses - 1).abs().max()
print(f"Largest difference of the test losses: {max_difference:.2%}")
report_row_errors(model, "at the end")
