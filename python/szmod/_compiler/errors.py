"""The compiler's exceptions. This module imports nothing, so that catching them is fast."""


class CompileError(RuntimeError):
    """The objective does something that cannot be compiled, or the C++ compiler is missing.

    Example:
        >>> import szmod, torch
        >>> branching = szmod.compile(lambda x: x.sum() if x[0] > 0 else -x.sum())
        >>> try:
        ...     szmod.jacobian(branching, torch.ones(2))
        ... except szmod.CompileError as error:
        ...     print("data-dependent control flow" in str(error))
        True
    """


class TooLargeError(Exception):
    """Generated code would exceed a size limit. The planner then selects the vmap fallback."""
