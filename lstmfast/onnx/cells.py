"""ONNX's LSTM, GRU and RNN operators as our layers, and our layers as those operators."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..cells.activations import check_activation
from ..checks import Array, Arrays
from ..conversion import GATES, Unsupported, dtype_for, recurrent_layer, regroup
from ..graph.reference import evaluate
from ..layers.recurrent import Recurrent
from .nodes import Node
from .operators import OPERATORS
from .reading import OnnxFile
from .recurrent import ACTIVATIONS, NUMBERS, ONNX_GATES, PEEPHOLES, ROLES, read_directions

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def inputs_of(node: Node) -> dict[str, str]:
    """The values that a recurrent node reads, by the names of the operator's inputs."""
    return {role: name for role, name in zip(INPUTS, node.inputs, strict=False) if name}


def read_layer(node: Node, file: OnnxFile, dtype: DTypeLike | None, backend: str) -> Recurrent:
    """The node's weights and attributes. Its lengths and initial states are left to the caller."""
    OPERATORS[node.operator].check(node)
    kind, reads = node.operator, inputs_of(node)
    arrays = {role: file.constant(reads[role]) for role in "WRBP" if role in reads}
    dtype = dtype_for(arrays["W"], dtype)
    matrices = [arrays[role].astype(np.float64) if role in arrays else None for role in "WRBP"]
    first, *_ = ways = read_directions(kind, matrices, node.attributes)
    if first.activations != ways[-1].activations:
        specs = [[*way.activations.values()] for way in ways]
        raise Unsupported(f"its directions must have the same activations, got {specs}")
    if first.cell() is None:
        raise Unsupported(f"no layer has the activations {node.attributes['activations']}")
    options: dict[str, Any] = first.activations.copy()
    if kind == "LSTM" and options["output_activation"] == options["activation"]:
        del options["output_activation"]
    if kind == "GRU":
        options["reset_after"] = first.reset_after
    if first.coupled:
        options["forget_gate"] = "coupled"
    if "P" in arrays:
        options["peephole"] = "diagonal"
    return recurrent_layer(
        kind,
        [{name: evaluate(array) for name, array in way.weights.items()} for way in ways],
        dtype=dtype,
        backend=backend,
        batch_first=bool(node.attributes.get("layout")),
        reverse=first.reverse,
        gate_clip=first.clip,
        **options,
    )


def has_operator(layer: Recurrent) -> bool:
    """Whether the operator computes this cell. ONNX Runtime has it for float32 only."""
    config = layer.config()
    return (
        layer.dtype == np.float32
        and not any(config.get(name) for name in ("proj_size", "layer_norm", "cell_clip"))
        and config.get("peephole") != "full"
        and config.get("forget_gate") is not False
    )


def operator_attributes(layer: Recurrent) -> dict[str, Any]:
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


def operator_weights(layer: Recurrent, directions: list[Arrays]) -> Arrays:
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
