"""The modules, and turning a model's own into them."""

import functools
import warnings
from typing import Any, TypeVar

from torch import jit, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..graph.batches import read_precision
from .accelerated import Accelerated, on_base
from .call import call
from .cells import GRUCell as GRUCell
from .cells import LSTMCell as LSTMCell
from .cells import RNNCell as RNNCell

Model = TypeVar("Model", bound=nn.Module)


class _Stacked(Accelerated, nn.RNNBase):
    _lstmfast_precision: str | None = None

    def __init__(self, *arguments: Any, precision: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if read_precision(precision, None):
            self._lstmfast_precision = precision

    def _lstmfast_forward(self, input: Any, hx: Any, is_autocast: bool) -> Any:
        return call(self, input, hx, is_autocast or self._lstmfast_precision == "mixed")


class LSTM(_Stacked, nn.LSTM):
    """`torch.nn.LSTM` on our kernels: the same arguments, parameters and results.

    `precision="mixed"` is the one argument more, as in `accelerate`.
    The input is (time, batch, features), (batch, time, features) with `batch_first`, one
    (time, features) sequence or a PackedSequence. h and c are (layers × directions, batch, hidden).

    >>> import torch
    >>> y, (h, c) = LSTM(3, 8, num_layers=2)(torch.zeros(10, 4, 3))
    >>> y.shape, h.shape
    (torch.Size([10, 4, 8]), torch.Size([2, 4, 8]))
    """

    _lstmfast_original = nn.LSTM


class GRU(_Stacked, nn.GRU):
    """`torch.nn.GRU` on our kernels. Shapes are as in `LSTM`, and the state is h alone.

    >>> import torch
    >>> GRU(3, 8, batch_first=True)(torch.zeros(4, 10, 3))[0].shape
    torch.Size([4, 10, 8])
    """

    _lstmfast_original = nn.GRU


class RNN(_Stacked, nn.RNN):
    """`torch.nn.RNN` on our kernels. Shapes are as in `LSTM`, and the state is h alone.

    >>> import torch
    >>> RNN(3, 8, nonlinearity="relu")(torch.zeros(10, 3))[1].shape
    torch.Size([1, 8])
    """

    _lstmfast_original = nn.RNN


_OURS: tuple[type[Accelerated], ...] = (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
_ORIGINALS = tuple(kind._lstmfast_original for kind in _OURS)


def accelerate(model: Model, precision: str | None = None) -> Model:
    """Run every `nn.LSTM`, `nn.GRU`, `nn.RNN` and cell in `model` on our kernels. Returns `model`.

    Only the modules' classes change, so parameters, optimisers, hooks and references to the modules
    all stay valid. A subclass keeps its own methods, and its `super().forward` is ours. A model
    without any such module, as in TorchScript, gives a warning.

    With `precision="mixed"`, and under CPU autocast, the large products of whole sequences are
    taken in 16 bits.

    >>> model = accelerate(nn.ModuleDict({"encoder": nn.GRU(3, 8)}))
    >>> isinstance(model["encoder"], GRU), isinstance(model["encoder"], nn.GRU)
    (True, True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    read_precision(precision, None)
    found = [module for module in model.modules() if isinstance(module, _ORIGINALS)]
    if not found:
        reason = "Quantized modules are left alone"
        if any(isinstance(module, jit.ScriptModule) for module in model.modules()):
            reason = "TorchScript cannot be changed: pass the model that it was made from"
        warnings.warn(
            f"accelerate changed nothing: the {type(model).__name__} has no nn.LSTM, nn.GRU, "
            f"nn.RNN or cell of theirs. {reason}",
            stacklevel=2,
        )
    for module in found:
        if not isinstance(module, Accelerated):
            module.__class__ = on_base(module, _accelerated(type_before_parametrizations(module)))
        if precision and isinstance(module, _Stacked):
            module._lstmfast_precision = precision
    return model


@functools.cache
def _accelerated(original: type[nn.Module]) -> type[nn.Module]:
    ours = next(kind for kind in _OURS if issubclass(original, kind._lstmfast_original))
    if original is ours._lstmfast_original:
        return ours

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _blank, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"_lstmfast_original": original, "__reduce_ex__": reduce}
    return type(original.__name__, (original, ours), members)


def _blank(original: Any) -> nn.Module:
    return object.__new__(_accelerated(original))
