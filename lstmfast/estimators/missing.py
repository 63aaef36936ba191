"""Missing values in series. Each takes the last value before it, which keeps a model causal."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._series import fill_holes
from ..checks import FLOAT32, Array
from .sequences import Sequences

# Medians come from about this many steps.
SAMPLED_STEPS = 4096
# Chance explains up to this many standard deviations.
DEVIATIONS = 4


def learn_fill(series: Sequences) -> tuple[Array, Array]:
    """Each channel's median, for a series that starts without a value, and the channels to flag."""
    absent = np.isnan(series.values)
    holed = np.flatnonzero(absent.any(axis=0))
    stride = max(len(series.values) // SAMPLED_STEPS, 1)
    some = series.values[::stride].astype(np.float64)
    medians = np.median(some, axis=0) if len(some) else np.zeros(some.shape[1])
    for channel in holed:
        present = series.values[~np.isnan(series.values[:, channel]), channel]
        medians[channel] = np.median(present) if len(present) else 0
    return medians, holed[[_has_pattern(absent[:, channel], series.lengths) for channel in holed]]


def _has_pattern(absent: Array, lengths: Array) -> bool:
    """Whether holes gather in some series or come in runs, and so may mean something.

    Flags of scattered holes are noise, by which a network would learn its samples by heart.
    """
    rate, lengths = absent.mean(), lengths[lengths > 0]
    if rate == 1:
        return False
    counts = np.add.reduceat(absent, lengths.cumsum() - lengths, dtype=np.intp)
    spread = np.mean((counts - rate * lengths) ** 2 / (rate * (1 - rate) * lengths))
    pairs, by_chance = np.count_nonzero(absent[1:] & absent[:-1]), rate**2 * len(absent)
    return bool(
        spread > 1 + DEVIATIONS * np.sqrt((2 + 1 / counts.mean()) / len(lengths))
        or pairs > by_chance + DEVIATIONS * np.sqrt(by_chance + 1)
    )


def fill(series: Sequences, first_values: Array, flagged: Array) -> Sequences:
    """Without NaN, and with a further channel for each of `flagged` that is 1 where it was NaN."""
    if not (len(flagged) or np.isnan(series.values).any()) or not len(series.values):
        return series
    return series.with_values(filled(series.values, series.lengths, first_values, flagged))


def filled(values: Array, lengths: Array, first_values: Array, flagged: Any) -> Array:
    """`fill` of (steps, channels), which has the samples end to end."""
    values = np.require(values, FLOAT32 if values.dtype == FLOAT32 else np.float64, "A")
    result = np.empty((len(values), values.shape[1] + len(flagged)), values.dtype)
    fill_holes(values, lengths, first_values, flagged, result)
    return result
