"""What the rules for a model's kernels share: its tensors, weights and time axes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...checks import FLOAT32, Array
from ...graph.primitives import BOOL
from ...graph.values import Rows, Value
from ...layers import Layer
from .axes import TimeAxis
from .values import Held, Tensors, free_axes
from .writer import Initializers, Writer


class Level(NamedTuple):
    """Where a state lies in a tensor of (levels, batch, ...)."""

    stack: str
    place: int
    levels: int


class Translation(Tensors):
    """A model's graph as far as it has been written."""

    # (1,): the count of sequences.
    batch: str

    def __init__(self, model: Layer, parameters: Mapping[str, Array]) -> None:
        super().__init__(Writer(model.dtype or FLOAT32))
        self.layers = [layer for _, layer in model._leaves()]
        self.weights = Initializers(self.op, parameters)
        self.axes: dict[Rows, TimeAxis] = {}
        self._levels: dict[Value, Level] = {}
        self._zeros: set[Value] = set()

    def axis(self, rows: Rows) -> TimeAxis:
        """A value without time counts as one step."""
        if rows not in self.axes:
            self.axes[rows] = (
                self.axis(rows.rule.parent).derived(*rows.rule[1:])
                if rows.rule
                else TimeAxis(self.op, self.batch, self.op("Identity", [1]), None)
            )
        return self.axes[rows]

    def read(self, x: Value, dtype: Any = None) -> str:
        """The tensor with all of the value's free axes."""
        held = self.get(x, dtype)
        if held.free_axes == free_axes(x.rows):
            return held.name
        front = self.batch if x.rows == Rows.SEQUENCE else self.axis(x.rows).shape
        return self.op("Expand", held.name, self.op("Concat", front, x.shape, axis=0))

    def mask(self, x: Value | None) -> str | None:
        return None if x is None else self.read(x, BOOL)

    def hold_zeros(self, value: Value) -> None:
        self.held[value] = Held(self.op("Expand", 0.0, value.shape), 0, self.op.dtype)
        self._zeros.add(value)

    def are_zeros(self, values: Sequence[Value]) -> bool:
        return self._zeros.issuperset(values)

    def hold_levels(self, values: Sequence[Value], stack: str) -> None:
        for place, value in enumerate(values):
            self.hold(value, self.op("Gather", stack, place))
            self._levels[value] = Level(stack, place, len(values))

    def stacked(self, values: Sequence[Value]) -> str:
        """(levels, batch, ...). States that are still in their stack are not taken apart."""
        op, parts = self.op, []
        levels = [
            self._levels.get(x) or Level(op.unsqueezed(self.read(x), 0), 0, 1) for x in values
        ]
        for _, run in itertools.groupby(
            enumerate(levels), lambda k: (k[1].stack, k[1].place - k[0])
        ):
            (_, (stack, first, total)), *rest = run
            is_whole = 1 + len(rest) == total
            parts.append(
                stack if is_whole else op("Slice", stack, [first], [first + 1 + len(rest)], [0])
            )
        return op.joined(parts, 0)
