"""Random Keras models import with their outputs, or are refused.

For a long search, KERAS_BACKEND=numpy is the quickest. In Keras 3.12 that backend ignores masks.
"""

import contextlib
import functools

import numpy as np
import pytest
from keras_support import (
    ACTIVATIONS,
    TOKENS,
    VALUES,
    L,
    keras,
    quick,
    randomised,
    sources_of,
)
from seeded_search import pick, search, sometimes, verdict

import lstmfast as lf

pytestmark = pytest.mark.peer

RECURRENT = (L.RNN, L.Bidirectional)
CELLS = {L.LSTM: L.LSTMCell, L.GRU: L.GRUCell, L.SimpleRNN: L.SimpleRNNCell}


def activation(rng):
    return pick(rng, "elu", "softmax") if sometimes(rng, 0.04) else pick(rng, *ACTIVATIONS)


def recurrent(rng, return_sequences):
    kind = pick(rng, *CELLS)
    cell = {"activation": activation(rng), "use_bias": sometimes(rng, 0.8)}
    cell |= {name: 0.2 * sometimes(rng, 0.1) for name in ("dropout", "recurrent_dropout")}
    if kind is not L.SimpleRNN:
        cell["recurrent_activation"] = pick(rng, "sigmoid", "hard_sigmoid", "softsign")
    if kind is L.GRU:
        cell["reset_after"] = sometimes(rng, 0.5)

    def one(name=None, **changes):
        options = {"unroll": sometimes(rng, 0.1), "zero_output_for_mask": sometimes(rng, 0.2)}
        options |= {"return_sequences": return_sequences, "name": name}
        options["go_backwards"] = changes.pop("go_backwards")
        if sometimes(rng, 0.2):
            return L.RNN(quick(CELLS[kind], 3, **cell | changes), **options)
        return quick(kind, 3, **cell | changes, **options)

    if sometimes(rng, 0.6):
        return one(go_backwards=sometimes(rng))
    flipped, backward = sometimes(rng, 0.05), None
    if sometimes(rng, 0.4):
        changes = pick(rng, {}, {}, {}, {"use_bias": False}, {"activation": "tanh"})
        name = pick(rng, None, None, "backward_own", "forward_own")
        backward = one(name, go_backwards=not flipped, **changes)
    merge_mode = pick(rng, "concat", "concat", "sum", "ave", "mul", None)
    return L.Bidirectional(one(go_backwards=flipped), merge_mode, backward_layer=backward)


def dense(rng):
    options = {"activation": activation(rng), "use_bias": sometimes(rng, 0.8)}
    return quick(L.Dense, 3, lora_rank=2 if sometimes(rng, 0.15) else None, **options)


def stepwise(rng):
    makers = [functools.partial(dense, rng)] * 5 + [
        lambda: L.Activation(pick(rng, "softmax", "log_softmax", *ACTIVATIONS)),
        lambda: L.ReLU(negative_slope=pick(rng, 0, 0.1), threshold=0.1 * sometimes(rng)),
        lambda: L.LeakyReLU(pick(rng, 0, 0.3)),
        lambda: L.Softmax(pick(rng, -1, -1, 1)),
        lambda: L.Dropout(0.3),
        lambda: L.GaussianNoise(0.3),
        L.Identity,
    ]
    return pick(rng, *makers)()


def next_layer(rng, x):
    if len(x.shape) == 2:
        return L.Flatten() if sometimes(rng, 0.1) else stepwise(rng)
    makers = [lambda: recurrent(rng, sometimes(rng, 0.7))] * 7 + [lambda: stepwise(rng)] * 3
    makers += [lambda: L.TimeDistributed(stepwise(rng)), lambda: L.Masking(pick(rng, 0.0, -1.0))]
    makers += [lambda: L.SpatialDropout1D(0.2), L.GlobalAveragePooling1D, L.GlobalMaxPooling1D]
    return pick(rng, *makers)()


def nested(rng, layer, x):
    if sometimes(rng, 0.5) and getattr(layer, "merge_mode", "") is not None:
        return keras.Sequential([layer, *([stepwise(rng)] if sometimes(rng) else [])])
    start = keras.Input(x.shape[1:], dtype=x.dtype)
    return keras.Model(start, layer(start))


def random_model(rng):
    """A model, its inputs with the data first, and each recurrent layer's tensors."""
    value, opening = (
        pick(rng, 0.0, -1.0),
        pick(rng, "tokens", "tokens", "masked", "masked", "plain"),
    )
    x = TOKENS if opening == "tokens" else np.where(TOKENS[..., None], VALUES, value).astype("f")
    y = start = keras.Input(x.shape[1:], dtype="int32" if opening == "tokens" else "float32")
    layers, inputs, mask, uses = [], {start: x}, None, []
    if opening == "tokens":
        layers.append(quick(L.Embedding, 5, 3, mask_zero=sometimes(rng, 0.7)))
        mask = start != 0
    elif opening == "masked":
        layers.append(L.Masking(value))
        mask = keras.ops.any(start != value, -1)
    if layers and sometimes(rng, 0.1):
        layers = [nested(rng, layers[0], y)]
    y = layers[0](y) if layers else y
    is_functional = sometimes(rng, 0.6)
    for _ in range(rng.integers(1, 5)):
        y = y[0] if isinstance(y, tuple | list) else y
        layer, options = next_layer(rng, y), {}
        if is_functional and isinstance(layer, RECURRENT):
            if sometimes(rng):
                parts = [layer] if isinstance(layer, L.RNN) else [layer.forward_layer] * 2
                states = [keras.Input((3,)) for part in parts for _ in part.state_size]
                inputs |= dict.fromkeys(states, np.zeros((len(x), 3), "f"))
                options["initial_state"] = states
            if mask is not None and sometimes(rng, 0.15):
                options["mask"] = mask
        if not options and sometimes(rng, 0.15):
            layer = nested(rng, layer, y)
        layers.append(layer)
        y = layer(given := y, **options)
        is_functional |= isinstance(y, tuple | list)
        if isinstance(layer, (*RECURRENT, keras.Model)):
            uses.append((layer.name, given, y))
    if is_functional:
        y = y[0] if isinstance(y, tuple | list) and sometimes(rng) else y
        model = keras.Model(list(inputs) if len(inputs) > 1 else start, y)
    else:
        model = keras.Sequential([start, *layers])
    for weight in randomised(model).weights:
        weight.trainable = not sometimes(rng, 0.1)
    return model, inputs, uses


def joined(outputs):
    return np.concatenate(keras.tree.flatten(outputs), -1)


def called(model, arrays):
    """A chain takes its initial states apart from its input, and a graph as inputs."""
    if not isinstance(model, lf.Graph):
        return model(arrays[0])[0]
    y = model(arrays if len(model.inputs) > 1 else arrays[0])[0]
    return joined([*y.values()]) if isinstance(y, dict) else y


def test_random_models_match_or_are_refused(tmp_path):
    def attempt(rng):
        try:
            model, inputs, uses = random_model(rng)
            x, *states = arrays = list(inputs.values())
            expected = joined(model(arrays if states else x))
        except (ValueError, TypeError):
            yield "refused by Keras"
            return
        sources = sources_of(model, tmp_path)
        for source in sources:
            yield verdict(
                functools.partial(lf.from_keras, source), lambda m: [(called(m, arrays), expected)]
            )
        if uses:
            name, *tensors = pick(rng, *uses)
            given, *outputs = keras.Model(list(inputs), keras.tree.flatten(tensors))(arrays)
            convert = functools.partial(lf.from_keras, pick(rng, *sources), name)
            yield verdict(convert, lambda m: [(called(m, [np.asarray(given)]), joined(outputs))])

    search(attempt, count=8, least_share=0.5)


def along_time(rng):
    def conv(kind, **options):
        padding = pick(rng, "same", "valid", *["causal"] * (kind is L.Conv1D))
        return kind(3, pick(rng, 1, 2, 3), padding=padding, kernel_initializer="zeros", **options)

    def pool():
        kind = pick(rng, L.MaxPooling1D, L.AveragePooling1D)
        return kind(pick(rng, 2, 3), pick(rng, None, 1), pick(rng, "same", "valid"))

    makers = [
        lambda: conv(L.Conv1D, strides=pick(rng, 1, 1, 2), activation=activation(rng)),
        lambda: conv(L.Conv1D, dilation_rate=2),
        lambda: conv(L.Conv1DTranspose, strides=pick(rng, 1, 2, 3)),
        pool,
        lambda: L.Permute((2, 1)),
        lambda: L.GlobalAveragePooling1D(keepdims=sometimes(rng)),
        lambda: lambda x: x[:, pick(rng, -1, 0, slice(1, None), slice(-2, None), slice(0, 3, 2))],
    ]
    return pick(rng, *makers)()


def of_any_shape(rng, x):
    makers = [
        L.LayerNormalization,
        L.Flatten,
        lambda: L.Reshape(pick(rng, (-1, 1), (1, -1), (-1, 3), (3, -1), (-1,))),
        lambda: L.RepeatVector(pick(rng, 1, 3, 7)),
        lambda: (
            lambda x: pick(rng, keras.ops.mean, keras.ops.max)(x, pick(rng, 1, -1), sometimes(rng))
        ),
        lambda: lambda x: keras.ops.expand_dims(x, pick(rng, 1, -1)),
        *[lambda: along_time(rng)] * 4,
        *[lambda: next_layer(rng, x)] * 6,
    ]
    return pick(rng, *makers)()


def of_two(rng):
    merges = [L.Add(), L.Multiply(), L.Maximum(), L.Average(), L.Subtract(), L.Attention()]
    merges += [L.Concatenate(), L.Concatenate(1), L.Dot(pick(rng, 1, -1, (1, 2), (2, 1)))]
    return pick(rng, *merges, lambda pair: pair[0] * pair[1])


def random_branches(rng):
    """A model, and its inputs. A draw that Keras refuses is dropped."""
    steps, masked = pick(rng, 7, 7, None), np.where(TOKENS[::-1, :, None], VALUES, 0).astype("f")
    starts = [keras.Input((steps, 3)), keras.Input((3,)), keras.Input((steps,))]
    words = quick(L.Embedding, 5, 3, mask_zero=sometimes(rng))(starts[2])
    tensors, layers = [*starts[:2], words], []
    while len(tensors) < 9:
        x = pick(rng, *tensors, *tensors[-2:] * 2)
        with contextlib.suppress(ValueError, TypeError, IndexError, RuntimeError):
            if sometimes(rng, 0.35):
                y = of_two(rng)([x, pick(rng, *tensors)])
            else:
                layer = (
                    pick(rng, *layers) if layers and sometimes(rng, 0.1) else of_any_shape(rng, x)
                )
                y = keras.tree.flatten(layer(x))[0]
                layers += [layer] * isinstance(layer, L.Layer)
            tensors += [y] * (1 < len(y.shape) < 5 and 0 not in y.shape)
    used = [keras.ops.sum(x, 1, keepdims=True) for x in (*starts[:2], words)]
    return randomised(keras.Model(starts, [*tensors[-2:], *used])), [masked, VALUES[:, 0], TOKENS]


def test_random_branching_models_match_or_are_refused(tmp_path):
    def attempt(rng):
        try:
            model, arrays = random_branches(rng)
            expected = [*map(np.asarray, model(arrays))]
        except (ValueError, TypeError, IndexError):
            yield "refused by Keras"
            return
        convert = functools.partial(lf.from_keras, pick(rng, *sources_of(model, tmp_path)))
        yield verdict(convert, lambda m: zip(m(arrays)[0].values(), expected, strict=True))

    search(attempt, count=3, least_share=0.5)
