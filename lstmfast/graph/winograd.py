"""Winograd's minimal filtering: four outputs of a kernel of three taps, in half the products.

Along one axis, a tile of inputs and the kernel are polynomials. They are multiplied at six points,
where the plain way takes twelve products. Longer kernels would gain less than their transforms
cost.

Every output of a tile gets the rounding of its largest input, and any NaN or infinity. So a guard
stands before the tiles, and a call that it stops runs again on a plan without them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from ..checks import Array
from .matrices import sources_of
from .moves import move_axis, pad, reshape, sliced, windows
from .primitives import apply, product, reduce
from .probing import is_probing
from .values import Shape, Tensor, Value, is_known

# The last point is at infinity. These keep the rounding error within a few times the plain one.
POINTS = (0, 1, -1, 2, -0.5)
TAPS, TILE = 3, len(POINTS) + 1
STEP = TILE - TAPS + 1
TRANSFORM_COST = 4
# On fewer, reading weights of twice the size would take what the products save.
MIN_POSITIONS = 64
# A smaller gradient counts as this size, or every sparse one would fail its guard.
LEAST_GRADIENT = 1


def _powers(count: int) -> Array:
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


# The transforms of a tile of inputs, of the kernel, and from their products to the outputs.
OF_INPUTS, OF_KERNEL, OF_PRODUCTS = np.linalg.inv(_powers(TILE)).T, _powers(TAPS), _powers(STEP).T


class Tiling(NamedTuple):
    is_allowed: bool
    # The names of the weights that are multiplied as integers, which gains more than tiles do.
    quantized: Collection[str]


NO_TILING = Tiling(False, ())
_tiling = ContextVar("tiling", default=NO_TILING)


@contextlib.contextmanager
def tiling(is_allowed: bool, quantized: Collection[str] = ()) -> Iterator[None]:
    """Allow tiles only in a trace whose plan will have a fallback."""
    token = _tiling.set(Tiling(is_allowed, quantized))
    try:
        yield
    finally:
        _tiling.reset(token)


def may_take_tiles(x: Tensor, weights: Tensor) -> bool:
    is_allowed, quantized = _tiling.get()
    if not is_allowed or is_probing() or is_known(x) or not is_known(weights):
        return False
    return not quantized or all(source.kind not in quantized for source in sources_of(weights))


def pays(weights: Shape, length: int, positions: int) -> bool:
    """Whether it saves time on an axis with `length` outputs, of `positions` in all."""
    outputs, channels, *taps = weights
    # In multiply-adds for one position. Those of a transform wait for loads, and take longer.
    plain = outputs * channels * math.prod(taps)
    transforms = (TILE * channels / STEP + outputs) * TILE
    padded = -(-length // STEP) * STEP / length
    return positions >= MIN_POSITIONS and padded * (plain / 2 + TRANSFORM_COST * transforms) < plain


def _transformed(x: Tensor, matrix: Array) -> Tensor:
    """From (…, channels, terms) to (…, rows of the matrix, channels)."""
    terms = reshape(x, (*x.shape[:-2], 1, *x.shape[-2:]))
    return reduce("sum", apply("multiply", terms, matrix[:, None].astype(x.dtype)), [-1])


def filtered(
    x: Tensor,
    weights: Tensor,
    padding: Sequence[tuple[int, int]],
    axis: int,
    convolve: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """A convolution of (batch, channels, positions…) that has no stride along `axis`.

    `convolve` does the other axes, in `TILE` groups, on a kernel with one tap along this one.
    """
    (outputs, channels, *_), length = weights.shape, x.shape[axis] + sum(padding[axis]) - TAPS + 1
    x = pad(x, padding)
    # The guard stops short of the zeros that fill the last tile, as no output comes from them.
    settings = (axis, x.shape[axis], 0)
    x = pad(x, [(0, -length % STEP if own == axis else 0) for own in range(x.ndim)])
    x = Value("move", "guard", (x,), x.shape, x.dtype, settings)

    x = _transformed(move_axis(windows(x, axis, TILE, STEP), 1, -2), OF_INPUTS)
    x = move_axis(reshape(x, (*x.shape[:-2], TILE * channels)), -1, 1)

    kernel = move_axis(weights, axis, -1)
    kernel = product(reshape(kernel, (*kernel.shape[:-1], 1, TAPS)), OF_KERNEL.T[None])
    kernel = move_axis(move_axis(kernel, -1, 0), -1, axis + 1)
    y = move_axis(convolve(x, reshape(kernel, (TILE * outputs, *kernel.shape[2:]))), 1, -1)

    y = _transformed(move_axis(reshape(y, (*y.shape[:-1], TILE, outputs)), -2, -1), OF_PRODUCTS)
    # Each tile's outputs follow each other along the axis.
    y = move_axis(y, -2, axis)
    y = reshape(y, (*y.shape[: axis - 1], -1, *y.shape[axis + 1 :]))
    y = sliced(move_axis(y, -1, 1), {axis: slice(length)})
    # This moves nothing. It marks where the gradient enters the tiles, and gets a guard too.
    return Value("move", "guard_gradient", (y,), y.shape, y.dtype, (axis, length, LEAST_GRADIENT))
