"""One step, on kernels that read PyTorch's weights where they lie. No copy is kept."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._dropin import step_cell, step_cell_backward
from .function import Tensors, apply, gradients_in_pytorch
from .tensors import is_eager, needs_gradient

# With more sequences than this, a stack's packed weights repay the comparison with their source.
MOST_SEQUENCES = 48
# PyTorch packs the weights for each product. That pays above so many multiply-adds a step.
MOST_WORK, MOST_WORK_IN_TRAINING = 2**27, 2**25


def step(
    mode: str, x: Any, hx: Any, weights: Tensors, is_any_size: bool = False
) -> Sequence[Tensor] | None:
    """The parts of a cell's new state, or None where the step is PyTorch's."""
    state = hx if mode == "LSTM" and isinstance(hx, tuple | list) else (hx, None)
    keeps_tape = torch.is_grad_enabled() and needs_gradient((*weights, x, *state))
    most_work = math.inf if is_any_size else MOST_WORK_IN_TRAINING if keeps_tape else MOST_WORK
    results = step_cell(mode, x, hx, weights, keeps_tape, most_work)
    if results is None or not keeps_tape:
        return results
    x, h = _kept(x, weights[0]), _kept(state[0], weights[1])
    return apply(CellStep, mode, results, x, h, state[1], *weights)


def _kept(source: Any, weight: Any) -> Any:
    """PyTorch does not keep what only a frozen matrix multiplies, so its owner may edit that."""
    return source if source is None or weight.requires_grad else source.clone()


class CellStep(torch.autograd.Function):
    """Joins a step that has been taken to its x, h, c and weights. The last result is the tape."""

    @staticmethod
    def forward(ctx: Any, mode: str, results: list[Tensor], *tensors: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(results.pop(), *tensors)
        ctx.set_materialize_grads(False)
        ctx.mode = mode
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *tensors = ctx.saved_tensors
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(tensors))
        wanted, found = ctx.needs_input_grad[2:], None
        if is_eager() and not torch.is_grad_enabled():
            found = step_cell_backward(ctx.mode, tape, tensors, grads, wanted)
        if found is None:
            found = gradients_in_pytorch(_step_in_pytorch, ctx, tensors, grads)
        return None, None, *found


def _step_in_pytorch(ctx: Any, tensors: Sequence[Any]) -> list[Tensor]:
    (x, *state), weights = tensors[:3], tensors[3:]
    shape = (*x.shape[:-1], weights[1].shape[1])
    x, h, c = torch.atleast_2d(x, *(x.new_zeros(shape) if s is None else s for s in state))  # type: ignore[no-untyped-call]
    operator = getattr(torch, f"{ctx.mode.lower()}_cell")
    parts = operator(x, (h, c), *weights) if ctx.mode == "LSTM" else [operator(x, h, *weights)]
    return [part.view(shape) for part in parts]


def step_levels(module: nn.RNNBase, x: Tensor, state: Any, weights: Tensors) -> list[Tensor] | None:
    """A level at a time, for autograd or dropout. Gives the output and the parts of the new state.

    `x` is (1, batch, features), and a part of None stands for zeros.
    """
    count, finals, x = 4 if module.bias else 2, [], x[0]
    for level in range(module.num_layers):
        if level and module.training and module.dropout:
            x = torch.dropout(x, module.dropout, True)
        own = [*weights[level * count : (level + 1) * count], None, None][:4]
        parts = [None if state[0] is None else part[level] for part in state]
        hx = parts if len(parts) == 2 and state[0] is not None else parts[0]
        if (final := step(module.mode, x, hx, own, True)) is None:
            return None
        finals.append(final)
        x = final[0]
    # A copy, since the next level keeps x for backward and callers may edit the output in place.
    return [torch.stack([x]), *map(torch.stack, zip(*finals, strict=True))]
