"""ONNX's LSTM, GRU and RNN operators as our layers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..conversion import Unsupported, dtype_for, recurrent_layer
from ..graph.reference import evaluate
from ..layers.stacks import Recurrent
from .nodes import Node
from .operators import OPERATORS
from .reading import OnnxFile
from .recurrent import read_directions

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
