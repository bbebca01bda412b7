"""Lowering rules: a table for each family of ops, keyed by the op's name.

A rule takes the op's arguments, with nodes for tensors. Its results are reshaped to the shapes that
the op returned. An op with no rule is lowered through torch's decomposition, if it has one.
"""

from collections.abc import Callable
from typing import Any

from szmod._compiler.lowering.rules import elementwise, movement, products, reductions

RULES: dict[str, Callable[..., Any]] = (
    elementwise.RULES | movement.RULES | reductions.RULES | products.RULES
)

# Floating point cannot emulate integer arithmetic that may overflow.
INTEGER_RULES = {*elementwise.INTEGER_RULES, *movement.RULES, *reductions.INTEGER_RULES}
