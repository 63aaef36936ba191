"""A product's known right side, (groups, depth, columns), laid out as its kernel reads it."""

from __future__ import annotations

import numpy as np

from ..._jobs import byte_offset
from ...cells.levels import ROW_SCALE, as_words, column_scales, rounded
from ...checks import Array
from .pending import Vectors
from .schedule import Target


def packed(target: Target, weights: Array, vectors: Vectors, precision: str | None) -> Array:
    """Strip after strip, or row-major for BLAS. In integers, the depth counts words."""
    if vectors != Vectors.COLUMNS:
        return weights.swapaxes(1, 2).astype(target.dtype, "C")
    if precision:
        weights = np.stack([_words(target, matrix.T, precision).T for matrix in weights])
    groups, depth, columns = weights.shape
    width, lanes = target.padded(columns), target.lanes
    rows = target.zeros((groups, depth, width))
    rows[..., :columns] = weights
    if not (target.is_packed or precision):
        return rows
    # An odd count of vectors between neighbours spreads them over the cache's sets.
    strips = target.zeros((groups, width // lanes, depth | 1, lanes))
    strips[:, :, :depth] = rows.reshape(groups, depth, -1, lanes).swapaxes(1, 2)
    return strips


def _words(target: Target, matrix: Array, precision: str) -> Array:
    arrays = rounded("a weight", matrix, precision)
    return as_words(arrays["a weight"], arrays["a weight" + ROW_SCALE], byte_offset(target.isa))


def input_scales(target: Target, weights: Array) -> Array:
    """For each group, what its left side is multiplied by before it is rounded."""
    groups, depth, _ = weights.shape
    scales = target.zeros((groups, target.padded(depth)))
    scales[:, :depth] = [column_scales(matrix.T) for matrix in weights]
    return scales
