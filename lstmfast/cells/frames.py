"""Steps that are (height, width, channels) frames. The time loop sees each as one flat row."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._program import MAX_WIDTH
from ..checks import Array, check_count

# None stands for steps that are plain vectors.
Frame: TypeAlias = tuple[int, ...] | None


class Grid(NamedTuple):
    """A frame's size, and that of the kernel that slides over it."""

    height: int
    width: int
    kernel_height: int
    kernel_width: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def kernel(self) -> tuple[int, int]:
        return self.kernel_height, self.kernel_width


def check_sizes(name: str, value: Any, axes: tuple[str, ...]) -> tuple[int, ...]:
    """A size for each axis, where one number stands for a square."""
    sizes = (value, value) if len(axes) == 2 and not np.iterable(value) else value
    if not np.iterable(sizes) or len(sizes := tuple(sizes)) != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), got {value!r:.60}")
    sizes = tuple(check_count(f"{name}'s {axis}", n) for axis, n in zip(axes, sizes, strict=True))
    if math.prod(sizes) > MAX_WIDTH:
        raise ValueError(f"{name} must have a product of at most {MAX_WIDTH}, got {sizes}")
    return sizes


def check_frame(input_shape: Any) -> tuple[int, ...]:
    return check_sizes("input_shape", input_shape, ("height", "width", "channels"))


def check_grid(frame: tuple[int, ...], kernel_size: Any, channels: int) -> Grid:
    tall, wide = check_sizes("kernel_size", kernel_size, ("height", "width"))
    if not tall % 2 or not wide % 2:
        raise ValueError(f"kernel_size must be odd, so that it has a centre, got {kernel_size}")
    patch = (tall, wide, max(frame[2], channels))
    check_sizes("the kernel with its channels", patch, ("height", "width", "channels"))
    return Grid(frame[0], frame[1], tall, wide)


def flattened(array: Array, frame: Frame) -> Array:
    if frame is None:
        return array
    rows = array.reshape(*array.shape[: -len(frame)], math.prod(frame))
    return rows if rows.strides[-1] == rows.itemsize else rows.copy()


def framed(array: Array, frame: Frame) -> Array:
    return array.reshape(*array.shape[:-1], *frame) if frame else array


def as_matrix(weight: Array, folds: bool = False) -> Array:
    """An (out, in, taps…) kernel as the matrix that takes patches, or else gives a frame's."""
    if weight.ndim < 3:
        return weight
    if folds:
        flipped = weight.transpose(2, 3, 0, 1)[::-1, ::-1]
        return np.ascontiguousarray(flipped).reshape(-1, weight.shape[1])
    inputs_last = weight.transpose(0, *range(2, weight.ndim), 1)
    return np.ascontiguousarray(inputs_last).reshape(len(weight), -1)


def as_kernel(matrix: Array, grid: Grid | None, folds: bool = False) -> Array:
    """The inverse of `as_matrix`."""
    if grid is None or matrix.ndim < 2:
        return matrix
    if folds:
        flipped = matrix.reshape(*grid.kernel, -1, matrix.shape[1])
        return flipped[::-1, ::-1].transpose(2, 3, 0, 1).copy()
    return np.ascontiguousarray(matrix.reshape(len(matrix), *grid.kernel, -1).transpose(0, 3, 1, 2))
