"""Emits expressions as C++ on packs, whose lanes run along one variable.

Loop-invariant code is hoisted, equivalent loops are fused, and values that an outer loop would
recompute are stored in a table.
"""

import functools
import itertools
import math

from szmod._compiler.codegen.memory import MemoryLayout
from szmod._compiler.codegen.scopes import Scope, Table, estimate_local_cost
from szmod._compiler.ir.expressions import (
    COMPARISON_OPERATORS,
    IDENTITY_ELEMENTS,
    INFIX_OPERATORS,
    SAMPLE,
    Apply,
    Boolean,
    Expression,
    Float64Delta,
    IndexValue,
    IsNonNegative,
    IsZero,
    Load,
    Lookup,
    Loop,
    Number,
    get_op_cost,
)
from szmod._compiler.ir.indices import Atom, Index, Quotient, Remainder, Variable, ravel

GATHER_COST, MIN_HOISTED_COST, MIN_MEMOIZED_COST = 24, 3, 6
_BOOLEAN_OPS = {*COMPARISON_OPERATORS, "and", "not"}


class Emitter:
    MAX_PACK_WIDTH = 64
    MAX_TABLE_ENTRIES = 8192  # in total; the tables are on the stack

    def __init__(
        self, memory: MemoryLayout, lane: Variable | None, roots: list[Expression]
    ) -> None:
        self.memory, self.lane = memory, lane
        self.root = Scope(None, None, roots)
        self.cost = 0.0  # vector instructions for one item, if a pack is one vector
        self.table_entries = 0
        self._name_ids = itertools.count()

    def get_lines(self) -> list[str]:
        return [line for line, table in self.root.lines if table is None or table.is_used]

    def open_loop(self, parent: Scope, variable: Variable, roots: list[Expression]) -> Scope:
        trip_count = 1 + (variable.extent - 1) // 8 if variable is self.lane else variable.extent
        return Scope(parent, variable, roots, parent.trip_count * trip_count)

    def close_loop(self, scope: Scope) -> None:
        assert scope.parent and scope.variable
        scope.parent.add_line(self._format_loop_header(scope, scope.variable))
        scope.parent.lines += [("  " + line, table) for line, table in scope.lines]
        scope.parent.add_line("}")

    def _format_loop_header(self, scope: Scope, variable: Variable) -> str:
        name = variable.name
        end = "sample_count" if variable is SAMPLE else variable.extent
        step = "P::kWidth" if variable is self.lane else 1
        return f"for (int64_t {name} = 0; {name} < {end}; {name} += {step}) {{"

    def emit_store(self, scope: Scope, pointer: str, address: Index, value: Expression) -> None:
        name, stride = self.emit_value(value, scope), self._get_lane_stride(address)
        count = self._format_remaining_lanes() if stride else 1
        offset = self._format_scalar_index(address, scope)
        scope.add_line(f"{name}.store({pointer} + {offset}, {stride}, {count});")
        self.cost += scope.trip_count * (1 if stride in (0, 1) else GATHER_COST)

    def emit_value(self, expression: Expression, scope: Scope) -> str:
        if isinstance(expression, Number):
            return f"P(T({expression.text}))"
        if isinstance(expression, Boolean):
            return f"I({-expression.value})"
        defining_scope = scope.find_defining_scope(expression)
        if expression not in defining_scope.names:
            if table := self._find_or_fill_table(expression, defining_scope):
                table.is_used = True
                self._emit_definition(expression, defining_scope, table.entry, 1)
            else:
                self._emit_expression(expression, defining_scope)
        return defining_scope.names[expression]

    def _emit_definition(self, expression: Expression, scope: Scope, text: str, cost: int) -> None:
        name = scope.names[expression] = f"v{next(self._name_ids)}"
        scope.add_line(f"const auto {name} = {text};")
        self.cost += cost * scope.trip_count

    def _emit_expression(self, expression: Expression, scope: Scope) -> None:
        if isinstance(expression, Loop):
            self._emit_loop(expression, scope)
        elif isinstance(expression, Load):
            self._emit_definition(expression, scope, *self._format_load(expression, scope))
        elif isinstance(expression, Float64Delta):
            names = [self.emit_value(operand, scope) for operand in expression.operands]
            arity = len(names) // 2
            function = (
                f"[](auto a, auto b) {{ return {_format_op(expression.op, *'ab'[:arity])}; }}"
            )
            arguments = ", ".join([names[0], names[arity - 1], names[arity], names[-1]])
            cost = 4 * get_op_cost(expression.op)
            self._emit_definition(
                expression, scope, f"compute_float64_delta({function}, {arguments})", cost
            )
        elif isinstance(expression, Apply):
            names = [self.emit_value(operand, scope) for operand in expression.operands]
            self._emit_definition(
                expression, scope, _format_op(expression.op, *names), get_op_cost(expression.op)
            )
        else:
            assert isinstance(expression, IndexValue | IsZero | IsNonNegative)
            templates = {
                IndexValue: "P::convert({})",
                IsZero: "{} == I(0)",
                IsNonNegative: "I(0) <= {}",
            }
            index = self._format_vector_index(expression.position[0], scope)
            self._emit_definition(expression, scope, templates[type(expression)].format(index), 2)
        if (
            scope.parent
            and scope.variable
            and estimate_local_cost(expression, MIN_MEMOIZED_COST) >= MIN_MEMOIZED_COST
        ):
            self._memoize_expression(expression, scope, scope.parent, [scope.variable])

    def _memoize_expression(
        self, expression: Expression, scope: Scope, base: Scope, variables: list[Variable]
    ) -> None:
        """A later loop over the same variable may reuse the value."""
        if self._can_store_in_table(expression, variables):
            table = self._declare_table(expression, base, variables)
            scope.add_line(f"{table.entry} = {scope.names[expression]};", table)

    def _can_store_in_table(self, expression: Expression, variables: list[Variable]) -> bool:
        is_mask = isinstance(expression, Apply) and expression.op in _BOOLEAN_OPS
        entries = self.table_entries + math.prod(variable.extent for variable in variables)
        has_sample_or_lane = SAMPLE in variables or self.lane in variables
        return not is_mask and not has_sample_or_lane and entries <= self.MAX_TABLE_ENTRIES

    def _declare_table(
        self, expression: Expression, scope: Scope, variables: list[Variable]
    ) -> Table:
        table = scope.tables[expression] = Table(f"t{next(self._name_ids)}", variables)
        scope.add_line(f"P {table.name}{''.join(f'[{v.extent}]' for v in variables)};", table)
        return table

    def _find_or_fill_table(self, expression: Expression, defining_scope: Scope) -> Table | None:
        chain = list(defining_scope.iterate_ancestry())
        for scope in chain[1:]:
            if table := scope.tables.get(expression):
                if not table.is_used and not self._can_store_in_table(expression, table.variables):
                    return None
                self.table_entries += table.size * (not table.is_used)
                return table
        if estimate_local_cost(expression, MIN_HOISTED_COST) < MIN_HOISTED_COST:
            return None
        for depth in reversed(range(1, len(chain) - 1)):
            inner_variables = [
                s.variable
                for s in reversed(chain[:depth])
                if s.variable in expression.free_variables
            ]
            variables = [variable for variable in inner_variables if variable]
            is_invariant = chain[depth].variable not in expression.free_variables
            if is_invariant and self._can_store_in_table(expression, variables):
                return self._fill_table(expression, chain[depth + 1], variables)
        return None

    def _fill_table(self, expression: Expression, base: Scope, variables: list[Variable]) -> Table:
        scopes = [base]
        self.table_entries += math.prod(variable.extent for variable in variables)
        for variable in variables:
            scopes.append(self.open_loop(scopes[-1], variable, [expression]))
        self._emit_expression(expression, scopes[-1])
        table = self._declare_table(expression, base, variables)
        scopes[-1].add_line(f"{table.entry} = {scopes[-1].names[expression]};")
        for scope in reversed(scopes[1:]):
            self.close_loop(scope)
        return table

    def _emit_loop(self, first: Loop, scope: Scope) -> None:
        for dependency in scope.find_loops([first.body]):
            self.emit_value(dependency, scope)
        if first in scope.names:
            return
        loops = [first, *scope.find_fusable_loops(first)]
        body = self.open_loop(scope, first.variable, [loop.body for loop in loops])
        accumulators = [f"s{next(self._name_ids)}" for _ in loops]
        updates = [
            self._format_accumulation(loop, accumulator, body)
            for loop, accumulator in zip(loops, accumulators, strict=True)
        ]
        rotates_accumulators = len(loops) == 1 and self._needs_multiple_accumulators(body, scope)
        suffixes = ["", "_next", "_last"] if rotates_accumulators else [""]
        for loop, accumulator, update in zip(loops, accumulators, updates, strict=True):
            names = [accumulator + suffix for suffix in suffixes]
            start = self.emit_value(IDENTITY_ELEMENTS[loop.op], scope)
            scope.add_line(f"P {', '.join(f'{name} = {start}' for name in names)};")
            body.add_line(f"const P {accumulator}_new = {update};")
            for name, next_name in zip(names, [*names[1:], f"{accumulator}_new"], strict=True):
                body.add_line(f"{name} = {next_name};")
        if rotates_accumulators:
            scope.add_line("SZMOD_UNROLL_BY(3)")
        self.close_loop(body)
        for loop, accumulator in zip(loops, accumulators, strict=True):
            text = functools.reduce(
                functools.partial(_format_op, loop.op),
                (accumulator + suffix for suffix in suffixes),
            )
            self._emit_definition(loop, scope, *self._format_lane_reduction(loop, text))

    def _needs_multiple_accumulators(self, body: Scope, parent: Scope) -> bool:
        """With one accumulator, a short body is limited by the latency of its update."""
        return len(body.lines) < 6 and body.trip_count >= 16 * parent.trip_count

    def _format_lane_reduction(self, loop: Loop, accumulator: str) -> tuple[str, int]:
        """The loop's result from each lane's accumulator, and the cost of that reduction."""
        if loop.variable is not self.lane:
            return accumulator, 0
        return f"reduce_horizontal({accumulator}, {format_reduction_lambda(loop.op)})", 8

    def _format_accumulation(self, loop: Loop, accumulator: str, body: Scope) -> str:
        term = loop.body
        self.cost += body.trip_count
        if loop.op == "add" and isinstance(term, Apply) and term.op == "mul":
            update = _format_op(
                "multiply_add", *(self.emit_value(f, body) for f in term.operands), accumulator
            )
        else:
            update = _format_op(loop.op, accumulator, self.emit_value(term, body))
        if loop.variable is self.lane:
            is_active = f"I::make_ramp(1) < I({self._format_remaining_lanes()})"
            return f"where({is_active}, {update}, {accumulator})"
        return update

    def _format_load(self, load: Load, scope: Scope) -> tuple[str, int]:
        if load.array == "perturbed":
            start = self._format_scalar_index(load.position[0], scope)
            stride = self._get_lane_stride(load.position[0])
            return f"P::load(perturbed + {start}, {stride}, {self._format_remaining_lanes()})", 1
        region, offset, strides = self.memory.get_allocation(load.array)
        pointer, address = region.name, ravel(load.position, strides)
        stride = self._get_lane_stride(address)
        if stride not in (0, 1):
            indices = self._format_vector_index(address, scope)
            return f"P::gather({pointer} + {offset}, {load.array.size}, {indices})", GATHER_COST
        address += offset
        region.min_read_offset = min(region.min_read_offset, address.min_value)
        region.max_read_offset = max(
            region.max_read_offset, address.max_value + self.MAX_PACK_WIDTH - 1
        )
        index = self._format_scalar_index(address, scope)
        return f"P::load({pointer} + {index})" if stride else f"P({pointer}[{index}])", 1

    def _format_remaining_lanes(self) -> str:
        return f"{self.lane.extent} - {self.lane.name}" if self.lane else "1"

    def _is_lane_dependent(self, atom: Atom) -> bool:
        return self.lane in atom.free_variables and atom is not self.lane

    def _get_lane_stride(self, index: Index) -> int | None:
        """The stride between adjacent lanes, or None if it is not constant."""
        if any(self._is_lane_dependent(atom) for atom, _ in index.terms):
            return None
        return sum(coefficient for atom, coefficient in index.terms if atom is self.lane)

    def _format_scalar_index(self, index: Index, scope: Scope) -> str:
        """The index in the first lane, without the atoms that are computed for each lane."""
        terms = [
            self._format_scalar_atom(atom, scope)
            + (f" * {coefficient}" if coefficient != 1 else "")
            for atom, coefficient in index.terms
            if not self._is_lane_dependent(atom)
        ]
        return f"({' + '.join([*terms, str(index.constant)])})"

    def _format_scalar_atom(self, atom: Atom, scope: Scope) -> str:
        if isinstance(atom, Lookup):
            return f"clamp_to_index({self.emit_value(atom.value, scope)}, {atom.extent})[0]"
        if isinstance(atom, Quotient | Remainder):
            op = "/" if isinstance(atom, Quotient) else "%"
            return f"({self._format_scalar_index(atom.dividend, scope)} {op} {atom.divisor})"
        assert isinstance(atom, Variable)
        return atom.name

    def _format_vector_index(self, index: Index, scope: Scope) -> str:
        terms = [f"I({self._format_scalar_index(index, scope)})"]
        for atom, coefficient in index.terms:
            if atom is self.lane:
                terms.append(f"I::make_ramp({coefficient})")
            elif isinstance(atom, Lookup) and self._is_lane_dependent(atom):
                value = self.emit_value(atom.value, scope)
                terms.append(f"clamp_to_index({value}, {atom.extent}) * I({coefficient})")
            elif isinstance(atom, Quotient | Remainder) and self._is_lane_dependent(atom):
                op = "/" if isinstance(atom, Quotient) else "%"
                dividend = self._format_vector_index(atom.dividend, scope)
                terms.append(f"{dividend} {op} I({atom.divisor}) * I({coefficient})")
        return f"({' + '.join(terms)})"


def format_reduction_lambda(op: str) -> str:
    return f"[](auto a, auto b) {{ return {_format_op(op, 'a', 'b')}; }}"


def _format_op(op: str, *operands: str) -> str:
    if symbol := (INFIX_OPERATORS | COMPARISON_OPERATORS).get(op):
        return f" {symbol} ".join(operands)
    prefix = {"neg": "-", "not": "!"}.get(op, op)
    return f"{prefix}({', '.join(operands)})"
