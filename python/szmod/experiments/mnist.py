"""Figure 3: parameter sweeps on MNIST with three losses, through `szmod.compile`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import szmod
from szmod.experiments import datasets
from szmod.experiments.parameter_sweeps import ERROR_NAMES, LINE_STYLES, run_parameter_sweep
from szmod.experiments.records import ResultStore, Row, hash_tensors
from szmod.experiments.settings import MnistSettings

Batch = tuple[Tensor, Tensor]


def compute_losses(logits: Tensor, labels: Tensor) -> Tensor:
    probabilities, targets = logits.softmax(1), functional.one_hot(labels, 10).to(logits.dtype)
    return torch.stack(
        [
            functional.cross_entropy(logits, labels),
            functional.mse_loss(probabilities, targets),
            functional.huber_loss(probabilities, targets, delta=0.1),
        ]
    )


def run_experiment(
    store: ResultStore, settings: MnistSettings, data_directory: Path, download: bool
) -> None:
    splits = (
        datasets.load_mnist(data_directory, True, download),
        datasets.load_mnist(data_directory, False, download),
    )
    train, test = (
        (split.images[:count].flatten(1) / 127.5, split.labels[:count])
        for split, count in zip(splits, (settings.samples, None), strict=True)
    )

    def run_trial(
        method: str, seed: int, alpha: float, gamma: float, report_steps: Sequence[int]
    ) -> Iterator[Row]:
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Linear(train[0].shape[1], settings.hidden), nn.Linear(settings.hidden, 10)
        )

        def eager_closure(batch: Batch) -> Tensor:
            return compute_losses(model(batch[0]), batch[1])

        closure = szmod.compile(eager_closure) if method == "SZMOD" else eager_closure
        directions = szmod.Coordinates() if method == "SZMOD" else szmod.Autograd()
        optimizer = szmod.SZMOD(
            model.parameters(), alpha, weighting=szmod.MoDo(gamma), directions=directions, seed=seed
        )
        with suppress(szmod.NonFiniteError):  # the largest rates diverge
            for step in range(1, report_steps[-1] + 1):
                batch_indices = torch.randint(len(train[1]), (3, settings.batch_size))
                optimizer.step(
                    closure,
                    samples=[(train[0][indices], train[1][indices]) for indices in batch_indices],
                )
                if step in report_steps:
                    yield _compute_metrics(model, optimizer.weights, train, test)

    metric_names = (*ERROR_NAMES, "accuracy")
    input_hash = hash_tensors(*splits[0], *splits[1])
    run_parameter_sweep(
        store, "figure3", settings, run_trial, list(LINE_STYLES), metric_names, input_hash
    )


def _compute_metrics(model: nn.Module, weights: Any, train: Batch, test: Batch) -> Row:
    parameters = dict(model.named_parameters())

    def compute_objectives(x: Tensor, batch: Batch) -> Tensor:
        chunks = x.split([tensor.numel() for tensor in parameters.values()])
        values = {
            name: chunk.view_as(parameters[name])
            for name, chunk in zip(parameters, chunks, strict=True)
        }
        return compute_losses(torch.func.functional_call(model, values, batch[0]), batch[1])

    x = nn.utils.parameters_to_vector(parameters.values())
    errors = szmod.metrics.errors(compute_objectives, x, weights, train=train, population=test)
    return errors._asdict() | {
        "accuracy": float((model(test[0]).argmax(1) == test[1]).double().mean())
    }
