"""The job of a cell whose batch and time are among a value's fixed axes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._recurrence import RecurJob
from ..._weights import PackedWeights
from ...cells.levels import in_words, rounded
from ...cells.wiring import compile_cell
from ..moves import move_axis, reshape
from ..reference import evaluate
from ..values import Tensor, Value, key_of
from .pending import Addresses, Place, memory_order
from .precisions import precision_of
from .schedule import Schedule
from .storing import copied, in_memory
from .views import View


class Directions(list[PackedWeights]):
    """Unlike a tuple, it can be referred to weakly."""


def add_recurrence(
    schedule: Schedule, value: Value, place_of: Callable[[Tensor], Place]
) -> tuple[View, list[View]]:
    """The output and the final states of a node that `primitives.recur` made."""
    (cell, reverse, tokens), (x, *rest), target = value.settings, value.inputs, schedule.target
    batch, steps, features = x.shape
    names = list(cell.shapes(features))
    count, state_count = len(names) * len(reverse), len(cell.state_sizes)
    weights, initial, lengths = (
        rest[:count],
        rest[count:][:state_count],
        rest[count + state_count :],
    )
    precisions = {}
    for index, name in enumerate(names if target.precisions else ()):
        each = [move_axis(own, 0, -1) for own in weights[index :: len(names)] if own.ndim == 2]
        sides = [reshape(own, (1, *own.shape)) for own in each]
        if sides and (precision := precision_of(target.precisions, sides)):
            precisions[name] = precision
    integers = tuple([(name, np.dtype(own).itemsize) for name, own in precisions.items()])
    program, _ = compile_cell(
        cell, features, target.dtype, target.isa, integers, False, False, tokens
    )

    def pack() -> Directions:
        arrays, directions = iter(weights), Directions()
        for _ in reverse:
            own = {name: evaluate(next(arrays)).astype(target.dtype, "C") for name in names}
            for name, precision in precisions.items():
                own |= rounded(name, own[name], precision)
            directions.append(PackedWeights(program, in_words(own, program), target.backend))
        return directions

    packed = target.prepared((cell, tokens, *map(key_of, weights)), pack)
    source = place_of(x)
    if isinstance(source, Addresses):
        source = in_memory(schedule, source)
    # The loop takes any strides for batch and time, and adjacent features.
    order = [*[axis for axis in memory_order(source) if axis != 2], 2]
    if not isinstance(source, View) or (source.strides[2] != 1 and features > 1):
        source = copied(schedule, source, order)
    states = [copied(schedule, place_of(h)) for h in initial]
    y = schedule.allocate(value.shape, value.rows, order)
    counts = [in_memory(schedule, place_of(tensor)) for tensor in lengths]
    job = RecurJob(
        program,
        packed,
        reverse,
        batch,
        steps,
        schedule.operand(source, source.strides[:2]),
        schedule.operand(y, y.strides[:2]),
        [h.buffer.slot for h in states],
        schedule.operand(counts[0], [*counts[0].strides, 0]) if counts else None,
    )
    looked_up = f", looking up {tokens} tokens" if tokens else ""
    description = f"recur {value.kind} {list(x.shape)} to {list(value.shape)}{looked_up}"
    description += "".join(f", {name} in {own}" for name, own in precisions.items())
    schedule.add(job, description, [view.buffer for view in (source, y, *counts, *states)])
    return y, states
