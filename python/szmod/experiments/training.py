"""Trains the classifiers of Table 1 with backpropagation, and saves them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from szmod._core.files import write_atomically
from szmod.experiments.architectures import ARCHITECTURES
from szmod.experiments.datasets import LabeledImages
from szmod.experiments.records import prepare_output_directory
from szmod.experiments.settings import parse_number

FORMAT_VERSION = "1"
BATCH_SIZE = 128


class Recipe(NamedTuple):
    epochs: int
    width: float

    def __str__(self) -> str:
        return f"width {self.width}, epochs {self.epochs}"


class StoredClassifier(NamedTuple):
    path: Path
    model: nn.Module
    recipe: Recipe


def load_or_train_classifiers(
    names: Sequence[str],
    directory: Path,
    recipe: Recipe,
    device: str,
    load_dataset: Callable[[], LabeledImages],
) -> Iterator[StoredClassifier]:
    """Loads each classifier from `directory`, whatever its recipe, training missing ones first."""
    if unknown_names := [name for name in names if name not in ARCHITECTURES]:
        raise ValueError(
            f"the architectures are {', '.join(ARCHITECTURES)}, got '{unknown_names[0]}'"
        )
    load_dataset = cache(load_dataset)
    for name in dict.fromkeys(names):
        path = directory / f"{name}.safetensors"
        if not path.exists():
            prepare_output_directory(directory)
            save_classifier(
                train_classifier(name, load_dataset(), recipe, device), path, name, recipe
            )
        yield load_classifier(path, device)


def train_classifier(name: str, dataset: LabeledImages, recipe: Recipe, device: str) -> nn.Module:
    epochs, width = recipe
    torch.manual_seed(0)
    model = ARCHITECTURES[name](width).to(device)
    batch_count = -(-len(dataset.labels) // BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, total_steps=epochs * batch_count
    )
    batches = (
        batch
        for _ in range(epochs)
        for batch in torch.randperm(len(dataset.labels)).split(BATCH_SIZE)
    )
    for indices in tqdm(batches, name, epochs * batch_count, unit="batch", disable=None):
        images = _augment_images(dataset.images[indices].to(device) / 255)
        loss = nn.functional.cross_entropy(model(images), dataset.labels[indices].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


def _augment_images(images: Tensor) -> Tensor:
    """Shifts the batch by up to two pixels, and flips half of it horizontally."""
    top, left = torch.randint(5, (2,)).tolist()
    shifted = nn.functional.pad(images, (2,) * 4, "reflect")[..., top : top + 32, left : left + 32]
    return torch.cat([shifted[: len(images) // 2].flip(-1), shifted[len(images) // 2 :]])


@torch.no_grad()
def compute_scores(model: Callable[[Tensor], Any], images: Tensor) -> Tensor:
    return torch.cat([torch.as_tensor(model(batch / 255)) for batch in images.split(50)])


def save_classifier(model: nn.Module, path: Path, name: str, recipe: Recipe) -> None:
    metadata = {"version": FORMAT_VERSION, "name": name} | recipe._asdict()
    with write_atomically(path) as temporary:
        save_file(
            model.state_dict(), temporary, {key: str(value) for key, value in metadata.items()}
        )


def load_classifier(path: Path, device: str) -> StoredClassifier:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"'{path}' is truncated or corrupt: {error}") from error
    if metadata.get("version") != FORMAT_VERSION or metadata.get("name") not in ARCHITECTURES:
        raise ValueError(
            f"'{path}' was not written by this version of `szmod train`; "
            "for other weights, pass the code that loads them as FILE.py:NAME"
        )
    try:
        recipe = Recipe(int(metadata["epochs"]), parse_number("width", metadata["width"], float))
        model = ARCHITECTURES[metadata["name"]](recipe.width)
        model.load_state_dict(load_file(path))
    except (KeyError, ValueError, RuntimeError) as error:
        raise ValueError(f"'{path}' does not match its metadata: {metadata}") from error
    return StoredClassifier(path, model.to(device).eval(), recipe)
