"""A graph for several streams at once, with the streams across the lanes of each vector.

Where channels are few, one stream leaves vectors half empty and spends its time on short jobs. Here
each value gets a last axis of streams, so moves carry whole vectors and products fill them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from .moves import expand, join, move_axis, reshape, sliced, take, transpose, windows
from .primitives import apply, product, reduce
from .reference import slices
from .rewriting import rewritten
from .values import SCATTERS, Tensor, Value, in_order, is_known, placeholder

# A product is narrow with fewer columns, unless one stream has so many rows that it fills vectors.
MAX_NARROW_COLUMNS, MAX_NARROW_ROWS = 31, 256


def fits_lanes(outputs: Mapping[str, Tensor]) -> bool:
    """Not if the streams each have their own matrix, guard, or table and indices into it."""
    for value in in_order(outputs.values(), into_known=False):
        if not hasattr(Lanes, f"_{value.primitive}") or value.kind in (*SCATTERS, "guard"):
            return False
        if value.primitive == "product" and not is_known(value.inputs[1]):
            return False
        if value.kind == "take" and not any(map(is_known, value.inputs)):
            return False
    return True


def gains_from_lanes(outputs: Mapping[str, Tensor]) -> bool:
    """Whether most of its multiply-adds are narrow."""
    balance = 0
    for value in in_order(outputs.values(), into_known=False):
        if value.primitive == "product":
            right = value.inputs[1]
            rows, work = math.prod(value.shape[:-2]), right.size
            columns = right.shape[-1] * (right.shape[0] if right.shape[-1] == 1 else 1)
        elif value.primitive == "recur" and value.kind != "state":
            rows, columns = math.prod(value.shape[:2]), value.shape[2]
            work = sum(x.size for x in value.inputs[1:] if is_known(x))
        else:
            continue
        is_narrow = 1 < rows <= MAX_NARROW_ROWS and columns <= MAX_NARROW_COLUMNS
        balance += rows * work * (1 if is_narrow else -1)
    return balance > 0


def in_lanes(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], streams: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The new graph's inputs and outputs, which have the streams on a first axis."""
    stacked = {
        name: placeholder(x.kind, (streams, *x.shape), x.dtype) if isinstance(x, Value) else x
        for name, x in inputs.items()
    }
    lanes = Lanes(stacked, streams)
    found = rewritten(outputs, lanes.rule)
    return stacked, {name: move_axis(lanes.each(y), -1, 0) for name, y in found.items()}


class Lanes:
    def __init__(self, stacked: Mapping[str, Tensor], streams: int) -> None:
        self.stacked, self.streams = stacked, streams
        # Values whose streams may still lie apart in memory, each with its copy if it has one.
        # A state that is only shifted along never needs that copy.
        self._apart: dict[Value, Value | None] = {}

    def rule(self, value: Value, inputs: list[Tensor]) -> Tensor:
        y: Tensor = getattr(self, f"_{value.primitive}")(value, inputs)
        if y.dtype != value.dtype:
            y = Value("move", "reshape", (y,), y.shape, value.dtype)
        is_moved = value.primitive == "move" and value.kind not in ("windows", "expand")
        stays_apart = is_moved and any(isinstance(x, Value) and x in self._apart for x in inputs)
        if isinstance(y, Value) and (stays_apart or value.primitive in ("input", "recur")):
            self._apart.setdefault(y, None)
        return y

    def each(self, x: Tensor) -> Tensor:
        """With the axis of streams, even if it is the same for all."""
        return expand(reshape(x, (*x.shape, 1)), (*x.shape, self.streams)) if is_known(x) else x

    def _adjacent(self, x: Tensor) -> Tensor:
        """As what computes on it wants it."""
        if is_known(x):
            return reshape(x, (*x.shape, 1)) if x.ndim else x
        if not isinstance(x, Value) or x not in self._apart:
            return x
        copy = self._apart[x] = self._apart[x] or Value("move", "adjoin", (x,), x.shape, x.dtype)
        return copy

    def _input(self, value: Value, _: list[Tensor]) -> Tensor:
        return move_axis(self.stacked[value.kind], 0, -1)

    def _map(self, value: Value, inputs: list[Tensor]) -> Tensor:
        return apply(value.kind, *map(self._adjacent, inputs))

    def _reduce(self, value: Value, inputs: list[Tensor]) -> Tensor:
        return reduce(value.kind, self._adjacent(inputs[0]), value.settings)

    def _product(self, value: Value, inputs: list[Tensor]) -> Tensor:
        left = move_axis(self._adjacent(inputs[0]), -1, value.ndim - 2)
        return move_axis(product(left, inputs[1]), -3, -1)

    def _move(self, value: Value, inputs: list[Tensor]) -> Tensor:
        x, shape = inputs[0], (*value.shape, self.streams)
        match value.kind, value.settings:
            case "reshape", _:
                return reshape(x, shape)
            case "expand", _:
                return expand(self._adjacent(x), shape)
            case "transpose", axes:
                return transpose(x, [*axes, -1])
            case "slice", ranges:
                return sliced(x, dict(enumerate(slices(ranges)[:-1])))
            case "windows", (axis, stride, dilation):
                x = windows(self._adjacent(x), axis, value.shape[-1], stride, dilation)
                return move_axis(x, -2, -1)
            case "take", (axis,):
                y = take(x, inputs[1], axis)
                return move_axis(y, axis + inputs[1].ndim - 1, -1) if is_known(x) else y
        regions = [dict(enumerate(slices(ranges)[:-1])) for ranges in value.settings]
        return join(shape, list(zip(map(self.each, inputs), regions, strict=True)))

    def _recur(self, value: Value, inputs: list[Tensor]) -> Tensor:
        """The time loop has units across its lanes, so there the streams join the batch."""
        if value.kind == "state":
            (y,), axis = inputs, 1
            while isinstance(y, Value) and y.primitive == "move":
                y = y.inputs[0]
            given: list[Tensor] = [y]
        else:
            cell, reverse, _ = value.settings
            first = 1 + len(cell.shapes(value.inputs[0].shape[2])) * len(reverse)
            axes = [1] * len(cell.state_sizes) + [0]
            given, axis = [self._batched(inputs[0], 0), *inputs[1:first]], 0
            given += map(self._batched, inputs[first:], axes)
        before, batch, after = value.shape[:axis], value.shape[axis], value.shape[axis + 1 :]
        shape = (*before, batch * self.streams, *after)
        y = Value("recur", value.kind, tuple(given), shape, value.dtype, value.settings, value.rows)
        return move_axis(reshape(y, (*before, batch, self.streams, *after)), axis + 1, -1)

    def _batched(self, x: Tensor, axis: int) -> Tensor:
        x = move_axis(self.each(x), -1, axis + 1)
        return reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
