"""Integer expressions for positions in a tensor, simplified by their known ranges."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from szmod._compiler.ir.interning import Interned

# Nesting levels: a kernel's outer variables, its loop over samples, then inner loops by depth.
KERNEL_LEVEL, SAMPLE_LEVEL, FIRST_LOOP_LEVEL = range(3)


class Atom(Interned):
    """An integer from 0 to `extent` - 1."""

    extent: int
    free_variables: frozenset["Variable"]


class Variable(Atom):
    def __init__(self, name: str, extent: int, level: int) -> None:
        self.name, self.extent, self.level = name, extent, level
        self.free_variables = frozenset([self])


class Quotient(Atom):
    def __init__(self, dividend: "Index", divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.extent = dividend.max_value // divisor + 1
        self.free_variables = dividend.free_variables


class Remainder(Atom):
    def __init__(self, dividend: "Index", divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.extent, self.free_variables = divisor, dividend.free_variables


@dataclass(frozen=True)
class Index:
    """A constant plus multiples of atoms."""

    constant: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()

    @staticmethod
    def from_atom(atom: Atom) -> "Index":
        return Index(0, ((atom, 1),) if atom.extent > 1 else ())

    @cached_property
    def min_value(self) -> int:
        return self.constant + sum(
            min(0, coefficient * (atom.extent - 1)) for atom, coefficient in self.terms
        )

    @cached_property
    def max_value(self) -> int:
        return self.constant + sum(
            max(0, coefficient * (atom.extent - 1)) for atom, coefficient in self.terms
        )

    @cached_property
    def free_variables(self) -> frozenset[Variable]:
        return frozenset().union(*(atom.free_variables for atom, _ in self.terms))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        coefficients = dict(self.terms)
        for atom, coefficient in other.terms:
            coefficients[atom] = coefficients.get(atom, 0) + coefficient
        constant = self.constant + other.constant
        for atom, coefficient in coefficients.items():
            # n * (a // n) + a % n == a
            if coefficient and isinstance(atom, Remainder):
                quotient = Quotient(atom.dividend, atom.divisor)
                if coefficients.get(quotient) == coefficient * atom.divisor:
                    other_terms = [
                        term for term in coefficients.items() if term[0] not in (atom, quotient)
                    ]
                    return Index(constant, tuple(other_terms)) + atom.dividend * coefficient
        terms = sorted(
            (term for term in coefficients.items() if term[1]), key=lambda t: t[0].serial
        )
        return Index(constant, tuple(terms))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        terms = tuple((atom, coefficient * factor) for atom, coefficient in self.terms if factor)
        return Index(self.constant * factor, terms)

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        """Floor division. The dividends that reach C++ are never negative."""
        quotient = Index(
            0,
            tuple(
                (atom, coefficient // divisor)
                for atom, coefficient in self.terms
                if coefficient % divisor == 0
            ),
        )
        remainder = self - quotient * divisor
        shift = remainder.min_value // divisor
        quotient, remainder = quotient + shift, remainder - shift * divisor
        if remainder.max_value < divisor:
            return quotient, remainder
        return quotient + Index.from_atom(Quotient(remainder, divisor)), Index.from_atom(
            Remainder(remainder, divisor)
        )


Position = tuple[Index, ...]
Shape = tuple[int, ...]


def compute_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(position: Iterable[Index], strides: Iterable[int]) -> Index:
    return sum((index * stride for index, stride in zip(position, strides, strict=True)), Index())


def unravel(flat: Index, shape: Sequence[int]) -> Position:
    position = []
    for extent in reversed(shape[1:]):
        flat, index = divmod(flat, extent)
        position.append(index)
    return (flat, *reversed(position)) if shape else ()


def make_outer_variables(shape: Shape) -> tuple[Variable, ...]:
    return tuple(Variable(f"j{axis}", extent, KERNEL_LEVEL) for axis, extent in enumerate(shape))


def make_outer_position(shape: Shape) -> Position:
    """The position that a kernel's outer variables select."""
    return tuple(map(Index.from_atom, make_outer_variables(shape)))


def make_loop_variable(extent: int, context: Iterable[Index]) -> Variable:
    """Equivalent loops get the same variable, which allows fusion and shared subexpressions."""
    level = max(
        [
            FIRST_LOOP_LEVEL,
            *(variable.level + 1 for index in context for variable in index.free_variables),
        ]
    )
    return Variable(f"k{level}", extent, level)
