"""The rules for windows of time: convolutions, pools, padding, repeats and reshapes."""

from __future__ import annotations

import math

import numpy as np

from ...checks import FLOAT32
from ...graph.filters import WindowMatrix
from ...graph.resampling import Taps, tap_width
from ...graph.steps import Node
from ...graph.values import Rows, Value
from ...layers import Conv1D
from .axes import TimeAxis
from .translation import Translation
from .values import reduced


class Windows:
    """What a node of `resampling.slide` takes its taps from: its steps, after any history."""

    def __init__(self, graph: Translation, node: Node) -> None:
        op, (x, mask, _, history, _), y = graph.op, node.operands, node.output
        assert x is not None
        self.op, self.target = op, graph.axis(y.rows).compacted(graph.mask(mask))
        self.taps: Taps = node.kernel.settings[0]
        self.axis = graph.axis(x.rows).compacted(graph.mask(mask))
        self.x = graph.read(x) if x.rows >= Rows.STEP else op.unsqueezed(graph.read(x), 0)
        self.ndim = x.ndim
        width = tap_width(node)
        parts = x.size // width
        if parts > 1 or (node.kind == "depthwise" and x.ndim > 1):
            rows = op("Transpose", op("Reshape", self.x, [0, 0, parts, width]), perm=[0, 2, 1, 3])
            self.x = op("Reshape", rows, op("Concat", [-1], graph.batch, [width], axis=0))
            self.axis, self.ndim = self.axis.derived(scale=parts), 1
        if history:
            past = op("Transpose", graph.read(history), perm=[1, 0, 2])
            self.x = op.joined([past, self.x], 0)
            self.axis = self.axis.derived(offset=self.taps.before)
            self.taps = self.taps._replace(before=0)

    def next_history(self) -> str:
        last = self.op("Add", self.axis.lengths, np.arange(1 - self.taps.span, 0)[:, None])
        return self.op("Transpose", self.axis.at(self.x, last), perm=[1, 0, 2])

    def gathered(self, fill: float) -> tuple[str, str]:
        """The taps, (windows, size, batch, ...), with `fill` if absent, and which are there."""
        starts = self.op.unsqueezed(self.op("Mul", self.target.time, self.taps.stride), 2)
        offsets = self.taps.dilation * np.arange(self.taps.size)[:, None]
        return self._at(self.op("Add", starts, offsets), fill)

    def convolved(self, groups: int, *weights: str) -> str:
        op, taps = self.op, self.taps
        if taps.is_centred and taps.stride > 1:
            # Each sequence has its own padding in front.
            covered = op("Add", op("Mul", self.target.steps, taps.stride), taps.span - taps.stride)
            x, pads = self._at(TimeAxis(op, self.axis.batch, covered, None).time, 0.0)[0], [0, 0]
        else:
            x, pads = self.axis.cleared(self.x, 1), [taps.before, taps.after]
            pads = [(taps.span - 1) // 2, taps.span // 2] if taps.is_centred else pads
        y = op(
            "Conv", op("Transpose", x, perm=[1, 2, 0]), *weights,
            dilations=[taps.dilation], group=groups, pads=pads, strides=[taps.stride],
        )  # fmt: skip
        return op("Transpose", y, perm=[2, 0, 1])

    def _at(self, places: str, fill: float) -> tuple[str, str]:
        """`places` count from the start of the padding. Their last axis is for the batch."""
        op, taps, lengths = self.op, self.taps, self.axis.lengths
        if taps.is_centred:
            covered = op(
                "Add", op("Mul", self.target.lengths, taps.stride), taps.span - taps.stride
            )
            places = op("Sub", places, op("Div", op("Max", op("Sub", covered, lengths), 0), 2))
        else:
            places = op("Sub", places, taps.before)
        steps = op("Div", places, taps.repeats) if taps.repeats > 1 else places
        is_there = op("And", op("GreaterOrEqual", places, 0), op("Less", steps, lengths))
        # Absent taps read one more step, which holds the fill.
        x = op("Pad", self.x, [0] * (2 + self.ndim) + [1] + [0] * (1 + self.ndim), fill)
        steps = op("Where", is_there, steps, self.axis.steps)
        return self.axis.at(x, self._checked(steps) if taps.is_exact else steps), is_there

    def _checked(self, steps: str) -> str:
        """ONNX has no assertion, so a call that we would refuse meets an index out of range."""
        op, given = self.op, self.axis.lengths
        wanted = op("Mul", self.target.lengths, self.taps.size)
        if self.axis.given_lengths:
            is_wrong = op("Greater", given, wanted)
        elif not self.target.given_lengths:
            is_wrong = op("Not", op("Equal", given, wanted))
        else:
            return steps
        name = f"check of the steps that are reshaped or joined {next(op.counter)}"
        return op("Add", steps, op("Gather", [0], op.cast(is_wrong, np.int64), name=name))


def side_by_side(graph: Translation, node: Node) -> str:
    op, windows, y = graph.op, _windows(graph, node), node.output
    if not windows.taps.stride:
        return op("Expand", windows.x, op("Concat", windows.target.shape, [1] * y.ndim, axis=0))
    taps, x = windows.gathered(0.0)[0], node.inputs[0]
    if windows.taps.size == 1 and x.shape == y.shape and y.rows >= Rows.STEP:
        return op("Squeeze", taps, [1])
    taps = op("Transpose", taps, perm=[0, 2, 1, *range(3, 3 + windows.ndim)])
    return op("Reshape", taps, [0, 0, *y.shape] if y.rows >= Rows.STEP else [-1, *y.shape])


def pool(graph: Translation, node: Node) -> str:
    op, windows = graph.op, _windows(graph, node)
    is_max = node.kind == "window-max"
    taps, is_there = windows.gathered(-math.inf if is_max else 0.0)
    counts = op.unsqueezed(reduced(op, "sum", op.cast(is_there, op.dtype), [1]), 2, windows.ndim)
    # A window that has only padding gives zero.
    if is_max:
        return op("Where", op("Greater", counts, 0.0), reduced(op, "max", taps, [1]), 0.0)
    return op("Div", reduced(op, "sum", taps, [1]), op("Max", counts, 1.0))


def convolution(graph: Translation, node: Node) -> str:
    """The product of a `Conv1D`, on its own windows or on those of the node before."""
    op, packing = graph.op, node.kernel.weights
    layer = graph.layers[packing.owner.place]  # type: ignore[union-attr]
    assert packing is not None and isinstance(layer, Conv1D)
    weight, *bias = map(graph.weights.plain, sorted(packing.names, reverse=True))
    own = None if isinstance(packing, WindowMatrix) else _windows(graph, node)
    # ONNX Runtime has Conv in float32 only.
    if op.dtype == FLOAT32 and layer.kernel_size > 1:
        return (own or Windows(graph, _source_of(node))).convolved(layer.groups, weight, *bias)
    if own is None:
        matrix = op("Reshape", op("Transpose", weight), [-1, layer.output_size])
        y = op("MatMul", graph.read(node.operands[0]), matrix)  # type: ignore[arg-type]
    else:
        depth = layer.input_size // layer.groups * layer.kernel_size
        taps = op("Transpose", own.gathered(0.0)[0], perm=[0, 2, 3, 1])
        columns = op("Reshape", taps, [0, 0, layer.groups, depth, 1])
        y = op("MatMul", op("Reshape", weight, [layer.groups, -1, depth]), columns)
        y = op("Reshape", y, [0, 0, layer.output_size])
    return op("Add", y, *bias) if bias else y


def _windows(graph: Translation, node: Node) -> Windows:
    windows = Windows(graph, node)
    if history := node.results[1]:
        graph.hold(history, windows.next_history())
    return windows


def _source_of(product: Node) -> Node:
    """The node that puts a convolution's taps side by side."""
    windows = product.inputs[0]
    assert isinstance(windows, Value) and isinstance(windows.inputs[0], Node)
    return windows.inputs[0]
