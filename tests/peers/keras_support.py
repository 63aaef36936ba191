"""Keras layers that are quick to build, and inputs with masked steps."""

import os

import numpy as np
import pytest
from support import generator

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
L = keras.layers

SEQUENCES = {"return_sequences": True}
TOKENS = np.array([[0, 0, 3, 1, 0, 2, 0], [4, 1, 2, 3, 0, 0, 0], [1, 2, 3, 4, 1, 2, 3]])
VALUES = generator().normal(size=(3, 7, 3)).astype("f")
MASKED = np.where(TOKENS[..., None], VALUES, -1).astype("f")
ACTIVATIONS = ["tanh", "sigmoid", "hard_sigmoid", "relu", "softsign", "leaky_relu", None]


def quick(layer, *arguments, **options):
    """Random initializers are compiled for each shape, and the weights are replaced anyway."""
    names = {L.Dense: ["kernel"], L.Embedding: ["embeddings"]}.get(layer, ["kernel", "recurrent"])
    return layer(*arguments, **{f"{name}_initializer": "zeros" for name in names}, **options)


def randomised(model):
    rng = generator(len(model.weights))
    model.set_weights([rng.uniform(-0.7, 0.7, weight.shape) for weight in model.get_weights()])
    return model


def sources_of(model, folder):
    """The model itself, and both kinds of file."""
    files = [folder / "model.keras", folder / "model.h5"]
    for path in files:
        model.save(path)
    return [model, *files]
