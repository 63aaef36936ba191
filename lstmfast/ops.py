"""Functions of symbols, for a `Graph`. Each has its gradient.

Axes count as in Keras: 0 is the batch, and 1 is time where there is one. Along time, they read only
a sequence's own steps, and skip those that are masked. An operand may also be a number or an array.

>>> import lstmfast as lf
>>> x = lf.Input((None, 8))
>>> weights = softmax(lf.Dense(8, 1)(x), axis=1)
>>> sum(weights * x, axis=1).shape
(None, 8)
"""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from typing import Any

from .checks import check_count, check_flag, check_number
from .graph.moves import check_axis
from .symbols.symbol import Symbol, aligned, check_symbol, elementwise, operate, step_axis
from .symbols.symbol import matmul as matmul
from .symbols.symbol import repeat as repeat

__all__ = [
    "abs", "attention", "clip", "concatenate", "cos", "elu", "erf", "exp", "expand_dims", "expm1",
    "gelu", "hard_sigmoid", "leaky_relu", "log", "log1p", "log_sigmoid", "log_softmax", "mask_of",
    "matmul", "max", "maximum", "mean", "min", "minimum", "relu", "repeat", "reshape", "sigmoid",
    "silu", "sin", "softmax", "softplus", "softsign", "split", "sqrt", "square", "squeeze", "stack",
    "sum", "tanh", "transpose", "where", "with_mask",
]  # fmt: skip

Axes = int | Sequence[int]


def concatenate(parts: Sequence[Any], axis: int = -1) -> Symbol:
    """Side by side. A part without time is repeated at each step of those that have it."""
    operands, widest = _parts(parts)
    return operate("concatenate", *operands, axis=step_axis(widest, axis))


def stack(parts: Sequence[Any], axis: int = -1) -> Symbol:
    """Along a new axis."""
    operands, widest = _parts(parts)
    own = step_axis(widest, axis, more=1)
    index = (..., None, *[slice(None)] * (len(widest._step) - own))
    return operate("concatenate", *[x[index] for x in operands], axis=own)


def _parts(parts: Sequence[Any]) -> tuple[list[Any], Symbol]:
    if not isinstance(parts, list | tuple) or not any(isinstance(x, Symbol) for x in parts):
        raise TypeError(f"parts must be a list of symbols, got {parts!r:.80}")
    operands = aligned(parts)
    symbols = [x for x in operands if isinstance(x, Symbol)]
    return operands, builtins.max(symbols, key=lambda x: x._leading)


def split(x: Symbol, parts: int | Sequence[int], axis: int = -1) -> list[Symbol]:
    """Into this many equal parts, or as in NumPy at these indices."""
    own = step_axis(check_symbol("x", x), axis)
    size, after = x._step[own], [slice(None)] * (len(x._step) - own - 1)
    if not isinstance(parts, Sequence):
        if size % check_count("parts", parts):
            raise ValueError(f"parts must divide axis {axis} of {x.shape}, got {parts}")
        parts = range(size // parts, size, size // parts)
    return [x[..., start:stop, *after] for start, stop in itertools.pairwise([0, *parts, size])]


def reshape(x: Symbol, shape: Sequence[int]) -> Symbol:
    """`shape` is that of a step, without the batch and time. One size may be -1."""
    return operate("reshape", x, shape=[check_count("each size in shape", n, -1) for n in shape])


def transpose(x: Symbol, axes: Sequence[int]) -> Symbol:
    """`axes` lists all the axes, and leaves the batch and time where they are."""
    leading = check_symbol("x", x)._leading
    if [*axes[:leading]] != [*range(leading)]:
        raise ValueError(f"axes must start with {[*range(leading)]} for {x.shape}, got {axes}")
    return operate("transpose", x, axes=[step_axis(x, axis) for axis in axes[leading:]])


def expand_dims(x: Symbol, axis: int) -> Symbol:
    """With a new axis of size 1."""
    own = step_axis(check_symbol("x", x), axis, more=1)
    return reshape(x, (*x._step[:own], 1, *x._step[own:]))


def squeeze(x: Symbol, axis: int) -> Symbol:
    """Without this axis of size 1."""
    own = step_axis(check_symbol("x", x), axis)
    return reshape(x, x._step[:own] + x._step[own + 1 :])


def sum(x: Symbol, axis: Axes, keepdims: bool = False) -> Symbol:
    """The sum over one axis or several."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Symbol, axis: Axes, keepdims: bool = False) -> Symbol:
    """The mean over one axis or several. That of no steps is zero."""
    return _reduce("mean", x, axis, keepdims)


def max(x: Symbol, axis: Axes, keepdims: bool = False) -> Symbol:
    """The maximum over one axis or several. That of no steps is zero."""
    return _reduce("max", x, axis, keepdims)


def min(x: Symbol, axis: Axes, keepdims: bool = False) -> Symbol:
    """The minimum over one axis or several. That of no steps is zero."""
    return 0 - max(-check_symbol("x", x), axis, keepdims)


def _is_time(x: Symbol, axis: int) -> bool:
    return check_symbol("x", x)._has_time and check_axis(axis, x.ndim) == 1


def _reduce(kind: str, x: Symbol, axis: Axes, keepdims: bool) -> Symbol:
    axes = axis if isinstance(axis, Sequence) else [axis]
    within = [step_axis(x, own) for own in axes if not _is_time(x, own)]
    y = operate("reduce", x, kind=kind, axes=within) if within else x
    kept = [1 if own in within else size for own, size in enumerate(x._step)]
    if len(within) < len(axes):
        y, kept = operate("pool", y, kind=kind), [1, *kept]
    return reshape(y, kept) if check_flag("keepdims", keepdims) else y


def softmax(x: Symbol, axis: int = -1) -> Symbol:
    """Weights that sum to 1 along the axis, which may be time."""
    return _softmax(x, axis, log=False)


def log_softmax(x: Symbol, axis: int = -1) -> Symbol:
    """The logarithm of `softmax`."""
    return _softmax(x, axis, log=True)


def _softmax(x: Symbol, axis: int, log: bool) -> Symbol:
    if _is_time(x, axis):
        return operate("softmax_over_time", x, log=log)
    return operate("softmax", x, axes=[step_axis(x, axis)], log=log)


def attention(queries: Symbol, keys: Symbol, values: Symbol | None = None) -> Symbol:
    """For each query, the mean of the values, weighted by softmax(query · key) over their steps.

    The queries may have other steps than the keys, or no time. The values are by default the keys.
    """
    values = keys if values is None else values
    return operate("attention", check_symbol("queries", queries), keys, values)


def with_mask(x: Symbol, live: Symbol | None) -> Symbol:
    """`x`, of which later layers skip the steps where `live` is 0. With None, they skip none."""
    return operate("with_mask", x, *([] if live is None else [live]))


def mask_of(x: Symbol) -> Symbol:
    """(batch, time): 0 where a step of `x` is masked, and otherwise 1."""
    return operate("mask_of", x)


def where(condition: Any, x: Any, y: Any) -> Symbol:
    """`x` where the condition is not 0, and `y` elsewhere."""
    return elementwise("where", condition, x, y)


def maximum(x: Any, y: Any) -> Symbol:
    """The larger of each pair."""
    return elementwise("maximum", x, y)


def minimum(x: Any, y: Any) -> Symbol:
    """The smaller of each pair."""
    return elementwise("minimum", x, y)


def clip(x: Symbol, low: Any = None, high: Any = None) -> Symbol:
    """Within these bounds."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def abs(x: Symbol) -> Symbol:
    """|x|."""
    return operate("abs", x)


def square(x: Symbol) -> Symbol:
    """x²."""
    return operate("power", x, 2)


def sqrt(x: Symbol) -> Symbol:
    """√x."""
    return operate("sqrt", x)


def exp(x: Symbol) -> Symbol:
    """eˣ."""
    return operate("exp", x)


def expm1(x: Symbol) -> Symbol:
    """eˣ − 1."""
    return operate("expm1", x)


def log(x: Symbol) -> Symbol:
    """The natural logarithm."""
    return operate("log", x)


def log1p(x: Symbol) -> Symbol:
    """log(1 + x)."""
    return operate("log1p", x)


def sin(x: Symbol) -> Symbol:
    """The sine."""
    return operate("sin", x)


def cos(x: Symbol) -> Symbol:
    """The cosine."""
    return operate("cos", x)


def erf(x: Symbol) -> Symbol:
    """The error function."""
    return operate("erf", x)


def tanh(x: Symbol) -> Symbol:
    """The hyperbolic tangent."""
    return operate("tanh", x)


def sigmoid(x: Symbol) -> Symbol:
    """1 / (1 + e⁻ˣ)."""
    return operate("sigmoid", x)


def log_sigmoid(x: Symbol) -> Symbol:
    """log(sigmoid(x)), which stays finite."""
    return -softplus(-check_symbol("x", x))


def hard_sigmoid(x: Symbol, slope: float = 1 / 6, offset: float = 0.5) -> Symbol:
    """slope · x + offset, clipped to 0 and 1."""
    return clip(check_symbol("x", x) * slope + offset, 0, 1)


def relu(x: Symbol) -> Symbol:
    """max(x, 0)."""
    return maximum(x, 0)


def leaky_relu(x: Symbol, slope: float = 0.01) -> Symbol:
    """x, or slope · x below zero."""
    return operate("leaky_relu", x, slope=check_number("slope", slope))


def elu(x: Symbol, alpha: float = 1.0) -> Symbol:
    """x, or alpha · (eˣ − 1) below zero."""
    return operate("elu", x, alpha=check_number("alpha", alpha))


def gelu(x: Symbol, approximate: bool = False) -> Symbol:
    """x · Φ(x), or with `approximate` its form with tanh."""
    return operate("gelu", x, approximate=check_flag("approximate", approximate))


def silu(x: Symbol) -> Symbol:
    """x · sigmoid(x)."""
    return x * sigmoid(x)


def softplus(x: Symbol) -> Symbol:
    """log(1 + eˣ)."""
    return operate("softplus", x)


def softsign(x: Symbol) -> Symbol:
    """x / (1 + |x|)."""
    return operate("softsign", x)
