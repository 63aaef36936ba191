"""What each primitive does to the places of its inputs. Most leave their result pending."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..._jobs import ReduceJob, TakeJob
from ..._recurrence import RecurJob
from ..._weights import PackedWeights
from ...cells.wiring import compile_cell
from ..moves import move_axis
from ..reference import evaluate, moved
from ..values import Rows, Tensor, Value, is_known, key_of
from .moving import Move, after_move, is_small, joined, through_maps
from .multiplying import combined, fullest_vectors, with_depth_in_order
from .pending import (
    Addresses,
    Expression,
    Joined,
    Multiplication,
    Place,
    memory_order,
)
from .schedule import Schedule
from .storing import as_addresses, copied, dense, in_memory, store, without_product
from .views import Buffer, View, dense_strides, merged

MAX_EXPRESSION = 64
# The slot of a product that is still pending. It counts as later than any other.
UNSTORED = 1 << 30
# A sum of this few terms is a map, which can then share a job with its neighbours.
MAX_MAPPED_TERMS, MAX_MAPPED_TAPS = 9, 64
TAPS_IN_A_DOT = 10


class Directions(list[PackedWeights]):
    """Unlike a tuple, it can be referred to weakly."""


class Lowering:
    """Each primitive has a method, which gives the place of a value from those of its inputs."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.places: dict[Value, Place] = {}
        self._padded: dict[Value, View] = {}
        self._final_states: dict[Value, list[View]] = {}

    def place(self, tensor: Tensor) -> Place:
        if isinstance(tensor, Value) and not is_known(tensor):
            return self.places[tensor]
        return self.schedule.constant(tensor)

    def shared(self, place: Place, padding: Value | None = None) -> Place:
        """A place that several can read without the work being done for each.

        If one of them is a large `padding`, the place is inside that, which then copies nothing.
        """
        if isinstance(place, Joined) and is_small(place.shape):
            return place._replace(parts=[(self.shared(part), own) for part, own in place.parts])
        if isinstance(place, View | Addresses):
            return place
        if padding is None or is_small(padding.shape):
            return in_memory(self.schedule, place)
        whole = self.schedule.allocate(padding.shape, padding.rows, memory_order(place))
        self._padded[padding], inside = whole, whole.sliced(padding.settings[0])
        store(self.schedule, place, inside)
        return inside

    def view(self, tensor: Tensor) -> View:
        """Later readers get the same memory."""
        view = in_memory(self.schedule, self.place(tensor))
        if isinstance(tensor, Value):
            self.places[tensor] = view
        return view

    def map(self, value: Value) -> Place:
        operands: list[View | Expression] = []
        for tensor in value.inputs:
            place = self.place(tensor)
            if (
                isinstance(place, Expression)
                and tensor.shape != value.shape
                and tensor.size == value.size
            ):
                place = through_maps(place, Move("reshape", value.shape)) or place
            if not isinstance(place, Expression) or place.shape != value.shape:
                place = self.view(tensor).expanded(value.shape)
            operands.append(place)
        return self._applied(value.kind, operands, value.rows)

    def _applied(self, function: str, operands: list[View | Expression], rows: Rows) -> Expression:
        trees, product, size = [], None, 1
        for operand in operands:
            if isinstance(operand, Expression):
                if size + operand.size > MAX_EXPRESSION or operand.rows != rows:
                    operand = in_memory(self.schedule, operand)
                elif product not in (None, operand.product):
                    operand = without_product(self.schedule, operand)
            if isinstance(operand, Expression):
                product = product or operand.product
            trees.append(operand.tree if isinstance(operand, Expression) else operand)
            size += operand.size if isinstance(operand, Expression) else 1
        for term, other in (trees, trees[::-1]) if function == "add" else ():
            if term[0] == "multiply":
                function, trees = "multiply_add", [*term[1:], other]
                break
        return Expression((function, *trees), operands[0].shape, rows, product, size)

    def move(self, value: Value) -> Place:
        if value.kind == "take":
            return self._take(value)
        if value.kind != "join":
            (x,), move = value.inputs, Move(value.kind, value.shape, value.settings)
            return after_move(self.schedule, self.place(x), move)
        parts = list(zip(map(self.place, value.inputs), value.settings, strict=True))
        if (whole := self._padded.get(value)) is None:
            return joined(self.schedule, parts, value.shape, value.rows)
        store(self.schedule, Joined(parts[1:], value.shape, value.rows), whole)
        return whole

    def _take(self, value: Value) -> Place:
        (x, indices), (axis,) = value.inputs, value.settings
        is_listed = is_small(x.shape, value.shape) or max(x.size, value.size) <= 4 * indices.size
        if is_known(indices) and is_listed:
            inputs = [as_addresses(self.schedule, self.place(x)).array, evaluate(indices)]
            return Addresses(moved("take", inputs, value.shape, (axis,)), value.shape, value.rows)
        if not x.size:
            raise ValueError(f"cannot take from an empty array of shape {x.shape}")
        source, chosen = (dense(self.schedule, self.place(tensor)) for tensor in (x, indices))
        target, itemsize = self.schedule.allocate(value.shape, value.rows), self.schedule.itemsize
        width, count = math.prod(x.shape[axis + 1 :]), x.shape[axis]
        operands = [
            [view.buffer.slot, view.offset * itemsize, rows * width * itemsize]
            for view, rows in ((target, indices.size), (source, count), (chosen, 0))
        ]
        job = TakeJob(
            self.schedule.target, value.rows, operands, math.prod(x.shape[:axis]), count,
            indices.size, width * itemsize,
        )  # fmt: skip
        buffers = [view.buffer for view in (target, source, chosen)]
        self.schedule.add(job, f"take from {list(x.shape)}", buffers)
        return target

    def product(self, value: Value) -> Place:
        x, weights = value.inputs
        groups, *depth, columns = weights.shape
        if columns == 1 and groups > 1 and math.prod(depth) <= MAX_MAPPED_TAPS:
            return self._depthwise(value)
        left, product = self.place(x), None
        result = Buffer(UNSTORED, value.size, value.rows)
        if isinstance(left, Expression) and is_known(weights):
            product = combined(self.schedule.target, left, weights, result)
        if product is None:
            if not isinstance(left, Expression) or left.product or left.rows != value.rows:
                left = self.view(x)
            left, depth_order = with_depth_in_order(left, len(depth))
            right: View | Tensor = weights
            if not is_known(weights):
                order = [0, *[1 + axis for axis in depth_order], 1 + len(depth)]
                right = self._right_side(weights, order)
            product = Multiplication(left, right, depth_order, result)
        product.vectors = fullest_vectors(self.schedule.target, product)
        view = View(result, 0, value.shape, dense_strides(value.shape))
        return Expression(view, value.shape, value.rows, product)

    def _right_side(self, tensor: Tensor, order: list[int]) -> View:
        """Row-major, with the rows padded to whole vectors."""
        source = self.view(tensor).transposed(order)
        shape = (*source.shape[:-1], self.schedule.target.padded(source.shape[-1]))
        target = self.schedule.allocate(shape, source.buffer.rows)._replace(shape=source.shape)
        store(self.schedule, source, target)
        return target

    def _depthwise(self, value: Value) -> Place:
        """With one column to a group, vectors run across the groups."""
        x, weights = value.inputs
        first = x.ndim - weights.ndim + 2
        left = self.view(x)
        if is_known(weights):
            right = self.schedule.constant(move_axis(weights, 0, -1))
        else:
            right = self.view(weights).transposed([*range(1, weights.ndim), 0])
        # Both get the result's one column, and then the taps.
        right = right.transposed(
            [len(right.shape) - 1, len(right.shape) - 2, *range(len(right.shape) - 2)]
        )
        shape = (*value.shape, *x.shape[first:])
        left = left._replace(shape=shape, strides=(*left.strides[:first], 0, *left.strides[first:]))
        return self._dot(left, right.expanded(shape), value)

    def _dot(self, left: View, right: View, value: Value) -> Place:
        """The sum of their products over the axes that follow those of `value`."""
        pairs = zip(_terms(left, value.ndim), _terms(right, value.ndim), strict=True)
        operands: list[View | Expression] = [*itertools.chain(*pairs)]
        if len(operands) == 2:
            return self._applied("multiply", operands, value.rows)
        dots = [
            self._applied("dot", operands[start : start + 2 * TAPS_IN_A_DOT], value.rows)
            for start in range(0, len(operands), 2 * TAPS_IN_A_DOT)
        ]
        return self._folded("add", dots, value.rows)

    def _folded(self, function: str, terms: Sequence[View | Expression], rows: Rows) -> Place:
        return functools.reduce(lambda a, b: self._applied(function, [a, b], rows), terms)

    def reduce(self, value: Value) -> Place:
        (x,), function = value.inputs, "add" if value.kind == "sum" else "maximum"
        kept = [axis for axis in range(x.ndim) if axis not in value.settings]
        if x.size // value.size <= MAX_MAPPED_TERMS:
            order = [*kept, *value.settings]
            match self.place(x):
                case Expression(("multiply", View() as a, View() as b), product=None) if (
                    function == "add"
                ):
                    return self._dot(a.transposed(order), b.transposed(order), value)
            terms = _terms(self.view(x).transposed(order), len(kept))
            return self._folded(function, terms, value.rows)
        view = self.view(x)
        view = view.transposed([*kept, *[axis for axis in view.order() if axis not in kept]])
        axes = merged(view.shape[len(kept) :], [view.strides[len(kept) :]])
        shape = (*value.shape, *[size for size, _ in axes])
        view = view._replace(
            shape=shape, strides=(*view.strides[: len(kept)], *[s for _, (s,) in axes])
        )
        for _ in axes:
            view = self._reduce_last_axis(value.kind, view)
        return view

    def _reduce_last_axis(self, kind: str, view: View) -> View:
        last, itemsize = len(view.shape) - 1, self.schedule.itemsize
        order = [axis for axis in view.order() if axis != last]
        moving = [view.strides[axis] for axis in order if view.shape[axis] > 1]
        if view.strides[last] != 1 and moving[-1:] != [1]:
            view = copied(self.schedule, view, [*order, last])
        target = self.schedule.allocate(view.shape[:last], view.buffer.rows, order)
        first = View(view.buffer, view.offset, view.shape[:last], view.strides[:last])
        views = [target.transposed(order), first.transposed(order)]
        *outer, (results, (_, stride)) = merged(views[0].shape, [v.strides for v in views]) or [
            (1, (0, 0))
        ]
        operands = [
            [
                own.buffer.slot,
                own.offset * itemsize,
                *[steps[index] * itemsize for _, steps in outer],
            ]
            for index, own in enumerate(views)
        ]
        job = ReduceJob(
            self.schedule.target, target.buffer.rows, [size for size, _ in outer], operands,
            kind == "max", (view.shape[last], view.strides[last] * itemsize),
            (results, stride * itemsize), 2 * math.prod(view.shape) / self.schedule.target.lanes,
        )  # fmt: skip
        description = f"reduce {kind} of {view.shape[last]} to {list(target.shape)}"
        self.schedule.add(job, description, [target.buffer, view.buffer])
        return target

    def recur(self, value: Value) -> Place:
        if value.kind == "state":
            (y,) = value.inputs
            assert isinstance(y, Value)
            return self._final_states[y][int(value.settings[0])]
        (cell, reverse), (x, *rest), schedule = value.settings, value.inputs, self.schedule
        names, target = list(cell.shapes(x.shape[2])), schedule.target
        count = len(names) * len(reverse)
        weights, rest = rest[:count], rest[count:]
        initial, lengths = rest[: len(cell.state_sizes)], rest[len(cell.state_sizes) :]
        program = compile_cell(cell, x.shape[2], target.dtype, target.isa, (), False, False)[0]

        def pack() -> Directions:
            arrays = iter([evaluate(tensor).astype(target.dtype, "C") for tensor in weights])
            return Directions(
                PackedWeights(program, dict(zip(names, arrays, strict=False)), target.backend)
                for _ in reverse
            )

        packed = target.prepared((cell, *map(key_of, weights)), pack)
        source = self.place(x)
        if isinstance(source, Addresses):
            source = self.view(x)
        order = [*[axis for axis in memory_order(source) if axis != 2], 2]
        if not isinstance(source, View) or (source.strides[2] != 1 and x.shape[2] > 1):
            source = copied(schedule, source, order)
        states = self._final_states[value] = [copied(schedule, self.place(h)) for h in initial]
        views = [
            source,
            schedule.allocate(value.shape, value.rows, order),
            *map(self.view, lengths),
        ]
        operands: list[Any] = [
            [
                view.buffer.slot,
                *[n * schedule.itemsize for n in (view.offset, *view.strides, 0)[:3]],
            ]
            for view in views
        ]
        job = RecurJob(
            program, packed, reverse, x.shape[0], x.shape[1], operands[0], operands[1],
            [h.buffer.slot for h in states], operands[2] if lengths else None,
        )  # fmt: skip
        description = f"recur {value.kind} {list(x.shape)} to {list(value.shape)}"
        schedule.add(job, description, [view.buffer for view in (*views, *states)])
        return views[1]


def _terms(view: View, axes: int) -> list[View]:
    """A view of the first `axes` for each index of the others."""
    steps = zip(view.shape[axes:], view.strides[axes:], strict=True)
    offsets = itertools.product(*[[k * stride for k in range(size)] for size, stride in steps])
    shape, strides = view.shape[:axes], view.strides[:axes]
    return [View(view.buffer, view.offset + sum(own), shape, strides) for own in offsets]


def is_brief(place: Place) -> bool:
    """Whether several branches of one map can take it in, and still have room."""
    return not isinstance(place, Expression) or place.size <= MAX_EXPRESSION // 5
