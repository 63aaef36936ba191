"""Whole Keras models, with branches or with layers that change their steps, match and train."""

import zipfile

import numpy as np
import pytest
from keras_support import MASKED, SEQUENCES, TOKENS, VALUES, L, keras, quick, randomised, sources_of
from support import assert_close, generator

import lstmfast as lf

pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings(
        "ignore:.*(destroy the mask|ends a mask|copy keyword|masked steps|drops scores)"
    ),
]

h5py, ops = pytest.importorskip("h5py"), keras.ops
DATA = {
    "x": VALUES, "fixed": VALUES, "masked": MASKED, "static": VALUES[:, 0, :2], "tokens": TOKENS,
    "id": TOKENS[:, 3:4], "other": generator(1).normal(size=(3, 5, 3)).astype("f"),
    "parts": generator(2).normal(size=(3, 2, 7, 3)).astype("f"),
}  # fmt: skip


def model_of(build):
    """The names of the function's arguments choose the inputs."""
    inputs, code = [], build.__code__
    for name in code.co_varnames[: code.co_argcount]:
        _, steps, *step = DATA[name].shape
        is_free = name not in ("fixed", "static", "id")
        inputs.append(keras.Input((None if is_free else steps, *step), name=name))
    model = randomised(keras.Model(inputs if inputs[1:] else inputs[0], build(*inputs)))
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(np.abs(weight.numpy()) + 0.1)
    for layer in model.layers:
        getattr(layer, "finalize_state", list)()
    return model, [DATA[x.name] for x in inputs] if inputs[1:] else DATA[inputs[0].name]


def dense(units=3, activation=None, **options):
    return quick(L.Dense, units, activation, **options)


def conv(size=3, kind=L.Conv1D, filters=4, **options):
    return kind(filters, size, kernel_initializer="zeros", **options)


def lstm(units=3, **options):
    return quick(L.LSTM, units, **SEQUENCES | options)


def last(units=3, **options):
    return quick(L.GRU, units, **options)


def embedding(**options):
    return quick(L.Embedding, 5, 3, **options)


def through(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def two_heads(x):
    h = last(4)(x)
    return {"kind": dense(3, "softmax")(h), "level": dense(1)(h)}


JOBS = {
    "autoencoder": lambda x: through(
        x, last(5), L.RepeatVector(7), lstm(5), L.TimeDistributed(dense())
    ),
    "convolution before an LSTM": lambda x: through(
        x,
        conv(activation="relu"),
        L.BatchNormalization(),
        L.MaxPooling1D(),
        lstm(return_sequences=False),
        dense(1),
    ),
    "static features": lambda x, static: dense(1)(
        L.Concatenate()([last()(x), dense(2, "relu")(static)])
    ),
    "two heads": two_heads,
    "residual": lambda x: L.LayerNormalization()(L.Add()([h := lstm()(x), lstm()(h)])),
}


def encoder_and_decoder(tokens, other):
    _, *state = L.Bidirectional(lstm(2, return_state=True))(embedding(mask_zero=True)(tokens))
    state = [L.Concatenate()(state[part::2]) for part in range(2)]
    return lstm(4, return_state=True)(other, initial_state=state)


def shared_and_nested(x, other):
    start, shared = keras.Input((None, 3)), dense()
    inner = keras.Model(start, [h := shared(shared(start)), last()(h)])
    block = keras.Sequential([conv(padding="same", filters=3), L.BatchNormalization()])
    first, second = inner(block(block(shared(x)))), inner(other)
    return first[0], L.Dot(1, normalize=True)([first[1], second[1]]), second[1]


def stacked_cells(masked, static):
    cells = [quick(L.GRUCell, 2), quick(L.LSTMCell, 2)]
    stack = L.RNN(cells, go_backwards=True, return_state=True, **SEQUENCES)
    first = stack(x := L.Masking(-1.0)(masked))
    return keras.tree.flatten([first, stack(x, initial_state=[static, [-static, 2 * static]])])


def attention_over_steps(fixed):
    h = lstm()(fixed)
    weights = through(h, L.Permute((2, 1)), dense(7, "softmax"), L.Permute((2, 1)))
    scores = through(h, dense(1), L.Flatten(), L.Activation("softmax"))
    spread = L.Permute((2, 1))(L.RepeatVector(3)(scores))
    pairs = L.Dot((2, 2))([h, fixed])
    return [L.Multiply()([h, weights, spread]), L.Dot(1)([scores, h]), L.Dot((2, 1))([pairs, h])]


def masks_that_meet(masked, tokens):
    a = L.Masking(-1.0)(masked[:, ::-1])
    b = embedding(mask_zero=True)(tokens)
    merges = L.Add, L.Multiply, L.Maximum, L.Concatenate
    ys = [last()(merge()(pair)) for merge in merges for pair in ([a, b], [b, masked])]
    zeros = L.Bidirectional(lstm(), merge_mode="sum")(b)
    return [*ys, zeros, L.GlobalAveragePooling1D()(L.Attention(use_scale=True)([a, b]))]


def attention_of_other_kinds(fixed, tokens):
    h, scores = dense()(fixed), {"return_attention_scores": True}
    gaps = L.Masking(-1.0)(ops.where(ops.expand_dims(tokens, -1) > 0, h, -1.0))
    return keras.tree.flatten([
        L.AdditiveAttention()([h[:, :2], gaps], **scores),
        L.Attention(use_scale=True, score_mode="concat")([h, fixed, -h]),
        L.Attention(use_scale=True)([gaps, gaps], use_causal_mask=True, **scores),
    ])  # fmt: skip


def several_heads(fixed, other):
    shared = L.MultiHeadAttention(2, 4, kernel_initializer="zeros")
    narrow = L.MultiHeadAttention(
        3, 2, 5, 0.1, use_bias=False, output_shape=(4,), kernel_initializer="zeros"
    )
    causal = L.MultiHeadAttention(2, 3, kernel_initializer="zeros")
    return [
        shared(other, other) + shared(other, fixed),
        *causal(fixed, fixed, use_causal_mask=True, return_attention_scores=True),
        narrow(query=other, value=fixed, key=fixed[..., :2]),
    ]


def arithmetic(x, static):
    change = x[:, 1:] - x[:, :-1]
    z = 2 * change[:, -1, :2] / (1 + static**2) - np.array([1, 2], "f")
    low, high = ops.split(ops.concatenate([z, ops.tanh(-z)], -1), 2, -1)
    weights = ops.softmax(dense(1)(x), axis=1)
    return [
        ops.where(low > high, low, ops.clip(high, -0.1, 0.1)),
        ops.sum(weights * x, axis=1) + ops.std(x, axis=1),
        ops.stack([x[..., 0], ops.gelu(x[..., -1])], -1) + ops.expand_dims(static, 1),
        x[:, -1:, ::2] @ np.ones((2, 4), "f"),
    ]


def small_layers(fixed):
    layers = [
        L.Normalization(), L.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]), L.Rescaling(2, 1),
        L.PReLU(), L.PReLU(shared_axes=[1]), L.ReLU(0.5, 0.1, 0.2), L.ELU(0.5), L.Softmax(1),
        L.UnitNormalization(), L.LayerNormalization((1, 2)), L.GlobalMaxPooling1D(keepdims=True),
        *map(L.Activation, ("mish", "relu6", "hard_silu", "exponential", "log_sigmoid")),
    ]  # fmt: skip
    return [layer(fixed) for layer in layers]


CHAINS = {
    "flattened steps": lambda fixed: through(fixed, lstm(), L.Flatten(), dense(1)),
    "several steps ahead": lambda x: through(x, last(), dense(6), L.Reshape((-1, 2)), lstm()),
    "stacked cells": lambda x: L.RNN([quick(L.LSTMCell, 4), quick(L.GRUCell, 2)])(x),
    "activations that no built-in cell has": lambda masked: through(
        masked,
        L.Masking(-1.0),
        L.Bidirectional(lstm(activation="elu", recurrent_activation="hard_sigmoid")),
        last(activation="selu", go_backwards=True, recurrent_dropout=0.1, **SEQUENCES),
        last(activation="swish", reset_after=False, use_bias=False, **SEQUENCES),
        quick(L.SimpleRNN, 2, activation="gelu"),
    ),
    "windows": lambda x: through(
        x,
        L.ZeroPadding1D((2, 1)),
        conv(2, padding="causal", dilation_rate=2, activation="gelu"),
        conv(4, padding="same", strides=2, groups=2, activation="selu"),
        L.UpSampling1D(),
        L.AveragePooling1D(3, 2, "same"),
        L.Cropping1D((1, 0)),
        L.SeparableConv1D(3, 2, depth_multiplier=2),
        L.LayerNormalization(scale=False),
        L.Activation("swish"),
    ),
    "a mask that a convolution ends": lambda tokens: through(
        tokens, embedding(mask_zero=True), conv(), last()
    ),
}
GRAPHS = {
    "encoder and decoder": encoder_and_decoder,
    "shared and nested": shared_and_nested,
    "stacked cells with a mask and a state": stacked_cells,
    "attention over steps": attention_over_steps,
    "attention of other kinds": attention_of_other_kinds,
    "several heads": several_heads,
    "a state for a cell with ELU": lambda x, other: lstm(activation="elu")(
        other, initial_state=lstm(activation="elu", return_state=True)(x)[1:]
    ),
    "masks that meet": masks_that_meet,
    "arithmetic": arithmetic,
    "small layers": small_layers,
    "merges": lambda fixed, static, id: [
        L.Concatenate()(
            [fixed, L.RepeatVector(7)(static), L.RepeatVector(7)(L.Flatten()(embedding()(id)))]
        ),
        L.Concatenate(1)([fixed, h := L.Reshape((1, 3))(dense()(static))]),
        L.Average()([fixed, h, dense()(static)]),
        L.Subtract()([L.Minimum()([fixed, -fixed]), fixed[:, 2:3]]),
    ],
    "from a vector": lambda static: through(static, L.RepeatVector(4), lstm(), L.Flatten()),
    "transposed convolutions": lambda x: [
        conv(size, L.Conv1DTranspose, strides=stride, padding=padding)(x)
        for size, stride in [(4, 2), (5, 2), (2, 3), (2, 1)]
        for padding in ("same", "valid")
    ],
    "convolutions within steps": lambda parts: through(
        parts,
        *map(
            L.TimeDistributed,
            [
                conv(2, padding="same", activation="relu"),
                L.AveragePooling1D(2, padding="same"),
                L.BatchNormalization(),
                dense(2),
                L.MaxPooling1D(),
                L.Flatten(),
            ],
        ),
        last(),
    ),
}


def in_keras_order(y):
    return [*y.values()] if isinstance(y, dict) else [y]


@pytest.mark.parametrize("name", [*JOBS, *CHAINS, *GRAPHS])
def test_models_match_live_and_from_both_kinds_of_file(name, tmp_path):
    model, x = model_of((JOBS | CHAINS | GRAPHS)[name])
    expected = keras.tree.flatten(model.predict_on_batch(x))
    for source in sources_of(model, tmp_path):
        imported = lf.from_keras(source)
        assert_close(in_keras_order(imported(x)[0]), expected, 2e-5, str(source))
        assert name in JOBS or isinstance(imported, lf.Graph) == (name in GRAPHS)
    lf.save(imported, tmp_path / "model.safetensors")
    assert_close(in_keras_order(lf.load(tmp_path / "model.safetensors")(x)[0]), expected, 2e-5)


@pytest.mark.parametrize(
    "options", [SEQUENCES, SEQUENCES | {"go_backwards": True}, {}], ids=["steps", "reverse", "last"]
)
def test_before_its_first_live_step_a_layer_gives_what_its_keras_does(options, tmp_path):
    def keras_model(**more):
        tokens, h = keras.Input((7,), dtype="int32"), keras.Input((3,))
        y = last(**options, **more)(embedding()(tokens), initial_state=h, mask=tokens != 0)
        return randomised(keras.Model([tokens, h], y))

    # Unrolled, every backend gives zeros there. TensorFlow's loop does too.
    x, unrolled = [TOKENS * [[1], [1], [0]], VALUES[:, 0]], keras_model(unroll=True)
    keras_model().save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["backend"] = "tensorflow"
    for source in (unrolled, path):
        assert_close(lf.from_keras(source)(x)[0], unrolled.predict_on_batch(x), 2e-5)


@pytest.mark.parametrize("name", JOBS)
def test_the_usual_jobs_train(name):
    source, x = model_of(JOBS[name])
    model, options = lf.from_keras(source), {}
    y = model(x)[0]
    if name == "two heads":
        y = {"kind": np.arange(3), "level": VALUES[:, -1, :1]}
        options["loss"] = {"kind": "cross_entropy", "level": "mse"}
    else:
        y = np.tanh(VALUES) if y.ndim == 3 else VALUES[:, -1, :1]
    optimizer = lf.Adam(model, lr=0.03)
    losses = lf.fit(model, x, y, optimizer=optimizer, epochs=150, progress=False, **options)["loss"]
    assert losses[-1] < losses[0] / 4


def test_names_are_kerass_and_shared_layers_stay_shared(tmp_path):
    model, _ = model_of(shared_and_nested)
    for source in sources_of(model, tmp_path)[:2]:
        graph = lf.from_keras(source)
        assert (
            sum(weight.size for weight in graph.parameters().values()) == model.count_params() - 6
        )
    graph = lf.from_keras(
        model_of(lambda x, static: dense(name="head")(last(name="rnn")(x)) + dense()(static))[0]
    )
    assert list(graph.inputs) == ["x", "static"] and {"head", "rnn"} < graph.layers.keys()


def test_a_live_lambda_comes_as_its_operations_and_one_in_a_file_is_refused(tmp_path):
    def build(masked, static):
        h = L.Lambda(lambda v, by: v * by, arguments={"by": 3})(L.Masking(-1.0)(masked))
        h = L.Lambda(lambda v: v[:, -1, :])(lstm(2)(h))
        return L.Lambda(lambda v: ops.exp(-ops.sum(abs(v[0] - v[1]), 1)))([h, static])

    model, x = model_of(build)
    assert_close(lf.from_keras(model)(x)[0], model.predict_on_batch(x), 2e-5)
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="never run, so import the live model"):
        lf.from_keras(tmp_path / "model.keras")


def test_an_archive_whose_weights_lie_where_hdf5_looks_for_a_header_is_read(tmp_path):
    model, x = model_of(lambda static: dense()(static))
    model.save(path := tmp_path / "model.keras")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["config.json"] += b" " * (4096 - path.read_bytes().index(b"\x89HDF"))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert path.read_bytes().index(b"\x89HDF") == 4096
    assert_close(lf.from_keras(path)(x)[0], model.predict_on_batch(x), 2e-5)


def test_several_heads_refuse_a_mask():
    def build(masked):
        return L.MultiHeadAttention(1, 2, kernel_initializer="zeros")(h := L.Masking()(masked), h)

    with pytest.raises(ValueError, match="must not get a mask"):
        lf.from_keras(model_of(build)[0])


def test_one_error_names_all_that_is_missing():
    def build(x):
        inner = keras.Sequential(
            [L.Lambda(lambda v, training: v, name="first"), L.GroupNormalization(1)]
        )
        return ops.cumsum(lstm(activation="mish", name="third")(inner(x) + x), 1)

    named = "Lambda 'first'.*GroupNormalization.*'third'.*mish.*Cumsum"
    with pytest.raises(ValueError, match=f"cannot reproduce.*{named}"):
        lf.from_keras(model_of(build)[0])
