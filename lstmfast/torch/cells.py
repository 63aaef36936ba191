"""The cells, which take one step a call."""

import operator
from typing import Any

from torch import nn

from .accelerated import Accelerated, is_subclassed
from .steps import step

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_AS_ITEMS, _AS_ATTRIBUTES = operator.itemgetter(*_NAMES), operator.attrgetter(*_NAMES)


def _step(cell: nn.RNNCellBase, mode: str, input: Any, hx: Any) -> Any:
    # A module's attributes are slow, but only they have what a subclass or a hook made.
    registered = cell._parameters
    are_registered = tuple(registered) == _NAMES and vars(cell).keys().isdisjoint(_NAMES)
    are_plain = are_registered and not is_subclassed(cell)
    weights = _AS_ITEMS(registered) if are_plain else _AS_ATTRIBUTES(cell)
    parts = step(mode, input, hx, weights)
    return parts and (tuple(parts) if mode == "LSTM" else parts[0])


class LSTMCell(Accelerated, nn.LSTMCell):
    """`torch.nn.LSTMCell` on our kernels: the same arguments, parameters and results.

    The input is (batch, features) or (features,), and h and c are (batch, hidden) or (hidden,).

    >>> import torch
    >>> h, c = LSTMCell(3, 8)(torch.zeros(4, 3))
    >>> h.shape
    torch.Size([4, 8])
    """

    _lstmfast_original = nn.LSTMCell

    def _lstmfast_forward(self, input: Any, hx: Any, is_autocast: bool) -> Any:
        return _step(self, "LSTM", input, hx)


class GRUCell(Accelerated, nn.GRUCell):
    """`torch.nn.GRUCell` on our kernels. Shapes are as in `LSTMCell`, and the state is h alone.

    >>> import torch
    >>> GRUCell(3, 8)(torch.zeros(4, 3), torch.ones(4, 8)).shape
    torch.Size([4, 8])
    """

    _lstmfast_original = nn.GRUCell

    def _lstmfast_forward(self, input: Any, hx: Any, is_autocast: bool) -> Any:
        return _step(self, "GRU", input, hx)


class RNNCell(Accelerated, nn.RNNCell):
    """`torch.nn.RNNCell` on our kernels. Shapes are as in `LSTMCell`, and the state is h alone.

    >>> import torch
    >>> RNNCell(3, 8, nonlinearity="relu")(torch.zeros(3)).shape
    torch.Size([8])
    """

    _lstmfast_original = nn.RNNCell

    def _lstmfast_forward(self, input: Any, hx: Any, is_autocast: bool) -> Any:
        if self.nonlinearity not in ("tanh", "relu"):
            return None
        return _step(self, f"RNN_{self.nonlinearity.upper()}", input, hx)
