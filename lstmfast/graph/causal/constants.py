"""Constants that run along time, such as counts of the steps so far, continued past the clip."""

from __future__ import annotations

import numpy as np

from ...checks import Array
from ..moves import reshape
from ..primitives import apply, cast
from ..reference import evaluate
from ..values import Tensor, without_repeats
from .signals import Chunk, NotCausal, Signal, cut, resized


def counting(chunk: Chunk, rate: int, lead: int, length: int) -> Signal:
    """0, 1, 2, …"""
    head = np.arange(lead) if lead > 0 else None
    return Signal(chunk.steps(rate, lead), 0, rate, lead, head, length)


def linear(steps: Signal, first: Array, slope: Array, axis: int) -> Signal:
    """`first` and `slope` have one entry on the axis of time."""

    def line(numbers: Tensor) -> Tensor:
        numbers = reshape(numbers, resized((1,) * first.ndim, axis, numbers.size))
        return apply("multiply_add", cast(numbers, first.dtype), slope, first)

    return steps.mapped(line, axis=axis)


def continued(chunk: Chunk, constant: Tensor, axis: int, like: Signal) -> Signal:
    """One that settles, or that grows evenly, or the reciprocal of that."""
    array = evaluate(constant)
    length, rate, lead = array.shape[axis], like.rate, like.lead
    steps = np.moveaxis(without_repeats(array), axis, 0)
    differs = (steps[1:] != steps[:-1]).reshape(len(steps) - 1, steps[0].size).any(1)
    changes, core = np.flatnonzero(differs) + 1, steps[: max(like.exact, 2)]
    settled = int(changes[changes < len(core)].max(initial=0)) + 1
    if settled == 1 or settled < len(core):
        table = cut(constant, axis, 0, settled)
        body = chunk.looked_up(table, axis, rate, lead)
        head = cut(constant, axis, 0, lead) if lead > 0 else None
        return Signal(
            body, axis, rate, lead, head, int(changes[changes >= len(core)].min(initial=length))
        )
    for is_reciprocal in (False, True)[: 1 + (array.dtype.kind == "f")]:
        with np.errstate(all="ignore"):
            exact = core.astype(float) ** (-1 if is_reciprocal else 1)
            slope = (exact[-1] - exact[0]) / (len(core) - 1)
            line = exact[0] + np.multiply.outer(np.arange(len(core)), slope)
        if len(core) > 2 and array.dtype.kind != "b" and np.allclose(exact, line, 1e-6, 0):
            first, slope = (
                np.broadcast_to(np.expand_dims(x, axis), resized(array.shape, axis, 1))
                for x in (exact[0].astype(array.dtype), slope.astype(array.dtype))
            )
            y = linear(counting(chunk, rate, lead, len(core)), first, slope, axis)
            return y.mapped(lambda x: apply("divide", 1, x)) if is_reciprocal else y
    raise NotCausal(f"has a constant for each of {length} steps, with no rule for later ones")
