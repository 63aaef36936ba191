"""OpenVINO, compiled for latency on fixed shapes, with no copies in or out."""

from collections.abc import Callable
from functools import cache, partial

import openvino

from bench.cases.files import FileCase
from bench.cases.modules import ModuleCase
from bench.cases.recurrent import Arrays, Case
from bench.contestants import Variant, numbered, onnx_graph
from bench.contestants.peer_files import over_streams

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


def _on_any_file(
    results: Callable, threads: int, model: bytes, inputs: Arrays
) -> dict[str, Variant]:
    call = _inference(model, inputs, threads)
    return {"latency": Variant(call, lambda outputs: results(outputs.to_tuple()))}


def file_variants(case: FileCase, threads: int) -> dict[str, Variant]:
    def build(batch: int) -> dict[str, Variant]:
        model = case.folded(batch).read_bytes()
        return _on_any_file(case.compared, threads, model, case.inputs(batch))

    return over_streams(case, build)


def module_case_variants(case: ModuleCase, threads: int) -> dict[str, Variant]:
    # Only these cases load PyTorch, which writes their files.
    from bench.contestants.pytorch_modules import exported

    return _on_any_file(numbered, threads, *exported(case))


def variants(case: Case, threads: int) -> dict[str, Variant]:
    model, inputs, shapes = onnx_graph.build(case)
    call = _inference(model, inputs, threads)
    return {
        "latency": Variant(call, lambda out: onnx_graph.results(case, [out[k] for k in shapes]))
    }
