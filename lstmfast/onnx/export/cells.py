"""A cell along time, as ONNX's own LSTM, GRU or RNN operator wherever that computes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...cells.activations import check_activation
from ...checks import Array, Arrays
from ...conversion import GATES, regroup
from ...graph.steps import Node
from ...graph.values import Value
from ...graph.weights import Matrices
from ...layers.stacks import Recurrent
from ..recurrent import ACTIVATIONS, NUMBERS, ONNX_GATES, PEEPHOLES, ROLES
from .axes import TimeAxis
from .products import Products
from .scan import scan
from .translation import Translation


def recur(graph: Translation, node: Node) -> None:
    op, packing = graph.op, node.kernel.weights
    (x, mask, _, *states), (y, *finals) = node.operands, node.results
    assert x and y and isinstance(packing, Matrices)
    layer = graph.layers[packing.owner.place]
    assert isinstance(layer, Recurrent)
    cell, reverse = layer._cell_for(x.size), node.kernel.settings[1]
    count = len(cell.state_sizes)
    axis = graph.axis(x.rows).compacted(graph.mask(mask))
    # For h, and for any other state: each direction's.
    initial, final = (
        [[*filter(None, own[k::count])] for k in range(count)] for own in (states, finals)
    )
    weights = [Products(graph.weights, packing, way) for way in range(len(reverse))]
    if has_operator(layer):
        graph.hold(y, _operator(graph, node, layer, axis, weights, initial, final))
        return
    outputs = []
    for way, own in enumerate(weights):
        start = [graph.read(array[way]) for array in initial]
        *ends, output = scan(axis, cell, own, graph.read(x), start, reverse[way])
        outputs.append(output)
        for array, end in zip(final, ends, strict=True):
            graph.hold(array[way], end)
    graph.hold(y, op.joined(outputs, -1))


def _operator(
    graph: Translation,
    node: Node,
    layer: Recurrent,
    axis: TimeAxis,
    weights: Sequence[Products],
    initial: Sequence[Sequence[Value]],
    final: Sequence[Sequence[Value]],
) -> str:
    op, packing, x = graph.op, node.kernel.weights, node.inputs[0]
    assert isinstance(packing, Matrices) and isinstance(x, Value)
    # `from_onnx` finds the parameters again by this name.
    name = packing.owner.prefix + packing.suffixes[0].removeprefix("_")
    parameters = graph.weights.parameters
    directions = [{role: parameters[full] for role, full in own.names.items()} for own in weights]
    stored = {
        role: graph.weights.store(f"{name}.{role}", array, packing.names)
        for role, array in _operator_weights(layer, directions).items()
    }
    states = ["" if graph.are_zeros(array) else graph.stacked(array) for array in initial]
    lengths = "" if axis.given_lengths is None else op.cast(axis.given_lengths, np.int32)
    inputs = [graph.read(x), stored["W"], stored["R"], stored.get("B", ""), lengths]
    inputs += [*states, stored.get("P", "")]
    if any(other.name == name for other in op.nodes):
        name = f"{name}_{next(op.counter)}"
    kind, attributes = type(layer).__name__, _attributes(layer)
    y, *ends = op.several(1 + len(states), kind, *inputs, name=name, **attributes)
    for array, start, end in zip(final, states, ends, strict=True):
        if start and lengths:
            # ONNX Runtime gives an empty sequence a zero state in place of its initial one.
            end = op("Where", op.unsqueezed(op("Greater", axis.lengths, 0), 1), end, start)
        graph.hold_levels(array, end)
    if len(weights) == 1:
        return op("Squeeze", y, [1])
    return op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, node.output.size])


def has_operator(layer: Recurrent) -> bool:
    """Whether the operator computes this cell. ONNX Runtime has it for float32 only."""
    config = layer.config()
    return (
        type(layer).__name__ in ONNX_GATES
        and layer.dtype == np.float32
        and not any(
            config.get(name) for name in ("proj_size", "layer_norm", "cell_clip", "zoneout")
        )
        and config.get("peephole") != "full"
        and config.get("forget_gate") is not False
    )


def _attributes(layer: Recurrent) -> dict[str, Any]:
    kind, config = type(layer).__name__, layer.config()
    names: list[str] = []
    numbers: list[list[float]] = [[], []]
    for role in [*ROLES[kind]] * (1 + layer.bidirectional):
        spec, curve = check_activation(role, config[role] or config["activation"])
        ours = spec if isinstance(spec, str) else spec[0]
        name = next(name for name, entry in ACTIVATIONS.items() if entry[0] == ours)
        names.append(name)
        values = {"LeakyRelu": [curve.slope], "ScaledTanh": [curve.scale, curve.slope]}.get(
            name, [curve.scale, curve.offset][: len(ACTIVATIONS[name][1])]
        )
        for written, value in zip(numbers, values, strict=False):
            written.append(value)
    direction = "bidirectional" if layer.bidirectional else "reverse" if layer.reverse else None
    found = {
        "hidden_size": layer.hidden_size,
        "direction": direction,
        "activations": names != [*ROLES[kind].values()] * (1 + layer.bidirectional) and names,
        "clip": config["gate_clip"],
        "linear_before_reset": int(config.get("reset_after", 0)),
        "input_forget": int(config.get("forget_gate") == "coupled"),
        **dict(zip(NUMBERS, numbers, strict=True)),
    }
    return {name: value for name, value in found.items() if value}


def _operator_weights(layer: Recurrent, directions: list[Arrays]) -> Arrays:
    """W, R, B and P, as far as the layer has them."""
    kind, coupled = type(layer).__name__, layer.config().get("forget_gate") == "coupled"
    zeros = np.zeros(layer.hidden_size, layer.dtype)

    def ordered(rows: Array) -> Array:
        if coupled:
            # σ(−a) = 1 − σ(a), which serves the runtimes that ignore input_forget.
            return regroup(np.concatenate([rows, -rows[: len(zeros)]]), "igof", ONNX_GATES[kind])
        return regroup(rows, GATES[kind], ONNX_GATES[kind])

    found: dict[str, list[Array]] = {role: [] for role in "WRBP"}
    for own in directions:
        found["W"].append(ordered(own["weight_ih"]))
        found["R"].append(ordered(own["weight_hh"]))
        if "bias" in own:
            from_state = [zeros] * (len(GATES[kind]) - 1) + [own.get("bias_hn", zeros)]
            found["B"].append(np.concatenate([ordered(own["bias"]), *from_state]))
        if layer.config().get("peephole"):
            i, o, f = (own.get(f"peephole_{gate}", zeros) for gate in PEEPHOLES)
            found["P"].append(np.concatenate([i, o, -i if coupled else f]))
    return {role: np.stack(arrays) for role, arrays in found.items() if arrays}
