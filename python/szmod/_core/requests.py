"""What solvers request from the evaluator, and what it returns. Probes are never dense matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from szmod._core.arrays import Floats
from szmod._core.variables import Variables
from szmod._torch_compat import copy_tensors
from szmod_ext import get_ops

# The seed, the iteration and the sweep's number in it. All randomness is a function of these.
type RngKey = tuple[int | None, int, int]
# The arguments of the objective after x: none, or one batch.
type Sample = tuple[Any, ...]
# Yields requests, is sent their results, and returns T.
type EvaluationGenerator[T] = Generator[Any, Any, T]


class Precision(NamedTuple):
    """The coarsest machine epsilon that the variables are rounded to, and that of the results."""

    inputs: float
    outputs: float


@dataclass(slots=True)
class Probes(ABC):
    """The base point, then one or two probes for each column of the stencil."""

    stencil: Tensor
    count: int = field(init=False)

    def __post_init__(self) -> None:
        row_count, column_count = self.stencil.shape
        self.count = 1 + (row_count - 1) * column_count

    @abstractmethod
    def write_points(self, x: Tensor, first: int, points: Tensor) -> Tensor:
        """Fill the rows of `points` with the probes around the flat x from `first` on."""


@dataclass(slots=True)
class CoordinateProbes(Probes):
    """The stencil's first row holds the coordinates' values, and the others the perturbed ones."""

    indices: Tensor | None = None  # ascending; None for all coordinates
    host_indices: Tensor | None = None  # the same on the CPU

    def write_points(self, x: Tensor, first: int, points: Tensor) -> Tensor:
        get_ops(x.device).form_points(x, self.stencil, self.indices, first, points)
        return points


@dataclass(slots=True)
class RandomProbes(Probes):
    """The stencil holds the distances along the directions."""

    variables: Variables
    settings: Tensor
    key: tuple[int, int, int]  # the seed, the step and the first direction

    def write(self, probe: int, origin: Sequence[Tensor], out: Sequence[Tensor]) -> None:
        if probe == 0:
            return copy_tensors(out, origin)
        direction, side = divmod(probe - 1, self.stencil.shape[0] - 1)
        (seed, step, first), variables = self.key, self.variables
        box = variables.low, variables.high, self.settings
        variables.ops.perturb(out, *box, origin, seed, step, first + direction, bool(side))

    def write_points(self, x: Tensor, first: int, points: Tensor) -> Tensor:
        for probe, point in enumerate(points, first):
            self.write(probe, [x], [point])
        return points


@dataclass(frozen=True)
class ProbePoints:
    """Probes around the flat point x, which can be sliced like a float64 matrix of points."""

    x: Tensor
    probes: Probes

    def __len__(self) -> int:
        return self.probes.count

    def __getitem__(self, rows: slice) -> Floats:
        first, stop, _ = rows.indices(len(self))
        points = self.x.new_empty(stop - first, len(self.x))
        return self.probes.write_points(self.x, first, points).to("cpu", torch.float64).numpy()


class ProbeRequest(NamedTuple):
    """One sweep around the variables' current values. Its result is `Evaluations`."""

    variables: Variables
    # Step sizes depend on a precision that only the base call reveals.
    make_probes: Callable[[Precision], Probes]
    sample: Sample = ()
    key: RngKey = (None, 0, 0)
    is_random: bool = False
    # Without it, a backend must not wait for a GPU, and may give NaN where it would have to.
    synchronize: bool = True


class Evaluations(NamedTuple):
    """A row of M values for each probe, on the variables' device. Row 0 is the base point's.

    They are valid until the next request. Rows after one that is not finite may be NaN. A backend
    that computes differences from row 0 returns those, since adding them to it would round them.
    """

    values: Tensor
    are_differences: bool = False

    def get_differences(self) -> Tensor:
        return self.values[1:] if self.are_differences else self.values[1:] - self.values[0]


class ValueRequest(NamedTuple):
    """One call at the current values. Its result is the losses, and autograd's Jacobian or None."""

    variables: Variables
    sample: Sample
    key: RngKey
    with_jacobian: bool = False


type Values = tuple[Tensor, Tensor | None]
type Request = ProbeRequest | ValueRequest


class PointRequest(NamedTuple):
    """Points on the host whose evaluations may fail or be expensive, and so are reported early.

    `on_results` gets some rows with their objectives, their constraints or None, and optionally
    `Evaluations.are_differences`.
    """

    points: Floats | ProbePoints
    rows: list[range]  # those to evaluate
    key: tuple[int, int, int]  # of row 0; row i has a later iteration, unless `shares_rng`
    on_results: Callable[..., None]
    shares_rng: bool = False
    sample: Sample = ()

    @property
    def is_partial(self) -> bool:
        return self.rows != [range(len(self.points))]
