"""The rules for the kernels of graph/steps.py. Each holds the tensors of a node's results."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...graph.activations import composed
from ...graph.filters import ChannelFilters, Filters, WindowMatrix
from ...graph.norms import Gains, Statistics
from ...graph.primitives import BOOL
from ...graph.steps import TOKENS, Node
from ...graph.values import Rows, Value, in_order
from ...graph.weights import Matrices, Parameter
from . import windows
from .cells import recur
from .products import Products
from .translation import Translation
from .values import Held, no_rule, reduced


def add_kernel(graph: Translation, node: Node) -> None:
    if node.primitive == "recur":
        recur(graph, node)
    elif node.kind == "parameter":
        graph.held[node.output] = Held(_parameter(graph, node), 0, graph.op.dtype)
    elif isinstance(node.kernel.weights, Filters | ChannelFilters | WindowMatrix):
        graph.hold(node.output, windows.convolution(graph, node))
    elif rule := RULES.get(f"{node.primitive} {node.kind}"):
        graph.hold(node.output, rule(graph, node), BOOL if node.kind == "differs" else None)
    else:
        raise no_rule(node)


def _first(node: Node) -> Value:
    assert node.operands[0] is not None
    return node.operands[0]


def _parameter(graph: Translation, node: Node) -> str:
    assert isinstance(node.kernel.weights, Parameter)
    return graph.weights.plain(node.kernel.weights.names[0])


def _dense(graph: Translation, node: Node) -> str:
    assert isinstance(node.kernel.weights, Matrices)
    op, weights = graph.op, Products(graph.weights, node.kernel.weights)
    return weights.plus(op, weights.times(op, graph.read(_first(node)), "weight"), "bias")


def _activation(graph: Translation, node: Node) -> str:
    x, curve = _first(node), node.kernel.formula
    if not isinstance(y := composed(x, curve), Value):
        return graph.op.curve(graph.read(x), curve)
    for value in in_order([y], given=[x]):
        graph.add(value)
    return graph.read(y)


def _softmax(graph: Translation, node: Node) -> str:
    kind = "LogSoftmax" if node.kernel.formula else "Softmax"
    return graph.op(kind, graph.read(_first(node)), axis=-1)


def _gains(graph: Translation, node: Node) -> dict[str, str]:
    packing = node.kernel.weights
    assert isinstance(packing, Gains)
    return dict(zip(packing.roles, map(graph.weights.plain, packing.names), strict=True))


def _layer_norm(graph: Translation, node: Node) -> str:
    x, own = _first(node), _gains(graph, node)
    scale, bias = own.get("weight", np.ones(x.shape[-1])), own.get("bias", "")
    return graph.op("LayerNormalization", graph.read(x), scale, bias, epsilon=node.kernel.formula)


def _batch_norm(graph: Translation, node: Node) -> str:
    op, packing = graph.op, node.kernel.weights
    assert isinstance(packing, Statistics)
    mean, variance = map(graph.weights.plain, packing.running)
    own = _gains(graph, node)
    deviation = op("Sqrt", op("Add", variance, float(node.kernel.settings[0])))
    factor = op("Div", own.get("weight", 1.0), deviation)
    y = op("Mul", op("Sub", graph.read(_first(node)), mean), factor)
    return op("Add", y, own["bias"]) if "bias" in own else y


def _as_numbers(graph: Translation, node: Node) -> str:
    return graph.op.unsqueezed(graph.read(_first(node)), -1)


def _look_up(graph: Translation, node: Node) -> str:
    tokens = _first(node)
    ids = graph.read(tokens, TOKENS)
    if tokens.rows >= Rows.STEP:
        ids = graph.axis(tokens.rows).cleared(ids, 0, fill=0)
    return graph.op("Gather", _parameter(graph, node), ids)


def _differs(graph: Translation, node: Node) -> str:
    op, x = graph.op, _first(node)
    flags = op("Where", op("Equal", graph.read(x), float(node.kernel.settings[0])), 0.0, 1.0)
    return op("Greater", reduced(op, "max", flags, range(2, 2 + x.ndim)) if x.ndim else flags, 0.0)


def _clear(graph: Translation, node: Node) -> str:
    x = _first(node)
    return graph.axis(x.rows).cleared(graph.read(x), x.ndim, graph.mask(node.operands[1]))


def _flip(graph: Translation, node: Node) -> str:
    x = _first(node)
    return graph.op("ReverseSequence", graph.read(x), graph.axis(x.rows).lengths)


def _end(graph: Translation, node: Node) -> str:
    op, x, mask = graph.op, _first(node), graph.mask(node.operands[1])
    axis, is_last = graph.axis(x.rows), node.kind == "last"
    if mask is None and axis.given_lengths is None:
        return op("Gather", graph.read(x), -1 if is_last else 0)
    flags = op.cast(axis.live_among(mask), np.int32)
    step = op("ArgMax", flags, axis=0, keepdims=0, select_last_index=int(is_last))
    return _or_zeros(graph, node, axis.compacted(mask).lengths, axis.at(graph.read(x), step))


def _or_zeros(graph: Translation, node: Node, lengths: str, y: str) -> str:
    """Zeros for a sequence without steps."""
    op = graph.op
    return op("Where", op.unsqueezed(op("Greater", lengths, 0), 1, node.output.ndim), y, 0.0)


def _compact(graph: Translation, node: Node) -> str:
    op, x, mask = graph.op, _first(node), graph.mask(node.operands[1])
    axis = graph.axis(x.rows)
    # The other steps go behind the live ones, so that no two have the same place.
    ranks, time = axis.ranks(mask), op("Expand", axis.time, axis.shape)
    behind = op("Add", axis.compacted(mask).lengths, op("Sub", time, ranks))
    places = op("Where", axis.live_among(mask), ranks, behind)
    return axis.at(graph.read(x), op("ScatterElements", time, places, time))


def _spread(graph: Translation, node: Node) -> str:
    op, x, mask = graph.op, _first(node), graph.mask(node.operands[1])
    axis, reverse = graph.axis(x.rows), node.kernel.settings[1]
    ranks = axis.ranks(mask)
    if not reverse:
        return axis.cleared(axis.at(graph.read(x), ranks), x.ndim, mask)
    parts, counts = [], axis.compacted(mask).lengths
    for part, is_reverse, initial in zip(
        op.split(graph.read(x), len(reverse)), reverse, filter(None, node.operands[2:]), strict=True
    ):
        # The latest live step in this direction, if there is one yet.
        latest = (
            ranks if is_reverse else op("Where", axis.live_among(mask), ranks, op("Sub", ranks, 1))
        )
        exists = op("Less", latest, counts) if is_reverse else op("GreaterOrEqual", latest, 0)
        exists = op.unsqueezed(exists, 2, x.ndim)
        parts.append(op("Where", exists, axis.at(part, latest), graph.read(initial)))
    return op.joined(parts, -1)


def _pool(graph: Translation, node: Node) -> str:
    op, x = graph.op, _first(node)
    axis = graph.axis(x.rows).compacted(graph.mask(node.operands[1]))
    if node.kind == "max":
        y = reduced(op, "max", axis.cleared(graph.read(x), x.ndim, fill=-math.inf), [0])
        return y if axis.given_lengths is None else _or_zeros(graph, node, axis.lengths, y)
    total = reduced(op, "sum", axis.cleared(graph.read(x), x.ndim), [0])
    if node.kind == "sum":
        return total
    counts = op("Max", op.cast(axis.lengths, op.dtype), 1.0)
    return op("Div", total, op.unsqueezed(counts, 1, x.ndim))


def _attention(graph: Translation, node: Node) -> str:
    """Within it, tensors are (batch, targets or steps, ...), as batched products need."""
    op, (_, values, visible, queries, start) = graph.op, node.operands
    axis, mask = graph.axis(_first(node).rows), graph.mask(visible)

    def by_sequence(x: str) -> str:
        return op("Transpose", x, perm=[1, 0, 2])

    keys = by_sequence(axis.cleared(graph.read(_first(node)), 1, mask))
    vector = node.kernel.weights and op("Reshape", _parameter(graph, node), [-1])
    has_targets = queries is not None and queries.rows >= Rows.STEP
    if queries is None:
        scores = op.unsqueezed(op("MatMul", keys, vector), 1)
    else:
        asked = graph.read(queries)
        asked = by_sequence(asked) if has_targets else op.unsqueezed(asked, 1)
        if vector:
            sums = op("Add", op.unsqueezed(asked, 2), op.unsqueezed(keys, 1))
            scores = op("MatMul", op("Tanh", sums), vector)
        else:
            scores = op("MatMul", asked, op("Transpose", keys, perm=[0, 2, 1]))
    # Where no step is visible, the weights are even, and the values are all zero.
    seen = op.unsqueezed(op("Transpose", axis.live_among(mask)), 1)
    shares = op("Softmax", op("Where", seen, scores, float(np.finfo(op.dtype).min)), axis=-1)
    y = op(
        "MatMul", shares, by_sequence(axis.cleared(graph.read(values), 1, mask)) if values else keys
    )
    y = by_sequence(y) if has_targets else op("Squeeze", y, [1])
    return op("Add", graph.read(start), y) if start else y


RULES: dict[str, Callable[[Translation, Node], str]] = {
    "map activation": _activation,
    "map batch-norm": _batch_norm,
    "map cast": _as_numbers,
    "map layer-norm": _layer_norm,
    "map softmax": _softmax,
    "move clear": _clear,
    "move compact": _compact,
    "move first": _end,
    "move flip": _flip,
    "move last": _end,
    "move look-up": _look_up,
    "move spread": _spread,
    "move windows": windows.side_by_side,
    "product attention": _attention,
    "product convolution": _dense,
    "product dense": _dense,
    "reduce differs": _differs,
    "reduce max": _pool,
    "reduce mean": _pool,
    "reduce sum": _pool,
    "reduce window-max": windows.pool,
    "reduce window-mean": windows.pool,
}
