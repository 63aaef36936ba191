"""A whole ONNX file behind ONNX Runtime's calling convention."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _runtime
from ..checks import Array, check_count
from ..extras import require
from ..graph.lowering.schedule import Target
from ..graph.tracing import Declared, Plans


class GraphOptimizationLevel(enum.IntEnum):
    """For `SessionOptions`, where it has no effect."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """For `SessionOptions`, where it has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclasses.dataclass
class SessionOptions:
    """Takes any of ONNX Runtime's options as an attribute. Only the first here has an effect.

    intra_op_num_threads: the most threads that a call uses. 0 leaves that to `set_num_threads`.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = -1

    def add_session_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime's own engine, so they have no effect."""


def get_available_providers() -> list[str]:
    """The CPU's, and no other."""
    return ["CPUExecutionProvider"]


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Nothing is logged at any level."""


class NodeArg(NamedTuple):
    """An input or an output. A free axis has its name or None for a size."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs an ONNX file as `onnxruntime.InferenceSession` does. Threads and forks may share one.

    path_or_bytes: a path, the bytes of a file, or an `onnx.ModelProto`.
    sess_options: ours or ONNX Runtime's. Its `intra_op_num_threads` limits each call's threads.
    providers, provider_options: taken, and without effect: the model runs on the CPU.

    >>> import numpy as np, lstmfast as lf
    >>> session = InferenceSession(lf.to_onnx(lf.GRU(2, 3), lengths=False, state=False))
    >>> session.run(["y"], {"x": np.zeros((1, 5, 2), np.float32)})[0].shape
    (1, 5, 3)
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require("onnx", "onnx", "InferenceSession")
        from .files import blaming_the_file, read_model
        from .reading import OnnxFile

        self._options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._options, "intra_op_num_threads"):
            raise TypeError(f"sess_options must be a SessionOptions, got {sess_options!r:.80}")
        self._threads = check_count("intra_op_num_threads", self._options.intra_op_num_threads, 0)
        model = read_model(path_or_bytes)
        with blaming_the_file():
            function, weights, dtype = OnnxFile(model).function()
        weights = {name: array.astype(dtype, copy=False) for name, array in weights.items()}
        self._plans = Plans(function, weights, {}, Target(dtype, _runtime.current_isa(), "auto"))
        self._function = function
        self._places = {name: index for index, name in enumerate(function.outputs)}
        self._metadata = ModelMetadata(
            model.producer_name, model.graph.name, model.graph.doc_string, model.domain,
            model.doc_string, model.model_version, {e.key: e.value for e in model.metadata_props},
        )  # fmt: skip

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The outputs of these names, or with None all of them, from the inputs by name."""
        before = self._threads and _runtime.cap_own_threads(self._threads)
        try:
            signature = self._plans.latest
            if signature is None or (results := signature.call(input_feed)) is None:
                results = self._check_and_run(input_feed)
        finally:
            if self._threads:
                _runtime.cap_own_threads(before)
        if not output_names:
            return results
        try:
            return [results[self._places[name]] for name in output_names]
        except KeyError:
            raise ValueError(
                f"output_names must be a list from {list(self._places)}, got {output_names!r:.300}"
            ) from None

    def _check_and_run(self, feed: Mapping[str, Any]) -> list[Array]:
        if not isinstance(feed, Mapping):
            raise TypeError(f"input_feed must be a dict by name, got {type(feed).__name__}")
        for name, own in self._function.inputs.items():
            given = feed.get(name)
            if isinstance(given, np.ndarray) and given.dtype.name != own.dtype.name:
                raise ValueError(f"input {name!r} must be {own}, got {given.dtype}")
        arrays = self._plans.read(feed)
        self._plans.latest = signature = self._plans.signature(arrays, {})
        results = signature.call(arrays)
        assert results is not None
        return results

    def get_inputs(self) -> list[NodeArg]:
        """The name, type and shape of each input."""
        return _described(self._function.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The name, type and shape of each output."""
        return _described(self._function.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """The file's producer, description, version and `custom_metadata_map`."""
        return self._metadata

    def get_providers(self) -> list[str]:
        """The CPU's, and no other."""
        return get_available_providers()

    def get_session_options(self) -> Any:
        """Those that the session was made with."""
        return self._options


def _described(declared: Mapping[str, Declared]) -> list[NodeArg]:
    kinds = {"float32": "float", "float64": "double"}
    return [
        NodeArg(name, f"tensor({kinds.get(dtype.name, dtype.name)})", list(shape or ()))
        for name, (shape, dtype) in declared.items()
    ]
