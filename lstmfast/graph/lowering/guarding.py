"""The job that looks for outliers in what Winograd's tiles are about to read."""

from __future__ import annotations

from ..._jobs import GuardJob
from ..values import Value
from ..winograd import TAPS, TILE
from .pending import Place, memory_order
from .schedule import Schedule
from .storing import copied
from .views import View


def guarded(schedule: Schedule, value: Value, x: Place) -> View:
    """In memory with its channels last, where the tiles' transform wants them too."""
    axis, length, least_size = value.settings
    if not isinstance(x, View) or x.strides[1] != 1:
        x = copied(schedule, x, [*[own for own in memory_order(x) if own != 1], 1])
    others = [own for own in x.order() if own not in (1, axis)]
    job = GuardJob(
        schedule.target,
        x.buffer.rows,
        [x.shape[own] for own in others],
        schedule.operand(x, [x.strides[own] for own in others]),
        line=(length, x.strides[axis] * schedule.itemsize),
        channels=x.shape[1],
        tiles=(TILE, TAPS),
        least_size=least_size,
    )
    schedule.add(job, f"guard {list(x.shape)} against outliers", [x.buffer])
    return x
