"""A model of layers as an ONNX file: its inputs, its graph of values, and its outputs."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from ...checks import Arrays
from ...graph.scopes import Mode
from ...graph.states import Declaration, StateArray
from ...graph.steps import TOKENS, Node
from ...graph.values import Rows, Value, is_known
from ...layers import CRF, Graph, Layer, Seq2Seq
from ...storage.models import describe_model
from ...symbols.nodes import STARTED
from .axes import TimeAxis
from .crf import best_path
from .description import describe_arrays, described
from .kernels import add_kernel
from .translation import Translation
from .writer import declared, graph_of

# A model whose graph is the same at its usual width and at this one takes any.
OTHER_WIDTH = 6


def export_layers(
    model: Layer, lengths: bool, state: bool, labels: dict[str, Any] | None = None
) -> onnx.ModelProto:
    """`labels` are an estimator's, for the metadata. Its prediction is the first output."""
    for prefix, layer in [("", model), *model._leaves()]:
        if not type(layer).__module__.startswith("lstmfast."):
            raise ValueError(
                f"cannot export {type(layer).__name__}{prefix and f' (layer {prefix[:-1]})'}: a "
                "subclass may compute more than its graph shows"
            )
    (saved, arrays), parameters = model._at_one_moment(
        lambda: (describe_model(model), model.parameters())
    )
    mode = model._usual_mode()
    exporter = Exporter(model, parameters, mode, lengths, state)
    graph = exporter.convert()
    if exporter.takes_any_width:
        other = Exporter(model, parameters, mode._replace(shape=(OTHER_WIDTH,)), lengths, state)
        if other.convert() != graph:
            raise ValueError(
                "cannot export the model: its graph depends on the width of x, which none of its "
                "layers fixes. Put it in a Graph, or after a layer with weights"
            )
    stored = exporter.graph.weights.parameters_in(graph)
    if labels is not None:
        graph.output.sort(key=lambda entry: entry.name != "tags")
    proto = described(graph, {"model": saved, **describe_arrays(arrays, parameters, stored)})
    for name, value in (labels or {}).items():
        proto.metadata_props.add(key=name, value=json.dumps(value, default=str))
    return proto


class Exporter:
    def __init__(
        self, model: Layer, parameters: Arrays, mode: Mode, lengths: bool, state: bool
    ) -> None:
        self.model, self.traced, self.has_lengths = model, model._traced(mode), lengths
        self.has_state = state and not model.takes_targets
        self.takes_any_width = not (model.takes_tokens or model.input_size)
        self.graph = Translation(model, parameters)
        self.op = self.graph.op
        self.inputs: list[onnx.ValueInfoProto] = []
        # The name of each time axis in the file's shapes.
        self.axis_names = {Rows.TARGET: "labels"} if model.takes_targets else {}

    def convert(self) -> onnx.GraphProto:
        graph, traced = self.graph, self.traced
        self._take_inputs()
        if isinstance(self.model, Seq2Seq):
            self._take_targets(self.model.end_token)
        states = list(self._states())
        for name, tag, levels, shape in states:
            if self.has_state:
                self.inputs.append(declared(f"{name}0{tag}", self.op.dtype, shape))
                graph.hold_levels(traced.scope.initial[levels], f"{name}0{tag}")
            else:
                for value in traced.scope.initial[levels]:
                    graph.hold_zeros(value)
        for value in traced.whole.order:
            if isinstance(value, Node):
                add_kernel(graph, value)
            elif value.primitive != "result" and not is_known(value):
                graph.add(value)
        outputs = [*itertools.starmap(self._output, traced.outputs.items())]
        for name, tag, levels, shape in states if self.has_state else ():
            final = graph.stacked(traced.final[levels])
            outputs.append(self.op.named(f"{name}n{tag}", final, shape))
        outputs += itertools.starmap(self._tags, self._crfs())
        names = Counter(entry.name for entry in (*self.inputs, *outputs))
        if twice := [
            name for name, count in names.items() if count > 1 or name in graph.weights.arrays
        ]:
            raise ValueError(
                f"cannot export the model: the file would have two values named {twice[0]!r}, so "
                "give that input or output another name"
            )
        return graph_of(self.op.nodes, self.inputs, outputs, graph.weights.arrays)

    def _axes(self, value: Value) -> list[Any]:
        """The free axes as callers have them."""
        if value.rows < Rows.STEP:
            return ["batch"]
        time: int | str = self.axis_names.setdefault(value.rows, f"time_{len(self.axis_names)}")
        time = value.rows.count(1) if value.rows.root == Rows.SEQUENCE else time
        return ["batch", time] if self.model.batch_first else [time, "batch"]

    def _shape(self, value: Value) -> list[Any]:
        return [*self._axes(value), *(["features"] if self.takes_any_width else value.shape)]

    def _swapped(self, x: str, ndim: int) -> str:
        """Between the caller's layout and the graph's, for steps of `ndim` axes."""
        if not self.model.batch_first:
            return x
        return self.op("Transpose", x, perm=[1, 0, *range(2, 2 + ndim)])

    def _take_inputs(self) -> None:
        """With several time axes, each one's lengths are named after its first input."""
        op, graph, timed = self.op, self.graph, dict[Rows, str]()
        for name, value in self.traced.inputs.items():
            if value.rows >= Rows.STEP:
                timed.setdefault(value.rows, name)
        prefixes = {rows: f"{name}_" * (len(timed) > 1) for rows, name in timed.items()}
        self.axis_names |= {rows: f"{prefix}time" for rows, prefix in prefixes.items()}
        for name, value in self.traced.inputs.items():
            self.inputs.append(declared(name, value.dtype, self._shape(value)))
            has_time = value.rows >= Rows.STEP
            graph.hold(value, self._swapped(name, value.ndim) if has_time else name, value.dtype)
        first = graph.held[self.traced.x]
        graph.batch = op("Shape", first.name, start=first.free_axes - 1, end=first.free_axes)
        for rows, name in timed.items():
            steps = op("Shape", graph.held[self.traced.inputs[name]].name, end=1)
            lengths = self._take_lengths(f"{prefixes[rows]}lengths")
            graph.axes[rows] = TimeAxis(op, graph.batch, steps, lengths)

    def _take_lengths(self, name: str) -> str | None:
        if not self.has_lengths:
            return None
        self.inputs.append(declared(name, np.int32, ["batch"]))
        return name

    def _take_targets(self, end_token: int) -> None:
        """The decoder reads the end token, which also starts a sequence, and then the targets."""
        op, graph = self.op, self.graph
        self.inputs.append(declared("targets", TOKENS, ["batch", "targets"]))
        tokens = op("Pad", op("Transpose", "targets"), [1, 0, 0, 0], end_token)
        graph.hold(self.traced.scope.inputs["tokens"], tokens, TOKENS)
        given = self._take_lengths("target_lengths")
        lengths = given and op("Add", op.cast(given, np.int64), 1)
        graph.axes[Rows.TARGET] = TimeAxis(op, graph.batch, op("Shape", tokens, end=1), lengths)

    def _states(self) -> Iterator[tuple[str, str, slice, list[Any]]]:
        """Each array's letter, the rest of its name, its place among the levels, and its shape."""
        prefixes = (
            prefix for prefix, leaf in self.model._leaves() for _ in _arrays(leaf._declare_state())
        )
        arrays, tag = _arrays(self.model._declare_state()), ""
        for array, levels in zip(arrays, self.model._layout.arrays, strict=True):
            if array is not STARTED:
                tag = (prefix := next(prefixes)) and "_" + prefix[:-1].replace(".", "_")
            yield array.name, tag, levels, [array.levels, "batch", *array.shape]

    def _crfs(self) -> Iterator[tuple[str, Value, str, CRF]]:
        """For each output of a CRF: its path's name, its scores, and the layer with its prefix."""
        model, outputs = self.model, self.traced.outputs
        layers = model._output_layers if isinstance(model, Graph) else {"y": model._leaves()[-1]}
        for name, (prefix, layer) in layers.items():
            if isinstance(layer, CRF) and outputs[name].rows >= Rows.STEP:
                yield f"{name}_" * (len(outputs) > 1) + "tags", outputs[name], prefix, layer

    def _output(self, name: str, value: Value) -> onnx.ValueInfoProto:
        y = self.graph.read(value)
        if value.rows >= Rows.STEP:
            y = self._swapped(self.graph.axis(value.rows).cleared(y, value.ndim), value.ndim)
        return self.op.named(name, y, self._shape(value))

    def _tags(self, name: str, scores: Value, prefix: str, crf: CRF) -> onnx.ValueInfoProto:
        graph = self.graph
        weights = {role: graph.weights.plain(prefix + role) for role in crf.parameters()}
        for role in weights if crf.banned else ():
            is_banned = self.op.cast(self.op("Identity", crf._bans[role]), bool)
            weights[role] = self.op("Where", is_banned, -np.inf, weights[role])
        tags = best_path(graph.axis(scores.rows), graph.read(scores), **weights)
        return self.op.named(name, self._swapped(tags, 0), self._axes(scores), np.int64)


def _arrays(state: Declaration) -> Iterator[StateArray]:
    if isinstance(state, StateArray):
        yield state
    elif not isinstance(state, str):
        for part in state:
            yield from _arrays(part)
