"""`from_keras` against Keras 3, from live models and from the files that it writes."""

import warnings

import numpy as np
import pytest
from keras_support import (
    ACTIVATIONS,
    MASKED,
    SEQUENCES,
    TOKENS,
    VALUES,
    L,
    keras,
    quick,
    randomised,
    sources_of,
)
from support import assert_close, assert_same, generator

import lstmfast as lf

pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore:.*(destroy the mask|ends a mask|copy keyword)"),
]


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
    for source in sources_of(model, tmp_path):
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


def unmerged(x):
    return L.Bidirectional(gru(), merge_mode=None)(x)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda x: gru(activation="mish")(x), "mish"),
        (lambda x: gru(activation=lambda v: v)(x), "lambda"),
        (lambda x: gru()(x, initial_state=keras.ops.ones((3, 3))), "a constant"),
        (lambda x: L.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: quick(GRU, 3)(x), "GRU"),
        (
            lambda x: L.Bidirectional(
                gru(), backward_layer=gru(go_backwards=True, activation="relu")
            )(x),
            "backward_layer.*differs in activation",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_named(build, named):
    x = keras.Input((7, 3))
    with pytest.raises(ValueError, match=f"cannot reproduce.*{named}"):
        lf.from_keras(keras.Model(x, build(x)))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: gru()(x, mask=keras.ops.any(x != -1, -1)),
        lambda x: gru()(y := L.Dense(3)(L.Masking(-1.0)(x)), mask=keras.ops.any(y > 0, -1)),
        lambda x: L.ReLU()(unmerged(x)[0]),
        lambda x: unmerged(x)[1],
        lambda x: keras.Model(y := keras.Input((7, 3)), unmerged(y))(x)[0],
    ],
)
def test_what_only_looks_like_a_chain_becomes_a_graph(build):
    model = randomised(keras.Model(x := keras.Input((7, 3)), build(x)))
    graph = lf.from_keras(model)
    assert isinstance(graph, lf.Graph)
    assert_close(graph(MASKED)[0], model(MASKED), 2e-5)


def test_a_layer_that_is_not_built_is_refused():
    with pytest.raises(ValueError, match="once it is built"):
        lf.from_keras(L.LSTM(3))


@pytest.mark.parametrize("passes_mask", [False, True])
def test_a_layer_with_an_initial_state_gets_only_a_mask_that_is_passed(passes_mask, tmp_path):
    tokens, h = keras.Input((None,), dtype="int32"), keras.Input((3,))
    mask = {"mask": tokens != 0} if passes_mask else {}
    model = randomised(
        keras.Model([tokens, h], gru()(embedding()(tokens), initial_state=h, **mask))
    )
    for source in sources_of(model, tmp_path):
        with warnings.catch_warnings(record=True, action="always") as caught:
            imported = lf.from_keras(source)
        assert any("initial_state=" in str(one.message) for one in caught) != passes_mask
        state = [VALUES[None, :, 0] if isinstance(layer, lf.GRU) else None for layer in imported]
        assert_close(imported(TOKENS, state)[0], model([TOKENS, VALUES[:, 0]]), 2e-5)


@pytest.mark.parametrize("first", [False, True])
def test_a_mask_that_only_some_layers_get_needs_a_graph(first):
    tokens, h = keras.Input((None,), dtype="int32"), keras.Input((3,))
    y = gru()(embedding()(tokens), initial_state=h if first else None)
    model = keras.Model([tokens, h], gru()(y, initial_state=None if first else h))
    with pytest.warns(UserWarning, match="initial_state= and without mask="):
        assert isinstance(lf.from_keras(model, keep_mask=True), lf.Graph)


def scripts_own(stock):
    return type(stock.__name__, (stock,), {"__module__": "__main__"})


def tanh(x):
    return 2 * x


@pytest.mark.parametrize(
    "build",
    [
        lambda: scripts_own(L.Dense)(2),
        lambda: scripts_own(L.ReLU)(),
        lambda: scripts_own(L.TimeDistributed)(L.ReLU()),
        lambda: scripts_own(keras.Sequential)([L.ReLU()]),
        lambda: L.RNN(scripts_own(L.GRUCell)(2)),
        lambda: L.Dense(2, activation=scripts_own(L.ReLU)()),
        lambda: L.Bidirectional(
            gru(), backward_layer=scripts_own(L.GRU)(3, go_backwards=True, **SEQUENCES)
        ),
        lambda: gru(recurrent_activation=tanh),
        lambda: L.Activation(tanh),
    ],
)
def test_custom_code_under_a_stock_name_is_refused(build, tmp_path):
    model = keras.Sequential([keras.Input((7, 3)), build()])
    model.save(tmp_path / "model.keras")
    for source in (model, tmp_path / "model.keras"):
        with pytest.raises(ValueError, match=r"cannot reproduce.*(__main__\.|test_keras\.tanh)"):
            lf.from_keras(source)


@pytest.mark.parametrize("frozen", ["forward_layer", "backward_layer", "kernel"])
def test_frozen_parts_keep_their_places(frozen, tmp_path):
    layer = L.Bidirectional(gru(), backward_layer=gru(go_backwards=True, name="own"))
    model = randomised(keras.Sequential([keras.Input((7, 3)), layer], name="backward_net"))
    getattr(layer.forward_layer.cell if frozen == "kernel" else layer, frozen).trainable = False
    for source in sources_of(model, tmp_path):
        assert_close(lf.from_keras(source)(VALUES)[0], model(VALUES), 2e-5, str(source))


def test_a_layer_that_gets_a_mask_is_taken_alone_only_on_request():
    tokens, values = keras.Input((None,), dtype="int32"), keras.Input((None, 3))
    words = L.LayerNormalization()(embedding()(tokens))
    masked = keras.Sequential([gru(name="masked", return_sequences=False)], name="block")
    model = randomised(keras.Model([tokens, values], [masked(words), gru(name="plain")(values)]))
    assert_close(lf.from_keras(model, "plain")(VALUES)[0], model([TOKENS, VALUES])[1], 2e-5)
    for name in ("masked", "block"):
        with pytest.raises(ValueError, match=r"gets a mask.*weights_only=True"):
            lf.from_keras(model, name)
    layer, x = lf.from_keras(model, "masked", weights_only=True), keras.Model(tokens, words)(TOKENS)
    assert_close(layer(x[1:], lengths=[4, 7])[0], model([TOKENS, VALUES])[0][1:], 2e-5)


def test_bfloat16_weights_widen_exactly(tmp_path):
    layers = [keras.Input((None, 3)), gru(dtype="bfloat16"), quick(L.Dense, 2, dtype="bfloat16")]
    model = randomised(keras.Sequential(layers))
    wide = keras.Sequential([keras.Input((None, 3)), gru(), quick(L.Dense, 2)])
    wide.set_weights([weight.astype("f") for weight in model.get_weights()])
    for source in sources_of(model, tmp_path):
        assert_same(lf.from_keras(source).parameters(), lf.from_keras(wide).parameters())


def test_lora_weights_are_merged(tmp_path):
    layers = [quick(L.Embedding, 5, 3, lora_rank=2), quick(L.Dense, 3, lora_rank=2, lora_alpha=5)]
    model = randomised(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
    for source in sources_of(model, tmp_path):
        assert_close(lf.from_keras(source)(TOKENS)[0], model(TOKENS), 2e-5, str(source))


def test_attribute_names_in_a_weights_only_file_are_not_taken_for_classes(tmp_path):
    class Scaled(L.Dense):
        pass

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = quick(L.Embedding, 5, 3, name="words")
            self.embedding_head = quick(L.Dense, 2, use_bias=False, name="head")
            self.all_metrics, self.scaled = quick(L.Dense, 2, name="scores"), Scaled(2, name="own")

        def call(self, x):
            return self.scaled(self.all_metrics(self.embedding_head(self.embed(x))))

    model, path = Net(), tmp_path / "net.weights.h5"
    model(TOKENS)
    randomised(model).save_weights(path)
    for name in ("words", "head", "own"):
        with pytest.raises(ValueError, match=r"its class.*kind="):
            lf.from_keras(path, name, activation=None)
    with pytest.raises(ValueError, match="those of a Dense, got kind='GRU'"):
        lf.from_keras(path, "scores", kind="GRU", activation=None)
    imported = lf.Sequential(
        lf.from_keras(path, "words", kind="Embedding"),
        lf.from_keras(path, "head", kind="Dense", activation=None),
        lf.from_keras(path, "scores", activation=None),
        lf.from_keras(path, "own", kind="Dense", activation=None),
    )
    assert_close(imported(TOKENS)[0], model(TOKENS), 2e-5)


def test_layers_of_one_name_in_a_weights_only_file_are_told_apart_by_path(tmp_path):
    halves = [keras.Sequential([quick(L.Dense, 3, name="twin")]) for _ in range(2)]
    path = tmp_path / "model.weights.h5"
    randomised(keras.Sequential([keras.Input((None, 3)), *halves])).save_weights(path)
    places = ["layers/sequential/layers/dense", "layers/sequential_1/layers/dense"]
    with pytest.raises(ValueError, match=f"2 are named 'twin'.*{places[1]}"):
        lf.from_keras(path, "twin", activation=None)
    for half, place in zip(halves, places, strict=True):
        assert_close(lf.from_keras(path, place, activation=None)(VALUES)[0], half(VALUES), 2e-5)


def test_a_nested_stack_in_an_h5_file_is_not_taken_for_two_directions(tmp_path):
    stack = keras.Sequential([gru(), gru()], name="stack")
    keras.Sequential([keras.Input((None, 3)), stack]).save(path := tmp_path / "model.h5")
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file.attrs["layer_names"] = []
        del file.attrs["model_config"]
    with pytest.raises(ValueError, match="must be one layer's"):
        lf.from_keras(path, "stack", activation="tanh", recurrent_activation="sigmoid")
