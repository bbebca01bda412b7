"""Compares `sparse_attack` with random search plus a shrink phase, on CIFAR-10 classifiers.

    python benchmarks/attack.py --data DIRECTORY --model FILE.py:NAME [--targeted] [--ablation]

Both have the same images, pixel budget, change limit and query budget, and query 8-bit images only.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import szmod
from szmod.experiments import attacks, datasets, training
from szmod.experiments.records import ResultStore, group_rows, hash_tensors
from szmod.experiments.user_models import load_model
from szmod.robustness import sparse_attack

MAX_PIXELS, MAX_CHANGE_LEVELS, MAX_QUERIES, BATCH_SIZE = 20, 127, 1000, 50
SHRINK_RATE = 0.01
BASELINE_NAME = "random search + shrink"
ABLATION_WEIGHTINGS = {
    "MoDo(1e-3)": szmod.MoDo(1e-3),
    "MoDo(1e-5)": szmod.MoDo(1e-5),
    **{f"Static(1, {ratio})": szmod.Static([1, ratio]) for ratio in (0, 1, 3, 10, 30)},
}


@torch.no_grad()
def run_random_search(model, images, labels, targets, seed, pixels=MAX_PIXELS, queries=MAX_QUERIES):
    """Swaps pixels at extreme values, in the style of Sparse-RS, until the image is misclassified.

    It then keeps those pixels. Every fourth query tries a smaller scale, and the others try to
    lower the margin at the same L2, which beat shrinking one pixel at a time by a third.
    """
    torch.manual_seed(seed)
    clean = images.flatten(2).mT.float()
    image_count, pixel_count, channels = clean.shape
    image_indices = torch.arange(image_count)[:, None]
    classes = (labels if targets is None else targets)[:, None]

    def clip_perturbation(pixel_indices, values):
        clean_values = clean[image_indices, pixel_indices]
        return (clean_values + values.clamp(-MAX_CHANGE_LEVELS, MAX_CHANGE_LEVELS)).round().clamp(
            0, 255
        ) - clean_values

    def apply_perturbation(pixel_indices, values):
        return clean.index_put((image_indices, pixel_indices), values, accumulate=True).mT.reshape(
            images.shape
        )

    def compute_margins(pixel_indices, values):
        scores = model(apply_perturbation(pixel_indices, values) / 255)
        class_margin = scores.gather(1, classes)[:, 0] - scores.scatter(
            1, classes, -torch.inf
        ).amax(1)
        return class_margin if targets is None else -class_margin

    def sample_extreme_values():
        return MAX_CHANGE_LEVELS * torch.randn(image_count, pixels, channels).sign()

    def compute_norms(values):
        return values.norm(dim=(1, 2), keepdim=True).clamp(min=1)

    pixel_indices = torch.rand(image_count, pixel_count).topk(pixels).indices
    values = clip_perturbation(pixel_indices, sample_extreme_values())
    margin = compute_margins(pixel_indices, values)
    first_success = 2 * (margin < 0)  # query 1 is the clean image, as for sparse_attack
    for query in range(3, queries + 1):
        is_adversarial, order = margin < 0, torch.rand(image_count, pixels).argsort(1)
        is_swapped = (order < max(1, round(0.3 * pixels * 0.5 ** (query / 40)))) & ~is_adversarial[
            :, None
        ]
        unused_indices = (
            torch.rand(image_count, pixel_count).scatter(1, pixel_indices, -1).topk(pixels).indices
        )
        new_pixel_indices = torch.where(is_swapped, unused_indices, pixel_indices)
        if is_scaling_query := query % 4 == 0:
            shrunk = values * (1 - SHRINK_RATE * 10 ** torch.rand(image_count, 1, 1))
        else:
            color_direction = (
                torch.randn(image_count, pixels, 1) + torch.randn(image_count, pixels, channels) / 2
            )
            step_size = compute_norms(values) / (pixels * channels) ** 0.5
            shrunk = clip_perturbation(
                pixel_indices, values + (order == 0)[..., None] * step_size * color_direction
            )
            shrunk *= compute_norms(values) / compute_norms(shrunk)
        initial_phase_values = torch.where(is_swapped[..., None], sample_extreme_values(), values)
        new_values = clip_perturbation(
            new_pixel_indices,
            torch.where(is_adversarial[:, None, None], shrunk, initial_phase_values),
        )
        new_margin = compute_margins(new_pixel_indices, new_values)
        is_accepted = new_margin < torch.where(is_adversarial & is_scaling_query, 0, margin)
        pixel_indices[is_accepted], values[is_accepted], margin[is_accepted] = (
            new_pixel_indices[is_accepted],
            new_values[is_accepted],
            new_margin[is_accepted],
        )
        first_success[(margin < 0) & (first_success == 0)] = query
    return apply_perturbation(pixel_indices, values).byte(), margin < 0, first_success


def run_sparse_attack(
    model, images, labels, targets, seed, pixels=MAX_PIXELS, queries=MAX_QUERIES, weighting=None
):
    result = sparse_attack(
        model, images, labels, pixels=pixels, max_change=MAX_CHANGE_LEVELS / 255,
        max_queries=queries, targets=targets, weighting=weighting, seed=seed,
    )  # fmt: skip
    return result.images, result.success, result.first_success


def compare_methods(store, name, test_set, methods, arguments):
    model = load_model(name, "cpu")
    scores = training.compute_scores(model, test_set.images)
    correct_indices = (scores.argmax(1) == test_set.labels).nonzero()[: arguments.images, 0]

    def attack_batch(method, start, stop):
        indices = correct_indices[start:stop]
        images, labels = test_set.images[indices], test_set.labels[indices]
        targets = (labels + 1 + indices % 9) % 10 if arguments.targeted else None
        adversarial, success, first_success = methods[method](
            model, images, labels, targets, seed=start
        )
        predictions = training.compute_scores(model, adversarial).argmax(1)
        success = success & (
            predictions == targets if arguments.targeted else predictions != labels
        )
        perturbation = (adversarial.int() - images.int()).abs()
        assert (
            perturbation.max() <= MAX_CHANGE_LEVELS
            and perturbation.any(1).sum((1, 2)).max() <= MAX_PIXELS
        )
        return attacks.compute_metrics(images, adversarial, success, first_success)

    jobs = [
        {"method": method, "start": start, "stop": min(start + BATCH_SIZE, len(correct_indices))}
        for start in range(0, len(correct_indices), BATCH_SIZE)
        for method in methods
    ]
    results = group_rows(
        store.run_jobs(attack_batch, jobs, name + hash_tensors(*test_set)), "method"
    )
    for (method,), rows in results.items():
        # Means over different images would reward a method for failing on the hard ones.
        l2_pairs = [
            (a["l2"], b["l2"])
            for a, b in zip(rows, results[BASELINE_NAME,], strict=True)
            if a["success"] and b["success"]
        ]
        method_l2, baseline_l2 = torch.tensor(l2_pairs).view(-1, 2).mean(0)
        yield (
            {"model": Path(name).name, "method": method}
            | attacks.summarize_metrics(rows)
            | {"L2 / peer's": float(method_l2 / baseline_l2)}
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10's binary files")
    parser.add_argument("--model", action="append", required=True, help="as for `szmod attack`")
    parser.add_argument("--images", type=int, default=100, help="of those classified correctly")
    parser.add_argument("--first", type=int, default=1000, help="lower indices were for tuning")
    parser.add_argument("--targeted", action="store_true")
    parser.add_argument("--ablation", action="store_true", help="also run other weight rules")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results/attack-benchmark"),
        help="delete it to discard cached results",
    )
    arguments = parser.parse_args()

    selection = slice(arguments.first, arguments.first + 1000)
    test_set = datasets.LabeledImages(
        *(part[selection] for part in datasets.load_cifar10(arguments.data, False))
    )
    methods = {"sparse_attack": run_sparse_attack, BASELINE_NAME: run_random_search}
    if arguments.ablation:
        methods |= {
            name: partial(run_sparse_attack, weighting=weighting)
            for name, weighting in ABLATION_WEIGHTINGS.items()
        }
    store = ResultStore(arguments.out, {"targeted": arguments.targeted})
    table = [
        row
        for name in arguments.model
        for row in compare_methods(store, name, test_set, methods, arguments)
    ]
    store.write_table("comparison", table)


if __name__ == "__main__":
    main()
