"""Plain arrays take a compiled shortcut, and everything else the general path."""

import gc
import weakref

import numpy as np
import pytest
from support import arrays, assert_same, generator

import lstmfast as lf


class Subclass(np.ndarray):
    """Takes the general path."""


def models(**layout):
    yield lf.GRU(3, 5, **layout)
    yield lf.LSTM(3, 5, 3, bidirectional=True, dropout=0.5, proj_size=2, **layout)
    yield lf.LSTM(3, 5, 2, bidirectional=True, return_sequences=False, **layout)
    yield lf.Sequential(lf.Dense(3, 4), lf.Sequential(lf.RNN(4, 4, 2, **layout), lf.Softmax()))
    yield lf.Sequential(lf.GRU(3, 4, **layout), lf.Flip(**layout), lf.Dense(4, 2))
    yield lf.Sequential(lf.LSTM(3, 4, **layout), lf.MeanPool(**layout), lf.Dense(4, 2))
    yield from (lf.MaxPool(**layout), lf.MeanPool(**layout), lf.Softmax(), lf.Dropout(0.5))
    for tokens in (4, 400):
        yield lf.Sequential(lf.Embedding(tokens, 3), lf.LSTM(3, 4, **layout), lf.Dense(4, 2))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("leading", [(6,), (1,), (2, 6), (1, 6), (6, 1)])
def test_it_gives_the_bits_of_the_general_path(leading, batch_first):
    for model in models(batch_first=batch_first):
        rng, state = generator(), None
        x = rng.integers(4, size=leading) if model.takes_tokens else rng.random((*leading, 3), "f")
        for _ in range(2):
            given = {path: array.copy() for path, array in arrays(state).items()}
            short, general = model._shortcut.call(model, x, state), model(x.view(Subclass), state)
            assert_same(short, general, repr(model))
            assert type(short[1]) is type(general[1])
            assert short[0].flags.writeable and not np.shares_memory(short[0], x)
            assert short[0].flags.c_contiguous >= general[0].flags.c_contiguous
            assert_same(list(arrays(state).values()), list(given.values()))
            state = short[1]


@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (2, 3, 4)])
def test_a_dense_layer_takes_any_leading_axes(leading):
    dense, x = lf.Dense(3, 2), generator().random((*leading, 3), "f")
    assert_same(dense(x), dense(x.tolist()))


def test_it_follows_the_weights_of_an_inner_layer():
    model, x = lf.Sequential(lf.GRU(3, 4), lf.Dense(4, 2)), np.ones((5, 3), "f")
    model(x)
    model[1].load_parameters({"weight": np.zeros((2, 4)), "bias": [1, 2]})
    assert_same(model(x)[0], np.tile([1, 2], (5, 1)))


def test_a_model_that_was_called_is_freed_at_once():
    model = lf.LSTM(3, 4)
    model(np.ones((5, 3), "f"))
    alive = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
