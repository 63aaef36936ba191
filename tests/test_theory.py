"""What the theory of gated cells says holds in the kernels."""

import numpy as np
import pytest
from support import TOLERANCE, assert_close, assert_same, generator

import lstmfast as lf


def weight_count(layer):
    return sum(weight.size for weight in layer.parameters().values())


def test_a_gru_has_three_quarters_of_an_lstm_s_weights():
    lstm = weight_count(lf.LSTM(10, 32))
    assert lstm == 4 * 32 * (32 + 10 + 1)
    assert weight_count(lf.GRU(10, 32, reset_after=False)) == lstm * 3 / 4
    assert weight_count(lf.GRU(10, 32)) == lstm * 3 / 4 + 32
    assert weight_count(lf.LSTM(10, 32, forget_gate="coupled")) == lstm * 3 / 4


def cell_gradient(lstm, x, c, dc):
    """The final cell state, and what a gradient `dc` on it gives the initial one."""
    y, (h, final), backward = lstm.forward(x, (np.zeros_like(c), c))
    return final, backward(np.zeros_like(y), (np.zeros_like(h), dc))[1][1]


@pytest.mark.parametrize("forget_gate", [True, False, "coupled"])
def test_a_closed_cell_keeps_its_state_and_gradient_for_1000_steps(forget_gate, backend, dtype):
    lstm = lf.LSTM(3, 9, forget_gate=forget_gate, dtype=dtype, backend=backend, seed=0)
    bias = np.zeros_like(lstm.parameters()["bias_l0"]).reshape(-1, 9)
    bias[0] = -100
    if forget_gate is True:
        bias[1] = 100
    lstm.load_parameters({**lstm.parameters(), "bias_l0": bias.ravel()})
    rng = generator("carousel")
    c, dc = rng.standard_normal((2, 1, 2, 9)).astype(dtype)
    assert_same(cell_gradient(lstm, rng.standard_normal((2, 1000, 3)), c, dc), (c, dc))


def test_the_gradient_along_the_cell_path_is_the_product_of_the_forget_gates(backend, dtype):
    # Without recurrent weights the gates follow the input alone, so they are held fixed.
    lstm = lf.LSTM(3, 9, forget_bias=3.0, dtype=dtype, backend=backend, seed=0)
    lstm.load_parameters({**lstm.parameters(), "weight_hh_l0": np.zeros((36, 9))})
    x, ones = generator("product").standard_normal((2, 50, 3)), np.ones((1, 2, 9))
    product = lstm.trace(x)["f"].prod(axis=2, dtype=np.float64)
    assert_close(cell_gradient(lstm, x, ones, ones)[1], product, TOLERANCE[dtype])


def test_a_plain_rnn_s_gradient_shrinks_with_the_power_of_its_recurrent_weight():
    rnn = lf.RNN(1, 4, bias=False, dtype="float64")
    rnn.load_parameters({"weight_ih_l0": np.zeros((4, 1)), "weight_hh_l0": 0.9 * np.eye(4)})
    y, h, backward = rnn.forward(np.zeros((1, 200, 1)))
    assert_close(backward(np.zeros_like(y), np.ones_like(h))[1], np.full(h.shape, 0.9**200))


def test_gates_stay_within_their_ranges(backend, dtype):
    x = np.geomspace(1e-3, 1e4, 2000).reshape(-1, 1, 1) * [[1], [-1]]
    traced = lf.LSTM(1, 16, dtype=dtype, backend=backend, seed=0).trace(x)
    for gate in "ifo":
        assert 0 <= traced[gate].min() < 1e-30
        assert traced[gate].max() == 1
    assert (traced["g"].min(), traced["g"].max()) == (-1, 1)


@pytest.mark.parametrize("backend", ["packed", "blas"])
def test_float32_gradients_do_not_drift_over_a_million_steps(backend):
    x = np.random.default_rng(0).random((1, 1_000_000, 2), np.float32)
    single = lf.LSTM(2, 2, peephole="diagonal", backend=backend, seed=0)
    double = lf.LSTM(2, 2, peephole="diagonal", dtype="float64", parameters=single.parameters())
    found, expected = (layer.forward(x)[2](x)[2] for layer in (single, double))
    for name, gradient in expected.items():
        assert np.abs(found[name] - gradient).max() < 2e-5 * np.abs(gradient).max()
