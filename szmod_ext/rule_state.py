"""The float64 vector that a weight rule keeps, in the layout that szmod/rules.h exports."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from szmod_ext._native import RuleLayout


class RuleState:
    @staticmethod
    def make_initial(weights: Sequence[float], device: torch.device) -> Tensor:
        entries = [0.0] * (RuleLayout.ROW_COUNT * len(weights) + RuleLayout.SCALAR_COUNT)
        for row in (RuleLayout.COEFFICIENTS, RuleLayout.WEIGHTS, RuleLayout.LAMBDA):
            entries[_get_slice(row, len(entries))] = weights
        return torch.tensor(entries, dtype=torch.float64, device=device)

    @staticmethod
    def get_objective_count(state: Tensor) -> int:
        return _get_slice(0, state.shape[-1]).stop

    @staticmethod
    def get_coefficients(state: Tensor) -> Tensor:
        return state[..., _get_slice(RuleLayout.COEFFICIENTS, state.shape[-1])]

    @staticmethod
    def get_weights(state: Tensor) -> Tensor:
        return state[..., _get_slice(RuleLayout.WEIGHTS, state.shape[-1])]

    @staticmethod
    def split_entries(entries: list[float]) -> tuple[list[float], list[float]]:
        """The coefficients and the weights of a state that has been read as a list."""
        coefficients = entries[_get_slice(RuleLayout.COEFFICIENTS, len(entries))]
        return coefficients, entries[_get_slice(RuleLayout.WEIGHTS, len(entries))]


@cache
def _get_slice(row: int, size: int) -> slice:
    objective_count = (size - RuleLayout.SCALAR_COUNT) // RuleLayout.ROW_COUNT
    return slice(row * objective_count, (row + 1) * objective_count)
