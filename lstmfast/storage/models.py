"""Models to a description and arrays, and back.

To make a class savable, add it to `HOMES`. A layer then needs nothing more, provided that
`cls(**layer.config(), parameters=...)` rebuilds it. Any other class has `_saved_fields()`, a dict,
and a class method `_from_saved_fields(fields)` that checks them as it would a user's arguments.
Fields and configs may hold None, booleans, numbers, strings, lists, tuples, dicts with string keys,
numeric arrays and other savable objects.
"""

from __future__ import annotations

import importlib
import inspect
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..checks import MALFORMED, Array, check_choice
from ..config import BACKENDS
from ..layers import Graph, ImportedGraph, Layer, Sequential
from ..layers.stacks import Recurrent
from .atomic import FilePath, as_path
from .container import read_file, write_file

# Every class that a file may name, and the module to find it in, which is imported only then.
# A file never names a module, so it can run no code but these constructors.
HOMES = {
    "Activation": "lstmfast.layers",
    "AttentionPool": "lstmfast.layers",
    "AveragePool1D": "lstmfast.layers",
    "BatchNorm": "lstmfast.layers",
    "CRF": "lstmfast.layers",
    "Conv1D": "lstmfast.layers",
    "Conv2D": "lstmfast.layers",
    "ConvLSTM": "lstmfast.layers",
    "Crop1D": "lstmfast.layers",
    "CustomRNN": "lstmfast.layers",
    "Dense": "lstmfast.layers",
    "Dropout": "lstmfast.layers",
    "Embedding": "lstmfast.layers",
    "Equations": "lstmfast.symbols.equations",
    "Flatten": "lstmfast.layers",
    "Flip": "lstmfast.layers",
    "GRU": "lstmfast.layers",
    "Graph": "lstmfast.layers",
    "ImportedGraph": "lstmfast.layers",
    "JoinedPool": "lstmfast.layers",
    "LSTM": "lstmfast.layers",
    "LSTMClassifier": "lstmfast.estimators",
    "LSTMForecaster": "lstmfast.estimators",
    "LSTMRegressor": "lstmfast.estimators",
    "LSTMTagger": "lstmfast.estimators",
    "LastPool": "lstmfast.layers",
    "LayerNorm": "lstmfast.layers",
    "Masking": "lstmfast.layers",
    "MaxPool": "lstmfast.layers",
    "MaxPool1D": "lstmfast.layers",
    "MeanPool": "lstmfast.layers",
    "Merge": "lstmfast.layers",
    "OnnxFunction": "lstmfast.onnx.function",
    "Pad1D": "lstmfast.layers",
    "RNN": "lstmfast.layers",
    "Repeat": "lstmfast.layers",
    "Reshape": "lstmfast.layers",
    "Seq2Seq": "lstmfast.layers",
    "Sequential": "lstmfast.layers",
    "Softmax": "lstmfast.layers",
    "SpatialPool": "lstmfast.layers",
    "Upsample1D": "lstmfast.layers",
    "Vocabulary": "lstmfast.estimators",
    "Weight": "lstmfast.layers",
    "WordDropoutEmbedding": "lstmfast.layers",
    "TiedDense": "lstmfast.layers",
}
# What a file means where it lacks an option, if that is not the option's default.
IMPLIED = {"Masking": {"everywhere": False}}


def save(model: object, path: FilePath) -> None:
    """Write a model's architecture and weights to one safetensors file.

    An older file at `path` stays whole until the new one is complete and on disk.

    >>> import tempfile, lstmfast as lf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     lf.save(lf.GRU(3, 8), f"{folder}/model.safetensors")
    ...     lf.load(f"{folder}/model.safetensors").hidden_size
    8
    """
    write_file(path, "model", *describe_model(model))


def load(path: FilePath, backend: str | None = None) -> Any:
    """Read what `save` wrote. A damaged, foreign or newer file raises a ValueError that says which.

    `backend` ("auto", "packed" or "blas") replaces the one that each layer was saved with.
    """
    backend = check_choice("backend", backend, (None, *BACKENDS))
    description, arrays = read_file(path, "model")
    builder = _Builder(arrays, backend)
    try:
        model = builder.build_object(description, "")
        if unused := builder.unused():
            raise ValueError(f"nothing uses the arrays {unused}")
    except MALFORMED as error:
        raise ValueError(
            f"cannot load {as_path(path)}: it describes no model that this lstmfast can build, "
            f"so it is damaged or from a newer version: {error!s:.400}"
        ) from error
    return model


def describe_model(model: object) -> tuple[dict[str, Any], dict[str, Array]]:
    """JSON and arrays. All the weights are from one moment, even while another thread trains."""

    def read() -> tuple[dict[str, Any], dict[str, Array]]:
        arrays: dict[str, Array] = {}
        return _describe_object(model, "", arrays), arrays

    return model._at_one_moment(read) if isinstance(model, Layer) else read()


def _class_named(name: str) -> Any:
    return getattr(importlib.import_module(HOMES[name]), name) if name in HOMES else None


def _describe_object(model: Any, prefix: str, arrays: dict[str, Array]) -> dict[str, Any]:
    name = type(model).__name__
    # A subclass would come back as its parent, without whatever it changed.
    if _class_named(name) is not type(model):
        raise TypeError(
            f"{prefix[:-1] and f'part {prefix[:-1]} of the '}model must be one of lstmfast's own "
            f"classes ({', '.join(HOMES)}), got {type(model).__module__}.{name}"
        )
    if isinstance(model, Sequential):
        return {"class": name, "layers": _describe(list(model), prefix, arrays)}
    if isinstance(model, Layer) and type(model) is not Graph:
        fields = model.config()
        own = (
            model.parameters()
            if isinstance(model, ImportedGraph)
            else model._constructor_parameters()
        )
        arrays.update({prefix + _escaped(name): array for name, array in own.items()})
    else:
        fields = model._saved_fields()
    return {"class": name, "config": _describe(fields, prefix, arrays)["dict"]}


def _describe(value: Any, prefix: str, arrays: dict[str, Array]) -> Any:
    """JSON for a value. Its arrays go to `arrays`, named by the keys that lead to them."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        arrays[prefix[:-1]] = value
        return {"array": None}
    if isinstance(value, list | tuple):
        items = [_describe(item, f"{prefix}{index}.", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {k: _describe(v, _within(prefix, k), arrays) for k, v in value.items()}}
    return _describe_object(value, prefix, arrays)


def _within(prefix: str, key: str) -> str:
    """Dots in a key are escaped, so that no two places share a name."""
    return f"{prefix}{key.replace('%', '%25').replace('.', '%2E')}."


def _escaped(name: str) -> str:
    """A graph's weights may have any names, and safetensors keeps "__metadata__" for itself."""
    return _within("", name)[:-1].replace("__", "_%5F")


def _without_unused_dropout(config: dict[str, Any]) -> dict[str, Any]:
    """Files from 0.1.0 may have a dropout on one layer, which had no effect."""
    return config | {"dropout": 0.0} if config.get("num_layers") == 1 else config


class _Builder:
    """Hands out each array once, so that a small file cannot describe a huge model."""

    def __init__(self, arrays: dict[str, Array], backend: str | None) -> None:
        self.backend = backend
        self.groups: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, array in arrays.items():
            owner, dot, key = name.rpartition(".")
            self.groups[owner + dot][key] = array

    def unused(self) -> list[str]:
        return [prefix + key for prefix, group in self.groups.items() for key in group]

    def build_object(self, node: Any, prefix: str) -> Any:
        cls = _class_named(node["class"])
        if cls is None:
            raise ValueError(f"the class {node['class']!r} is unknown")
        if cls is Graph and "function" in node["config"]:
            # A file may name an imported graph by its base class.
            cls = ImportedGraph
        if cls is Sequential:
            return Sequential(*self.build(node["layers"], prefix))
        fields = self.build({"dict": node["config"]}, prefix)
        if cls is Graph or not issubclass(cls, Layer):
            return cls._from_saved_fields(fields)
        fields = IMPLIED.get(node["class"], {}) | fields
        if issubclass(cls, Recurrent):
            fields = _without_unused_dropout(fields)
        if self.backend and "backend" in fields:
            fields["backend"] = self.backend
        # Even if the file has none: without them, the layer would draw weights of the claimed size.
        if "parameters" in inspect.signature(cls).parameters:
            own = self.groups.pop(prefix, {})
            fields["parameters"] = {unquote(name): array for name, array in own.items()}
        return cls(**fields)

    def build(self, node: Any, prefix: str) -> Any:
        match node:
            case list():
                return [self.build(item, f"{prefix}{index}.") for index, item in enumerate(node)]
            case {"tuple": list(items)}:
                return tuple(self.build(items, prefix))
            case {"dict": dict(entries)}:
                return {k: self.build(v, _within(prefix, k)) for k, v in entries.items()}
            case {"array": None}:
                owner, dot, key = prefix[:-1].rpartition(".")
                return self.groups[owner + dot].pop(key)
            case dict():
                return self.build_object(node, prefix)
        return node
