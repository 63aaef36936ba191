"""Which of a file's tensors are weights, and which of those training leaves alone.

A file does not say, so this goes by the operators that read them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..checks import Arrays
from .nodes import Node, every_node

# The inputs of each operator that are learnt, however small they are.
LEARNT = {
    "Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "MatMul": (1,), "PRelu": (1,),
    "BatchNormalization": (1, 2), "GroupNormalization": (1, 2), "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
}  # fmt: skip
# Exporters put these between a tensor and its reader.
COPIES = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def weights_among(tensors: Arrays, nodes: Sequence[Node]) -> Arrays:
    """The floats. A single number is a constant, unless it is a bias or the like."""
    every = list(every_node(nodes))
    products = {node.outputs[0] for node in every if node.operator == "MatMul"}
    learnt = {
        x for node in every for k, x in enumerate(node.inputs) if k in LEARNT.get(node.operator, ())
    }
    for node in every:
        if node.operator == "Add" and not products.isdisjoint(node.inputs):
            learnt.update(node.inputs)
    learnt = _with_sources(learnt, every)
    return {
        name: x
        for name, x in tensors.items()
        if x.dtype.kind == "f" and (x.size > 1 or (x.size and x.ndim and name in learnt))
    }


def statistics(nodes: Sequence[Node]) -> set[str]:
    """The running means and variances of batch norms."""
    every = list(every_node(nodes))
    norms = [node for node in every if node.operator == "BatchNormalization"]
    return _with_sources({name for node in norms for name in node.inputs[3:]}, every)


def _with_sources(names: set[str], nodes: Sequence[Node]) -> set[str]:
    for node in reversed(nodes):
        if node.operator in COPIES and not names.isdisjoint(node.outputs):
            names.update(node.inputs[:1])
    return names
