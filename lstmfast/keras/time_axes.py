"""Keras has no time axis: any layer may treat any axis as its steps, or mix it with the others.

So a symbol whose steps are known in number moves between two forms: with time, and without it, with
the steps as one more axis of its shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from ..conversion import Unsupported
from ..layers import Reshape
from ..symbols.symbol import Symbol
from .nodes import flattened, replaced


def timed(x: Symbol) -> Symbol:
    """With its first axis after the batch as time."""
    if x._has_time:
        return x
    if x.ndim < 2:
        raise Unsupported(f"its input must have steps, got shape {x.shape}")
    steps, *step = x._step
    y: Symbol = Reshape((steps, math.prod(step)))(ops.reshape(x, [-1]))
    return reshaped_steps(y, step)


def untimed(x: Symbol) -> Symbol:
    if not x._has_time:
        return x
    if (steps := x.shape[1]) is None:
        raise Unsupported(
            f"it mixes the steps of {x.shape} with its other axes, so the model's Input must give "
            "their count"
        )
    flat = Reshape((steps * math.prod(x._step),))(reshaped_steps(x, [math.prod(x._step)]))
    return ops.reshape(flat, [steps, *x._step])


def reshaped_steps(x: Symbol, step: Sequence[int]) -> Symbol:
    return x if tuple(step) == x._step else ops.reshape(x, step)


def in_either_form(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """With time if the function can keep that axis, and otherwise without."""
    symbols = list(flattened(arguments, Symbol))
    # One step is broadcast along others, which only a symbol without time can be.
    if any(x._has_time and x.shape[1] != 1 for x in symbols):
        arguments = replaced(arguments, lambda x: untimed(x) if x.shape[1:2] == (1,) else x, Symbol)
    try:
        return function(*arguments, **settings)
    except (ValueError, IndexError):
        if not any(x._has_time for x in symbols):
            raise
    return function(*replaced(arguments, untimed, Symbol), **settings)


def reshaped(x: Symbol, target: Sequence[int]) -> Symbol:
    """`target` is without the batch. Time stays as it is wherever it can."""
    if not x._has_time:
        return reshaped_steps(x, target)
    size, (steps, *step) = math.prod(x._step), target
    if steps == x.shape[1] or (steps == -1 and math.prod(step) == size):
        return reshaped_steps(x, step)
    if x.shape[1] is None and -1 not in step and (step or steps > 0):
        y = Reshape((steps, math.prod(step)) if step else (steps,))(reshaped_steps(x, [size]))
        return reshaped_steps(y, step or [steps])
    return reshaped_steps(untimed(x), target)


def indexed(x: Symbol, key: Any) -> Symbol:
    key = tuple(key) if isinstance(key, list) else (key,)
    if any(isinstance(entry, Symbol) for entry in key):
        raise Unsupported("its index must be made of numbers and slices")
    y: Symbol = in_either_form(lambda own: own[key], x)
    return y
