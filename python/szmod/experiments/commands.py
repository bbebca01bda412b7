"""Implementations of `szmod reproduce`, `szmod train` and `szmod attack`."""

import importlib
from argparse import Namespace
from dataclasses import asdict
from functools import reduce
from pathlib import Path

import numpy as np

import szmod.robustness
from szmod._core.files import write_atomically
from szmod.experiments import attacks, datasets, settings, training
from szmod.experiments.architectures import ARCHITECTURES
from szmod.experiments.records import ResultStore
from szmod.experiments.user_images import load_images
from szmod.experiments.user_models import load_model

ADVERSARIAL_FILE_NAME = "adversarial.npz"


def run_reproduce(arguments: Namespace) -> None:
    name, experiment = arguments.name, settings.EXPERIMENTS[arguments.name]
    defaults = experiment.full if arguments.full else experiment.quick
    experiment_settings = reduce(settings.apply_override, arguments.set, defaults)
    output_directory = arguments.out or Path("results", f"{name}-full" if arguments.full else name)
    store = ResultStore(output_directory, {"experiment": name} | asdict(experiment_settings))
    inputs = {key: getattr(arguments, key) for key in arguments.input_names}
    importlib.import_module(f"szmod.experiments.{name}").run_experiment(
        store, experiment_settings, **inputs
    )
    store.write_settings()
    print(f"Wrote {output_directory}")


def run_train(arguments: Namespace) -> None:
    device, recipe = arguments.device, training.Recipe(arguments.epochs, arguments.width)
    test_set = datasets.load_cifar10(arguments.data_directory, False, arguments.download)
    classifiers = training.load_or_train_classifiers(
        arguments.names or list(ARCHITECTURES), arguments.out, recipe, device,
        lambda: datasets.load_cifar10(arguments.data_directory, True, arguments.download),
    )  # fmt: skip
    for classifier in classifiers:
        if classifier.recipe != recipe:
            print(f"{classifier.path} exists with other settings; delete it to retrain")
        scores = training.compute_scores(classifier.model, test_set.images.to(device))
        accuracy = (scores.argmax(1).cpu() == test_set.labels).double().mean()
        print(f"{classifier.path}: {classifier.recipe}, accuracy {accuracy:.1%}")


def run_attack(arguments: Namespace) -> None:
    dataset, names = _load_attack_images(arguments)
    model = load_model(arguments.model, arguments.device)
    options = {name: getattr(arguments, name) for name in arguments.option_names}
    source = {"model": arguments.model, "images": str(arguments.cifar10 or arguments.images)}
    store = ResultStore(
        arguments.out, source | {"first": arguments.first, "count": len(names)} | options
    )

    clean = dataset.images.to(arguments.device)
    result = szmod.robustness.sparse_attack(model, clean, dataset.labels, **options)
    with (
        write_atomically(store.directory / ADVERSARIAL_FILE_NAME) as temporary,
        temporary.open("wb") as file,
    ):
        np.savez_compressed(
            file,
            images=result.images.cpu().numpy(),
            labels=dataset.labels.numpy(),
            perturbation=result.perturbation.cpu().numpy(),
        )
    store.write_settings()
    metric_rows = attacks.compute_metrics(
        clean, result.images, result.success, result.first_success
    )
    per_image = zip(
        names, dataset.labels.tolist(), result.queries.tolist(), metric_rows, strict=True
    )
    store.write_csv(
        "images",
        [
            {"image": name, "label": label, "queries": queries} | row
            for name, label, queries, row in per_image
        ],
    )
    summary = attacks.summarize_metrics(metric_rows)
    store.write_table("summary", [{"needed no attack": len(names) - summary["images"]} | summary])
    attacks.draw_examples(store.directory, clean, result.images, metric_rows)
    print(f"Wrote {store.directory}")


def _load_attack_images(arguments: Namespace) -> tuple[datasets.LabeledImages, list[str]]:
    selection = slice(arguments.first, arguments.count and arguments.first + arguments.count)
    if arguments.cifar10:
        dataset = datasets.load_cifar10(arguments.cifar10, False, arguments.download)
        return dataset.select_with_names(selection)
    # The results would overwrite the input, or be read as one of its classes in the next run.
    if (arguments.out / ADVERSARIAL_FILE_NAME).resolve().is_relative_to(arguments.images.resolve()):
        raise ValueError(
            f"--out must be outside --images '{arguments.images}', got '{arguments.out}'"
        )
    return load_images(arguments.images, selection)
