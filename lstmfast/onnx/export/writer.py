"""Writing ONNX nodes as expressions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...cells.activations import ACTIVATIONS, Curve
from ...checks import Array
from ..reading import names_read

# The suffix of a stored matrix that is a parameter's transpose.
TRANSPOSED = ".T"

Step = Callable[..., Sequence[str]]


class Writer:
    """Collects a graph's nodes. An operand is a value's name, or numbers that become a constant."""

    def __init__(self, dtype: np.dtype[Any], counter: Iterator[int] | None = None) -> None:
        self.dtype, self.counter = dtype, counter or itertools.count()
        self.nodes: list[onnx.NodeProto] = []

    def several(self, count: int, kind: str, *operands: Any, **attributes: Any) -> list[str]:
        inputs = [item if isinstance(item, str) else self._constant(item) for item in operands]
        outputs = [f"{kind}_{next(self.counter)}" for _ in range(count)]
        self.nodes.append(helper.make_node(kind, trimmed(inputs), outputs, **attributes))
        return outputs

    def __call__(self, kind: str, *operands: Any, **attributes: Any) -> str:
        return self.several(1, kind, *operands, **attributes)[0]

    def _constant(self, numbers: Any) -> str:
        array = np.asarray(numbers)
        array = array.astype(self.dtype if array.dtype.kind == "f" and array.size else np.int64)
        return self("Constant", value=numpy_helper.from_array(array))

    def inner(self) -> Writer:
        """For the body of a Scan, which may read this graph's values."""
        return Writer(self.dtype, self.counter)

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def unsqueezed(self, x: str, first: int, count: int = 1) -> str:
        return self("Unsqueeze", x, range(first, first + count)) if count > 0 else x

    def scan(
        self, step: Step, states: Sequence[str], inputs: Sequence[str], reverse: bool = False
    ) -> list[str]:
        """The last states, and then whatever else `step` gives, stacked along time.

        `step` takes a writer, the states and a step of each input. It gives the next states first.
        """
        body, tag = self.inner(), f"step_{next(self.counter)}"
        names = [f"{tag}_{index}" for index in range(len(states) + len(inputs))]
        results = [body("Identity", result) for result in step(body, *names)]
        # Their types follow from those of the operands.
        takes, gives = ([onnx.ValueInfoProto(name=x) for x in own] for own in (names, results))
        return self.several(
            len(results), "Scan", *states, *inputs,
            body=helper.make_graph(body.nodes, tag, takes, gives), num_scan_inputs=len(inputs),
            scan_input_directions=[int(reverse)] * len(inputs),
            scan_output_directions=[int(reverse)] * (len(results) - len(states)),
        )  # fmt: skip

    def joined(self, parts: Sequence[str], axis: int) -> str:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis)

    def split(self, x: str, count: int, axis: int = -1) -> list[str]:
        return [x] if count == 1 else self.several(count, "Split", x, axis=axis)

    def named(
        self, name: str, value: str, shape: Sequence[Any], dtype: Any = None
    ) -> onnx.ValueInfoProto:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return declared(name, dtype or self.dtype, shape)

    def curve(self, x: str, curve: Curve) -> str:
        """Other than by the commonest operators, as runtimes lack the rest in float64."""
        if curve == ACTIVATIONS["relu"][0]:
            return self("Relu", x)
        y = x if curve.slope == 1 else self("Mul", x, curve.slope)
        if curve.curve in ("sigmoid", "tanh"):
            y = self(curve.curve.title(), y)
        elif curve.curve == "softsign":
            y = self("Div", y, self("Add", self("Abs", y), 1.0))
        elif curve.slope != 1:
            y = self("Where", self("Less", x, 0.0), y, x)
        y = y if curve.scale == 1 else self("Mul", y, curve.scale)
        y = y if curve.offset == 0 else self("Add", y, curve.offset)
        if math.isfinite(curve.low) or math.isfinite(curve.high):
            y = self("Clip", y, curve.low, curve.high)
        return y


def trimmed(inputs: list[str]) -> list[str]:
    """Without the absent ones at the end, on which ONNX Runtime may crash."""
    return trimmed(inputs[:-1]) if inputs[-1:] == [""] else inputs


def declared(name: str, dtype: Any, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


class Initializers:
    """The stored tensors. Each is written once, under the name of the parameter that it holds."""

    def __init__(self, op: Writer, parameters: Mapping[str, Array]) -> None:
        self.op, self.parameters = op, parameters
        self.arrays: dict[str, Array] = {}
        self._sources: dict[str, Sequence[str]] = {}

    def store(self, name: str, array: Array, sources: Sequence[str] = ()) -> str:
        """`sources` are the parameters that `from_onnx` gets back from it."""
        self.arrays[name], self._sources[name] = array, sources
        return name

    def parameters_in(self, graph: onnx.GraphProto) -> set[str]:
        return {name for tensor in graph.initializer for name in self._sources[tensor.name]}

    def plain(self, name: str) -> str:
        return self.store(name, self.parameters[name], [name])

    def transposed(self, name: str) -> str:
        if name in self.arrays:
            return self.op("Transpose", name)
        return self.store(name + TRANSPOSED, self.parameters[name].T, [name])


def graph_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    arrays: Mapping[str, Array],
) -> onnx.GraphProto:
    """With only the nodes and the arrays that the outputs need."""
    kept, read = [], {entry.name for entry in outputs}
    for node in reversed(nodes):
        if not read.isdisjoint(node.output):
            kept.append(node)
            read.update(names_read(node))
    stored = [numpy_helper.from_array(x, name) for name, x in arrays.items() if name in read]
    return helper.make_graph(kept[::-1], "lstmfast", inputs, outputs, stored)
