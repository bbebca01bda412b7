"""Scalar expressions: one number or one boolean for each probe."""

from collections.abc import Iterator
from typing import Any

from szmod._compiler.ir.indices import (
    SAMPLE_LEVEL,
    Atom,
    Index,
    Position,
    Quotient,
    Remainder,
    Variable,
)
from szmod._compiler.ir.interning import Interned

SAMPLE = Variable("sample", 3, SAMPLE_LEVEL)

INFIX_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&"}
COMPARISON_OPERATORS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SINGLE_INSTRUCTION_OPS = {
    "neg",
    "not",
    "where",
    "abs",
    "floor",
    "ceil",
    "trunc",
    "round",
    "to_float32",
    "cached",
}
_OP_COSTS = (
    dict.fromkeys([*INFIX_OPERATORS, *COMPARISON_OPERATORS, *_SINGLE_INSTRUCTION_OPS], 1)
    | {"maximum": 2, "minimum": 2}
    | {"div": 6, "sqrt": 8}
)


def get_op_cost(op: str) -> int:
    """Approximately in vector instructions. An op that is not listed is a library call."""
    return _OP_COSTS.get(op, 30)


class Expression(Interned):
    free_variables: frozenset[Variable] = frozenset()
    operands: tuple["Expression", ...] = ()


class Number(Expression):
    def __init__(self, text: str) -> None:
        self.text = text


class Boolean(Expression):
    def __init__(self, value: bool) -> None:
        self.value = value


class Apply(Expression):
    """A function of csrc/include/szmod/pack.h or pack_math.h."""

    def __init__(self, op: str, *operands: Expression) -> None:
        self.op, self.operands = op, operands
        self.free_variables = frozenset().union(*(operand.free_variables for operand in operands))


class Float64Delta(Apply):
    """An op's delta, computed in float64. The operands are the base values, then their deltas."""


class Indexed(Expression):
    def __init__(self, *position: Index) -> None:
        self.position: Position = position
        self.free_variables = frozenset().union(*(index.free_variables for index in position))
        self.operands = tuple(value for index in position for value in _iterate_lookups(index))


class IndexValue(Indexed):
    """An index converted to a floating-point number."""


class IsZero(Indexed): ...


class IsNonNegative(Indexed): ...


class Load(Indexed):
    def __init__(self, array: Any, is_sampled: bool, *position: Index) -> None:
        super().__init__(*position)
        self.array = array
        self.free_variables |= {SAMPLE} if is_sampled else set()


class Loop(Expression):
    """Reduces `body` over `variable` with `op`: add, mul, maximum or minimum."""

    def __init__(self, op: str, variable: Variable, body: Expression) -> None:
        self.op, self.variable, self.body, self.operands = op, variable, body, (body,)
        self.free_variables = body.free_variables - {variable}


class Lookup(Atom):
    """A floating-point number converted to an index, and clamped to `extent`."""

    def __init__(self, value: Expression, extent: int) -> None:
        self.value, self.extent, self.free_variables = value, extent, value.free_variables


def _iterate_lookups(index: Index) -> Iterator[Expression]:
    for atom, _ in index.terms:
        if isinstance(atom, Lookup):
            yield atom.value
        elif isinstance(atom, Quotient | Remainder):
            yield from _iterate_lookups(atom.dividend)


def make_number(value: float) -> Number:
    special_values = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    return Number(special_values.get(text := repr(float(value)), text))


ZERO, ONE, TRUE, FALSE = make_number(0), make_number(1), Boolean(True), Boolean(False)
IDENTITY_ELEMENTS = {
    "add": ZERO,
    "mul": ONE,
    "maximum": make_number(-float("inf")),
    "minimum": make_number(float("inf")),
}


def apply_op(op: str, *operands: Expression) -> Expression:
    if op in IDENTITY_ELEMENTS and IDENTITY_ELEMENTS[op] in operands:
        return operands[operands[0] is IDENTITY_ELEMENTS[op]]
    if (op == "mul" and ZERO in operands) or (op in ("div", "neg") and operands[0] is ZERO):
        return ZERO
    if op == "sub" and ZERO in operands:
        return operands[0] if operands[1] is ZERO else Apply("neg", operands[1])
    if op in COMPARISON_OPERATORS:
        return where(Apply(op, *operands), ONE, ZERO)
    if op == "where":
        return where(to_bool(operands[0]), *operands[1:])
    return Apply(op, *operands)


def to_bool(value: Expression) -> Expression:
    if isinstance(value, Apply) and value.op == "where" and value.operands[1:] == (ONE, ZERO):
        return value.operands[0]
    return Apply("ne", value, ZERO)


def where(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    if condition is TRUE or if_true is if_false:
        return if_true
    return if_false if condition is FALSE else Apply("where", condition, if_true, if_false)


def logical_and(*conditions: Expression) -> Expression:
    result: Expression = TRUE
    for condition in conditions:
        if condition is FALSE:
            return FALSE
        if condition is not TRUE:
            result = condition if result is TRUE else Apply("and", result, condition)
    return result


def logical_not(condition: Expression) -> Expression:
    return (
        Boolean(not condition.value) if isinstance(condition, Boolean) else Apply("not", condition)
    )


def is_non_negative(index: Index) -> Expression:
    return TRUE if index.min_value >= 0 else FALSE if index.max_value < 0 else IsNonNegative(index)


def is_less_than(index: Index, extent: int) -> Expression:
    return is_non_negative(index * -1 + (extent - 1))


def is_in_range(index: Index, extent: int) -> Expression:
    """0 <= index < extent."""
    if extent == 1 and index.min_value < 0 < index.max_value:
        return IsZero(index)
    return logical_and(is_non_negative(index), is_less_than(index, extent))


def find_reachable(roots: list[Expression]) -> list[Expression]:
    visited = dict.fromkeys(roots)
    pending = list(visited)
    while pending:
        unvisited = [operand for operand in pending.pop().operands if operand not in visited]
        visited.update(dict.fromkeys(unvisited))
        pending += unvisited
    return list(visited)
