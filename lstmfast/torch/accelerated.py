"""What the modules and the cells share: the choice between our kernels and PyTorch's."""

from typing import Any, ClassVar

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from .tensors import is_eager, widened


class Accelerated(nn.Module):
    """Users' subclasses get these classes as a base, so every name that we add has our prefix."""

    # The class that computes the same without our kernels.
    _lstmfast_original: ClassVar[type[nn.Module]]

    def forward(self, input: Any, hx: Any = None) -> Any:
        """As in `torch.nn`. What our kernels cannot run is handed to PyTorch."""
        result = None
        if is_eager():
            if torch.is_autocast_enabled("cpu"):
                with torch.autocast("cpu", enabled=False):
                    result = self._lstmfast_forward(widened(input), widened(hx), True)
            else:
                result = self._lstmfast_forward(input, hx, False)
        if result is not None:
            return result
        if isinstance(input, fx.Proxy):
            raise TypeError(
                f"torch.fx cannot trace into lstmfast's {type(self).__name__}: "
                "trace the model first, then accelerate the result"
            )
        return super().forward(input, hx)

    def _lstmfast_forward(self, input: Any, hx: Any, is_autocast: bool) -> Any:
        """None leaves the call to PyTorch, which also has the errors for wrong arguments."""
        raise NotImplementedError

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own module, with the very same attributes."""
        kind = type_before_parametrizations(self)
        if "_lstmfast_original" not in vars(kind):
            raise TypeError(
                f"torch.jit.script cannot compile {kind.__name__}, which derives from one of "
                "lstmfast's modules: derive it from torch.nn's, and use accelerate"
            )
        twin: nn.Module = object.__new__(on_base(self, self._lstmfast_original))
        object.__setattr__(twin, "__dict__", vars(self))
        return twin


def is_subclassed(module: nn.Module) -> bool:
    """Whether its class is more than ours on PyTorch's, and so may compute a weight on access."""
    kind: Any = type(module)
    return kind.__bases__[-1] is not kind._lstmfast_original


def on_base(module: nn.Module, base: type[Any]) -> type[Any]:
    """A parametrized module has a class to itself, which holds its weights' properties."""
    if not is_parametrized(module):
        return base
    return type(type(module).__name__, (base,), dict(vars(type(module))))
