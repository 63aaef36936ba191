"""The modules, and turning a model's own into them."""

import functools
import warnings
from typing import Any, ClassVar, TypeVar

import torch
from torch import fx, jit, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ..graph.batches import read_precision
from .call import call
from .tensors import is_eager, widened

Model = TypeVar("Model", bound=nn.Module)


class _Accelerated(nn.RNNBase):
    # The class that computes the same without our kernels.
    _original: ClassVar[type[nn.RNNBase]]
    precision: str | None = None

    def __init__(self, *arguments: Any, precision: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if read_precision(precision, None):
            self.precision = precision

    def forward(self, input: Any, hx: Any = None) -> Any:
        """As in `torch.nn`. What our kernels cannot run is handed to PyTorch."""
        if is_eager() and (result := self._on_our_kernels(input, hx)) is not None:
            return result
        if isinstance(input, fx.Proxy):
            raise TypeError(
                f"torch.fx cannot trace into lstmfast's {type(self).__name__}: "
                "trace the model first, then accelerate the result"
            )
        return super().forward(input, hx)

    def _on_our_kernels(self, input: Any, hx: Any) -> tuple[Any, Any] | None:
        if not torch.is_autocast_enabled("cpu"):
            return call(self, input, hx, self.precision == "mixed")
        with torch.autocast("cpu", enabled=False):
            return call(self, widened(input), widened(hx), True)

    def __prepare_scriptable__(self) -> nn.RNNBase:
        """TorchScript gets PyTorch's own module, with the very same attributes."""
        kind = type_before_parametrizations(self)
        if "_original" not in vars(kind):
            raise TypeError(
                f"torch.jit.script cannot compile {kind.__name__}, which derives from one of "
                "lstmfast's modules: derive it from torch.nn's, and use accelerate"
            )
        twin: nn.RNNBase = object.__new__(_on_base(self, self._original))
        object.__setattr__(twin, "__dict__", vars(self))
        return twin


class LSTM(_Accelerated, nn.LSTM):
    """`torch.nn.LSTM` on our kernels: the same arguments, parameters and results.

    `precision="mixed"` is the one argument more, as in `accelerate`.
    The input is (time, batch, features), (batch, time, features) with `batch_first`, one
    (time, features) sequence or a PackedSequence. h and c are (layers × directions, batch, hidden).

    >>> import torch
    >>> y, (h, c) = LSTM(3, 8, num_layers=2)(torch.zeros(10, 4, 3))
    >>> y.shape, h.shape
    (torch.Size([10, 4, 8]), torch.Size([2, 4, 8]))
    """

    _original = nn.LSTM


class GRU(_Accelerated, nn.GRU):
    """`torch.nn.GRU` on our kernels. Shapes are as in `LSTM`, and the state is h alone.

    >>> import torch
    >>> GRU(3, 8, batch_first=True)(torch.zeros(4, 10, 3))[0].shape
    torch.Size([4, 10, 8])
    """

    _original = nn.GRU


class RNN(_Accelerated, nn.RNN):
    """`torch.nn.RNN` on our kernels. Shapes are as in `LSTM`, and the state is h alone.

    >>> import torch
    >>> RNN(3, 8, nonlinearity="relu")(torch.zeros(10, 3))[1].shape
    torch.Size([1, 8])
    """

    _original = nn.RNN


def accelerate(model: Model, precision: str | None = None) -> Model:
    """Run every `nn.LSTM`, `nn.GRU` and `nn.RNN` in `model` on our kernels, and return `model`.

    Only the modules' classes change, so parameters, optimisers, hooks and references to the modules
    all stay valid. A subclass keeps its own methods, and its `super().forward` is ours. A model
    without any such module, as in TorchScript, gives a warning.

    With `precision="mixed"`, and under CPU autocast, their large products are taken in 16 bits.

    >>> model = accelerate(nn.ModuleDict({"encoder": nn.GRU(3, 8)}))
    >>> isinstance(model["encoder"], GRU), isinstance(model["encoder"], nn.GRU)
    (True, True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    read_precision(precision, None)
    found = [module for module in model.modules() if isinstance(module, nn.LSTM | nn.GRU | nn.RNN)]
    if not found:
        reason = "Cells and quantized modules are left alone"
        if any(isinstance(module, jit.ScriptModule) for module in model.modules()):
            reason = "TorchScript cannot be changed: pass the model that it was made from"
        warnings.warn(
            f"accelerate changed nothing: the {type(model).__name__} has no nn.LSTM, nn.GRU or "
            f"nn.RNN. {reason}",
            stacklevel=2,
        )
    for module in found:
        if not isinstance(module, _Accelerated):
            module.__class__ = _on_base(module, _accelerated(type_before_parametrizations(module)))
        if precision:
            vars(module)["precision"] = precision
    return model


def _on_base(module: nn.RNNBase, base: type[Any]) -> type[Any]:
    """A parametrized module has a class to itself, which holds its weights' properties."""
    if not is_parametrized(module):
        return base
    return type(type(module).__name__, (base,), dict(vars(type(module))))


@functools.cache
def _accelerated(original: type[nn.RNNBase]) -> type[nn.RNNBase]:
    ours = next(kind for kind in (LSTM, GRU, RNN) if issubclass(original, kind._original))
    if original is ours._original:
        return ours

    def reduce(self: nn.RNNBase, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _blank, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"_original": original, "__reduce_ex__": reduce}
    return type(original.__name__, (original, ours), members)


def _blank(original: Any) -> nn.RNNBase:
    return object.__new__(_accelerated(original))
