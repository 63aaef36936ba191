"""With `precision="mixed"`, training multiplies in int16 and stays near float32."""

import numpy as np
import pytest
from cases import CELLS, cell
from support import TEAMS, assert_same, engine, generator, problem, taking
from test_quantization import assert_near, normal

import lstmfast as lf

# NEON takes no product in int16, which is no faster there.
pytestmark = pytest.mark.skipif(lf.get_config()["isa"] == "neon", reason="it stays in float32")
ERROR = 1e-3


def trained(model, x, precision, **options):
    y, state, backward = model.forward(x, rng=0, precision=precision, **options)
    return y, state, backward(normal(*y.shape))


def assert_mixed_is_near(model, x, **options):
    with taking("mixed"):
        found = trained(model, x, "mixed", **options)
    with taking() as taken:
        assert_near(found, trained(model, x, None, **options), ERROR)
    assert "mixed" not in taken
    return found


@pytest.mark.parametrize("name", CELLS)
def test_every_cell_is_near_float32(name, each_isa):
    make = cell(name, 99, 91, 2, bidirectional=True)
    case = problem(make, 14, 12, dtype="float32", ragged=True, resets=True)
    layer = case.layer()
    with taking("mixed"):
        y, _, backward = layer.forward(case.x, None, case.lengths, precision="mixed")
        found = y, backward(dy := normal(*y.shape))
    y, _, backward = layer.forward(case.x, None, case.lengths)
    # A rounding may take a value across the corner of a ReLU or of a clip.
    assert_near(found, (y, backward(dy)), 3e-2)
    assert_near(found[0], y, ERROR)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 128), (65, 129), (33, 300), (1001, 67)])
@pytest.mark.parametrize("rows", [64, 131, 700])
def test_a_dense_layer_is_near_its_equations(each_isa, backend, inputs, outputs, rows):
    layer, x = lf.Dense(inputs, outputs, seed=0, backend=backend), normal(rows, inputs)
    weights, dy = layer.parameters(), normal(rows, outputs)
    with taking("mixed"):
        y, _, backward = layer.forward(x, precision="mixed")
        dx, _, grads = backward(dy)
    expected = x @ weights["weight"].T + weights["bias"], dy @ weights["weight"]
    assert_near([y, dx, grads], [*expected, {"weight": dy.T @ x, "bias": dy.sum(0)}], ERROR)


@pytest.mark.parametrize(("threads", "split"), TEAMS)
def test_threads_are_near_float32_and_repeat_themselves(threads, split):
    layer, x = lf.LSTM(70, 100, seed=0, recurrent_dropout=0.1), normal(9, 40, 70)
    with engine(None, threads, split):
        assert_same(assert_mixed_is_near(layer, x), trained(layer, x, "mixed"))


@pytest.mark.parametrize("options", [{}, {"checkpoint": 32}, {"truncate": 7}])
@pytest.mark.parametrize("batch", [1, 6])
def test_a_whole_model_is_near_float32(batch, options):
    model = lf.Sequential(
        lf.Embedding(30, 64, seed=0), lf.GRU(64, 128, seed=0), lf.Dense(128, 70, seed=0)
    )
    options = {"checkpoint": 80} if batch == 1 and "checkpoint" in options else options
    assert_mixed_is_near(model, generator().integers(30, size=(batch, 170)), **options)


def test_features_in_very_different_units_keep_their_digits():
    units = (10 ** generator().uniform(-6, 6, 80)).astype("f")
    weights = lf.LSTM(80, 64, seed=0).parameters()
    layer = lf.LSTM(80, 64, parameters=weights | {"weight_ih_l0": weights["weight_ih_l0"] / units})

    def in_common_units(precision):
        y, _, (dx, _, grads) = trained(layer, normal(8, 20, 80) * units, precision)
        return y, dx * units, grads["weight_ih_l0"] / units

    assert_near(in_common_units("mixed"), in_common_units(None), ERROR)


def test_one_very_large_row_costs_the_others_no_digits():
    weight, x = normal(128, 96), normal(70, 96)
    weight[5, ::2] *= 1e4
    layer = lf.Dense(96, 128, bias=False, parameters={"weight": weight})
    with taking("mixed"):
        assert_near(layer.forward(x, precision="mixed")[0][:, 6:], x @ weight[6:].T, ERROR)


@pytest.mark.parametrize("size", [1e-25, 1e-16, 1e16, 1e25])
def test_gradients_need_no_loss_scaling(size):
    layer, x, dy = lf.LSTM(64, 64, seed=0), normal(8, 20, 64), normal(8, 20, 64)
    found = layer.forward(x, precision="mixed")[2](dy * np.float32(size))[2]
    unscaled = {name: gradient / np.float32(size) for name, gradient in found.items()}
    assert_near(unscaled, layer.forward(x)[2](dy)[2], ERROR)


def test_a_gradient_that_has_faded_over_time_keeps_its_digits():
    layer, x = lf.LSTM(64, 64, seed=0, return_sequences=False), normal(4, 60, 64)
    found, exact = (trained(layer, x, precision)[2][0][:, 0] for precision in ("mixed", None))
    assert np.abs(exact).max() < 1e-4
    assert_near(found, exact, 5 * ERROR)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_the_gradients_and_stays_in_its_sequence(bad):
    layer, x = lf.LSTM(64, 64, seed=0), normal(8, 20, 64)
    x[3, 5, 7] = bad
    y, _, (_, _, grads) = trained(layer, x, "mixed")
    assert np.isfinite(y).all(axis=(1, 2)).tolist() == [row != 3 for row in range(8)]
    assert np.isnan(grads["weight_hh_l0"]).any()


@pytest.mark.parametrize(("units", "steps"), [(24, 100), (128, 3)])
def test_what_is_too_small_to_gain_stays_in_float32(units, steps):
    layer, x = lf.LSTM(units, units, seed=0), normal(8, steps, units)
    assert_same(trained(layer, x, "mixed"), trained(layer, x, None))


def test_fit_follows_float32_and_validates_in_it():
    x = normal(96, 10, 40)
    histories = []
    for precision in ("mixed", None):
        model = lf.Sequential(lf.GRU(40, 96, seed=0), lf.Dense(96, 40, seed=0))
        options = {"validation_split": 0.25, "epochs": 4, "seed": 0, "progress": False}
        with taking(*filter(None, [precision])):
            histories.append(lf.fit(model, x, x.cumsum(1), precision=precision, **options))
        assert histories[-1]["val_loss"][-1] == lf.evaluate(model, x[72:], x[72:].cumsum(1))
    assert histories[0]["loss"] == pytest.approx(histories[1]["loss"], rel=1e-3)


def test_other_precisions_and_float64_are_refused():
    x = normal(2, 3, 4)
    with pytest.raises(ValueError, match=r"precision must be.*'bfloat16'"):
        lf.GRU(4, 4).forward(x, precision="bfloat16")
    with pytest.raises(ValueError, match="precision must be None for a float64 model"):
        lf.fit(lf.GRU(4, 4, dtype="float64"), x, x, precision="mixed")
