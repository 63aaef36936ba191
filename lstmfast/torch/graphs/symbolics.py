"""Our own ONNX forms for some of TorchScript's operators, in force during an export."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.onnx.utils import register_custom_op_symbolic, unregister_custom_op_symbolic

# The newest that the TorchScript exporter writes.
OPSET = 20


@contextlib.contextmanager
def own_symbolics() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, write in SYMBOLICS.items():
            register_custom_op_symbolic(f"aten::{name}", write, OPSET)
            stack.callback(unregister_custom_op_symbolic, f"aten::{name}", OPSET)
        yield


def _size(graph: Any, x: Any, axis: Any = None) -> Any:
    """The exporter takes the example's size where it cannot infer one, but not behind an Abs."""
    shape = graph.op("Abs", graph.op("Shape", x))
    return shape if axis is None else graph.op("Gather", shape, axis)


def _rank(graph: Any, x: Any) -> Any:
    """The exporter takes a piece of `unbind` to have kept its axis."""
    return graph.op("Abs", graph.op("Size", _size(graph, x)))


def _contains(graph: Any, numbers: Any, number: Any) -> Any:
    return graph.op("ReduceMax", graph.op("Equal", numbers, number), keepdims_i=0)


def _chunks(graph: Any, x: Any, count: Any, axis: Any, _outputs: int = 1) -> Any:
    """The exporter's own form needs the size of the axis."""
    axis = axis.node().t("value").item()
    return graph.op("Split", x, axis_i=axis, num_outputs_i=_outputs, outputs=_outputs)


def _sums(graph: Any, x: Any, weight: Any, bias: Any) -> Any:
    return graph.op("Gemm", x, weight, *([] if bias.node().mustBeNone() else [bias]), transB_i=1)


def _gates(graph: Any, sums: Any, count: int) -> Any:
    return graph.op("Split", sums, axis_i=1, num_outputs_i=count, outputs=count)


def _rnn_cell(
    curve: str, graph: Any, x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any
) -> Any:
    sums = graph.op("Add", _sums(graph, x, w_ih, b_ih), _sums(graph, h, w_hh, b_hh))
    return graph.op(curve, sums)


def _lstm_cell(graph: Any, x: Any, state: Any, *weights: Any) -> Any:
    op, (h, c) = graph.op, state.node().inputs()
    i, f, g, o = _gates(graph, _rnn_cell("Identity", graph, x, h, *weights), 4)
    c = op("Add", op("Mul", op("Sigmoid", f), c), op("Mul", op("Sigmoid", i), op("Tanh", g)))
    return op("Mul", op("Sigmoid", o), op("Tanh", c)), c


def _gru_cell(graph: Any, x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    op = graph.op
    from_input = _gates(graph, _sums(graph, x, w_ih, b_ih), 3)
    from_state = _gates(graph, _sums(graph, h, w_hh, b_hh), 3)
    r, z = (op("Sigmoid", op("Add", from_input[k], from_state[k])) for k in (0, 1))
    n = op("Tanh", op("Add", from_input[2], op("Mul", r, from_state[2])))
    return op("Add", n, op("Mul", z, op("Sub", h, n)))


# A cell is written as its equations, so that a loop around it can run in the time loop.
SYMBOLICS: dict[str, Callable[..., Any]] = {
    "size": _size,
    "dim": _rank,
    # The exporter looks up `__contains__` by this name.
    "__contains_": _contains,
    "unsafe_chunk": _chunks,
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    "rnn_tanh_cell": functools.partial(_rnn_cell, "Tanh"),
    "rnn_relu_cell": functools.partial(_rnn_cell, "Relu"),
}
