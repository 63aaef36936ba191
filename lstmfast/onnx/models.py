"""`from_onnx` and `to_onnx`, which import the onnx package only when they are called."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from numpy.typing import DTypeLike

from ..checks import check_choice, check_dtype, check_flag
from ..config import BACKENDS
from ..extras import require
from ..layers import ImportedGraph, Layer
from ..layers.base import check_model
from ..storage.atomic import FilePath, replace_file

# Of a protobuf message.
MAX_FILE_BYTES = 2**31 - 1


def from_onnx(
    source: Any,
    node: str | int | None = None,
    *,
    state: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    weights_only: bool = False,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> Layer:
    """Build a model that computes what an ONNX file does.

    That is a `Graph` with the file's own inputs and outputs. But a plain chain of embedding,
    recurrent, dense, activation and pooling steps becomes ordinary layers, unless `state`, `time`,
    `constants`, `inputs` or `outputs` is given. A chain's lengths and initial states become the
    `lengths` and `state` of a call, and its final states the returned state.
    Operators that are not supported raise one error that lists them all.

    source: a path, the bytes of a file, or an `onnx.ModelProto`.
    node: take only this LSTM, GRU or RNN node, from any graph or subgraph: its name, the name of
        one of its outputs, or its index among the recurrent nodes. The layer takes the node's X,
        joins the directions on the last axis of `y`, and has states of (directions, batch, hidden).
    state: maps each output that is state to the input that it feeds in the next call.
    time: the time axis of each input that has one, in a causal graph for whole clips. Its streams
        then take chunks of any length along those axes, and carry all that they need as state.
    constants: values for inputs that never change, such as a sample rate.
    inputs, outputs: names of values inside the file, to import only the part between them.
    weights_only: accept a node whose lengths or non-zero initial state are constants of the graph.
        They are then yours to pass in each call.
    dtype: by default float64 for float64 weights, and float32 for narrower ones.
    backend: "auto", "packed" or "blas".

    >>> import lstmfast as lf
    >>> lf.from_onnx(lf.to_onnx(lf.GRU(2, 3, num_layers=2)), node=1).input_size
    3
    """
    require("onnx", "onnx", "from_onnx")
    from .files import blaming_the_file, read_model
    from .importer import OnnxImporter

    if isinstance(node, bool) or not (node is None or isinstance(node, str | int)):
        raise TypeError(f"node must be a name or an index, got {node!r}")
    for argument, mapping in (("state", state), ("time", time), ("constants", constants)):
        if not isinstance(mapping, Mapping | None):
            raise TypeError(f"{argument} must be a dict by name, got {type(mapping).__name__}")
    if not all(isinstance(name, str) for name in (state or {}).values()):
        raise TypeError(f"state must map each output to the name of one input, got {state!r:.200}")
    if not all(isinstance(axis, Integral) for axis in (time or {}).values()):
        raise TypeError(f"time must map each input to the index of an axis, got {time!r:.200}")
    for argument, names in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(names, list | tuple | None):
            raise TypeError(f"{argument} must be a list of names, got {names!r:.80}")
    if outputs is not None and not outputs:
        raise ValueError("outputs must name at least one value, or be None for the file's own")
    is_graph = any(option is not None for option in (state, time, constants, inputs, outputs))
    if is_graph and node is not None:
        raise ValueError(
            "node gives a layer, so it cannot go with state, time, constants, inputs or outputs"
        )
    options = (
        check_flag("weights_only", weights_only),
        None if dtype is None else check_dtype(dtype),
        check_choice("backend", backend, BACKENDS),
    )
    model = read_model(source)
    with blaming_the_file():
        importer = OnnxImporter(model, *options)
        if is_graph:
            return importer.graph(state, constants, inputs, outputs, time)
        layer = importer.whole() if node is None else importer.node(node)
    for caveat in importer.caveats:
        warnings.warn(caveat, stacklevel=2)
    return layer


def to_onnx(
    model: Any,
    path: FilePath | None = None,
    *,
    lengths: bool | None = None,
    state: bool | None = None,
) -> Any:
    """Export a model for any batch size and length, and return the `onnx.ModelProto`.

    The inputs are `x` in the model's layout (int64 for tokens), `lengths` (int32), and `h0` and
    `c0`; the outputs are `y`, `hn` and `cn`. In a Sequential, a state's name ends with its layer's
    index, as in `h0_1`. A `Graph` has its own names in place of `x` and `y`. A last `CRF` adds the
    output `tags`, its best path. A `Seq2Seq` also takes `targets` and `target_lengths`. An imported
    graph keeps its inputs and outputs, and has its present weights. `from_onnx` gives the same
    model back, bit for bit.

    A fitted classifier, regressor or tagger exports its `graph_`, from raw input to prediction, and
    by default has neither lengths nor states.

    path: where to write the file. An older one stays whole until the new one is complete.
    lengths: False leaves out that input: every sequence has the full length.
    state: False leaves out the states: every sequence starts from zeros.

    >>> import lstmfast as lf
    >>> [entry.name for entry in lf.to_onnx(lf.LSTM(2, 3)).graph.input]
    ['x', 'lengths', 'h0', 'c0']
    """
    is_estimator, labels = hasattr(model, "_for_export"), None
    lengths = not is_estimator if lengths is None else check_flag("lengths", lengths)
    state = not is_estimator if state is None else check_flag("state", state)
    if is_estimator:
        model, labels = model._for_export(state)
    check_model(model)._refuse_if_quantized("be exported")
    size = sum(weight.nbytes for weight in model.parameters().values())
    if path is not None and size > MAX_FILE_BYTES:
        raise ValueError(
            f"model must have under 2 GiB of weights for an ONNX file, got {size} bytes"
        )
    require("onnx", "onnx", "to_onnx")
    from .export.imported import export_imported
    from .export.layers import export_layers

    if isinstance(model, ImportedGraph):
        proto = export_imported(model, state)
    else:
        proto = export_layers(model, lengths, state, labels)
    if path is not None:
        replace_file(path, proto.SerializeToString())
    return proto
