"""From raw numbers to the standardised ones that a network sees."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..checks import Array
from .sequences import Sequences

# Far beyond what saturates a gate, and far below what overflows float32.
LARGEST = 1e15


def moments(values: Array) -> tuple[Array, Array]:
    """Each column's mean and deviation, which is 1 for a column that is constant."""
    mean, scale = np.empty((2, values.shape[1]))
    for index, given in enumerate(values.T):
        column = given.astype(np.float64)
        mean[index], scale[index] = column.mean(), column.std()
    return mean, _usable(scale, mean)


def standardize(values: Array, mean: Array, scale: Array, out: Array) -> None:
    """Subtracts in float64, where a small signal on a large level survives."""
    rows = max((1 << 16) // values.shape[1], 1)
    for start in range(0, len(values), rows):
        scaled = (values[start : start + rows] - mean) / scale
        out[start : start + rows] = scaled.clip(-LARGEST, LARGEST, out=scaled)


def differences(series: Sequences) -> Array:
    """Each step's change from the one before, and zero at a sample's first."""
    changes = np.zeros(series.values.shape)
    np.subtract(series.values[1:], series.values[:-1], out=changes[1:], dtype=np.float64)
    changes[series.starts[series.lengths > 0]] = 0
    return changes


def shapes(series: Sequences) -> Array:
    """Each sample standardised by its own mean and deviation."""
    filled = series.lengths > 0
    starts, lengths = series.starts[filled], series.lengths[filled]
    mean = np.add.reduceat(series.values, starts, dtype=np.float64) / lengths[:, None]
    centred: Array = series.values - mean.repeat(lengths, axis=0)
    scale = np.sqrt(np.add.reduceat(centred**2, starts) / lengths[:, None])
    centred /= _usable(scale, mean).repeat(lengths, axis=0)
    return centred


def _usable(scale: Array, mean: Array) -> Array:
    # Below this, the deviation is only the rounding of the mean.
    return np.where(scale > 1e-13 * np.abs(mean), scale, 1.0)


VIEWS: dict[str, Callable[[Sequences], Array]] = {
    "values": lambda series: series.values,
    "differences": differences,
    "shape": shapes,
}
