"""Turning what is pending into jobs, when something needs it in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._jobs import GatherJob
from ...checks import Array
from ..reference import moved
from .maps import store_map
from .pending import (
    SLOT_SHIFT,
    Addresses,
    Expression,
    Joined,
    Place,
    addresses_of,
    memory_order,
    rows_of,
    with_leaves,
)
from .products import store_product
from .schedule import Schedule
from .views import View, dense_strides

OFFSET_MASK = (1 << SLOT_SHIFT) - 1
# A shorter run is copied element by element.
MIN_RUN = 8


def store(schedule: Schedule, place: Place, target: View) -> None:
    """Add the jobs that put a value in `target`."""
    if 0 in target.shape:
        return
    if isinstance(place, Addresses):
        place = _as_view(schedule, place) or place
    if isinstance(place, View):
        place = Expression(place, place.shape, place.buffer.rows)
    if isinstance(place, Joined):
        for part, region in place.parts:
            store(schedule, part, target.sliced(region))
    elif isinstance(place, Addresses):
        _gather(schedule, place.array, target)
    elif place.product is None:
        store_map(schedule, place, target)
    elif not store_product(schedule, place, target):
        store_map(schedule, without_product(schedule, place), target)


def without_product(schedule: Schedule, expression: Expression) -> Expression:
    """Stores the product alone, and leaves the maps pending."""
    if (product := expression.product) is None:
        return expression
    shape = (product.result.size,)
    stored = schedule.allocate(shape, product.result.rows)
    alone = Expression(View(product.result, 0, shape, (1,)), shape, expression.rows, product)
    store_product(schedule, alone, stored)
    tree = with_leaves(
        expression.tree,
        lambda leaf: leaf._replace(buffer=stored.buffer) if leaf.buffer is product.result else leaf,
    )
    return expression._replace(tree=tree, product=None)


def in_memory(schedule: Schedule, place: Place) -> View:
    """The place itself if it is a view, and otherwise a new buffer that holds it."""
    if isinstance(place, Addresses):
        place = _as_view(schedule, place) or place
    return place if isinstance(place, View) else copied(schedule, place, memory_order(place))


def copied(schedule: Schedule, place: Place, order: Sequence[int] | None = None) -> View:
    target = schedule.allocate(place.shape, rows_of(place), order)
    store(schedule, place, target)
    return target


def dense(schedule: Schedule, place: Place) -> View:
    """In C order, without gaps."""
    if isinstance(place, View):
        triples = zip(place.shape, place.strides, dense_strides(place.shape), strict=True)
        if all(size == 1 or own == wanted for size, own, wanted in triples):
            return place
    return copied(schedule, place)


def as_addresses(schedule: Schedule, place: Place) -> Addresses:
    if isinstance(place, Addresses):
        return place
    if isinstance(place, Joined):
        parts = [as_addresses(schedule, part).array for part, _ in place.parts]
        array = moved("join", parts, place.shape, tuple([region for _, region in place.parts]))
    else:
        array = addresses_of(in_memory(schedule, place))
    return Addresses(array, place.shape, rows_of(place))


def _as_view(schedule: Schedule, place: Addresses) -> View | None:
    """Moves often come back to something that strides describe."""
    array, first = place.array, place.array.item(0)
    strides = [
        array.item(neighbour) - first if size > 1 else 0
        for size, neighbour in zip(array.shape, dense_strides(array.shape), strict=True)
    ]
    last = first + sum([(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)])
    if last != array.item(-1) or max(map(abs, strides), default=0) > OFFSET_MASK // 2:
        return None
    view = View(
        schedule.buffers[first >> SLOT_SHIFT], first & OFFSET_MASK, array.shape, tuple(strides)
    )
    return view if np.array_equal(addresses_of(view), array) else None


def _gather(schedule: Schedule, addresses: Array, target: View) -> None:
    order = target.order()
    sources = addresses.transpose(order).ravel()
    places = addresses_of(target.transposed(order)).ravel() & OFFSET_MASK
    breaks = (sources[1:] - sources[:-1] != 1) | (places[1:] - places[:-1] != 1)
    starts = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(sources)]])
    starts, lengths = starts[:-1], starts[1:] - starts[:-1]
    is_long = lengths >= MIN_RUN
    is_single = np.repeat(~is_long, lengths)
    starts = starts[is_long]
    runs = np.stack([places[starts], sources[starts], lengths[is_long]], 1)
    pairs = np.stack([places[is_single], sources[is_single]], 1)

    run_slots, pair_slots = runs[:, 1] >> SLOT_SHIFT, pairs[:, 1] >> SLOT_SHIFT
    slots = np.flatnonzero(np.bincount(np.concatenate([run_slots, pair_slots]))).tolist()
    # The cast drops the slots, which are in the high bits.
    tables = [
        (slot, runs[run_slots == slot].astype(np.int32), pairs[pair_slots == slot].astype(np.int32))
        for slot in slots
    ]
    cycles = len(pairs) + 4 * len(runs) + len(sources) / schedule.target.lanes
    schedule.add(
        GatherJob(schedule.target, target.buffer.rows, target.buffer.slot, tables, cycles),
        f"move {list(target.shape)} in {len(runs)} runs and {len(pairs)} single elements",
        [target.buffer, *[schedule.buffers[slot] for slot in slots]],
    )
