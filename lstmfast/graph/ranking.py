"""The largest elements along an axis, in order, composed from reductions and maps."""

from __future__ import annotations

import math

import numpy as np

from .indexing import take_at
from .moves import concat, move_axis, pad, reshape
from .primitives import apply, cast, lowest, reduce
from .reductions import inverted, positions
from .values import Tensor

# Up to this many elements for each one that is wanted, every pair is compared.
MAX_PAIRED = 8
# Blocks are whole vectors.
BLOCK_MULTIPLE = 16


def top(x: Tensor, count: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The first values in sorted order, and where they were. Of equal ones, the earlier leads."""
    x = move_axis(x if largest else inverted(x), axis, -1)
    if not 0 <= count <= x.shape[-1]:
        raise ValueError(f"cannot take the top {count} of {x.shape[-1]}")
    is_few = x.size and 0 < count * MAX_PAIRED < x.shape[-1]
    values, places = _by_blocks(x, count) if is_few else _by_pairs(x, count)
    return move_axis(values if largest else inverted(values), -1, axis), move_axis(places, -1, axis)


def _keys(x: Tensor) -> Tensor:
    """NaN ranks with infinity."""
    return apply("where", apply("equal", x, x), x, math.inf) if x.dtype.kind == "f" else x


def _by_blocks(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest elements lie in the blocks with the largest maxima, so it searches those."""
    *outer, size = x.shape
    width = BLOCK_MULTIPLE * max(math.isqrt(size // count) // BLOCK_MULTIPLE, 1)
    if size < 2 * count * width:
        return _by_passes(x, positions(size), size, count)
    rows, blocks = math.prod(outer), -(-size // width)
    x = pad(reshape(x, (rows, size)), [(0, 0), (0, -size % width)], lowest(x.dtype))
    x = reshape(x, (rows, blocks, width))
    chosen = _by_passes(reduce("max", x, [-1]), positions(blocks), blocks, count)[1]
    places = apply("multiply_add", reshape(chosen, (rows, count, 1)), width, positions(width))
    candidates = take_at(x, [positions(rows, 0, 2), chosen])
    shape = (*outer, count * width)
    return _by_passes(reshape(candidates, shape), reshape(places, shape), size, count)


def _by_passes(x: Tensor, places: Tensor, end: int, count: int) -> tuple[Tensor, Tensor]:
    """Each pass takes out the largest element that is left. Places from `end` on are padding."""
    keys, values, chosen = _keys(x), [], []
    # Among equal keys the highest priority wins. An element that is taken has none.
    priorities = apply("subtract", end, places)
    for _ in range(count):
        is_less = apply("less", keys, reduce("max", keys, [-1], True))
        chosen.append(reduce("max", apply("where", is_less, 0, priorities), [-1], True))
        is_taken = apply("equal", priorities, chosen[-1])
        values.append(reduce("sum", apply("where", is_taken, x, 0), [-1], True))
        keys = apply("where", is_taken, lowest(keys.dtype), keys)
        priorities = apply("where", is_taken, 0, priorities)
    return concat(values, -1), apply("subtract", end, concat(chosen, -1))


def _by_pairs(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An element's rank is the count of those that are ahead of it."""
    (*outer, size), keys = x.shape, _keys(x)
    row = reshape(x, (*outer, 1, size))
    own, other = reshape(keys, (*outer, size, 1)), reshape(keys, row.shape)
    is_earlier = apply("less", positions(size), positions(size, 0, 2))
    is_ahead = apply(
        "where", is_earlier, apply("less_equal", own, other), apply("less", own, other)
    )
    ranks = reshape(reduce("sum", cast(is_ahead, np.int64), [-1]), row.shape)
    is_chosen = apply("equal", ranks, positions(count, 0, 2))
    values, places = (
        reduce("sum", apply("where", is_chosen, source, 0), [-1])
        for source in (row, positions(size))
    )
    return values, places
