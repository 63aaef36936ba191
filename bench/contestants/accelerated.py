"""lstmfast beside other frameworks: imported models, and the PyTorch peer under `accelerate`."""

from typing import Any

import torch

import lstmfast as lf
from bench.cases.recurrent import Case
from bench.contestants import Variant, imported, ours, pytorch, pytorch_models
from bench.contestants.ours_modules import module_case_variants as module_case_variants
from lstmfast.torch import accelerate

version = ours.version


def variants(case: Case, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    lf.set_num_threads(threads)
    if case.interface != "drop-in":
        return {"auto": imported.variant(case)}
    module = accelerate(pytorch_models.model_of(case), precision=case.precision)
    variant = pytorch.module_variants(case, module)["module"]
    if case.mode != "train":
        return {"module": variant}
    weights = [parameter.detach().numpy().reshape(-1) for parameter in module.parameters()]

    def call() -> Any:
        output = variant.call()
        # An optimiser would change the weights, so every call pays for copying and packing them.
        for weight in weights:
            weight[0] = -weight[0]
        return output

    return {"module": variant._replace(call=call)}
