"""Converts state to and from what `torch.load(weights_only=True)` accepts."""

from enum import Enum
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor


class Serializable:
    """Its state is the attributes that `state_attributes` names."""

    state_attributes: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        return {name: serialize_state(getattr(self, name)) for name in self.state_attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_attributes:
            setattr(self, name, deserialize_state(state[name], getattr(self, name)))


def serialize_state(value: Any) -> Any:
    """A copy, except of tensors, which are shared as in the state of torch's optimizers."""
    match value:
        case Serializable():
            return value.state_dict()
        case np.ndarray():
            return {"numpy": torch.from_numpy(value.copy())}
        case np.generic():
            return value.item()
        case Enum():
            return value.value
        case dict():
            return {key: serialize_state(item) for key, item in value.items()}
        case tuple() if hasattr(value, "_fields"):
            return serialize_state(value._asdict())  # type: ignore[attr-defined]
        case list() | tuple():
            return type(value)(map(serialize_state, value))
    return value


def deserialize_state(state: Any, current: Any = None) -> Any:
    """A copy. `current` gives the type of an enum or a named tuple, or is loaded in place."""
    match current, state:
        case Serializable(), _:
            current.load_state_dict(state)
            return current
        case Enum(), _:
            return type(current)(state)
        case tuple(), dict():
            return type(current)(**deserialize_state(state))
        case [Serializable(), *_], _:
            return list(map(deserialize_state, state, current))
        case _, {"numpy": Tensor() as tensor}:
            return tensor.numpy().copy()
        case _, dict():
            return {key: deserialize_state(item) for key, item in state.items()}
        case _, list() | tuple():
            return type(state)(map(deserialize_state, state))
    return state.clone() if isinstance(state, Tensor) else state
