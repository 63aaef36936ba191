"""Our layers as an ONNX graph. Inside it, sequences are time-major, as the operators need."""

from __future__ import annotations

import hashlib
import json
import math
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .. import layers
from ..checks import FLOAT32, Array
from ..config import __version__
from ..layers import Layer
from ..layers.recurrent import Recurrent
from ..storage.models import describe_model
from .cells import has_operator, operator_attributes, operator_weights
from .scan import scan
from .writer import Writer, declared

# Old enough for the runtimes of phones and browsers.
OPSET, IR_VERSION = 17, 8
# The keys of the metadata that lets `from_onnx` restore what the graph does not show.
DESCRIPTION, FINGERPRINT = "lstmfast.model", "lstmfast.fingerprint"
TRANSPOSED = ".T"
EXPORTED = (
    *("LSTM", "GRU", "RNN", "Dense", "Embedding", "Dropout", "Activation", "Softmax"),
    *("Merge", "Flip", "Masking", "LastPool", "MeanPool", "MaxPool"),
)


def fingerprint(graph: onnx.GraphProto, description: str) -> str:
    """Changes when anything but the weights does."""
    digest = hashlib.sha256(description.encode())
    for part in (*graph.node, *graph.input, *graph.output):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


class OnnxExporter:
    def __init__(self, model: Layer, lengths: bool, state: bool) -> None:
        model._refuse_if_quantized("be exported")
        model = model.untied() if isinstance(model, layers.Sequential) else model
        for prefix, layer in [("", model)] if model.takes_targets else model._leaves():
            name = type(layer).__name__
            if name not in EXPORTED or type(layer) is not getattr(layers, name):
                raise ValueError(
                    f"cannot export {name}{prefix and f' (layer {prefix[:-1]})'}: "
                    f"the layers with an ONNX form are {', '.join(EXPORTED)}"
                )
        self.model, self.has_lengths, self.has_state = model, lengths, state
        described, self.arrays = describe_model(model)
        self.description = json.dumps({"model": described, "parameters": list(self.arrays)})
        self.op = Writer(model.dtype or FLOAT32)
        self.weights: list[TensorProto] = []
        self.state_inputs: list[onnx.ValueInfoProto] = []
        self.state_outputs: list[onnx.ValueInfoProto] = []
        # The live steps and the settings of a Masking layer, while it is in force.
        self.mask: tuple[str, dict[str, Any]] | None = None
        self.x = self._swapped("x", model.takes_tokens)

    def convert(self) -> onnx.ModelProto:
        model, op = self.model, self.op
        axes = ["batch", "time"] if model.batch_first else ["time", "batch"]
        if model.takes_tokens:
            inputs = [declared("x", np.int64, axes)]
        else:
            inputs = [declared("x", op.dtype, [*axes, model.input_size or "features"])]
        if self.has_lengths:
            inputs.append(declared("lengths", np.int32, ["batch"]))

        y = self.x
        for prefix, layer in model._leaves():
            y = self._layer(y, prefix, layer)
        if not model.pools:
            if self.has_lengths:
                y = op("Where", self.live, y, 0.0)
            y = self._swapped(y)
        shape = [*(["batch"] if model.pools else axes), model.output_size or "features"]
        outputs = [op.named("y", y, shape), *self.state_outputs]
        graph = helper.make_graph(
            op.nodes, "lstmfast", inputs + self.state_inputs, outputs, self.weights
        )
        proto = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="lstmfast",
            producer_version=__version__,
        )
        stamp = fingerprint(proto.graph, self.description)
        helper.set_model_props(proto, {DESCRIPTION: self.description, FINGERPRINT: stamp})
        return proto

    def _swapped(self, x: str, tokens: bool = False) -> str:
        if not self.model.batch_first:
            return x
        return self.op("Transpose", x, perm=[1, 0] if tokens else [1, 0, 2])

    @cached_property
    def batch(self) -> str:
        return self.op("Shape", self.x, start=1, end=2)

    @cached_property
    def steps(self) -> str:
        return self.op("Gather", self.op("Shape", self.x), 0)

    @cached_property
    def lengths(self) -> str:
        """(batch, 1)"""
        op = self.op
        if self.has_lengths:
            return op("Unsqueeze", op("Cast", "lengths", to=TensorProto.INT64), [1])
        return op("Unsqueeze", op("Expand", self.steps, self.batch), [1])

    @cached_property
    def time(self) -> str:
        """(time, 1, 1)"""
        return self.op("Unsqueeze", self.op("Range", 0, self.steps, 1), [1, 2])

    @cached_property
    def live(self) -> str:
        """(time, batch, 1)"""
        return self.op("Less", self.time, self.lengths)

    @cached_property
    def nonempty(self) -> str:
        return self.op("Greater", self.lengths, 0)

    def _take_mask(self) -> tuple[str, bool]:
        """The steps that the next layer sees, and whether it repeats its output at the others."""
        if self.mask is None:
            return self.live, False
        live, config = self.mask
        if config["first_only"]:
            self.mask = None
        return live, config["fill"] == "previous"

    def _stored(self, name: str, array: Array) -> str:
        self.weights.append(numpy_helper.from_array(np.ascontiguousarray(array), name))
        return name

    def _operand(self, name: str) -> str:
        """A parameter, transposed if it is a matrix."""
        array = self.arrays[name]
        return self._stored(name + TRANSPOSED * (array.ndim == 2), array.T)

    def _layer(self, x: str, prefix: str, layer: Layer) -> str:
        op, config = self.op, layer.config()
        match layer:
            case Recurrent():
                return self._recurrent(x, prefix, layer)
            case layers.Dense():
                y = op("MatMul", x, self._operand(f"{prefix}weight"))
                return op("Add", y, self._operand(f"{prefix}bias")) if config["bias"] else y
            case layers.Embedding():
                if self.has_lengths:
                    # Padding may hold any id.
                    x = op("Where", op("Squeeze", self.live, [2]), x, 0)
                return op("Gather", self._stored(key := f"{prefix}weight", self.arrays[key]), x)
            case layers.Activation():
                return op.curve(x, layer._curve)
            case layers.Softmax():
                return op("LogSoftmax" if config["log"] else "Softmax", x, axis=-1)
            case layers.Merge():
                y = op("Mul" if config["mode"] == "product" else "Add", *op.split(x, 2))
                return op("Mul", y, 0.5) if config["mode"] == "mean" else y
            case layers.Flip():
                return self._flip(x)
            case layers.Masking():
                return self._masking(x, config)
            case layers.Dropout():
                return x
        return self._pool(x, layer)

    def _flip(self, x: str) -> str:
        op, lengths = self.op, self.op("Squeeze", self.lengths, [1])
        if self.mask and self.mask[1]["everywhere"]:
            flipped = op("ReverseSequence", op("Where", self.mask[0], 1.0, 0.0), lengths)
            self.mask = op("And", self.live, op("Greater", flipped, 0.0)), self.mask[1]
        return op("ReverseSequence", x, lengths)

    def _masking(self, x: str, config: dict[str, Any]) -> str:
        op = self.op
        values = op("Unsqueeze", x, [2]) if config["tokens"] else x
        equal = op("Equal", op("Cast", values, to=self._float), config["value"])
        unmasked = op("ReduceMax", op("Where", equal, 0.0, 1.0), axes=[2])
        live = op("And", self.live, op("Greater", unmasked, 0.0))
        self.mask = live, config
        return x if config["tokens"] else op("Where", live, x, 0.0)

    @property
    def _float(self) -> int:
        return int(helper.np_dtype_to_tensor_dtype(self.op.dtype))

    def _pool(self, x: str, layer: Layer) -> str:
        op = self.op

        def total(x: str, steps: str) -> str:
            return op("ReduceSum", op("Where", steps, x, 0.0), [0], keepdims=0)

        skips = isinstance(layer, layers.MeanPool) or (self.mask and self.mask[1]["everywhere"])
        live = self._take_mask()[0] if skips else self.live
        flags = op("Cast", live, to=self._float)
        count = op("ReduceSum", flags, [0], keepdims=0)
        if isinstance(layer, layers.MeanPool):
            return op("Div", total(x, live), op("Max", count, 1.0))
        if isinstance(layer, layers.MaxPool):
            most = op("ReduceMax", op("Where", live, x, -math.inf), axes=[0], keepdims=0)
            return op("Where", op("Greater", count, 0.0), most, 0.0)
        direction = layer.config()["direction"] or "forward"
        ways = ["forward", "reverse"] if direction == "both" else [direction]
        ends = []
        for way, part in zip(ways, op.split(x, len(ways)), strict=True):
            beyond = op("CumSum", flags, 0, exclusive=1, reverse=int(way == "forward"))
            ends.append(total(part, op("And", live, op("Equal", beyond, 0.0))))
        return op.joined(ends, -1)

    def _recurrent(self, x: str, prefix: str, layer: Recurrent) -> str:
        op, count = self.op, layer.num_layers * (1 + layer.bidirectional)
        tag = prefix and "_" + prefix[:-1].replace(".", "_")
        shapes = {k: [count, "batch", n] for k, n in zip("hc", layer._state_sizes, strict=False)}
        initial = []
        if self.has_state:
            self.state_inputs += [declared(f"{k}0{tag}", op.dtype, s) for k, s in shapes.items()]
            initial = [op.split(f"{k}0{tag}", layer.num_layers, axis=0) for k in shapes]
        finals = []
        for level, (input_size, ways) in enumerate(layer._levels()):
            state = [parts[level] for parts in initial]
            names = [
                {name: prefix + name + way.suffix for name in layer._cell.shapes(input_size)}
                for way in ways
            ]
            if has_operator(layer) and self.mask is None:
                x, *final = self._operator(x, f"{prefix}l{level}", layer, names, state)
            else:
                x, *final = self._scans(x, layer, names, state)
            finals.append(final)
        if self.has_state:
            for (k, shape), parts in zip(shapes.items(), zip(*finals, strict=True), strict=True):
                self.state_outputs.append(op.named(f"{k}n{tag}", op.joined(parts, 0), shape))
        if layer.pools:
            return op("Reshape", op("Transpose", finals[-1][0], perm=[1, 0, 2]), [0, -1])
        return x

    def _operator(
        self, x: str, name: str, layer: Recurrent, names: list[dict[str, str]], state: list[str]
    ) -> list[str]:
        op, count = self.op, len(layer._state_sizes)
        directions = [{key: self.arrays[full] for key, full in way.items()} for way in names]
        stored = {
            role: self._stored(f"{name}.{role}", array)
            for role, array in operator_weights(layer, directions).items()
        }
        inputs = [x, stored["W"], stored["R"], stored.get("B", ""), "lengths" * self.has_lengths]
        inputs += [*(state or [""] * count), stored.get("P", "")]
        while not inputs[-1]:
            inputs.pop()
        kind = type(layer).__name__
        y, *final = op.several(1 + count, kind, *inputs, name=name, **operator_attributes(layer))
        if state and self.has_lengths:
            # ONNX Runtime gives an empty sequence a zero state in place of its initial one.
            final = [op("Where", self.nonempty, *pair) for pair in zip(final, state, strict=True)]
        if not layer.bidirectional:
            return [op("Squeeze", y, [1]), *final]
        y = op("Transpose", y, perm=[0, 2, 1, 3])
        return [op("Reshape", y, [0, 0, layer.output_size]), *final]

    def _scans(
        self, x: str, layer: Recurrent, names: list[dict[str, str]], state: list[str]
    ) -> list[str]:
        op, (live, repeats) = self.op, self._take_mask()
        results = []
        for way, own in enumerate(names):
            start = [op("Gather", part, way) for part in state] or [
                op("Expand", 0.0, op("Concat", self.batch, [size], axis=0))
                for size in layer._state_sizes
            ]
            weights = {key: self._operand(full) for key, full in own.items()}
            reverse = layer.reverse or way == 1
            y, *final = scan(
                op, layer._cell, weights, x, start, live, reverse=reverse, repeats=repeats
            )
            results.append([y, *(op("Unsqueeze", part, [0]) for part in final)])
        outputs, *finals = zip(*results, strict=True)
        return [op.joined(outputs, -1), *(op.joined(parts, 0) for parts in finals)]
