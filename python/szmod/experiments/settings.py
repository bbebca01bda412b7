"""The settings of each experiment. This module imports no extras, so --help works without them.

Field names are the names for --set and the keys of settings.json.
"""

import math
import sys
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from szmod.experiments.architectures import ARCHITECTURES

ZERO_ALLOWED_SETTINGS = ("seed", "first", "alpha_decay")
MAX_VALUES = {
    "runs": 1000,
    "variables": 4096,
    "hidden": 16_384,
    "batch_size": 65_536,
    "samples": 10**7,
    "convex_samples": 30_000,  # a run takes convex_samples ** 2 steps
    "non_convex_samples": 10**7,
    "width": 8,
}
DEFAULT_MAX_INTEGER = 10**10


@dataclass(frozen=True)
class ParameterSweepSettings:
    seed: int = 0  # run r has the seed `seed + r`
    runs: int = 10
    steps: int = 500
    alpha: float = 0.05
    gamma: float = 1e-3
    all_steps: tuple[int, ...] = (10, 20, 50, 100, 200, 500, 1000)
    all_alphas: tuple[float, ...] = (0.001, 0.003, 0.01, 0.03, 0.05, 0.1, 0.3)
    all_gammas: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 0.1, 1.0)


@dataclass(frozen=True)
class ConvexSettings(ParameterSweepSettings):
    variables: int = 10
    samples: int = 50
    batch_size: int = 16
    smoothing: float = 1e-4


@dataclass(frozen=True)
class ToySettings:
    seed: int = 0
    variant: str = "modo"
    samples: int = 20
    batch_size: int = 16
    steps: int = 10_000
    update: str = "adam"
    alpha: float = 0.005
    alpha_decay: float = 0.05
    smoothing: float = 1e-4
    gamma: float = 1e-4
    all_gammas: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 0.1)
    first_order_gammas: tuple[float, ...] = (1e-4, 1e-2)


@dataclass(frozen=True)
class MnistSettings(ParameterSweepSettings):
    runs: int = 5
    all_steps: tuple[int, ...] = (10, 30, 100, 300, 500)
    all_alphas: tuple[float, ...] = (0.0075, 0.025, 0.075, 0.25, 1.25)
    all_gammas: tuple[float, ...] = (0.0075, 0.025, 0.075, 0.25, 1.25)
    hidden: int = 512
    samples: int = 50_000
    batch_size: int = 32


@dataclass(frozen=True)
class Cifar10Settings:
    seed: int = 0  # a run has the seed `seed` + the index of its first image
    architectures: tuple[str, ...] = tuple(ARCHITECTURES)
    width: float = 1.0  # `width` and `epochs` apply only to classifiers that need training
    epochs: int = 30
    first: int = 1000  # the attack was tuned on the test images before this index
    scored: int = 9000  # number of images for the accuracy
    images: int = 1000  # number of correctly classified images to attack
    shares: tuple[float, ...] = (0.02, 0.05, 0.1)  # fractions of the pixels that may change
    max_change: float = 0.5
    max_queries: int = 1000
    method: str = "search"


@dataclass(frozen=True)
class RatesSettings:
    seed: int = 0  # run r has the seed `seed + r`
    runs: int = 10
    variables: int = 10
    samples: int = 50
    batch_size: int = 16
    all_steps: tuple[int, ...] = (100, 1000, 10**4, 10**5)
    convex_samples: tuple[int, ...] = (32, 64, 128, 256, 512)
    non_convex_samples: tuple[int, ...] = (100, 1000, 10**4, 10**5)
    all_smoothings: tuple[float, ...] = (1e-5, 1e-4, 1e-3, 1e-2, 0.1)


class Experiment(NamedTuple):
    description: str
    quick: Any
    full: Any


EXPERIMENTS = {
    "convex": Experiment(
        "Figure 2: parameter sweeps on the strongly convex problem",
        ConvexSettings(),
        ConvexSettings(),
    ),
    "toy": Experiment(
        "Figures 1, 4, 5 and 6: paths and fronts of the toy problem",
        ToySettings(),
        ToySettings(first_order_gammas=ToySettings.all_gammas),
    ),
    "mnist": Experiment(
        "Figure 3: parameter sweeps on MNIST with three losses",
        MnistSettings(hidden=8, runs=2),
        MnistSettings(),
    ),
    "cifar10": Experiment(
        "Table 1: sparse adversarial examples on CIFAR-10",
        Cifar10Settings(width=0.25, epochs=1, scored=1000, images=20),
        Cifar10Settings(),
    ),
    "rates": Experiment(
        "the theorems' rates, as fitted slopes in T, n and v",
        RatesSettings(),
        RatesSettings(
            runs=30,
            all_steps=(*RatesSettings.all_steps, 10**6),
            convex_samples=(*RatesSettings.convex_samples, 1024, 2048),
            non_convex_samples=(*RatesSettings.non_convex_samples, 10**6),
        ),
    ),
}


def format_settings(experiment: Experiment) -> str:
    """Returns a NAME=VALUE line for each setting, as `apply_override` accepts it."""
    lines = []
    for name, value in asdict(experiment.quick).items():
        quick, full = _format_value(value), _format_value(getattr(experiment.full, name))
        notes = [f"--full: {full}"] if full != quick else []
        notes += [f"at most {MAX_VALUES[name]:,}"] if name in MAX_VALUES else []
        lines.append(f"  {name}={quick}" + (f"  ({'; '.join(notes)})" if notes else ""))
    return "\n".join(lines)


def _format_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def apply_override(settings: Any, assignment: str) -> Any:
    """Returns a copy of `settings` with a NAME=VALUE `assignment` applied."""
    name, separator, text = assignment.partition("=")
    current_values = asdict(settings)
    if name not in current_values or not separator:
        raise ValueError(
            f"--set takes NAME=VALUE with a name from {', '.join(current_values)}, "
            f"got '{assignment}'"
        )
    is_tuple = isinstance(current_values[name], tuple)
    value_type = type(getattr(type(settings), name)[0] if is_tuple else current_values[name])
    parts = [part.strip() for part in text.split(",")] if is_tuple else [text]
    if value_type is str:
        return replace(settings, **{name: tuple(filter(None, parts)) if is_tuple else text})
    values = tuple(parse_number(name, part, value_type) for part in parts)
    return replace(settings, **{name: values if is_tuple else values[0]})


def parse_number(name: str, text: str, value_type: type) -> float:
    """Parses and validates a numeric setting. Integers may be written as 1e4."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    max_value = MAX_VALUES.get(
        name, DEFAULT_MAX_INTEGER if value_type is int else sys.float_info.max
    )
    allows_zero = name in ZERO_ALLOWED_SETTINGS
    if not (0 < value <= max_value or (allows_zero and value == 0)) or value_type(value) != value:
        raise ValueError(
            f"{name} must be {'an integer' if value_type is int else 'a finite number'} "
            f"{'>=' if allows_zero else '>'} 0"
            + (f" and <= {max_value:,}" if isinstance(max_value, int) else "")
            + f", got '{text}'"
        )
    return int(value) if value_type is int else value
