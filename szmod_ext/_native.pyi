from collections.abc import Callable

from torch import Tensor

from szmod_ext.ops import Ops, RunOp, SweepOp

def bind(address: int) -> Ops: ...
def bind_run(address: int) -> RunOp: ...
def bind_sweep(address: int) -> SweepOp: ...
def read_losses(result: object, max_count: int) -> tuple[list[float], int] | None: ...
def run_probe_loop(
    function: Callable[[], object],
    parse: Callable[[object], list[float]],
    reset: Callable[[], None] | None,
    increment_version: Callable[[Tensor], None] | None,
    views: list[Tensor],
    stencil: Tensor,
    indices: Tensor | None,
    values: Tensor,
    first_probe: int,
    stride: int,
    /,
) -> None: ...

MAX_OBJECTIVES: int

# The columns of the settings table, which has one row for each tensor (szmod/settings.h).
class Setting:
    RATE: int
    BETA1: int
    BETA2: int
    UPDATE_COUNT: int
    STEP_SIZE: int
    RELATIVE_STEP_SIZE: int
    RESOLUTION: int
    LOW: int
    HIGH: int
    WIDTH: int

class RuleKind:
    STATIC: int
    MODO: int
    BALANCED: int
    MIN_NORM: int

class RuleLayout:
    COEFFICIENTS: int
    WEIGHTS: int
    LAMBDA: int
    ROW_COUNT: int
    SCALAR_COUNT: int
