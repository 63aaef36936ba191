"""Means, norms, softmax and extremes, composed from reductions and maps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .activations import scaled
from .moves import check_axis, reshape
from .primitives import apply, reduce
from .values import Tensor, spend


def mean(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    terms = math.prod([x.shape[axis] for axis in {check_axis(axis, x.ndim) for axis in axes}])
    total = reduce("sum", x, axes, keepdims)
    if x.dtype.kind != "f":
        return apply("trunc", apply("divide", total, terms))
    return scaled(total, 1 / terms if terms else math.nan)


def minimum(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    return inverted(reduce("max", inverted(x), axes, keepdims))


def inverted(x: Tensor) -> Tensor:
    """The smallest element becomes the largest. Done twice, it changes nothing."""
    if x.dtype.kind == "b":
        return apply("equal", x, False)
    return apply("subtract", np.iinfo(x.dtype).max if x.dtype.kind == "u" else 0, x)


def sum_of_squares(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    return reduce("sum", apply("multiply", x, x), axes, keepdims)


def log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    largest = reduce("max", x, axes, True)
    largest = apply("where", apply("less", apply("abs", largest), math.inf), largest, 0)
    total = reduce("sum", apply("exp", apply("subtract", x, largest)), axes, keepdims)
    return apply("add", apply("log", total), reshape(largest, total.shape))


def softmax(x: Tensor, axes: Sequence[int], log: bool = False) -> Tensor:
    shifted = apply("subtract", x, reduce("max", x, axes, True))
    powers = apply("exp", shifted)
    total = reduce("sum", powers, axes, True)
    if log:
        return apply("subtract", shifted, apply("log", total))
    return apply("multiply", powers, apply("divide", 1, total))


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    squares = mean(apply("multiply", x, x), axes, True)
    return apply("divide", 1, apply("sqrt", apply("add", squares, epsilon)))


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1; its mean; and one over its standard deviation."""
    center = mean(x, axes, True)
    centered = apply("subtract", x, center)
    inverse = inverse_rms(centered, axes, epsilon)
    return apply("multiply", centered, inverse), center, inverse


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return apply("multiply", x, scale) if bias is None else apply("multiply_add", x, scale, bias)


def positions(count: int, axis: int = 0, ndim: int = 1) -> Tensor:
    """0, 1, 2, … along one of `ndim` axes."""
    spend(count, is_known=True)
    return np.arange(count, dtype=np.int64).reshape(-1, *[1] * (ndim - 1 - check_axis(axis, ndim)))


def arg_extreme(x: Tensor, axis: int, largest: bool, last: bool, keepdims: bool) -> Tensor:
    """Where the largest or the smallest element is. `last` says which of several equal ones."""
    count = x.shape[check_axis(axis, x.ndim)]
    if not count:
        raise ValueError(f"axis {axis} of {x.shape} is empty")
    x = x if largest else inverted(x)
    places = positions(count, axis, x.ndim)
    scores = places if last else apply("subtract", count - 1, places)
    is_less = apply("less", x, reduce("max", x, [axis], True))
    best = reduce("max", apply("where", is_less, 0, scores), [axis], keepdims)
    return best if last else apply("subtract", count - 1, best)
