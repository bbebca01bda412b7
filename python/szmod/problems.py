"""The paper's test problems. `minimize` runs them in the fused loop.

Each is `fn(x, z)`, averaged over the rows of z; with no z it is taken as zero. x may have leading
axes of points, and autograd can differentiate them.
"""

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from szmod._core.arrays import check_finite, convert_like_input, to_real_tensor
from szmod._core.function import FusedKernel, FusedObjective, FusedProblem
from szmod._core.validation import check_choice, check_integer
from szmod_ext import get_ops

__all__ = ["Quadratic", "Toy"]


class _Problem(FusedObjective):
    """The objectives are linear in z, so their mean over a batch is their value at its mean."""

    size: int

    @abstractmethod
    def _compute_values(self, x: Tensor, z: Tensor) -> Tensor: ...

    @abstractmethod
    def _make_builtin_kernel(self, x: Tensor) -> FusedKernel | None: ...

    def __call__(self, x: Any, z: Any = None) -> Any:
        point = to_real_tensor("x", x, detach=False)
        self._check_width("x", point)
        if z is None:
            return convert_like_input(x, self._compute_values(point, point.new_zeros(self.size)))
        rows = to_real_tensor("z", z).to(point)
        self._check_width("z", rows)
        return convert_like_input(
            x, self._compute_values(point, rows.reshape(-1, self.size).mean(0))
        )

    def make_kernel(self, problem: FusedProblem) -> FusedKernel | None:
        x, data = problem.x, problem.data
        for name, tensor, rank in (("x0", x, 1), ("data", data, 2)):
            if tensor is not None and (tensor.ndim != rank or tensor.shape[-1] != self.size):
                shape = f"({self.size},)" if rank == 1 else f"(rows, {self.size})"
                raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        # A subclass that computes something else must not get its parent's kernel.
        return self._make_builtin_kernel(x) if type(self).__call__ is _Problem.__call__ else None

    def _check_width(self, name: str, tensor: Tensor) -> None:
        if (shape := tuple(tensor.shape))[-1:] != (self.size,):
            raise ValueError(f"{name} must have shape (..., {self.size}), got {shape}")


class Quadratic(_Problem):
    """f_m(x, z) = b1[m] * x^T A x / 2 - b2[m] * z^T x. The fused loop takes two or three.

    Args:
        A: A square matrix.
        b1: The factor of the quadratic term, for each objective.
        b2: The factor of the linear term, for each objective.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod
        >>> szmod.problems.Quadratic([[2.0]])([3.0], [[1.0]])
        array([6., 9., 3.])
    """

    def __init__(self, A: Any, b1: Any = (1, 2, 1), b2: Any = (1, 3, 2)) -> None:
        matrix, first, second = (
            to_real_tensor("A", A),
            to_real_tensor("b1", b1),
            to_real_tensor("b2", b2),
        )
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) == 0:
            raise ValueError(f"A must be a square matrix, got shape {tuple(matrix.shape)}")
        if first.ndim != 1 or first.shape != second.shape or len(first) == 0:
            raise ValueError(
                "b1 and b2 must each hold one number for every objective, "
                f"got shapes {tuple(first.shape)} and {tuple(second.shape)}"
            )
        for name, tensor in (("A", matrix), ("b1", first), ("b2", second)):
            check_finite(name, tensor)
        self.size = len(matrix)
        self._matrix = (matrix / 2 + matrix.T / 2).contiguous()
        self._factors = torch.stack([first.double().cpu(), second.double().cpu()])

    @classmethod
    def random(cls, size: int = 10, seed: int = 0) -> Self:
        """Make one with the paper's b1 and b2, and eigenvalues from 0.5 to 2 in a random basis.

        Args:
            size: The number of variables, at most 2^15.
            seed: Fixes the basis.

        Returns:
            The problem, on the default device.

        Raises:
            TypeError, ValueError: An argument is invalid.
        """
        size = check_integer("size", size, 1, 2**15)
        generator = torch.Generator().manual_seed(check_integer("seed", seed, 0))
        noise = torch.randn(size, size, generator=generator, dtype=torch.float64, device="cpu")
        rotation = torch.linalg.qr(noise).Q.to(torch.get_default_device())
        return cls(rotation * torch.linspace(0.5, 2, size, dtype=torch.float64) @ rotation.T)

    @property
    def A(self) -> Tensor:
        """The symmetric part of the matrix that was given, which defines the same objectives."""
        return self._matrix

    def _compute_values(self, x: Tensor, z: Tensor) -> Tensor:
        b1, b2 = self._factors.to(x)
        quadratic = (x @ self._matrix.to(x) * x).sum(-1, keepdim=True) / 2
        return b1 * quadratic - b2 * (x @ z).unsqueeze(-1)

    def _make_builtin_kernel(self, x: Tensor) -> FusedKernel | None:
        objective_count, matrix = self._factors.shape[1], self._matrix.to(x)
        if objective_count not in (2, 3):
            return None
        constants = matrix, matrix.diagonal().contiguous(), self._factors
        return FusedKernel(get_ops(x.device).run_quadratic, constants, objective_count)


class Toy(_Problem):
    """Two objectives of two variables, with narrow valleys that trap fixed weights.

    Args:
        variant: "modo" for the constants of MoDo's code, or "paper" for those in the paper.

    Raises:
        ValueError: `variant` is neither.

    Example:
        >>> import szmod
        >>> szmod.problems.Toy()([0.0, -5.0]).round(2)
        array([-17.73, -17.73])
    """

    size = 2

    def __init__(self, variant: str = "modo") -> None:
        check_choice("variant", variant, "modo", "paper")
        self._valley_sign, self._quadratic_weight = (1.0, 0.5) if variant == "modo" else (-1.0, 0.1)

    def _compute_values(self, x: Tensor, z: Tensor) -> Tensor:
        x1, x2 = x[..., :1], x[..., 1:]
        bend, side = torch.tanh(-x2), x.new_tensor([1.0, -1.0])
        distances = [(-x1 - 7) / 2 - bend, (-x1 + 3) / 2 + self._valley_sign * bend + 2]
        valleys = torch.cat(distances, dim=-1).abs().clamp(min=5e-6).log() + 6
        quadratics = ((x1 - 3.5 * side) ** 2 + self._quadratic_weight * (x2 + 1) ** 2) / 10 - 20
        quadratics = quadratics - 2 * side * z[0] * x1 - 5.5 * z[1] * x2
        gate = torch.tanh(x2 / 2)
        return torch.where(gate > 0, gate * valleys, -gate * quadratics)

    def _make_builtin_kernel(self, x: Tensor) -> FusedKernel:
        shape = torch.tensor(
            [self._valley_sign, self._quadratic_weight], dtype=torch.float64, device="cpu"
        )
        return FusedKernel(get_ops(x.device).run_toy, [shape], 2)
