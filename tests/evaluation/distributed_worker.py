"""The script of each rank under torchrun. It saves its outputs for test_distributed.py."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import szmod

DIRECTIONS = [szmod.Coordinates(), szmod.Coordinates(block=5), szmod.Random(5), szmod.Autograd()]
DATA = torch.arange(36.0, dtype=torch.float64).view(12, 3).sin()


def train(rows, directions, dropout, model_seed, **options):
    torch.manual_seed(model_seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(dropout)).double()
    optimizer = szmod.SZMOD(model.parameters(), 0.1, directions=directions, central=True, **options)
    for _ in range(4):
        losses = optimizer.step(lambda: (model(rows) - 1).square().mean(0))
    x = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    return torch.cat([x, optimizer.weights, losses]), optimizer.nfev


def run_failing_step(closure, **options):
    x = torch.ones(4)
    optimizer = szmod.SZMOD([x], 0.1, process_group=dist.group.WORLD, **options)
    try:
        optimizer.step(lambda: closure(x))
    except (ArithmeticError, RuntimeError, ValueError) as error:
        is_unchanged = x.tolist() == [1] * 4
        optimizer.step(lambda: x.sum())
        return str(error), is_unchanged, x


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    outputs = {}
    for split, directions, dropout in itertools.product(("data", "probes"), DIRECTIONS, (0.0, 0.3)):
        rows = DATA[rank::world_size] if split == "data" else DATA
        options = {"process_group": dist.group.WORLD, "split": split}
        outputs[split, repr(directions), dropout] = train(
            rows, directions, dropout, rank, **options
        )
    outputs["raises"] = run_failing_step(lambda x: x.sum() if rank != 1 or x[2] == 1 else 1 / 0)
    outputs["nan"] = run_failing_step(
        lambda x: x.sum() * (1 if x[1] == 1 else torch.nan), split="probes"
    )
    outputs["different data"] = run_failing_step(lambda x: x.sum() + rank, split="probes")
    torch.save(outputs, Path(sys.argv[1]) / str(rank))
    dist.destroy_process_group()
