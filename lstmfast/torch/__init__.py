"""PyTorch's recurrent modules on our kernels. Needs the `torch` extra."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("lstmfast.torch needs PyTorch: install the 'torch' extra") from error

from .modules import GRU, LSTM, RNN, accelerate

__all__ = ["GRU", "LSTM", "RNN", "accelerate"]
