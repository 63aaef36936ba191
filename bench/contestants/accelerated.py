"""The PyTorch contestant's own code, with `accelerate` on its module."""

from typing import Any

import torch

from bench.cases import Case
from bench.contestants import Variant, ours, pytorch
from lstmfast.torch import accelerate

version = ours.version


def variants(case: Case, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    module = accelerate(pytorch.recurrent_module(case))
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
