"""Random Keras models import with their outputs, or are refused.

For a long search, KERAS_BACKEND=numpy is the quickest. In Keras 3.12 that backend ignores masks.
"""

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
            yield verdict(functools.partial(lf.from_keras, source), lambda m: [(m(x)[0], expected)])
        if uses:
            name, *tensors = pick(rng, *uses)
            given, *outputs = keras.Model(list(inputs), keras.tree.flatten(tensors))(arrays)
            convert = functools.partial(lf.from_keras, pick(rng, *sources), name)
            yield verdict(convert, lambda m: [(m(np.asarray(given))[0], joined(outputs))])

    search(attempt, count=8, least_share=0.5)
