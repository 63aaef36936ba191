"""Reductions, rankings and norms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal

from ...graph import indexing, moves, ranking, reductions
from ...graph.convolutions import per_channel
from ...graph.moves import check_axis, reshape, sliced
from ...graph.primitives import apply, reduce
from ...graph.reductions import affine, standardize
from ...graph.values import Memo, Tensor
from ..nodes import Flag, Ints
from .shapes import squeeze
from .table import add_operators, operator


def _reduction(
    function: Callable[[Tensor, Sequence[int], bool], Tensor],
    x: Tensor,
    axes: Ints = (),
    *,
    keepdims: Flag = 1,
    noop_with_empty_axes: Flag = 0,
) -> Tensor:
    return function(x, axes if axes or noop_with_empty_axes else range(x.ndim), bool(keepdims))


def _product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Each pass multiplies one half of an axis by the other."""
    for axis in (axes := sorted({check_axis(axis, x.ndim) for axis in axes})):
        while (size := x.shape[axis]) != 1:
            spare = size % 2 if size else 2
            x = moves.pad(x, [(0, spare * (k == axis)) for k in range(x.ndim)], 1)
            x = apply("multiply", *[sliced(x, {axis: slice(k, None, 2)}) for k in (0, 1)])
    return x if keepdims or not axes else squeeze(x, axes)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": functools.partial(reduce, "sum"),
    "Max": functools.partial(reduce, "max"),
    "Min": reductions.minimum,
    "Mean": reductions.mean,
    "Prod": _product,
    "SumSquare": reductions.sum_of_squares,
    "L1": lambda x, *how: reduce("sum", apply("abs", x), *how),
    "L2": lambda *given: apply("sqrt", reductions.sum_of_squares(*given)),
    "LogSum": lambda *given: apply("log", reduce("sum", *given)),
    "LogSumExp": reductions.log_sum_exp,
}
add_operators(**{f"Reduce{k}": functools.partial(_reduction, f) for k, f in _REDUCTIONS.items()})


def _arg_extreme(
    largest: bool, x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Tensor:
    return reductions.arg_extreme(x, axis, largest, bool(select_last_index), bool(keepdims))


add_operators(
    ArgMax=functools.partial(_arg_extreme, True), ArgMin=functools.partial(_arg_extreme, False)
)


@operator("TopK")
def _top(
    x: Tensor, k: Ints, *, axis: int = -1, largest: Flag = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    (count,) = k
    return ranking.top(x, count, axis, bool(largest))


@operator("CumSum")
def _cumulative_sum(x: Tensor, axis: Ints, *, exclusive: Flag = 0, reverse: Flag = 0) -> Tensor:
    (along,) = axis
    flip = {along: slice(None, None, -1 if reverse else 1)}
    x = sliced(x, flip)
    x = indexing.shifted(x, along, 1) if exclusive and x.size else x
    return sliced(indexing.running_sum(x, along), flip)


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
    memo: Memo,
) -> Tensor:
    def fold() -> tuple[Tensor, Tensor]:
        factor = apply("divide", scale, apply("sqrt", apply("add", variance, epsilon)))
        return factor, apply("subtract", bias, apply("multiply", mean, factor))

    factor, offset = memo.made((scale, bias, mean, variance), fold)
    return affine(x, per_channel(factor, x.ndim), per_channel(offset, x.ndim))


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Tensor:
    batch, channels, *rest = x.shape
    grouped = reshape(x, (batch, num_groups, channels // num_groups, *rest))
    y = standardize(grouped, range(2, grouped.ndim), epsilon)[0]
    # Before opset 21 they had an entry for each group, and since then for each channel.
    scale, bias = (reshape(own, (num_groups, -1, *[1] * len(rest))) for own in (scale, bias))
    return reshape(affine(y, scale, bias), x.shape)


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _group_norm(x, scale, bias, epsilon=epsilon, num_groups=x.shape[1])


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y, *moments = standardize(x, range(check_axis(axis, x.ndim), x.ndim), epsilon)
    return affine(y, scale, bias), *moments


@operator("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    inverse = reductions.inverse_rms(x, range(check_axis(axis, x.ndim), x.ndim), epsilon)
    return affine(apply("multiply", x, inverse), scale, None)


@operator("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = _REDUCTIONS[f"L{p}"](x, [axis], True)
    return apply("divide", x, apply("where", apply("equal", norm, 0), 1, norm))
