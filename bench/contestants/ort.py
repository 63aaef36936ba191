"""ONNX Runtime, through `run` and through buffers bound ahead of the call."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime

from bench.cases.files import FileCase
from bench.cases.modules import ModuleCase
from bench.cases.networks import NetworkCase
from bench.cases.recurrent import Arrays, Case
from bench.contestants import Variant, numbered, onnx_graph
from bench.contestants.peer_files import over_streams


def version() -> str:
    return onnxruntime.__version__


def variants(case: Case, threads: int) -> dict[str, Variant]:
    return session_variants(partial(onnx_graph.results, case), threads, *onnx_graph.build(case))


def _on_any_file(
    results: Callable, threads: int, model: bytes, inputs: Arrays
) -> dict[str, Variant]:
    trial = onnxruntime.InferenceSession(model)
    outputs = zip(trial.get_outputs(), trial.run(None, inputs), strict=True)
    return session_variants(results, threads, model, inputs, {k.name: y.shape for k, y in outputs})


def file_variants(case: FileCase, threads: int) -> dict[str, Variant]:
    def build(batch: int) -> dict[str, Variant]:
        model, inputs = case.folded(batch).read_bytes(), case.inputs(batch)
        return _on_any_file(case.compared, threads, model, inputs)

    return over_streams(case, build)


def module_case_variants(case: ModuleCase, threads: int) -> dict[str, Variant]:
    # Only these cases and the networks load PyTorch, which writes their files.
    from bench.contestants.pytorch_modules import exported

    return _on_any_file(numbered, threads, *exported(case))


def network_variants(case: NetworkCase, threads: int) -> dict[str, Variant]:
    from bench.contestants.pytorch_networks import exported

    model, inputs, shape, network = exported(case)
    return session_variants(
        lambda outputs: {"y": network.given(outputs[0], -1)}, threads, model, inputs, {"y": shape}
    )


def session_variants(
    results: Callable[..., Arrays],
    threads: int,
    model: bytes,
    inputs: Arrays,
    shapes: dict[str, tuple[int, ...]],
) -> dict[str, Variant]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    binding = session.io_binding()
    buffers = [np.empty(shape, np.float32) for shape in shapes.values()]
    for name, values in inputs.items():
        binding.bind_cpu_input(name, values)
    for name, buffer in zip(shapes, buffers, strict=True):
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(buffer))

    # The binding does not own its inputs, so the variant holds on to them.
    bound = Variant(
        partial(session.run_with_iobinding, binding), lambda _, held=inputs: results(buffers)
    )
    return {"run": Variant(partial(session.run, list(shapes), inputs), results), "bound": bound}
