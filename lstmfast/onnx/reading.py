"""From the onnx package's messages to plain nodes and arrays."""

from __future__ import annotations

import contextlib
import functools
import graphlib
import itertools
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..checks import Array, Arrays
from ..conversion import CELLS, Unsupported, quote
from ..graph.limits import within_limits
from ..graph.tracing import Declared, read_input
from ..graph.values import spend
from .function import OnnxFunction, bind_node, is_true, needed, run
from .fused import unfused
from .nodes import Body, Node, every_node
from .operators import DTYPES, OPERATORS
from .roles import fixed_tables, weights_among

OLDEST_OPSET = 7
# Operators whose output holds elements of their first input (for Concat, of all).
MOVES = {
    *("Concat", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
# Attributes of old opsets that change nothing.
OBSOLETE = {"consumed_inputs", "output_sequence", "broadcast", "is_test"}
# Attributes of one number that later opsets take as an input, which is read as a list.
LISTED = {"TopK": "k", "DFT": "axis"}


def read_tensor(tensor: onnx.TensorProto) -> Array:
    """Floats come as float32 or float64, and integers of under a byte as int8."""
    if tensor.data_location == tensor.EXTERNAL:
        raise Unsupported(f"{tensor.name!r} is in an external file, so pass the model's path")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"the tensor {tensor.name!r} is damaged: {error}") from error
    if "float" in array.dtype.name:
        return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    return array.astype(np.int8) if array.dtype.kind == "V" else array


def _read_sparse(sparse: onnx.SparseTensorProto) -> Array:
    values, places = read_tensor(sparse.values), read_tensor(sparse.indices)
    spend(abs(int(np.prod(list(sparse.dims), dtype=object))), is_known=True)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    if places.ndim == 1:
        array.flat[places] = values
    else:
        array[tuple(places.T)] = values
    return array


def _read_attribute(entry: onnx.AttributeProto) -> Any:
    if entry.type in (entry.TENSOR, entry.SPARSE_TENSOR):
        is_dense = entry.type == entry.TENSOR
        return read_tensor(entry.t) if is_dense else _read_sparse(entry.sparse_tensor)
    value = helper.get_attribute_value(entry)
    if entry.type == entry.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if entry.type == entry.STRING else value


def _read_declared(entry: onnx.ValueInfoProto) -> Declared | None:
    """None for what is no tensor of numbers."""
    kind = entry.type.tensor_type
    if kind.elem_type not in DTYPES:
        return None
    axes = [
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or None for axis in kind.shape.dim
    ]
    return Declared(
        tuple(axes) if kind.HasField("shape") else None, np.dtype(DTYPES[kind.elem_type])
    )


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in [entry.g for entry in node.attribute if entry.type == entry.GRAPH]:
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(*[inner.output for inner in graph.node])
        names = itertools.chain(*map(names_read, graph.node), [y.name for y in graph.output])
        yield from (name for name in names if name not in own)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """Each after those that it reads. Float16 converters put their casts at the end of a file."""
    givers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {
        k: [givers[x] for x in names_read(node) if x in givers] for k, node in enumerate(nodes)
    }
    if any(giver > index for index, own in needs.items() for giver in own):
        # A circle is refused later, with the name of a node in it.
        with contextlib.suppress(graphlib.CycleError):
            return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    return nodes


class OnnxFile:
    """A model's nodes and tensors. Names within subgraphs are changed where they would clash."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        own = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
        self.opset = max(own, default=1)
        self.tensors: Arrays = {}
        self._taken = {name for node in graph.node for name in node.output}
        self._taken |= {entry.name for entry in (*graph.input, *graph.initializer)}
        self._faults: dict[str, str] = {}
        self._count = itertools.count()
        with within_limits(0, 0):
            self.nodes, self.outputs, _ = self._read_body(graph, ChainMap(), is_inner=False)
        self.inputs = [entry.name for entry in graph.input if entry.name not in self.tensors]

    def limits(self) -> contextlib.AbstractContextManager[None]:
        count = sum(1 for _ in every_node(self.nodes))
        return within_limits(count, sum(array.size for array in self.tensors.values()))

    def new_name(self, name: str) -> str:
        own = name
        while own and own in self._taken:
            own = f"{name}#{next(self._count)}"
        self._taken.add(own)
        return own

    def _read_body(
        self, graph: onnx.GraphProto, names: ChainMap[str, str], is_inner: bool = True
    ) -> Body:
        def give(name: str) -> str:
            names[name] = self.new_name(name) if is_inner else name
            self._taken.add(name)
            return names[name]

        given = tuple([give(entry.name) for entry in graph.input])
        self.tensors |= {give(tensor.name): read_tensor(tensor) for tensor in graph.initializer}
        self.tensors |= {give(t.values.name): _read_sparse(t) for t in graph.sparse_initializer}
        nodes = []
        for node in _in_order(graph.node):
            kind = (
                node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
            )
            attributes = {
                entry.name: _read_attribute(entry)
                for entry in node.attribute
                if entry.type != entry.GRAPH and entry.name not in OBSOLETE
            }
            # "then_branch" sorts after "else_branch".
            inner = sorted([e for e in node.attribute if e.type == e.GRAPH], key=lambda e: e.name)
            branches = tuple([self._read_body(e.g, names.new_child()) for e in inner[::-1]])
            inputs = tuple([names.get(name, name) for name in node.input])
            outputs = tuple(map(give, node.output))
            if kind == "Constant" and len(attributes) == len(outputs) == 1:
                ((key, value),) = attributes.items()
                self.tensors[outputs[0]] = np.asarray(value, np.float32 if "float" in key else None)
                continue
            if kind in LISTED and LISTED[kind] in attributes:
                attributes[LISTED[kind]] = [attributes[LISTED[kind]]]
            name = node.name or next(filter(None, node.output), "")
            own = Node(kind, name, inputs, outputs, attributes, branches)
            nodes += unfused(own, self.new_name, self.tensors)
        return Body(tuple(nodes), tuple([names.get(y.name, y.name) for y in graph.output]), given)

    def function(
        self,
        constants: Mapping[str, Any] | None = None,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        dtype: np.dtype[Any] | None = None,
    ) -> tuple[OnnxFunction, Arrays, np.dtype[Any]]:
        """The part between these values, its weights, and the dtype to compute in.

        A `dtype` that is given replaces every kind of float among the inputs and outputs.
        """
        if self.opset < OLDEST_OPSET:
            raise Unsupported(
                f"the model has opset {self.opset}, and the oldest that is read is {OLDEST_OPSET}: "
                "convert it with onnx.version_converter"
            )
        constants, given = dict(constants or {}), list(inputs or ())
        wanted = list(self.outputs if outputs is None else outputs)
        ends = {*constants, *given}
        declared = self.declared([*constants, *given, *wanted])
        tensors = {name: x for name, x in self.tensors.items() if name not in ends}
        for name, value in constants.items():
            array = read_input(name, value, declared[name]).copy()
            tensors[name] = array.astype(np.float32) if array.dtype == np.float16 else array
        nodes = tuple([
            node._replace(outputs=tuple(["" if y in ends else y for y in node.outputs]))
            for node in self.nodes
        ])  # fmt: skip
        with self.limits():
            nodes = self._simplified(needed(nodes, set(wanted)), tensors, dict(tensors))
        nodes = needed(nodes, read := set(wanted))

        # A whole file keeps the inputs that it never reads, as its callers pass them.
        is_whole = inputs is None and outputs is None
        given += [x for x in self.inputs if x not in ends and (is_whole or x in read)]
        declared |= self.declared(given)
        if dtype is not None:
            declared = {
                name: own._replace(dtype=dtype) if own.dtype.kind == "f" else own
                for name, own in declared.items()
            }
        tensors = {name: array for name, array in tensors.items() if name in read}
        if dtype == np.float64:
            # Or what a constant makes of a weight would be rounded.
            tensors |= {name: x.astype(dtype) for name, x in tensors.items() if x.dtype.kind == "f"}
        weights = weights_among(tensors, nodes)
        function = OnnxFunction(
            nodes,
            {name: declared[name] for name in given},
            {name: declared[name] for name in wanted},
            {name: array for name, array in tensors.items() if name not in weights},
            tuple(weights),
            self.opset,
            fixed_tables(weights, nodes),
        )
        kinds = {x.dtype for x in weights.values()} | {x.dtype for x in function.inputs.values()}
        dtype = dtype or np.dtype("d" if np.dtype("d") in kinds else "f")
        return function, weights, dtype

    def declared(self, names: Iterable[str]) -> dict[str, Declared]:
        graph, names = self.model.graph, list(names)
        entries = {entry.name: entry for entry in (*graph.output, *graph.input)}
        inner = {name for node in graph.node for name in node.output}
        inner |= {tensor.name for tensor in graph.initializer}
        if unknown := [name for name in names if name not in entries and name not in inner]:
            for node in graph.node:
                if node.name and node.name in unknown:
                    raise ValueError(
                        f"{node.name!r:.200} is a node, and a value must be named: it reads "
                        f"{quote(node.input):.600} and gives {quote(node.output):.600}"
                    )
            raise ValueError(
                f"the model has no value {quote(unknown):.300}. Its inputs are "
                f"{quote(self.inputs):.600} and its outputs {quote(self.outputs):.600}"
            )
        if any(name not in entries for name in names):
            with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
                graph = onnx.shape_inference.infer_shapes(self.model).graph
            entries = {entry.name: entry for entry in graph.value_info} | entries
        declared = {}
        for name in names:
            if name not in entries and name in self.tensors:
                own: Declared | None = Declared(self.tensors[name].shape, self.tensors[name].dtype)
            elif name not in entries or not entries[name].type.WhichOneof("value"):
                own = Declared(None, np.dtype(np.float32))
            else:
                own = _read_declared(entries[name])
            if own is None:
                raise Unsupported(f"{name!r:.200} must be a tensor of real numbers")
            declared[name] = own
        return declared

    def _simplified(
        self, nodes: Sequence[Node], tensors: Arrays, known: MutableMapping[str, Any]
    ) -> tuple[Node, ...]:
        """Without the branches that constants rule out, and with quantized weights as floats."""
        left: list[Node] = []
        for node in nodes:
            if node.operator == "If" and len(node.branches) == 2 and node.inputs[:1]:
                if node.inputs[0] in known:
                    inner, results, _ = node.branches[not is_true(known[node.inputs[0]])]
                    pairs = zip(results, node.outputs, strict=True)
                    copies = [Node("Identity", node.name, (x,), (y,), {}) for x, y in pairs if y]
                    left += self._simplified([*inner, *copies], tensors, known)
                    continue
                branches = [
                    own._replace(nodes=self._simplified(own.nodes, tensors, known))
                    for own in node.branches
                ]
                node = node._replace(branches=tuple(branches))
            elif _fold(node, known, self.opset) and node.operator == "DequantizeLinear":
                tensors[node.outputs[0]] = known[node.outputs[0]]
                continue
            left.append(node)
        return tuple(left)

    @functools.cached_property
    def known(self) -> Arrays:
        """The tensors, and all that follows from them alone."""
        known = dict(self.tensors)
        with self.limits():
            for node in every_node(self.nodes):
                _fold(node, known, self.opset, self._faults)
        return known

    def constant(self, name: str) -> Array:
        if name not in self.known:
            raise Unsupported(
                self._faults.get(name, f"its input {name!r:.200} must be computed from constants")
            )
        # Each use makes a copy, and a small file can use one large tensor many times.
        spend(self.known[name].size, is_known=True)
        return self.known[name]

    @functools.cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in every_node(self.nodes) for name in node.outputs}

    def sources(self, name: str, ends: Container[str] = ()) -> Iterator[Array | str]:
        """What is copied into a value, perhaps to a size that inputs set: constants, or names."""
        pending, seen = [name], set()
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            node = None if name in self.known or name in ends else self._producers.get(name)
            if node and node.operator == "ConstantOfShape":
                yield node.attributes.get("value", np.zeros(1))
            elif node and node.operator in (*MOVES, "Cast", "Expand", "Tile"):
                pending += node.inputs if node.operator == "Concat" else node.inputs[:1]
            else:
                yield self.constant(name) if name in self.known else name


def _fold(node: Node, known: Any, opset: int, faults: dict[str, str] | None = None) -> bool:
    """Add the node's outputs to `known`, if they follow from that."""
    if node.operator not in OPERATORS or node.operator in CELLS:
        return False
    try:
        if not all(name in known for name in node.inputs if name):
            return False
        OPERATORS[node.operator].check(node)
        run([bind_node(node, opset)], known)
    except ValueError as error:
        # It matters only if the node turns out to be needed.
        if faults is not None:
            faults |= dict.fromkeys(node.outputs, str(error))
        return False
    return True
