"""What each operation on symbols adds to a graph.

Shapes and axes are those of one step, as in any value. Settings are plain numbers and strings, so
that a saved model names an operation and holds no code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._program import MAX_WIDTH
from ..cells.wiring import compile_dense
from ..checks import check_choice, check_count, check_number
from ..config import load_backend
from ..graph import activations, contractions, moves, reductions, steps
from ..graph.primitives import BOOL, COMPARISONS, apply, cast, reduce
from ..graph.resampling import Taps, slide
from ..graph.scopes import Mask, Scope
from ..graph.steps import Node, computed
from ..graph.values import Rows, Tensor, Value
from ..graph.weights import Matrices, Row, Transposed

UNARY = ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos")
BINARY = ("add", "subtract", "multiply", "divide", "minimum", "maximum")


def _map(function: str, arity: int) -> Callable[..., Tensor]:
    def mapped(*operands: Tensor) -> Tensor:
        if len(operands) != arity:
            raise ValueError(f"{function} takes {arity} operands, got {len(operands)}")
        # A comparison gives 0 or 1 as floats, so that arithmetic on it has gradients.
        return cast(apply(function, *operands), operands[0].dtype)

    return mapped


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, Value) or exponent.ndim:
        return apply("power", x, exponent)
    return activations.power(x, float(exponent))


def _sliced(x: Tensor, cuts: list[list[int | None]]) -> Tensor:
    return moves.sliced(x, {axis: slice(*cut) for axis, cut in enumerate(cuts)})


def _reduced(x: Tensor, kind: str, axes: list[int]) -> Tensor:
    if check_choice("kind", kind, ("sum", "max", "mean")) == "mean":
        return reductions.mean(x, axes)
    return reduce(kind, x, axes)


def _at_each_step(x: Tensor, like: Tensor) -> Tensor:
    """It takes only its time axis from `like`."""
    corner = moves.sliced(like, dict.fromkeys(range(like.ndim), slice(1)))
    return apply("where", np.asarray(True), x, moves.reshape(corner, ()))


# Those that treat each step alone.
STEPWISE: dict[str, Callable[..., Tensor]] = {
    **{name: _map(name, 1) for name in UNARY},
    **{name: _map(name, 2) for name in (*BINARY, *COMPARISONS)},
    "power": _power,
    "where": lambda condition, x, y: apply("where", cast(condition, BOOL), x, y),
    "leaky_relu": lambda x, slope: apply("leaky", x, check_number("slope", slope)),
    "elu": lambda x, alpha: activations.elu(x, check_number("alpha", alpha)),
    "gelu": activations.gelu,
    "softplus": activations.softplus,
    "softsign": activations.softsign,
    "softmax": reductions.softmax,
    "reduce": _reduced,
    "slice": _sliced,
    "take": lambda x, indices, axis: moves.take(x, np.array(indices, np.intp), axis),
    "reshape": moves.reshape,
    "transpose": moves.transpose,
    "concatenate": lambda *parts, axis: moves.concat(parts, axis),
    "repeat": _at_each_step,
}


def _matmul(scope: Scope, left: Tensor, right: Tensor) -> Tensor:
    """A parameter on the right is packed, as a dense layer's weight is."""
    source = right
    if isinstance(right, Value) and (right.primitive, right.kind) == ("move", "transpose"):
        source = right.inputs[0]
    node = source.inputs[0] if isinstance(source, Value) and source.inputs else None
    row = node.kernel.weights if isinstance(node, Node) else None
    if not (
        isinstance(row, Row)
        and isinstance(left, Value)
        and right.ndim == 2
        and left.shape[-1:] == right.shape[:1]
    ):
        return contractions.matmul(left, right)
    dtype, isa = scope.mode.dtype, scope.mode.isa
    program = compile_dense(*right.shape, False, dtype, isa, None, False, ())
    packing = Transposed if source is right else Matrices

    def multiply(x: Value) -> Value:
        weights = packing(row.owner, program, load_backend("auto", isa), [row.name])
        return steps.each_step("product dense", x, program, weights, right.shape[1:])

    return steps.each_row(computed(left), multiply)


def _live(scope: Scope) -> Value | None:
    return scope.mask.live if scope.mask else None


def _pool(scope: Scope, x: Value, kind: str) -> Tensor:
    return steps.pool(check_choice("kind", kind, ("sum", "max", "mean")), x, _live(scope))


def _end(scope: Scope, x: Value, kind: str) -> Tensor:
    # In a stream, each step in turn is the last one.
    if check_choice("kind", kind, ("first", "last")) == "last" and scope.mode.streams:
        return x
    return steps.end(kind, x, _live(scope))


def _flip(scope: Scope, x: Value) -> Tensor:
    if "resets" in scope.inputs:
        raise ValueError("resets must be None in a model that reverses its steps")
    if scope.mask:
        scope.mask.live = steps.flip(scope.mask.live)
    return steps.flip(x)


def _cut(
    scope: Scope, x: Value, before: int, after: int, stride: int, count: int | None = None
) -> Tensor:
    """Without so many steps at each end. With a `count`, it has that many, filled up with zeros."""
    if scope.mask:
        raise ValueError("a masked sequence cannot be cut, as that changes its count of steps")
    if "resets" in scope.inputs:
        raise ValueError(steps.NO_FLAGS)
    before, after = (check_count("an index of time", n, 0, MAX_WIDTH) for n in (before, after))
    taps = Taps(1, check_count("the step of time", stride, 1, MAX_WIDTH), 1, -before, -after)
    if count is None:
        return slide(x, taps, taps.rows_after(x.rows), x.shape).output
    rows = Rows.fixed(check_count("the count of steps", count, 1, MAX_WIDTH))
    return slide(x, taps, rows, x.shape).output


def _cut_like(scope: Scope, x: Value, like: Value) -> Tensor:
    """Each sequence with as many steps as it has in `like`."""
    return slide(x, Taps(), like.rows, x.shape).output


def _softmax_over_time(scope: Scope, x: Value, log: bool) -> Tensor:
    """A masked step gets a weight of zero, or a logarithm of zero as padding does."""
    live = _live(scope)
    shifted = apply("subtract", x, steps.pool("max", x, live))
    powers = computed(apply("exp", shifted))
    total = steps.pool("sum", powers, live)
    y = apply("subtract", shifted, apply("log", total)) if log else apply("divide", powers, total)
    return y if live is None else steps.clear(computed(y), live)


def _attention(scope: Scope, queries: Value, keys: Value, values: Value) -> Tensor:
    if keys.ndim != 1 or values.ndim != 1 or queries.shape != keys.shape:
        raise ValueError(
            "queries and keys must be vectors of one size, and values vectors, got steps of shapes "
            f"{queries.shape}, {keys.shape} and {values.shape}"
        )
    return steps.attend(keys, _live(scope), None, values=values, queries=queries).output


def _with_mask(scope: Scope, x: Value, live: Value | None = None) -> Tensor:
    scope.mask = None
    if live is not None:
        if scope.flags:
            raise ValueError("resets and truncate must be None in a model with a mask")
        if live.size != 1 or live.rows != x.rows:
            raise ValueError("the mask must have one number for each step of x")
        flags = computed(moves.reshape(cast(live, BOOL), ()))
        scope.mask = Mask(flags, repeats=True, first_only=False, everywhere=True)
    return x


def _mask_of(scope: Scope, x: Value) -> Tensor:
    live, scope.mask = _live(scope), None
    return _at_each_step(np.ones((), x.dtype), x) if live is None else cast(live, x.dtype)


# Those that look along time or at the mask, or that need the model's weights.
SCOPED: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "pool": _pool,
    "end": _end,
    "flip": _flip,
    "cut": _cut,
    "cut_like": _cut_like,
    "softmax_over_time": _softmax_over_time,
    "attention": _attention,
    "with_mask": _with_mask,
    "mask_of": _mask_of,
}
# For those that need a time axis, the operands that must have one.
NEED_TIME = dict.fromkeys(SCOPED.keys() - {"matmul"}, slice(None)) | {
    "attention": slice(1, None),
    "repeat": slice(1, None),
}


def operate(scope: Scope, name: str, operands: list[Tensor], settings: dict[str, Any]) -> Value:
    if name not in SCOPED and name not in STEPWISE:
        raise ValueError(f"there is no operation {name!r:.60}")
    function = functools.partial(SCOPED[name], scope) if name in SCOPED else STEPWISE[name]
    y = function(*operands, **settings)
    if not isinstance(y, Value) or not math.prod(y.shape):
        raise ValueError(f"the result would be empty, with steps of shape {y.shape}")
    return y
