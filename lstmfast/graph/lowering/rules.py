"""What each primitive does to the places of its inputs. Most leave their result pending."""

from __future__ import annotations

import math
from typing import Any

from ..moves import move_axis
from ..reference import evaluate, moved
from ..values import SCATTERS, Tensor, Value, is_known
from .expressions import accumulated, applied, dot, terms_of
from .guarding import guarded
from .moving import Move, adjoined, after_move, is_small, joined, taken, through_maps
from .multiplying import combined, fullest_vectors, row_major, with_depth_in_order
from .pending import Addresses, Expression, Joined, Multiplication, Place, memory_order
from .precisions import precision_of
from .recurring import add_recurrence
from .reducing import reduced
from .schedule import Schedule
from .storing import as_addresses, in_memory, store
from .views import Buffer, View, dense_strides

# The slot of a product that is still pending. It counts as later than any other.
UNSTORED = 1 << 30
# A sum of this few terms is a map, which can then share a job with its neighbours.
MAX_MAPPED_TERMS, MAX_MAPPED_TAPS = 9, 64


class Lowering:
    """Each primitive has a method, which gives the place of a value from those of its inputs."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.places: dict[Value, Place] = {}
        self._padded: dict[Value, View] = {}
        self._final_states: dict[Any, list[View]] = {}

    def place(self, tensor: Tensor) -> Place:
        if isinstance(tensor, Value) and not is_known(tensor):
            return self.places[tensor]
        return self.schedule.constant(tensor)

    def shared(self, place: Place, padding: Value | None = None) -> Place:
        """A place that several can read without the work being done for each.

        If one of them is a large `padding`, the place is inside that, which then copies nothing.
        """
        if isinstance(place, Joined) and is_small(self.schedule, place.shape):
            return place._replace(parts=[(self.shared(part), own) for part, own in place.parts])
        if isinstance(place, View | Addresses):
            return place
        if padding is None or is_small(self.schedule, padding.shape):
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
            gains_axes = tensor.shape != value.shape and tensor.size == value.size
            if isinstance(place, Expression) and gains_axes:
                place = through_maps(place, Move("reshape", value.shape)) or place
            if not isinstance(place, Expression) or place.shape != value.shape:
                place = self.view(tensor).expanded(value.shape)
            operands.append(place)
        return applied(self.schedule, value.kind, operands, value.rows)

    def move(self, value: Value) -> Place:
        if value.kind == "take":
            return self._take(value)
        if value.kind == "adjoin":
            return adjoined(self.schedule, self.place(value.inputs[0]))
        if value.kind == "guard":
            return guarded(self.schedule, value, self.place(value.inputs[0]))
        if value.kind == "guard_gradient":
            return self.place(value.inputs[0])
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
        is_listed = (
            is_small(self.schedule, x.shape, value.shape)
            or max(x.size, value.size) <= 4 * indices.size
        )
        if is_known(indices) and is_listed:
            inputs = [as_addresses(self.schedule, self.place(x)).array, evaluate(indices)]
            return Addresses(moved("take", inputs, value.shape, (axis,)), value.shape, value.rows)
        return taken(self.schedule, value, self.place(x), self.place(indices))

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
                right = row_major(self.schedule, self.view(weights).transposed(order))
            product = Multiplication(left, right, depth_order, result)
        if not isinstance(product.right, View):
            product.precision = precision_of(self.schedule.target.precisions, [product.right])
        product.vectors = fullest_vectors(self.schedule, product)
        view = View(result, 0, value.shape, dense_strides(value.shape))
        return Expression(view, value.shape, value.rows, product)

    def _depthwise(self, value: Value) -> Place:
        """With one column to a group, vectors run across the groups."""
        x, weights = value.inputs
        taps, first = range(weights.ndim - 2), value.ndim - 1
        # Both sides get the result's axes, and then the taps.
        if is_known(weights):
            groups_last = self.schedule.constant(move_axis(weights, 0, -1))
            right = groups_last.transposed([-1, -2, *taps])
        else:
            right = self.view(weights).transposed([0, -1, *[1 + axis for axis in taps]])
        left, shape = self.view(x), (*value.shape, *x.shape[first:])
        left = left._replace(shape=shape, strides=(*left.strides[:first], 0, *left.strides[first:]))
        return dot(self.schedule, left, right.expanded(shape), value.ndim, value.rows)

    def reduce(self, value: Value) -> Place:
        if value.kind in SCATTERS:
            return taken(self.schedule, value, *map(self.place, value.inputs))
        (x,), schedule = value.inputs, self.schedule
        kept = [axis for axis in range(x.ndim) if axis not in value.settings]
        if x.size // value.size > MAX_MAPPED_TERMS:
            return reduced(schedule, value.kind, self.view(x), kept)
        order = [*kept, *value.settings]
        match value.kind, self.place(x):
            case "sum", Expression(("multiply", View() as a, View() as b), product=None):
                return dot(
                    schedule, a.transposed(order), b.transposed(order), len(kept), value.rows
                )
        terms = terms_of(self.view(x).transposed(order), len(kept))
        return accumulated(schedule, "add" if value.kind == "sum" else "maximum", terms, value.rows)

    def recur(self, value: Value) -> Place:
        if value.kind == "state":
            return self._final_states[value.inputs[0]][int(value.settings[0])]
        y, self._final_states[value] = add_recurrence(self.schedule, value, self.place)
        return y
