"""Writes the files beside it. It needs keras 3.16, tensorflow 2.22 and tf2onnx 1.17.

With KERAS_BACKEND=jax it needs jax2onnx 0.20, and writes the one file of that backend.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers, ops


class MinimalGatedUnit(layers.Layer):
    state_size = output_size = 8

    def build(self, shape):
        self.w = self.add_weight((shape[-1], 16))
        self.u, self.v = self.add_weight((8, 8)), self.add_weight((8, 8))

    def call(self, x, states):
        (h,), (a, b) = states, ops.split(x @ self.w, 2, -1)
        f = ops.sigmoid(a + h @ self.u)
        h = (1 - f) * h + f * ops.tanh(b + (f * h) @ self.v)
        return h, [h]


ALL = {"return_sequences": True}
MODELS = {
    "elu_lstm": (7, layers.LSTM(8, activation="elu"), layers.Dense(2)),
    "gru": (None, layers.GRU(8, **ALL)),
    "masked_bidirectional": (None, layers.Masking(), layers.Bidirectional(layers.LSTM(8, **ALL))),
    "own_cell": (None, layers.RNN(MinimalGatedUnit(), **ALL)),
    "stacked_cells": (
        None,
        layers.RNN([layers.LSTMCell(8), layers.GRUCell(6)], go_backwards=True, **ALL),
    ),
}
if keras.backend.backend() == "jax":
    MODELS = {"gru_on_jax": MODELS["gru"]}

for name, (steps, *parts) in MODELS.items():
    model = keras.Sequential([keras.Input((steps, 5)), *parts])
    model(np.zeros((1, 7, 5), np.float32))
    model.export(str(Path(__file__).with_name(f"{name}.onnx")), format="onnx")
