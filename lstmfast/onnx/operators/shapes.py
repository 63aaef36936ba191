"""Shapes, moves and indexing."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import numpy as np

from ...checks import Array
from ...graph import indexing, moves
from ...graph.moves import check_axis, reshape, sliced, transpose
from ...graph.primitives import apply, cast
from ...graph.probing import noted_range
from ...graph.reductions import positions
from ...graph.reference import evaluate
from ...graph.values import Tensor, Value
from ..nodes import Flag, Ints
from .table import add_operators, operator

add_operators(Size=lambda x: np.asarray(x.size, np.int64))


@operator("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@operator("ConstantOfShape")
def _filled(shape: Ints, *, value: Array | None = None) -> Tensor:
    return moves.expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@operator("Range")
def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Tensor:
    first, stop, step = start.item(), limit.item(), delta.item()
    steps = evaluate(positions(max(math.ceil((stop - first) / step), 0)))
    return noted_range(np.asarray(first + steps * step, start.dtype), first, step)


@operator("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: Flag = 0) -> Tensor:
    return reshape(x, shape if allowzero else [n or x.shape[k] for k, n in enumerate(shape)])


@operator("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints = ()) -> Tensor:
    gone = {check_axis(k, x.ndim) for k in axes} or {k for k, n in enumerate(x.shape) if n == 1}
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"cannot squeeze the axes {sorted(gone)} of {x.shape}")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    shape = list(x.shape)
    for axis in sorted([check_axis(axis, x.ndim + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return reshape(x, shape)


@operator("Transpose")
def _transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return transpose(x, perm or range(x.ndim)[::-1])


@operator("Expand")
def _expand(x: Tensor, shape: Ints) -> Tensor:
    return moves.expand(x, np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile")
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    return indexing.tile(x, repeats)


@operator("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return moves.concat([part for part in parts if part.shape != (0,)] or parts, axis)


@operator("Slice")
def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Tensor:
    cuts, count = {}, len(starts)
    for start, end, axis, step in zip(
        starts, ends, axes or range(count), steps or [1] * count, strict=True
    ):
        # Backwards from before the first element, ONNX still takes that element.
        size = x.shape[check_axis(axis, x.ndim)]
        cuts[axis] = slice(max(start, -size), end, step)
    return sliced(x, cuts)


@operator("Split")
def _split(
    x: Tensor, split: Ints = (), *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    size = x.shape[check_axis(axis, x.ndim)]
    if split and (min(split) < 0 or sum(split) != size or len(split) != outputs):
        raise ValueError(f"cannot split axis {axis} of {x.shape} into {split!s:.200}")
    ends = itertools.accumulate(split or [-(-size // outputs)] * outputs, initial=0)
    return [sliced(x, {axis: slice(*pair)}) for pair in itertools.pairwise(ends)]


@operator("Pad")
def _pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths, axes = [(0, 0)] * x.ndim, range(x.ndim) if axes is None else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[check_axis(axis, x.ndim)] = before, after
    if mode != "constant":
        return indexing.pad_from_itself(x, widths, mode)
    if isinstance(value, Value | np.ndarray):
        value = reshape(value, ()) if value.size else None
    return moves.pad(x, widths, 0 if value is None else value)


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.select(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along(x, indices, axis)


@operator("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *outer, depth = indices.shape
    if not 0 < depth <= x.ndim - batch_dims or not 0 <= batch_dims <= len(outer):
        raise ValueError(f"cannot index {x.shape} with {indices.shape}")
    coordinates = [positions(outer[k], k, len(outer)) for k in range(batch_dims)]
    coordinates += [moves.take(indices, np.asarray(k), -1) for k in range(depth)]
    return indexing.take_at(x, coordinates)


@operator("ScatterND")
def _scatter_nd(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    reduction: Literal["none", "add", "mul", "max", "min"] = "none",
) -> Tensor:
    functions = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
    return indexing.put_at(x, indices, updates, functions.get(reduction))


@operator("Scatter")
@operator("ScatterElements")
def _scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["none", "add"] = "none",
) -> Tensor:
    return indexing.put_along(x, indices, updates, axis, reduction == "add")


@operator("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Tensor:
    order = [batch_axis, time_axis, *range(2, x.ndim)]
    return transpose(indexing.reverse_sequences(transpose(x, order), lengths), order)


@operator("OneHot")
def _one_hot(indices: Tensor, depth: Array, values: Tensor, *, axis: int = -1) -> Tensor:
    count, indices = int(depth.item()), unsqueeze(cast(indices, np.int64), [axis])
    indices = apply("where", apply("less", indices, 0), apply("add", indices, count), indices)
    off, on = (moves.take(values, np.asarray(k), 0) for k in (0, 1))
    return apply("where", apply("equal", indices, positions(count, axis, indices.ndim)), on, off)


@operator("Trilu")
def _triangle(x: Tensor, k: Ints = (0,), *, upper: Flag = 1) -> Tensor:
    (diagonal,), (*_, rows, columns) = k, x.shape
    pair = (
        apply("add", positions(rows, 0, 2), min(max(diagonal, -rows), columns)),
        positions(columns),
    )
    return apply("where", apply("less_equal", *pair[:: 1 if upper else -1]), x, 0)


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, _, height, width), block = x.shape, (blocksize, blocksize)
    x = reshape(x, (batch, *((*block, -1) if mode == "DCR" else (-1, *block)), height, width))
    x = transpose(x, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, -1, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    x = transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(x, (batch, -1, height, width))
