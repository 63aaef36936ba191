"""One step of a few sequences, on PyTorch's own cell operators.

Such a step takes the time to read the weights, and our kernels would first have to compare them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# With more sequences than this, the arithmetic repays the comparison.
MOST_SEQUENCES = 4

_OPERATORS: dict[str, Callable[..., Any]] = {
    "LSTM": torch.lstm_cell,
    "GRU": torch.gru_cell,
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
}


def is_small_step(module: nn.RNNBase, x: Tensor) -> bool:
    """`x` is (time, batch, features)."""
    time, batch, _ = x.shape
    return time == 1 and batch <= MOST_SEQUENCES and not (module.bidirectional or module.proj_size)


def step(module: nn.RNNBase, x: Tensor, state: Any, weights: Sequence[Any]) -> list[Tensor]:
    """The output and the parts of the new state. A part of None stands for zeros."""
    operator, count, finals = _OPERATORS[module.mode], 4 if module.bias else 2, []
    if state[0] is None:
        state = [x.new_zeros(module.num_layers, x.shape[1], module.hidden_size)] * len(state)
    x = x[0]
    for level in range(module.num_layers):
        if level and module.training and module.dropout:
            x = torch.dropout(x, module.dropout, True)
        own = weights[level * count : (level + 1) * count]
        if len(state) == 2:
            finals.append(operator(x, (state[0][level], state[1][level]), *own))
        else:
            finals.append((operator(x, state[0][level], *own),))
        x = finals[-1][0]
    # A copy, since the operator keeps x for backward and callers may edit the output in place.
    return [torch.stack([x]), *map(torch.stack, zip(*finals, strict=True))]
