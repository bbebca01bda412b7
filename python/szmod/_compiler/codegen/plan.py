"""What the planner decides for a tape. It is plain data, which is cached on disk."""

from typing import Any, NamedTuple

import torch

CPP_SCALAR_TYPES = {torch.float32: "float", torch.float64: "double"}
# The fused loop keeps the M x M product in registers.
MAX_FUSED_OBJECTIVES = 8


class Route(NamedTuple):
    """How the probes of one parameter are evaluated."""

    is_generated: bool
    cost: float | None = None  # operations in one probe of generated code
    dense_entry_index: int | None = None  # the first entry whose result changes in most elements
    reason: str = ""  # why the vmap fallback is used


class Plan(NamedTuple):
    routes: list[Route]
    call_cost: float  # operations in one call of the objective
    source: str = ""
    constants_size: int = 0
    constants: tuple[tuple[Any, ...], ...] = ()  # source, shape, strides, offset
