"""The plots show the model's own numbers, and the experiments that use them run."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import lstmfast as lf
from lstmfast import plots
from lstmfast.estimators import Attribution

pyplot = pytest.importorskip("matplotlib.pyplot")
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(autouse=True)
def without_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def sequences(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def maps(figure):
    images = [image for axes in figure.axes for image in axes.images]
    return {image.axes.get_title("left")[-1]: image.get_array().T for image in images}


@pytest.mark.parametrize("kind", [lf.LSTM, lf.GRU, lf.RNN])
def test_the_maps_are_the_trace_of_the_chosen_direction(kind):
    layer, x = kind(3, 4, 2, bidirectional=True, seed=0), sequences(7, 3)
    trace = layer.trace(x)
    np.testing.assert_equal(maps(plots.gates(layer, x, index=1)), {k: trace[k][1] for k in trace})


def test_the_maps_of_a_model_are_of_its_last_recurrent_layer():
    layers = lf.Embedding(9, 3), lf.LSTM(3, 4), lf.GRU(4, 5)
    model, tokens = lf.Sequential(*layers, lf.MeanPool(), lf.Dense(5, 2)), [1, 8, 0, 3]
    expected = lf.Sequential(*layers)(tokens)[0]
    np.testing.assert_allclose(maps(plots.gates(model, tokens))["h"], expected, atol=1e-6)


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_linear_recurrence_loses_its_weight_at_each_step(batch_first, pools):
    weights = {"weight_ih_l0": 3 * np.eye(2), "weight_hh_l0": 0.5 * np.eye(2)}
    layer = lf.RNN(
        2, 2, nonlinearity="linear", bias=False, batch_first=batch_first,
        return_sequences=not pools, parameters=weights,
    )  # fmt: skip
    x = sequences(4, 100, 2)
    expected = 3 * 0.5 ** np.arange(100)
    for given in (x if batch_first else x.swapaxes(0, 1), x[0]):
        np.testing.assert_allclose(plots.gradient_sizes(layer, given), expected, rtol=1e-5)


def test_the_gradient_of_tokens_is_that_of_their_embeddings():
    embedding, layer, tokens = lf.Embedding(9, 3), lf.GRU(3, 4), [[1, 8, 0, 3]]
    np.testing.assert_array_equal(
        plots.gradient_sizes(lf.Sequential(embedding, layer), tokens),
        plots.gradient_sizes(layer, embedding(tokens)[0]),
    )


def test_each_model_gets_a_line_that_ends_where_its_gradient_vanishes():
    models, x = {"a": lf.RNN(3, 8, seed=0), "b": lf.LSTM(3, 8, forget_bias=5)}, sequences(500, 3)
    a, b = plots.gradients(models, x).axes[0].lines
    assert (a.get_label(), b.get_label()) == ("a", "b") and np.isnan(a.get_ydata()[-1])
    np.testing.assert_array_equal(b.get_ydata(), plots.gradient_sizes(models["b"], x))


def test_a_history_has_training_and_validation_in_one_panel():
    x = sequences(8, 5, 2)
    history = lf.fit(lf.GRU(2, 2), x, x, epochs=3, validation_data=(x, -x), progress=False)
    loss, lr = plots.history(history).axes
    assert [list(line.get_ydata()) for line in loss.lines] == [history["loss"], history["val_loss"]]
    assert list(lr.lines[0].get_xdata()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.gates(lf.GRU(3, 4), np.ones((2, 5, 3))), r"one sequence.*\(2, 5, 3\)"),
        (lambda: plots.gates(lf.GRU(3, 4), np.ones((5, 3)), index=1), "index must be at most 0"),
        (lambda: plots.gates(lf.Dense(3, 4), np.ones((5, 3))), "must have a recurrent layer"),
        (lambda: plots.gates({}, np.ones((5, 3))), "model must be an lstmfast layer, got dict"),
        (
            lambda: plots.gradients(lf.GRU(1, 4), [[[1]], [[1], [2]]]),
            "x must hold sequences of one",
        ),
        (lambda: plots.gradients(lf.GRU(1, 4), np.ones((2, 0, 1))), "x must have at least one"),
        (lambda: plots.gradients(lf.Dense(1, 4), np.ones((2, 1))), "must look along time"),
        (lambda: plots.gradients({}, np.ones((2, 1))), "at least one model"),
        (lambda: plots.history([1.0]), "record must map names"),
        (lambda: plots.history({"loss": []}), "at least one epoch"),
        (lambda: plots.history({"loss": 1.0}), r"record\['loss'\] must have shape"),
    ],
)
def test_bad_input_is_named_and_opens_no_figure(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        plots.history({"loss": [1.0]})


@pytest.mark.parametrize("name", ["adding_problem", "forget_bias", "peephole_timing"])
def test_an_experiment_runs_and_draws(name, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", os.fspath(tmp_path)])
    runpy.run_path(os.fspath(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert pyplot.imread(tmp_path / f"{name}.png").std() > 0
    assert len(capsys.readouterr().out.splitlines()) >= 5


@pytest.mark.parametrize("plot", [plots.gates, plots.gradients])
def test_masked_steps_are_not_drawn_as_if_they_were_read(plot):
    model = lf.Sequential(lf.Masking(), lf.GRU(2, 3))
    assert plot(model, [[0, 1], [2, 0]]).axes
    with pytest.raises(ValueError, match="no step that Masking"):
        plot(model, [[0, 1], [0, 0]])


def test_a_convolutional_layers_gates_have_a_row_for_each_pixel_and_channel():
    layer, x = lf.ConvLSTM((2, 3, 1), 2), sequences(5, 2, 3, 1)
    shown = plots.gates(layer, x).axes[0].images[0].get_array()
    np.testing.assert_array_equal(shown.T, layer.trace(x)["i"].reshape(5, 12))


def test_an_attribution_shows_the_channels_that_matter_most():
    values = np.array([[0.1, -3.0, 0.2, 1.0], [0.0, 1.0, 0.1, 1.0]])
    explained = Attribution(values, ["first", "$next"], [*"abcd"], "up", 0.9, 0.5, 0)
    heat, by_channel, by_step, _ = plots.attribution(explained, most=3).axes
    assert [label.get_text() for label in heat.get_yticklabels()] == ["b", "d", "2 others"]
    assert [label.get_text() for label in by_step.get_xticklabels()] == ["first", "$next"]
    np.testing.assert_allclose(heat.images[0].get_array(), [[-3, 1], [1, 1], [0.3, 0.1]])
    np.testing.assert_allclose([bar.get_width() for bar in by_channel.patches], [-2, 2, 0.4])
    with pytest.raises(TypeError, match="one item"):
        plots.attribution([explained])
