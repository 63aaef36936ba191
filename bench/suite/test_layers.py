"""Each layer's inference, and its forward plus backward."""

from functools import partial

import numpy as np
import pytest

import lstmfast as lf

BATCH, TIME, WIDTH = 32, 50, 64
RECURRENT = {
    "lstm": lf.LSTM,
    "lstm-blas": partial(lf.LSTM, backend="blas"),
    "lstm-float64": partial(lf.LSTM, dtype="float64"),
    "lstm-stacked-bidirectional": partial(lf.LSTM, num_layers=2, bidirectional=True),
    "lstm-peepholes": partial(lf.LSTM, peephole="diagonal"),
    "lstm-full-peepholes": partial(lf.LSTM, peephole="full"),
    "lstm-layer-norm": partial(lf.LSTM, layer_norm=True),
    "lstm-projection": partial(lf.LSTM, proj_size=32),
    "gru": lf.GRU,
    "gru-reset-before": partial(lf.GRU, reset_after=False),
    "rnn": lf.RNN,
}
LAYERS = {name: partial(kind, WIDTH, WIDTH, seed=0) for name, kind in RECURRENT.items()} | {
    "dense": partial(lf.Dense, WIDTH, WIDTH, seed=0),
    "embedding": partial(lf.Embedding, 1000, WIDTH, seed=0),
    "dropout": lambda: lf.Dropout(0.2),
    "activation": lambda: lf.Activation("tanh"),
    "mean-pool": lambda: lf.MeanPool(),
    "max-pool": lambda: lf.MaxPool(),
}


@pytest.fixture(params=LAYERS)
def layer_and_input(request, threads):
    rng, layer = np.random.default_rng(0), LAYERS[request.param]()
    if request.param == "embedding":
        return layer, rng.integers(1000, size=(BATCH, TIME))
    return layer, rng.standard_normal((BATCH, TIME, WIDTH)).astype(layer.dtype or "float32")


@pytest.mark.benchmark(group="inference")
def test_inference(benchmark, layer_and_input):
    layer, x = layer_and_input
    y, _ = benchmark(layer, x)
    assert len(y) == BATCH and np.isfinite(y).all()


@pytest.mark.benchmark(group="forward and backward")
def test_forward_and_backward(benchmark, layer_and_input):
    layer, x = layer_and_input
    dy, rng = np.ones_like(layer(x)[0]), np.random.default_rng(0)
    _, _, grads = benchmark(lambda: layer.forward(x, rng=rng)[2](dy))
    assert grads.keys() == layer.parameters().keys()
    assert all(np.isfinite(grad).all() for grad in grads.values())
