"""The Keras layers that no one layer of ours computes, written out on symbols."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..checks import Array, check_count
from ..conversion import Unsupported
from ..layers import Reshape
from ..symbols.symbol import Symbol
from .graph import Part
from .layers import single, window_of
from .operations import normalized
from .time_axes import in_either_form, timed, untimed

MERGES: dict[str, Callable[[Symbol, Symbol], Symbol]] = {
    "Add": operator.add,
    "Average": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
}
# Keras's guard against a division by zero.
EPSILON = 1e-7
# A few numbers in a file must not ask for a larger table of zeros or of places.
MAX_LISTED = 1 << 20


class Tensor(NamedTuple):
    """A Keras tensor. Its `mask`, (batch, time), is 1 at the live steps."""

    symbol: Symbol
    mask: Symbol | None = None
    # Whether a mask came as far as a layer that Keras's version may or may not pass it on from.
    has_lost_mask: bool = False
    # The vector that it has at every step, if it comes from a RepeatVector.
    vector: Symbol | None = None


def merged(part: Part, given: Sequence[Tensor], release: tuple[int, ...]) -> Tensor:
    """The result of a merging layer, whose treatment of masks changed in Keras 3.5 or 3.6."""
    masks = [x.mask for x in given if x.mask is not None]
    if masks and (3, 5) <= release < (3, 7):
        raise Unsupported("how this version of Keras merges masks is unknown")
    is_recent, is_joined = release >= (3, 7), part.kind == "Concatenate"
    axis = part.config.get("axis", -1) % given[0].symbol.ndim
    if masks and is_joined and axis != given[0].symbol.ndim - 1:
        raise Unsupported("it must join along the last axis, as it gets a mask")
    mask = None
    if masks and not (is_recent and len(masks) < len(given)):
        distinct = dict.fromkeys(masks)
        mask = functools.reduce(ops.maximum if is_recent else ops.minimum, distinct)

    # A repeated vector need not be laid out in time, and then fits any count of steps.
    has_steps = any(
        x.vector is None and x.symbol._has_time and x.symbol.shape[1] != 1 for x in given
    )
    spreads = has_steps and not (is_joined and axis == 1)
    xs = [x.vector[:, None] if spreads and x.vector is not None else x.symbol for x in given]
    if is_joined:
        return Tensor(in_either_form(ops.concatenate, xs, axis), mask)
    ndim = max(x.ndim for x in xs)
    xs = [functools.reduce(_with_second_axis, range(ndim - x.ndim), x) for x in xs]
    if masks and is_recent and part.kind in ("Multiply", "Maximum", "Minimum"):
        return Tensor(_skipping_masked(part.kind, xs, [x.mask for x in given], mask), mask)
    y = functools.reduce(functools.partial(in_either_form, MERGES[part.kind]), xs)
    return Tensor(y / len(xs) if part.kind == "Average" else y, mask)


def _with_second_axis(x: Symbol, _: int) -> Symbol:
    y: Symbol = in_either_form(ops.expand_dims, x, 1)
    return y


def _skipping_masked(
    kind: str, xs: list[Symbol], masks: list[Symbol | None], union: Symbol | None
) -> Symbol:
    xs = [timed(x) if x.shape[1] != 1 else x for x in xs]
    if kind == "Multiply":
        factors = [x if m is None else masked(x, m, 1) for x, m in zip(xs, masks, strict=True)]
        product = functools.reduce(operator.mul, factors)
        return product if union is None else masked(product, union)
    y, seen = xs[0], masks[0]
    for x, mask in zip(xs[1:], masks[1:], strict=True):
        x = x if mask is None else masked(x, mask, y)
        y = MERGES[kind](y if seen is None else masked(y, seen, x), x)
        seen = None if mask is None or seen is None else ops.maximum(seen, mask)
    return y


def masked(x: Symbol, mask: Symbol, otherwise: Any = 0) -> Symbol:
    return ops.where(ops.reshape(mask, [1] * len(x._step)), x, otherwise)


def dot(part: Part, a: Symbol, b: Symbol) -> Symbol:
    axes = part.config["axes"]
    first, second = axes if isinstance(axes, list | tuple) else (axes, axes)
    first, second = first % a.ndim, second % b.ndim
    if part.config.get("normalize"):
        a, b = in_either_form(normalized, a, first), in_either_form(normalized, b, second)
    if max(a.ndim, b.ndim) > 3:
        raise Unsupported("its inputs must have two or three axes")
    if a.ndim == b.ndim == 3:
        a, b = untimed(a), untimed(b)
        a, b = (
            ops.transpose(x, (0, 2, 1)) if swaps else x
            for x, swaps in ((a, first == 1), (b, second == 2))
        )
        return a @ b
    if a.ndim < b.ndim:
        a, b, first = b, a, second
    if a.ndim == 3:
        b = in_either_form(ops.expand_dims, b, 3 - first)
    y: Symbol = in_either_form(ops.sum, in_either_form(operator.mul, a, b), first, a.ndim == 2)
    return y


def rectified(part: Part, x: Symbol) -> Symbol:
    """A ReLU with a threshold or a cap."""
    config = part.config
    threshold, slope = config.get("threshold") or 0, config.get("negative_slope") or 0
    y = (
        ops.where(x > threshold, x, slope * (x - threshold))
        if threshold
        else ops.leaky_relu(x, slope)
    )
    return ops.clip(y, None, config.get("max_value"))


def standardized(part: Part, x: Symbol, mean: Array, variance: Array) -> Symbol:
    """A Normalization, whose statistics are not trained."""
    axis = part.config["axis"]
    axes = sorted(own % x.ndim for own in np.ravel([] if axis is None else axis).astype(int))
    shape = [size if own in axes else 1 for own, size in enumerate(x.shape)]
    mean, deviation = (
        own.reshape(()) if own.size == 1 else own.reshape([size or 0 for size in shape])
        for own in (mean, np.maximum(np.sqrt(variance), EPSILON))
    )
    is_inverse = part.config.get("invert")
    y: Symbol = in_either_form(
        lambda own: own * deviation + mean if is_inverse else (own - mean) / deviation, x
    )
    return y


def transposed_padding(part: Part, taps: int) -> tuple[int, int]:
    """Of the plain convolution that a transposed one is, on steps with zeros after each."""
    window = window_of(part.config)
    if part.config.get("output_padding") is not None:
        raise Unsupported("its output_padding must not be set")
    span, stride = (taps - 1) * window["dilation"] + 1, window["stride"]
    if window["padding"] == "valid":
        return span - 1, max(span - stride, 0)
    before = span - 1 - max(span - stride, 0) // 2
    return before, span - 1 - before


def with_zeros_between(x: Symbol, stride: int) -> Symbol:
    if stride == 1:
        return x
    zeros = np.zeros(
        check_count("its stride times its inputs", (stride - 1) * x._step[0], 1, MAX_LISTED)
    )
    y: Symbol = Reshape((-1, x._step[0]))(ops.concatenate([x, zeros]))
    return y


def taps_within_step(part: Part, x: Symbol, size: int) -> tuple[Symbol, Array]:
    """Windows along the last axis but one, as (..., windows, taps, features), within each step.

    A tap in the padding has the nearest entry. The array, (windows, taps, 1), is 0 there.
    """
    window, length = window_of(part.config), x._step[-2]
    stride, span = window["stride"], (size - 1) * window["dilation"] + 1
    count = (length - (span if window["padding"] == "valid" else 1)) // stride + 1
    total = max((count - 1) * stride + span - length, 0)
    before = {"valid": 0, "same": total // 2, "causal": span - 1}[window["padding"]]
    check_count("its taps in all", count * size, 1, MAX_LISTED)
    places = np.arange(count)[:, None] * stride + np.arange(0, span, window["dilation"]) - before
    taken = x[..., places.clip(0, length - 1).ravel(), :]
    is_inside = (places >= 0) & (places < length)
    return ops.reshape(taken, [*x._step[:-2], count, size, -1]), is_inside[..., None] * 1.0


def pooled_within_step(part: Part, x: Symbol) -> Symbol:
    if part.kind.startswith("Global"):
        reduce = ops.max if "Max" in part.kind else ops.mean
        return reduce(x, -2, bool(part.config.get("keepdims")))
    taps, inside = taps_within_step(part, x, single(part.config["pool_size"]))
    if part.kind == "MaxPooling1D":
        return ops.max(taps, -2)
    return ops.sum(taps * (inside / inside.sum(1, keepdims=True)), -2)
