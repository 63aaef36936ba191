"""Which tensors and which of PyTorch's modes our kernels can serve, and tensors as arrays."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence
from torch.utils._device import DeviceContext

from .._dropin import are_plain as are_plain
from .._dropin import as_array as as_array
from .._dropin import bind

bind(torch)
DTYPES = {torch.float32: "float32", torch.float64: "float64"}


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


def needs_gradient(values: Iterable[Any]) -> bool:
    for value in values:  # noqa: SIM110 (a generator would take longer than a small step)
        if isinstance(value, Tensor) and value.requires_grad:
            return True
    return False
