"""The matrices of a model of layers, and its copy with some of them in integers."""

from __future__ import annotations

import inspect
from typing import Any

from .._snapshots import swap
from ..cells.frames import as_matrix
from ..cells.levels import (
    fitting_precision,
    float_shapes,
    integers_among,
    matrix_shape,
    precisions_for,
)
from ..graph.weights import Weights
from ..layers import Graph, Layer, Sequential, TiedDense
from .choice import Candidate, Precisions


class LayerCopies:
    def __init__(self, model: Layer, precision: str) -> None:
        self.model, self.precision, self.weights = model, precision, model.parameters()
        uniform = _converted(model, precision)
        if uniform.quantized is None:
            raise ValueError(
                "model must have an LSTM, GRU, RNN or Dense layer, or a Conv1D without groups, "
                f"got {model!r:.200}"
            )
        levels, self.shapes = uniform.parameters(), float_shapes(self.weights)
        # Those of a part that was quantized before.
        self.settled = {name: levels[name].dtype.name for name, _ in integers_among(self.weights)}
        self.candidates = {
            name: Candidate(as_matrix(self.weights[name]), matrix_shape(self.shapes[name]))
            for name, _ in integers_among(levels)
            if name not in self.settled
        }

    def copy(self, precisions: Precisions) -> Layer:
        model: Layer = _converted(self.model, self.precision)
        made = model._copies(self.weights, self.shapes, precisions | self.settled)
        for prefix, layer in model._distinct_leaves():
            names = [name for name in layer._weights.arrays if prefix + name in made]
            arrays = {name: made[prefix + name] for name in names}
            swap([layer._holder], [Weights(arrays)])
            # Or a layer that keeps all its matrices in floats would round them when it is loaded.
            if not integers_among(arrays) and precisions_for(float_shapes(arrays), layer.quantized):
                layer._config.pop("quantized", None)
        return model


def _converted(value: Any, precision: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_converted(item, precision) for item in value)
    if not isinstance(value, Layer):
        return value
    if isinstance(value, Sequential):
        return Sequential(_converted(value.layers, precision))
    if isinstance(value, Graph):
        layers = {name: _converted(layer, precision) for name, layer in value.layers.items()}
        fields = value._saved_fields() | {"layers": layers, "dtype": "float32"}
        return Graph._from_saved_fields(fields)
    config = {name: _converted(field, precision) for name, field in value.config().items()}
    if "dtype" in config:
        config["dtype"] = "float32"
    if isinstance(value, TiedDense):
        config["quantized"] = fitting_precision((value.output_size, value.input_size), precision)
    elif value.can_quantize:
        config["quantized"] = value.quantized or precision
    if "parameters" in inspect.signature(type(value)).parameters:
        config["parameters"] = value._constructor_parameters()
    return type(value)(**config)
