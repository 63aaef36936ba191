"""A stack as an operator of autograd. Its tensors are the input, the state's parts, the weights."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import _runtime
from ..checks import Array
from ..layers.base import Backward, State
from .sequences import Padded
from .stack import Stack
from .tensors import are_plain, as_array, is_eager, needs_gradient

Result = TypeVar("Result")
Tensors = Sequence[Tensor | None]


def run(stack: Stack, layout: Padded, x: Tensor, state: Tensors, weights: Tensors) -> list[Tensor]:
    """The output and the parts of the final state. A part of None stands for zeros."""
    tensors = (x, *state, *weights)
    if torch.is_grad_enabled() and needs_gradient(tensors):
        # Like PyTorch, keep a copy of a transposed input, which its owner may then edit in place.
        return list(apply(Recurrence, stack, layout, x.contiguous(), *tensors[1:]))
    return _within_torch_threads(_forward, stack, layout, tensors, False)[0]


def apply(function: type[torch.autograd.Function], *arguments: Any) -> tuple[Tensor, ...]:
    """`function.apply` without its slow care for `torch.func`, whose calls never come here."""
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore


def _within_torch_threads(function: Callable[..., Result], *arguments: Any) -> Result:
    before = _runtime.cap_own_threads(torch.get_num_threads())
    try:
        return function(*arguments)
    finally:
        _runtime.cap_own_threads(before)


def _as_state(parts: Tensors) -> State:
    arrays = [None if part is None else as_array(part) for part in parts]
    return arrays if len(arrays) == 2 and any(map(torch.is_tensor, parts)) else arrays[0]


def _parts(state: State) -> tuple[Array, ...]:
    return state if isinstance(state, tuple) else (state,)


def _forward(
    stack: Stack, layout: Padded, tensors: Sequence[Any], keep: bool
) -> tuple[list[Tensor], list[Backward]]:
    first_weight = -len(stack.names)
    layer = stack.layer(tensors[first_weight:])
    x, state = layout.pad(as_array(tensors[0])), _as_state(tensors[1:first_weight])
    backward: list[Backward] = []
    if keep:
        precision = "mixed" if stack.design.is_mixed else None
        y, state, *backward = layer.forward(x, state, layout.lengths, precision=precision)
    elif stack.design.is_mixed:
        given, batch, axes = layer._read_batch(x, layout.lengths, None)
        y, state = layer._infer(given, state, batch._replace(is_mixed=True), axes)
    else:
        y, state = layer(x, state, layout.lengths)
    return [torch.from_numpy(array) for array in (layout.unpad(y), *_parts(state))], backward


def _backward(ctx: Any, tensors: Tensors, tape: Tensor, grads: Tensors) -> list[Tensor | None]:
    stack, layout, wanted = ctx.stack, ctx.layout, ctx.needs_input_grad[2:]
    # A hook on saved tensors may have handed back a copy, without the attribute.
    (backward,) = getattr(tape, "kept", None) or _forward(stack, layout, tensors, True)[1]
    dy = None if grads[0] is None else layout.pad(as_array(grads[0]))
    of_weights = wanted[len(grads) :]
    of_state, frozen = wanted[1 : len(grads)], stack.frozen(of_weights)
    dx, dstate, found = backward(
        dy, _as_state(grads[1:]), wanted[0], frozen=frozen, state_grad=any(of_state)
    )
    parts = [None] * len(of_state) if dstate is None else _parts(dstate)
    arrays = [dx if dx is None else layout.unpad(dx), *parts]
    return [
        torch.from_numpy(array) if is_wanted else None
        for array, is_wanted in zip(arrays + stack.split(found, of_weights), wanted, strict=True)
    ]


def _stack_in_pytorch(ctx: Any, tensors: Sequence[Any]) -> Sequence[Tensor]:
    design, first_weight = ctx.stack.design, -len(ctx.stack.names)
    x, state, weights = tensors[0], tensors[1:first_weight], tensors[first_weight:]
    if state[0] is None:
        state = [x.new_zeros(shape) for shape in ctx.state_shapes]
    rest = (state if len(state) == 2 else state[0], weights, design.bias, design.num_layers)
    operator: Callable[..., Sequence[Tensor]] = getattr(torch, design.mode.lower())
    if ctx.layout.batch_sizes is None:
        return operator(x, *rest, 0.0, True, design.bidirectional, False)
    return operator(x, ctx.layout.batch_sizes, *rest, 0.0, True, design.bidirectional)


def gradients_in_pytorch(
    compute: Callable[[Any, Tensors], Sequence[Tensor]], ctx: Any, tensors: Tensors, grads: Tensors
) -> list[Tensor | None]:
    """`compute` repeats the forward in PyTorch's operators, which differentiate twice."""
    wanted, create_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that no gradient is counted twice where one input depends on another.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in tensors]
        outputs = compute(ctx, inputs)
    found = iter(
        torch.autograd.grad(
            [output for output, grad in zip(outputs, grads, strict=True) if grad is not None],
            [tensor for tensor, is_wanted in zip(inputs, wanted, strict=True) if is_wanted],
            [grad for grad in grads if grad is not None],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, layout: Padded, *tensors: Any) -> tuple[Tensor, ...]:
        # The kept steps ride on a saved tensor, so autograd frees them just when it frees those.
        tape: Any = torch.from_numpy(np.empty(0))
        outputs, tape.kept = _within_torch_threads(_forward, stack, layout, tensors, True)
        ctx.save_for_backward(tape, *tensors)
        ctx.set_materialize_grads(False)
        ctx.stack, ctx.layout = stack, layout
        ctx.state_shapes = [part.shape for part in outputs[1:]]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *tensors = ctx.saved_tensors
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (2 + len(tensors))
        # Without its kept steps, backward reads whatever a hook on saved tensors handed back.
        read = given if hasattr(tape, "kept") else given + [t for t in tensors if t is not None]
        if torch.is_grad_enabled() or not (is_eager() and are_plain(read, tensors[0].dtype)):
            return None, None, *gradients_in_pytorch(_stack_in_pytorch, ctx, tensors, grads)
        return None, None, *_within_torch_threads(_backward, ctx, tensors, tape, grads)
