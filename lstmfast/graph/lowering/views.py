"""Where a value lies in memory. Offsets and strides count elements."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...checks import Array
from ..values import Rows, Shape


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """Memory for `size` elements in each of its rows. Jobs find it by its slot."""

    slot: int
    size: int
    rows: Rows
    # What a constant holds. A constant of one number holds a whole vector of it.
    array: Array | None = None
    # The jobs that first and last touch it, if it lies in the arena.
    first_job: int = -1
    last_job: int = -1


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    def transposed(self, axes: Sequence[int]) -> View:
        buffer, offset, shape, strides = self
        if len(axes) < 2:
            return self
        pick = operator.itemgetter(*axes)
        return View(buffer, offset, pick(shape), pick(strides))

    def sliced(self, ranges: Sequence[range]) -> View:
        pairs = list(zip(ranges, self.strides, strict=True))
        return View(
            self.buffer,
            self.offset + sum([cut.start * stride for cut, stride in pairs]),
            tuple(map(len, ranges)),
            tuple([cut.step * stride for cut, stride in pairs]),
        )

    def expanded(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(own)) + tuple(own))

    def windowed(self, shape: Shape, axis: int, stride: int, dilation: int) -> View:
        strides = [*self.strides, self.strides[axis] * dilation]
        strides[axis] *= stride
        return View(self.buffer, self.offset, shape, tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        """None where that would take a copy."""
        if shape == self.shape:
            return self
        strides = _reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else View(self.buffer, self.offset, shape, strides)

    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return order_by(
            abs(stride) if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)
        )


# The taps of a convolution all ask the same.
@functools.lru_cache(16)
def _reshaped_strides(old_shape: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    old = [axis for axis in zip(old_shape, old_strides, strict=True) if axis[0] > 1]
    strides, left, stride = [], 1, 0
    for size in reversed(shape):
        # An axis takes in those before it, as long as they continue its stride.
        while left % size:
            outer, outer_stride = old.pop()
            if left == 1:
                stride = outer_stride
            elif outer_stride != left * stride:
                return None
            left *= outer
        strides.append(stride if size > 1 else 0)
        left, stride = left // size, stride * size
    return tuple(strides[::-1])


def order_by(distances: Iterable[float]) -> list[int]:
    """Axes along which nothing moves count as outermost."""
    keys = [-(distance or math.inf) for distance in distances]
    return sorted(range(len(keys)), key=keys.__getitem__)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


# An axis that several operands share: its size, and each operand's stride.
Axis = tuple[int, Shape]


def merged(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """The fewest axes that walk these operands in the same order."""
    axes: list[Axis] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        outer = axes[-1][1] if axes else ()
        if outer and outer[0] == size * steps[0] and outer == tuple([size * n for n in steps]):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes


def common_shape(first: Shape, second: Shape) -> Shape | None:
    """A shape that splits the axes of both, which hold as many elements, if there is one."""
    cuts = sorted({math.prod(s[:axis]) for s in (first, second) for axis in range(len(s) + 1)})
    pairs = list(itertools.pairwise(cuts))
    return None if any(b % a for a, b in pairs) else tuple([b // a for a, b in pairs])
