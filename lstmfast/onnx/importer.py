"""Choosing how to read an ONNX model: one node, a model that we exported, a chain, or a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..checks import MALFORMED, check_count
from ..conversion import CELLS, Unsupported, chained, listing, reproducing
from ..layers import ImportedGraph, Layer
from ..layers.stacks import Recurrent
from ..storage.models import _Builder
from .cells import inputs_of, read_layer
from .chain import ChainReader
from .export.description import read_description, stored_arrays
from .nodes import Node
from .reading import OnnxFile


class OnnxImporter:
    """Converts a model under one set of `from_onnx` arguments."""

    def __init__(
        self, model: onnx.ModelProto, weights_only: bool, dtype: np.dtype[Any] | None, backend: str
    ) -> None:
        self.model, self.file = model, OnnxFile(model)
        self.weights_only, self.dtype, self.backend = weights_only, dtype, backend
        # Differences that leave the outputs at each sequence's own steps as they are.
        self.caveats: list[str] = []

    def whole(self) -> Layer:
        changes = {} if self.dtype is None else {"dtype": self.dtype.name}
        if (saved := read_description(self.model, changes)) is not None:
            if "model" not in saved:
                return self.graph(**saved["options"])
            with self.file.limits():
                return self._exported(saved)
        with contextlib.suppress(*MALFORMED), self.file.limits():
            reader = ChainReader(self.file, self._recurrent, self.dtype, self.backend)
            layer = chained(reader.read())
            self.caveats += reader.caveats
            return layer
        return self.graph()

    def graph(
        self,
        state: Mapping[str, str] | None = None,
        constants: Mapping[str, Any] | None = None,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        time: Mapping[str, int] | None = None,
    ) -> ImportedGraph:
        function, weights, dtype = self.file.function(constants, inputs, outputs, self.dtype)
        return ImportedGraph(
            function, state=state, time=time, dtype=dtype, backend=self.backend, parameters=weights
        )

    def node(self, which: str | int) -> Recurrent:
        found = list(_recurrent_nodes(self.file.nodes))
        listed = listing([f"{node.name!r:.200}{place:.400}" for node, place in found], 50)
        if isinstance(which, str):
            chosen = [node for node, _ in found if which in (node.name, *node.outputs)]
            if len(chosen) != 1 or not which:
                raise ValueError(
                    f"node must name one recurrent node or be its index, got {which!r}; "
                    f"found {listed}"
                )
        elif not (chosen := [node for node, _ in found[check_count("node", which, 0) :]]):
            raise ValueError(f"node must be below {len(found)}, got {which}; found {listed}")
        with self.file.limits():
            return self._recurrent(chosen[0])

    def _recurrent(self, node: Node) -> Recurrent:
        with reproducing(node.title):
            layer = read_layer(node, self.file, self.dtype, self.backend)
            reads = inputs_of(node)
            for role in () if self.weights_only else ("sequence_lens", "initial_h", "initial_c"):
                idle = self._steps(node) if role == "sequence_lens" else 0
                sources = self.file.sources(reads[role]) if role in reads else ()
                if any(np.any(x != idle) for x in sources if not isinstance(x, str)):
                    raise Unsupported(
                        f"the graph fixes its {role}, and a layer holds weights only. Pass "
                        "weights_only=True, and give the layer those values in each call"
                    )
        return layer

    def _steps(self, node: Node) -> int:
        """The length that the graph declares for a node's input, or -1."""
        for entry in (*self.model.graph.input, *self.model.graph.value_info):
            axes = entry.type.tensor_type.shape.dim
            if entry.name == node.inputs[0] and len(axes) == 3:
                return int(axes[node.attributes.get("layout", 0)].dim_value or -1)
        return -1

    def _exported(self, saved: dict[str, Any]) -> Layer:
        """The graph is as we wrote it, so the description beside it holds. Weights may be new."""
        found = dict(self.file.tensors)
        for node, _ in _recurrent_nodes(self.file.nodes):
            prefix, _, level = node.inputs[1].removesuffix(".W").rpartition("l")
            for name, array in read_layer(node, self.file, None, "auto").parameters().items():
                found[prefix + name.replace("_l0", f"_l{level}")] = array
        builder = _Builder(stored_arrays(saved, found), self.backend)
        model: Layer = builder.build_object(saved["model"], "")
        return model


def _recurrent_nodes(nodes: Sequence[Node], place: str = "") -> Iterator[tuple[Node, str]]:
    """Each with the branches and bodies that it is in, innermost first."""
    for node in nodes:
        if node.operator in CELLS:
            yield node, place
        roles = ("then_branch", "else_branch") if node.operator == "If" else ("body",)
        # In the order in which files usually have them.
        for role, branch in sorted(zip(roles, node.branches, strict=False)):
            yield from _recurrent_nodes(branch.nodes, f" in the {role} of {node.title}{place}")
