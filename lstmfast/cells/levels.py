"""Weight matrices as integers: W x ≈ row_scale ⊙ (levels · mixed(column_scale ⊙ x)).

The kernels multiply each input by its column's scale before they round it, so what is rounded is a
feature's share in the sums, whatever its units. Only int8 mixes: both sides are rotated alike, so
that a few large values do not use up the levels. The limits here and in include/integers.h together
keep every sum exact in 32 bits.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .._program import MIXED_BLOCK, Program
from ..checks import Array, Arrays, Shapes, as_floats, as_numbers, check_shape
from .frames import as_matrix

PRECISIONS = ("int16", "int8")
ROW_SCALE, COLUMN_SCALE = SCALES = "_row_scale", "_column_scale"
# A narrower matrix has too few terms to share a scale, and a deeper one too few levels left.
MIN_SIDE, MAX_DEPTH = 16, 1 << 16
# Rounding an input takes time, which only so many outputs and weights win back.
MIN_OUTPUTS, MIN_WEIGHTS = {"int16": 64, "int8": 128}, {"int16": 8192, "int8": 12288}
# An int16 row's Euclidean norm: just under √2³¹, and what is aimed at before rounding.
MAX_NORM, AIMED_NORM = 46340, 46000
# For the columns' scales, a row counts as at most this many times as large as nine in ten are.
MAX_ROW_RATIO, SAMPLED_COLUMNS = 16, 64

# The name and the bytes of a level, for each matrix that is in integers.
Integers: TypeAlias = tuple[tuple[str, int], ...]


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A Conv1D's weight is rounded as the matrix that multiplies a window."""
    return (shape[0], shape[1] * shape[2]) if len(shape) == 3 else shape


def can_round(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and min(shape) >= MIN_SIDE and shape[1] <= MAX_DEPTH


def fitting_precision(shape: tuple[int, ...], precision: str | None) -> str | None:
    """For a matrix of (outputs, inputs): this precision, or a finer one where that is faster."""
    if not precision or not can_round(shape):
        return None
    for own in PRECISIONS[PRECISIONS.index(precision) :: -1]:
        if shape[0] >= MIN_OUTPUTS[own] and shape[0] * shape[1] >= MIN_WEIGHTS[own]:
            return own
    return None


def precisions_for(shapes: Shapes, precision: str | None, given: Any = None) -> dict[str, str]:
    """The parameters that a layer of this precision holds as integers.

    If it is `given` some as levels, the choice has been made. Otherwise their sizes decide.
    """
    shapes = {name: matrix_shape(own) if name == "weight" else own for name, own in shapes.items()}
    held = {
        name: np.asarray(given[name]).dtype.name
        for name, shape in shapes.items()
        if precision and isinstance(given, Mapping) and can_round(shape)
        if name in given and name + ROW_SCALE in given
    }
    if held:
        return {name: own if own in PRECISIONS else str(precision) for name, own in held.items()}
    fitting = {name: fitting_precision(shape, precision) for name, shape in shapes.items()}
    return {name: own for name, own in fitting.items() if own}


def integers_among(arrays: Arrays) -> Integers:
    return tuple((name, a.itemsize) for name, a in arrays.items() if a.dtype.kind == "i")


@np.errstate(under="ignore")
def column_scales(weight: Array) -> Array:
    squares = np.einsum("ij,ij,i->j", weight, weight, _row_shares(weight) ** 2, dtype=np.float64)
    sizes = np.sqrt(squares / len(weight))
    # Without the signs, mixing would gather a row of equal values into one.
    signs = np.random.default_rng(0).choice([-1, 1], len(sizes))
    return np.where(sizes < np.finfo(np.float32).tiny, 0, sizes * signs).astype("f")


def rounded(name: str, weight: Array, precision: str) -> Arrays:
    """The levels and scales of a float32 matrix."""
    if not np.isfinite(weight).all():
        raise ValueError(f"{name} must be finite to be quantized, got NaN or infinity")
    depth, column_scale = weight.shape[1], column_scales(weight)
    with np.errstate(under="ignore"):
        shares = np.zeros(_levels_shape(weight.shape, precision), np.float32)
        np.divide(weight, column_scale, out=shares[:, :depth], where=column_scale != 0)
        if precision == "int8":
            _mix(shares)
            level = np.abs(shares).max(axis=1) / 127
        else:
            norms = np.sqrt(np.einsum("ij,ij->i", shares, shares, dtype=np.float64))
            level = np.maximum(np.abs(shares).max(axis=1) / 32767, norms / AIMED_NORM)
        row_scale = np.maximum(level, np.finfo(np.float32).tiny).astype(np.float32)
        shares /= row_scale[:, None]
        # np.rint would follow the thread's rounding mode, and could take 127 up to 128.
        shares += 0.5
    return {
        name: np.floor(shares, out=shares).astype(precision),
        name + ROW_SCALE: row_scale,
        name + COLUMN_SCALE: column_scale,
    }


@np.errstate(all="ignore")
def restored(levels: Array, row_scale: Array, column_scale: Array) -> Array:
    """The float32 matrix that these stand for."""
    shares: Array = levels * row_scale[:, None]
    if levels.itemsize == 1:
        _mix(shares, undo=True)
    return np.multiply(shares[:, : len(column_scale)], column_scale, dtype=np.float32)


def read_matrix(
    name: str, parameters: Mapping[str, Any], shape: tuple[int, ...], precision: str
) -> Arrays:
    """A checked copy of a matrix's levels and scales, or of floats after rounding them."""
    matrix, shape = as_numbers(name, parameters[name]), matrix_shape(shape)
    has_scales = [name + scale in parameters for scale in SCALES]
    if matrix.dtype.kind == "f" and not any(has_scales):
        floats = as_floats(name, check_shape(name, as_matrix(matrix), shape), np.dtype(np.float32))
        return rounded(name, floats, precision)
    if matrix.dtype != precision or not all(has_scales):
        raise ValueError(
            f"{name} must be floats, or {precision} beside {name}{ROW_SCALE} and "
            f"{name}{COLUMN_SCALE}, got {matrix.dtype} and {sum(has_scales)} of the scales"
        )
    check_shape(name, matrix, _levels_shape(shape, precision))
    if (
        precision == "int16"
        and np.einsum("ij,ij->i", matrix, matrix, dtype=np.int64).max() > MAX_NORM**2
    ):
        raise ValueError(f"{name} could overflow: a row's norm is above {MAX_NORM}")
    arrays = {name: matrix.copy()}
    for key, size in zip((name + ROW_SCALE, name + COLUMN_SCALE), shape, strict=True):
        scale = check_shape(key, as_floats(key, parameters[key], np.dtype(np.float32)), (size,))
        if not np.isfinite(scale).all():
            raise ValueError(f"{key} must be finite, got NaN or infinity")
        arrays[key] = scale.copy()
    return arrays


def in_words(arrays: Arrays, program: Program) -> Arrays:
    """These parameters with each integer matrix laid out for a product."""
    return arrays | {
        name: as_words(arrays[name], arrays[name + ROW_SCALE], program.byte_offset)
        for name, _ in integers_among(arrays)
    }


def as_words(levels: Array, row_scale: Array, byte_offset: int) -> Array:
    """Each row's levels in the places of floats, and then its scale (include/kernels.h)."""
    words = np.zeros((len(levels), words_in(levels.shape[1], levels.dtype.name) + 1), np.float32)
    if levels.itemsize == 1:
        levels = levels.view(np.uint8) + np.uint8(byte_offset)
    words.view(levels.dtype)[:, : levels.shape[1]] = levels
    words[:, -1] = row_scale
    return words


def words_in(depth: int, precision: str) -> int:
    return -(-_levels_shape((1, depth), precision)[1] * np.dtype(precision).itemsize // 4)


def float_shapes(arrays: Arrays) -> Shapes:
    """The names and shapes that these parameters had before any was rounded."""
    shapes = {name: array.shape for name, array in arrays.items()}
    for name, _ in integers_among(arrays):
        shapes[name] = shapes.pop(name + ROW_SCALE) + shapes.pop(name + COLUMN_SCALE)
    return shapes


def _row_shares(weight: Array) -> Array:
    """How much each row counts in the columns' scales: 1, or less if it is far larger than most.

    Such a row, as of a batch norm's dead channel, would set scales that fit none of the others.
    """
    sample = weight[:, :: -(-weight.shape[1] // SAMPLED_COLUMNS)]
    sizes = np.median(np.abs(sample, dtype=np.float64), axis=1)
    limit = MAX_ROW_RATIO * np.quantile(sizes, 0.9)
    return limit / np.maximum(sizes, limit) if limit else np.ones(len(weight))


def _levels_shape(shape: tuple[int, ...], precision: str) -> tuple[int, int]:
    return shape[0], shape[1] + (-shape[1] % MIXED_BLOCK if precision == "int8" else 0)


def _mix(matrix: Array, undo: bool = False) -> None:
    """Rotate each row in place, as `mix` in include/integers.h does the inputs."""
    width = matrix.shape[1]
    reaches = [MIXED_BLOCK << turn for turn in range(((width - 1) // MIXED_BLOCK).bit_length())]
    for reach in reversed(reaches) if undo else reaches:
        for start in range(0, width - reach, 2 * reach):
            high = matrix[:, start + reach : start + 2 * reach]
            low = matrix[:, start : start + high.shape[1]]
            low[...], high[...] = (low + high) * 0.5**0.5, (low - high) * 0.5**0.5
