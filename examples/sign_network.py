"""Trains a network with sign activations on MNIST. Autograd's gradient for its first layer is zero.

python examples/sign_network.py MNIST_DIRECTORY
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import szmod
from szmod.experiments.datasets import load_mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", help="contains MNIST's four files; missing ones are downloaded")
parser.add_argument("--steps", type=int, default=600)
arguments = parser.parse_args()
train, test = (
    load_mnist(arguments.directory, is_train, download=True) for is_train in (True, False)
)

torch.manual_seed(0)
hidden, output = nn.Linear(784, 64), nn.Linear(64, 10)


def compute_scores(images: Tensor) -> Tensor:
    result: Tensor = output(hidden(images.flatten(1) / 255).sign())
    return result


@szmod.compile
def compute_losses(indices: Tensor) -> tuple[Tensor, Tensor]:
    scores, labels = compute_scores(train.images[indices]), train.labels[indices]
    return F.cross_entropy(scores, labels), F.mse_loss(
        scores.softmax(1), F.one_hot(labels, 10).float()
    )


def compute_accuracy() -> float:
    return (compute_scores(test.images).argmax(1) == test.labels).float().mean().item()


(gradient,) = torch.autograd.grad(compute_losses(torch.arange(128))[0], hidden.weight)
print(f"Largest first-layer gradient from autograd: {gradient.abs().max()}")

# The first layer's step size must be large enough to flip some signs.
groups = [{"params": hidden.parameters(), "smoothing": 0.5}, {"params": output.parameters()}]
optimizer = szmod.SZMOD(groups, lr=0.01, update="adam", central=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
for step in range(1, arguments.steps + 1):
    optimizer.step(compute_losses, samples=(torch.randint(len(train.labels), (128,)),))
    scheduler.step()
    if step % 100 == 0 or step == arguments.steps:
        print(f"step {step}: test accuracy {compute_accuracy():.1%}")
print(compute_losses.explain())
