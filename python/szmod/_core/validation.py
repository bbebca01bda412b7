"""Checks of arguments. Each error names the argument and its value."""

import math
import numbers
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Schedule = float | Callable[[int], float]


class NonFiniteError(FloatingPointError, ValueError):
    """An input, an objective, a derivative or an update was NaN or infinite.

    Example:
        >>> import szmod
        >>> try:
        ...     szmod.jacobian(lambda x: float("nan"), [1.0])
        ... except szmod.NonFiniteError as error:
        ...     print(error)
        objective 0 is nan at x itself
    """


def format_value(value: object) -> str:
    if isinstance(value, Tensor) and value.is_nested:
        return "a nested tensor"
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) > 4:
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, torch.Size):
        return f"shape {tuple(value)}"
    return reprlib.Repr(maxother=100).repr(value)


def check_argument(
    is_valid: object, requirement: str, value: object, error: type[Exception] = ValueError
) -> None:
    if not is_valid:
        raise error(f"{requirement}, got {format_value(value)}")


def check_type[T](name: str, value: T, expected: Any, description: str) -> T:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be {description}, got {format_value(value)}")
    return value


def check_number(name: str, value: Any, positive: bool = False, below: float = math.inf) -> float:
    """A finite number that is not negative."""
    is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
    plain: Any = value.item() if is_tensor or isinstance(value, np.generic) else value
    if isinstance(plain, bool) or not isinstance(plain, float | numbers.Real):
        raise TypeError(f"{name} must be a number, got {format_value(value)}")
    result = math.nan if isinstance(plain, int) and plain.bit_length() > 1023 else float(plain)
    if not 0 <= result < below or (positive and result == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {format_value(plain)}")
    return result


def check_integer(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    check_type(name, value, () if isinstance(value, bool) else int | np.integer, "an integer")
    if not low <= value <= high:
        limit = f"at least {low}" if value < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return int(value)


def check_bool(name: str, value: Any) -> bool:
    return bool(check_type(name, value, bool | np.bool_, "True or False"))


def check_choice(name: str, value: Any, *allowed: str) -> str:
    is_valid = isinstance(value, str) and value in allowed
    check_argument(is_valid, f"{name} must be {' or '.join(map(repr, allowed))}", value)
    return value


def check_path(name: str, value: Any) -> Path:
    return Path(check_type(name, value, str | os.PathLike, "a path"))


def check_callable(name: str, value: object) -> None:
    check_type(name, value, Callable, "callable")


def check_schedule(name: str, value: Schedule) -> Schedule:
    return value if callable(value) else check_number(name, value)


def get_scheduled_rate(name: str, value: Schedule, step: int) -> float:
    """The rate for one step; steps count from zero."""
    if not callable(value):
        return value
    rate = value(step)
    if isinstance(rate, float) and 0 <= rate < math.inf:
        return rate
    return check_number(f"{name} at step {step}", rate)
