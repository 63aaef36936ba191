"""The primitives that compute: map, product, reduce and recur."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..cells.wiring import Cell
from ..checks import FLOAT32
from .moves import check_axis, expand, reshape, take, transpose
from .reference import folded
from .values import Rows, Tensor, Value, is_known

BOOL = np.dtype(np.bool_)
COMPARISONS = ("less", "less_equal", "equal")


def apply(function: str, *operands: Tensor | float) -> Tensor:
    """Map: one of `reference.FUNCTIONS` on each element, with broadcasting.

    The result, and any plain number, has the dtype of the first tensor that is not a condition.
    """
    dtype = FLOAT32
    for x in operands[function == "where" :]:
        if isinstance(x, Value | np.ndarray):
            dtype = x.dtype
            break
    inputs = tuple([x if isinstance(x, Value) else _as_array(x, dtype) for x in operands])
    shapes = {x.shape for x in inputs if x.shape} or {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return folded(Value("map", function, inputs, shape, BOOL if function in COMPARISONS else dtype))


def _as_array(x: Any, dtype: np.dtype[Any]) -> Any:
    return x if isinstance(x, np.ndarray) else np.asarray(x, dtype)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """Floats become integers by truncation. Between two kinds of float, nothing is rounded."""
    dtype = np.dtype(dtype)
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return apply("equal", apply("equal", x, 0), False)
    if x.dtype.kind == "f" and dtype.kind != "f":
        x = apply("trunc", x)
    return folded(Value("move", "reshape", (x,), x.shape, dtype))


def product(left: Tensor, right: Tensor) -> Tensor:
    """(rows…, groups, depth…) times (groups, depth…, columns) gives (rows…, groups, columns).

    A convolution's left side is `windows` of its input, with the taps among the axes of depth.
    """
    inner = right.shape[:-1]
    if not inner or left.shape[-len(inner) :] != inner:
        raise ValueError(f"cannot multiply {left.shape} by {right.shape}")
    shape = (*left.shape[: -len(inner)], inner[0], right.shape[-1])
    if 0 in inner:
        return expand(np.zeros((), left.dtype), shape)
    return folded(Value("product", "matrix", (left, right), shape, left.dtype))


def reduce(kind: str, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    """The "sum" or the "max" over these axes. A maximum with a NaN in it is NaN."""
    gone = sorted({check_axis(axis, x.ndim) for axis in axes})
    shape = tuple([size for axis, size in enumerate(x.shape) if axis not in gone])
    terms = math.prod([x.shape[axis] for axis in gone])
    if terms == 0:
        x = expand(np.asarray(0 if kind == "sum" else lowest(x.dtype), x.dtype), shape)
    elif terms > 1:
        x = folded(Value("reduce", kind, (x,), shape, x.dtype, tuple(gone)))
    kept = iter(shape)
    full = [1 if axis in gone else next(kept) for axis in range(len(shape) + len(gone))]
    return reshape(x, full if keepdims else shape)


def scatter(x: Tensor, indices: Tensor, axis: int, size: int, adds: bool = True) -> Tensor:
    """The way back from `take`: each of `size` places gets the sum of what was taken from it.

    Without `adds` it gets only the last of that, and has no gradient.
    """
    if x.shape[axis : axis + indices.ndim] != indices.shape:
        raise ValueError(f"{x.shape} was not taken along axis {axis} by indices of {indices.shape}")
    shape = (*x.shape[:axis], size, *x.shape[axis + indices.ndim :])
    kind = "scatter" if adds else "scatter_last"
    return folded(Value("reduce", kind, (x, indices), shape, x.dtype, (axis,)))


def lowest(dtype: np.dtype[Any]) -> float:
    return -math.inf if dtype.kind == "f" else 0 if dtype == BOOL else np.iinfo(dtype).min


def recur(
    cell: Cell,
    x: Tensor,
    weights: Sequence[Mapping[str, Tensor]],
    reverse: Sequence[bool],
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """A cell over (batch, time, features): its outputs, and its final states.

    `weights`, which must be known, and `reverse` have an entry for each direction. A state is
    (directions, batch, units), and the output has the directions side by side. Past a sequence's
    entry in `lengths`, the output is zero and the state stays.
    """
    if x.ndim != 3:
        raise ValueError(f"a cell takes (batch, time, features), got {x.shape}")
    batch, steps, features = x.shape
    shapes = cell.shapes(features)
    given = [own[name] for own in weights for name in shapes]
    given += [*states, *([] if lengths is None else [lengths])]
    wanted = [*shapes.values()] * len(reverse)
    wanted += [(len(reverse), batch, units) for units in cell.state_sizes]
    wanted += [] if lengths is None else [(batch,)]
    if (found := [tensor.shape for tensor in given]) != wanted:
        raise ValueError(
            f"on {x.shape}, a cell's weights, states and lengths must have the shapes {wanted}, "
            f"got {found}"
        )
    shape = (batch, steps, len(reverse) * cell.state_sizes[0])
    if not batch * steps:
        return np.zeros(shape, x.dtype), list(states)
    tokens = 0
    if (looked_up := _table_and_ids(x, cell)) is not None:
        table, x = looked_up
        tokens, place = table.shape[0], list(shapes).index("weight_ih")
        for way, own in enumerate(weights):
            given[way * len(shapes) + place] = _sums_of_tokens(table, own, cell)
    settings = cell, tuple(reverse), tokens
    y = Value("recur", cell.kind, (x, *given), shape, x.dtype, settings, Rows.SEQUENCE)
    return y, [Value("recur", "state", (y,), h.shape, x.dtype, (k,)) for k, h in enumerate(states)]


def _table_and_ids(x: Tensor, cell: Cell) -> tuple[Tensor, Tensor] | None:
    """If `x` is rows of a small known table: that, and their checked indices in place of `x`."""
    moves = []
    while isinstance(x, Value) and x.primitive == "move" and x.kind != "take":
        keeps_rows = x.kind == "reshape" or (x.kind == "transpose" and x.settings[-1] == x.ndim - 1)
        if not keeps_rows or x.shape[-1:] != x.inputs[0].shape[-1:]:
            return None
        moves.append(x)
        x = x.inputs[0]
    if not isinstance(x, Value) or (x.primitive, x.settings) != ("move", (0,)):
        return None
    table, indices = x.inputs
    if table.ndim != 2 or not table.size or not is_known(table) or is_known(indices):
        return None
    if not cell.folds(table.shape[0], x.dtype):
        return None
    ids = take(np.arange(table.shape[0], dtype=FLOAT32)[:, None], indices, 0)
    for move in reversed(moves):
        is_reshaped = move.kind == "reshape"
        ids = reshape(ids, (*move.shape[:-1], 1)) if is_reshaped else transpose(ids, move.settings)
    return table, ids


def _sums_of_tokens(table: Tensor, weights: Mapping[str, Tensor], cell: Cell) -> Tensor:
    """The input's product for each row of the table, which the time loop then looks up."""
    matrix = transpose(weights["weight_ih"], [1, 0])
    sums = product(reshape(table, (-1, 1, table.shape[1])), reshape(matrix, (1, *matrix.shape)))
    if cell.biases_input:
        sums = apply("add", sums, weights["bias"])
    return transpose(reshape(sums, (table.shape[0], -1)), [1, 0])
