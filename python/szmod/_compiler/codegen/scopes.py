"""The nested loops of a generated kernel, and the dependencies among them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from szmod._compiler.ir.expressions import Apply, Expression, Loop, get_op_cost
from szmod._compiler.ir.indices import KERNEL_LEVEL, Variable


@dataclass
class Table:
    """A local array of an expression's values, indexed by the loop variables `variables`."""

    name: str
    variables: list[Variable]
    is_used: bool = False

    @property
    def size(self) -> int:
        return math.prod(variable.extent for variable in self.variables)

    @property
    def entry(self) -> str:
        return self.name + "".join(f"[{variable.name}]" for variable in self.variables)


@dataclass
class Scope:
    """The body of a loop over `variable`, or of the kernel. `roots` is what it must compute."""

    parent: "Scope | None"
    variable: Variable | None
    roots: list[Expression]
    trip_count: float = 1  # how often it runs for one item of the kernel
    lines: list[tuple[str, Table | None]] = field(default_factory=list)
    names: dict[Expression, str] = field(default_factory=dict)
    tables: dict[Expression, Table] = field(default_factory=dict)

    def add_line(self, line: str, only_if_used: Table | None = None) -> None:
        self.lines.append((line, only_if_used))

    def iterate_ancestry(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def find_defining_scope(self, expression: Expression) -> "Scope":
        """The outermost scope in which all free variables of `expression` are defined."""
        return next(
            scope
            for scope in self.iterate_ancestry()
            if scope.variable in expression.free_variables or not scope.parent
        )

    def find_loops(self, roots: list[Expression]) -> list[Loop]:
        """The loops in `roots` that are defined in this scope, dependencies first."""
        visited, pending = set(), list(roots)
        while pending:
            expression = pending.pop()
            if expression not in visited and (
                not self.parent or self.variable in expression.free_variables
            ):
                visited.add(expression)
                pending += expression.operands
        loops = (
            e for e in visited if isinstance(e, Loop) and get_innermost_variable(e) is self.variable
        )
        return sorted(loops, key=lambda loop: loop.serial)

    @cached_property
    def loop_dependencies(self) -> dict[Loop, list[Loop]]:
        """For each loop that is defined in this scope, the loops that must precede it."""
        return {loop: self.find_loops([loop.body]) for loop in self.find_loops(self.roots)}

    def find_fusable_loops(self, loop: Loop) -> list[Loop]:
        return [
            other
            for other, dependencies in self.loop_dependencies.items()
            if other is not loop
            and other.variable is loop.variable
            and other not in self.names
            and all(dependency in self.names for dependency in dependencies)
        ]


def get_innermost_variable(expression: Expression) -> Variable | None:
    loops = (variable for variable in expression.free_variables if variable.level > KERNEL_LEVEL)
    return max(loops, key=lambda variable: variable.level, default=None)


def estimate_local_cost(expression: Expression, limit: int) -> int:
    """The cost of `expression` within its innermost loop, counted up to `limit`."""
    if not isinstance(expression, Apply):
        return limit if isinstance(expression, Loop) else 0
    cost = get_op_cost(expression.op)
    for operand in expression.operands:
        if cost < limit and get_innermost_variable(operand) is get_innermost_variable(expression):
            cost += estimate_local_cost(operand, limit - cost)
    return cost
