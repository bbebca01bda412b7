"""Peak memory of a step beyond that of inference, in copies of the trained parameters.

python benchmarks/memory.py [--sizes 1e7 1e8]      Linux only: it reads /proc/self/status.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import szmod

WIDTH = 1024
CASES = {
    "Random(4)": (torch.float32, {"directions": szmod.Random(4)}),
    "Random(4), bfloat16": (torch.bfloat16, {"directions": szmod.Random(4)}),
    "Coordinates(block=4)": (torch.float32, {"directions": szmod.Coordinates(block=4)}),
    "Random(4), Adam": (torch.float32, {"directions": szmod.Random(4), "update": "adam"}),
    "Random(4), MoCo": (torch.float32, {"directions": szmod.Random(4), "weighting": szmod.MoCo()}),
    "backward() and torch's SGD": (torch.float32, None),
}


def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_bytes():
    """Resets the peak resident size, and returns the current one in bytes."""
    Path("/proc/self/clear_refs").write_text("5")
    return get_peak_bytes()


def make_problem(layer_count, dtype, options):
    """Returns the parameter size in bytes, an inference function and a training step function."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(layer_count)))
    inputs = torch.randn(4, WIDTH, dtype=dtype)

    def compute_losses():
        outputs = model(inputs).float()
        return outputs.square().mean(), (outputs - 1).abs().mean()

    if options is None:
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        step = lambda: optimizer.step(lambda: sum(compute_losses()).backward())  # noqa: E731
    else:
        optimizer = szmod.SZMOD(model.parameters(), 1e-6, **options)
        step = lambda: optimizer.step(compute_losses)  # noqa: E731
    return sum(p.nbytes for p in model.parameters()), torch.no_grad()(compute_losses), step


def measure_step_memory(size, dtype, options):
    """Returns the parameter bytes and the step's extra peak bytes. Run it in a new process."""
    # Warm up on one layer. That model stays alive, so that its memory is not reused.
    _, _, warm_up = make_problem(1, dtype, options)
    warm_up()
    parameter_bytes, infer, step = make_problem(round(size / WIDTH**2), dtype, options)
    reset_peak_bytes()
    infer()
    inference_bytes = get_peak_bytes()
    for _ in range(3):
        step()
    return parameter_bytes, get_peak_bytes() - inference_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1e7, 1e8])
    sizes = parser.parse_args().sizes
    print("| step | " + " | ".join(f"{size:.0e} parameters" for size in sizes) + " |")
    print("|---" * (1 + len(sizes)) + "|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, case in CASES.items():
            results = [pool.submit(measure_step_memory, size, *case).result() for size in sizes]
            cells = [
                f"{extra_bytes / 1e6:.0f} MB ({extra_bytes / parameter_bytes:.2f})"
                for parameter_bytes, extra_bytes in results
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
