"""The settings of a step, which all interfaces share, and those of a run of `minimize`."""

from dataclasses import dataclass
from typing import Any

from szmod._core.bounds import Bounds
from szmod._core.data import Data
from szmod._core.directions import Coordinates, Directions
from szmod._core.status import Status
from szmod._core.validation import Schedule, check_bool, check_choice, check_type
from szmod._core.weighting import Balanced, MoCo, Weighting

# A sweep costs an evaluation for each variable, so larger ones need explicit `directions`.
MAX_DEFAULT_COORDINATES = 250_000
ADAM_BETAS = (0.9, 0.999)


class StepConfig:
    def __init__(
        self, weighting: Any, directions: Any, weight_directions: Any, central: bool, update: str
    ) -> None:
        rules = "a rule such as szmod.Balanced() or szmod.Static(weights)"
        check_type("weighting", weighting, Weighting | None, rules)
        kinds = "szmod.Coordinates(), szmod.Random() or szmod.Autograd()"
        check_type("directions", directions, Directions | None, kinds)
        check_type("weight_directions", weight_directions, Directions | None, kinds)
        self.weighting: Weighting = weighting or Balanced()
        self.directions: Directions = directions or Coordinates()
        # MoCo's running average replaces the sweeps that these directions would serve.
        is_unused = isinstance(weighting, MoCo) or weight_directions == self.directions
        self.weight_directions: Directions | None = None if is_unused else weight_directions
        self.central = check_bool("central", central)
        self.update = check_choice("update", update, "sgd", "adam")
        self.adam, self.has_explicit_directions = update == "adam", directions is not None

    def check_coordinate_count(self, size: int) -> None:
        if size > MAX_DEFAULT_COORDINATES and not self.has_explicit_directions:
            raise ValueError(
                f"one sweep over {size:,} variables takes {size + 1:,} evaluations. Pass "
                "directions=szmod.Random(count) or szmod.Coordinates(block=...), speed the "
                "objective up with szmod.compile, or pass szmod.Coordinates() to proceed"
            )

    def count_evaluations(self, size: int, step: int, sample_count: int) -> int:
        """What one step costs, apart from retries during the calibration of step sizes."""
        sweep_cost = 1 + (1 + self.central) * self.directions.get_count(size, step)
        if self.weight_directions is None:
            return sample_count * sweep_cost
        weight_sweep_cost = 1 + (1 + self.central) * self.weight_directions.get_count(size, step)
        return sweep_cost + min(sample_count, 2) * weight_sweep_cost


@dataclass(frozen=True)
class RunConfig:
    step: StepConfig
    bounds: Bounds
    smoothing: float | None
    seed: int
    max_evals: int | None
    steps: int | None = None
    data: Data | None = None
    lr: Schedule = 0.0
    has_callback: bool = False
    has_run_axis: bool = False

    def describe_ending(self, status: Status, progress: str) -> str:
        if status is Status.MAX_EVALS:
            return f"max_evals={self.max_evals} is exhausted after {progress}"
        ending = "stopped by the callback after" if status is Status.CALLBACK else "took"
        return f"{ending} {progress}"
