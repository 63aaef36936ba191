"""Missing values in series. Each takes the last value before it, which keeps a model causal."""

from __future__ import annotations

import numpy as np

from ..checks import Array
from .sequences import Sequences

# Medians come from about this many steps.
SAMPLED_STEPS = 4096


def learn_fill(series: Sequences) -> tuple[Array, Array]:
    """Each channel's median, for a series that starts without a value, and those with holes."""
    holed = np.flatnonzero(np.isnan(series.values).any(axis=0))
    stride = max(len(series.values) // SAMPLED_STEPS, 1)
    some = series.values[::stride].astype(np.float64)
    medians = np.median(some, axis=0) if len(some) else np.zeros(some.shape[1])
    for channel in holed:
        present = series.values[~np.isnan(series.values[:, channel]), channel]
        medians[channel] = np.median(present) if len(present) else 0
    return medians, holed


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
