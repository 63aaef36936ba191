"""Which tensors and which of PyTorch's modes our kernels can serve, and tensors as arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence
from torch.utils._device import DeviceContext

from ..checks import Array

DTYPES = {torch.float32: "float32", torch.float64: "float64"}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_eager() -> bool:
    """Whether nothing records or transforms PyTorch's operators, and would miss ours."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._len_torch_function_stack() and not _only_sets_the_device())
    )


def widened(value: Any) -> Any:
    """With the 16-bit tensors that autocast has made as float32, in a tuple or packed."""
    if isinstance(value, PackedSequence):
        return value._replace(data=widened(value.data))
    if isinstance(value, tuple | list):
        return tuple(map(widened, value))
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_narrow else value


def _only_sets_the_device() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return all(isinstance(mode, DeviceContext) for mode in modes)


def are_plain(tensors: Iterable[Any], dtype: torch.dtype) -> bool:
    """Whether all are ordinary, dense CPU tensors of this dtype."""
    for tensor in tensors:
        if not (
            type(tensor) in _PLAIN_TYPES
            and tensor.dtype is dtype
            and tensor.is_cpu
            and torch._C._has_storage(tensor)
            # The memory of these does not hold their values. A ZeroTensor has none at all.
            and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        ):
            return False
    return True


class _Export:
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch.to_dlpack(self.tensor)  # type: ignore[attr-defined]


def as_array(tensor: Tensor) -> Array:
    """A view of a plain tensor. `Tensor.numpy` would forbid its owner ever to resize it."""
    return np.from_dlpack(_Export(tensor))
