"""Arithmetic on Keras tensors, which a model records as operations, and the rarer activations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from ..conversion import Unsupported
from ..symbols.symbol import Symbol
from .graph import Part
from .nodes import flattened
from .time_axes import in_either_form, indexed, reshaped

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
TENSORFLOW_LAYERS = ("TFOpLambda", "SlicingOpLambda")


def _axes(x: Symbol, axis: Any) -> Any:
    if axis is None:
        raise Unsupported("it must have an axis, as it would take in the whole batch")
    return axis


def _reduction(reduce: Callable[..., Symbol]) -> Callable[..., Symbol]:
    return lambda x, axis=None, keepdims=False, initial=None: (
        reduce(x, _axes(x, axis), bool(keepdims)) if initial is None else _refuse("initial")
    )


def _refuse(argument: str) -> Any:
    raise Unsupported(f"its {argument} must not be set")


def _variance(x: Symbol, axis: Any, keepdims: bool) -> Symbol:
    return ops.mean(ops.square(x - ops.mean(x, axis, True)), axis, keepdims)


def _cast(x: Symbol, dtype: str) -> Symbol:
    if dtype not in ("bool", "float32", "float64"):
        raise Unsupported(f"it must cast to bool, float32 or float64, got {dtype}")
    return x != 0 if dtype == "bool" else x


def _squeeze(x: Symbol, axis: Any = None) -> Symbol:
    axes = axis if isinstance(axis, list | tuple) else [_axes(x, axis)]
    return functools.reduce(ops.squeeze, sorted({own % x.ndim for own in axes})[::-1], x)


def _moved(x: Symbol, source: int, destination: int) -> Symbol:
    order = [*range(x.ndim)]
    order.insert(destination % x.ndim, order.pop(source))
    return ops.transpose(x, order)


def _swapped(x: Symbol, axis1: int, axis2: int) -> Symbol:
    order = [*range(x.ndim)]
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return ops.transpose(x, order)


def _flipped(x: Symbol, axis: Any = None) -> Symbol:
    axes = {own % x.ndim for own in np.ravel(_axes(x, axis))}
    return x[tuple([slice(None, None, -1 if own in axes else None) for own in range(x.ndim)])]


def _reshape(x: Symbol, newshape: Any = None, shape: Any = None) -> Symbol:
    batch, *target = newshape or shape
    sizes = [size for size in x.shape[1:] if size]
    if batch != -1 or None in x.shape[1:] or np.prod(target) != np.prod(sizes):
        raise Unsupported("its shape must start with -1 for the batch, and keep each sample whole")
    return reshaped(x, target)


def normalized(x: Symbol, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Symbol:
    if order != 2:
        _refuse("order")
    floor = 1e-7 if epsilon is None else epsilon
    return x / ops.sqrt(ops.maximum(ops.sum(ops.square(x), axis, True), floor**2))


ACTIVATIONS: dict[str, Callable[..., Symbol]] = {
    **{name: getattr(ops, name) for name in ("relu", "sigmoid", "silu", "softplus", "softsign")},
    "tanh": ops.tanh,
    "swish": ops.silu,
    "exponential": ops.exp,
    "logsigmoid": ops.log_sigmoid,
    "elu": ops.elu,
    "selu": lambda x: SELU_SCALE * ops.elu(x, SELU_ALPHA),
    "celu": lambda x, alpha=1.0: alpha * ops.elu(x / alpha),
    "gelu": ops.gelu,
    "leakyrelu": lambda x, negative_slope=0.2, alpha=None: ops.leaky_relu(
        x, negative_slope if alpha is None else alpha
    ),
    "relu6": lambda x: ops.clip(x, 0, 6),
    "hardsigmoid": ops.hard_sigmoid,
    "hardsilu": lambda x: x * ops.hard_sigmoid(x),
    "hardtanh": lambda x: ops.clip(x, -1, 1),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "squareplus": lambda x, b=4: (x + ops.sqrt(ops.square(x) + b)) / 2,
    "tanhshrink": lambda x: x - ops.tanh(x),
    "softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "logsoftmax": lambda x, axis=None: ops.log_softmax(x, -1 if axis is None else axis),
}
# Their operands are broadcast against each other. Comparisons and logic work on 0 and 1.
ELEMENTWISE: dict[str, Callable[..., Symbol]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "where": ops.where,
    "equal": operator.eq,
    "notequal": operator.ne,
    "less": operator.lt,
    "lessequal": operator.le,
    "greater": operator.gt,
    "greaterequal": operator.ge,
    "logicaland": lambda a, b: (a != 0) * (b != 0),
    "logicalor": lambda a, b: ops.maximum(a != 0, b != 0),
    "squareddifference": lambda a, b: ops.square(a - b),
    "matmul": ops.matmul,
}
OTHERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in ("sqrt", "square", "exp", "expm1", "log", "log1p")},
    **{name: getattr(ops, name) for name in ("abs", "sin", "cos", "erf")},
    **{name: _reduction(getattr(ops, name)) for name in ("sum", "mean", "max", "min")},
    "any": _reduction(lambda x, *settings: ops.max(x != 0, *settings)),
    "all": _reduction(lambda x, *settings: 1 - ops.max(x == 0, *settings)),
    "var": _reduction(_variance),
    "std": _reduction(lambda *given: ops.sqrt(_variance(*given))),
    "negative": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "sign": lambda x: (x > 0) - (x < 0),
    "logicalnot": lambda x: x == 0,
    "identity": lambda x: x,
    "zeroslike": lambda x, dtype=None: ops.where(0, x, 0),
    "oneslike": lambda x, dtype=None: ops.where(0, x, 1),
    "clip": lambda x, x_min, x_max: ops.clip(x, x_min, x_max),
    "clipbyvalue": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, clip_value_min, clip_value_max
    ),
    "cast": _cast,
    "normalize": normalized,
    "concatenate": lambda parts, axis=0: ops.concatenate(parts, axis),
    "stack": lambda parts, axis=0: ops.stack(parts, axis),
    "split": lambda x, indices_or_sections=None, axis=0, num_or_size_splits=None: ops.split(
        x, indices_or_sections or _places(num_or_size_splits), axis
    ),
    "expanddims": ops.expand_dims,
    "squeeze": _squeeze,
    "transpose": lambda x, axes=None, perm=None: ops.transpose(x, _axes(x, axes or perm)),
    "moveaxis": _moved,
    "swapaxes": _swapped,
    "flip": _flipped,
    "reshape": _reshape,
    "getitem": indexed,
}
# Other names of the same, in Keras 3 and in TensorFlow.
ALIASES = {
    "truedivide": "divide", "truediv": "divide", "pow": "power", "absolute": "abs", "eq": "equal",
    "ne": "notequal", "amax": "max", "amin": "min", "concat": "concatenate", "reverse": "flip",
    "hardswish": "hardsilu",
}  # fmt: skip
FUNCTIONS = ACTIVATIONS | ELEMENTWISE | OTHERS
# The keywords by which operands come.
OPERANDS = ("condition", "x1", "x2", "x", "y", "b")


def _places(sizes: Any) -> Any:
    return sizes if isinstance(sizes, int) else np.cumsum(sizes[:-1]).tolist()


def plain_name(name: str) -> str:
    """One spelling for a class of Keras 3, an activation, and a function of TensorFlow."""
    name = name.rpartition(".")[2].removeprefix("reduce_").replace("_", "").lower()
    return ALIASES.get(name, name)


def operation_of(part: Part) -> str | None:
    """Its name in the tables here, or None for a layer. Nearly all layers record `trainable`."""
    if part.kind in TENSORFLOW_LAYERS:
        return plain_name(part.config["function"])
    is_layer = "trainable" in part.config or "layers" in part.config or "." in part.kind
    return None if is_layer or part.kind.startswith("SpatialDropout") else plain_name(part.kind)


def operate(part: Part, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    name = operation_of(part) or ""
    recorded = {} if part.kind in TENSORFLOW_LAYERS else part.config
    settings = {key: value for key, value in (recorded | keywords).items() if key != "name"}
    if name == "getitem":
        return indexed(arguments[0], settings.get("slice_spec", arguments[-1]))
    if name in ELEMENTWISE or not arguments:
        given = [*arguments, *[settings.pop(key) for key in OPERANDS if key in settings]]
        arguments = [np.asarray(x) if isinstance(x, list) else x for x in given]
        if len({x.ndim for x in flattened(arguments, Symbol)}) > 1:
            raise Unsupported("its tensors must have equally many axes, or it would mix samples")
    try:
        return in_either_form(FUNCTIONS[name], *arguments, **settings)
    except TypeError as error:
        raise Unsupported(f"its arguments must be the usual ones, got {list(settings)}") from error
