"""tract, on tensors that are made ahead of the call."""

from functools import partial
from importlib.metadata import version as installed_version

import tract

from bench.cases.published import PublishedCase
from bench.contestants import Variant, numbered


def version() -> str:
    return installed_version("tract")


def published_variants(case: PublishedCase, threads: int) -> dict[str, Variant]:
    """Its Python package runs on one thread."""
    model = tract.onnx().load(case.folded).into_model().into_runnable()
    inputs = [tract.Tensor.from_numpy(array) for array in case.inputs().values()]

    def results(outputs: list[tract.Tensor]) -> dict:
        return numbered(output.to_numpy() for output in outputs)

    return {"run": Variant(partial(model.run, inputs), results)}
