"""What each primitive means, in NumPy. Constants and weights are folded with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..checks import Array
from .values import SCATTERS, Shape, Tensor, Value, allowance, in_order, spend

# The functions of a map. include/maps.h has the same.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "multiply_add": lambda a, b, c: a * b + c,
    "power": np.power,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "leaky": lambda x, slope: np.where(x < 0, x * slope, x),
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "abs": np.abs,
    "round": np.rint,
    "floor": np.floor,
    "trunc": np.trunc,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf, [np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
}
# A view of data must fit the allowance, but uses up no more of it than a table of addresses would.
VIEWS, MAX_VIEW_COST = ("expand", "transpose", "slice", "windows"), 1 << 16
# A product's work counts too: this many multiplications as much as one element.
TERMS_PER_ELEMENT = 256
# NumPy broadcasts no more.
MAX_AXES = 32


def moved(kind: str, inputs: Sequence[Array], shape: Shape, settings: tuple[Any, ...]) -> Array:
    """A move never looks at what it moves, so this also serves for arrays of addresses."""
    x = inputs[0]
    match kind, settings:
        case "reshape", ():
            return x.reshape(shape)
        case "expand", ():
            return np.broadcast_to(x, shape)
        case "transpose", axes:
            return np.transpose(x, axes)
        case "slice", ranges:
            return np.asarray(x[slices(ranges)])
        case "windows", (axis, stride, dilation):
            every = sliding_window_view(x, (shape[-1] - 1) * dilation + 1, axis)
            return every[(*[slice(None)] * axis, slice(None, None, stride))][..., ::dilation]
        case "take", (axis,):
            return np.asarray(np.take(x, inputs[1].astype(np.intp), axis))
        case "join", regions:
            joined = np.empty(shape, x.dtype)
            for part, ranges in zip(inputs, regions, strict=True):
                joined[slices(ranges)] = part
            return joined
    raise ValueError(f"there is no move {kind!r}")


def slices(ranges: Sequence[range]) -> tuple[Any, ...]:
    """The ellipsis keeps an array without axes an array."""
    return *(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges), ...


@np.errstate(all="ignore")
def compute(value: Value, inputs: Sequence[Array]) -> Array:
    result: Any
    match value.primitive:
        case "weight":
            result = value.settings[0]
        case "map":
            result = FUNCTIONS[value.kind](*inputs)
        case "move":
            result = moved(value.kind, inputs, value.shape, value.settings)
        case "reduce" if value.kind in SCATTERS:
            result, before = np.zeros(value.shape), [slice(None)] * value.settings[0]
            places: Any = (*before, inputs[1].astype(np.intp))
            if value.kind == "scatter":
                np.add.at(result, places, inputs[0])
            else:
                result[places] = inputs[0]
        case "reduce":
            result = (np.sum if value.kind == "sum" else np.max)(inputs[0], value.settings)
        case "product":
            left, right = inputs
            groups, depth, columns = len(right), math.prod(right.shape[1:-1]), right.shape[-1]
            left = left.reshape(math.prod(value.shape[:-2]), groups, depth).swapaxes(0, 1)
            result = (left @ right.reshape(groups, depth, columns)).swapaxes(0, 1)
        case _:
            raise ValueError(f"{value} is not known before a call")
    return np.asarray(result, value.dtype).reshape(value.shape)


def evaluate(tensor: Tensor) -> Array:
    """The array of a tensor that depends on no input."""
    if not isinstance(tensor, Value):
        return tensor
    arrays: dict[Value, Array] = {}
    for value in in_order([tensor]):
        inputs = [arrays[x] if isinstance(x, Value) else x for x in value.inputs]
        arrays[value] = compute(value, inputs)
    return arrays[tensor]


def folded(value: Value) -> Tensor:
    """The value's array if its inputs are all arrays, and otherwise the value."""
    if allowance.get() is not None:
        _charge(value)
    arrays = [x for x in value.inputs if not isinstance(x, Value)]
    return compute(value, arrays) if len(arrays) == len(value.inputs) else value


def _charge(value: Value) -> None:
    if len(value.shape) > MAX_AXES:
        raise ValueError(f"a value must have at most {MAX_AXES} axes, got {len(value.shape)}")
    # An empty value may still have an axis that is too long to count along.
    size = math.prod(value.shape) or math.prod(filter(None, value.shape))
    if value.primitive == "product":
        size += size * math.prod(value.inputs[1].shape[1:-1]) // TERMS_PER_ELEMENT
    spend(size, is_known=not value.rows)
    if size > MAX_VIEW_COST and value.rows and value.kind in VIEWS:
        spend(MAX_VIEW_COST - size, is_known=False, nodes=0)
