"""Recognising a whole ONNX graph as a chain of layers. In any doubt, it is none."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..checks import MALFORMED, Array
from ..conversion import CELLS, Unsupported, altered, dtype_for
from ..graph.values import spend, spending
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
from ..layers.stacks import Recurrent
from .cells import inputs_of
from .function import bind_node, run
from .labels import ENDS, Block, Flow, Labels, move
from .nodes import MAX_LISTED, Node
from .operators import DTYPES, OPERATORS
from .reading import MOVES, OnnxFile
from .recurrent import ACTIVATIONS, read_activation

ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


class ChainReader:
    """Whatever is no chain raises one of `MALFORMED`."""

    def __init__(
        self,
        file: OnnxFile,
        read_recurrent: Callable[[Node], Recurrent],
        dtype: DTypeLike | None,
        backend: str,
    ) -> None:
        self.file, self.read_recurrent = file, read_recurrent
        self.dtype, self.backend = dtype, backend
        self.labels = Labels()
        # The values that hold data; and those that follow from shapes, as arrays of objects.
        self.data: dict[str, Flow] = {}
        self.sized: dict[str, Array] = {}
        self.transposed: set[str] = set()
        self.recurrent_outputs: dict[str, Block] = {}
        self.lengths: set[str | None] = set()
        self.caveats: list[str] = []

    def read(self) -> list[Layer]:
        # Keras passes tokens as floats, and casts them.
        casts: dict[str, set[str]] = defaultdict(set)
        for node in self.file.nodes:
            for name in node.inputs if node.operator != "Shape" else ():
                casts[name].add(_cast_kind(node))
        for name, (shape, dtype) in self.file.declared(self.file.inputs).items():
            self._input(name, shape or (), "i" if casts[name] == {"i"} else dtype.kind)
        for node in self.file.nodes:
            if not all(name in self.file.known for name in node.outputs):
                OPERATORS[node.operator].check(node)
                self._follow(node)
        result = self._result()
        if result.has_lengths and result.labels.ndim == 3 and not result.layers[-1].uses_time:
            self.caveats.append(
                "beyond each sequence's length the imported model gives zeros, "
                "where the graph applies its last layers to zeros"
            )
        return _fused(result.layers)

    def _input(self, name: str, sizes: Sequence[int | str | None], kind: str) -> None:
        is_integer = kind in "iu"
        if not is_integer and (kind != "f" or not isinstance(sizes[-1], int)):
            raise Unsupported("its input must be tokens, or a fixed count of features")
        free = tuple([() if isinstance(n, int) else (f"{name} {k}",) for k, n in enumerate(sizes)])
        shape = [size if isinstance(size, int) else ENDS for size in sizes]
        is_single, symbols = len(shape) + is_integer == 2, Flow(np.empty(0), free).symbols
        block = Block(np.empty(0), name, symbols, is_integer=is_integer, is_single=is_single)
        block = self.labels.add_input(block, (*[1] * is_single, *shape))
        self.data[name] = Flow(block.labels.reshape(shape), free)

    def _follow(self, node: Node) -> None:
        kind, reads = node.operator, [name for name in node.inputs if name]
        carried, output = [name for name in reads if name in self.data], node.outputs[0]
        if kind in CELLS:
            self._recurrent(node)
        elif kind == "Shape" or not carried:
            # What cannot be followed is missed by any node that needs it.
            with contextlib.suppress(*MALFORMED):
                self.sized[output] = self._size(node)
        elif kind in MOVES and carried == (reads if kind == "Concat" else reads[:1]):
            numbers = [
                self._numbers(name) if name else None for name in node.inputs[len(carried) :]
            ]
            with spending(self.labels.allowance):
                moved = move(node, [self.data[name] for name in carried], numbers)
            self.data.update(zip(node.outputs, moved, strict=True))
        elif kind == "Gather" and carried == reads[1:] and not node.attributes.get("axis"):
            self.data[output] = self._embedding(self.file.constant(reads[0]), self.data[reads[1]])
        elif kind in ("Add", "Sub", "Mul", "Div"):
            self.data[output] = self._arithmetic(kind, *reads)
        elif carried == reads[:1]:
            self.data[output] = self._layer(kind, self.data[reads[0]], reads[1:], node)
        else:
            raise Unsupported("no layer of ours computes it")
        if kind == "Transpose" or not self.transposed.isdisjoint(reads[:1]):
            self.transposed.update(node.outputs)

    def _numbers(self, name: str) -> Array:
        numbers = self.sized[name] if name in self.sized else self.file.constant(name)
        if numbers.size > MAX_LISTED:
            raise Unsupported("it has too many numbers for a shape")
        return numbers.astype(object)

    def _size(self, node: Node) -> Array:
        kind, given, first = node.operator, node.attributes, node.inputs[0]
        if kind == "Shape":
            return np.array(self.data[first].sizes()[given.get("start") : given.get("end")], object)
        if _cast_kind(node) == "i":
            return self.sized[first]
        if kind in ARITHMETIC:
            a, b = map(self._numbers, node.inputs)
            spend(a.size * b.size, is_known=True)
            return np.asarray(ARITHMETIC[kind](a, b), object)
        if kind not in MOVES:
            raise Unsupported("it computes with a free size")
        tensors: dict[str, Any] = {
            name: self._numbers(name)
            if kind == "Concat" or name == first
            else self.file.known[name]
            for name in filter(None, node.inputs)
        }
        run([bind_node(node, self.file.opset)], tensors)
        return np.asarray(tensors[node.outputs[0]])

    def _fresh(self, block: Block, shape: tuple[int, ...], swapped: bool) -> Array:
        labels = self.labels.add(block, shape).labels
        return labels.swapaxes(0, 1) if swapped else labels

    def _apply(self, x: Flow, layer: Layer) -> Flow:
        """The labels of a layer that treats each step alone, arranged like those of its input."""
        block, swapped = self.labels.locate(x)
        width, along_features = block.labels.shape[-1], not isinstance(layer, Activation)
        fits = x.sizes()[-1:] == [width] == [layer.input_size or width]
        if block.is_integer or (along_features and not fits):
            raise Unsupported(f"it must work on the {width} features of one step at a time")
        shape = (*block.labels.shape[:-1], layer.output_size or width)
        y = self._fresh(block.then(layer), shape, swapped)
        own = x.labels.shape
        return Flow(y.reshape((*own[:-1], -1) if along_features else own), x.free)

    def _embedding(self, table: Array, tokens: Flow) -> Flow:
        block, swapped = self.labels.locate(tokens)
        if table.ndim != 2 or not block.is_integer:
            raise Unsupported("it must look up rows of a matrix")
        dtype, parameters = dtype_for(table, self.dtype), {"weight": table.astype(np.float64)}
        layer = Embedding(*table.shape, dtype=dtype, parameters=parameters)
        shape = (*block.labels.shape, table.shape[1])
        y = self._fresh(block.then(layer, is_integer=False), shape, swapped)
        return Flow(y.reshape(*tokens.labels.shape, -1), (*tokens.free, ()))

    def _dense(self, x: Flow, weight: Array, scale: float = 1.0) -> Flow:
        outputs, inputs = weight.shape
        dtype, own = dtype_for(weight, self.dtype), {"weight": scale * weight.astype(np.float64)}
        layer = Dense(
            inputs, outputs, bias=False, dtype=dtype, backend=self.backend, parameters=own
        )
        return self._apply(x, layer)

    def _arithmetic(self, kind: str, left: str, right: str) -> Flow:
        if left in self.data and right in self.data:
            a, b = self.data[left], self.data[right]
            if kind not in ("Add", "Mul") or a.sizes() != b.sizes() or a.free[-1]:
                raise Unsupported("it joins two branches")
            merge = Merge(a.labels.shape[-1], "sum" if kind == "Add" else "product")
            return self._apply(Flow(np.concatenate([a.labels, b.labels], -1), a.free), merge)
        if kind in ("Add", "Mul") and right in self.data:
            left, right = right, left
        x, operand = self.data[left], self.file.constant(right)
        if kind in ("Add", "Sub"):
            return self._shift(x, operand if kind == "Add" else -operand)
        with np.errstate(divide="raise"):
            scale = _per_feature(x, operand if kind == "Mul" else 1 / operand)
        if operand.size == 1:
            return self._apply(x, Activation(("linear", float(scale[0]))))
        return self._diagonal(x, scale)

    def _diagonal(self, x: Flow, scale: Array) -> Flow:
        spend(scale.size**2, is_known=True)
        return self._dense(x, np.diag(scale))

    def _shift(self, x: Flow, offset: Array) -> Flow:
        bias, (block, swapped) = _per_feature(x, offset), self.labels.locate(x)
        last = block.layers[-1] if block.layers else None
        if (
            isinstance(last, Dense)
            and not last.config()["bias"]
            and x.sizes()[-1] == last.output_size
        ):
            biased = altered(last, {"bias": bias.astype(np.float64)}, bias=True)
            block = block.then(layers=(*block.layers[:-1], biased))
            y = self._fresh(block, block.labels.shape, swapped)
            return Flow(y.reshape(x.labels.shape), x.free)
        if offset.size == 1:
            return self._apply(x, Activation(("linear", 1.0, float(bias[0]))))
        return self._shift(self._diagonal(x, np.ones_like(bias)), offset)

    def _layer(self, kind: str, x: Flow, operands: list[str], node: Node) -> Flow:
        given, constant = node.attributes, self.file.constant
        if kind == "MatMul":
            return self._dense(x, constant(operands[0]).T)
        if kind == "Gemm":
            weight = constant(operands[0])
            if given.get("transA"):
                x = Flow(x.labels.swapaxes(-1, -2), (*x.free[:-2], x.free[-1], x.free[-2]))
            y = self._dense(x, weight if given.get("transB") else weight.T, given.get("alpha", 1.0))
            if operands[1:]:
                return self._shift(y, given.get("beta", 1.0) * constant(operands[1]))
            return y
        if kind in ACTIVATIONS:
            numbers = [[given[key]] if key in given else [] for key in ("alpha", "beta")]
            return self._apply(x, Activation(read_activation(kind, numbers)))
        if kind in ("Softmax", "LogSoftmax"):
            if given.get("axis", -1 if self.file.opset >= 13 else 1) in (-1, len(x.free) - 1):
                return self._apply(x, Softmax(log=kind == "LogSoftmax"))
        elif kind in ("ReduceMean", "ReduceMax"):
            axes = constant(operands[0]).tolist() if operands else given.get("axes", [])
            y = self._pool(x, MeanPool() if kind == "ReduceMean" else MaxPool(), axes)
            return y.reshaped(np.expand_dims(y.labels, axes)) if given.get("keepdims", 1) else y
        elif kind == "Dropout" and not any(constant(name) for name in node.inputs[2:] if name):
            return x
        kinds = {"i" if block.is_integer else "f" for block in self.labels.owners(x.labels)}
        if kinds == {_cast_kind(node)}:
            return x
        raise Unsupported("no layer of ours computes it")

    def _pool(self, x: Flow, layer: Layer, axes: list[int]) -> Flow:
        block, swapped = self.labels.locate(x)
        own = block.labels.swapaxes(0, 1) if swapped else block.labels
        time = int(bool(block.batch_first) != swapped)
        known = block.batch_first is not None and own.shape == x.labels.shape and own.ndim == 3
        if not known or block.has_lengths or axes not in ([time], [time - 3]):
            raise Unsupported("it must reduce the time axis alone, without sequence_lens")
        pooled = self.labels.add(block.then(layer), (own.shape[1 - time], own.shape[2]))
        return Flow(pooled.labels, (x.free[1 - time], ()))

    def _recurrent(self, node: Node) -> None:
        layer, reads = self.read_recurrent(node), inputs_of(node)
        flow, layout = self.data[reads["X"]], layer.batch_first
        if flow.sizes()[2:] != [layer.input_size]:
            raise Unsupported(f"its X must be a sequence of {layer.input_size} features")
        x, (block, swapped) = flow.labels, self.labels.locate(flow)
        if x.shape[:2] == (1, 1):
            swapped = reads["X"] in self.transposed
            swapped = swapped if block.batch_first is None else block.batch_first != layout
        batch_first = layout != swapped or (block.is_single and x.shape[:2] == (1, 1))
        shape = (*(x.shape[1::-1] if swapped else x.shape[:2]), x.shape[2])
        expected = True if block.is_single else block.batch_first
        if block.labels.shape != shape or block.is_integer or expected not in (None, batch_first):
            raise Unsupported("its X must keep the batch and time axes of the graph's input")
        has_lengths = self._side_inputs(reads, block.origin, flow.sizes()[layout])

        layer = altered(layer, {}, batch_first=batch_first)  # type: ignore[assignment]
        time, batch = flow.free[layout], flow.free[1 - layout]
        block = block.then(layer, time=time, batch_first=batch_first, has_lengths=has_lengths)
        y = self.labels.add(block, (*shape[:2], layer.output_size))
        steps = y.labels.swapaxes(0, 1) if swapped else y.labels
        steps = steps.reshape(*x.shape[:2], -1, layer.hidden_size)
        outputs = [Flow(steps, (*flow.free, ()))]
        for letter in "hc":
            final = block.then(LastPool(_direction(layer)), state=letter)
            final = self.labels.add(final, (shape[1 - batch_first], layer.output_size))
            state = final.labels.reshape(len(final.labels), -1, layer.hidden_size)
            outputs.append(Flow(state, (batch, (), ())))
        for name, (labels, free) in zip(node.outputs, outputs, strict=False):
            # Unless the batch is first, the directions come before it.
            order = [*range(labels.ndim)] if layout else [*range(labels.ndim - 3), -2, -3, -1]
            self.data[name] = Flow(labels.transpose(order), tuple([free[k] for k in order]))
        self.recurrent_outputs[node.outputs[0] or node.title] = y

    def _side_inputs(self, reads: dict[str, str], origin: str, steps: object) -> bool:
        """Whether there are lengths. They and the states must be the caller's to pass."""
        lengths = None
        for role in reads.keys() & {"sequence_lens", "initial_h", "initial_c"}:
            name, is_lengths = reads[role], role == "sequence_lens"
            if name in self.data:
                blocks = self.labels.owners(self.data[name].labels)
                if any(block.layers or block.origin == origin for block in blocks):
                    raise Unsupported(f"its {role} must be an input of the graph, not computed")
                lengths = self.labels.locate(self.data[name])[0].origin if is_lengths else lengths
                continue
            for source in self.file.sources(name, self.sized):
                numbers = self.sized[source] if isinstance(source, str) else source
                is_idle = np.all(numbers == (steps if is_lengths else 0))
                # Whether constants may be left out was decided with the weights.
                if not is_idle and isinstance(source, str):
                    raise Unsupported(f"its {role} is computed from the input's shape")
                lengths = name if is_lengths and not is_idle else lengths
        self.lengths.add(lengths)
        if len(self.lengths) > 1:
            raise Unsupported("its sequence_lens must be that of the recurrent nodes before it")
        return lengths is not None

    def _result(self) -> Block:
        """The one output that is not a final state."""
        names, owners = self.file.outputs, self.labels.owners
        main = [n for n in names if not all(b.state for b in owners(self.data[n].labels))]
        if len(main) > 1:
            raise Unsupported(f"all outputs but one must be final states, got {main}")
        main = main or [name for name in names[:1] if self.data[name].labels.ndim <= 2]
        if not main:
            result = [*self.recurrent_outputs.values()][-1]
        elif main[0] in self.recurrent_outputs:
            result = self.recurrent_outputs[main[0]]
        else:
            result, swapped = self.labels.locate(y := self.data[main[0]])
            if _long_axes(y.labels) != _long_axes(result.labels) or (
                swapped and min(result.labels.shape[:2]) > 1
            ):
                raise Unsupported("the output must have the batch and time axes of the input")
        cells = sum(isinstance(layer, Recurrent) for layer in result.layers)
        if not result.layers or cells < len(self.recurrent_outputs):
            raise Unsupported("not all the layers lie between the input and the output")
        return result


def _cast_kind(node: Node) -> str:
    """A cast to floats gives "f", and one to integers that hold any token gives "i"."""
    dtype = DTYPES.get(node.attributes.get("to", 0), "") if node.operator == "Cast" else ""
    return "f" if "float" in dtype else "i" if dtype in ("int32", "int64") else ""


def _long_axes(array: Array) -> list[int]:
    return [size for size in array.shape if size > 1]


def _per_feature(x: Flow, operand: Array) -> Array:
    along_last = operand.size == 1 or [operand.size] == [*operand.shape[-1:]] == x.sizes()[-1:]
    if operand.ndim > x.labels.ndim or not along_last:
        raise Unsupported("its constant must have a value for each feature")
    return np.broadcast_to(operand.ravel(), x.labels.shape[-1:])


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
