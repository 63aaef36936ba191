"""From raw numbers to the standardised ones that a network sees."""

from __future__ import annotations

import re

import numpy as np

from .._series import ROUNDING, Views
from ..checks import Array
from .sequences import Sequences

# Far beyond what saturates a gate, and far below what overflows float32.
LARGEST = 1e15
# A value is wild this many times beyond the reach of nine samples in ten.
WILD = 20
# Wild targets lie this many times beyond all others, and are at most this share of them.
WILD_GAP, WILD_SHARE = 5, 0.005
# What files write for a missing value.
CODE = re.compile(r"-?999+(\.9*|\.0)")


def moments(values: Array) -> tuple[Array, Array]:
    """Each column's mean and deviation, which is 1 for a column that is constant."""
    mean, scale = np.empty((2, values.shape[1]))
    for index, given in enumerate(values.T):
        column = given.astype(np.float64)
        mean[index], scale[index] = column.mean(), column.std()
    return mean, _usable(scale, mean)


def tame_moments(values: Array, starts: Array) -> tuple[Array, Array]:
    """`moments` without wild values, since one glitch would shrink all other samples to nothing.

    Samples begin at the distinct `starts`. Spikes that many of them have are signal, and count.
    """
    mean, scale = moments(values)
    highs, lows = (f.reduceat(values, starts).astype(np.float64) for f in (np.maximum, np.minimum))
    centre = np.median(highs + lows, axis=0) / 2
    reaches = np.sort(np.maximum(highs - centre, centre - lows), axis=0)
    limit = WILD * reaches[len(starts) * 9 // 10]
    for index in np.flatnonzero((limit > 0) & (reaches[-1] > limit)):
        tame = np.abs(values[:, index] - centre[index]) <= limit[index]
        (mean[index],), (scale[index],) = moments(values[tame, index, None])
    return mean, scale


def wild_targets(y: Array, counts: Array) -> Array:
    """A mask of the few values in (samples, outputs) that a wide gap parts from all the others.

    A heavy tail has no such gap. Many far values are real, unless they are a code such as -9999.
    """
    wild, rows = np.zeros(y.shape, bool), np.flatnonzero(counts)
    for column, values in enumerate(y[rows].T if len(rows) >= 10 else ()):
        distances = np.abs(values - np.median(values))
        tail = np.sort(distances)[(len(rows) - 1) * 4 // 5 :]
        for tame in tail[:-1][(tail[1:] > WILD_GAP * tail[:-1]) & (tail[1:] > WILD * tail[0])]:
            far = distances > tame
            strays = sum(not CODE.fullmatch(str(value)) for value in values[far].tolist())
            if not strays or (tame > 0 and strays <= max(WILD_SHARE * len(rows), 1)):
                wild[rows[far], column] = True
                break
    return wild


def view_of(series: Sequences, view: str) -> Array:
    """One of `VIEWS`, before any scaling."""
    if view == "values":
        return series.values
    ones = np.ones((1, series.values.shape[1]))
    views = Views([view], 0 * ones, ones, "float64", np.inf)
    return views.of_samples(series.values, series.starts, series.lengths, False)


def _usable(scale: Array, mean: Array) -> Array:
    return np.where(scale > ROUNDING * np.abs(mean), scale, 1.0)
