"""Batch norm takes its statistics from the live steps, and only training moves the running ones."""

import numpy as np
import pytest
from support import (
    TOLERANCE,
    Problem,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    engine,
    generator,
    random_weights,
)

import lstmfast as lf
from lstmfast import _runtime

LENGTHS = np.array([40, 0, 7, 39])
LIVE = np.arange(40) < LENGTHS[:, None]


def normal(*shape):
    return generator(shape).standard_normal(shape)


def with_random_weights(layer):
    shapes = {name: array.shape for name, array in layer.parameters().items()}
    layer.load_parameters(random_weights(shapes, generator("norm"), layer.dtype))
    return layer


def normalised(x, mean, variance, p):
    return (x - mean) / np.sqrt(variance + 1e-5) * p["weight"] + p["bias"]


@pytest.mark.parametrize("isa", _runtime.available_isas())
@pytest.mark.parametrize("step", [(19,), (2, 3, 5)], ids=str)
def test_training_takes_the_live_steps_and_calls_take_the_running_statistics(step, isa, dtype):
    x = (normal(4, 40, *step) * 3 + 50).astype(dtype)
    x[~LIVE] = np.nan
    rows = x[LIVE].reshape(-1, step[-1]).astype(float)
    with engine(isa):
        layer = with_random_weights(lf.BatchNorm(step if step[1:] else step[0], dtype=dtype))
        p = layer.parameters()
        y, _, backward = layer.forward(x, lengths=LENGTHS)
        assert_same(layer.parameters(), p)
        grads = backward(y)[2]
        backward(y)
        after, called = layer.parameters(), layer(x, lengths=LENGTHS)[0]
    mean = 0.9 * p["running_mean"] + 0.1 * rows.mean(0)
    variance = 0.9 * p["running_var"] + 0.1 * rows.var(0, ddof=1)
    assert_close(y[LIVE], normalised(x[LIVE], rows.mean(0), rows.var(0), p), TOLERANCE[dtype])
    assert_close(after, p | {"running_mean": mean, "running_var": variance}, TOLERANCE[dtype])
    assert_close(called[LIVE], normalised(x[LIVE], mean, variance, p), TOLERANCE[dtype])
    assert not y[~LIVE].any()
    assert not called[~LIVE].any()
    assert not grads["running_mean"].any()


def test_a_large_mean_costs_the_variance_no_digits():
    x = (normal(1, 5000, 3) + 1e4).astype(np.float32)
    layer = lf.BatchNorm(3, momentum=1, unbiased=False)
    layer.forward(x)[2](None)
    assert_close(layer.parameters()["running_var"], x[0].var(0, dtype=float), 1e-5)


@pytest.mark.parametrize("checkpoint", [False, 8])
@pytest.mark.parametrize("masks", [False, True])
def test_gradients_match_differences(masks, checkpoint):
    options = {"dtype": "float64"}
    layers = [lf.GRU(3, 9, **options), lf.BatchNorm(9, **options), lf.GRU(9, 2, **options)]
    x = normal(4, 40, 3)
    if masks:
        layers = [lf.Masking(0, tokens=True), lf.Embedding(3, 3, **options), *layers]
        x = generator("ids").integers(3, size=(4, 40))
    layer = with_random_weights(lf.Sequential(layers))
    state = layer(x)[1]
    case = Problem(None, "float64", layer.parameters(), x, state, normal(4, 40, 2), state, LENGTHS)
    assert_gradients_match_differences(case, layer, checkpoint=checkpoint)


def test_masked_steps_add_to_no_statistic():
    x = normal(4, 40, 3)
    x[:, ::3] = 0
    layer = lf.Sequential(lf.Masking(), lf.BatchNorm(3, momentum=1, dtype="float64"))
    layer.forward(x, lengths=LENGTHS)[2](None)
    assert_close(layer.parameters()["1.running_mean"], x[LIVE & x.any(2)].mean(0))


def test_frozen_statistics_and_batches_that_teach_nothing_leave_them():
    layer, x = lf.BatchNorm(2), normal(3, 5, 2)
    before = layer.parameters()
    layer.forward(x)[2](None, frozen=["running_mean", "running_var"])
    for useless in (x[:1, :1], x[:0], x * np.inf):
        layer.forward(useless)[2](None)
    assert_same(layer.parameters(), before)


def test_fit_learns_the_statistics_and_weight_decay_leaves_them(tmp_path):
    x = normal(256, 6, 2) * 3 + 10
    model = lf.Sequential(lf.BatchNorm(2), lf.GRU(2, 4, return_sequences=False, seed=0))
    optimizer = lf.SGD(model, lr=0.1, weight_decay=1.0)
    lf.fit(model, x, np.zeros((256, 4)), optimizer=optimizer, epochs=10, seed=0, progress=False)
    lf.save(model, tmp_path / "model")
    found = lf.load(tmp_path / "model").parameters()
    assert_close(
        [found["0.running_mean"], found["0.running_var"]], [np.full(2, 10), np.full(2, 9)], 0.1
    )
    assert abs(found["0.weight"]).max() < 0.1
    assert_close(model.stream().run(x[0])[-1], model(x[0])[0], 1e-6)


def test_layer_norm_takes_each_pixel_of_a_frame_alone():
    x, layer = normal(2, 3, 4, 5, 6), with_random_weights(lf.LayerNorm((4, 5, 6), dtype="float64"))
    flat = lf.LayerNorm(6, dtype="float64", parameters=layer.parameters())
    (y, _, backward), (expected, _, flat_backward) = layer.forward(x), flat.forward(x)
    assert_close([y, backward(x)], [expected, flat_backward(x)])
