"""A loop whose body was traced once, as a cell in the time loop. Its sizes are all known."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...checks import FLOAT32, Array
from ..moves import concat, expand, move_axis, reshape, sliced, transpose
from ..primitives import BOOL, cast, recur
from ..reference import FUNCTIONS, evaluate
from ..values import Tensor, Value, in_order, is_known, placeholder, spend
from .cell import picked
from .equations import cell_of
from .units import NotACell

# A count of trips is looked for among this many first, and then among eight times as many.
FIRST_TRIPS = 256
# For some values, the number that each is on every trip.
Counts: TypeAlias = dict[Any, Array]


class Carry(NamedTuple):
    """What the body calls a value, what the body makes of it, and what it is at first."""

    given: Value
    update: Tensor
    initial: Tensor


def run_as_cell(
    carries: Sequence[Carry], feeds: Mapping[Value, Tensor], outputs: Sequence[Tensor], trips: int
) -> tuple[list[Tensor], list[Tensor]]:
    """What is carried after the last trip, and the outputs of all trips along a first axis.

    `feeds` has the values that differ from trip to trip, each with those of all trips.
    """
    shape = [*[carry.given for carry in carries], *outputs][0].shape
    batch = next((size for size in shape[:-1] if size != 1), 1)
    try:
        return _run_rows(carries, feeds, outputs, trips, batch)
    except NotACell:
        # In a batch of one, the axis that was tried may be one of the state's own.
        if batch == 1 or shape[0] != 1:
            raise
        return _run_rows(carries, feeds, outputs, trips, 1)


def _run_rows(
    carries: Sequence[Carry],
    feeds: Mapping[Value, Tensor],
    outputs: Sequence[Tensor],
    trips: int,
    batch: int,
) -> tuple[list[Tensor], list[Tensor]]:
    results = [*[carry.update for carry in carries], *outputs]
    dtype = next((y.dtype for y in results if y.dtype.kind == "f"), FLOAT32)
    if any(y.size % batch or not y.size for y in results):
        raise NotACell("each result must have a row for each sequence")
    # What comes from outside the loop is a state that never changes.
    invariants = _invariants(results, {*feeds, *[carry.given for carry in carries]})
    states = [*carries, *[Carry(x, x, x) for x in invariants]]
    # A cell's output is its first state.
    first = next((own for own in states if [id(own.update)] == [*map(id, outputs)]), None)
    if first is None and outputs:
        joined = concat([reshape(cast(y, dtype), (batch, -1)) for y in outputs], 1)
        zeros = np.zeros(joined.shape, dtype)
        states.append(first := Carry(placeholder("output", joined.shape, dtype), joined, zeros))
    states.sort(key=lambda own: own is not first)

    feeds = feeds or {placeholder("nothing", (), dtype): np.zeros(trips, dtype)}
    inputs = sorted(feeds, key=lambda x: x.dtype == BOOL)
    given, updates, initial = zip(*states, strict=True)
    names = [f"state_{place}" for place in range(len(states))]
    cell, weights = cell_of(inputs, given, updates, names, batch)
    parts = []
    for x in inputs:
        rows, width = (1, 1) if x.size == 1 else (batch, x.size // batch)
        part = reshape(cast(feeds[x], dtype), (trips, rows, width))
        parts.append(expand(transpose(part, [1, 0, 2]), (batch, trips, width)))
    starts = [reshape(cast(h, dtype), (1, batch, -1)) for h in initial]
    y, ends = recur(cell, concat(parts, 2), [weights], [False], starts)

    final = dict(zip(given, ends, strict=True))
    stacks, end = [], 0
    for output in outputs:
        part = sliced(y, {2: slice(end, end := end + output.size // batch)})
        stacks.append(_as(transpose(part, [1, 0, 2]), (trips, *output.shape), output))
    return [_as(final[x], x.shape, x) for x, _, _ in carries], stacks


def _as(x: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
    return cast(reshape(x, shape), like.dtype)


def _depending_on(results: Sequence[Tensor], given: Collection[Value]) -> dict[Value, None]:
    """In order, the values between what is given and the results."""
    found = dict.fromkeys(given)
    for value in in_order(results, into_known=False, given=given):
        if any(isinstance(x, Value) and x in found for x in value.inputs):
            found[value] = None
    return found


def _invariants(results: Sequence[Tensor], given: Collection[Value]) -> list[Value]:
    """The data that the body reads, and that is the same on every trip."""
    inside = _depending_on(results, given)
    read = [*results, *[x for value in inside if value not in given for x in value.inputs]]
    data = [x for x in read if isinstance(x, Value) and not is_known(x) and x not in inside]
    return [*dict.fromkeys(data)]


def run_counted(
    carries: Sequence[Carry], outputs: Sequence[Tensor], goes_on: Tensor, most: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The same for a loop that counts its own trips, and reads its sequences by those counters.

    It ends after the trip that makes `goes_on` false, or else after `most` trips.
    """
    results = [*[carry.update for carry in carries], *outputs]
    inside = _depending_on([*results, goes_on], [carry.given for carry in carries])
    counters = [
        own
        for own in carries
        if is_known(own.initial) and own.given.size == 1 and own.given.dtype.kind == "i"
    ]
    counts, trips = _count(counters, inside, goes_on, most)

    def along(value: Value) -> Array:
        return counts[value][:trips].reshape(trips, *value.shape)

    states = [carry for carry in carries if carry.given not in counts]
    feeds: dict[Value, Tensor] = {}
    needed = [*[carry.update for carry in states], *outputs]
    for value in in_order(needed, into_known=False, given=counts):
        if (value.primitive, value.kind) == ("move", "take"):
            source, index = value.inputs
            if _is_among(index, counts) and not _is_among(source, inside):
                steps = _steps_of(source, counts[index][:trips], *value.settings)
                feeds[value] = reshape(steps, (trips, *value.shape))
                continue
        needed += value.inputs
    feeds |= {x: along(x) for x in needed if isinstance(x, Value) and x in counts}
    if not states and not outputs:
        raise NotACell("the loop only counts")
    ends, stacks = run_as_cell(states, feeds, outputs, trips)
    final = dict(zip([carry.given for carry in states], ends, strict=True))
    for x, _, _ in counters:
        final[x] = counts[x][trips : trips + 1].reshape(x.shape)
    return [final[carry.given] for carry in carries], stacks


def _is_among(x: Tensor, values: Collection[Value]) -> bool:
    return isinstance(x, Value) and x in values


def _steps_of(source: Tensor, indices: Array, axis: int) -> Tensor:
    if len(indices) and not 0 <= indices.min() <= indices.max() < source.shape[axis]:
        raise NotACell("the loop reads its sequence from the end, or past it")
    steps = picked(source, indices, axis) if len(indices) else sliced(source, {axis: slice(0)})
    return move_axis(steps, axis, 0)


def _count(
    counters: Sequence[Carry], inside: Collection[Value], goes_on: Tensor, most: int
) -> tuple[Counts, int]:
    """All that the counters alone decide, on each trip and one more; and the count of trips.

    Each counter must go in even steps, so that all trips can be worked out at once.
    """
    starts = {x: evaluate(initial).reshape(1) for x, _, initial in counters}
    once = _from_counters(starts, inside)
    if not all(_is_among(update, once) for _, update, _ in counters):
        raise NotACell("the data changes a counter")
    if not is_known(goes_on) and not _is_among(goes_on, once):
        raise NotACell("the data decides when the loop ends")
    size, trips = FIRST_TRIPS // 8, None
    while trips is None:
        size = min(8 * size, most)
        spend(size * len(once), is_known=True)
        places = np.arange(size + 1)
        guesses = {
            x: (starts[x] + (once[update] - starts[x]) * places).astype(x.dtype)
            for x, update, _ in counters
        }
        counts = _from_counters(guesses, inside)
        flags = evaluate(goes_on).reshape(1) if is_known(goes_on) else counts[goes_on]
        if len(ends := np.flatnonzero(flags[:size] == 0)):
            trips = int(ends[0]) + 1
        elif size == most:
            trips = most
    if any((counts[y][:trips] != counts[x][1 : trips + 1]).any() for x, y, _ in counters):
        raise NotACell("a counter goes in uneven steps")
    return counts, trips


@np.errstate(all="ignore")
def _from_counters(given: Mapping[Value, Array], order: Collection[Value]) -> Counts:
    """The single numbers that follow from these, for each of their entries."""
    found: Counts = dict(given)
    for value in order:
        keeps_number = value.primitive == "move" and value.kind not in ("take", "join")
        operands = value.inputs
        if not (value.size == 1 and (value.primitive == "map" or keeps_number)):
            continue
        if all(is_known(x) or _is_among(x, found) for x in operands):
            arrays = [evaluate(x).reshape(1) if is_known(x) else found[x] for x in operands]
            result = arrays[0] if keeps_number else FUNCTIONS[value.kind](*arrays)
            found[value] = result.astype(value.dtype)
    return found
