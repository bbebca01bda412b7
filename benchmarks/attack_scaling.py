"""Overhead and memory of the attack and of the baseline, as each size grows tenfold.

    python benchmarks/attack_scaling.py

Time in the model, a small linear one, is excluded. Each run has a separate process.
"""

import multiprocessing
import resource
import time

import torch
from attack import run_random_search, run_sparse_attack

BASE_SIZES = {"images": 100, "side": 32, "pixels": 20, "classes": 10, "queries": 200}
SIZE_OVERRIDES = [
    {},
    {"images": 1000},
    {"side": 100},
    {"pixels": 200},
    {"classes": 100},
    {"queries": 2000},
    {"images": 1, "queries": 2000},
]


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_overhead(method, image_count, side_length, pixels, class_count, queries):
    torch.manual_seed(0)
    images = torch.randint(256, (image_count, 3, side_length, side_length), dtype=torch.uint8)
    weights, model_seconds = torch.randn(300, class_count), 0.0

    def model(batch):
        nonlocal model_seconds
        start = time.process_time()
        scores = (batch.flatten(1)[:, :300] - 0.5) @ weights
        model_seconds += time.process_time() - start
        return scores

    labels = torch.cat([model(chunk / 255).argmax(1) for chunk in images.split(10)])
    method(model, images[:1], labels[:1], None, 0, pixels, 40)  # warm-up
    model_seconds, initial_megabytes, start = 0.0, get_peak_megabytes(), time.process_time()
    method(model, images, labels, None, 0, pixels, queries)
    seconds = time.process_time() - start - model_seconds
    megabytes = get_peak_megabytes() - initial_megabytes
    return f"{seconds:.2f} s, {seconds / queries * 1e3:.2f} ms, {megabytes:.0f} MB"


if __name__ == "__main__":
    print(f"{BASE_SIZES}: total time, time per query, and memory")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for override in SIZE_OVERRIDES:
            sizes = (BASE_SIZES | override).values()
            szmod_result, baseline_result = (
                pool.apply(measure_overhead, (method, *sizes))
                for method in (run_sparse_attack, run_random_search)
            )
            print(
                f"{override!s:32} sparse_attack {szmod_result:30} peer {baseline_result}",
                flush=True,
            )
