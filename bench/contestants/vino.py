"""OpenVINO, compiled for latency on fixed shapes, with no copies in or out."""

from collections.abc import Callable
from functools import cache, partial

import openvino

from bench.cases.published import PublishedCase
from bench.cases.recurrent import Arrays, Case
from bench.contestants import Variant, numbered, onnx_graph

_core = cache(openvino.Core)


def version() -> str:
    return openvino.__version__.partition("-")[0]


def _inference(model: bytes, inputs: Arrays, threads: int) -> Callable:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # It would choose bfloat16 where the CPU has it.
    }
    request = (
        _core().compile_model(_core().read_model(model), "CPU", settings).create_infer_request()
    )
    for name, values in inputs.items():
        request.get_tensor(name).data[:] = values
    return partial(request.infer, share_outputs=True)


def published_variants(case: PublishedCase, threads: int) -> dict[str, Variant]:
    call = _inference(case.folded.read_bytes(), case.inputs(), threads)
    return {"latency": Variant(call, lambda outputs: numbered(outputs.to_tuple()))}


def variants(case: Case, threads: int) -> dict[str, Variant]:
    model, inputs, shapes = onnx_graph.build(case)
    call = _inference(model, inputs, threads)
    return {
        "latency": Variant(call, lambda out: onnx_graph.results(case, [out[k] for k in shapes]))
    }
