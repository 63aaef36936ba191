"""The metadata from which `from_onnx` restores what an exported graph does not show."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...checks import Array, Arrays, as_numbers
from ...config import __version__
from .writer import TRANSPOSED

DESCRIPTION, FINGERPRINT = "lstmfast.model", "lstmfast.fingerprint"
# Old enough for the runtimes of phones and browsers.
OPSET, IR_VERSION = 17, 8


def fingerprint(graph: onnx.GraphProto, description: str) -> str:
    """Changes when anything but the weights does."""
    digest = hashlib.sha256(description.encode())
    for part in (*graph.node, *graph.input, *graph.output):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def described(graph: onnx.GraphProto, saved: dict[str, Any], opset: int = OPSET) -> onnx.ModelProto:
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        graph,
        opset_imports=imports,
        ir_version=max(IR_VERSION, helper.find_min_ir_version_for(imports)),
        producer_name="lstmfast",
        producer_version=__version__,
    )
    text = json.dumps(saved)
    helper.set_model_props(model, {DESCRIPTION: text, FINGERPRINT: fingerprint(model.graph, text)})
    return model


def read_description(model: onnx.ModelProto, changes: Mapping[str, Any]) -> dict[str, Any] | None:
    """None unless the graph is as we wrote it. `changes` replace settings wherever those are."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata.get(FINGERPRINT) != fingerprint(model.graph, text := metadata.get(DESCRIPTION, "")):
        return None
    saved: dict[str, Any] = json.loads(
        text, object_hook=lambda own: own | {k: v for k, v in changes.items() if k in own}
    )
    return saved


def describe_arrays(
    arrays: Arrays, parameters: Arrays, in_graph: Collection[str]
) -> dict[str, Any]:
    """Where to find each of a saved model's `arrays`: as a parameter in the graph, or else here."""
    names = {x.ctypes.data: name for name, x in parameters.items() if name in in_graph}
    renamed, others = [], []
    for name, array in arrays.items():
        if (parameter := names.get(array.ctypes.data)) is None:
            others.append(
                [name, array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]
            )
        elif parameter != name:
            renamed.append([name, parameter])
    return {"parameters": list(arrays), "renamed": renamed, "others": others}


def stored_arrays(saved: Mapping[str, Any], in_graph: Mapping[str, Array]) -> Arrays:
    """The way back from `describe_arrays`."""
    found = {
        name.removesuffix(TRANSPOSED): array.T if name.endswith(TRANSPOSED) else array
        for name, array in in_graph.items()
    }
    found |= {name: found[parameter] for name, parameter in saved.get("renamed", ())}
    for name, dtype, shape, text in saved.get("others", ()):
        found[name] = as_numbers(name, np.frombuffer(base64.b64decode(text), dtype).reshape(shape))
    return {name: found[name] for name in saved["parameters"]}
