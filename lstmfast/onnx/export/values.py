"""A graph's values as ONNX tensors, and the rules for map, move, product and reduce.

A tensor has its value's free axes in front of the value's shape: (time, batch), (batch,) or none.
Time comes first, as the recurrent operators need. The three then broadcast against each other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...checks import FLOAT32
from ...graph.primitives import BOOL, COMPARISONS
from ...graph.reference import evaluate, moved
from ...graph.values import Rows, Shape, Tensor, Value, is_known
from .writer import Writer

OPERATORS = {
    **{name: name.title() for name in ("add", "abs", "round", "floor", "sqrt", "exp", "log")},
    **{name: name.title() for name in ("tanh", "sigmoid", "erf", "sin", "cos", "atan")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "where": "Where"},
    **{"minimum": "Min", "maximum": "Max", "less": "Less", "less_equal": "LessOrEqual"},
    "equal": "Equal",
}
# Past this, erf is ±1 in float64, and so many points of quadrature get all its digits.
ERF_LIMIT, ERF_POINTS = 6.0, 28


class Held(NamedTuple):
    """A tensor. It may lack free axes along which its value is the same everywhere."""

    name: str
    free_axes: int
    dtype: np.dtype[Any]


def free_axes(rows: Rows) -> int:
    return min(int(rows), 2)


class Tensors:
    """The tensor of each value so far. As in a plan, all arithmetic is on floats."""

    def __init__(self, op: Writer) -> None:
        self.op = op
        self.held: dict[Value, Held] = {}

    def hold(self, value: Value, name: str, dtype: Any = None) -> None:
        """For a tensor with all of the value's free axes."""
        self.held[value] = Held(name, free_axes(value.rows), np.dtype(dtype or self.op.dtype))

    def get(self, x: Tensor, dtype: Any = None) -> Held:
        op, dtype = self.op, np.dtype(dtype or self.op.dtype)
        if isinstance(x, Value) and (x in self.held or not is_known(x)):
            held = self.held[x]
        else:
            held = Held(op("Identity", evaluate(x).astype(op.dtype)), 0, op.dtype)
        if held.dtype == dtype:
            return held
        return held._replace(name=op.cast(held.name, dtype), dtype=dtype)

    def add(self, value: Value) -> None:
        """Its inputs must have been added."""
        if value.primitive == "map":
            self.held[value] = self._map(value)
        elif value.primitive == "move" and value.kind == "join":
            self.held[value] = self._join(value)
        elif value.primitive == "move":
            self.held[value] = self._move(value)
        elif value.primitive == "product":
            self.held[value] = self._product(value)
        elif value.primitive == "reduce" and value.kind in ("sum", "max"):
            x = self.get(value.inputs[0])
            axes = [x.free_axes + axis for axis in value.settings]
            self.held[value] = x._replace(name=reduced(self.op, value.kind, x.name, axes))
        else:
            raise no_rule(value)

    def reshaped(self, x: Held, shape: Sequence[int]) -> Held:
        return x._replace(name=self.op("Reshape", x.name, [*[0] * x.free_axes, *shape]))

    def _transposed(self, x: Held, order: Sequence[int]) -> Held:
        axes = [*range(x.free_axes), *[x.free_axes + axis for axis in order]]
        return x._replace(name=self.op("Transpose", x.name, perm=axes))

    def _aligned(self, x: Tensor, ndim: int, dtype: Any = None) -> Held:
        """Ready to broadcast against a value of this many axes."""
        held = self.get(x, dtype)
        missing = ndim - x.ndim if held.free_axes else 0
        return held._replace(name=self.op.unsqueezed(held.name, held.free_axes, missing))

    def _map(self, value: Value) -> Held:
        operands = [
            self._aligned(x, value.ndim, BOOL if (value.kind, index) == ("where", 0) else None)
            for index, x in enumerate(value.inputs)
        ]
        name = function(self.op, value.kind, *[x.name for x in operands])
        dtype = BOOL if value.kind in COMPARISONS else self.op.dtype
        return Held(name, max(x.free_axes for x in operands), dtype)

    def _move(self, value: Value) -> Held:
        op, source, settings = self.op, value.inputs[0], value.settings
        dtype = self.held[source].dtype if isinstance(source, Value) and source.rows else None
        x = self.get(source, dtype)
        match value.kind:
            case "reshape":
                return x if value.shape == source.shape else self.reshaped(x, value.shape)
            case "transpose":
                return self._transposed(x, settings)
            case "expand":
                x = self._aligned(source, value.ndim, dtype)
                return x._replace(name=op("Expand", x.name, value.shape))
            case "slice":
                return x._replace(name=_slice(op, x, source.shape, settings))
            case "take" if is_known(value.inputs[1]):
                indices, axis = evaluate(value.inputs[1]), x.free_axes + settings[0]
                return x._replace(name=op("Gather", x.name, indices.astype(np.int64), axis=axis))
            case "windows":
                axis, stride, dilation = settings
                starts = stride * np.arange(value.shape[axis])[:, None]
                places = starts + dilation * np.arange(value.shape[-1])
                x = x._replace(name=op("Gather", x.name, places, axis=x.free_axes + axis))
                return self._transposed(
                    x, [*range(axis + 1), *range(axis + 2, value.ndim), axis + 1]
                )
        raise no_rule(value)

    def _join(self, value: Value) -> Held:
        op, parts = self.op, [self.get(x) for x in value.inputs]
        widest = max(parts, key=lambda part: part.free_axes)
        for index, part in enumerate(parts):
            if part.free_axes < widest.free_axes:
                front = op("Shape", widest.name, end=widest.free_axes)
                shape = op("Concat", front, value.inputs[index].shape, axis=0)
                parts[index] = widest._replace(name=op("Expand", part.name, shape))
        for axis in range(value.ndim):
            cuts = [region[axis] for region in value.settings]
            if sum(map(len, cuts)) == value.shape[axis] and all(cut.step == 1 for cut in cuts):
                order = np.argsort([cut.start for cut in cuts])
                names = [parts[index].name for index in order]
                return widest._replace(name=op.joined(names, widest.free_axes + axis))
        flat = [self.reshaped(held, [x.size]) for held, x in zip(parts, value.inputs, strict=True)]
        pieces = np.split(np.arange(value.size), np.cumsum([x.size for x in value.inputs[:-1]]))
        places = [piece.reshape(x.shape) for piece, x in zip(pieces, value.inputs, strict=True)]
        sources = moved("join", places, value.shape, value.settings)
        joined = op.joined([part.name for part in flat], -1)
        return widest._replace(name=op("Gather", joined, sources, axis=-1))

    def _product(self, value: Value) -> Held:
        groups, *depth, columns = value.inputs[1].shape
        rows, terms = math.prod(value.shape[:-2]), math.prod(depth)
        left, right = map(self.get, value.inputs)
        is_plain = groups == 1 and not right.free_axes
        if is_plain:
            left, right = self.reshaped(left, [rows, terms]), self.reshaped(right, [terms, columns])
        else:
            left = self._transposed(self.reshaped(left, [rows, groups, terms]), [1, 0, 2])
            right = self.reshaped(right, [groups, terms, columns])
        name = self.op("MatMul", left.name, right.name)
        y = Held(name, max(left.free_axes, right.free_axes), left.dtype)
        return self.reshaped(y if is_plain else self._transposed(y, [1, 0, 2]), value.shape)


def no_rule(value: Value) -> ValueError:
    return ValueError(
        f"cannot export the model: its {value.primitive} {value.kind} has no ONNX form"
    )


def reduced(op: Writer, kind: str, x: str, axes: Sequence[int], keepdims: bool = False) -> str:
    """The "sum" or the "max", whose operators take their axes in different ways."""
    if kind == "sum":
        return op("ReduceSum", x, axes, keepdims=int(keepdims))
    return op("ReduceMax", x, axes=axes, keepdims=int(keepdims))


def _slice(op: Writer, x: Held, shape: Shape, ranges: Sequence[range]) -> str:
    cuts = {axis: cut for axis, cut in enumerate(ranges) if cut != range(shape[axis])}
    axes = [x.free_axes + axis for axis in cuts]
    if len(cuts) == 1:
        ((axis, cut),) = cuts.items()
        if cut.step == 1 and 2 * len(cut) == shape[axis] and cut.start in (0, len(cut)):
            # This needs no width, which a model without weights leaves free.
            return op.split(x.name, 2, axes[0])[cut.start > 0]
    starts, steps = [cut.start for cut in cuts.values()], [cut.step for cut in cuts.values()]
    stops = [cut.stop if cut.stop >= 0 else -shape[axis] - 1 for axis, cut in cuts.items()]
    return op("Slice", x.name, starts, stops, axes, steps)


def function(op: Writer, name: str, x: str, *others: str) -> str:
    """ONNX Runtime lacks several operators in float64, so those are written out."""
    match name:
        case "multiply_add":
            return op("Add", op("Mul", x, others[0]), others[1])
        case "leaky":
            return op("Where", op("Less", x, 0.0), op("Mul", x, others[0]), x)
        case "trunc":
            return op("Mul", op("Sign", x), op("Floor", op("Abs", x)))
        case "expm1":
            return op("Sub", op("Exp", x), 1.0)
        case "log1p":
            return op("Log", op("Add", x, 1.0))
        case "softplus":
            excess = function(op, "log1p", op("Exp", op("Neg", op("Abs", x))))
            return op("Add", op("Max", x, 0.0), excess)
        case "erf" if op.dtype != FLOAT32:
            # erf(x) = x / √π · ∫ exp(−x²t²) dt, over t from −1 to 1.
            points, weights = np.polynomial.legendre.leggauss(2 * ERF_POINTS)
            x = op("Clip", x, -ERF_LIMIT, ERF_LIMIT)
            squares = op.unsqueezed(op("Mul", x, x), -1)
            terms = op("Exp", op("Mul", squares, -(points[ERF_POINTS:] ** 2)))
            weights = weights[ERF_POINTS:] * 2 / math.sqrt(math.pi)
            return op("Mul", x, reduced(op, "sum", op("Mul", terms, weights), [-1]))
    return op(OPERATORS[name], x, *others)
