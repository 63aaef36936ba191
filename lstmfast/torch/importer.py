"""`from_torch`: one entry for PyTorch modules, state dicts and safetensors files."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ..checks import check_choice, check_dtype
from ..config import BACKENDS
from ..conversion import quote
from ..extras import require
from ..layers import Layer
from .live_modules import ModuleImporter
from .weights import (
    dense_layer,
    embedding_layer,
    from_safetensors,
    from_state_dict,
    is_recurrent,
    recurrent_layer,
)


def from_torch(
    source: Any,
    *,
    example: Any = None,
    free: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
    prefix: str = "",
    batch_first: bool | None = None,
    nonlinearity: str | None = None,
    kind: str | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> Layer:
    """Build a layer with a copy of a PyTorch model's weights, giving its outputs on its inputs.

    With `example`, any module that PyTorch can export becomes a `Graph`, which is checked against
    the module in evaluation mode, on the example and at other sizes. Without it, the modules below
    become ordinary layers. Whatever would compute something else raises an error that names it.
    What changes only training (`padding_idx`) is left behind with a warning.

    source: one of these. Only the first needs PyTorch, and no file is ever unpickled.
        - A module: `nn.LSTM`, `GRU`, `RNN` or their cells, `Linear`, `Embedding`, `Dropout`,
          `Identity`, `Tanh`, `Sigmoid`, `ReLU`, `LeakyReLU`, `Softsign`, `Hardsigmoid`, `Softmax`,
          `LogSoftmax`, or an `nn.Sequential` of them.
          A cell becomes a layer that runs it over whole sequences.
        - A state dict of tensors or arrays. It gives one layer, without dropout.
        - The path of a safetensors file that holds a state dict.
    example: a tuple of `forward`'s arguments, or a dict of them by name. Its tensors become the
        graph's inputs, named as the arguments are, and its other values are fixed. The outputs are
        "output", or "output_0" and so on, or the keys of a dict. It needs the `onnx` extra.
    free: the axes of each input that may change in size, as in {"x": [0]}. By default, all those at
        which the module runs with other sizes.
    state, time: for streams, as in `from_onnx`.
    prefix: where the layer is in a larger model, such as "encoder.lstm".
    batch_first: the layout of `x`: (batch, time, features) if true, (time, batch, features) if
        false. Recurrent weights do not record it, so they require it. A module keeps its own, and a
        cell module, which has none, is batch-first unless this is false.
    nonlinearity: "tanh" or "relu". The weights of a plain RNN require it.
    kind: "linear" or "embedding". A lone "weight" could be either, so it requires this.
    dtype: by default float64 for float64 weights, and float32 for narrower ones.
    backend: "auto", "packed" or "blas".

    >>> import numpy as np, lstmfast as lf
    >>> weights = {"rnn.weight_ih_l0": np.ones((12, 2)), "rnn.weight_hh_l0": np.ones((12, 3))}
    >>> lstm = lf.from_torch(weights, prefix="rnn", batch_first=True)
    >>> y, (h, c) = lstm(np.zeros((5, 10, 2)))
    >>> y.shape
    (5, 10, 3)
    """
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    check_choice("batch_first", batch_first, (None, True, False))
    check_choice("kind", kind, (None, "linear", "embedding"))
    path = prefix.removesuffix(".")
    prefix = path and f"{path}."

    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    is_module = torch is not None and isinstance(source, torch.nn.Module)
    if example is None and any(option is not None for option in (free, state, time)):
        raise ValueError("free, state and time need example=, the module's arguments in one call")
    if example is not None and (not is_module or (batch_first, nonlinearity, kind) != (None,) * 3):
        raise ValueError(
            "example needs a torch.nn module, which settles batch_first, nonlinearity and kind"
        )
    if is_module:
        modules = dict(source.named_modules(remove_duplicate=False))
        if path not in modules:
            names = quote(filter(None, modules))
            raise ValueError(f"prefix must name a submodule, got {path!r}; found {names}")
        layer: Layer
        if example is None:
            importer = ModuleImporter(batch_first, nonlinearity, dtype, backend)
            layer, caveats = importer.convert(modules[path], prefix), importer.caveats
        else:
            require("onnx", "onnx", "from_torch with an example")
            from .graphs.importer import import_module

            dtype = None if dtype is None else check_dtype(dtype)
            backend = check_choice("backend", backend, BACKENDS)
            layer, caveats = import_module(
                modules[path], example, free, dtype, backend, state=state, time=time
            )
        for caveat in caveats:
            warnings.warn(caveat, stacklevel=2)
        return layer

    if isinstance(source, Mapping):
        weights = from_state_dict(source, prefix)
    elif isinstance(source, str | os.PathLike):
        weights = from_safetensors(source, prefix)
    else:
        raise TypeError(
            "source must be a torch.nn module, a state dict or the path of a safetensors file, "
            f"got {type(source).__name__}"
        )
    if kind == "embedding":
        return embedding_layer(weights, dtype)
    if kind == "linear" or not is_recurrent(weights):
        if kind is None and weights.names == ["weight"]:
            raise ValueError(
                f"kind must be 'linear' or 'embedding', as '{prefix}weight' alone could be either"
            )
        return dense_layer(weights, dtype, backend)
    if batch_first is None:
        raise ValueError(
            "batch_first must be given, as a state dict does not record it: True for "
            "(batch, time, features), False for (time, batch, features), PyTorch's default"
        )
    return recurrent_layer(
        weights, nonlinearity, dtype, batch_first=bool(batch_first), backend=backend
    )
