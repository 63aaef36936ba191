"""ONNX Runtime's dynamically quantised LSTM, with one scale for each matrix or for each row."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic

from bench.cases.recurrent import Case
from bench.contestants import Variant, onnx_graph, ort

version = ort.version
logging.disable(logging.WARNING)  # Its advice to simplify a graph that is already minimal.


def _quantized(model: bytes, per_channel: bool) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        # Seven-bit weights cost no time, and cannot saturate a sum on processors without VNNI.
        quantize_dynamic(
            onnx.load_from_string(model), path, per_channel=per_channel, reduce_range=True
        )
        if "DynamicQuantizeLSTM" not in [node.op_type for node in onnx.load(path).graph.node]:
            raise RuntimeError("quantize_dynamic left the LSTM in float32")
        return path.read_bytes()


def variants(case: Case, threads: int) -> dict[str, Variant]:
    model, *ends = onnx_graph.build(case)
    return {
        f"{name}, {scales}": variant
        for scales, per_channel in {"per matrix": False, "per row": True}.items()
        for name, variant in ort.session_variants(
            partial(onnx_graph.results, case), threads, _quantized(model, per_channel), *ends
        ).items()
    }
