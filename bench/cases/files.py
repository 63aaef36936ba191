"""A call of a whole ONNX file, and the copies of that file that the peers read."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from bench.cases.recurrent import Arrays, Work

RUNTIMES = ("ort", "openvino", "tract")


@dataclass(frozen=True)
class FileCase(Work):
    """lstmfast reads the file itself, or the estimator that the file was exported from.

    The peers get copies with fixed shapes and folded constants, as they are at their best on those.
    """

    title: str
    file: Path
    # Holds the inputs and the peers' copies.
    folder: Path
    # Of `from_onnx`: any of "state", "time" and "constants".
    options: dict[str, Any] = field(compare=False)
    interface: Literal["session", "step", "step_many", "predict"] = "session"
    precision: Literal["int16"] | None = None
    # All of them get the same input.
    streams: int = 1
    estimator: Path | None = None

    builder: ClassVar = "file_variants"

    @property
    def peers(self) -> tuple[str, ...]:
        """tract 0.23 fails on the `CumSum` in an estimator's file."""
        return tuple(name for name in RUNTIMES if name != "tract" or not self.estimator)

    def __str__(self) -> str:
        words = [self.interface, self.title, *[f"× {self.streams}"] * (self.streams > 1)]
        return " ".join(words + [self.precision] * bool(self.precision))

    @property
    def plain(self) -> "FileCase":
        return replace(self, precision=None)

    def compared(self, outputs: Iterable[Any]) -> Arrays:
        """The file's outputs in order. Of an estimator's, only the prediction is public."""
        outputs = list(outputs)[: 1 if self.estimator else None]
        return {f"output {k}": np.asarray(output) for k, output in enumerate(outputs)}

    def inputs(self, batch: int = 1) -> Arrays:
        """In the file's order. The state is zero, as a new stream's is."""
        return dict(np.load(self.folder / f"{batch}.npz"))

    def folded(self, batch: int = 1) -> Path:
        return self.folder / f"{batch}.onnx"

    def prepared(self, inputs: Arrays) -> "FileCase":
        """Write what the peers need: for one stream, and for all as a batch if the file allows."""
        import onnx

        self.folder.mkdir(exist_ok=True)
        declared = onnx.load(self.file).graph.input
        axes = {x.name: _batch_axis(x, inputs[x.name]) for x in declared if x.name in inputs}
        for batch in {1} if None in axes.values() else {1, self.streams}:
            if not self.folded(batch).exists():
                arrays = {name: inputs[name].repeat(batch, axes[name] or 0) for name in axes}
                np.savez(self.folder / f"{batch}.npz", **arrays)
                _fold(self.file, arrays, self.options.get("constants", {}), self.folded(batch))
        return self


def dtype_of(declared: Any) -> np.dtype:
    import onnx

    return onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)


def _batch_axis(declared: Any, array: np.ndarray) -> int | None:
    """The first axis of size one that the file leaves free."""
    sizes = zip(declared.type.tensor_type.shape.dim, array.shape, strict=False)
    return next((k for k, (own, n) in enumerate(sizes) if n == 1 and own.dim_value < 1), None)


def _fold(file: Path, inputs: Arrays, constants: dict[str, Any], folded: Path) -> None:
    import onnx
    import onnxruntime
    import onnxscript.optimizer

    model = onnx.load(file)
    for declared in list(model.graph.input):
        if declared.name in inputs:
            axes = declared.type.tensor_type.shape.dim
            for axis, size in zip(axes, inputs[declared.name].shape, strict=True):
                axis.dim_value = size
            continue
        if declared.name in constants:
            value = np.array(constants[declared.name], dtype_of(declared))
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
        model.graph.input.remove(declared)
    _forget_shapes(model.graph)
    model.ir_version = max(model.ir_version, 4)
    # ONNX Runtime folds the most, but can crash on nested Ifs unless the outer ones go first.
    model = onnxscript.optimizer.optimize(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(folded), 3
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
