"""Mirrored padding, tiling, and reading or writing at indices, composed from moves and maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..checks import Array
from .activations import clamp
from .moves import check_axis, concat, expand, join, move_axis, pad, reshape, sliced, take
from .primitives import apply, cast, reduce, scatter
from .probing import is_probing
from .reductions import positions
from .reference import evaluate
from .values import Tensor, Value, is_known, spend

# Integers are floats while a plan runs.
MAX_EXACT_INTEGER = 1 << 24
# More terms than this are added at their indices by a scatter, whose time is linear.
MAX_COMPARED_TERMS = 16


def pad_from_itself(x: Tensor, widths: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """`mode` is "reflect", "edge" or "wrap", as in NumPy. A negative width cuts first."""
    x = pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        if max(before, after) > 0:
            if not (size := x.shape[axis]):
                raise ValueError(f"cannot repeat axis {axis} of {x.shape}, which is empty")
            parts = [_beyond(x, axis, -before, 0, mode)] if before > 0 else []
            parts += [x, _beyond(x, axis, size, size + after, mode)] if after > 0 else [x]
            x = concat(parts, axis)
    return x


def _beyond(x: Tensor, axis: int, start: int, stop: int, mode: str) -> Tensor:
    size, places = x.shape[axis], evaluate(positions(stop - start)) + start
    if mode == "reflect" and size > 1:
        places = size - 1 - abs(places % (2 * size - 2) - (size - 1))
    return select(x, places % size if mode == "wrap" else places.clip(0, size - 1), axis)


def select(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, but a view where the indices are known and evenly spaced."""
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, got {indices.dtype}")
    if not is_known(indices):
        return take(x, indices, axis)
    spend(indices.size, is_known=True)
    indices, axis = evaluate(indices), check_axis(axis, x.ndim)
    if indices.size > 1 and (run := _as_slice(indices.ravel(), x.shape[axis])):
        part = sliced(x, {axis: run})
        part = expand(part, (*x.shape[:axis], indices.size, *x.shape[axis + 1 :]))
        return reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return take(x, indices, axis)


def _as_slice(places: Array, size: int) -> slice | None:
    """Equal places give a slice of one element."""
    first, last = int(places[0]), int(places[-1])
    step = int(places[1]) - first if len(places) > 1 else 0
    if not (0 <= first < size and 0 <= last < size) or (np.diff(places) != step).any():
        return None
    stop = last + (1 if step >= 0 else -1)
    return slice(first, stop if stop >= 0 else None, step or 1)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    if len(repeats) != x.ndim:
        raise ValueError(f"{x.shape} needs {x.ndim} repeats, got {len(repeats)}")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            x = expand(reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
            x = reshape(x, (*before, count * size, *after))
    return x


def running_sum(x: Tensor, axis: int) -> Tensor:
    """Each pass doubles the count of terms that an element holds."""
    if is_probing() and not is_known(x):
        return Value("reduce", "running", (x,), x.shape, x.dtype, (check_axis(axis, x.ndim),))
    for doubling in range(max(x.shape[check_axis(axis, x.ndim)] - 1, 0).bit_length()):
        x = apply("add", x, shifted(x, axis, 1 << doubling))
    return x


def shifted(x: Tensor, axis: int, count: int) -> Tensor:
    """Each element is `count` places later, after zeros."""
    return pad(x, [(count, -count) if k == axis % x.ndim else (0, 0) for k in range(x.ndim)])


def _checked(indices: Tensor, size: int) -> Tensor:
    """From 0 up. A `take` does the checking, as it also can while a plan runs."""
    return select(positions(size), indices, 0)


def take_at(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """x[coordinates], which index the first axes and broadcast against each other."""
    leading = x.shape[: len(coordinates)]
    if math.prod(leading) > MAX_EXACT_INTEGER and not all(map(is_known, coordinates)):
        raise ValueError(f"cannot index more than {MAX_EXACT_INTEGER} places, got {leading}")
    flat = reshape(x, (math.prod(leading), *x.shape[len(leading) :]))
    return select(flat, _flat_places(coordinates, leading), 0)


def _flat_places(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    places: Tensor = np.zeros((), np.int64)
    for own, size in zip(coordinates, sizes, strict=True):
        places = apply("multiply_add", places, size, _checked(own, size))
    return places


def _coordinates_along(indices: Tensor, axis: int) -> list[Tensor]:
    coordinates = [positions(size, k, indices.ndim) for k, size in enumerate(indices.shape)]
    coordinates[check_axis(axis, indices.ndim)] = indices
    return coordinates


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if indices.ndim != x.ndim:
        raise ValueError(f"indices for {x.shape} must have {x.ndim} axes, got {indices.shape}")
    return take_at(x, _coordinates_along(indices, axis))


def put_along(x: Tensor, indices: Tensor, updates: Tensor, axis: int, add: bool) -> Tensor:
    """The indices may come with the call."""
    if indices.ndim != x.ndim or indices.shape != updates.shape:
        raise ValueError(f"cannot put {updates.shape} at {indices.shape} into {x.shape}")
    if not updates.size:
        return x
    axis = check_axis(axis, x.ndim)
    if any(indices.shape[k] > x.shape[k] for k in range(x.ndim) if k != axis):
        raise ValueError(f"the indices {indices.shape} do not fit {x.shape}")
    if indices.shape[axis] > (MAX_COMPARED_TERMS if add else 1):
        places = reshape(_flat_places(_coordinates_along(indices, axis), x.shape), [updates.size])
        flat, new = reshape(x, [x.size]), reshape(updates, [updates.size])
        return reshape(_put_rows(flat, places, new, "add" if add else None), x.shape)
    # Each of a few indices is compared with every place, which keeps the other axes apart.
    x, indices, updates = (move_axis(tensor, axis, -1) for tensor in (x, indices, updates))
    (*outer, size), count = x.shape, indices.shape[-1]
    spare = [(0, n - m) for n, m in zip(outer, indices.shape, strict=False)]
    indices = pad(_checked(indices, size), [*spare, (0, 0)], -1)
    updates = pad(updates, [*spare, (0, 0)])
    is_here = apply("equal", reshape(indices, (*outer, 1, count)), positions(size, 0, 2))
    if not add:
        return move_axis(apply("where", reshape(is_here, x.shape), updates, x), -1, axis)
    terms = apply("where", is_here, reshape(updates, (*outer, 1, count)), 0)
    return move_axis(apply("add", x, reduce("sum", terms, [-1])), -1, axis)


def put_at(x: Tensor, indices: Tensor, updates: Tensor, function: str | None = None) -> Tensor:
    """A copy with x[*indices[k]] = updates[k], where k may run over several axes.

    With a map's `function`, each update is combined with what is there.
    """
    *outer, depth = indices.shape
    leading, inner, count = x.shape[:depth], x.shape[depth:], math.prod(outer)
    if not 0 < depth <= x.ndim or updates.shape != (*outer, *inner):
        raise ValueError(f"cannot put {updates.shape} at {indices.shape} into {x.shape}")
    if not updates.size:
        return x
    if not is_known(indices):
        columns = [reshape(sliced(indices, {-1: slice(k, k + 1)}), [count]) for k in range(depth)]
        flat, new = reshape(x, (math.prod(leading), *inner)), reshape(updates, (count, *inner))
        return reshape(_put_rows(flat, _flat_places(columns, leading), new, function), x.shape)
    spend(indices.size, is_known=True)
    rows = evaluate(indices).reshape(count, depth)
    if function:
        places, left = evaluate(_flat_places(list(rows.T), leading)), np.arange(count)
        # Each pass takes the first of the updates that are left for each place.
        while len(left):
            spend(len(left), is_known=True)
            firsts = np.unique(places[left], return_index=True)[1]
            own, left = left[firsts], np.delete(left, firsts)
            new = select(reshape(updates, (count, *inner)), own, 0)
            x = put_at(x, rows[own], apply(function, take_at(x, list(rows[own].T)), new))
        return x
    if box := _as_box(rows, leading):
        parts = [
            (
                reshape(updates, (*[cut.stop - cut.start for cut in box], *inner)),
                dict(enumerate(box)),
            )
        ]
        for axis, cut in enumerate(box):
            for side in (slice(0, cut.start), slice(cut.stop, leading[axis])):
                if side.start < side.stop:
                    cuts = dict(enumerate([*box[:axis], side]))
                    parts.append((sliced(x, cuts), cuts))
        return join(x.shape, parts)
    size = math.prod(leading)
    sources = evaluate(positions(size))
    sources[evaluate(_flat_places(list(rows.T), leading))] = np.arange(size, size + count)
    both = concat([reshape(x, (size, *inner)), reshape(updates, (count, *inner))], 0)
    return reshape(take(both, sources, 0), x.shape)


def _put_rows(x: Tensor, places: Tensor, updates: Tensor, function: str | None) -> Tensor:
    """At places that may come with the call, as a ring buffer's does."""
    if (size := x.shape[0]) + places.size > MAX_EXACT_INTEGER:
        raise ValueError(f"cannot index more than {MAX_EXACT_INTEGER} places, got {size}")
    if places.size > 1 and not function:
        # Each row comes from its last update, counted after the rows, or else from itself.
        latest = scatter(apply("add", positions(places.size), size), places, 0, size, adds=False)
        return take(concat([x, updates], 0), apply("maximum", latest, positions(size)), 0)
    if places.size > MAX_COMPARED_TERMS and function == "add":
        return apply("add", x, scatter(updates, places, 0, size))
    for k in range(places.size):
        place, new = (sliced(tensor, {0: slice(k, k + 1)}) for tensor in (places, updates))
        is_here = apply("equal", place, positions(size, 0, x.ndim))
        x = apply("where", is_here, apply(function, x, new) if function else new, x)
    return x


def _as_box(rows: Array, sizes: Sequence[int]) -> list[slice] | None:
    """The slices whose places these are, in order, if there are any."""
    starts, stops = rows[0].tolist(), [int(last) + 1 for last in rows[-1]]
    if not all(0 <= a < b <= n for a, b, n in zip(starts, stops, sizes, strict=True)):
        return None
    widths = [stop - start for start, stop in zip(starts, stops, strict=True)]
    if math.prod(widths) != len(rows):
        return None
    grid = rows.reshape(*widths, len(sizes))
    for axis, steps in enumerate(np.indices(widths, sparse=True)):
        if (grid[..., axis] != steps + starts[axis]).any():
            return None
    return [*map(slice, starts, stops)]


def reverse_sequences(x: Tensor, lengths: Tensor) -> Tensor:
    """The first `lengths` steps of each of (batch, time, …), backwards. The rest stay."""
    batch, steps, *_ = x.shape
    if lengths.shape != (batch,):
        raise ValueError(f"{x.shape} needs {batch} lengths, got shape {lengths.shape}")
    ends = reshape(checked_lengths(lengths, steps), (batch, 1))
    time = positions(steps)
    mirrored = apply("subtract", ends, apply("add", time, 1))
    return take_at(
        x, [positions(batch, 0, 2), apply("where", apply("less", time, ends), mirrored, time)]
    )


def checked_lengths(lengths: Tensor, steps: int) -> Tensor:
    """A negative one is sent out of range, as it would count from the end."""
    lengths = cast(lengths, np.int64)
    return _checked(apply("where", apply("less", lengths, 0), steps + 1, lengths), steps + 1)


ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def sample(x: Tensor, places: Array, axis: int, rounding: str | None) -> Tensor:
    """The elements at fractional places: the nearest, or without a rounding, a linear blend."""
    places = places.clip(0, x.shape[axis] - 1)
    if rounding:
        return select(x, ROUNDINGS[rounding](places).astype(np.int64), axis)
    below, above = (sample(x, places, axis, side) for side in ("floor", "ceil"))
    fractions = (places % 1).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return apply("multiply_add", apply("subtract", above, below), fractions, below)


def sample_at(x: Tensor, places: Sequence[Tensor], is_linear: bool) -> Tensor:
    """(batch, positions…, channels) at fractional places, which may come with the call.

    There is a tensor of (batch, any axes…) for each axis of positions. Outside, `x` is zero.
    """
    sizes = x.shape[1:-1]
    x = pad(x, [(0, 0), *[(1, 2)] * len(sizes), (0, 0)])
    # A place that is far out, or NaN, reads the padding.
    places = [
        apply("where", apply("less", -1, own), clamp(own, None, size), -1)
        for own, size in zip(places, sizes, strict=True)
    ]
    belows = [apply("floor" if is_linear else "round", own) for own in places]
    fractions = [
        reshape(apply("subtract", own, below), (*own.shape, 1))
        for own, below in zip(places, belows, strict=True)
    ]
    starts = [positions(x.shape[0], 0, places[0].ndim)]
    starts += [apply("add", cast(below, np.int64), 1) for below in belows]

    def blend(coordinates: list[Tensor], axis: int) -> Tensor:
        if not is_linear or axis == len(coordinates):
            return take_at(x, coordinates)
        moved = [apply("add", own, 1) if k == axis else own for k, own in enumerate(coordinates)]
        below, above = blend(coordinates, axis + 1), blend(moved, axis + 1)
        return apply("multiply_add", apply("subtract", above, below), fractions[axis - 1], below)

    return blend(starts, 1)
