"""The jobs of a reduction: one for each run of the axes that it removes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._jobs import ReduceJob
from .schedule import Schedule
from .storing import copied
from .views import View, merged


def reduced(schedule: Schedule, kind: str, view: View, kept: Sequence[int]) -> View:
    view = view.transposed([*kept, *[axis for axis in view.order() if axis not in kept]])
    shape, strides = view.shape[: len(kept)], view.strides[: len(kept)]
    runs = merged(view.shape[len(kept) :], [view.strides[len(kept) :]])
    for size, own in runs:
        shape, strides = (*shape, size), strides + own
    view = view._replace(shape=shape, strides=strides)
    for _ in runs:
        view = _without_last_axis(schedule, kind, view)
    return view


def _without_last_axis(schedule: Schedule, kind: str, view: View) -> View:
    last, itemsize = len(view.shape) - 1, schedule.itemsize
    order = [axis for axis in view.order() if axis != last]
    # Vectors run along the terms or along the results, so one of them must be adjacent.
    moving = [view.strides[axis] for axis in order if view.shape[axis] > 1]
    if view.strides[last] != 1 and moving[-1:] != [1]:
        view = copied(schedule, view, [*order, last])
    target = schedule.allocate(view.shape[:last], view.buffer.rows, order)
    first_terms = view._replace(shape=target.shape, strides=view.strides[:last])
    views = [target.transposed(order), first_terms.transposed(order)]
    axes = merged(views[0].shape, [own.strides for own in views]) or [(1, (0, 0))]
    *outer, (results, (_, stride)) = axes
    operands = [
        schedule.operand(own, [strides[index] for _, strides in outer])
        for index, own in enumerate(views)
    ]
    job = ReduceJob(
        schedule.target,
        target.buffer.rows,
        [size for size, _ in outer],
        operands,
        is_maximum=kind == "max",
        terms=(view.shape[last], view.strides[last] * itemsize),
        results=(results, stride * itemsize),
        cycles=2 * math.prod(view.shape) / schedule.target.lanes,
    )
    description = f"reduce {kind} of {view.shape[last]} to {list(target.shape)}"
    schedule.add(job, description, [target.buffer, view.buffer])
    return target
