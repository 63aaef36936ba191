"""Moves along the time axis itself: reshapes, slices, gathers and joins."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ...checks import Array
from ..moves import expand, join, move_axis, sliced, take
from ..primitives import apply
from ..reference import folded, slices
from ..values import Tensor, Value
from .signals import Chunk, NotCausal, Signal, dropped, resized

Region: TypeAlias = Sequence[range]
# The indices of a gather must repeat their pattern within this many steps.
MAX_PERIOD = 1024
REORDERS = "takes the steps out of their order"


def reshaped(chunk: Chunk, x: Signal, value: Value) -> Signal:
    """What lies outside of time in memory stays there, and so marks the new time axis."""
    old = value.inputs[0].shape
    outside, width = math.prod(old[: x.axis]) * x.runs, math.prod(old[x.axis + 1 :])
    totals = list(itertools.accumulate(value.shape, operator.mul, initial=1))
    axis = next((k for k, total in enumerate(totals[1:]) if total > outside), None)
    if axis is None or outside % totals[axis] or totals[axis + 1] % outside:
        raise NotCausal("mixes time with another axis")
    runs, new_width = outside // totals[axis], math.prod(value.shape[axis + 1 :])
    rate = chunk.rate_after(x.rate * width, new_width)
    x = chunk.delayed(x, x.lead - x.lead % (new_width // math.gcd(width, new_width)))

    def moved(part: Tensor) -> Tensor:
        shape = resized(value.shape, axis, part.size // (totals[axis] * new_width))
        return folded(Value("move", "reshape", (part,), shape, value.dtype))

    lead, exact = x.lead * width // new_width, x.exact * width // new_width
    return x.mapped(moved, axis=axis, runs=runs, rate=rate, lead=lead, exact=exact)


def sliced_in_time(chunk: Chunk, x: Signal, steps: range) -> Signal | Tensor:
    """Steps that the first hop brings are the same for the whole stream."""
    if x.head is not None and max(steps[0], steps[-1]) < x.lead:
        return sliced(x.head, {x.axis: slices([steps])[0]})
    if len(steps) == 1:
        if steps[0] >= min(x.lead + x.rate, x.exact):
            raise NotCausal("takes one step out of the whole clip")
        return chunk.latched(x, steps[0])
    if steps.step < 0:
        raise NotCausal("runs backwards in time")
    every = {x.axis: slice(None, None, steps.step)}
    y = chunk.windowed(dropped(x, steps[0]), 1, steps.step, lambda part: sliced(part, every))
    return dataclasses.replace(y, exact=min(y.exact, len(steps)))


def taken_in_time(chunk: Chunk, x: Signal, indices: Array) -> Signal:
    """The indices must move on evenly, as those of windows or of upsampling do."""
    along, period, stride, count = _pattern_of(indices)
    y = _taken_in_periods(chunk, x, np.moveaxis(indices, along, 0)[:period], stride)
    axis, exact = x.axis + along, min(y.exact, count)
    return y.mapped(lambda part: move_axis(part, x.axis, axis), axis=axis, exact=exact)


def _pattern_of(indices: Array) -> tuple[int, int, int, int]:
    """Their axis of time, their period, how far each period moves on, and how long that holds."""
    for along in sorted(range(indices.ndim), key=lambda axis: -indices.shape[axis]):
        rows = np.moveaxis(indices, along, 0)
        for period in range(1, min(len(rows) // 2, MAX_PERIOD) + 1):
            stride = int(rows[period].flat[0] - rows[0].flat[0])
            if (
                stride > 0
                and (count := _regular(rows, period, stride)) > len(rows) // 2 + period // 2
            ):
                return along, period, stride, count
    raise NotCausal(REORDERS)


def _regular(rows: Array, period: int, stride: int) -> int:
    """How many of the first rows keep to the pattern. Most wrong ones show early."""
    for own in (rows[: 2 * period + 2], rows):
        breaks = (own[period:] - own[:-period] != stride).reshape(len(own) - period, -1).any(1)
        if breaks.any():
            return period + int(breaks.argmax())
    return len(rows)


def _taken_in_periods(chunk: Chunk, x: Signal, pattern: Array, stride: int) -> Signal:
    span, period = int(pattern.max()) + 1, len(pattern)

    def taken(part: Tensor) -> Tensor:
        starts = np.arange(0, part.shape[x.axis] - span + 1, stride)
        return take(part, np.add.outer(starts, pattern).reshape(-1, *pattern.shape[1:]), x.axis)

    y = chunk.windowed(x, span, stride, taken)
    return dataclasses.replace(
        y, rate=y.rate * period, lead=y.lead * period, exact=y.exact * period
    )


def after_its_front(
    chunk: Chunk, x: Signal, region: Region, early: Sequence[tuple[Signal | Tensor, Region]]
) -> Signal:
    """A part of a join, after what the earlier parts put before it."""
    axis, steps = x.axis, region[x.axis]
    if steps.start < steps.step:
        return x
    box = [*region[:axis], range(steps.start), *region[axis + 1 :]]
    if any(own.step != 1 for own in (steps, *box)):
        raise NotCausal(REORDERS)
    parts, signals = [], []
    for part, own in early:
        common = [
            range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(own, box, strict=True)
        ]
        if not all(common):
            continue
        if isinstance(part, Signal):
            if [*own] != box or part.rate != x.rate or part.exact < steps.start:
                raise NotCausal(REORDERS)
            signals.append(part)
            part = expand(np.zeros((), x.body.dtype), [*map(len, own)])
        parts.append((sliced(part, _within(common, own)), _within(common, box)))
    y = chunk.prefixed(join([*map(len, box)], parts), x)
    if not signals:
        return y
    lead = min(y.lead, signals[0].lead)
    front, y = chunk.delayed(signals[0], lead), chunk.delayed(y, lead)
    head = y.head
    if front.head is not None and head is not None:
        is_front = (np.arange(lead) < steps.start).reshape(-1, *[1] * (head.ndim - 1 - axis))
        head = apply("where", is_front, front.head, head)
    body = apply("where", chunk.is_before(y, steps.start), front.body, y.body)
    return dataclasses.replace(y, body=body, head=head)


def _within(inner: Region, outer: Region) -> dict[int, slice]:
    pairs = enumerate(zip(inner, outer, strict=True))
    return {k: slice(a.start - b.start, a.stop - b.start) for k, (a, b) in pairs}


def interleaved(chunk: Chunk, parts: Sequence[tuple[Signal, Region]], value: Value) -> Signal:
    """Parts that last for the whole clip: side by side, or taking turns as phases."""
    axis, runs = parts[0][0].axis, parts[0][0].runs
    stride, rate = parts[0][1][axis].step, parts[0][0].rate
    if any((x.rate, x.runs, own[axis].step) != (rate, runs, stride) for x, own in parts):
        raise NotCausal("joins values that move through time at different rates")
    phases = [own[axis].start % stride for _, own in parts]
    lead = min(phase + x.lead * stride for phase, (x, _) in zip(phases, parts, strict=True))
    bodies, heads, exact = [], [], value.shape[axis]
    for phase, (x, own) in zip(phases, parts, strict=True):
        x, cuts = chunk.delayed(x, -((phase - lead) // stride)), dict(enumerate(slices(own)[:-1]))
        bodies.append((x.body, cuts | {axis: slice((phase - lead) % stride, None, stride)}))
        if x.head is not None:
            heads.append((x.head, cuts | {axis: slice(phase, None, stride)}))
        exact = min(exact, phase + x.exact * stride)
    body = join(resized(value.shape, axis, runs * chunk.hops * rate * stride), bodies)
    head = join(resized(value.shape, axis, runs * lead), heads) if lead > 0 else None
    return Signal(body, axis, rate * stride, lead, head, exact, runs)
