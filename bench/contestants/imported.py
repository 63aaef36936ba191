"""A case's model as lstmfast imports it from PyTorch, ONNX or Keras."""

import os
import warnings
from functools import partial

import numpy as np

import lstmfast as lf
from bench.cases.recurrent import Case, make_data, make_weights, time_major, weights_of
from bench.contestants import Variant, onnx_graph, ours, pytorch_models


def _from_keras(case: Case) -> lf.Layer:
    """Of an LSTM."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    warnings.filterwarnings("ignore", ".* destroy the mask")  # No layer follows that would use it.
    layers = [keras.Input((None, case.shape.input))] + [keras.layers.Masking()] * case.ragged
    for _ in range(case.shape.layers):
        level = keras.layers.LSTM(case.shape.hidden, return_sequences=True)
        layers.append(keras.layers.Bidirectional(level) if case.bidirectional else level)
    model, weights = keras.Sequential(layers), make_weights(case)
    suffixes = [suffix for layer in range(case.shape.layers) for suffix in case.suffixes(layer)]
    model.set_weights([w.T for suffix in suffixes for w in weights_of(weights, suffix).values()])
    return lf.from_keras(model)


def variant(case: Case) -> Variant:
    x = make_data(case)["x"]
    if case.interface == "from_keras":
        if case.ragged:
            x[np.arange(case.shape.time) >= case.lengths()[:, None]] = 0
        return Variant(partial(_from_keras(case), x), lambda out: {"y": out[0]})
    if case.interface == "from_onnx":
        model = lf.from_onnx(onnx_graph.build(case)[0])
    else:
        model = lf.from_torch(pytorch_models.recurrent_module(case))
    call = partial(model, time_major(x))
    return Variant(call, lambda out: {"y": ours.as_steps(np.moveaxis(out[0], -2, 0))})
