"""PyTorch's ways to write a module as ONNX. Parameters keep the module's names for them."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx
import torch

from ..checks import Arrays
from ..conversion import Unsupported, listing
from .calling import FlatModule, as_tensors
from .watching import DataReads, FreeSizes

# The name of each free axis of each input.
FreeAxes: TypeAlias = Mapping[str, Mapping[int, str]]
# It also adds to the last list the places where a decision of Python's was recorded as final.
Exporter: TypeAlias = Callable[[FlatModule, Arrays, FreeAxes, list[str]], onnx.ModelProto]

# The newest that the TorchScript exporter writes.
OPSET = 20


def traced(
    flat: FlatModule, inputs: Arrays, free: FreeAxes, decisions: list[str]
) -> onnx.ModelProto:
    with DataReads(tensors := as_tensors(inputs)) as reads:
        flat(*tensors)
    if reads.places:
        raise Unsupported(
            f"Python reads the data at {listing([*reads.places], 5)}, and a trace would keep what "
            "it read for every call"
        )
    with FreeSizes(decisions):
        return _without_prefix(_through_torchscript(flat, as_tensors(inputs), flat, free))


def scripted(flat: FlatModule, inputs: Arrays, free: FreeAxes, _: list[str]) -> onnx.ModelProto:
    """The module is compiled, with its loops and branches, and only the call of it is traced."""
    script, caller = torch.jit.script(flat.module), copy.copy(flat)
    caller._modules = {"module": script}
    caller = torch.jit.trace(caller, tensors := as_tensors(inputs), check_trace=False)
    # A recurrent module's weights come out as nameless constants, so each is marked by its values.
    parameters = {
        name: x.detach()
        for name, x in script.named_parameters()
        if x.is_floating_point() and x.numel()
    }
    values = {name: x.clone() for name, x in parameters.items()}
    try:
        marks = {x.normal_().numpy().tobytes(): name for name, x in parameters.items()}
        model = _without_prefix(_through_torchscript(caller, tensors, flat, free))
    finally:
        for name, x in parameters.items():
            x.copy_(values[name])
    _restore_parameters(model.graph, marks, {name: x.numpy() for name, x in values.items()})
    return model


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
    for node in [node for inner in graphs_in(graph) for node in inner.node]:
        if node.op_type == "Constant" and (name := marks.get(node.attribute[0].t.raw_data)):
            node.CopyFrom(onnx.helper.make_node("Identity", [name], node.output))


def exported(flat: FlatModule, inputs: Arrays, free: FreeAxes, _: list[str]) -> onnx.ModelProto:
    shapes = tuple([dict.fromkeys(free.get(name, ()), torch.export.Dim.AUTO) for name in inputs])
    program = torch.onnx.export(
        flat, as_tensors(inputs), input_names=[*inputs], output_names=flat.output_names,
        dynamic_shapes=(shapes,), optimize=False, verbose=False,
    )  # fmt: skip
    assert program is not None
    return _without_prefix(program.model_proto)


def _through_torchscript(
    module: Any, args: tuple[Any, ...], flat: FlatModule, free: FreeAxes
) -> onnx.ModelProto:
    file: Any = io.BytesIO()
    torch.onnx.register_custom_op_symbolic("aten::size", _size, OPSET)
    try:
        torch.onnx.export(
            module, args, file, dynamo=False, opset_version=OPSET, dynamic_axes=dict(free),
            input_names=[*flat.example], output_names=flat.output_names,
            # These two leave each parameter as it is, and apart from any that happens to be equal.
            do_constant_folding=False, keep_initializers_as_inputs=True,
            # Operators without an ONNX form stay, so that one error can list them all.
            operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
        )  # fmt: skip
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::size", OPSET)
    return onnx.load_model_from_string(file.getvalue())


def _size(graph: Any, x: Any, axis: Any = None) -> Any:
    """The exporter takes the example's size where it cannot infer one, but not behind an Abs."""
    shape = graph.op("Abs", graph.op("Shape", x))
    return shape if axis is None else graph.op("Gather", shape, axis)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            yield from graphs_in(entry.g) if entry.type == entry.GRAPH else ()


def _without_prefix(model: onnx.ModelProto) -> onnx.ModelProto:
    """`FlatModule` holds the module as its attribute "module"."""
    names = {own.name: own.name.removeprefix("module.") for own in model.graph.initializer}
    taken = {entry.name for entry in (*model.graph.input, *model.graph.output)}
    names = {before: after for before, after in names.items() if after not in taken}
    for graph in graphs_in(model.graph):
        for entry in (*graph.initializer, *graph.input, *graph.output):
            entry.name = names.get(entry.name, entry.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    return model
