"""The programs of one compiled function, and the check that tracing it is repeatable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from szmod._compiler.errors import CompileError
from szmod._compiler.runtime.program import Program
from szmod._compiler.tracing.tape import Entry, LiftedScalar, Tape
from szmod._core.arrays import have_same_contents

MAX_PROGRAMS = 64


class ProgramCache:
    """Maps tape signatures to programs, and evicts the oldest beyond MAX_PROGRAMS."""

    def __init__(self) -> None:
        self._programs: dict[tuple[Any, ...], Program] = {}
        self.latest: tuple[Program, Sequence[str]] | None = None  # with its parameter names
        self.may_use_rng = True  # whether the latest tape did, or no tape was seen yet

    def get_program(
        self, tape: Tape, parameter_names: Sequence[str], retrace: Callable[[], Tape]
    ) -> Program:
        """Only a new signature synchronizes.

        `retrace` is then called, to record the objective at another point, with source lines.
        """
        self.may_use_rng = tape.uses_rng
        signature = tape.get_signature(), tape.values[0].device
        if (program := self._programs.get(signature)) is None:
            # The second call may overwrite the constants of the first.
            tape.values = [
                tensor if dependency_mask else tensor.clone()
                for tensor, dependency_mask in zip(tape.values, tape.dependency_masks, strict=True)
            ]
            second_tape = retrace()
            _check_traces_match(tape, second_tape)
            if len(self._programs) == MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            program = self._programs[signature] = Program(second_tape)
        self.latest = program, parameter_names
        return program


def _check_traces_match(first: Tape, second: Tape) -> None:
    """Constants must depend neither on the parameters nor on earlier calls."""

    def is_changed_constant(value_id: int) -> bool:
        a, b = first.values[value_id], second.values[value_id]
        is_constant = not first.dependency_masks[value_id]
        return is_constant and a.layout == torch.strided and not have_same_contents(a, b)

    for a, b, line in zip(first.entries, second.entries, second.source_lines, strict=False):
        is_same_call = a.op is b.op and _inline_scalars(first, a) == _inline_scalars(second, b)
        if not is_same_call or any(map(is_changed_constant, a.input_ids)):
            raise _make_mismatch_error(f"{a.name} ({line})")
    is_same_graph = first.get_signature() == second.get_signature()
    if not is_same_graph or any(map(is_changed_constant, first.output_ids)):
        raise _make_mismatch_error("the return value")


def _inline_scalars(tape: Tape, entry: Entry) -> object:
    """The arguments of `entry`, with scalars as text so that NaN equals NaN."""
    return entry.resolve_arguments(
        lambda item: repr(tape.get_scalar(item)) if isinstance(item, LiftedScalar) else item
    )


def _make_mismatch_error(location: str) -> CompileError:
    return CompileError(
        f"two traces of fn differ at {location}: "
        "fn has side effects or reads parameters outside torch ops"
    )
