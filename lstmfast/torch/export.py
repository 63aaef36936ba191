"""The way back: our weights as a state dict that PyTorch loads."""

from typing import Any

import numpy as np

from ..checks import Array
from ..extras import require
from ..layers import GRU, LSTM, RNN, Layer, Seq2Seq, Sequential
from ..layers.base import check_model

# The values of each option that PyTorch's modules can compute.
_IN_PYTORCH: dict[str, tuple[Any, ...]] = {
    "reverse": (False,),
    "zoneout": (0,),
    "gate_clip": (None,),
    "cell_clip": (None,),
    "forget_gate": (True,),
    "peephole": (None,),
    "layer_norm": (False,),
    "reset_after": (True,),
    "gate_activation": ("sigmoid",),
    "activation": ("tanh",),
    "output_activation": (None, "tanh"),
    "nonlinearity": ("tanh", "relu"),
}


def to_torch_state_dict(model: Layer, *, prefix: str = "", cell: bool = False) -> dict[str, Any]:
    """Copy a model's weights into tensors that the same model in PyTorch loads.

    Our one bias goes to `bias_ih`, and `bias_hh` is zero but for the GRU's candidate. An option
    that PyTorch's modules lack, such as peepholes, raises an error that names it.

    model: a layer, or a `Sequential`, whose keys are those of the `nn.Sequential` of the same
        layers.
    prefix: where the layer is in a larger PyTorch model, such as "encoder.lstm".
    cell: use the names of `nn.LSTMCell`, `GRUCell` and `RNNCell`, which lack the `_l0`.

    >>> import torch, lstmfast as lf
    >>> torch.nn.GRU(2, 3).load_state_dict(lf.to_torch_state_dict(lf.GRU(2, 3)))
    <All keys matched successfully>
    """
    check_model(model)
    model._refuse_if_quantized("be exported")
    arrays = _arrays(model, prefix and prefix.removesuffix(".") + ".", cell)
    torch = require("torch", "torch", "to_torch_state_dict")
    return {key: torch.from_numpy(array.copy()) for key, array in arrays.items()}


def _arrays(layer: Layer, prefix: str, cell: bool) -> dict[str, Array]:
    layer = layer.untied() if isinstance(layer, Sequential) else layer
    if isinstance(layer, Sequential | Seq2Seq):
        children = layer._children().items() if isinstance(layer, Seq2Seq) else enumerate(layer)
        parts = (_arrays(child, f"{prefix}{k}.", cell) for k, child in children)
        return {key: array for part in parts for key, array in part.items()}
    if isinstance(layer, LSTM | GRU | RNN):
        _require_in_pytorch(layer, prefix, cell)
        return _recurrent_arrays(layer, prefix, cell)
    return {prefix + key: array for key, array in layer.parameters().items()}


def _require_in_pytorch(layer: Layer, prefix: str, cell: bool) -> None:
    allowed = _IN_PYTORCH
    if cell:
        allowed = allowed | {"num_layers": (1,), "bidirectional": (False,), "proj_size": (0,)}
    lacking = [
        f"{name}={value!r}"
        for name, value in layer.config().items()
        if name in allowed and value not in allowed[name]
    ]
    if lacking:
        raise ValueError(
            f"PyTorch's {type(layer).__name__}{'Cell' if cell else ''} cannot reproduce "
            + ", ".join(lacking)
            + (f" of the layer at {prefix[:-1]!r}" if prefix else "")
        )


def _recurrent_arrays(layer: Layer, prefix: str, cell: bool) -> dict[str, Array]:
    parameters, arrays = layer.parameters(), {}
    for key, array in parameters.items():
        name, _, position = key.partition("_l")
        suffix = "" if cell else f"_l{position}"
        if name == "bias":
            from_state = np.zeros_like(array)
            if (candidate := parameters.get(f"bias_hn_l{position}")) is not None:
                from_state[-candidate.size :] = candidate
            arrays[f"{prefix}bias_ih{suffix}"] = array
            arrays[f"{prefix}bias_hh{suffix}"] = from_state
        elif name != "bias_hn":
            arrays[prefix + name + suffix] = array
    return arrays
