"""Missing values in series. Each takes the last value before it, which keeps a model causal."""

from __future__ import annotations

import numpy as np

from ..checks import Array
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
    absent = np.isnan(series.values)
    if not (len(flagged) or absent.any()) or not len(absent):
        return series
    values = np.concatenate([series.values, absent[:, flagged]], axis=1)
    steps, starts = np.arange(len(values)), series.starts.repeat(series.lengths)
    for channel in np.flatnonzero(absent.any(axis=0)):
        last = np.maximum.accumulate(np.where(absent[:, channel], -1, steps))
        values[:, channel] = np.where(last >= starts, values[last, channel], first_values[channel])
    return series.with_values(values)
