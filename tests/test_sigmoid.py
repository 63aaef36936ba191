"""The sigmoid keeps its digits in both tails, wherever it is used."""

import numpy as np
import pytest
from cases import recurrent
from scipy.special import expit
from support import TOLERANCE, assert_close, problem

import lstmfast as lf

RELATIVE = {"float32": 1e-5, "float64": 1e-13}
SIGMOIDS = {"activation": "sigmoid"}
GATED_CELLS = [
    ("LSTM", "ifgo", {}),
    ("LSTM", "igo", {"forget_gate": "coupled"}),
    ("LSTM", "igo", {"forget_gate": False}),
    ("LSTM", "ifgo", {"gate_clip": 25.0, "cell_clip": 9.0}),
    ("LSTM", "ifgo", SIGMOIDS | {"peephole": "diagonal"}),
    ("GRU", "rzn", {}),
    ("GRU", "rzn", {"reset_after": False}),
    ("GRU", "rzn", SIGMOIDS | {"gate_clip": 25.0}),
    ("RNN", "h", {"nonlinearity": "sigmoid"}),
]
EACH_SIGMOID = [
    pytest.param(name, gates.index(gate), len(gates), options, id=f"{name}-{gate}-{options}")
    for name, gates, options in GATED_CELLS
    for gate in gates
    if gate not in "gn" or "activation" in options
]


def logits(dtype):
    """From where the sigmoid underflows to where its complement does."""
    end = -np.log(np.finfo(dtype).tiny) - 1e-3
    return np.linspace(-end, end, 20001).astype(dtype)


def assert_relative(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=RELATIVE[actual.dtype.name], atol=0)


def value_and_slope(x):
    y, _, backward = lf.Activation("sigmoid").forward(x)
    return y, backward(np.ones_like(y))[0]


def test_the_value_and_the_slope_are_accurate_down_to_underflow(dtype, each_isa):
    x = logits(dtype)
    y, slope = value_and_slope(x)
    x = x.astype(float)
    assert_relative(y, expit(x))
    assert_relative(slope, expit(x) * expit(-x))


def test_the_limits_are_exact_and_nan_is_kept(dtype, each_isa):
    y, slope = value_and_slope(np.array([-np.inf, -1e30, -800, 0, 800, np.inf, np.nan], dtype))
    np.testing.assert_array_equal(y, [0, 0, 0, 0.5, 1, 1, np.nan])
    np.testing.assert_array_equal(slope, [0, 0, 0, 0.25, 0, 0, np.nan])


def test_it_never_falls_from_one_float_to_the_next(dtype, each_isa):
    """Around where the range is reduced anew, and where floats are closest for their size."""
    centres = np.r_[np.log(2) * np.arange(0.5, 30), 2.0 ** np.arange(-8, 5)].astype(dtype)
    bits = centres.view(f"i{centres.itemsize}")[:, None] + np.arange(-8000, 2000, dtype=np.int16)
    x = np.sort(np.r_[bits.view(dtype).ravel(), -bits.view(dtype).ravel(), logits(dtype)])
    assert (np.diff(lf.Activation("sigmoid")(x[:, None])[0][:, 0]) >= 0).all()


@pytest.mark.parametrize("target", [0, 1])
def test_the_logistic_loss_has_an_accurate_gradient_when_nearly_right(target, dtype, each_isa):
    for x in logits(dtype)[::250]:
        loss, gradient = lf.losses.binary_cross_entropy(np.array([x]), [target])
        wrongness = float(x) * (1 - 2 * target)
        assert_relative(gradient, expit(wrongness) * (1 - 2 * target))
        assert loss == pytest.approx(np.logaddexp(0, wrongness), rel=1e-5, abs=1e-37)


@pytest.mark.parametrize("bias", [-20, 20])
@pytest.mark.parametrize(("name", "gate", "gates", "options"), EACH_SIGMOID)
def test_a_nearly_shut_or_open_gate_gives_accurate_results(name, gate, gates, options, bias):
    case = problem(recurrent(name, 3, 5, **options), 4, 1, dtype="float32")
    case.weights["bias_l0"].reshape(gates, -1)[gate] = bias
    results = case.train(case.layer()), case.expected()
    for result in results:
        # Each gate's gradient is measured against its own size, however small.
        result["by_gate"] = dict(enumerate(result["grads"]["bias_l0"].reshape(gates, -1)))
    assert_close(*results, TOLERANCE["float32"])


@pytest.mark.parametrize("clip", [None, 30.0])
def test_a_trace_has_both_tails_and_zeros_as_padding(clip, dtype):
    x = logits(dtype)[::100]
    weights = {"weight_ih_l0": np.ones((3, 1)), "weight_hh_l0": np.zeros((3, 1))}
    layer = lf.LSTM(
        1, 1, forget_gate="coupled", bias=False, gate_clip=clip, dtype=dtype, parameters=weights
    )
    trace = layer.trace(np.tile(x[:, None], (2, 1, 1)), lengths=[len(x), 1])
    x = x.astype(float).clip(-(clip or np.inf), clip)
    for name, sign in (("i", 1), ("f", -1), ("o", 1)):
        assert_relative(trace[name][0, 0, :, 0], expit(sign * x))
        assert not trace[name][0, 1, 1:].any()


def test_the_input_is_left_as_it_was():
    x = logits("float32")[:64].reshape(2, 2, 16)
    before = x.copy()
    layer = lf.Activation("sigmoid")
    layer(x), layer.forward(x)
    np.testing.assert_array_equal(x, before)
