"""A module with a forward of its own as a `Graph`: exported to ONNX, imported, and checked."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from ...checks import Array
from ...conversion import CELLS, Unsupported, listing
from ...graph.tracing import Declared
from ...layers import ImportedGraph
from ...onnx.function import PART_ADVICE
from ...onnx.reading import OnnxFile
from ...onnx.roles import statistics
from ..live_modules import embedding_caveats
from .calling import FlatModule
from .editing import Editor
from .exporters import Exporter
from .probing import LONG, Probe, Prober, difference, largest_values

EXPORTERS = {
    "torch.jit.trace": Exporter.traced,
    "torch.jit.script": Exporter.scripted,
    "torch.export": Exporter.exported,
}
FIXED_ADVICE = "To fix the size of an axis, name only the others in free=, as in free={{{!r}: [0]}}"
PADDING_ADVICE = "Pass total_length to pad_packed_sequence"
# A call at a larger size may take too long to try.
MAX_BOUND = 1024


class Mismatch(Unsupported):
    """The graph runs, but not as the module does."""


def import_module(
    module: torch.nn.Module,
    example: Any,
    free: Mapping[str, Sequence[int]] | None,
    dtype: np.dtype[Any] | None,
    backend: str,
    **streaming: Any,
) -> tuple[ImportedGraph, list[str]]:
    """The graph, and the ways in which it differs that the checks allow.

    `streaming` has the graph's `state` and `time`.
    """
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        # Its LSTM checks no widths, and probes try wrong ones.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        warnings.catch_warnings(action="ignore"),
    ):
        graph, caveats = GraphImporter(module, example, free, dtype, backend).convert()
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.Embedding):
            caveats += embedding_caveats(part, f"Embedding at {name!r}")
    return ImportedGraph(**graph.config() | streaming, parameters=graph.parameters()), caveats


class GraphImporter:
    def __init__(
        self,
        module: torch.nn.Module,
        example: Any,
        free: Mapping[str, Sequence[int]] | None,
        dtype: np.dtype[Any] | None,
        backend: str,
    ) -> None:
        self.module, self.flat = module, FlatModule(module, example)
        self.dtype, self.backend = dtype, backend
        self.title = f"cannot reproduce {getattr(module, 'original_name', type(module).__name__)}"
        try:
            self.prober = Prober(self.flat.run, self.flat.example, free)
        except Unsupported as error:
            raise Unsupported(f"{self.title}: {error}") from error
        self.probes = self.prober.probes()
        self.largest = largest_values(self.probes)
        self.exporter = Exporter(self.flat, self.prober)
        self.free = self.exporter.free

    def convert(self) -> tuple[ImportedGraph, list[str]]:
        """By the first exporter whose result passes, and that keeps every branch if any does."""
        errors, doubtful = {}, None
        is_script = isinstance(self.module, torch.jit.ScriptModule)
        for way in ["torch.jit.script"] if is_script else EXPORTERS:
            if doubtful and way == "torch.export":
                break
            decisions = self.exporter.decisions = []
            try:
                file = EXPORTERS[way](self.exporter)
                self._probe_past({own.bound for own in decisions})
                graph, caveats = self._checked(file)
            except MemoryError:
                raise
            except Exception as error:  # The exporters raise errors of many kinds.
                errors[way] = error
                continue
            if not decisions:
                return graph, caveats
            places = listing([*dict.fromkeys(own.place for own in decisions)], 5)
            caveats.append(
                f"the module branches on a size at {places}, and the graph always goes the way "
                "that the example did. The two agreed at all the sizes that were tried"
            )
            doubtful = graph, caveats
        if doubtful:
            return doubtful
        lines = [f"{self.title}.", *[f"By {way}: {_gist(error)}" for way, error in errors.items()]]
        if self.free and any(isinstance(error, Mismatch) for error in errors.values()):
            lines.append(FIXED_ADVICE.format(next(iter(self.free))))
        raise Unsupported("\n".join(lines)) from next(iter(errors.values()))

    def _probe_past(self, bounds: set[int]) -> None:
        """Try the other side of branches on a size that the usual probes do not reach."""
        for bound in sorted(n for n in bounds if LONG <= n <= MAX_BOUND)[:3]:
            for group in self.prober.groups:
                self.probes += filter(None, [self.prober.at({group: 2 * bound + 1})])
        self.largest = largest_values(self.probes)

    def _checked(self, file: OnnxFile) -> tuple[ImportedGraph, list[str]]:
        """The exporters drop `pad_packed_sequence`, and with it its cut to the longest sequence."""
        try:
            graph = self._graph(file)
            is_longer = [self._check(graph, probe, probe.is_padded) for probe in self.probes]
            caveat = any(is_longer) and (
                "where no sequence fills the batch's steps, the module cuts its output to the "
                f"longest, and the graph does not. {PADDING_ADVICE} to have them agree"
            )
        except Mismatch as error:
            if not _cut_to_longest(file):
                raise
            try:
                graph = self._graph(file)
                for probe in self.probes:
                    self._check(graph, probe, False)
            except ValueError:
                raise error from None
            caveat = (
                "the module's result depends on the longest length in a batch, so the graph makes "
                f"a plan for each set of lengths, which is slow. {PADDING_ADVICE} to avoid that"
            )
        return graph, [caveat] if caveat else []

    def _graph(self, file: OnnxFile) -> ImportedGraph:
        function, weights, dtype = file.function(dtype=self.dtype)
        # The module knows what a file does not: which tensors are learnt.
        arrays = function.constants | weights
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        learnt = {name for name in parameters if name in arrays and arrays[name].dtype.kind == "f"}
        kept = {*function.deciding, *statistics(function.nodes)}.intersection(function.weights)
        learnt.update(name for name, _ in self.module.named_buffers() if name in kept)
        order = [name for name in self.module.state_dict() if name in learnt]
        weights = {name: arrays.pop(name) for name in dict.fromkeys([*order, *sorted(learnt)])}
        function = dataclasses.replace(
            function,
            outputs={
                name: Declared(self._output_shape(name), own.dtype)
                for name, own in function.outputs.items()
            },
            constants=arrays,
            weights=tuple(weights),
            frozen=tuple(
                [x for x in weights if x in parameters and not parameters[x].requires_grad]
            ),
        )
        return ImportedGraph(function, dtype=dtype, backend=self.backend, parameters=weights)

    def _output_shape(self, name: str) -> tuple[int | str | None, ...] | None:
        """Each axis has its size in all the probes, or the name of a free axis that it follows."""
        probes = [probe for probe in self.probes if not probe.is_padded]
        shapes = [probe.outputs[name].shape for probe in probes]
        if len(set(map(len, shapes))) > 1:
            return None
        followed = {
            tuple([probe.inputs[x].shape[axis] for probe in probes]): label
            for x, labels in self.free.items()
            for axis, label in labels.items()
        }
        return tuple([
            (sizes[0] or None) if len(set(sizes)) == 1 else followed.get(sizes)
            for sizes in zip(*shapes, strict=True)
        ])  # fmt: skip

    def _check(self, graph: ImportedGraph, probe: Probe, may_be_longer: bool) -> bool:
        """Returns whether an output had more steps than the module's."""
        kind, is_longer = Unsupported if probe is self.probes[0] else Mismatch, False
        try:
            found: Any = graph(probe.inputs)[0]
        except ValueError as error:
            raise kind(str(error)) from error
        found = found if len(graph.outputs) > 1 else dict.fromkeys(graph.outputs, found)
        if [*found] != [*probe.outputs]:
            raise Mismatch(f"on {probe.title}, the module gives {[*probe.outputs]}")
        for name, expected in probe.outputs.items():
            y: Array = found[name]
            if may_be_longer and y.ndim == expected.ndim and y.shape != expected.shape:
                y, is_longer = y[tuple(map(slice, expected.shape))], True
            if cause := difference(name, y, expected, self.largest[name]):
                raise Mismatch(f"on {probe.title}, {cause}")
        return is_longer


def _cut_to_longest(file: OnnxFile) -> bool:
    """Cut the input of each recurrent node that has lengths. Returns whether there is one."""
    op = Editor(file)
    for node in file.nodes:
        if node.operator in CELLS and any(node.inputs[4:5]):
            longest = op("ReduceMax", op("Cast", node.inputs[4], to=onnx.TensorProto.INT64))
            cut = op("Slice", node.inputs[0], [0], longest, [0])
            node = node._replace(inputs=(cut, *node.inputs[1:]))
        op.nodes.append(node)
    has_changed, file.nodes = len(op.nodes) > len(file.nodes), tuple(op.nodes)
    return has_changed


def _gist(error: BaseException) -> str:
    """PyTorch's errors wrap their causes, and run to pages."""
    if isinstance(error, Unsupported):
        return str(error).removesuffix(f". {PART_ADVICE}")
    while error.__cause__:
        error = error.__cause__
    return f"{' '.join(str(error).split()) or repr(error):.400}"
