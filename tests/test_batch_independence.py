"""On the packed backend, a row's result is bitwise the same in any batch."""

import numpy as np
import pytest
from support import assert_close, assert_same, generator

import lstmfast as lf

pytestmark = pytest.mark.usefixtures("integers_at_any_size")

WIDTH, PACKED = 40, {"backend": "packed", "seed": 0}
QUERY = {"query": np.linspace(-1, 1, WIDTH)}
ENDINGS = {
    "mean": lambda: [lf.MeanPool()],
    "mean of one feature": lambda: [lf.Dense(WIDTH, 1, **PACKED), lf.MeanPool()],
    "max": lambda: [lf.MaxPool()],
    "last": lambda: [lf.LastPool()],
    "attention": lambda: [lf.AttentionPool(WIDTH, parameters=QUERY)],
    "joined": lambda: [lf.JoinedPool(WIDTH)],
    "softmax": lambda: [lf.Dense(WIDTH, 7, **PACKED), lf.Softmax()],
    "reverse": lambda: [lf.RNN(WIDTH, 5, reverse=True, **PACKED), lf.MeanPool()],
    "merge": lambda: [lf.Flip(), lf.Merge(WIDTH // 2), lf.Activation("tanh"), lf.MeanPool()],
}
BEGINNINGS = {
    "features": lambda: [],
    "masked": lambda: [lf.Masking()],
    "tokens": lambda: [lf.Embedding(200, 3, seed=0)],
}


def assert_rows_agree(model, x, lengths):
    together = model(x, lengths=lengths)[0]
    for row in range(6):
        end = x.shape[1] if lengths is None else lengths[row]
        alone = model(x[row : row + 1, :end])[0][0]
        assert_same(together[row] if model.pools else together[row, :end], alone, f"row {row}")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("beginning", BEGINNINGS)
@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_row_does_not_depend_on_its_batch(beginning, ending, precision):
    # This batch runs in several windows of time, and a row alone in one.
    rng, size, steps = generator(ending), 70, 300
    model = lf.Sequential(*BEGINNINGS[beginning](), lf.RNN(3, WIDTH, **PACKED), *ENDINGS[ending]())
    model = lf.quantize(model, precision) if precision else model
    x = rng.standard_normal((size, steps, 3), np.float32)
    x[::2, ::7] = 0
    x = rng.integers(200, size=(size, steps)) if model.takes_tokens else x
    assert_rows_agree(model, x, None)
    assert_rows_agree(model, x, np.resize([300, 1, 93, 128, 129, 257], size))


def test_frames_do_not_depend_on_their_batch():
    body = lf.ConvLSTM((4, 4, 1), 8, **PACKED), lf.Conv2D((4, 4, 8), 3, **PACKED)
    model = lf.Sequential(*body, lf.SpatialPool((4, 4, 3)), lf.MeanPool())
    assert_rows_agree(model, generator().standard_normal((40, 70, 4, 4, 1), np.float32), None)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_mean_in_windows_is_the_mean_of_the_whole(dtype, batch_first, each_isa):
    body = lf.RNN(3, WIDTH, dtype=dtype, batch_first=batch_first, **PACKED)
    x, lengths = generator().standard_normal((70, 300, 3)), np.resize([300, 0, 128, 200], 70)
    x = x if batch_first else x.swapaxes(0, 1)
    steps, mean = body(x, lengths=lengths)[0], lf.MeanPool(batch_first=batch_first)
    pooled = lf.Sequential(body, mean)(x, lengths=lengths)[0]
    assert_same(pooled, mean(steps, lengths=lengths)[0])
    expected = steps.sum(int(batch_first), np.float64) / np.maximum(lengths, 1)[:, None]
    assert_close(pooled, expected.astype(dtype), 1e-5)
