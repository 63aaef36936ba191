"""Writes the Keras 2 files of this folder, with their inputs and Keras's own outputs.

Run it in an environment of its own, once with each of `tensorflow-cpu tf-keras`,
`tensorflow-cpu==2.15.1` and, for the first .keras format, `tensorflow-cpu==2.13.1`.
"""

from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

try:
    import tf_keras as keras
except ImportError:
    import keras

layers, folder, rng = keras.layers, Path(__file__).parent, np.random.default_rng(0)
SEQUENCES = {"return_sequences": True}
TOKENS = np.array([[0, 0, 3, 1, 0, 2, 0], [4, 1, 2, 3, 0, 0, 0], [1, 2, 3, 4, 1, 2, 3]])
VALUES = rng.normal(size=(3, 7, 3)).astype("float32")


def randomise(model):
    model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
    return model


def write(name, model, x, *suffixes):
    np.savez(folder / f"{name}.npz", x=x, y=model(x).numpy())
    for suffix in suffixes:
        model.save(folder / f"{name}{suffix}")


def tagger():
    inner = keras.Sequential([layers.GRU(2, reset_after=False, trainable=False, **SEQUENCES)])
    inner.add(layers.LSTM(2, recurrent_activation="hard_sigmoid", **SEQUENCES))
    tokens = keras.Input((None,))
    y = inner(layers.Embedding(5, 3, mask_zero=True)(tokens))
    y = layers.Bidirectional(layers.GRU(2, **SEQUENCES), merge_mode="ave")(y)
    y = layers.TimeDistributed(layers.Dense(3, activation="softmax"))(y)
    return randomise(keras.Model(tokens, y))


def classifier():
    stack = [
        layers.Masking(-1.0, input_shape=(None, 3)),
        layers.SimpleRNN(2, go_backwards=True, **SEQUENCES),
        layers.LeakyReLU(0.1),
        layers.LSTM(2, **SEQUENCES),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, activation="hard_sigmoid"),
    ]
    return randomise(keras.Sequential(stack))


def cudnn():
    """CuDNN's layers run on a GPU only, so the outputs are from Keras's conversion of the file."""
    model = keras.Sequential([keras.Input((None, 3))])
    model.add(layers.Bidirectional(layers.LSTM(2, **SEQUENCES), name="lstm"))
    model.add(layers.GRU(5, name="gru", **SEQUENCES))
    randomise(model).save_weights(folder / "cudnn.h5")
    with h5py.File(folder / "cudnn.h5", "r+") as file:
        for layer, size in (("lstm", 16), ("gru", 30)):
            for name in file[layer].attrs["weight_names"]:
                if "bias" in name:
                    del file[layer][name]
                    file[layer][name] = rng.uniform(-1, 1, size).astype("float32")
    model.load_weights(folder / "cudnn.h5")
    write("cudnn", model, VALUES)


def branches():
    """With nested models, a state that is handed on, masks, and TensorFlow's operators."""
    x, tokens = keras.Input((None, 3), name="x"), keras.Input((None,), name="tokens")
    start = keras.Input((None, 3))
    block = keras.Model(
        start, layers.BatchNormalization()(layers.Conv1D(3, 2, padding="causal")(start))
    )
    words = layers.Embedding(5, 3, mask_zero=True)(tokens)
    cells = layers.RNN([layers.GRUCell(3), layers.LSTMCell(2)], **SEQUENCES)
    h = cells(layers.Multiply()([words, block(block(x))]))
    _, *state = layers.LSTM(2, return_state=True)(keras.Sequential([layers.Dense(2)])(h))
    y = layers.LSTM(2, **SEQUENCES)(words, initial_state=state)
    y = 1 - tf.concat([y[:, -1, :], 2 * tf.reduce_mean(h[:, :, ::2], axis=1)], -1) * x[:, 0]
    model = randomise(keras.Model([x, tokens], layers.LayerNormalization()(y)))
    block.layers[-1].moving_variance.assign([0.5, 1, 2])
    return model


if keras.__name__ == "keras" and tf.__version__.startswith("2.15"):
    model = branches()
    np.savez(folder / "branches.npz", x=VALUES, tokens=TOKENS, y=model([VALUES, TOKENS]).numpy())
    model.save(folder / "branches.h5")
    model.save(folder / "branches.keras")
elif keras.__name__ == "keras":
    write("early", tagger(), TOKENS, ".keras")
else:
    write("tagger", tagger(), TOKENS, ".h5", ".keras")
    write("classifier", classifier(), np.where(TOKENS[..., None], VALUES, -1), ".h5")
    cudnn()
