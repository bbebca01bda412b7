"""Table 1: sparse adversarial examples on CIFAR-10."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from szmod.experiments import attacks, datasets, training
from szmod.experiments.records import ResultStore, Row, hash_tensors
from szmod.experiments.settings import Cifar10Settings
from szmod.experiments.user_models import Model, load_model
from szmod.robustness import sparse_attack

IMAGES_PER_RUN = 50


def run_experiment(
    store: ResultStore,
    settings: Cifar10Settings,
    data_directory: Path,
    download: bool,
    model_directory: Path | None,
    user_model_names: Sequence[str],
    device: str,
) -> None:
    selection = slice(settings.first, settings.first + settings.scored)
    dataset = datasets.load_cifar10(data_directory, False, download)
    selected, _ = dataset.select_with_names(selection)
    test_set = datasets.LabeledImages(selected.images.to(device), selected.labels.to(device))
    user_models = [
        (Path(name).name, "as given", load_model(name, device)) for name in user_model_names
    ]
    _check_attack_inputs(settings, [model for _, _, model in user_models], test_set)

    recipe = training.Recipe(settings.epochs, settings.width)
    # Classifiers in the default directory are reused only if their recipe matches.
    default_directory = store.directory / "models"
    models: list[tuple[str, str, Model]] = []
    for classifier in training.load_or_train_classifiers(
        settings.architectures, model_directory or default_directory, recipe, device,
        lambda: datasets.load_cifar10(data_directory, True, download),
    ):  # fmt: skip
        if model_directory is None and classifier.recipe != recipe:
            raise ValueError(
                f"'{classifier.path}' has {classifier.recipe}, not {recipe}; "
                f"choose another --out, or keep it with --trained {default_directory}"
            )
        models.append((classifier.path.stem, str(classifier.recipe), classifier.model))

    image_rows, table = [], []
    for name, origin, model in [*models, *user_models]:
        accuracy, attack_rows = _attack_model(store, settings, name, model, test_set)
        image_rows += attack_rows
        model_columns = {"model": name, "trained": origin, "accuracy": accuracy}
        for pixel_fraction in dict.fromkeys(settings.shares):
            summary = attacks.summarize_metrics(
                [row for row in attack_rows if row["share"] == pixel_fraction]
            )
            table.append(model_columns | {"pixels": f"{pixel_fraction * 100:g}%"} | summary)
    store.write_csv("images", image_rows)
    store.write_table("table1", table)


def _check_attack_inputs(
    settings: Cifar10Settings, user_models: Sequence[Model], test_set: datasets.LabeledImages
) -> None:
    """Validates the settings and user models before training, which takes minutes."""
    if not user_models and not settings.architectures:
        raise ValueError("architectures is empty, and no --model is given")
    for model in user_models:
        sparse_attack(model, test_set.images[:2], test_set.labels[:2], pixels=1, max_queries=1)
    for pixel_fraction in settings.shares:
        # A constant misclassification ends the attack after one query.
        sparse_attack(
            lambda _: [[0, 1]],
            test_set.images[:1],
            0,
            **_make_attack_options(settings, pixel_fraction),
        )


def _make_attack_options(settings: Cifar10Settings, pixel_fraction: float) -> dict[str, Any]:
    forwarded_names = ("method", "max_change", "max_queries")
    return {"pixels": pixel_fraction, "progress": False} | {
        name: getattr(settings, name) for name in forwarded_names
    }


def _attack_model(
    store: ResultStore,
    settings: Cifar10Settings,
    name: str,
    model: Model,
    test_set: datasets.LabeledImages,
) -> tuple[float, list[Row]]:
    scores = training.compute_scores(model, test_set.images)
    is_correct = scores.argmax(1) == test_set.labels
    correct_indices = is_correct.nonzero()[: settings.images, 0]

    # The parameter names are keys of the stored rows.
    def attack_batch(model_name: str, share: float, start: int) -> list[Row]:
        indices = correct_indices[start : start + IMAGES_PER_RUN]
        images, options = test_set.images[indices], _make_attack_options(settings, share)
        result = sparse_attack(
            model, images, test_set.labels[indices], seed=settings.seed + start, **options
        )
        rows = attacks.compute_metrics(images, result.images, result.success, result.first_success)
        return [
            {"image": settings.first + i} | row
            for i, row in zip(indices.tolist(), rows, strict=True)
        ]

    jobs = [
        {"model_name": name, "share": share, "start": start}
        for share in dict.fromkeys(settings.shares)
        for start in range(0, len(correct_indices), IMAGES_PER_RUN)
    ]
    # Hashing the scores invalidates cached results when the model is retrained.
    input_hash = hash_tensors(*test_set, scores.to(torch.bfloat16).float())
    return float(is_correct.double().mean()), store.run_jobs(attack_batch, jobs, input_hash)
