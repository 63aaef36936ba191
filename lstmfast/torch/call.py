"""A module's call on our kernels, where they can give exactly what PyTorch's own would."""

import operator
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._dropin import step_stack
from .accelerated import is_subclassed
from .function import Tensors, run
from .sequences import Packed, Padded, can_pad
from .stack import Design, Stack
from .steps import MOST_SEQUENCES, step_levels
from .tensors import DTYPES, are_plain, needs_gradient

_PADDED = Padded()
# Outside the modules, so that copies and pickles hold nothing but PyTorch's own attributes.
_stacks: weakref.WeakKeyDictionary[nn.RNNBase, tuple[object, list[Stack]]]
_stacks = weakref.WeakKeyDictionary()


def call(module: nn.RNNBase, sequences: Any, hx: Any, is_mixed: bool) -> tuple[Any, Any] | None:
    """None leaves the call to PyTorch, which also has the errors for wrong arguments."""
    is_step = _is_step(module, sequences)
    if is_step and (result := _plain_step(module, sequences, hx)):
        return result
    is_packed = isinstance(sequences, PackedSequence)
    x = sequences.data if is_packed else sequences
    sizes = [module.proj_size or module.hidden_size, module.hidden_size]
    sizes = sizes[: 1 + (module.mode == "LSTM")]
    state = [] if hx is None else hx if len(sizes) == 2 else [hx]
    if not (
        isinstance(x, Tensor)
        and x.dtype in DTYPES
        and isinstance(state, tuple | list)
        and are_plain((x, *state), x.dtype)
        and x.ndim in (2, 3 - is_packed)
        and x.shape[-1] == module.input_size
        and x.numel()
    ):
        return None

    ways, is_single = 1 + module.bidirectional, x.ndim == 2 and not is_packed
    layout = _PADDED
    batch = () if is_single else (x.shape[0 if module.batch_first else 1],)
    if is_packed:
        if not can_pad(sequences.batch_sizes, len(x), max(x.shape[1], ways * sizes[0])):
            return None
        layout, batch = Packed(sequences.batch_sizes), (int(sequences.batch_sizes[0]),)
    if hx is not None and [part.shape for part in state] != [
        (module.num_layers * ways, *batch, size) for size in sizes
    ]:
        return None
    weights = _current_weights(module)
    if not are_plain(weights, x.dtype):
        return None

    # The output is time-major in memory, as PyTorch's is: views and dropout masks depend on that.
    if is_single:
        x, state = x.unsqueeze(1), [part.unsqueeze(1) for part in state]
    elif is_packed:
        state = _permute(state, sequences.sorted_indices)
    elif module.batch_first:
        x = x.transpose(0, 1)
    state = state or [None] * len(sizes)
    results = step_levels(module, x, state, weights) if is_step else None
    y, *state = results or _run_levels(
        module, layout, x, state, weights, is_mixed and x.dtype == torch.float32
    )
    output: Any = y
    if is_single:
        output, state = y.squeeze(1), [part.squeeze(1) for part in state]
    elif is_packed:
        output = PackedSequence(y, *sequences[1:])
        state = _permute(state, sequences.unsorted_indices)
    elif module.batch_first:
        # In place, as a view could not be detached in place.
        output = y.transpose_(0, 1)
    return output, tuple(state) if len(state) == 2 else state[0]


def _is_step(module: nn.RNNBase, x: Any) -> bool:
    """Whether this is one step of a few sequences, for which the weights are not worth packing."""
    if type(x) is not Tensor or x.is_nested or module.bidirectional or module.proj_size:
        return False
    if len(shape := x.shape) != 3:
        return len(shape) == 2 and shape[0] == 1
    time, batch = (shape[1], shape[0]) if module.batch_first else (shape[0], shape[1])
    return time == 1 and batch <= MOST_SEQUENCES


def _plain_step(module: nn.RNNBase, x: Tensor, hx: Any) -> tuple[Any, Any] | None:
    """All levels in one compiled call, unless autograd or dropout has a part in them."""
    if (module.training and module.dropout) or not _are_registered(module):
        return None
    weights = _current_weights(module) if is_subclassed(module) else module._flat_weights
    state = hx if isinstance(hx, tuple | list) else [hx]
    if torch.is_grad_enabled() and needs_gradient((*weights, x, *state)):
        return None
    return step_stack(module, x, hx, weights)


def _permute(state: Any, order: Tensor | None) -> Any:
    return state if order is None else [part.index_select(1, order) for part in state]


def _are_registered(module: nn.RNNBase) -> bool:
    """Whether the weights that PyTorch last used are the module's parameters."""
    registered = map(module._parameters.get, module._flat_weights_names)
    return all(map(operator.is_, registered, module._flat_weights))


def _current_weights(module: nn.RNNBase) -> Tensors:
    """What PyTorch would use, which a parametrization, a hook or a subclass may compute."""
    if is_subclassed(module) or not _are_registered(module):
        module._update_flat_weights()
    return module._flat_weights


def _run_levels(
    module: nn.RNNBase, layout: Padded, x: Tensor, state: Tensors, weights: Tensors, is_mixed: bool
) -> list[Tensor]:
    drops = bool(module.training and module.dropout)
    attributes = (
        module.mode, module.input_size, module.hidden_size, module.num_layers, module.bias,
        bool(module.bidirectional), module.proj_size, DTYPES[x.dtype], is_mixed,
    )  # fmt: skip
    key, stacks = _stacks.get(module, (None, []))
    if key != (attributes, drops):
        design = Design(*attributes)
        stacks = [Stack(part) for part in (design.levels() if drops else [design])]
        _stacks[module] = (attributes, drops), stacks
    if len(stacks) == 1:
        return run(stacks[0], layout, x, state, weights)

    # PyTorch's own dropout between the levels draws the masks that its modules would.
    finals, ways, count = [], 1 + module.bidirectional, len(stacks[0].names)
    for level, stack in enumerate(stacks):
        own = [part if part is None else part.narrow(0, level * ways, ways) for part in state]
        x = torch.dropout(x, module.dropout, True) if level else x
        x, *final = run(stack, layout, x, own, weights[level * count : (level + 1) * count])
        finals.append(final)
    return [x, *map(torch.cat, zip(*finals, strict=True))]
