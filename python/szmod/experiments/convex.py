"""Figure 2: parameter sweeps on the strongly convex problem."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import szmod
from szmod.experiments.parameter_sweeps import ERROR_NAMES, run_parameter_sweep
from szmod.experiments.records import ResultStore, Row
from szmod.experiments.settings import ConvexSettings


class ProblemInstance(NamedTuple):
    """A problem that is linear in z, so `population` need only hold the population's mean."""

    problem: szmod.problems.Quadratic | szmod.problems.Toy
    x0: Tensor
    data: Tensor
    population: Tensor

    def compute_errors(self, result: szmod.Result) -> Row:
        datasets = {"train": self.data, "population": self.population}
        return szmod.metrics.errors(self.problem, result.x, result.weights, **datasets)._asdict()


def make_quadratic_instance(variable_count: int, sample_count: int, seed: int) -> ProblemInstance:
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(1 + sample_count, variable_count, generator=generator, dtype=torch.float64)
    # Seed the matrix separately, or its rotation would reuse the random numbers of `noise`.
    problem = szmod.problems.Quadratic.random(
        variable_count, int(torch.randint(2**31, (), generator=generator))
    )
    return ProblemInstance(problem, noise[0], 1 + noise[1:], torch.ones_like(noise[:1]))


def run_experiment(store: ResultStore, settings: ConvexSettings) -> None:
    def run_trial(
        method: str, seed: int, alpha: float, gamma: float, report_steps: Sequence[int]
    ) -> Iterator[Row]:
        instance = make_quadratic_instance(settings.variables, settings.samples, seed)
        for steps in report_steps:
            try:
                result = szmod.minimize(
                    instance.problem, instance.x0, data=instance.data, steps=steps, seed=seed,
                    batch_size=settings.batch_size, lr=alpha, weighting=szmod.MoDo(gamma),
                    smoothing=settings.smoothing, progress=False,
                )  # fmt: skip
            except ValueError as error:
                # In a diverging run the step size underflows. An error at step 0 is a bad setting.
                if hasattr(error, "result") and error.result.nit > 0:
                    return
                raise
            yield instance.compute_errors(result)

    run_parameter_sweep(store, "figure2", settings, run_trial, ["SZMOD"], ERROR_NAMES)
