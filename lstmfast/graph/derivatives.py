"""A rule for each primitive: from the gradient `dy` of its value to that of one of its inputs.

Where a function has a corner, the slope is PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .activations import scaled
from .convolutions import Window, overlap_add
from .moves import expand, move_axis, reshape, sliced, take, transpose
from .primitives import apply, product, reduce, scatter
from .reference import slices
from .values import Shape, Tensor, Value


class Share(NamedTuple):
    """What one reader adds to a value's gradient: to all of it, or to a region in rising order."""

    gradient: Tensor
    region: tuple[range, ...] | None = None


def _times(a: Tensor, b: Tensor | float) -> Tensor:
    return apply("multiply", a, b)


def _over(a: Tensor, b: Tensor) -> Tensor:
    return apply("divide", a, b)


def _zero_with(x: Tensor, gradient: Tensor) -> Tensor:
    """Zero where `x` is, even if the other factor is infinite or NaN there."""
    return apply("where", apply("equal", x, 0), 0, gradient)


def _where_less(
    a: Tensor | float, b: Tensor | float, dy: Tensor, otherwise: Tensor | float
) -> Tensor:
    return apply("where", apply("less", a, b), dy, otherwise)


def _extreme(dy: Tensor, low: Tensor, high: Tensor, other: Tensor) -> Tensor:
    """Two values share a tie. A constant bound takes it all, as the zero of a ReLU does."""
    tie = apply("where", apply("equal", low, high), scaled(dy, 0.5), 0)
    return _where_less(low, high, dy, tie if isinstance(other, Value) else 0)


def _of_base(dy: Tensor, y: Tensor, x: Tensor, p: Tensor) -> Tensor:
    return _zero_with(p, _times(_times(dy, p), apply("power", x, apply("subtract", p, 1))))


def _of_exponent(dy: Tensor, y: Tensor, x: Tensor, p: Tensor) -> Tensor:
    return _zero_with(x, _times(_times(dy, y), apply("log", x)))


def _of_erf(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _times(scaled(dy, 2 / math.sqrt(math.pi)), apply("exp", scaled(_times(x, x), -1)))


# For each input of a function: its gradient from dy, the result and the inputs, or None for zero.
MAPS: dict[str, list[Callable[..., Tensor] | None]] = {
    "add": [lambda dy, *_: dy, lambda dy, *_: dy],
    "subtract": [lambda dy, *_: dy, lambda dy, *_: scaled(dy, -1)],
    "multiply": [lambda dy, y, a, b: _times(dy, b), lambda dy, y, a, b: _times(dy, a)],
    "divide": [
        lambda dy, y, a, b: _over(dy, b),
        lambda dy, y, a, b: _times(_over(dy, b), scaled(y, -1)),
    ],
    "multiply_add": [
        lambda dy, y, a, b, c: _times(dy, b),
        lambda dy, y, a, b, c: _times(dy, a),
        lambda dy, *_: dy,
    ],
    "power": [_of_base, _of_exponent],
    "minimum": [
        lambda dy, y, a, b: _extreme(dy, a, b, b),
        lambda dy, y, a, b: _extreme(dy, b, a, a),
    ],
    "maximum": [
        lambda dy, y, a, b: _extreme(dy, b, a, b),
        lambda dy, y, a, b: _extreme(dy, a, b, a),
    ],
    "leaky": [
        lambda dy, y, x, slope: _where_less(0, x, dy, _times(dy, slope)),
        lambda dy, y, x, slope: _where_less(x, 0, _times(dy, x), 0),
    ],
    "where": [
        None,
        lambda dy, y, chosen, *_: apply("where", chosen, dy, 0),
        lambda dy, y, chosen, *_: apply("where", chosen, 0, dy),
    ],
    "abs": [lambda dy, y, x: _where_less(0, x, dy, _where_less(x, 0, scaled(dy, -1), 0))],
    "round": [None],
    "floor": [None],
    "trunc": [None],
    "sqrt": [lambda dy, y, x: _over(scaled(dy, 0.5), y)],
    "exp": [lambda dy, y, x: _times(dy, y)],
    "expm1": [lambda dy, y, x: _times(dy, apply("exp", x))],
    "log": [lambda dy, y, x: _over(dy, x)],
    "log1p": [lambda dy, y, x: _over(dy, apply("add", x, 1))],
    "tanh": [lambda dy, y, x: _times(dy, apply("subtract", 1, _times(y, y)))],
    "sigmoid": [lambda dy, y, x: _times(_times(dy, y), apply("subtract", 1, y))],
    "softplus": [lambda dy, y, x: _times(dy, apply("sigmoid", x))],
    "erf": [_of_erf],
    "sin": [lambda dy, y, x: _times(dy, apply("cos", x))],
    "cos": [lambda dy, y, x: _times(scaled(dy, -1), apply("sin", x))],
    "atan": [lambda dy, y, x: _over(dy, apply("multiply_add", x, x, 1))],
}
# Their slopes can be infinite or NaN, which must not leak from a branch that `where` did not take.
UNBOUNDED = ("divide", "power", "sqrt", "exp", "expm1", "log", "log1p")


def _map(value: Value, dy: Value, index: int) -> list[Share]:
    x = value.inputs[index]
    if value.kind == "multiply" and value.inputs[0] is value.inputs[1]:
        # A square stops the infinite slope of a root at 0, so the norm of zeros has the slope 0.
        return [] if index else [Share(_zero_with(x, _times(dy, apply("add", x, x))))]
    if (rule := MAPS[value.kind][index]) is None:
        return []
    dx = rule(dy, value, *value.inputs)
    is_scaling = value.kind == "divide" and not isinstance(value.inputs[1], Value)
    if value.kind in UNBOUNDED and not is_scaling:
        dx = _zero_with(dy, dx)
    return [Share(_summed_to(dx, x.shape))]


def _summed_to(x: Tensor, shape: Shape) -> Tensor:
    """Over the axes along which `shape` was broadcast."""
    full = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, [axis for axis, n in enumerate(full) if n == 1]), shape)


def _move(value: Value, dy: Value, index: int) -> list[Share]:
    x, settings = value.inputs[index], value.settings
    match value.kind:
        case "reshape" | "guard":
            return [Share(reshape(dy, x.shape))]
        case "guard_gradient":
            return [Share(Value("move", "guard", (dy,), dy.shape, dy.dtype, settings))]
        case "expand":
            return [Share(_summed_to(dy, x.shape))]
        case "transpose":
            return [Share(transpose(dy, np.argsort(settings).tolist()))]
        case "slice":
            flips = {axis: slice(None, None, -1) for axis, r in enumerate(settings) if r.step < 0}
            region = tuple([cut if cut.step > 0 else cut[::-1] for cut in settings])
            return [Share(sliced(dy, flips), region)]
        case "windows":
            return _windows(dy, x.shape, *settings)
        case "take" if index == 0:
            return [Share(scatter(dy, value.inputs[1], settings[0], x.shape[settings[0]]))]
        case "join":
            return [Share(sliced(dy, dict(enumerate(slices(settings[index])[:-1]))))]
    return []


def _windows(dy: Value, shape: Shape, axis: int, stride: int, dilation: int) -> list[Share]:
    count, size = dy.shape[axis], dy.shape[-1]
    if stride > 1 and dilation == 1:
        summed = overlap_add(move_axis(dy, axis, -2), Window(size, stride), shape[axis])
        return [Share(move_axis(summed, -1, axis))]
    # Each tap read a slice.
    shares, region = [], [*map(range, shape)]
    for tap in range(size):
        region[axis] = range(shape[axis])[tap * dilation :: stride][:count]
        shares.append(Share(take(dy, np.asarray(tap), -1), tuple(region)))
    return shares


def _product(value: Value, dy: Value, index: int) -> list[Share]:
    left, right = value.inputs
    (groups, *depth, columns), rows = right.shape, value.ndim - 2
    if columns == 1:
        # Each group has a dot product, which is a map and a sum.
        spread = reshape(dy, (*dy.shape[:-1], *[1] * len(depth)))
        if index == 0:
            return [Share(_times(spread, reshape(right, right.shape[:-1])))]
        if groups > 1:
            return [Share(reshape(reduce("sum", _times(spread, left), range(rows)), right.shape))]
    if index == 0:
        matrix = reshape(move_axis(right, -1, 1), (groups, columns, -1))
        return [Share(reshape(product(dy, matrix), left.shape))]
    # The rows become the depth. They get an axis more, as they may have none.
    left = transpose(left, [*range(rows + 1, left.ndim), rows, *range(rows)])
    matrix = reshape(move_axis(dy, rows, 0), (groups, *dy.shape[:rows], 1, columns))
    return [Share(move_axis(product(reshape(left, (*left.shape, 1)), matrix), -2, 0))]


def _reduce(value: Value, dy: Value, index: int) -> list[Share]:
    x, axes = value.inputs[0], value.settings
    if value.kind == "scatter":
        return [] if index else [Share(take(dy, value.inputs[1], axes[0]))]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if value.kind == "sum":
        return [Share(expand(reshape(dy, kept), x.shape))]
    # Of the terms that are the maximum or NaN, the first has the highest rank, and gets it all.
    terms = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    ranks = np.arange(math.prod(terms), 0, -1, dtype=x.dtype).reshape(terms)
    is_largest = apply("where", apply("equal", x, x), apply("equal", x, reshape(value, kept)), True)
    first = reduce("max", apply("where", is_largest, ranks, 0), axes, keepdims=True)
    return [Share(apply("where", apply("equal", ranks, first), reshape(dy, kept), 0))]


RULES = {"map": _map, "move": _move, "product": _product, "reduce": _reduce}
