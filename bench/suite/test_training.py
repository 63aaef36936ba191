"""The rest of a training step: losses and optimisers."""

import numpy as np
import pytest

import lstmfast as lf

OPTIMIZERS = {
    "sgd": lambda model: lf.SGD(model, lr=1e-4),
    "sgd-momentum": lambda model: lf.SGD(model, lr=1e-4, momentum=0.9),
    "adam": lambda model: lf.Adam(model, lr=1e-4),
    "adam-clipped": lambda model: lf.Adam(model, lr=1e-4, clip_norm=1.0),
}


@pytest.mark.benchmark(group="losses")
@pytest.mark.parametrize("classes", [65, 2000])
def test_cross_entropy(benchmark, threads, classes):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((32, 64, classes), np.float32)
    loss, gradient = benchmark(
        lf.losses.cross_entropy, logits, rng.integers(classes, size=(32, 64))
    )
    assert loss > 0 and gradient.shape == logits.shape


@pytest.mark.benchmark(group="losses")
@pytest.mark.parametrize("name", ["mse", "mae", "huber", "binary_cross_entropy"])
def test_elementwise_loss(benchmark, threads, name):
    outputs, targets = np.random.default_rng(0).random((2, 32, 64, 65), np.float32)
    loss, gradient = benchmark(getattr(lf.losses, name), outputs, targets)
    assert loss > 0 and gradient.shape == outputs.shape


@pytest.mark.benchmark(group="optimisers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_step(benchmark, threads, name):
    model = lf.LSTM(64, 128, 2, seed=0)
    before = model.parameters()
    y, _, backward = model.forward(np.random.default_rng(0).standard_normal((4, 8, 64)))
    benchmark(OPTIMIZERS[name](model).step, backward(y)[2])
    assert not np.array_equal(model.parameters()["weight_hh_l0"], before["weight_hh_l0"])
