"""Running averages along the last axis, for many series at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...checks import Array

# What is left of a value's weight when it is dropped from a sum.
FORGOTTEN = 1e-4


def accumulate(values: Array, decay: Any, lag: int = 1) -> Array:
    """total[t] = values[t] + decay × total[t - lag]. Each pass doubles the reach of the sums.

    >>> accumulate(np.array([4.0, 0.0, 0.0, 1.0]), 0.5)
    array([4. , 2. , 1. , 1.5])
    """
    total, decay = values.copy(), np.asarray(decay, values.dtype)
    largest = float(np.abs(decay).max())
    while lag < total.shape[-1] and largest > FORGOTTEN:
        total[..., lag:] += decay * total[..., :-lag]
        lag, decay, largest = 2 * lag, decay * decay, largest * largest
    return total


def average(values: Array, memory: float, weights: Array | None = None, lag: int = 1) -> Array:
    """The exponentially weighted mean of what has come so far, over about `memory` values."""
    decay = 1 - 1 / memory
    if weights is None:
        counts = 1 + np.arange(values.shape[-1]) // lag
        shares = ((1 - decay) / (1 - decay**counts)).astype(values.dtype)
        mean: Array = accumulate(values, decay, lag) * shares
    else:
        totals = np.maximum(accumulate(weights, decay, lag), 1e-6)
        mean = accumulate(values * weights, decay, lag) / totals
    return mean


def trailing_mean(values: Array, width: int) -> Array:
    """The mean of the last `width` values. Steps before the first full window share its mean."""
    sums = values.cumsum(axis=-1, dtype=np.float64)
    mean = np.empty_like(values)
    mean[..., :width] = sums[..., width - 1, None] / width
    mean[..., width:] = (sums[..., width:] - sums[..., :-width]) / width
    return mean


def changes(values: Array, lag: int = 1) -> Array:
    """Each value less the one `lag` steps earlier, and 0 where there is none."""
    found = np.zeros_like(values)
    found[..., lag:] = values[..., lag:] - values[..., :-lag]
    return found
