"""`sparse_attack` and its result."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import convert_like_input
from szmod._core.validation import check_bool, check_callable, check_integer, format_value
from szmod._runtime.driver import Driver
from szmod.robustness import _arguments
from szmod.robustness._classifier import Classifier, enter_eval_mode
from szmod.robustness._paper_method import PaperAttack, check_paper_arguments
from szmod.robustness._search import SearchAttack
from szmod.robustness._trials import Budget, Trials
from szmod.robustness._weights import Rule


@dataclass(frozen=True)
class AttackResult:
    """One entry for each image. Arrays are tensors if the images were, and else NumPy arrays.

    Attributes:
        images: The adversarial image with the smallest change; the clean image if there is none.
        success: Whether the model misclassifies it.
        queries: How many versions of the image the model was sent, the clean one included.
        first_success: The first misclassified query: 1 for the clean image, and 0 for none.
        pixels: How many pixels differ.
        l2: The norm of the change, with channels in [0, 1].
        perturbation: What was added before clipping to [0, 1]; one for all images if universal.
        seed: Repeats the attack.

    Example:
        >>> import szmod, torch
        >>> images = torch.full((1, 1, 2, 2), 200, dtype=torch.uint8)
        >>> model = lambda batch: batch.flatten(1)[:, :2]  # the brighter of two pixels
        >>> result = szmod.robustness.sparse_attack(model, images, [0], pixels=1, seed=0)
        >>> result.success, result.pixels
        (tensor([True]), tensor([1]))
    """

    images: Any
    success: Any
    queries: Any
    first_success: Any
    pixels: Any
    l2: Any
    perturbation: Any
    seed: int


def sparse_attack(
    model: Callable[[Any], Any],
    images: Any,
    labels: Any,
    *,
    pixels: int | float,
    max_change: float = 0.5,
    max_queries: int = 1000,
    targets: Any = None,
    universal: bool = False,
    three_valued: bool = False,
    method: str = "search",
    weighting: Rule | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> AttackResult:
    """Search for the smallest change of a few pixels that makes `model` misclassify each image.

    Args:
        model: Takes a batch of images in [0, 1], and returns logits or probabilities.
        images: Count x channels x height x width; uint8, or multiples of 1/255 in [0, 1].
            With NumPy images, the model and the result use NumPy.
        labels: The true class of each image.
        pixels: How many pixels may change, in all their channels; a float is a fraction of them.
        max_change: How far a channel may move, on the scale of [0, 1].
        max_queries: How many versions of each image the model may be sent.
        targets: The class that each image, or every image, must be assigned.
        universal: Whether to find one perturbation for as many of the images as possible.
        three_valued: Whether a channel moves only by `-max_change`, 0 or `max_change`.
        method: "search", or "paper" for the paper's full sweeps and gradient steps.
        weighting: The rule for the weights on margin and L2: `Balanced`, `MoDo` or `Static`.
        batch_size: The maximum number of images in one call of the model; by default, all.
        progress: Whether to show a bar; by default, for long runs on a terminal.
        seed: Fixes all randomness. By default it is random, and kept in the result.

    Returns:
        An `AttackResult`. An exception that ends the search has one as its `result`.

    Raises:
        TypeError, ValueError: An argument or the model's output is invalid.
        NonFiniteError: The model's output is NaN or infinite.
        MemoryError: The images do not fit in memory.

    Example:
        >>> import szmod, torch
        >>> images = torch.tensor([[[[200, 100]]]], dtype=torch.uint8)
        >>> model = lambda batch: batch.flatten(1)  # the brighter pixel
        >>> result = szmod.robustness.sparse_attack(model, images, [0], pixels=1, seed=0)
        >>> model(result.images).argmax(1)
        tensor([1])
    """
    check_callable("model", model)
    with _translate_out_of_memory(images):
        clean, levels, in_bytes = _arguments.check_images(images)
        budget = Budget(
            _arguments.check_pixel_count(pixels, clean.shape[2] * clean.shape[3]),
            _arguments.check_max_change(max_change),
            check_integer("max_queries", max_queries, 1),
            check_bool("three_valued", three_valued),
        )
        labels = _arguments.check_classes("labels", labels, len(clean))
        targets = (
            None if targets is None else _arguments.check_classes("targets", targets, len(clean))
        )
        check_bool("universal", universal)
        rule = _arguments.check_rule(method, weighting)
        if method == "paper":
            check_paper_arguments(clean, budget)
        batch_size = _arguments.MAX_VALUES if batch_size is None else batch_size
        batch_size = check_integer("batch_size", batch_size, 1)
        if progress is not None:
            check_bool("progress", progress)
        seed = secrets.randbits(63) if seed is None else check_integer("seed", seed, 0)

        # Made first, so that a lack of memory shows before the work and not after it.
        arrays = _make_clean_result(clean, universal)
        with enter_eval_mode(model):
            as_numpy = not isinstance(images, Tensor)
            classifier = Classifier(model, clean, labels, targets, batch_size, as_numpy)
            rows, is_misclassified = np.arange(len(clean)), classifier.clean_margins < 0
            groups = rows[None] if universal else rows[~is_misclassified, None]
            trials = (
                None
                if is_misclassified.all()
                else Trials(classifier, clean, levels, groups, budget)
            )

            def make_result(*_: object) -> AttackResult:
                if trials:
                    _write_best(trials, arrays)
                if in_bytes:
                    arrays["images"] = arrays["images"].mul_(255).round_().byte()
                if universal:
                    arrays["perturbation"] = arrays["perturbation"][0]
                fields = {name: convert_like_input(images, a) for name, a in arrays.items()}
                return AttackResult(seed=seed, **fields)

            if trials is None:
                return make_result()
            is_paper = method == "paper"
            solver = PaperAttack(trials, rule) if is_paper else SearchAttack(trials, rule, seed)
            return Driver(solver, make_result).run(progress, evaluate=trials.evaluate)


def _make_clean_result(clean: Tensor, universal: bool) -> dict[str, Tensor]:
    """The result's arrays, as they stay for the images that are misclassified already."""
    ones = clean.new_ones(len(clean), dtype=torch.int64)
    return {
        "images": clean.clone(),
        "success": ones.bool(),
        "queries": ones.clone(),
        "first_success": ones,
        "pixels": torch.zeros_like(ones),
        "l2": torch.zeros_like(ones, dtype=torch.float64),
        "perturbation": torch.zeros_like(clean[:1] if universal else clean),
    }


def _write_best(trials: Trials, arrays: dict[str, Tensor]) -> None:
    rows, (indices, deltas) = trials.rows, trials.best
    applied, batches = trials.apply(trials.best)
    parts = torch.from_numpy(rows.ravel()).split(trials.classifier.batch_size)
    for part, batch in zip(parts, batches, strict=True):
        arrays["images"][part] = batch
    for name, values in (
        ("success", trials.is_adversarial),
        ("queries", trials.classifier.queries[rows]),
        ("first_success", trials.first_success * trials.is_adversarial),
        ("pixels", applied.any(2).sum(2)),
        ("l2", np.linalg.norm(applied, axis=(2, 3)) / 255),
    ):
        arrays[name][rows] = torch.from_numpy(values).to(arrays[name])
    added = arrays["perturbation"].flatten(2)
    entries = rows[:, :1, None], np.arange(added.shape[1])[:, None], indices[:, None]
    added[tuple(map(torch.tensor, entries))] = torch.from_numpy(deltas / 255).to(added)


@contextmanager
def _translate_out_of_memory(images: Any) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has no exception of its own for a lack of main memory.
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):
            raise
        raise MemoryError(
            f"too little memory for images, a {format_value(images)}; "
            "attack fewer at a time, or lower batch_size"
        ) from error
