"""PyTorch's losses, layers without a state, optimisers and greedy CTC decoding."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bench.cases.parts import DROPOUT, OPTIMIZERS, QUANTILE, RATE, PartCase
from bench.contestants import Variant, numbered


def _pinball(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return QUANTILE * functional.leaky_relu(y - x, 1 - 1 / QUANTILE).mean()


_LOSSES = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
    "quantile": _pinball,
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "cross_entropy": lambda x, y: functional.cross_entropy(x.flatten(0, 1), y.flatten()),
}
_LAYERS = {
    "softmax": partial(torch.softmax, dim=2),
    "tanh": torch.tanh,
    "dropout": partial(functional.dropout, p=DROPOUT),
    "attention pool": lambda x, query: ((x @ query).softmax(1)[:, None] @ x)[:, 0],
}


def _optimizer(case: PartCase, way: str) -> Variant:
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in case.weights().items()}
    tensors, options = list(weights.values()), {way: True} | OPTIMIZERS[case.name]
    for weight in tensors:
        weight.grad = weight.detach().clone()
    clip_norm = options.pop("clip_norm", None)
    kind = torch.optim.Adam if case.name.startswith("adam") else torch.optim.SGD
    optimizer = kind(tensors, RATE, **options)

    def step() -> None:
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(tensors, clip_norm, foreach=True)
        optimizer.step()

    return Variant(step, lambda _: {name: w.detach().numpy() for name, w in weights.items()})


def _greedy(logits: torch.Tensor) -> list[torch.Tensor]:
    best = logits.max(2).indices
    kept = (best != 0) & (best != functional.pad(best, (1, -1)))
    return best[kept].split(kept.sum(1).tolist())


def part_variants(case: PartCase, threads: int) -> dict[str, Variant]:
    torch.set_num_threads(threads)
    if case.name in OPTIMIZERS:
        return {way: _optimizer(case, way) for way in ("fused", "foreach")}
    x, y, *weights = map(torch.tensor, case.data().values())
    if case.name == "ctc greedy":
        return {"max": Variant(partial(_greedy, x), numbered, torch.inference_mode)}
    leaves = [leaf.requires_grad_() for leaf in (x, *weights)]

    def call() -> Any:
        is_loss = case.name in _LOSSES
        output = _LOSSES[case.name](x, y) if is_loss else _LAYERS[case.name](*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, None if is_loss else y)

    return {"eager": Variant(call, numbered)}
