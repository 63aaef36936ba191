"""A call of a whole ONNX file, and the seeded inputs that every contestant gets."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bench.cases.recurrent import Arrays, Work


@dataclass(frozen=True)
class PublishedCase(Work):
    """One entry of a manifest. lstmfast reads the file itself, and the peers read `folded`."""

    manifest: Path
    name: str
    folded: Path
    interface: str = "session"
    precision: str | None = None
    # Those that `step_many` takes, and those that a peer takes as its batch. All get one input.
    streams: int = 1
    batch: int = 1
    builder: ClassVar = "published_variants"
    peers: ClassVar = ("ort", "openvino", "tract")

    def __str__(self) -> str:
        return self.name

    @property
    def plain(self) -> "PublishedCase":
        return replace(self, interface="session", precision=None, streams=1)

    @property
    def entry(self) -> dict[str, Any]:
        return {"state": {}, "constants": {}} | json.loads(self.manifest.read_text())[self.name]

    @property
    def file(self) -> Path:
        return self.manifest.parent / self.entry["file"]

    def one_input(self) -> Arrays:
        """In the file's order. The state is zero, as a new stream's is."""
        import onnx

        entry, rng, arrays = self.entry, np.random.default_rng(0), {}
        for declared in onnx.load(self.folded).graph.input:
            shape = entry["inputs"][declared.name]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
            scale = 0 if declared.name in entry["state"].values() else 0.1
            arrays[declared.name] = (scale * rng.standard_normal(shape)).astype(dtype)
        return arrays

    def inputs(self) -> Arrays:
        return {name: self.batched(name, x) for name, x in self.one_input().items()}

    def batched(self, name: str, array: np.ndarray) -> np.ndarray:
        """One stream's input or output, repeated for the batch."""
        return array if self.batch == 1 else array.repeat(self.batch, self.batch_axis(name, array))

    def batch_axis(self, name: str, array: np.ndarray) -> int | None:
        """The first axis of size one that the file leaves free."""
        import onnx

        graph = onnx.load(self.file).graph
        declared = next(own for own in (*graph.input, *graph.output) if own.name == name)
        sizes = zip(declared.type.tensor_type.shape.dim, array.shape, strict=False)
        return next((k for k, (own, n) in enumerate(sizes) if n == 1 and own.dim_value < 1), None)

    def can_batch(self) -> bool:
        entry = self.entry["inputs"]
        return all(self.batch_axis(name, np.empty(entry[name])) is not None for name in entry)

    def write_folded(self) -> None:
        """The peers are at their best with the shapes fixed and the constants folded."""
        import onnx
        import onnxruntime
        import onnxscript.optimizer

        entry, model = self.entry, onnx.load(self.file)
        for declared in list(model.graph.input):
            kind = declared.type.tensor_type
            if declared.name in entry["inputs"]:
                shape = self.batched(declared.name, np.empty(entry["inputs"][declared.name])).shape
                for axis, size in zip(kind.shape.dim, shape, strict=True):
                    axis.dim_value = size
                continue
            if declared.name in entry["constants"]:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
                value = np.array(entry["constants"][declared.name], dtype)
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
            model.graph.input.remove(declared)
        _forget_shapes(model.graph)
        model.ir_version = max(model.ir_version, 4)
        # ONNX Runtime folds the most, but can crash on nested Ifs unless the outer ones go first.
        model = onnxscript.optimizer.optimize(model)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(self.folded), 3
        onnxruntime.InferenceSession(model.SerializeToString(), options)


def _forget_shapes(graph: Any) -> None:
    """The free sizes that a file declares would hide the fixed ones."""
    del graph.value_info[:]
    for declared in graph.output:
        declared.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g)
