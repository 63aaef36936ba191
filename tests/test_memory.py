"""Memory grows with length no faster than the documented amounts."""

import tracemalloc

import numpy as np
import pytest
from support import engine

import lstmfast as lf

BATCH, INPUT, HIDDEN = 2, 16, 32
FLOAT = 4


def peak_bytes(work):
    """The most that `work` holds at once."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def floats_per_unit_and_step(work, outputs=0):
    """How `work(x)` grows with length, apart from `outputs` floats for each unit and step."""
    # Both span at least two of the windows in which a stack runs.
    short, long = (np.ones((BATCH, time, INPUT), np.float32) for time in (9_000, 13_000))
    work(short)  # packs the weights, and plans the windows
    growth = peak_bytes(lambda: work(long)) - peak_bytes(lambda: work(short))
    return growth / (4_000 * BATCH * HIDDEN * FLOAT) - outputs


@pytest.mark.parametrize(
    ("kind", "options", "outputs"),
    [
        (lf.LSTM, {}, 1),
        (lf.LSTM, {"num_layers": 3}, 1),
        (lf.GRU, {"num_layers": 2, "reverse": True}, 1),
        (lf.LSTM, {"layer_norm": True, "peephole": "full"}, 1),
        (lf.LSTM, {"bidirectional": True}, 2),
        (lf.GRU, {"bidirectional": True, "num_layers": 3}, 4),  # and one layer's output
        (lf.LSTM, {"return_sequences": False}, 0),
        (lf.GRU, {"return_sequences": False, "num_layers": 3}, 0),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.parametrize("ragged", [False, True])
def test_inference_does_not_grow_with_length_beyond_its_output(
    kind, options, outputs, ragged, backend
):
    layer = kind(INPUT, HIDDEN, backend=backend, **options)

    def infer(x):
        layer(x, lengths=[x.shape[1] // 2, x.shape[1]] if ragged else None)

    # The slack allows an index or two for each step.
    assert -0.1 < floats_per_unit_and_step(infer, outputs) < 0.1


def test_training_a_plain_lstm_keeps_at_most_seven_floats_per_unit_and_step(backend):
    lstm = lf.LSTM(INPUT, HIDDEN, backend=backend)
    kept = floats_per_unit_and_step(lstm.forward) - INPUT / HIDDEN
    assert 2 < kept <= 7.1  # the output is one of the seven


def test_checkpointing_20000_steps_cuts_activation_memory_five_times(backend):
    lstm = lf.LSTM(INPUT, HIDDEN, backend=backend)
    x = np.ones((BATCH, 20_000, INPUT), np.float32)
    dy = np.ones((BATCH, 20_000, HIDDEN), np.float32)

    def activations(checkpoint):
        def train():
            y, _, backward = lstm.forward(x, checkpoint=checkpoint)
            return y, backward(dy)

        return peak_bytes(train) - dy.nbytes - x.nbytes  # y and dx are results

    assert activations(False) >= 5 * activations(True)


def test_a_dropped_backward_frees_what_it_kept():
    lstm, x = lf.LSTM(INPUT, HIDDEN), np.ones((BATCH, 500, INPUT), np.float32)

    def train(repeats):
        for _ in range(repeats):
            y, _, backward = lstm.forward(x)
            backward(y)

    # On one thread, since a change of load may bring another division with a scratch of its own.
    with engine(threads=1):
        train(1)
        assert peak_bytes(lambda: train(30)) < 1.5 * peak_bytes(lambda: train(3))


@pytest.mark.parametrize("pool", [lf.LastPool, lf.MeanPool, lf.MaxPool])
def test_pooled_inference_does_not_grow_with_length(pool):
    model = lf.Sequential(lf.LSTM(INPUT, HIDDEN), pool(), lf.Dense(HIDDEN, 2))
    assert floats_per_unit_and_step(model) < 0.1


def test_streams_give_back_a_large_workspace():
    model = lf.Sequential(lf.GRU(1, 4), lf.Dense(4, 20_000))
    streams, x = [model.stream() for _ in range(256)], np.ones((256, 1), np.float32)
    streams[0].step(x[0])  # packs the weights
    tracemalloc.start()
    try:
        lf.step_many(streams, x)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak > 20e6
    assert held < 1e6
