"""Integer copies of models, for faster inference from smaller files."""

from __future__ import annotations

import copy
import inspect
from typing import Any, TypeVar, cast

from .cells.levels import PRECISIONS
from .checks import check_choice
from .layers import Layer, Sequential

Model = TypeVar("Model")


def quantize(model: Model, precision: str) -> Model:
    """A copy of `model` whose LSTM, GRU, RNN and Dense layers multiply in "int16" or "int8".

    It needs no calibration data, takes and gives float32, and runs, streams and saves like any
    other model, but cannot be trained. Its other layers are copied in float32. Given a fitted
    estimator, it returns a copy of that around such a network.

    >>> import lstmfast as lf
    >>> quantize(lf.LSTM(64, 128), "int8").parameters()["weight_hh_l0"].dtype
    dtype('int8')
    """
    precision = check_choice("precision", precision, PRECISIONS)
    if hasattr(model, "_with_network"):
        return cast(Model, model._with_network(lambda network: quantize(network, precision)))
    if not isinstance(model, Layer):
        raise TypeError(
            f"model must be an lstmfast layer or a fitted estimator, got {type(model).__name__}"
        )
    model._refuse_if_graph("be quantized")
    # The copy has all the layers' weights from one moment, even while another thread trains.
    converted = _converted(copy.deepcopy(model), precision)
    if converted.quantized is None:
        raise ValueError(f"model must have an LSTM, GRU, RNN or Dense layer, got {model!r:.200}")
    return cast(Model, converted)


def _converted(value: Any, precision: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_converted(item, precision) for item in value)
    if not isinstance(value, Layer):
        return value
    if isinstance(value, Sequential):
        return Sequential(_converted(value.layers, precision))
    if value.quantized not in (None, precision):
        raise ValueError(f"model is already in {value.quantized}: quantize its original instead")
    config = {name: _converted(field, precision) for name, field in value.config().items()}
    if "dtype" in config:
        config["dtype"] = "float32"
    if value.can_quantize:
        config["quantized"] = precision
    if "parameters" in inspect.signature(type(value)).parameters:
        config["parameters"] = value._constructor_parameters()
    return type(value)(**config)
