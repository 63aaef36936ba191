"""The matrices of an imported graph, and its copy with some of them in integers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..cells.levels import SCALES, can_round, rounded
from ..graph.matrices import Layout, is_matrix, nearest_layout, uses_in
from ..graph.reference import evaluate
from ..graph.values import Tensor, Value, in_order, is_known
from ..layers import ImportedGraph
from .choice import Candidate, Precisions


class GraphCopies:
    """It finds the matrices in the graph of one call, if it is given one."""

    def __init__(self, graph: ImportedGraph, precision: str, call: Any) -> None:
        self.graph, self.precision, self.weights = graph, precision, graph.parameters()
        self.layouts: dict[str, Layout] = {}
        self.candidates: dict[str, Candidate] = {}
        outputs: list[Tensor] = [] if call is None else [*graph._outputs_for(call).values()]
        values = in_order(outputs)
        compressed = set(in_order(_compressions(values)))
        for name, use in uses_in(outputs):
            sides = use.outputs, use.layout.inputs
            self._offer(name, use.layout, sides, use.node in compressed)
        # Another call may take another branch. Nothing is known of the weights that it would use.
        reached = {value.kind for value in values if value.primitive == "weight"}
        self.unseen = [name for name in self.weights if name not in reached]
        for name in self.unseen:
            weight = self.weights[name]
            if is_matrix(weight.shape) and (weight != np.round(weight)).any():
                outputs_first = next(size for size in weight.shape if size > 1)
                layout = nearest_layout(weight.shape, math.prod(weight.shape) // outputs_first)
                self._offer(name, layout, layout.matrix_shape, True)

    def _offer(
        self, name: str, layout: Layout, sides: tuple[int, ...], is_compressed: bool
    ) -> None:
        weight = self.weights[name]
        # Its scales must not take the names of other weights.
        is_free = name not in self.layouts and all(name + own not in self.weights for own in SCALES)
        if is_free and can_round(layout.matrix_shape) and np.isfinite(weight).all():
            self.layouts[name] = layout
            matrix = layout.matrix(weight.astype(np.float32))
            self.candidates[name] = Candidate(matrix, sides, is_compressed)

    def copy(self, precisions: Precisions) -> ImportedGraph:
        parameters = dict(self.weights)
        for name, precision in precisions.items():
            own = "int16" if name in self.unseen else precision
            parameters |= rounded(name, self.candidates[name].matrix, own)
        layouts = {name: self.layouts[name] for name in precisions}
        config = self.graph.config()
        config.update(dtype="float32", quantized=self.precision, layouts=layouts)
        return type(self.graph)(**config, parameters=parameters)


def _compressions(values: list[Value]) -> list[Value]:
    """Logarithms and powers under 1. One square root only turns a power into a magnitude."""
    found = []
    roots: set[Value] = set()
    for value in values:
        if value.primitive not in ("map", "move"):
            continue
        follows_root = any(isinstance(x, Value) and x in roots for x in value.inputs)
        if value.kind == "sqrt" or (follows_root and value.kind != "divide"):
            roots.add(value)
        if value.kind == "power":
            exponent = value.inputs[1]
            if not is_known(exponent) or (evaluate(exponent) < 1).any():
                found.append(value)
        elif value.kind in ("log", "log1p") or (value.kind == "sqrt" and follows_root):
            found.append(value)
    return found
