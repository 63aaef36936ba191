"""Values that run along time, as a stream meets them, and the state that they need."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..activations import clamp
from ..moves import concat, expand, move_axis, pad, reshape, sliced, take
from ..primitives import apply
from ..values import Shape, Tensor, Value, placeholder, spend, without_repeats

# The name of the state that counts the hops so far.
CLOCK = "hops"


class NotCausal(ValueError):
    """Its text goes on from the title of a node."""


class LongerHop(Exception):
    """A stride needs more steps of input at a time."""

    def __init__(self, title: str, factor: int) -> None:
        self.title, self.factor = title, factor


@dataclasses.dataclass(frozen=True, eq=False)
class Signal:
    """A value of the clip's graph that has a time axis.

    Each hop of input brings `rate` more of its steps, which are the `body` of a chunk. The first
    chunk's body begins at step `lead`. A positive lead comes from padding, and the steps before it
    are the `head`. A negative one means that the value lags: its first bodies hold no real steps.
    """

    body: Tensor
    axis: int
    rate: int
    lead: int
    head: Tensor | None
    # How many of the clip's steps are as the stream has them. The rest depend on where it ends.
    exact: int
    # Above 1, the axis has this many runs of time, as when a batch is merged with it.
    runs: int = 1

    def mapped(self, function: Callable[[Tensor], Tensor], **changes: Any) -> Signal:
        head = None if self.head is None or changes.get("lead", 1) <= 0 else function(self.head)
        return dataclasses.replace(self, body=function(self.body), head=head, **changes)

    def split(self) -> Signal:
        """With the runs on an axis of their own, before that of time."""
        k, runs = self.axis, self.runs
        return self.mapped(
            lambda x: reshape(x, (*x.shape[:k], runs, x.shape[k] // runs, *x.shape[k + 1 :])),
            axis=k + 1,
            runs=1,
        )

    def merged(self) -> Signal:
        k = self.axis - 1
        return self.mapped(
            lambda x: reshape(x, (*x.shape[:k], x.shape[k] * x.shape[k + 1], *x.shape[k + 2 :])),
            axis=k,
            runs=self.body.shape[k],
        )


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def cut(x: Tensor, axis: int, start: int | None, stop: int | None = None) -> Tensor:
    return sliced(x, {axis: slice(start, stop)})


def dropped(x: Signal, count: int) -> Signal:
    """Without its first steps."""
    head = cut(x.head, x.axis, count) if x.head is not None and count < x.lead else None
    return dataclasses.replace(x, lead=x.lead - count, head=head, exact=x.exact - count)


class Chunk:
    """The graph of so many hops, while it is built. `given` has any inputs for its state."""

    def __init__(self, hops: int, given: Mapping[str, Tensor]) -> None:
        self.hops, self.given = hops, given
        # The node that is being followed, after which any new state is named.
        self.title = ""
        self.before: dict[str, Tensor] = {}
        self.after: dict[str, Tensor] = {}
        self._extended: dict[tuple[Signal, int], Tensor] = {}

    def _state(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        spend(math.prod(shape), is_known=False)
        state = self.given[name] if name in self.given else placeholder(name, shape, dtype)
        if state.shape != shape:
            raise ValueError(f"the state {name!r:.200} must have shape {shape}, got {state.shape}")
        self.before[name] = state
        return state

    def rate_after(self, rate: int, stride: int) -> int:
        if rate % stride:
            raise LongerHop(self.title, stride // math.gcd(rate, stride))
        return rate // stride

    def clock(self) -> Tensor:
        if CLOCK not in self.before:
            self.after[CLOCK] = apply("add", self._state(CLOCK, (1,), np.dtype("i8")), self.hops)
        return self.before[CLOCK]

    def carried(self, initial: Tensor) -> tuple[str, Tensor]:
        """A new state's name, and what it holds: `initial` in the first chunk."""
        name, count = self.title, 1
        while name in self.before:
            name = f"{self.title} ({(count := count + 1)})"
        state = self._state(name, initial.shape, initial.dtype)
        if isinstance(initial, Value) or without_repeats(initial).any():
            state = apply("where", apply("equal", reshape(self.clock(), ()), 0), initial, state)
        return name, state

    def steps(self, rate: int, lead: int) -> Tensor:
        """The number of each step in a body."""
        return apply("multiply_add", self.clock(), rate, np.arange(self.hops * rate) + lead)

    def is_before(self, x: Signal, step: int) -> Tensor:
        """Flags that broadcast against the body."""
        flags = apply("less", self.steps(x.rate, x.lead), step)
        return reshape(flags, (flags.size, *[1] * (x.body.ndim - 1 - x.axis)))

    def looked_up(self, table: Tensor, axis: int, rate: int, lead: int) -> Tensor:
        """A body from the table's steps, and past those from its last."""
        if not isinstance(table, Value) and without_repeats(table).shape[axis] == 1:
            table = cut(table, axis, 0, 1)
        if table.shape[axis] == 1:
            return expand(table, resized(table.shape, axis, self.hops * rate))
        return take(table, clamp(self.steps(rate, lead), 0, table.shape[axis] - 1), axis)

    def extended(self, x: Signal, count: int) -> Tensor:
        """The body after so many steps of its history."""
        if count <= 0:
            return cut(x.body, x.axis, -count)
        if (x, count) not in self._extended:
            shape = resized(x.body.shape, x.axis, count)
            initial = expand(np.zeros((), x.body.dtype), shape)
            if x.head is not None and (isinstance(x.head, Value) or without_repeats(x.head).any()):
                widths = [((count - x.lead) * (k == x.axis), 0) for k in range(len(shape))]
                initial = pad(x.head, widths)
            # Convolutions read and write their channels last.
            channels = 1 if x.axis > 1 else -1
            name, history = self.carried(move_axis(initial, channels, -1))
            whole = concat([move_axis(history, -1, channels), x.body], x.axis)
            self.after[name] = move_axis(cut(whole, x.axis, -count), channels, -1)
            self._extended[x, count] = whole
        return self._extended[x, count]

    def delayed(self, x: Signal, lead: int) -> Signal:
        """The same value with a lesser lead."""
        if lead == x.lead:
            return x
        if x.runs > 1:
            return self.delayed(x.split(), lead).merged()
        body = cut(self.extended(x, x.lead - lead), x.axis, 0, self.hops * x.rate)
        head = cut(x.head, x.axis, 0, lead) if x.head is not None and lead > 0 else None
        return dataclasses.replace(x, body=body, head=head, lead=lead)

    def windowed(
        self, x: Signal, span: int, stride: int, function: Callable[[Tensor], Tensor]
    ) -> Signal:
        """`function` gives a step for each window that fits the steps that it gets."""
        rate, lead = self.rate_after(x.rate, stride), (x.lead - span) // stride + 1
        body = function(self.extended(x, x.lead - lead * stride))
        head = function(x.head) if x.head is not None and lead > 0 else None
        return Signal(body, x.axis, rate, lead, head, (x.exact - span) // stride + 1)

    def prefixed(self, front: Tensor, x: Signal) -> Signal:
        """After steps that are known from the start."""
        count = front.shape[x.axis]
        parts: Sequence[Tensor] = [front] if x.head is None else [front, x.head]
        lead, whole = x.lead + count, concat(parts, x.axis)
        head = cut(whole, x.axis, 0, lead) if lead > 0 else None
        y = Signal(x.body, x.axis, x.rate, lead, head, x.exact + count)
        if x.lead >= 0:
            return y
        early = self.looked_up(front, x.axis, x.rate, lead)
        return dataclasses.replace(y, body=apply("where", self.is_before(y, count), early, x.body))

    def latched(self, x: Signal, step: int) -> Tensor:
        """One step of the first chunk's body, kept for all the later chunks."""
        name, kept = self.carried(cut(x.body, x.axis, step - x.lead, step - x.lead + 1))
        self.after[name] = kept
        return kept
