"""A whole ONNX graph as a chain of layers."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto

from ..checks import Array
from ..conversion import CELLS, Unsupported, altered, dtype_for, reproducing
from ..layers import (
    Activation,
    Dense,
    Embedding,
    LastPool,
    Layer,
    MaxPool,
    MeanPool,
    Merge,
    Softmax,
)
from ..layers.recurrent import Recurrent
from .cells import ACTIVATIONS, inputs_of, read_activation
from .graph import MOVES, SIZING, Scope, attributes, operator, title
from .labels import Block, Labels

INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# How exporters write "to the end" in a Slice, at the least.
OPEN_END = 2**31 - 1


class ChainReader:
    def __init__(
        self,
        scope: Scope,
        read_recurrent: Callable[[onnx.NodeProto, Scope], Recurrent],
        dtype: DTypeLike | None,
        backend: str,
    ) -> None:
        self.scope, self.read_recurrent = scope, read_recurrent
        self.dtype, self.backend = dtype, backend
        self.labels = Labels(scope.evaluator)
        # The values that hold data, as labels; and those that depend on the data's shape only.
        self.data: dict[str, Array] = {}
        self.sized: dict[str, Array] = {}
        # The latter again, as if every free axis were twice as long.
        self.doubled: dict[str, Array] = {}
        self.transposed: set[str] = set()
        self.recurrent_outputs: dict[str, Block] = {}
        self.lengths: set[str | None] = set()
        self.caveats: list[str] = []
        self._label_inputs()

    def read(self) -> list[Layer]:
        for node in self.scope.graph.node:
            if not all(map(self.scope.is_constant, node.output)):
                with reproducing(title(node)):
                    self._follow(node)
        with reproducing("the graph's outputs"):
            result = self._result()
        if result.has_lengths and result.labels.ndim == 3 and not result.layers[-1].uses_time:
            self.caveats.append(
                "beyond each sequence's length the imported model gives zeros, "
                "where the graph applies its last layers to zeros"
            )
        return _fused(result.layers)

    def _label_inputs(self) -> None:
        """Free axes get sizes that nothing else in the graph has, by which they are recognised."""
        shapes = {
            name: entry.type.tensor_type.shape.dim for name, entry in self.scope.inputs.items()
        }
        taken = {size for tensor in self.scope.tensors.values() for size in tensor.dims if size}
        taken |= {axis.dim_value for axes in shapes.values() for axis in axes if axis.dim_value}
        sizes = (n for n in itertools.count(11, 2) if all(size % n for size in taken))
        self.free: dict[object, int] = {}
        for name, axes in shapes.items():
            shape = []
            for index, axis in enumerate(axes):
                key = axis.dim_param or (name, index)
                if axis.dim_value <= 0 and key not in self.free:
                    self.free[key] = next(sizes)
                shape.append(self.free.get(key, axis.dim_value))
            is_integer = self.scope.inputs[name].type.tensor_type.elem_type in INTEGERS
            is_single = len(shape) + is_integer == 2
            block = Block(np.empty(0), name, is_integer=is_integer, is_single=is_single)
            with reproducing(f"the input {name!r}"):
                if not shape:
                    raise Unsupported("the graph must declare its axes")
                block = self.labels.add(block, (*[1] * is_single, *shape))
            self.data[name] = block.labels.reshape(shape)

    def _follow(self, node: onnx.NodeProto) -> None:
        kind, reads = operator(node), [name for name in node.input if name]
        carried = [name for name in reads if name in self.data]
        if kind in CELLS:
            self._recurrent(node)
        elif kind == "Shape" or (kind in SIZING and not carried):
            self._size(node)
        elif kind in MOVES and carried == (reads if kind == "Concat" else reads[:1]):
            self._require_any_length(node)
            self.data |= self._evaluate(node, self.sized)
        elif kind == "Gather" and carried == reads[1:] and not attributes(node).get("axis"):
            self.data[node.output[0]] = self._embedding(self.scope.constant(reads[0]), carried[0])
        elif carried and kind in ("Add", "Sub", "Mul", "Div"):
            self.data[node.output[0]] = self._arithmetic(kind, *reads)
        elif carried == reads[:1] != []:
            self.data[node.output[0]] = self._layer(kind, self.data[reads[0]], reads[1:], node)
        else:
            raise Unsupported("no layer of ours computes it")
        if kind == "Transpose" or not self.transposed.isdisjoint(reads[:1]):
            self.transposed.update(node.output)

    def _evaluate(self, node: onnx.NodeProto, sized: dict[str, Array]) -> dict[str, Array]:
        known = ChainMap(self.data, sized)
        inputs = {n: known[n] if n in known else self.scope.constant(n) for n in node.input if n}
        return self.scope.evaluator.run(node, inputs, is_data=True)

    def _size(self, node: onnx.NodeProto) -> None:
        self.sized |= self._evaluate(node, self.sized)
        doubled = self._evaluate(node, self.doubled)
        if node.op_type == "Shape" and node.input[0] in self.data:
            doubled = {name: self._double(shape) for name, shape in doubled.items()}
        self.doubled |= doubled

    def _double(self, sizes: Any) -> Any:
        """What these sizes would be if every free axis were twice as long."""
        return sizes * 2 ** sum(sizes % n == 0 for n in self.free.values())

    def _require_any_length(self, node: onnx.NodeProto) -> None:
        """x[:100] keeps everything at the size that is tried here, but not at every size."""
        shape = self.data[node.input[0]].shape
        cuts = zip(self._cuts(node, self.sized), self._cuts(node, self.doubled), strict=True)
        for (axis, role, value), (_, _, doubled) in cuts:
            size, doubled_size = shape[axis], self._double(shape[axis])
            if value != doubled:
                # Only the length itself and the last position are the same at every length.
                if role == "steps" or not size - value == doubled_size - doubled in (0, 1):
                    raise Unsupported("it cuts at a position computed from a free length")
            elif size != doubled_size and abs(value) > 1:
                if role == "steps":
                    raise Unsupported(f"it cuts an axis of free length in steps of {value}")
                if role == "parts":
                    raise Unsupported(f"it cuts an axis of free length into {value} parts")
                if abs(value) < OPEN_END:
                    raise Unsupported(
                        f"it cuts an axis of free length at the fixed position {value}"
                    )

    def _cuts(self, node: onnx.NodeProto, sized: dict[str, Array]) -> list[tuple[int, str, int]]:
        """The axis, role and value of each number that says where a node cuts."""
        given = attributes(node)
        if node.op_type == "Split":
            return [(given.get("axis", 0), "parts", len(node.output))]
        roles = {"Gather": ["indices"], "Slice": ["starts", "ends", "axes", "steps"]}
        for role, name in zip(roles.get(node.op_type, []), node.input[1:], strict=False):
            if name:
                values = sized[name] if name in sized else self.scope.constant(name)
                given[role] = values.ravel().tolist()
        if node.op_type == "Gather":
            return [(given.get("axis", 0), "indices", index) for index in given["indices"]]
        return [
            (axis, role, value)
            for role in ("starts", "ends", "steps")
            for axis, value in zip(given.get("axes", itertools.count()), given.get(role, []))  # noqa: B905
        ]

    def _fresh(self, block: Block, shape: tuple[int, ...], swapped: bool) -> Array:
        labels = self.labels.add(block, shape).labels
        return labels.swapaxes(0, 1) if swapped else labels

    def _apply(self, x: Array, layer: Layer) -> Array:
        """The labels of a layer that treats each step alone, arranged like those of its input."""
        block, swapped = self.labels.locate(x)
        width = block.labels.shape[-1]
        along_features = not isinstance(layer, Activation)
        fits = x.shape[-1:] == (width,) == (layer.input_size or width,)
        if block.is_integer or (along_features and not fits):
            raise Unsupported(f"it must work on the {width} features of one step at a time")
        shape = (*block.labels.shape[:-1], layer.output_size or width)
        y = self._fresh(block.then(layer), shape, swapped)
        return y.reshape((*x.shape[:-1], -1) if along_features else x.shape)

    def _embedding(self, table: Array, tokens: str) -> Array:
        block, swapped = self.labels.locate(self.data[tokens])
        if table.ndim != 2 or not block.is_integer:
            raise Unsupported(f"it must look up rows of a matrix, got shape {table.shape}")
        dtype, parameters = dtype_for(table, self.dtype), {"weight": table.astype(np.float64)}
        layer = Embedding(*table.shape, dtype=dtype, parameters=parameters)
        shape = (*block.labels.shape, table.shape[1])
        y = self._fresh(block.then(layer, is_integer=False), shape, swapped)
        return y.reshape(*self.data[tokens].shape, -1)

    def _dense(self, x: Array, weight: Array, scale: float = 1.0) -> Array:
        if weight.ndim != 2:
            raise Unsupported(f"its weight must be a matrix, got shape {weight.shape}")
        layer = Dense(
            *weight.shape[::-1],
            bias=False,
            dtype=dtype_for(weight, self.dtype),
            backend=self.backend,
            parameters={"weight": scale * weight.astype(np.float64)},
        )
        return self._apply(x, layer)

    def _arithmetic(self, kind: str, left: str, right: str) -> Array:
        if left in self.data and right in self.data:
            halves = self.data[left], self.data[right]
            if kind not in ("Add", "Mul") or halves[0].shape != halves[1].shape:
                raise Unsupported("it joins two branches")
            merge = Merge(halves[0].shape[-1], "sum" if kind == "Add" else "product")
            return self._apply(np.concatenate(halves, -1), merge)
        if kind in ("Add", "Mul") and right in self.data:
            left, right = right, left
        if left not in self.data:
            raise Unsupported("it must have the constant on the right")
        x, operand = self.data[left], self.scope.constant(right)
        if kind in ("Add", "Sub"):
            return self._shift(x, operand if kind == "Add" else -operand)
        scale = _per_feature(x, operand if kind == "Mul" else 1 / operand)
        if operand.size == 1:
            return self._apply(x, Activation(("linear", float(scale[0]))))
        return self._diagonal(x, scale)

    def _diagonal(self, x: Array, scale: Array) -> Array:
        self.scope.evaluator.spend("a diagonal matrix", scale.shape * 2)
        return self._dense(x, np.diag(scale))

    def _shift(self, x: Array, offset: Array) -> Array:
        bias, (block, swapped) = _per_feature(x, offset), self.labels.locate(x)
        last = block.layers[-1] if block.layers else None
        if isinstance(last, Dense) and not last.config()["bias"] and len(bias) == last.output_size:
            biased = altered(last, {"bias": bias.astype(np.float64)}, bias=True)
            block = block.then(layers=(*block.layers[:-1], biased))
            return self._fresh(block, block.labels.shape, swapped).reshape(x.shape)
        if offset.size == 1:
            return self._apply(x, Activation(("linear", 1.0, float(bias[0]))))
        return self._shift(self._diagonal(x, np.ones_like(bias)), offset)

    def _layer(self, kind: str, x: Array, operands: list[str], node: onnx.NodeProto) -> Array:
        given, constant = attributes(node), self.scope.constant
        if kind == "MatMul":
            return self._dense(x, constant(operands[0]).T)
        if kind == "Gemm":
            weight = constant(operands[0])
            weight = weight if given.get("transB") else weight.T
            y = self._dense(x.T if given.get("transA") else x, weight, given.get("alpha", 1.0))
            if operands[1:]:
                return self._shift(y, given.get("beta", 1.0) * constant(operands[1]))
            return y
        if kind in ACTIVATIONS:
            numbers = [[given[key]] if key in given else [] for key in ("alpha", "beta")]
            return self._apply(x, Activation(read_activation(kind, numbers)))
        if kind in ("Softmax", "LogSoftmax"):
            axis = given.get("axis", -1 if self.scope.evaluator.opset >= 13 else 1)
            if axis not in (-1, x.ndim - 1):
                raise Unsupported(f"it must work on the last axis, got axis={axis}")
            return self._apply(x, Softmax(log=kind == "LogSoftmax"))
        if kind in ("ReduceMean", "ReduceMax"):
            axes = constant(operands[0]).tolist() if operands else given.get("axes", [])
            y = self._pool(x, MeanPool() if kind == "ReduceMean" else MaxPool(), axes)
            return np.expand_dims(y, axes) if given.get("keepdims", 1) else y
        if kind == "Dropout" and not (node.input[2:] and constant(node.input[2])):
            return x
        if kind == "Cast":
            kinds = {block.is_integer for block in self.labels.owners(x)}
            floats = (TensorProto.FLOAT, TensorProto.DOUBLE)
            if given["to"] in (INTEGERS if kinds == {True} else floats):
                return x
        raise Unsupported("no layer of ours computes it")

    def _pool(self, x: Array, layer: Layer, axes: list[int]) -> Array:
        block, swapped = self.labels.locate(x)
        own = block.labels.swapaxes(0, 1) if swapped else block.labels
        time = int(bool(block.batch_first) != swapped)
        known = block.batch_first is not None and own.shape == x.shape and x.ndim == 3
        if not known or block.has_lengths or axes not in ([time], [time - 3]):
            raise Unsupported("it must reduce the time axis alone, without sequence_lens")
        return self.labels.add(block.then(layer), (x.shape[1 - time], x.shape[2])).labels

    def _recurrent(self, node: onnx.NodeProto) -> None:
        layer, reads = self.read_recurrent(node, self.scope), inputs_of(node)
        x, layout = self.data.get(reads["X"]), layer.batch_first
        if x is None or x.ndim != 3 or x.shape[2] != layer.input_size:
            raise Unsupported(f"its X must be a sequence of {layer.input_size} features")
        block, swapped = self.labels.locate(x)
        if x.shape[:2] == (1, 1):
            swapped = reads["X"] in self.transposed
            swapped = swapped if block.batch_first is None else block.batch_first != layout
        batch_first = layout != swapped or (block.is_single and x.shape[:2] == (1, 1))
        shape = (*(x.shape[1::-1] if swapped else x.shape[:2]), x.shape[2])
        expected = True if block.is_single else block.batch_first
        if block.labels.shape != shape or block.is_integer or expected not in (None, batch_first):
            raise Unsupported("its X must keep the batch and time axes of the graph's input")
        has_lengths = self._side_inputs(reads, block.origin, x.shape[layout])

        layer = altered(layer, {}, batch_first=batch_first)  # type: ignore[assignment]
        block = block.then(layer, batch_first=batch_first, has_lengths=has_lengths)
        y = self.labels.add(block, (*shape[:2], layer.output_size))
        steps = y.labels.swapaxes(0, 1) if swapped else y.labels
        steps = steps.reshape(*x.shape[:2], -1, layer.hidden_size)
        outputs = [steps if layout else steps.swapaxes(1, 2)]
        for letter in "hc":
            final = block.then(LastPool(_direction(layer)), state=letter)
            final = self.labels.add(final, (shape[1 - batch_first], layer.output_size))
            state = final.labels.reshape(len(final.labels), -1, layer.hidden_size)
            outputs.append(state if layout else state.swapaxes(0, 1))
        self.data |= {
            name: value for name, value in zip(node.output, outputs, strict=False) if name
        }
        self.recurrent_outputs[node.output[0] or title(node)] = y

    def _side_inputs(self, reads: dict[str, str], origin: str, steps: int) -> bool:
        """Whether there are lengths. They and the states must be the caller's to pass."""
        lengths = None
        for role in ("sequence_lens", "initial_h", "initial_c"):
            name = reads.get(role, "")
            if name in self.data:
                blocks = self.labels.owners(self.data[name])
                if any(block.layers or block.origin == origin for block in blocks):
                    raise Unsupported(f"its {role} must be an input of the graph, not computed")
                if role == "sequence_lens":
                    lengths = self.labels.locate(self.data[name])[0].origin
            elif name in self.sized:
                # Constants that are merely repeated have been looked at with the weights.
                idle = steps if role == "sequence_lens" else 0
                if (self.sized[name] != idle).any() and not list(self.scope.fixed_values(name)):
                    raise Unsupported(f"its {role} is computed from the input's shape")
            elif role == "sequence_lens" and name and (self.scope.constant(name) != steps).any():
                lengths = name
        self.lengths.add(lengths)
        if len(self.lengths) > 1:
            raise Unsupported("its sequence_lens must be that of the recurrent nodes before it")
        return lengths is not None

    def _result(self) -> Block:
        """The one output that is not a final state."""
        names = [entry.name for entry in self.scope.graph.output]
        if fixed := [name for name in names if name not in self.data]:
            raise Unsupported(f"{fixed} do not depend on the input")
        main = [n for n in names if not all(b.state for b in self.labels.owners(self.data[n]))]
        if len(main) > 1:
            raise Unsupported(f"all but one must be final states, got {main}")
        main = main or [name for name in names[:1] if self.data[name].ndim <= 2]
        if not main and self.recurrent_outputs:
            result = [*self.recurrent_outputs.values()][-1]
        elif main and main[0] in self.recurrent_outputs:
            result = self.recurrent_outputs[main[0]]
        elif main:
            result, swapped = self.labels.locate(y := self.data[main[0]])
            if _long_axes(y) != _long_axes(result.labels) or (
                swapped and min(result.labels.shape[:2]) > 1
            ):
                raise Unsupported(f"{main[0]!r} must have the batch and time axes of the input")
        if not (main or self.recurrent_outputs) or not result.layers:
            raise Unsupported("no layer lies between them and the input")
        if sum(isinstance(x, Recurrent) for x in result.layers) < len(self.recurrent_outputs):
            raise Unsupported("some recurrent nodes are on another branch")
        return result


def _long_axes(array: Array) -> list[int]:
    return [size for size in array.shape if size > 1]


def _per_feature(x: Array, operand: Array) -> Array:
    along_last = operand.size == 1 or (operand.size,) == operand.shape[-1:] == x.shape[-1:]
    if operand.ndim > x.ndim or not along_last:
        raise Unsupported(f"its constant must have a value for each feature, got {operand.shape}")
    return np.broadcast_to(operand.ravel(), x.shape[-1:])


def _direction(layer: Recurrent) -> str:
    return "both" if layer.bidirectional else "reverse" if layer.reverse else "forward"


def _fused(layers: Sequence[Layer]) -> list[Layer]:
    """Exporters write a node for each level of a stack; one layer has the source's state again."""

    def kind(layer: Layer) -> dict[str, Any]:
        return layer.config() | {"input_size": type(layer), "num_layers": None}

    fused = [layers[0]]
    for layer in layers[1:]:
        last = fused[-1]
        if isinstance(last, Recurrent) and kind(last) == kind(layer):
            level = f"_l{last.num_layers}"
            added = {name.replace("_l0", level): a for name, a in layer.parameters().items()}
            fused[-1] = altered(last, added, num_layers=last.num_layers + 1)
        elif (
            isinstance(last, Recurrent)
            and isinstance(layer, LastPool)
            and layer.direction == _direction(last)
        ):
            fused[-1] = altered(last, {}, return_sequences=False)
        else:
            fused.append(layer)
    return fused
