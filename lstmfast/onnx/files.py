"""Opening an ONNX file with the onnx package."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx.inliner

from ..checks import MALFORMED
from ..storage.atomic import as_path, check_regular

# Functions that call each other can expand exponentially.
FREE_INLINED_BYTES, INLINED_GROWTH, NODE_BYTES = 1 << 24, 16, 64


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except MALFORMED as error:
        raise ValueError(f"source is not a valid ONNX model: {error!r:.300}") from error


def read_model(source: Any) -> onnx.ModelProto:
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
        elif isinstance(source, str | os.PathLike):
            check_regular(source := as_path(source))
            # This refuses external data that lies outside the model's folder, or behind a link.
            model = onnx.load(source, format="protobuf")
        else:
            model = source
        if isinstance(model, onnx.ModelProto) and model.functions:
            _check_expansion(model)
            model = onnx.inliner.inline_local_functions(model)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"source is not an ONNX model, or is damaged: {error}") from error
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"source must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    if not model.graph.node:
        raise ValueError("source is not an ONNX model, or is damaged: it has no nodes")
    return model


def _check_expansion(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def expanded(key: tuple[str, str, str]) -> int:
        function = functions[key]
        return int(function.ByteSize()) + NODE_BYTES * len(function.node) + called(function.node)

    def called(nodes: Iterable[onnx.NodeProto]) -> int:
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            total += expanded(key) if key in functions else 0
            total += sum(called(g.node) for own in node.attribute for g in (own.g, *own.graphs))
        return total

    allowed = FREE_INLINED_BYTES + INLINED_GROWTH * sum(f.ByteSize() for f in model.functions)
    if called(model.graph.node) > allowed:
        raise ValueError(f"its functions expand to more than {allowed} bytes")
