"""Arrays of more than 2³¹ elements. Zeros that are only read take no memory."""

import numpy as np
import pytest
from support import TOLERANCE, assert_close, assert_same, generator

import lstmfast as lf
from lstmfast.storage import write_file

pytestmark = pytest.mark.huge

WIDTH = 1024
ROWS = 2**31 // WIDTH + 64
CLOSE = TOLERANCE["float32"]
TAIL = generator("huge").standard_normal((8, WIDTH), dtype=np.float32)


def zeros_then_tail():
    """(ROWS, WIDTH), whose only values lie past element 2³¹."""
    array = np.zeros((ROWS, WIDTH), np.float32)
    array[-len(TAIL) :] = TAIL
    return array


def holding(make, **arrays):
    """A layer that has these very arrays, where a copy would double the memory."""
    layer = make({k: np.broadcast_to(v[:1], v.shape) for k, v in arrays.items()})
    layer._adopt(arrays)
    return layer


@pytest.mark.parametrize("batch", [1, 64])
def test_a_recurrent_layer_reads_to_the_end_of_its_input(batch, backend):
    layer = lf.RNN(WIDTH, 4, bias=False, backend=backend, seed=0)
    y, h = layer(zeros_then_tail().reshape(batch, -1, WIDTH))
    assert_close((y[-1, -8:], h[:, -1]), layer(TAIL), CLOSE)
    assert not y.reshape(ROWS, -1)[:-8].any()


def test_an_output_is_written_to_its_end(backend):
    layer = lf.Dense(1, WIDTH, backend=backend, seed=0)
    x = np.arange(ROWS, dtype=np.float32)[:, None]
    y = layer(x)[0]
    assert_close(y[::-4099], layer(x[::-4099])[0], CLOSE)


def test_a_tape_is_read_back_from_its_end(backend):
    layer = lf.RNN(WIDTH, 4, bias=False, backend=backend, seed=0)

    def gradients(x):
        y, _, backward = layer.forward(x)
        return backward(y, input_grad=False)[2]

    assert_close(gradients(zeros_then_tail()), gradients(TAIL), CLOSE)


def test_an_embedding_has_its_last_rows():
    layer = holding(lambda p: lf.Embedding(ROWS, WIDTH, parameters=p), weight=zeros_then_tail())
    assert_same(layer(np.arange(ROWS - 8, ROWS))[0], TAIL)
    assert_same(layer.stream().step(ROWS - 1), TAIL[-1])
    gradient = layer.forward([ROWS - 1])[2](TAIL[:1])[2]["weight"]
    assert_same(gradient[-1], TAIL[0])


def test_a_matrix_is_multiplied_to_its_end(backend):
    layer = holding(
        lambda p: lf.Dense(WIDTH, ROWS, bias=False, backend=backend, parameters=p),
        weight=zeros_then_tail(),
    )
    y = layer(TAIL[:2])[0]
    assert_close(y[:, -8:], TAIL[:2] @ TAIL.T, CLOSE)
    assert not y[:, :-8].any()


def test_rows_further_apart_than_32_bits_reach():
    x = zeros_then_tail()[:: ROWS - 1][None]
    for layer in (lf.LSTM(WIDTH, 4), lf.Softmax(), lf.AttentionPool(WIDTH), lf.Flip()):
        assert_same(layer(x), layer(x.copy()))
        assert_same(layer(x[:, ::-1].swapaxes(0, 1)), layer(x[:, ::-1].swapaxes(0, 1).copy()))


def test_pooling_sees_the_last_steps():
    x = zeros_then_tail()
    assert_close(lf.MeanPool()(x)[0], TAIL.sum(0) / ROWS, CLOSE)
    assert_same(lf.MaxPool()(x)[0], TAIL.max(0).clip(0))
    assert_same(lf.LastPool()(x)[0], TAIL[-1])


def test_a_mean_over_more_steps_than_32_bits_count():
    x = np.broadcast_to(TAIL[0, :2], (2**32 + 1000, 2))
    assert_close(lf.MeanPool()(x)[0], TAIL[0, :2], CLOSE)


def test_dropout_reaches_the_end():
    y = lf.Dropout(0.5).forward(np.broadcast_to(TAIL[0], (ROWS, WIDTH)), rng=0)[0][-64:]
    assert 0.45 < (y == 0).mean() < 0.55
    assert_same(y, np.where(y == 0, 0, 2 * TAIL[0]))


def test_a_loss_counts_the_last_rows():
    loss, gradient = lf.losses.cross_entropy(zeros_then_tail(), np.zeros(ROWS, int))
    own_loss, own_gradient = lf.losses.cross_entropy(TAIL, np.zeros(8, int))
    assert loss == pytest.approx((8 * own_loss + (ROWS - 8) * np.log(WIDTH)) / ROWS, 1e-6)
    assert_close(gradient[-8:] * ROWS, own_gradient * 8, CLOSE)


def test_ctc_reads_the_last_sequence():
    logits, lengths = zeros_then_tail().reshape(-1, 8, WIDTH), np.zeros(ROWS // 8, int)
    lengths[-1] = 8
    targets = np.broadcast_to([3, 5], (len(logits), 2))
    gradient = lf.losses.ctc(logits, targets, lengths, lengths // 4)[1]
    assert_close(gradient[-1] * len(logits), lf.losses.ctc(TAIL[None], [[3, 5]])[1][0], CLOSE)


def test_attention_refuses_more_steps_than_its_kernel_counts():
    with pytest.raises(ValueError, match="at most 1073741824 steps"):
        lf.AttentionPool(2)(np.broadcast_to(TAIL[0, :2], (2**30 + 1, 2)))


def test_what_a_file_could_not_hold_is_refused_before_it_is_written(tmp_path):
    table = zeros_then_tail()[: ROWS // 4]
    layer = holding(lambda p: lf.Embedding(*table.shape, parameters=p), weight=table)
    with pytest.raises(ValueError, match="under 2 GiB"):
        lf.to_onnx(layer, tmp_path / "model")
    with pytest.raises(ValueError, match="description must be at most 100000000 bytes"):
        write_file(tmp_path / "model", "model", "a" * 10**8, {})
    assert not list(tmp_path.iterdir())
