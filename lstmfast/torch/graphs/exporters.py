"""PyTorch's ways to write a module as ONNX. Parameters keep the module's names for them."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch

from ...checks import Arrays
from ...conversion import Unsupported, listing
from ...onnx.export.writer import declared
from ...onnx.files import read_model
from ...onnx.reading import OnnxFile
from .assignments import StackedAssignments
from .calling import FlatModule, as_tensors
from .lists import without_lists
from .probing import Group, Prober
from .rolling import MIN_TRIPS, Count, rolled
from .symbolics import OPSET, own_symbolics
from .trips import Run, Site, counting
from .watching import DataReads, Decision, FreeSizes


class Exporter:
    """`decisions` has the places where the last export took a branch of Python's as final."""

    def __init__(self, flat: FlatModule, prober: Prober) -> None:
        self.flat, self.prober = flat, prober
        self.decisions: list[Decision] = []
        # A free axis is named after the first input that has it.
        self.free: dict[str, dict[int, str]] = {}
        for group in prober.groups:
            for name, axis in group:
                self.free.setdefault(name, {})[axis] = "{}_{}".format(*group[0])

    def traced(self) -> OnnxFile:
        inputs = self.prober.general().inputs
        with DataReads(tensors := as_tensors(inputs)) as reads:
            self.flat(*tensors)
        if reads.places:
            raise Unsupported(
                f"Python reads the data at {listing([*reads.places], 5)}, and a trace would keep "
                "what it read for every call"
            )
        has_loops = bool(self._runs(inputs))
        sizes = (
            self.prober.distinct_sizes(self._numbers()) if has_loops or reads.takes_sizes else {}
        )
        marked, counts = self._loops(sizes) if has_loops else (set(), [])
        if marked or (reads.takes_sizes and sizes):
            inputs = self.prober.inputs_at(sizes)
        stacks = bool(marked) and self._assigns_steps(inputs)

        @contextlib.contextmanager
        def watching() -> Iterator[None]:
            with (
                StackedAssignments() if stacks else contextlib.nullcontext(),
                FreeSizes(self.decisions, [*sizes.values()] * reads.takes_sizes),
                counting([], marked) if marked else contextlib.nullcontext(),
            ):
                yield

        watched = copy.copy(self.flat)
        watched.watching = watching
        file = self._read(self._through_torchscript(watched, as_tensors(inputs)))
        file.nodes = rolled(file, counts) if marked else file.nodes
        return file

    def scripted(self) -> OnnxFile:
        """The module is compiled, with its loops and branches, and only its call is traced."""
        script, caller = torch.jit.script(self.flat.module), copy.copy(self.flat)
        caller._modules = {"module": script}
        tensors = as_tensors(self.prober.general().inputs)
        caller = torch.jit.trace(caller, tensors, check_trace=False)  # type: ignore[no-untyped-call]
        # A recurrent module's weights come out as nameless constants, so values must mark them.
        parameters = {
            name: x.detach()
            for name, x in script.named_parameters()
            if x.is_floating_point() and x.numel()
        }
        values = {name: x.clone() for name, x in parameters.items()}
        try:
            marks = {x.normal_().numpy().tobytes(): name for name, x in parameters.items()}
            model = self._through_torchscript(caller, tensors)
        finally:
            for name, x in parameters.items():
                x.copy_(values[name])
        _restore_parameters(model.graph, marks, {name: x.numpy() for name, x in values.items()})
        return self._read(model)

    def exported(self) -> OnnxFile:
        inputs = self.prober.general().inputs
        shapes = [dict.fromkeys(self.free.get(x, ()), torch.export.Dim.AUTO) for x in inputs]
        program = torch.onnx.export(
            self.flat, as_tensors(inputs), input_names=[*inputs],
            output_names=[*self.prober.first.outputs], dynamic_shapes=(tuple(shapes),),
            optimize=False, verbose=False,
        )  # fmt: skip
        assert program is not None
        return self._read(_without_prefix(program.model_proto))

    def _through_torchscript(self, module: Any, tensors: tuple[Any, ...]) -> onnx.ModelProto:
        file: Any = io.BytesIO()
        with own_symbolics():
            torch.onnx.export(
                module, tensors, file, dynamo=False, opset_version=OPSET,
                input_names=[*self.flat.example], output_names=[*self.prober.first.outputs],
                dynamic_axes=self.free,
                # These two leave each parameter as it is, and apart from any that equals it.
                do_constant_folding=False, keep_initializers_as_inputs=True,
                # Operators without an ONNX form stay, so that one error can list them all.
                operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
            )  # fmt: skip
        return _without_prefix(onnx.load_model_from_string(file.getvalue()))

    def _read(self, model: onnx.ModelProto) -> OnnxFile:
        """The exporters drop inputs that nothing reads, fix free axes, and lose outputs' types."""
        model.graph.ClearField("input")
        for name, x in self.flat.example.items():
            shape = [self.free.get(name, {}).get(axis, size) for axis, size in enumerate(x.shape)]
            model.graph.input.append(declared(name, x.dtype, shape))
        for entry, y in zip(model.graph.output, self.prober.first.outputs.values(), strict=True):
            entry.CopyFrom(declared(entry.name, y.dtype, None))
        file = OnnxFile(read_model(model))
        file.nodes = without_lists(file)
        return file

    def _numbers(self) -> set[int]:
        """The module's own sizes, which a free one must not be mistaken for."""
        shapes = [x.shape for x in self.flat.state_dict().values() if torch.is_tensor(x)]
        settings = [
            x for part in self.flat.modules() for x in vars(part).values() if type(x) is int
        ]
        return {*itertools.chain(*shapes), *settings}

    def _assigns_steps(self, inputs: Arrays) -> bool:
        """Whether its assignments all come in long runs, and can wait with no change of result."""
        watched, mode = copy.copy(self.flat), StackedAssignments()
        watched.watching = lambda: mode
        try:
            pairs = zip(watched.run(inputs).values(), self.flat.run(inputs).values(), strict=True)
        except RuntimeError:  # Values that are broadcast may differ in shape, and so not stack.
            return False
        return min(mode.counts, default=0) >= MIN_TRIPS and all(
            np.array_equal(*own) for own in pairs
        )

    def _runs(self, inputs: Arrays) -> list[Run]:
        with counting(runs := list[Run]()):
            self.flat(*as_tensors(inputs))
        return runs

    def _loops(self, sizes: Mapping[Group, int]) -> tuple[set[Site], list[Count]]:
        """The loops whose trips follow a free size, and the counts of their runs at these sizes."""
        runs, marked, counts = self._runs(self.prober.inputs_at(sizes)), set[Site](), {}
        for group, size in sizes.items():
            if not (
                other := self.prober.at({**sizes, group: 2 * size})
                or self.prober.at({**sizes, group: size - 1})
            ):
                continue
            name, axis = group[0]
            growth, others = other.inputs[name].shape[axis] - size, self._runs(other.inputs)
            for site in {run.site for run in runs} - marked:
                numbers = [k for k, run in enumerate(runs) if run.site == site]
                changed = [run.trips for run in others if run.site == site]
                if len(changed) == len(numbers) and changed != [runs[k].trips for k in numbers]:
                    marked.add(site)
                    for number, after in zip(numbers, changed, strict=True):
                        trips = runs[number].trips
                        follows = group[0] if after - trips == growth else None
                        counts[number] = Count(trips, follows, trips - size)
        if any(count.trips < MIN_TRIPS for count in counts.values()):
            raise Unsupported(f"a loop must make {MIN_TRIPS} trips or more: give a longer example")
        return marked, [counts[number] for number in sorted(counts)]


def _restore_parameters(graph: onnx.GraphProto, marks: Mapping[bytes, str], values: Arrays) -> None:
    """Whatever holds a mark becomes the parameter of that name."""
    others = [tensor for tensor in graph.initializer if tensor.name not in values]
    graph.ClearField("initializer")
    for tensor in others:
        if name := marks.get(tensor.raw_data):
            graph.node.insert(0, onnx.helper.make_node("Identity", [name], [tensor.name]))
        else:
            graph.initializer.append(tensor)
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in values.items())
    for node in [node for inner in _graphs_in(graph) for node in inner.node]:
        if node.op_type == "Constant" and (name := marks.get(node.attribute[0].t.raw_data)):
            node.CopyFrom(onnx.helper.make_node("Identity", [name], node.output))


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            yield from _graphs_in(entry.g) if entry.type == entry.GRAPH else ()


def _without_prefix(model: onnx.ModelProto) -> onnx.ModelProto:
    """`FlatModule` holds the module as its attribute "module"."""
    names = {own.name: own.name.removeprefix("module.") for own in model.graph.initializer}
    taken = {entry.name for entry in (*model.graph.input, *model.graph.output)}
    names = {before: after for before, after in names.items() if after not in taken}
    for graph in _graphs_in(model.graph):
        for entry in (*graph.initializer, *graph.input, *graph.output):
            entry.name = names.get(entry.name, entry.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    return model
