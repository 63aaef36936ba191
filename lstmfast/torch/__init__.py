"""PyTorch's recurrent modules on our kernels. Needs the `torch` extra."""

from typing import TYPE_CHECKING, Any

from ..extras import require

if TYPE_CHECKING:
    from .modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, accelerate

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "accelerate"]


def __getattr__(name: str) -> Any:
    # `from_torch` is in this package too, and works without PyTorch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torch", "torch", __name__)
    from . import modules

    return getattr(modules, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
