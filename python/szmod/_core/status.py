"""The enumerations in results."""

from enum import StrEnum, auto


class Status(StrEnum):
    """Why a run ended. Whether that is what was asked for is the result's `success`.

    Attributes:
        RUNNING: It has not ended: the result is a callback's, or an unfinished `AskTell`'s.
        CONVERGED: x is stationary, or the bounds fix every variable.
        MAX_STEPS: It took all its `steps`.
        MAX_EVALS: `max_evals` allows no further step. This is how a front normally ends.
        CALLBACK: The callback stopped it.
        UNBOUNDED: An objective may be unbounded below.
        NON_FINITE: The objectives are NaN or infinite along the descent direction.
        INFEASIBLE: No evaluated point satisfies the constraints.
        ERROR: An exception ended it, and holds this result.

    Example:
        >>> import szmod
        >>> result = szmod.minimize(lambda x: (x**2).sum(), [1.0, 2.0], lr=0.1, steps=3)
        >>> result.status is szmod.Status.MAX_STEPS, result.status == "max_steps"
        (True, True)
    """

    RUNNING = auto()
    CONVERGED = auto()
    MAX_STEPS = auto()
    MAX_EVALS = auto()
    CALLBACK = auto()
    UNBOUNDED = auto()
    NON_FINITE = auto()
    INFEASIBLE = auto()
    ERROR = auto()


class Backend(StrEnum):
    """How the objective was evaluated.

    Attributes:
        SEQUENTIAL: One call for each point.
        BATCHED: One call for a chunk of points.
        EXECUTOR: On the workers of `executor`.
        COMPILED: Probes recomputed only what they changed, through `szmod.compile`.
        FUSED: Whole steps ran in native code.
        EXTERNAL: By the user of `AskTell`.

    Example:
        >>> import szmod
        >>> szmod.minimize(szmod.problems.Toy(), [1.0, 2.0], lr=0.1, steps=3).backend
        <Backend.FUSED: 'fused'>
    """

    SEQUENTIAL = auto()
    BATCHED = auto()
    EXECUTOR = auto()
    COMPILED = auto()
    FUSED = auto()
    EXTERNAL = auto()
