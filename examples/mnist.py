"""Trains a small MNIST classifier on three losses at once, with no gradients.

python examples/mnist.py DIRECTORY [--download]
"""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

import szmod
from szmod.experiments import datasets

BATCH_SIZE = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", help="contains MNIST's four files, gzipped or not")
parser.add_argument("--download", action="store_true", help="download missing files")
parser.add_argument("--steps", type=int, default=6000)
arguments = parser.parse_args()

train = datasets.load_mnist(arguments.directory, train=True, download=arguments.download)
test = datasets.load_mnist(arguments.directory, train=False, download=arguments.download)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(14 * 14, 24), nn.ReLU(), nn.Linear(24, 10))
optimizer = szmod.SZMOD(model.parameters(), lr=5e-3, directions=szmod.Random(32), update="adam")
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)


def make_batch(images, labels):
    pixels = functional.avg_pool2d(images / 255, 2).flatten(1)
    return (pixels - 0.13) / 0.3, functional.one_hot(labels, 10).float()


def compute_losses(batch):
    inputs, targets = batch
    scores = model(inputs)
    probabilities = scores.softmax(1)
    return (
        functional.cross_entropy(scores, targets),
        functional.mse_loss(probabilities, targets),
        functional.huber_loss(probabilities, targets, delta=0.1),
    )


@torch.no_grad()
def print_progress(step):
    inputs, _ = batch = make_batch(test.images, test.labels)
    accuracy = (model(inputs).argmax(1) == test.labels).float().mean()
    columns = " ".join(f"{loss:13.5f}" for loss in compute_losses(batch))
    print(f"{step:>6} {time.perf_counter() - start_time:7.1f} {columns} {accuracy:13.1%}")


print(f"{'step':>6} seconds cross-entropy {'squared':>13} {'Huber':>13} test accuracy")
start_time = time.perf_counter()
print_progress(0)
for step in range(1, arguments.steps + 1):
    indices = torch.randint(len(train.labels), (BATCH_SIZE,))
    optimizer.step(
        compute_losses, samples=(make_batch(train.images[indices], train.labels[indices]),)
    )
    scheduler.step()
    if step % 1000 == 0 or step == arguments.steps:
        print_progress(step)
print(f"{optimizer.nfev:,} forward passes; final weights {optimizer.weights.numpy().round(3)}")
