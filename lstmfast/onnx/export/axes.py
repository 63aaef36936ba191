"""A time axis in an exported graph: its steps and its lengths, which stay free."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from .values import reduced
from .writer import Writer


class TimeAxis:
    """`steps` is (1,), and `lengths` is (batch,), or None where no sequence is padded.

    Padding may hold anything, NaN too. So whatever reads along time selects the live steps.
    """

    def __init__(self, op: Writer, batch: str, steps: str, lengths: str | None) -> None:
        self.op, self.batch, self.steps, self.given_lengths = op, batch, steps, lengths

    @cached_property
    def shape(self) -> str:
        return self.op("Concat", self.steps, self.batch, axis=0)

    @cached_property
    def lengths(self) -> str:
        """(batch,) int64"""
        if self.given_lengths is None:
            return self.op("Expand", self.steps, self.batch)
        return self.op.cast(self.given_lengths, np.int64)

    @cached_property
    def time(self) -> str:
        """(time, 1)"""
        return self.op.unsqueezed(self.op("Range", 0, self.op("Squeeze", self.steps), 1), 1)

    @cached_property
    def live(self) -> str:
        """(time, batch)"""
        return self.op("Less", self.time, self.lengths)

    def live_among(self, mask: str | None) -> str:
        return self.live if mask is None else self.op("And", self.live, mask)

    def cleared(self, x: str, ndim: int, mask: str | None = None, fill: float = 0.0) -> str:
        """`x`, whose steps have `ndim` axes, with `fill` in its padding and its masked steps."""
        if mask is None and self.given_lengths is None:
            return x
        return self.op("Where", self.op.unsqueezed(self.live_among(mask), 2, ndim), x, fill)

    def ranks(self, mask: str | None) -> str:
        """(time, batch): how many live steps come before each."""
        return self.op("CumSum", self.op.cast(self.live_among(mask), np.int64), 0, exclusive=1)

    def compacted(self, mask: str | None) -> TimeAxis:
        """The axis of a value whose live steps have been moved to the front."""
        if mask is None:
            return self
        counts = reduced(self.op, "sum", self.op.cast(self.live_among(mask), np.int64), [0])
        return TimeAxis(self.op, self.batch, self.steps, counts)

    def derived(self, offset: int = 0, stride: int = 1, scale: int = 1) -> TimeAxis:
        """The axis with scale × max(0, (n + offset) // stride) steps where this one has n."""
        op = self.op

        def count(steps: str) -> str:
            steps = op("Max", op("Add", steps, offset), 0) if offset else steps
            steps = op("Div", steps, stride) if stride > 1 else steps
            return op("Mul", steps, scale) if scale > 1 else steps

        return TimeAxis(
            op, self.batch, count(self.steps), self.given_lengths and count(self.lengths)
        )

    def at(self, x: str, steps: str) -> str:
        """Each sequence's own `steps` of `x`. Their last axis is the batch."""
        op = self.op
        last = op("Sub", op("Shape", x, end=1), 1)
        steps = op("Max", op("Min", steps, last), 0)
        sequences = op("Expand", op("Range", 0, op("Squeeze", self.batch), 1), op("Shape", steps))
        return op("GatherND", x, op.joined([op.unsqueezed(k, -1) for k in (steps, sequences)], -1))
