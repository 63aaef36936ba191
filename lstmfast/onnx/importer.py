"""Choosing how to read an ONNX model: one node, a model that we exported, or any chain."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ..checks import check_count, check_dtype
from ..conversion import Unsupported, chained, listing, reproducing
from ..layers import Graph, Layer
from ..layers.recurrent import Recurrent
from ..storage.models import _Builder
from .cells import inputs_of, read_layer
from .chain import ChainReader
from .export import DESCRIPTION, FINGERPRINT, TRANSPOSED, fingerprint
from .graph import Evaluator, Scope, attributes, name_of, title
from .reading import OnnxFile


@dataclasses.dataclass
class OnnxImporter:
    """Converts a model under one set of `from_onnx` arguments."""

    weights_only: bool
    dtype: DTypeLike | None
    backend: str
    # Differences that leave the outputs at each sequence's own steps as they are.
    caveats: list[str] = dataclasses.field(default_factory=list)

    def convert(self, model: onnx.ModelProto, node: str | int | None) -> Layer:
        scope = Scope(model.graph, Evaluator(model))
        found = list(scope.recurrent_nodes())
        listed = listing([f"{name_of(entry)!r}{home.place()}" for entry, home in found], 50)
        if isinstance(node, str):
            chosen = [pair for pair in found if node == pair[0].name or node in pair[0].output]
            if len(chosen) != 1 or not node:
                raise ValueError(
                    f"node must name one recurrent node or be its index, got {node!r}; "
                    f"found {listed}"
                )
            return self._recurrent(*chosen[0])
        if node is not None:
            if check_count("node", node, 0) >= len(found):
                raise ValueError(f"node must be below {len(found)}, got {node}; found {listed}")
            return self._recurrent(*found[node])

        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if metadata.get(FINGERPRINT) == fingerprint(model.graph, metadata.get(DESCRIPTION, "")):
            return self._exported(metadata[DESCRIPTION], scope)
        try:
            reader = ChainReader(scope, self._recurrent, self.dtype, self.backend)
            layers = reader.read()
        except Unsupported:
            return self.graph(model)
        self.caveats += reader.caveats
        return chained(layers)

    def graph(
        self,
        model: onnx.ModelProto,
        state: Any = None,
        constants: Any = None,
        inputs: Any = None,
        outputs: Any = None,
    ) -> Graph:
        dtype = None if self.dtype is None else check_dtype(self.dtype)
        function, weights = OnnxFile(model).function(constants, inputs, outputs, dtype)
        own = (*weights.values(), *function.inputs.values())
        dtype = dtype or np.dtype("d" if any(x.dtype == np.float64 for x in own) else "f")
        return Graph(function, state=state, dtype=dtype, backend=self.backend, parameters=weights)

    def _recurrent(self, node: onnx.NodeProto, scope: Scope) -> Recurrent:
        with reproducing(title(node)):
            layer = read_layer(node, scope, self.dtype, self.backend)
            reads = inputs_of(node)
            for role in () if self.weights_only else ("sequence_lens", "initial_h", "initial_c"):
                idle = _steps(node, scope) if role == "sequence_lens" else 0
                values = scope.fixed_values(reads[role]) if role in reads else ()
                if any(np.any(value != idle) for value in values):
                    raise Unsupported(
                        f"the graph fixes its {role}, and a layer holds weights only. Pass "
                        "weights_only=True, and give the layer those values in each call"
                    )
        return layer

    def _exported(self, description: str, scope: Scope) -> Layer:
        """The graph is as we wrote it, so the description beside it holds. Weights may be new."""
        arrays = {
            name.removesuffix(TRANSPOSED): scope.constant(name).T
            if name.endswith(TRANSPOSED)
            else scope.constant(name)
            for name in scope.tensors
        }
        for node, _ in scope.recurrent_nodes():
            prefix, _, level = node.name.rpartition("l")
            for name, array in read_layer(node, scope, None, "auto").parameters().items():
                arrays[prefix + name.replace("_l0", f"_l{level}")] = array
        changes = {} if self.dtype is None else {"dtype": check_dtype(self.dtype).name}
        saved = json.loads(description, object_hook=lambda d: d | changes if "dtype" in d else d)
        builder = _Builder({name: arrays[name] for name in saved["parameters"]}, self.backend)
        model: Layer = builder.build_object(saved["model"], "")
        return model


def _steps(node: onnx.NodeProto, scope: Scope) -> int:
    """The length that the graph declares for a node's input, or -1."""
    axis = attributes(node).get("layout", 0)
    for entry in (*scope.graph.input, *scope.graph.value_info):
        axes = entry.type.tensor_type.shape.dim
        if entry.name == node.input[0] and len(axes) == 3:
            return int(axes[axis].dim_value or -1)
    return -1
