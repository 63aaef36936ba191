"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ...checks import Array
from ...graph import moves
from ...graph.activations import clamp, power, scaled
from ...graph.convolutions import per_channel
from ...graph.moves import check_axis, reshape
from ...graph.primitives import apply, cast
from ...graph.reductions import positions
from ...graph.reference import evaluate
from ...graph.values import Tensor, Value, spend
from ..nodes import Flag
from .table import DTYPES, add_operators, operator


def _unary(function: str) -> Callable[..., Tensor]:
    return lambda x: apply(function, x)


def binary(function: str) -> Callable[..., Tensor]:
    return lambda a, b: apply(function, a, b)


def _folding(function: str) -> Callable[..., Tensor]:
    return lambda *xs: functools.reduce(binary(function), xs)


def _not(x: Tensor) -> Tensor:
    return apply("equal", x, False)


def _sign(x: Tensor) -> Tensor:
    return apply("where", apply("less", 0, x), 1, apply("where", apply("less", x, 0), -1, x))


def _halves(x: Tensor, function: str) -> Tensor:
    """Half the sum or the difference of exp(x) - 1 and exp(-x) - 1."""
    return scaled(apply(function, apply("expm1", x), apply("expm1", scaled(x, -1))), 0.5)


def _arc_sine(x: Tensor) -> Tensor:
    cosine = apply("sqrt", apply("multiply", apply("subtract", 1, x), apply("add", 1, x)))
    return apply("atan", apply("divide", x, cosine))


def _area_sine(x: Tensor) -> Tensor:
    """log(|x| + √(x² + 1)), in a form that keeps small numbers' digits and does not overflow."""
    size = apply("abs", x)
    inverse = power(size, -1)
    root = apply("sqrt", apply("multiply_add", inverse, inverse, 1))
    excess = apply("divide", size, apply("add", inverse, root))
    return apply("multiply", _sign(x), apply("log1p", apply("add", size, excess)))


def _area_cosine(x: Tensor) -> Tensor:
    excess = apply("subtract", x, 1)
    root = apply("multiply", apply("sqrt", excess), apply("sqrt", apply("add", x, 1)))
    return apply("log1p", apply("add", excess, root))


def _area_tangent(x: Tensor) -> Tensor:
    return scaled(apply("subtract", apply("log1p", x), apply("log1p", scaled(x, -1))), 0.5)


add_operators(
    **{name: _unary(name.lower()) for name in ("Abs", "Floor", "Round", "Sqrt", "Exp", "Log")},
    **{name: _unary(name.lower()) for name in ("Erf", "Sin", "Cos", "Atan", "Tanh", "Sigmoid")},
    Add=binary("add"),
    Sub=binary("subtract"),
    Mul=binary("multiply"),
    Sum=_folding("add"),
    Min=_folding("minimum"),
    Max=_folding("maximum"),
    Mean=lambda *xs: scaled(_folding("add")(*xs), 1 / len(xs)),
    Neg=lambda x: scaled(x, -1),
    Reciprocal=lambda x: power(x, -1),
    Ceil=lambda x: scaled(apply("floor", scaled(x, -1)), -1),
    Sign=_sign,
    Tan=lambda x: apply("divide", apply("sin", x), apply("cos", x)),
    Asin=_arc_sine,
    Acos=lambda x: scaled(_arc_sine(x), -1, math.pi / 2),
    Sinh=lambda x: _halves(x, "subtract"),
    Cosh=lambda x: apply("add", _halves(x, "add"), 1),
    Asinh=_area_sine,
    Acosh=_area_cosine,
    Atanh=_area_tangent,
    Equal=binary("equal"),
    Less=binary("less"),
    LessOrEqual=binary("less_equal"),
    Greater=lambda a, b: apply("less", b, a),
    GreaterOrEqual=lambda a, b: apply("less_equal", b, a),
    IsNaN=lambda x: _not(apply("equal", x, x)),
    Not=_not,
    And=binary("minimum"),
    Or=binary("maximum"),
    Xor=lambda a, b: _not(apply("equal", a, b)),
    Where=lambda condition, a, b: apply("where", condition, a, b),
    Identity=lambda x: x,
    CastLike=lambda x, like, *, saturate=1, round_mode="up": cast(x, like.dtype),
)


@operator("Div")
def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return apply("divide", a, b)
    if isinstance(a, Value) or isinstance(b, Value):
        return apply("trunc", apply("divide", a, b))
    # Exact even for the huge numbers that stand for the end of an axis.
    return _on_integers(np.floor_divide, evaluate(apply("subtract", a, _mod(a, b, fmod=1))), b)


@operator("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: Flag = 0) -> Tensor:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return _on_integers(np.fmod if fmod else np.mod, a, b)
    whole = apply("trunc", apply("divide", cast(a, np.float64), cast(b, np.float64)))
    # An infinite divisor leaves a finite number as it is.
    is_less = apply("equal", whole, 0)
    rest = apply("where", is_less, a, apply("subtract", a, apply("multiply", whole, b)))
    if fmod:
        return rest
    has_other_sign = apply("less", apply("multiply", _sign(rest), _sign(b)), 0)
    return apply("where", has_other_sign, apply("add", rest, b), rest)


@np.errstate(all="ignore")
def _on_integers(function: Callable[[Array, Array], Any], a: Array, b: Array) -> Array:
    spend(math.prod(np.broadcast_shapes(a.shape, b.shape)), is_known=True)
    return np.asarray(function(a, b), a.dtype)


@operator("Pow")
def _pow(x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        y = _pow(cast(x, np.float64), exponent)
        # A whole result may come out a little short, and would be truncated to the one below.
        whole = apply("round", y)
        is_whole = apply(
            "less", apply("abs", apply("subtract", y, whole)), scaled(apply("abs", y), 1e-5)
        )
        return cast(apply("where", is_whole, whole, y), x.dtype)
    if isinstance(exponent, Value) or exponent.size != 1 or exponent.ndim > x.ndim:
        return apply("power", x, cast(exponent, x.dtype))
    return power(x, float(exponent.item()))


@operator("Clip")
def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return clamp(x, min, max)


@operator("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    low = apply("equal", x, -math.inf if detect_negative else math.nan)
    return apply("maximum", low, apply("equal", x, math.inf if detect_positive else math.nan))


@operator("Cast")
def _cast(
    x: Tensor,
    *,
    to: Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16],
    saturate: int = 1,
    round_mode: str = "up",
) -> Tensor:
    if to in (1, 10, 16):
        return x if x.dtype.kind == "f" else cast(x, np.float32)
    return cast(x, DTYPES[to])


@operator("Dropout")
def _dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Array | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode is not None and training_mode.any():
        raise ValueError("it is in training mode")
    return x, moves.expand(np.ones((), bool), x.shape)


@operator("DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    def spread(numbers: Tensor) -> Tensor:
        if numbers.size == 1:
            return reshape(numbers, ())
        if block_size < 1:
            return per_channel(numbers, x.ndim + 1 - check_axis(axis, x.ndim))
        return moves.take(numbers, evaluate(positions(x.shape[axis])) // block_size, axis)

    y = cast(x, scale.dtype)
    if zero_point is not None:
        y = apply("subtract", y, cast(spread(zero_point), scale.dtype))
    return apply("multiply", y, spread(scale))
