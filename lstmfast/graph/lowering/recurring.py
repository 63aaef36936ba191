"""The job of a cell whose batch and time are among a value's fixed axes."""

from __future__ import annotations

from collections.abc import Callable

from ..._recurrence import RecurJob
from ..._weights import PackedWeights
from ...cells.wiring import compile_cell
from ..reference import evaluate
from ..values import Tensor, Value, key_of
from .pending import Addresses, Place, memory_order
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
    program, _ = compile_cell(cell, features, target.dtype, target.isa, (), False, False, tokens)

    def pack() -> Directions:
        arrays = (evaluate(tensor).astype(target.dtype, "C") for tensor in weights)
        each = [{name: next(arrays) for name in names} for _ in reverse]
        return Directions(PackedWeights(program, own, target.backend) for own in each)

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
    schedule.add(job, description, [view.buffer for view in (source, y, *counts, *states)])
    return y, states
