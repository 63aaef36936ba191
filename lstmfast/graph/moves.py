"""Move: the primitive that changes where elements are, and not what they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .reference import folded
from .values import Shape, Tensor, Value


def _move(kind: str, inputs: tuple[Tensor, ...], shape: Shape, *settings: Any) -> Tensor:
    return folded(Value("move", kind, inputs, shape, inputs[0].dtype, settings))


def check_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is not among the {ndim} axes of its input")
    return int(axis % ndim)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1."""
    sizes = tuple(map(int, shape))
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
        sizes = tuple([x.size // rest if size == -1 else size for size in sizes])
    if sizes == x.shape:
        return x
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise ValueError(f"cannot reshape {x.shape} to {tuple(map(int, shape))}")
    return _move("reshape", (x,), sizes)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    order = [check_axis(axis, x.ndim) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{tuple(axes)} is not an order of the axes of {x.shape}")
    if order == sorted(order):
        return x
    return _move("transpose", (x,), tuple([x.shape[axis] for axis in order]), *order)


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(check_axis(target, x.ndim), order.pop(check_axis(source, x.ndim)))
    return transpose(x, order)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast to exactly this shape."""
    sizes = tuple(map(int, shape))
    if sizes == x.shape:
        return x
    if np.broadcast_shapes(x.shape, sizes) != sizes:
        raise ValueError(f"cannot broadcast {x.shape} to {sizes}")
    return _move("expand", (x,), sizes)


def sliced(x: Tensor, cuts: dict[int, slice]) -> Tensor:
    """`cuts` has a Python slice for some of the axes."""
    ranges = [*map(range, x.shape)]
    for axis, cut in cuts.items():
        axis = check_axis(axis, x.ndim)
        ranges[axis] = ranges[axis][cut] or range(0)
    if ranges == [*map(range, x.shape)]:
        return x
    return _move("slice", (x,), tuple(map(len, ranges)), *ranges)


def windows(x: Tensor, axis: int, size: int, stride: int = 1, dilation: int = 1) -> Tensor:
    """`axis` counts the windows that fit, and a new last axis runs within each."""
    axis, span = check_axis(axis, x.ndim), (size - 1) * dilation + 1
    if min(size, stride, dilation) < 1 or span > x.shape[axis]:
        raise ValueError(
            f"a window of {size} with stride {stride} and dilation {dilation} does not fit "
            f"axis {axis} of {x.shape}"
        )
    count = (x.shape[axis] - span) // stride + 1
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], size)
    if count == 1:
        return reshape(move_axis(sliced(x, {axis: slice(0, span, dilation)}), axis, -1), shape)
    if size == 1:
        return reshape(sliced(x, {axis: slice(None, None, stride)}), shape)
    return _move("windows", (x,), shape, axis, stride, dilation)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As in NumPy. Negative indices count from the end, and any out of range is an error."""
    axis = check_axis(axis, x.ndim)
    shape, count = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if not isinstance(indices, Value) and indices.size:
        low, high = int(indices.min()), int(indices.max())
        if low < -count or high >= count:
            wrong = high if high >= count else low
            raise ValueError(f"index {wrong} is out of range for axis {axis} of {x.shape}")
        indices = np.asarray(indices.astype(np.intp) % count)
        if indices.size == 1:
            return reshape(sliced(x, {axis: slice(low % count, low % count + 1)}), shape)
    return _move("take", (x, indices), shape, axis)


def join(shape: Sequence[int], parts: Sequence[tuple[Tensor, dict[int, slice]]]) -> Tensor:
    """Each part is broadcast into the region that its slices cut out of `shape`.

    The regions must cover the whole, and not overlap.
    """
    tensors, regions = [], []
    for part, cuts in parts:
        region = tuple([range(n)[cuts.get(axis, slice(None))] for axis, n in enumerate(shape)])
        part = expand(part, [*map(len, region)])
        if part.size:
            tensors.append(part)
            regions.append(region)
    if sum(part.size for part in tensors) != math.prod(shape):
        raise ValueError(f"the parts do not fill the shape {tuple(shape)}")
    if len(tensors) < 2:
        return tensors[0] if tensors else np.zeros(shape, parts[0][0].dtype)
    return _move("join", tuple(tensors), tuple(map(int, shape)), *regions)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(tensors[0].shape)
    axis, end, parts = check_axis(axis, len(shape)), 0, []
    for x in tensors:
        if x.shape[:axis] + x.shape[axis + 1 :] != (*shape[:axis], *shape[axis + 1 :]) or (
            x.ndim != len(shape)
        ):
            raise ValueError(f"cannot join {[x.shape for x in tensors]} along axis {axis}")
        parts.append((x, {axis: slice(end, end := end + x.shape[axis])}))
    shape[axis] = end
    return join(shape, parts)


def pad(x: Tensor, widths: Sequence[tuple[int, int]], fill: Tensor | float = 0) -> Tensor:
    """`widths` has what goes before and after on each axis. A negative one cuts instead."""
    cuts = {
        axis: slice(max(-before, 0), max(size + min(after, 0), 0))
        for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True))
        if min(before, after) < 0
    }
    # A cut that is longer than the axis goes on into the padding at the other end.
    widths = [
        (before + min(size + after, 0), after + min(size + before, 0))
        for size, (before, after) in zip(x.shape, widths, strict=True)
    ]
    x = sliced(x, cuts)
    filler = fill if isinstance(fill, Value) else np.asarray(fill, x.dtype)
    shape, parts = list(x.shape), []
    inside: dict[int, slice] = {}
    for axis, (before, after) in enumerate(widths):
        if max(before, after) > 0:
            start = max(before, 0)
            stop = start + x.shape[axis]
            shape[axis] = stop + max(after, 0)
            parts += [(filler, inside | {axis: cut}) for cut in (slice(start), slice(stop, None))]
            inside[axis] = slice(start, stop)
    return join(shape, [(x, inside), *parts]) if parts else x
