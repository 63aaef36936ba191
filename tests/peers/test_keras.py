"""`from_keras` against Keras 3, from live models and from the files that it writes."""

import os

import numpy as np
import pytest
from support import assert_close, generator

import lstmfast as lf

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
L = keras.layers
pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore:.*(destroy the mask|ends a mask|copy keyword)"),
]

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


def random_layer(kind, rng):
    def flag():
        return bool(rng.integers(2))

    options = {"use_bias": rng.random() < 0.8, "return_sequences": flag(), "return_state": True}
    options["activation"] = ACTIVATIONS[rng.integers(7)]
    if kind is not L.SimpleRNN:
        options["recurrent_activation"] = ACTIVATIONS[rng.integers(1, 3)]
    if kind is L.GRU:
        options["reset_after"] = flag()
    return quick(kind, 4, **options), options


@pytest.mark.parametrize("way", ["forward", "backward", "concat", "sum", "mul", "ave", None])
@pytest.mark.parametrize("kind", [L.LSTM, L.GRU, L.SimpleRNN])
def test_layers_match_with_non_zero_biases_and_states(kind, way):
    rng = generator(kind.__name__, way)
    layer, options = random_layer(kind, rng)
    if way in ("forward", "backward"):
        layer = quick(kind, 4, go_backwards=way == "backward", **options)
    else:
        layer = L.Bidirectional(layer, merge_mode=way)
    layer.build(VALUES.shape)
    ways, parts = 1 + isinstance(layer, L.Bidirectional), 1 + (kind is L.LSTM)
    state = rng.uniform(-1, 1, (ways, parts, 3, 4)).astype("f")
    outputs = randomised(layer)(VALUES, initial_state=list(state.reshape(-1, 3, 4)))
    y = np.concatenate(outputs[: -ways * parts], -1)
    final = np.reshape(outputs[-ways * parts :], state.shape)

    def ours(state):
        state = tuple(state.swapaxes(0, 1)) if kind is L.LSTM else state[:, 0]
        return [state, None] if isinstance(imported, lf.Sequential) else state

    imported = lf.from_keras(layer)
    assert_close(imported(VALUES, ours(state)), (y, ours(final)), 2e-5, str(options))


def embedding():
    return quick(L.Embedding, 5, 3, mask_zero=True)


CHAINS = {
    "repeats at masked steps": lambda: [
        embedding(),
        quick(L.LSTM, 4, dropout=0.1, recurrent_activation="hard_sigmoid", **SEQUENCES),
        L.TimeDistributed(quick(L.Dense, 2, activation="softmax")),
    ],
    "zeros at masked steps": lambda: [
        L.Masking(-1.0),
        L.SpatialDropout1D(0.1),
        L.Bidirectional(quick(L.GRU, 4, **SEQUENCES), merge_mode="sum"),
        quick(L.Dense, 2, activation=L.LeakyReLU(0.1)),
        L.GlobalMaxPooling1D(),
    ],
    "masked backwards": lambda: [
        L.Masking(-1.0),
        quick(L.SimpleRNN, 4, go_backwards=True, **SEQUENCES),
    ],
    "masked stack": lambda: [
        embedding(),
        quick(L.GRU, 4, reset_after=False, **SEQUENCES),
        L.Bidirectional(quick(L.GRU, 4)),
        L.Dropout(0.5),
        quick(L.Dense, 1, activation="sigmoid"),
    ],
    "mask through a wrapper": lambda: [
        embedding(),
        L.TimeDistributed(quick(L.Dense, 3, use_bias=False)),
        L.GlobalAveragePooling1D(),
    ],
    "nested": lambda: [
        keras.Sequential([L.RNN(quick(L.LSTMCell, 4), **SEQUENCES), L.ReLU()]),
        quick(L.Dense, 4),
        quick(L.Dense, 2),
        L.Softmax(),
    ],
}


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_match_live_and_from_both_kinds_of_file(name, functional, tmp_path):
    layers = CHAINS[name]()
    x = TOKENS if isinstance(layers[0], L.Embedding) else MASKED
    y = start = keras.Input((None, *x.shape[2:]), dtype="int32" if x is TOKENS else "float32")
    for layer in layers if functional else ():
        y = layer(y)
    model = keras.Model(start, y) if functional else keras.Sequential([start, *layers])
    expected = randomised(model)(x)
    files = [tmp_path / "model.keras", tmp_path / "model.h5"]
    for path in files:
        model.save(path)
    for source in (model, *files):
        assert_close(lf.from_keras(source)(x)[0], expected, 2e-5, str(source))


def test_a_step_model_with_states_in_and_out_streams_alike():
    x, h, c = keras.Input((None, 3)), keras.Input((4,)), keras.Input((4,))
    y, *state = quick(L.LSTM, 4, return_state=True, **SEQUENCES)(x, initial_state=[h, c])
    model = randomised(keras.Model([x, h, c], [quick(L.Dense, 2, activation="softmax")(y), *state]))
    stream, zeros = lf.from_keras(model).stream(), np.zeros((3, 4), "f")
    assert_close([*map(stream.step, VALUES[0])], list(model([VALUES, zeros, zeros])[0][0]), 2e-5)


def test_a_weights_only_file_gives_a_named_layer(tmp_path):
    layers = [
        quick(L.Embedding, 5, 3, name="words"),
        L.Bidirectional(quick(L.GRU, 4, **SEQUENCES), name="context"),
        L.TimeDistributed(quick(L.Dense, 2, activation="relu"), name="head"),
    ]
    model, path = keras.Sequential([keras.Input((None,)), *layers]), tmp_path / "m.weights.h5"
    randomised(model).save_weights(path)
    imported = lf.Sequential(
        lf.from_keras(path, "words"),
        lf.from_keras(path, "context", activation="tanh", recurrent_activation="sigmoid"),
        lf.from_keras(path, "head", activation="relu"),
    )
    assert_close(imported(TOKENS)[0], model(TOKENS), 2e-5)
    with pytest.raises(ValueError, match="give hard_sigmoid its slope"):
        lf.from_keras(path, "head", activation="hard_sigmoid")


def test_settings_of_training_and_of_later_calls_are_pointed_out():
    layer = quick(L.GRU, 4, stateful=True, dropout=0.5)
    layer.build(VALUES.shape)
    with pytest.warns(UserWarning, match="is stateful"), pytest.warns(match="drops inputs"):
        lf.from_keras(layer)


class GRU(L.GRU):
    def call(self, sequences, initial_state=None):
        return 2 * super().call(sequences)


def gru(**options):
    return quick(L.GRU, 3, **SEQUENCES | options)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda x: L.LayerNormalization()(gru()(x)), "LayerNormalization"),
        (lambda x: gru(activation="gelu")(x), "gelu"),
        (lambda x: gru(activation=lambda v: v)(x), "lambda"),
        (lambda x: L.ReLU(6.0)(x), "max_value"),
        (lambda x: L.Softmax(axis=1)(x), "last axis"),
        (lambda x: L.Flatten()(x), "Flatten"),
        (lambda x: L.Add()([x, gru()(x)]), "joins several inputs"),
        (lambda x: (layer := gru())(layer(x)), "more than once"),
        (lambda x: [y := gru()(x), gru()(y)], "second output"),
        (lambda x: gru()(x, initial_state=gru(return_sequences=False)(x)), "initial state"),
        (lambda x: gru()(x, mask=keras.ops.any(x != 5, -1)), "a mask must come from"),
        (lambda x: L.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: quick(GRU, 3)(x), "GRU"),
        (
            lambda x: L.Bidirectional(
                gru(), backward_layer=gru(go_backwards=True, activation="relu")
            )(x),
            "backward_layer",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_named(build, named):
    x = keras.Input((7, 3))
    with pytest.raises(ValueError, match=f"cannot reproduce.*{named}"):
        lf.from_keras(keras.Model(x, build(x)))


def test_a_layer_that_is_not_built_is_refused():
    with pytest.raises(ValueError, match="once it is built"):
        lf.from_keras(L.LSTM(3))
