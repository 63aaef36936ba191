"""Reading an ONNX model: its file, its nested graphs, and the values that its constants give."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ..checks import Array
from ..conversion import CELLS, Unsupported
from ..storage.atomic import as_path, check_regular

# Operators whose output holds elements of their first input (for Concat, of all), unchanged.
MOVES = {
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# What exporters use to work out one shape from another.
SIZING = MOVES | {"Add", "Cast", "ConstantOfShape", "Equal", "Mul", "Shape", "Sub", "Where"}
# All that is ever evaluated: nothing that loops, draws at random or is defined by the file.
FOLDED = SIZING | {
    *("Abs", "CastLike", "Clip", "Constant", "DequantizeLinear", "Div", "Exp", "Gemm", "MatMul"),
    *("Neg", "Pad", "Pow", "Range", "Reciprocal", "ReduceL2", "ReduceSum", "Size", "Sqrt"),
}
# A file may have this many numbers computed from its constants, and a few more for each byte of
# them. The fixed shapes that it declares for data may come to the larger count.
FREE_CONSTANTS, FREE_DATA, ELEMENTS_PER_BYTE = 1 << 23, 1 << 28, 4
# Functions that call each other can expand exponentially.
FREE_INLINED_BYTES, INLINED_GROWTH, NODE_BYTES = 1 << 24, 16, 64
# Inputs up to this size may be shapes, axes or bounds, whose values decide an output's shape.
SHAPE_ELEMENTS = 1024


def read_model(source: Any) -> onnx.ModelProto:
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
        elif isinstance(source, str | os.PathLike):
            check_regular(source := as_path(source))
            # This refuses external data that lies outside the model's folder, or behind a link.
            model = onnx.load(source, format="protobuf")
        else:
            model = source
        if isinstance(model, onnx.ModelProto) and model.functions:
            _check_expansion(model)
            model = onnx.inliner.inline_local_functions(model)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"source is not an ONNX model, or is damaged: {error}") from error
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"source must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    if not model.graph.node:
        raise ValueError("source is not an ONNX model, or is damaged: it has no nodes")
    return model


def _subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for entry in node.attribute:
        for graph in [entry.g] if entry.HasField("g") else entry.graphs:
            yield entry.name, graph


def _check_expansion(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def expanded(key: tuple[str, str, str]) -> int:
        function = functions[key]
        return int(function.ByteSize()) + NODE_BYTES * len(function.node) + called(function.node)

    def called(nodes: Iterable[onnx.NodeProto]) -> int:
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            total += expanded(key) if key in functions else 0
            total += sum(called(graph.node) for _, graph in _subgraphs(node))
        return total

    allowed = FREE_INLINED_BYTES + INLINED_GROWTH * sum(f.ByteSize() for f in model.functions)
    if called(model.graph.node) > allowed:
        raise ValueError(f"its functions expand to more than {allowed} bytes")


def _stored_bytes(graph: onnx.GraphProto) -> int:
    tensors = [*graph.initializer, *(entry.t for node in graph.node for entry in node.attribute)]
    return sum(
        len(t.raw_data) + 4 * (len(t.float_data) + len(t.double_data) + len(t.int32_data))
        for t in tensors
    ) + sum(_stored_bytes(inner) for node in graph.node for _, inner in _subgraphs(node))


def operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def name_of(node: onnx.NodeProto) -> str:
    """A node without a name goes by its first output."""
    return str(node.name or next(filter(None, node.output), ""))


def title(node: onnx.NodeProto) -> str:
    return f"the {operator(node)} node {name_of(node)!r}"


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _require_loaded(tensor: onnx.TensorProto) -> None:
    if tensor.data_location == tensor.EXTERNAL:
        raise Unsupported(f"{tensor.name!r} is in an external file, so pass the model's path")


class Evaluator:
    """Runs single nodes with the onnx package, within a budget that the file's size sets."""

    def __init__(self, model: onnx.ModelProto) -> None:
        versions = [
            entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")
        ]
        self.opset = min(max(versions, default=1), onnx.defs.onnx_opset_version())
        earned = ELEMENTS_PER_BYTE * _stored_bytes(model.graph)
        self.budgets = {False: FREE_CONSTANTS + earned, True: FREE_DATA + earned}

    def spend(self, what: str, shape: Sequence[int], is_data: bool = False) -> None:
        self.budgets[is_data] -= math.prod(map(abs, shape))
        if self.budgets[is_data] < 0:
            raise Unsupported(f"{what} of shape {tuple(shape)} is too large to evaluate")

    def run(
        self, node: onnx.NodeProto, inputs: dict[str, Array], is_data: bool = False
    ) -> dict[str, Array]:
        for entry in node.attribute:
            for tensor in (entry.t, entry.sparse_tensor.values, entry.sparse_tensor.indices):
                _require_loaded(tensor)
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opset),
                node,
                {
                    name: helper.make_tensor_type_proto(
                        helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                    )
                    for name, array in inputs.items()
                },
                {
                    name: numpy_helper.from_array(array)
                    for name, array in inputs.items()
                    if array.size <= SHAPE_ELEMENTS
                },
                opset_imports=[helper.make_opsetid("", self.opset)],
            )
            for name in node.output:
                kind = types[name].tensor_type
                if not kind.HasField("shape") or any(d.dim_param for d in kind.shape.dim):
                    raise ValueError("the size of its output is unknown")
                self.spend("an output", [axis.dim_value for axis in kind.shape.dim], is_data)
            # A bare node would be read in the newest opset.
            value = helper.make_empty_tensor_value_info
            graph = helper.make_graph(
                [node], "_", [*map(value, inputs)], [*map(value, node.output)]
            )
            outputs = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, inputs)
        except MemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"cannot evaluate {title(node)}: {error!s:.300}") from error
        return dict(zip(node.output, map(np.asarray, outputs), strict=True))


class Scope:
    """A graph's names, and through `outer` those of the graphs around it."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        evaluator: Evaluator,
        outer: Scope | None = None,
        role: str = "",
    ) -> None:
        self.graph, self.evaluator, self.outer, self.role = graph, evaluator, outer, role
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {entry.name: entry for entry in graph.input if entry.name not in self.tensors}
        self.producers = {name: node for node in graph.node for name in node.output}
        self._values: dict[str, Array] = {}
        self._constants = set(self.tensors)
        for node in graph.node:
            if operator(node) in FOLDED and all(map(self.is_constant, filter(None, node.input))):
                self._constants.update(node.output)

    def recurrent_nodes(self) -> Iterator[tuple[onnx.NodeProto, Scope]]:
        for node in self.graph.node:
            if operator(node) in CELLS:
                yield node, self
            for attribute, graph in _subgraphs(node):
                role = f"the {attribute} of {title(node)}"
                yield from Scope(graph, self.evaluator, self, role).recurrent_nodes()

    def place(self) -> str:
        """The branches and bodies that this graph is in, innermost first, to follow a name."""
        return "" if self.outer is None else f" in {self.role}{self.outer.place()}"

    def _home(self, name: str) -> Scope:
        own = name in self.tensors or name in self.inputs or name in self.producers
        return self if own or self.outer is None else self.outer._home(name)

    def is_constant(self, name: str) -> bool:
        return name in self._home(name)._constants

    def constant(self, name: str) -> Array:
        home = self._home(name)
        if name not in home._constants:
            raise Unsupported(f"its input {name!r} must be computed from constants")
        if name in home.tensors and name not in home._values:
            _require_loaded(tensor := home.tensors[name])
            try:
                home._values[name] = numpy_helper.to_array(tensor)
            except (ValueError, TypeError, KeyError) as error:
                raise ValueError(f"the tensor {name!r} is damaged: {error}") from error
        elif name not in home._values:
            node = home.producers[name]
            inputs = {read: home.constant(read) for read in node.input if read}
            home._values |= self.evaluator.run(node, inputs)
        # Each use makes a copy, and a small file can use one large tensor many times.
        self.evaluator.spend(f"the tensor {name!r}", home._values[name].shape)
        return home._values[name]

    def fixed_values(self, name: str) -> Iterator[Array]:
        """The constants that are copied into a value, perhaps to a size that the input sets."""
        pending, seen = [(self, name)], set()
        while pending:
            scope, name = pending.pop()
            if (key := (scope := scope._home(name), name)) in seen:
                continue
            seen.add(key)
            node = scope.producers.get(name, onnx.NodeProto())
            if scope.is_constant(name):
                yield scope.constant(name)
            elif operator(node) == "ConstantOfShape":
                yield scope.evaluator.run(node, {node.input[0]: np.ones(1, np.int64)})[name]
            elif operator(node) in MOVES | {"Cast"}:
                reads = node.input if node.op_type == "Concat" else node.input[:1]
                pending += [(scope, read) for read in reads]
