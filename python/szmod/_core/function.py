"""The user's objective, with the conventions of calling it and any native code that it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from szmod._core.arrays import Floats
from szmod._core.bounds import Bounds
from szmod_ext import RunOp


class ArraySpec(NamedTuple):
    """The type of the user's x."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    as_numpy: bool

    def make_points(self, rows: Floats) -> Any:
        """A copy of flat float64 points in this type, with a leading axis of points."""
        points = rows.reshape(len(rows), *self.shape).copy()
        if self.as_numpy and self.dtype == torch.float64:
            return points
        return self.to_output_type(torch.from_numpy(points).to(self.device, self.dtype))

    def to_output_type(self, tensor: Tensor) -> Any:
        return tensor.numpy() if self.as_numpy else tensor


@dataclass(frozen=True)
class Function:
    """It can be sent to a worker if `fn` can."""

    fn: Callable[..., Any]
    spec: ArraySpec | None = None  # None for a closure, which reads the variables itself
    vectorized: bool = False
    constraints: Callable[..., Any] | None = None
    returns_constraints: bool = False  # `fn` returns a pair: the objectives and the constraints

    @property
    def native(self) -> "FusedObjective | None":
        return self.fn if isinstance(self.fn, FusedObjective) and not self.constraints else None


class FusedProblem(NamedTuple):
    x: Tensor  # of one run
    bounds: Bounds
    data: Tensor | None
    batch_size: int


class FusedKernel(NamedTuple):
    run: RunOp
    constants: Sequence[Tensor]
    objective_count: int
    may_be_piecewise_constant: bool = False


class FusedObjective(ABC):
    """Unless it has a `backend_type`, it takes x with any leading axes of points."""

    # The evaluation backend that serves its probes outside the fused loop.
    backend_type: ClassVar[Any] = None

    @abstractmethod
    def __call__(self, x: Any, z: Any = None) -> Any: ...

    @abstractmethod
    def make_kernel(self, problem: FusedProblem) -> FusedKernel | None:
        """None if the fused loop cannot run this objective."""

    def evaluate_points(self, points: Tensor, data: Tensor | None) -> Tensor:
        """Points x M, on all the data."""
        return self(points) if data is None else self(points, data)

    def adapt_signature(self, vectorized: bool, as_numpy: bool) -> "FusedObjective":
        """For an interface that passes x with a leading axis of points, or as a NumPy array."""
        return self
