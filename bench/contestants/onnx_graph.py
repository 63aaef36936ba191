"""A case as an ONNX model with fixed shapes, time-major, with no operator it does not need."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bench.cases import (
    STATES,
    Arrays,
    Case,
    make_data,
    make_weights,
    time_major,
    two_biases,
    weights_of,
)

_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # iofc and zrh


def _layer_weights(case: Case, weights: Arrays, layer: int) -> Arrays:
    order = _GATE_ORDER[case.cell]
    directions = [two_biases(weights_of(weights, suffix)) for suffix in case.suffixes(layer)]

    def stacked(name: str) -> np.ndarray:
        gates = [np.split(direction[name], len(order)) for direction in directions]
        return np.stack([np.concatenate([parts[k] for k in order]) for parts in gates])

    return {
        f"W{layer}": stacked("weight_ih"),
        f"R{layer}": stacked("weight_hh"),
        f"B{layer}": np.hstack([stacked("bias_ih"), stacked("bias_hh")]),
    }


def build(case: Case) -> tuple[bytes, Arrays, dict[str, tuple[int, ...]]]:
    """The model, its inputs, and its outputs' shapes: a step's new state, or else the sequence."""
    batch, time, _, hidden, layers = case.shape
    weights, data = make_weights(case), make_data(case)
    attributes = {"linear_before_reset": 1} if case.cell == "gru" else {}
    attributes |= {"hidden_size": hidden}
    attributes |= {"direction": "bidirectional" if case.bidirectional else "forward"}
    inputs, outputs = {"x0": time_major(data["x"])}, {}
    nodes, constants = [], {"merged": np.array([time, batch, -1])}
    for layer in range(layers):
        constants |= _layer_weights(case, weights, layer)
        reads, writes = [f"{name}{layer}" for name in "xWRB"], [f"y{layer}"]
        if case.is_step:
            reads.append("")  # No lengths.
            for name in STATES[case.cell]:
                reads.append(f"{name}{layer}")
                writes.append(f"new_{name}{layer}")
                inputs[reads[-1]] = np.split(data[name], layers)[layer]
                outputs[writes[-1]] = inputs[reads[-1]].shape
        nodes.append(helper.make_node(case.cell.upper(), reads, writes, **attributes))
        if layer + 1 < layers:
            y = writes[0]
            if case.bidirectional:
                nodes.append(helper.make_node("Transpose", [y], [y := f"{y}t"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [y, "merged"], [f"x{layer + 1}"]))
    if not case.is_step:
        outputs = {f"y{layers - 1}": (time, case.directions, batch, hidden)}
    if layers == 1:
        del constants["merged"]
    graph = helper.make_graph(
        nodes,
        case.cell,
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in inputs.items()],
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in outputs.items()],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), inputs, outputs


def results(case: Case, outputs: list[np.ndarray]) -> Arrays:
    if case.is_step:
        names = STATES[case.cell]
        return {name: np.concatenate(outputs[k :: len(names)]) for k, name in enumerate(names)}
    return {"y": outputs[0].transpose(2, 0, 1, 3).reshape(case.shape.batch, case.shape.time, -1)}
