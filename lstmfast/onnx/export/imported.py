"""An imported graph as an ONNX file again, with its present weights.

Its values are traced anew for each shape, and only its nodes hold for all of them. So those are
what is written, in the opset that they came in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...checks import FLOAT32, Array
from ...layers import ImportedGraph
from ..function import OnnxFunction
from ..nodes import Body, Node, every_node
from ..reading import LISTED
from .description import described
from .writer import declared, graph_of, trimmed

# The values of Cast's `to` that are floats.
FLOAT_TYPES = (1, 10, 11, 16)
# Inputs that ONNX wants in float32, whatever the data is.
SCALES = {"Resize": 2, "Upsample": 1}


def _gelu(op: Callable[..., str], x: str, approximate: str = "none") -> str:
    if approximate == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, op("Add", curve, 1.0)), 0.5)


WRITTEN_OUT: dict[str, Callable[..., str]] = {
    "Affine": lambda op, x, alpha=1.0, beta=0.0: op("Add", op("Mul", x, alpha), beta),
    "Gelu": _gelu,
    "Swish": lambda op, x, alpha=1.0: op("Mul", x, op("Sigmoid", op("Mul", x, alpha))),
}


def export_imported(model: ImportedGraph, state: bool) -> onnx.ModelProto:
    config = model.config()
    if model.states and not state:
        raise ValueError(
            "state must be True for an imported graph: its states are inputs of the file"
        )
    function = config["function"]
    graph = Rewriter(function, model.dtype).graph(function.constants | model.parameters())
    options = {name: config[name] for name in ("state", "time") if name in config}
    return described(graph, {"options": options}, function.opset)


class Rewriter:
    """All floats get the graph's dtype, in which it computes, whatever the source file had."""

    def __init__(self, function: OnnxFunction, dtype: np.dtype[Any]) -> None:
        self.function, self.dtype = function, dtype
        self.taken = {*function.inputs, *function.constants, *function.weights}
        self.taken.update(*[node.outputs for node in every_node(function.nodes)])
        self.taken.update(*[b.inputs for node in every_node(function.nodes) for b in node.branches])
        self.counter, self.node_names = itertools.count(), set[str]()
        self.numbers: dict[float, str] = {}
        # The inner names of the inputs and outputs that callers have in another kind of float.
        self.renamed = {
            name: self._new_name(name)
            for name, own in (function.outputs | function.inputs).items()
            if own.dtype.kind == "f" and own.dtype != dtype
        }

    def graph(self, arrays: dict[str, Array]) -> onnx.GraphProto:
        function, inner = self.function, self.renamed
        nodes = [_cast(x, inner[x], self.dtype) for x in function.inputs if x in inner]
        nodes += self._nodes(function.nodes)
        nodes += [
            _cast(inner[name], name, own.dtype)
            for name, own in function.outputs.items()
            if name in inner and name not in function.inputs
        ]
        inputs, outputs = (
            [declared(name, own.dtype, own.shape) for name, own in side.items()]
            for side in (function.inputs, function.outputs)
        )
        arrays = arrays | {name: np.array(number, float) for number, name in self.numbers.items()}
        stored = {inner.get(name, name): self._in_dtype(x) for name, x in arrays.items()}
        return graph_of(nodes, inputs, outputs, stored)

    def _new_name(self, stem: str) -> str:
        while (name := f"{stem}_{next(self.counter)}") in self.taken:
            pass
        return name

    def _in_dtype(self, array: Array) -> Array:
        return array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array

    def _nodes(self, nodes: Iterable[Node]) -> Iterator[onnx.NodeProto]:
        for node in itertools.chain.from_iterable(map(self._standard, nodes)):
            schema = _schema(node.operator, self.function.opset)
            inputs = [self.renamed.get(name, name) for name in node.inputs]
            outputs = [
                self.renamed.get(name, name)
                or ("" if _is_optional(schema, index) else self._new_name("unused"))
                for index, name in enumerate(node.outputs)
            ]
            attributes = dict(self._attributes(node))
            # The readers of fused operators give as attributes what later opsets take as inputs.
            for index, parameter in enumerate(schema.inputs if schema else ()):
                if schema and parameter.name in attributes.keys() - schema.attributes.keys():
                    inputs += [""] * (index + 1 - len(inputs))
                    inputs[index] = self._new_name(parameter.name)
                    array = self._in_dtype(np.asarray(attributes.pop(parameter.name)))
                    yield _constant(inputs[index], array)
            place = SCALES.get(node.operator, len(inputs))
            if self.dtype != FLOAT32 and any(inputs[place : place + 1]):
                yield _cast(inputs[place], scales := self._new_name("scales"), FLOAT32)
                inputs[place] = scales
            name = self._new_name(node.name) if node.name in self.node_names else node.name
            self.node_names.add(name)
            yield helper.make_node(node.operator, trimmed(inputs), outputs, name, **attributes)

    def _standard(self, node: Node) -> list[Node]:
        """The readers of fused operators use some that the file's opset may lack."""
        if _schema(node.operator, self.function.opset) or node.operator not in WRITTEN_OUT:
            return [node]
        nodes: list[Node] = []

        def op(kind: str, *operands: str | float) -> str:
            for x in operands:
                if not isinstance(x, str):
                    self.numbers.setdefault(x, self._new_name("number"))
            inputs = tuple([x if isinstance(x, str) else self.numbers[x] for x in operands])
            nodes.append(Node(kind, node.name, inputs, (self._new_name(kind),), {}))
            return nodes[-1].outputs[0]

        WRITTEN_OUT[node.operator](op, *node.inputs, **node.attributes)
        return [*nodes[:-1], nodes[-1]._replace(outputs=node.outputs)]

    def _attributes(self, node: Node) -> Iterator[tuple[str, Any]]:
        for name, value in node.attributes.items():
            if isinstance(value, np.ndarray):
                yield name, numpy_helper.from_array(self._in_dtype(value))
            elif node.operator == "Cast" and name == "to" and value in FLOAT_TYPES:
                yield name, helper.np_dtype_to_tensor_dtype(self.dtype)
            elif LISTED.get(node.operator) == name:
                yield name, value[0]
            elif value != []:
                yield name, value
        if node.operator == "ConstantOfShape" and not node.attributes:
            yield "value", numpy_helper.from_array(np.zeros(1, self.dtype))
        roles = ("then_branch", "else_branch") if node.operator == "If" else ("body",)
        for role, body in zip(roles, node.branches, strict=False):
            yield role, self._body(body, node.operator == "Loop")

    def _body(self, body: Body, counts: bool) -> onnx.GraphProto:
        nodes, outputs = list(self._nodes(body.nodes)), []
        # A branch may not hand on a value from outside as it is.
        for name in body.outputs:
            outputs.append(onnx.ValueInfoProto(name=self._new_name(name)))
            nodes.append(
                helper.make_node("Identity", [self.renamed.get(name, name)], [outputs[-1].name])
            )
        inputs = [onnx.ValueInfoProto(name=name) for name in body.inputs]
        if counts:
            inputs[:2] = map(declared, body.inputs, (np.int64, bool), ((), ()))
        return helper.make_graph(nodes, self._new_name("branch"), inputs, outputs)


def _schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    """None for an operator that only ONNX Runtime has in this opset."""
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


def _is_optional(schema: onnx.defs.OpSchema | None, index: int) -> bool:
    if schema is None:
        return index > 0
    output = schema.outputs[min(index, len(schema.outputs) - 1)]
    return bool(output.option == schema.FormalParameterOption.Optional)


def _cast(source: str, target: str, dtype: np.dtype[Any]) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=helper.np_dtype_to_tensor_dtype(dtype))


def _constant(name: str, array: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
