"""Moves on places. Strides and parts take most of them without a copy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._jobs import TakeJob
from ..counters import NOT_EXACT, ZERO_IF_EXACT
from ..reference import moved
from ..values import SCATTERS, Rows, Shape, Value
from .pending import Addresses, Expression, Joined, Place, leaves_of, memory_order, with_leaves
from .schedule import Schedule, Streams
from .storing import as_addresses, copied, dense, in_memory
from .views import View, dense_strides

# Up to this size, moves that strides cannot take are composed element by element.
MAX_ADDRESSED = 1 << 16
# Each part takes a job.
MAX_PARTS = 12
MIN_VECTOR_AXIS = 8


class Move(NamedTuple):
    kind: str
    shape: Shape
    settings: tuple[Any, ...] = ()


def is_small(schedule: Schedule, *shapes: Shape) -> bool:
    streams = schedule.target.streams_in_lanes if schedule.streams == Streams.IN_LANES else 1
    return max(map(math.prod, shapes)) <= MAX_ADDRESSED * streams


def after_move(schedule: Schedule, place: Place, move: Move) -> Place:
    if move.kind == "reshape" and move.shape == place.shape:
        return place
    if isinstance(place, Expression) and (kept := through_maps(place, move)):
        return kept
    if isinstance(place, Joined) and (parts := _through_parts(schedule, place, move)):
        return joined(schedule, parts, move.shape, place.rows)
    if move.kind == "windows" and move.settings[1] > 1 and not isinstance(place, View):
        place = copied(schedule, place, _order_for_strides(place, move.settings[0]))
    # Windows and broadcasts would multiply the addresses, where strides cost nothing.
    is_addressed = is_small(schedule, place.shape, move.shape) and move.kind not in (
        "windows",
        "expand",
    )
    if isinstance(place, View | Expression) or not is_addressed:
        place = in_memory(schedule, place)
        if (view := _through_strides(place, move)) is not None:
            return view
    if not is_addressed:
        return copied(schedule, place)._replace(shape=move.shape, strides=dense_strides(move.shape))
    addresses = as_addresses(schedule, place)
    array = moved(move.kind, [addresses.array], move.shape, move.settings)
    return Addresses(array, move.shape, addresses.rows)


def adjoined(schedule: Schedule, place: Place) -> View:
    """In memory, with its last axis innermost."""
    last = len(place.shape) - 1
    if isinstance(place, View) and place.strides[last] == 1:
        return place
    return copied(schedule, place, [*[axis for axis in memory_order(place) if axis != last], last])


def _order_for_strides(place: Place, axis: int) -> list[int]:
    """Vectors cannot run along an axis that is read with a stride, so another goes innermost."""
    order = memory_order(place)
    wide = [other for other in order if other != axis and place.shape[other] >= MIN_VECTOR_AXIS]
    if order[-1] == axis and wide:
        order.append(order.pop(order.index(min(wide))))
    return order


def _through_strides(view: View, move: Move) -> View | None:
    match move.kind:
        case "transpose":
            return view.transposed(move.settings)
        case "slice":
            return view.sliced(move.settings)
        case "expand":
            return view.expanded(move.shape)
        case "windows":
            return view.windowed(move.shape, *move.settings)
    return view.reshaped(move.shape)


def through_maps(expression: Expression, move: Move) -> Expression | None:
    """The same maps on moved operands, unless that repeats work or leaves out part of a product."""
    if move.kind in ("windows", "expand") or (move.kind == "slice" and expression.product):
        return None
    leaves: dict[View, Any] = {x: _through_strides(x, move) for x in leaves_of(expression.tree)}
    if None in leaves.values():
        return None
    tree = with_leaves(expression.tree, leaves.__getitem__)
    return expression._replace(tree=tree, shape=move.shape)


def taken(schedule: Schedule, value: Value, x: Place, indices: Place) -> View:
    """The job of a scatter, or of a take whose elements cannot be listed or are too many."""
    (axis,), count, scatters = value.settings, math.prod(indices.shape), value.kind in SCATTERS
    table = value.shape if scatters else x.shape
    if 0 in x.shape:
        raise ValueError(f"cannot take from an empty array of shape {x.shape}")
    width, choices = math.prod(table[axis + 1 :]), table[axis]
    views = [
        schedule.allocate(value.shape, value.rows),
        dense(schedule, x),
        dense(schedule, indices),
    ]
    strides = [[count * width], [choices * width]][:: -1 if scatters else 1]
    operands = [*map(schedule.operand, views, [*strides, [0]])]
    matrices, row_bytes = math.prod(x.shape[:axis]), width * schedule.itemsize
    job = TakeJob(
        schedule.target, value.rows, operands, matrices, choices, count, row_bytes, value.kind
    )
    if value.inputs[0] is ZERO_IF_EXACT:
        job.complaint = NOT_EXACT
    source = value.inputs[1]
    while isinstance(source, Value) and source.primitive in ("move", "map"):
        source = source.inputs[0]
    by = ""
    if isinstance(source, Value) and source.primitive == "input":
        by = f" by the input {source.kind!r:.100}"
    description = f"{'scatter to' if scatters else 'take from'} {list(table)}{by}"
    schedule.add(job, description, [view.buffer for view in views])
    return views[0]


Parts = list[tuple[Place, tuple[range, ...]]]


def joined(schedule: Schedule, parts: Parts, shape: Shape, rows: Rows) -> Place:
    if len(parts) == 1:
        return parts[0][0]
    flat: Parts = []
    for part, region in parts:
        if isinstance(part, Joined):
            flat += [(inner, tuple(map(_within, region, own))) for inner, own in part.parts]
        else:
            flat.append((part, region))
    whole = Joined(flat, shape, rows)
    if is_small(schedule, shape) and (
        len(flat) > MAX_PARTS or any(type(x) is Addresses for x, _ in flat)
    ):
        return as_addresses(schedule, whole)
    return in_memory(schedule, whole) if len(flat) > MAX_PARTS else whole


def _within(outer: range, inner: range) -> range:
    return outer[inner.start :: inner.step][: len(inner)]


def _through_parts(schedule: Schedule, whole: Joined, move: Move) -> Parts | None:
    """Each part after its share of the move, if the parts stay boxes."""
    found: list[tuple[Place, tuple[range, ...], tuple[Any, ...]]] = []
    long = [axis for axis, size in enumerate(whole.shape) if size > 1]
    for part, region in whole.parts:
        if move.kind == "transpose":
            found.append((part, tuple([region[axis] for axis in move.settings]), move.settings))
        elif move.kind == "reshape":
            if [whole.shape[axis] for axis in long] != [size for size in move.shape if size > 1]:
                return None
            kept = (region[axis] for axis in long)
            found.append((part, tuple([next(kept) if n > 1 else range(1) for n in move.shape]), ()))
        elif move.kind == "slice":
            pairs = [*map(_overlap, region, move.settings)]
            if None in pairs:
                return None
            taken, own = zip(*filter(None, pairs), strict=True)
            if all(own):
                found.append((part, own, taken))
        else:
            return None
    parts = []
    for part, region, settings in found:
        shape = tuple(map(len, region))
        if move.kind != "slice" or settings != tuple(map(range, part.shape)):
            part = after_move(schedule, part, Move(move.kind, shape, settings))
        parts.append((part, region))
    return parts


def _overlap(region: range, cut: range) -> tuple[range, range] | None:
    """The indices that both have, counted in each. None unless one is a run, and both go up."""
    if min(region.step, cut.step) != 1:
        return None
    run, other = (region, cut) if region.step == 1 else (cut, region)
    first, stop = (max(-((other.start - end) // other.step), 0) for end in (run.start, run.stop))
    shared, in_other = other[first:stop], range(len(other))[first:stop]
    in_run = range(shared.start - run.start, shared.stop - run.start, shared.step)
    return (in_run, in_other) if run is region else (in_other, in_run)
