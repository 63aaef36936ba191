"""Windows of time: each step of a result comes from a few steps of a value, which are its taps.

Convolutions, pools, padding, repeats and reshapes along time all find their taps in one way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._steps import ConvolutionJob, WindowJob
from .moves import reshape
from .steps import Flow, Kernel, Node, computed, like
from .values import Rows, Shape, Value
from .weights import Packing

# By what a window makes of its taps. "windows" puts them side by side.
NAMES = {
    "windows": "move windows",
    "mean": "reduce window-mean",
    "max": "reduce window-max",
    "weighted": "product depthwise",
    "filtered": "product filters",
}


class Taps(NamedTuple):
    """Tap k of window j is step (j · stride − before + k · dilation) // repeats.

    A tap outside its own sequence is absent: it counts as zero, and a pool leaves it out.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    # The steps of padding. Negative ones are cut off.
    before: int = 0
    after: int = 0
    # Whether each sequence instead gets what padding its last window needs, half of it in front.
    is_centred: bool = False
    repeats: int = 1
    # Whether a call is refused unless the windows take up all of its steps.
    is_exact: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_causal(self) -> bool:
        """Whether more steps only ever add windows, and change none."""
        return self.after == 0 and not ((self.is_centred and self.span > 1) or self.is_exact)

    def rows_after(self, rows: Rows) -> Rows:
        padding = self.span - 1 if self.is_centred else self.before + self.after
        return rows.repeated(self.repeats).windowed(padding - self.span + self.stride, self.stride)


def slide(
    x: Value,
    taps: Taps,
    rows: Rows,
    shape: Shape,
    kind: str = "windows",
    *,
    weights: Packing | None = None,
    mask: Value | None = None,
    flags: Value | None = None,
    history: Value | None = None,
    place: Value | None = None,
) -> Node:
    """Its results are the output, of this shape on the axis `rows`, and any next history.

    If the shape leaves less for a tap than x has, the steps of x are first cut into such parts.
    `history` has the span − 1 steps before the first. With a `mask`, x and y are compacted.
    """
    if x.dtype.kind != "f":
        raise ValueError(f"only floats can be taken along time in windows, got {x.dtype}")
    flow = Flow.ALL_STEPS
    if rows == x.rows and place is None:
        is_own_step = taps.span == taps.stride and taps.before == 0
        flow = Flow.FORWARD if history else Flow.SAME_STEP if is_own_step else flow
    rereads = (1, 2) if kind in ("windows", "mean") else (0, 1, 2, 3)
    job = ConvolutionJob if kind == "filtered" else WindowJob
    kernel = Kernel(
        job, (taps, kind), flow, weights, rereads, has_tape=job is ConvolutionJob,
        optional=(0, 1, 3), carries=((3, 1),) if history else (),
    )  # fmt: skip
    outlines = [(shape, x.dtype, rows), like(history) if history else None]
    operands = [x, mask, flags, history, place]
    return Node(NAMES[kind], kernel, operands, outlines, x.rows if rows < Rows.STEP else rows)


def tap_width(node: Node) -> int:
    """The numbers in one tap of a node of `slide`."""
    taps: Taps = node.kernel.settings[0]
    kind = node.kernel.settings[1]
    if kind == "filtered":
        return node.inputs[0].size
    return node.output.size // (taps.size if kind == "windows" else 1)


def is_causal_window(node: Node) -> bool:
    """Whether a stream can run it, given a history and a count of steps that calls do not keep."""
    if not issubclass(node.kernel.job, WindowJob) or node.kernel.flow != Flow.ALL_STEPS:
        return False
    roots = {computed(node.inputs[0]).rows.root, node.output.rows.root}
    return bool(node.kernel.settings[0].is_causal) and roots == {Rows.STEP}


def repeat(vector: Value, rows: Rows) -> Value:
    """The same at every step of this axis."""
    return slide(vector, Taps(stride=0), rows, vector.shape).output


def regrouping(x: Value, shape: Shape) -> Taps:
    """The taps that take the numbers of x, in order, to steps of this shape."""
    count = math.prod(shape) // math.gcd(x.size, math.prod(shape))
    return Taps(count, count)


def regroup(x: Value, rows: Rows, shape: Shape) -> Value:
    """The numbers of each sequence in order, as the steps of an axis that holds just as many."""
    if rows == x.rows:
        return computed(reshape(x, shape))
    return slide(x, regrouping(x, shape)._replace(is_exact=True), rows, shape).output


def on_one_axis(values: Sequence[Value]) -> list[Value]:
    """Sequences whose steps agree in number only in some calls. The other calls are refused.

    They take the lengths of an input if one of them has those, and a fixed count last of all.
    """
    axes = [x.rows for x in values if x.rows >= Rows.STEP]
    if not axes:
        return list(values)
    rows = min(axes, key=lambda axis: (axis.root == Rows.SEQUENCE, axis.rule is not None))
    return [regroup(x, rows, x.shape) if x.rows in axes else x for x in values]
