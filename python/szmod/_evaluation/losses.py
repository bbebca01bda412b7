"""Parses and checks what an objective returns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import EPS, FLOAT_DTYPES, to_real_tensor
from szmod._core.counter import EvaluationCounter
from szmod._core.validation import format_value
from szmod_ext import MAX_OBJECTIVES, read_losses


class LossParser:
    def __init__(self, name: str = "fn", counter: EvaluationCounter | None = None) -> None:
        self.name, self.counter = name, counter or EvaluationCounter()
        self.dtype = torch.float64  # of the latest losses

    def check_objective_count(self, count: int) -> None:
        expected = self.counter.objective_count
        if not expected and not 1 <= count <= MAX_OBJECTIVES:
            raise ValueError(f"{self.name} must return 1 to {MAX_OBJECTIVES} losses, got {count}")
        if expected and count != expected:
            raise ValueError(
                f"{self.name} returned {count} losses after returning {expected}; "
                "it must return the same number of losses in every call"
            )
        self.counter.objective_count = count

    def parse_losses(self, result: object) -> Tensor:
        """One call's result as a vector, still attached to any graph that it has."""
        if isinstance(result, tuple | list) and result:
            items = [self._to_tensor(item, result) for item in result]
            if any(item.numel() != 1 for item in items):
                raise ValueError(
                    f"{self.name} must return one number for each objective, got shapes "
                    f"{[tuple(item.shape) for item in items]}; reduce each with mean() or sum()"
                )
            device = min(items, key=lambda item: item.is_cpu).device
            vector = torch.stack([item.reshape(()).to(device, non_blocking=True) for item in items])
        else:
            vector = self._to_tensor(result, result)
            if vector.numel() not in (1, *vector.shape):
                raise ValueError(
                    f"{self.name} must return one number for each objective, got shape "
                    f"{tuple(vector.shape)}; reduce each objective with mean() or sum()"
                )
        self.check_objective_count(vector.numel())
        self.dtype = vector.dtype
        return vector if vector.ndim == 1 else vector.reshape(-1)

    def parse_floats(self, result: object) -> list[float]:
        """The same on the host. The usual types of result skip torch."""
        if (parsed := read_losses(result, MAX_OBJECTIVES)) is None:
            return self.parse_losses(result).tolist()
        self.check_objective_count(len(parsed[0]))
        self.dtype = FLOAT_DTYPES[parsed[1]]
        return parsed[0]

    def parse_loss_matrix(self, result: Any, row_count: int) -> Tensor:
        """A vectorized call's result, with a row for each point."""
        if isinstance(result, tuple) or _is_list_of_columns(result, row_count):
            columns = [self._to_tensor(column, result) for column in result]
            if not columns or any(column.shape != (row_count,) for column in columns):
                raise self._make_shape_error(row_count, [tuple(c.shape) for c in columns])
            matrix = torch.stack(columns, dim=1)
        else:
            matrix = self._to_tensor(result, result)
        matrix = matrix.unsqueeze(1) if matrix.ndim == 1 else matrix
        if matrix.ndim != 2 or matrix.shape[0] != row_count:
            raise self._make_shape_error(row_count, tuple(matrix.shape))
        self.check_objective_count(matrix.shape[1])
        return matrix

    def _to_tensor(self, item: object, result: object) -> Tensor:
        try:
            return to_real_tensor(f"what {self.name} returns", item, detach=False)
        except TypeError:
            raise TypeError(
                f"{self.name} must return its losses, as a tensor, an array or a sequence of real "
                f"numbers, got {format_value(result)}"
            ) from None

    def _make_shape_error(self, row_count: int, actual: object) -> ValueError:
        return ValueError(
            f"with vectorized=True, {self.name} must return shape ({row_count}, M) for {row_count} "
            f"points, or a tuple of M arrays of shape ({row_count},), got {format_value(actual)}"
        )


def get_output_eps(result: Any) -> float:
    """The coarsest precision among the losses of a result that has been parsed."""
    if isinstance(result, tuple | list):
        return max(map(get_output_eps, result))
    if isinstance(result, Tensor):
        return EPS.get(result.dtype, 0.0)
    if isinstance(result, float):
        return EPS[torch.float64]
    dtype = np.asarray(result).dtype
    return float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0


def _is_list_of_columns(result: Any, row_count: int) -> bool:
    """A list may hold one array for each objective, or one row for each point."""
    return isinstance(result, list) and all(
        isinstance(item, Tensor | np.ndarray) and item.shape == (row_count,) for item in result
    )
