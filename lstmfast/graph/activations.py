"""Activations and other functions of each element, composed from maps."""

from __future__ import annotations

import math

from ..cells.activations import Curve
from .primitives import apply
from .values import Tensor


def relu(x: Tensor) -> Tensor:
    return apply("maximum", x, 0)


def clamp(x: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def scaled(x: Tensor, scale: float, offset: float = 0.0) -> Tensor:
    if offset:
        return apply("multiply_add", x, scale, offset)
    return x if scale == 1 else apply("multiply", x, scale)


def elu(x: Tensor, alpha: float = 1.0, width: float = 1.0) -> Tensor:
    below = scaled(apply("expm1", scaled(x, 1 / width)), alpha)
    return apply("where", apply("less", x, 0), below, x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        slope = math.sqrt(2 / math.pi)
        cubic = scaled(apply("multiply", x, x), 0.044715 * slope, slope)
        curve = apply("tanh", apply("multiply", x, cubic))
    else:
        curve = apply("erf", scaled(x, math.sqrt(0.5)))
    return apply("multiply", x, scaled(curve, 0.5, 0.5))


def hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    return clamp(scaled(x, slope, offset), 0, 1)


def softplus(x: Tensor) -> Tensor:
    return apply("softplus", x)


def softsign(x: Tensor) -> Tensor:
    return apply("divide", x, apply("add", apply("abs", x), 1))


def silu(x: Tensor) -> Tensor:
    return apply("multiply", x, apply("sigmoid", x))


def composed(x: Tensor, curve: Curve) -> Tensor | None:
    """A curve that only a layer has, as maps. Exporters need no other form of it."""
    if curve.curve == "elu":
        return scaled(elu(x, curve.slope), curve.scale)
    if curve.curve in ("gelu", "gelu_tanh"):
        return gelu(x, approximate=curve.curve == "gelu_tanh")
    return silu(x) if curve.curve == "silu" else softplus(x) if curve.curve == "softplus" else None


def power(x: Tensor, exponent: float) -> Tensor:
    """The common exponents need no logarithm."""
    if exponent in (2, 3):
        square = apply("multiply", x, x)
        return square if exponent == 2 else apply("multiply", square, x)
    if exponent in (0.5, -0.5):
        return power(apply("sqrt", x), 2 * exponent)
    if exponent == -1:
        return apply("divide", 1, x)
    return x if exponent == 1 else apply("power", x, exponent)
