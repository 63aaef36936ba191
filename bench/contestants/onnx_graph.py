"""A case as an ONNX model with fixed shapes, time-major, with no operator it does not need."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from bench.cases.recurrent import (
    STATES,
    Arrays,
    Case,
    make_data,
    make_ends,
    make_weights,
    time_major,
    two_biases,
    weights_of,
)

_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}  # iofc and zrh


def _layer_weights(case: Case, weights: Arrays, layer: int) -> Arrays:
    order = _GATE_ORDER[case.cell]
    directions = [two_biases(weights_of(weights, suffix)) for suffix in case.suffixes(layer)]

    def stacked(name: str) -> np.ndarray:
        gates = [np.split(direction[name], len(order)) for direction in directions]
        return np.stack([np.concatenate([parts[k] for k in order]) for parts in gates])

    found = {
        f"W{layer}": stacked("weight_ih"),
        f"R{layer}": stacked("weight_hh"),
        f"B{layer}": np.hstack([stacked("bias_ih"), stacked("bias_hh")]),
    }
    if case.peephole:
        rows = [[weights[f"peephole_{g}{end}"] for g in "iof"] for end in case.suffixes(layer)]
        found[f"P{layer}"] = np.reshape(rows, (case.directions, -1))
    return found


class _Graph:
    def __init__(self, case: Case) -> None:
        self.case, self.data, self.nodes = case, make_data(case), []
        self.inputs, self.outputs = {"x": time_major(self.data["x"])}, {}
        self.constants: Arrays = {}
        if case.ragged:
            self.inputs["lengths"] = case.lengths().astype(np.int32)

    def constant(self, values: Any) -> str:
        self.constants[name := f"constant{len(self.constants)}"] = np.ascontiguousarray(values)
        return name

    def add(self, operator: str, *reads: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, reads, [name], **attributes))
        return name

    def joined(self, name: str, leading_axes: int) -> str:
        """From (..., directions, batch, hidden) to (steps, batch, features)."""
        if self.case.bidirectional:
            order = [*range(leading_axes), *np.add([1, 0, 2], leading_axes).tolist()]
            name = self.add("Transpose", name, perm=order)
        shape = [self.case.shape.time if leading_axes else 1, self.case.shape.batch, -1]
        return self.add("Reshape", name, self.constant(shape))

    def recurrent(self, x: str, weights: Arrays, layer: int) -> None:
        """Writes what is needed of y<layer>, new_h<layer> and new_c<layer>."""
        case, is_top = self.case, layer + 1 == self.case.shape.layers
        self.constants |= _layer_weights(case, weights, layer)
        reads = [x, *(f"{name}{layer}" for name in "WRB"), "lengths" * case.ragged]
        writes = ["" if is_top and case.pools == ("last",) else f"y{layer}"]
        for name in STATES[case.cell]:
            reads.append(f"{name}{layer}" * case.is_step)
            if case.is_step or (is_top and name == "h" and "last" in case.pools):
                writes.append(f"new_{name}{layer}")
            if case.is_step:
                self.inputs[reads[-1]] = np.split(self.data[name], case.shape.layers)[layer]
                self.outputs[writes[-1]] = self.inputs[reads[-1]].shape
        reads += [f"P{layer}"] * case.peephole
        attributes = (
            {"linear_before_reset": int(not case.reset_before)} if case.cell == "gru" else {}
        )
        attributes |= {"hidden_size": case.shape.hidden}
        attributes |= {"direction": "bidirectional" if case.bidirectional else "forward"}
        self.nodes.append(helper.make_node(case.cell.upper(), reads, writes, **attributes))

    def pooled(self, x: str, kind: str) -> str:
        if kind == "last":
            return self.joined(f"new_h{self.case.shape.layers - 1}", 0)
        return self.add(f"Reduce{kind.title()}", x, axes=[0])

    def serialized(self) -> bytes:
        def described(name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        graph = helper.make_graph(
            self.nodes,
            self.case.cell,
            [described(name, values.dtype, values.shape) for name, values in self.inputs.items()],
            [described(name, np.float32, shape) for name, shape in self.outputs.items()],
            [numpy_helper.from_array(values, name) for name, values in self.constants.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return model.SerializeToString()


def build(case: Case) -> tuple[bytes, Arrays, dict[str, tuple[int, ...]]]:
    """The model, its inputs, and its outputs' shapes: a step's new state, then any sequence."""
    batch, time, _, hidden, layers = case.shape
    graph, weights, ends, x = _Graph(case), make_weights(case), make_ends(case), "x"
    if case.tokens:
        x = graph.add("Gather", graph.constant(ends["embedding_weight"]), x)
    for layer in range(layers):
        graph.recurrent(x, weights, layer)
        if layer + 1 < layers or (case.is_network and case.pools != ("last",)):
            x = graph.joined(f"y{layer}", 1)
    if parts := [graph.pooled(x, kind) for kind in case.pools]:
        x = graph.add("Concat", *parts, axis=2) if parts[1:] else parts[0]
    if case.outputs:
        x = graph.add("MatMul", x, graph.constant(ends["head_weight"].T))
        x = graph.add("Add", x, graph.constant(ends["head_bias"]))
    if case.is_network:
        graph.outputs[x] = (1 if case.pools else time, batch, case.outputs or case.head_size)
    elif not case.is_step:
        graph.outputs[f"y{layers - 1}"] = (time, case.directions, batch, hidden)
    return graph.serialized(), graph.inputs, graph.outputs


def results(case: Case, outputs: list[np.ndarray]) -> Arrays:
    found, (batch, time, *_) = {}, case.shape
    if case.is_step:
        names, states = STATES[case.cell], outputs[: len(outputs) - case.is_network]
        found = {name: np.concatenate(states[k :: len(names)]) for k, name in enumerate(names)}
    if case.is_network:
        # The padding holds the dense layer's bias, which callers ignore.
        live = np.arange(time)[:, None] < case.lengths()[:, None, None] if case.ragged else 1
        found["y"] = outputs[-1].swapaxes(0, 1) * live
    elif not case.is_step:
        found["y"] = outputs[0].transpose(2, 0, 1, 3).reshape(batch, time, -1)
    return found
