"""tract, on tensors that are made ahead of the call."""

from functools import partial
from importlib.metadata import version as installed_version

import tract

from bench.cases.files import FileCase
from bench.contestants import Variant
from bench.contestants.peer_files import over_streams


def version() -> str:
    return installed_version("tract")


def file_variants(case: FileCase, threads: int) -> dict[str, Variant]:
    """Its Python package runs on one thread."""

    def results(outputs: list[tract.Tensor]) -> dict:
        return case.compared(output.to_numpy() for output in outputs)

    def build(batch: int) -> dict[str, Variant]:
        model = tract.onnx().load(case.folded(batch)).into_model().into_runnable()
        inputs = [tract.Tensor.from_numpy(array) for array in case.inputs(batch).values()]
        return {"run": Variant(partial(model.run, inputs), results)}

    return over_streams(case, build)
