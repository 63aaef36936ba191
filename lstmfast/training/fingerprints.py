"""A few sums that tell a data set from another, so that a run resumes only on its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ..checks import Array, Arrays, live_steps
from .columns import Column
from .samples import Samples

# The samples are summed in at most this many groups, so that one sample still shows in its sum.
GROUPS = 64
# About this many numbers are read at a time.
PIECE_ELEMENTS = 1 << 18
# Another machine may round the preparation of floats differently.
FLOAT_TOLERANCE = 1e-5
# The numbers from 1 to a prime, in a scattered order.
FACTORS = 1 + np.arange(1021) * 617 % 1021


@np.errstate(over="ignore")
def fingerprint(parts: Iterable[tuple[Samples, Array]]) -> Arrays:
    """(GROUPS, 2) sums for each argument of `fit` that has data, from these rows of each part.

    Padding and targets without weight do not count. Integers and flags have exact sums.
    """
    sums: Arrays = {}
    for index, (samples, rows) in enumerate(parts):
        turn, group = divmod(index, GROUPS)
        for place, (name, values) in enumerate(_pieces(samples, rows), 1 + turn):
            own = np.zeros((GROUPS, 2), np.float64 if values.dtype.kind == "f" else np.int64)
            own[group] = place * _placed_sums(values.astype(own.dtype).ravel())
            sums[name] = sums.get(name, 0) + own
    return sums


def find_difference(own: Arrays, saved: Arrays) -> str | None:
    """The name of an argument whose values differ."""
    for name in own | saved:
        if name not in own or name not in saved:
            return name
        if own[name].dtype.kind == saved[name].dtype.kind == "i":
            is_same = np.array_equal(own[name], saved[name])
        else:
            is_same = np.allclose(own[name], saved[name], FLOAT_TOLERANCE, 0, equal_nan=True)
        if not is_same:
            return name
    return None


def _pieces(samples: Samples, rows: Array) -> Iterator[tuple[str, Array]]:
    """Each argument's values in these rows, with zeros for those that do not count."""
    weights = [(own, None) for _, own in samples.columns() if own]
    for column, own in [
        *samples.columns(),
        *weights,
        *[(samples.resets, None)] * bool(samples.resets),
    ]:
        assert column is not None
        lengths = np.full(len(rows), column.shape[1] if column.per_step else 1)
        lengths = lengths if column.lengths is None else column.lengths[rows]
        if column in samples.inputs.values():
            yield "lengths", lengths
        elif any(one.is_unaligned and one.y is column for one in samples.targets.values()):
            yield "target_lengths", lengths
        for chosen, steps in _cuts(column, lengths):
            values = column.take(rows[chosen], steps)
            if column.per_step:
                values = _only(values, live_steps(lengths[chosen] - steps.start, values.shape[1]))
            if own is not None:
                values = _only(values, own.take(rows[chosen], steps) > 0)
            yield column.name, values


def _cuts(column: Column, lengths: Array) -> Iterator[tuple[slice, slice]]:
    """Samples and steps that cover these sequences, with a bounded size each."""
    longest = int(lengths.max(initial=1)) if column.per_step else 1
    width = math.prod(column.shape[1 + column.per_step :])
    room = max(PIECE_ELEMENTS // max(width, 1), 1)
    count = max(room // longest, 1)
    for first in range(0, len(lengths), count):
        for start in range(0, longest, room):
            yield slice(first, first + count), slice(start, min(start + room, longest))


def _only(values: Array, kept: Array) -> Array:
    kept = kept.reshape(kept.shape + (1,) * (values.ndim - kept.ndim))
    return values if kept.all() else np.where(kept, values, values.dtype.type(0))


def _placed_sums(values: Array) -> Array:
    """Each value counts by its place, so that another order gives other sums.

    Each sign is summed apart, as a sum that cancels cannot be compared with a relative tolerance.
    """
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, nan=1, posinf=2, neginf=-2)
    placed = values * np.resize(FACTORS, len(values))
    return np.array([np.maximum(placed, 0).sum(), np.minimum(placed, 0).sum()])
