"""The matrices of an imported graph, and its copy with some of them in integers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..cells.levels import can_round, rounded
from ..graph.matrices import Layout, is_matrix, nearest_layout, uses_in
from ..graph.values import Tensor, in_order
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
        before_logarithm = set(in_order([value for value in values if value.kind == "log"]))
        for name, use in uses_in(outputs):
            sides = use.outputs, use.layout.inputs
            self._offer(name, use.layout, sides, use.node in before_logarithm)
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
        self, name: str, layout: Layout, sides: tuple[int, ...], precedes_logarithm: bool
    ) -> None:
        weight = self.weights[name]
        is_new = name not in self.layouts
        if is_new and can_round(layout.matrix_shape) and np.isfinite(weight).all():
            self.layouts[name] = layout
            matrix = layout.matrix(weight.astype(np.float32))
            self.candidates[name] = Candidate(matrix, sides, precedes_logarithm)

    def copy(self, precisions: Precisions) -> ImportedGraph:
        parameters = dict(self.weights)
        for name, precision in precisions.items():
            own = "int16" if name in self.unseen else precision
            parameters |= rounded(name, self.candidates[name].matrix, own)
        layouts = {name: self.layouts[name] for name in precisions}
        config = self.graph.config()
        config.update(dtype="float32", quantized=self.precision, layouts=layouts)
        return type(self.graph)(**config, parameters=parameters)
