"""Convolutions and pools over (batch, channels, positions…), composed from windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .moves import expand, join, move_axis, pad, reshape, sliced, transpose, windows
from .primitives import apply, product, reduce
from .probing import is_probing
from .values import Memo, Tensor, spend
from .winograd import TAPS, TILE, filtered, may_take_tiles, pays

# Beyond this, the phases of a transposed convolution are the columns of one product.
MAX_PHASES, MAX_NARROW_COLUMNS = 4, 16


class Window(NamedTuple):
    """How a kernel moves along one axis. `before` and `after` are padding, or cuts if negative."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int) -> int:
        """How many windows fit an axis of this length."""
        room = self.before + length + self.after - self.span
        if room < 0:
            raise ValueError(
                f"a window that spans {self.span} does not fit an axis of {length} with "
                f"{self.before + self.after} of padding"
            )
        return room // self.stride + 1

    def ending(self, length: int, places: int) -> Window:
        """With just the padding after the end that this many windows need."""
        return self._replace(after=(places - 1) * self.stride + self.span - length - self.before)


def _patches(x: Tensor, kernel: Sequence[Window], fill: float = 0) -> Tensor:
    """(batch, channels, positions…, taps…)"""
    if any(window.before or window.after for window in kernel):
        x = pad(x, [(0, 0), (0, 0), *[(w.before, w.after) for w in kernel]], fill)
    for axis, window in enumerate(kernel, 2):
        x = windows(x, axis, window.size, window.stride, window.dilation)
    return x


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    kernel: Sequence[Window],
    groups: int = 1,
    memo: Memo | None = None,
) -> Tensor:
    """`weights` is (outputs, channels in a group, taps…)."""
    outputs, channels, *_ = weights.shape
    if groups < 1 or x.shape[1] != groups * channels or outputs % groups:
        raise ValueError(f"cannot convolve {x.shape} with {weights.shape} in {groups} groups")
    cuts, used = {}, []
    for axis, (window, length) in enumerate(zip(kernel, x.shape[2:], strict=True), 2):
        # Taps that only ever meet padding are dropped.
        count, (size, stride, dilation, before, _) = window.places(length), window
        first = max(0, -(((count - 1) * stride - before) // dilation))
        stop = min(size, (length - 1 + before) // dilation + 1)
        if 0 < stop - first < size and not is_probing():
            cuts[axis] = slice(first, stop)
            window = Window(stop - first, stride, dilation, before - first * dilation)
        used.append(window.ending(length, count))
    if groups == 1 and may_take_tiles(x, weights):
        places = [window.places(n) for window, n in zip(used, x.shape[2:], strict=True)]
        shape, positions = (outputs, channels, *[w.size for w in used]), math.prod(places)
        for axis, window in reversed(list(enumerate(used, 2))):
            is_plain = (window.size, window.stride, window.dilation) == (TAPS, 1, 1)
            # A window of padding alone would get the rounding of the inputs beside it.
            is_plain &= max(window.before, window.after) < TAPS
            if is_plain and pays(shape, places[axis - 2], x.shape[0] * positions):
                return _by_winograd(x, sliced(weights, cuts), bias, used, axis)

    def arranged() -> tuple[Tensor, Tensor | None]:
        own, grouped = sliced(weights, cuts), (groups, outputs // groups)
        right = move_axis(reshape(own, (*grouped, *own.shape[1:])), 1, -1)
        return right, None if bias is None else reshape(bias, grouped)

    right, offsets = memo.made((weights, bias), arranged, cuts) if memo else arranged()
    left = move_axis(_patches(x, used), 1, x.ndim - 1)
    rows = left.shape[: x.ndim - 1]
    y = product(reshape(left, (*rows, *right.shape[:-1])), right)
    if offsets is not None:
        y = apply("add", y, offsets)
    return move_axis(reshape(y, (*rows, outputs)), -1, 1)


def _by_winograd(
    x: Tensor, weights: Tensor, bias: Tensor | None, kernel: Sequence[Window], axis: int
) -> Tensor:
    padding = [(0, 0), (0, 0), *[(window.before, window.after) for window in kernel]]
    others = [window._replace(before=0, after=0) for window in kernel]
    others[axis - 2] = Window(1)
    offsets = None
    if bias is not None:
        # Every output takes in the product at the point 1 just once.
        offsets = reshape(pad(reshape(bias, (1, -1)), [(1, TILE - 2), (0, 0)]), [-1])
    return filtered(x, weights, padding, axis, lambda x, w: convolve(x, w, offsets, others, TILE))


def convolve_transposed(
    x: Tensor, weights: Tensor, bias: Tensor | None, kernel: Sequence[Window], groups: int = 1
) -> Tensor:
    """`weights` is (channels, outputs in a group, taps…). Padding is cut from the output.

    The outputs at each phase of the stride are a plain convolution with some of the taps.
    """
    channels, columns, *taps = weights.shape
    if groups < 1 or x.shape[1] != channels or channels % groups:
        raise ValueError(f"cannot convolve {x.shape} with {weights.shape} in {groups} groups")
    weights = move_axis(reshape(weights, (groups, channels // groups, columns, *taps)), 2, 1)
    weights = reshape(weights, (groups * columns, channels // groups, *taps))
    lengths = [
        (n - 1) * w.stride + w.span - w.before - w.after
        for w, n in zip(kernel, x.shape[2:], strict=True)
    ]
    if min(lengths) < 1:
        raise ValueError(f"the padding leaves nothing of {x.shape}")
    shape, phases = (x.shape[0], groups * columns, *lengths), math.prod([w.stride for w in kernel])
    # As columns, the phases share their inputs, but short ones get taps of zero.
    is_even = groups == 1 and all(window.size % window.stride == 0 for window in kernel)
    is_narrow = groups == 1 and columns * phases <= MAX_NARROW_COLUMNS
    if (phases > MAX_PHASES or is_even or is_narrow) and all(
        window.dilation == 1 for window in kernel
    ):
        return _phases_as_columns(x, weights, bias, kernel, groups, lengths)
    spend(0, False, phases + sum(window.stride for window in kernel))
    each_axis = [
        [_phase(window, phase, n, length) for phase in range(min(window.stride, length))]
        for window, n, length in zip(kernel, x.shape[2:], lengths, strict=True)
    ]
    parts = []
    for phase in itertools.product(*each_axis):
        outputs, own_taps, own_kernel = zip(*phase, strict=True)
        if all(window.size for window in own_kernel):
            own = sliced(weights, dict(enumerate(own_taps, 2)))
            part = convolve(x, own, bias, own_kernel, groups)
        else:
            part = np.zeros((), x.dtype) if bias is None else per_channel(bias, x.ndim)
        parts.append((part, dict(enumerate(outputs, 2))))
    return join(shape, parts)


def _phase(window: Window, phase: int, inputs: int, outputs: int) -> tuple[slice, slice, Window]:
    """Which outputs a phase has, the taps that reach them from last to first, and their window."""
    size, stride, dilation, before, _ = window
    common, own = math.gcd(stride, dilation), slice(phase, None, stride)
    if (before + phase) % common:
        return own, slice(0), Window(0)
    step = stride // common
    first = (before + phase) // common * pow(dilation // common, -1, step) % step
    if not (taps := range(first, size, step)):
        return own, slice(0), Window(0)
    reach = (taps[-1] * dilation - before - phase) // stride
    window = Window(len(taps), 1, dilation // common, reach)
    return own, slice(taps[-1], None, -step), window.ending(inputs, len(range(outputs)[own]))


def _phases_as_columns(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    kernel: Sequence[Window],
    groups: int,
    lengths: Sequence[int],
) -> Tensor:
    (outputs, channels, *_), axes = weights.shape, range(len(kernel))
    strides, taps = [w.stride for w in kernel], [-(-w.size // w.stride) for w in kernel]
    weights = pad(weights, [(0, 0), (0, 0), *[(0, -w.size % w.stride) for w in kernel]])
    split = itertools.chain(*zip(taps, strides, strict=True))
    weights = reshape(weights, (groups, -1, channels, *split))
    # With the phases before a group's outputs, the result has each position's channels together.
    order = [0, *[4 + 2 * k for k in axes], 1, 2, *[3 + 2 * k for k in axes]]
    weights = transpose(weights, order)
    weights = reshape(weights, (outputs * math.prod(strides), channels, *taps))
    weights = sliced(weights, {2 + k: slice(None, None, -1) for k in axes})
    if bias is not None:
        bias = expand(
            reshape(bias, (groups, 1, -1)), (groups, math.prod(strides), outputs // groups)
        )
    firsts = [w.before // w.stride for w in kernel]
    stops = [-(-(w.before + n) // w.stride) for w, n in zip(kernel, lengths, strict=True)]
    own = [
        Window(size, before=size - 1 - first).ending(n, stop - first)
        for size, first, stop, n in zip(taps, firsts, stops, x.shape[2:], strict=True)
    ]
    y = convolve(x, weights, bias, own, groups)
    batch, _, *counts = y.shape
    y = move_axis(
        reshape(y, (batch, groups, *strides, outputs // groups, *counts)), 2 + len(axes), 2
    )
    y = transpose(y, [0, 1, 2, *[axis for k in axes for axis in (3 + len(axes) + k, 3 + k)]])
    y = reshape(y, (batch, outputs, *[n * s for n, s in zip(counts, strides, strict=True)]))
    starts = [w.before % w.stride for w in kernel]
    return sliced(y, {2 + k: slice(starts[k], starts[k] + lengths[k]) for k in axes})


def overlap_add(x: Tensor, window: Window, length: int) -> Tensor:
    """Sum windows of (…, places, taps) into (…, length), each where it would be read from."""
    *outer, places, taps = x.shape
    if (places, taps) != (window.places(length), window.size):
        raise ValueError(f"{places} windows of {taps} do not suit an axis of {length}")
    kept = [(0, 0)] * len(outer)
    x = pad(reshape(x, (*x.shape, 1)), [*kept, (0, 0), (0, 0), (0, window.dilation - 1)])
    x = reshape(x, (*outer, places, taps * window.dilation))
    # Pieces one stride long, at the same offset in each window, do not overlap.
    pieces = -(-window.span // window.stride)
    x = pad(x, [*kept, (0, 0), (0, pieces * window.stride - x.shape[-1])])

    def placed(start: int) -> Tensor:
        piece = sliced(x, {-1: slice(start, start + window.stride)})
        before, size = start - window.before, places * window.stride
        return pad(reshape(piece, (*outer, size)), [*kept, (before, length - size - before)])

    y = placed(0)
    for piece in range(1, pieces):
        y = apply("add", y, placed(piece * window.stride))
    return y


def per_channel(x: Tensor, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along the second of `ndim` axes."""
    return reshape(x, (x.size, *[1] * (ndim - 2)))


def pool(kind: str, x: Tensor, kernel: Sequence[Window]) -> Tensor:
    """The "sum" or the "max" of each window. Padding counts for nothing."""
    if kind == "max" and x.dtype.kind != "f":
        raise ValueError(f"a pool takes floats, got {x.dtype}")
    patches = _patches(x, kernel, 0 if kind == "sum" else -math.inf)
    return reduce(kind, patches, range(x.ndim, patches.ndim))


def average_pool(
    x: Tensor, kernel: Sequence[Window], counted: Sequence[tuple[int, int]] | None = None
) -> Tensor:
    """`counted` is the padding on each axis that counts towards a window's size."""
    y, sizes = pool("sum", x, kernel), 1
    for axis, window in enumerate(kernel, 2):
        before, after = counted[axis - 2] if counted else (0, 0)
        if window.before <= before and window.after <= after:
            sizes *= window.size
            continue
        spend(y.shape[axis], is_known=True)
        starts = np.arange(y.shape[axis]) * window.stride - window.before
        first, stop = (
            np.clip(-((starts - end) // window.dilation), 0, window.size)
            for end in (-before, x.shape[axis] + after)
        )
        counts = np.maximum(stop - first, 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
        y = apply("multiply", y, (1 / counts).astype(x.dtype))
    return y if sizes == 1 else apply("multiply", y, 1 / sizes)
