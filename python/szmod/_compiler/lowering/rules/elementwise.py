"""Elementwise ops. They round as torch does, so that discontinuities are at the same inputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from szmod._compiler.ir.nodes import Node, Operand, as_node, map_op, where


def _apply_alpha(value: Operand, alpha: float) -> Operand:
    return value if alpha == 1 else as_node(value) * alpha


def _lower_clamp(a: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    a = a if min is None else map_op("maximum", a, min)
    return a if max is None else map_op("minimum", a, max)


def _lower_remainder(a: Operand, b: Operand) -> Node:
    remainder = map_op("fmod", a, b)
    return where(remainder * map_op("ne", remainder < 0, as_node(b) < 0), remainder + b, remainder)


def _lower_div(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return map_op("round", (a - _lower_remainder(a, b)) / b)
    return a / b if rounding_mode is None else map_op("trunc", a / b)


def _lower_pow(a: Operand, b: Operand) -> Node:
    base = as_node(a)
    if isinstance(b, Node) or abs(b) not in (0.5, 1, 2, 3, 4):
        return map_op("pow", a, b)
    square = base * base
    specializations = {
        0.5: map_op("sqrt", base),
        1: base,
        2: square,
        3: square * base,
        4: square * square,
    }
    return specializations[abs(b)] if b > 0 else 1 / specializations[abs(b)]


def _lower_round(a: Node, decimals: int = 0) -> Node:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return map_op("round", a / scale) * scale
    return map_op("round", a * scale) / scale if decimals else map_op("round", a)


def _lower_fake_quantize(
    a: Node, scale: float, zero_point: int, low: int, high: int
) -> tuple[Node, Node]:
    quantized = map_op("round", a * (1 / scale)) + zero_point
    return (_lower_clamp(quantized, low, high) - zero_point) * scale, (quantized >= low) * (
        quantized <= high
    )


def _to_bool(a: Operand) -> Node:
    return map_op("ne", a, 0)


INTEGER_RULES: dict[str, Callable[..., Any]] = {
    **{op: partial(map_op, op) for op in ("lt", "le", "eq", "ne", "neg", "abs", "where")},
    **{op: partial(map_op, op) for op in ("maximum", "minimum")},
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "add": lambda a, b, alpha=1: a + _apply_alpha(b, alpha),
    "sub": lambda a, b, alpha=1: a - _apply_alpha(b, alpha),
    "rsub": lambda a, b, alpha=1: b - as_node(_apply_alpha(a, alpha)),
    **dict.fromkeys(("sign", "sgn"), lambda a: (a > 0) - (a < 0)),
    **dict.fromkeys(("clamp", "clamp_min", "hardtanh"), _lower_clamp),
    "clamp_max": lambda a, max: _lower_clamp(a, None, max),
    "masked_fill": lambda a, mask, value: where(mask, value, a),
    "isnan": lambda a: map_op("ne", a, a),
    "logical_not": lambda a: map_op("eq", a, 0),
    "logical_and": lambda a, b: where(a, _to_bool(b), 0),
    "logical_or": lambda a, b: where(a, 1, _to_bool(b)),
    "logical_xor": lambda a, b: map_op("ne", _to_bool(a), _to_bool(b)),
}

_PRIMITIVE_OPS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "lgamma", "hypot", "fmod", "mul"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "floor", "ceil", "trunc"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

RULES: dict[str, Callable[..., Any]] = {
    **INTEGER_RULES,
    **{op: partial(map_op, op) for op in _PRIMITIVE_OPS},
    "hardtanh": lambda a, low=-1, high=1: _lower_clamp(a, low, high),
    "div": _lower_div,
    "floor_divide": partial(_lower_div, rounding_mode="floor"),
    "remainder": _lower_remainder,
    "pow": _lower_pow,
    "round": _lower_round,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / map_op("sqrt", a),
    "exp2": lambda a: map_op("pow", 2, a),
    "log2": lambda a: map_op("log", a) / math.log(2),
    "log10": lambda a: map_op("log", a) / math.log(10),
    "relu": lambda a: map_op("maximum", a, 0),
    "sigmoid": lambda a: 1 / (1 + map_op("exp", -a)),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "fake_quantize_per_tensor_affine_cachemask": _lower_fake_quantize,
}
