"""Which matrices `quantize` rounds, and how far, in layers and in imported graphs."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_same, generator
from test_many_streams import Traced, dense, filter_bank, suppressor
from test_quantization import ERROR, assert_near, normal

import lstmfast as lf
from lstmfast.cells.levels import restored, rounded
from lstmfast.graph import moves
from lstmfast.graph.primitives import apply, product
from lstmfast.graph.tracing import Declared
from lstmfast.layers import ImportedGraph

each_precision = pytest.mark.parametrize("precision", ERROR)


def graph_of(trace, shape, **parameters):
    return ImportedGraph(Traced(trace, {"x": shape}, ["y"]), parameters=parameters)


def matrix(*shape):
    return normal(*shape) / shape[0] ** 0.5


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lf.LSTM(32, 32), ["float32", "float32"]),
        (lf.LSTM(8, 48), ["float32", "int16"]),
        (lf.GRU(64, 64), ["int8", "int8"]),
        (lf.Dense(2000, 32), ["float32"]),
        (lf.Dense(2000, 64), ["int16"]),
    ],
    ids=repr,
)
def test_a_matrix_too_small_to_gain_keeps_more_digits(layer, expected, tmp_path):
    lf.save(lf.quantize(layer, "int8"), tmp_path / "model")
    again = lf.load(tmp_path / "model")
    assert (again.quantized, list(again.precisions.values())) == ("int8", expected)


@each_precision
@pytest.mark.parametrize("inputs", [16, 17, 48, 130, 1100])
def test_restored_weights_round_to_the_same_levels(inputs, precision):
    weight = normal(300, inputs) * 10 ** generator().uniform(-3, 3, inputs).astype("f")
    first = rounded("w", weight, precision)
    again = restored(*first.values())
    assert_near(again / weight.std(0), weight / weight.std(0), ERROR[precision])
    if precision == "int8":
        assert (rounded("w", again, precision)["w"] == first["w"]).mean() > 0.95


@each_precision
@pytest.mark.parametrize("large", [np.s_[7], np.s_[:10], np.s_[7, 3]], ids=str)
def test_large_weights_leave_the_other_outputs_their_digits(large, precision):
    weight, x = matrix(200, 150), normal(20, 150)
    weight[large] *= 1e4
    # One large weight is that of a feature in small units.
    if isinstance(large, tuple):
        weight[np.arange(200) != 7, 3], x[:, 3] = 0, x[:, 3] / 1e4
    layer = lf.Dense(150, 200, bias=False, parameters={"weight": weight})
    y, exact = lf.quantize(layer, precision)(x)[0], layer(x)[0]
    assert (
        np.linalg.norm(y - exact, axis=0) < ERROR[precision] * np.linalg.norm(exact, axis=0)
    ).all()


def convolution(weights, x):
    """Over (1, channels, time), with a scale for each channel folded into the taps."""
    taps = apply("multiply", weights["taps"], weights["scale"])
    patches = moves.transpose(moves.windows(x, 2, 3, 1, 1), [2, 0, 1, 3])
    y = product(patches, moves.reshape(moves.move_axis(taps, 0, -1), (1, 50, 3, 140)))
    return {"y": dense(apply("tanh", y), weights["head"])}


def convolutional():
    parameters = {"taps": normal(140, 50, 3) / 12, "head": matrix(140, 130)}
    return graph_of(convolution, (1, 50, None), scale=1 + normal(140, 1, 1) / 9, **parameters)


@each_precision
def test_convolutions_and_products_are_taken_in_integers(precision, each_isa):
    graph, x = convolutional(), normal(1, 50, 21)
    small = lf.quantize(graph, precision)
    assert small.precisions == {"scale": "float32", "taps": precision, "head": precision}
    assert str(small.plan(x)).count(f"in {precision}") == 2
    assert_near(small(x)[0], graph(x)[0], ERROR[precision])


@each_precision
def test_a_quantized_graph_streams_together_and_alone(precision):
    graph, X = suppressor(1, 128, 128), normal(4, 40, 1, 128)
    small = lf.quantize(graph, precision)
    assert set(small.precisions.values()) == {precision}
    assert f"weight_hh in {precision}" in str(small.plan())
    streams = [small.stream() for _ in X[0]]
    Y = np.stack([lf.step_many(streams, x) for x in X])
    assert_same(small.stream().run(X[:, 39]), Y[:, 39])
    assert_near(Y[:, 39], graph.stream().run(X[:, 39]), ERROR[precision])


@pytest.mark.parametrize(("precision", "share"), [("int16", 0.53), ("int8", 0.3)])
def test_a_graphs_weights_shrink_and_come_back(precision, share):
    graph, x = suppressor(1, 128, 128), normal(1, 128)
    small = lf.quantize(graph, precision)
    sizes = [sum(array.nbytes for array in own.parameters().values()) for own in (small, graph)]
    assert sizes[0] < share * sizes[1]
    assert_same(copy.deepcopy(small)(x), small(x))
    assert_same(lf.quantize(small, precision)(x), small(x))

    newer = {name: -array for name, array in graph.parameters().items()}
    graph.load_parameters(newer)
    small.load_parameters(newer)
    assert_near(small(x)[0], graph(x)[0], ERROR[precision])
    with pytest.raises(ValueError, match="taps must have shape"):
        small.load_parameters(newer | {"taps": newer["taps"].T})
    with pytest.raises(ValueError, match="cannot be trained"):
        lf.Adam(small)


def mel_bank(bins=256, bands=64):
    centres = np.linspace(0, bins, bands + 2)
    return np.maximum(1 - np.abs(np.arange(bins)[:, None] - centres[1:-1]) / centres[1], 0)


def spectrum_then(function):
    def trace(weights, x):
        power = apply("power", dense(x, weights["basis"]), 2)
        return {"y": dense(apply(function, apply("add", power, 1e-6)), weights["head"])}

    return graph_of(trace, (5, 128), basis=filter_bank("windowed"), head=matrix(130, 130))


def test_a_fourier_basis_stays_in_int16_and_before_a_logarithm_in_floats():
    assert lf.quantize(spectrum_then("sqrt"), "int8").precisions == {
        "basis": "int16",
        "head": "int8",
    }
    assert lf.quantize(spectrum_then("log"), "int16").precisions["basis"] == "float32"


@pytest.mark.parametrize(
    "compress",
    [
        lambda power: apply("power", power, 0.15),
        lambda power: apply("sqrt", apply("add", apply("sqrt", power), 1e-9)),
        lambda power: apply("log1p", apply("multiply", power, 1e6)),
    ],
    ids=["power law", "root of magnitudes", "log1p"],
)
def test_int16_keeps_the_quiet_bands_of_a_compressed_spectrum(compress):
    def trace(weights, x):
        spectrum = dense(x, weights["basis"])
        return {"y": compress(apply("multiply", spectrum, spectrum))}

    graph = graph_of(trace, (5, 128), basis=filter_bank("windowed"))
    # With an offset, as cheap microphones have. Samples of noise do not show the harm.
    x = 0.2 + 1e-4 * normal(5, 128)
    small = lf.quantize(graph, "int16", samples=normal(5, 128))
    assert small.precisions == {"basis": "float32"}
    assert_near(small(x)[0], graph(x)[0], ERROR["int16"])


def test_banks_of_filters_are_spared_in_layers_too(tmp_path):
    model = lf.Sequential(
        lf.Dense(128, 130, bias=False, parameters={"weight": filter_bank("Fourier").T}),
        lf.Dense(130, 256, seed=0),
        lf.Dense(256, 64, bias=False, parameters={"weight": mel_bank().T}),
    )
    small, x = lf.quantize(model, "int8"), normal(3, 128)
    lf.save(small, tmp_path / "model")
    for again in (small, lf.load(tmp_path / "model"), pickle.loads(pickle.dumps(small))):
        assert list(again.precisions.values()) == ["int16", "int8", "float32"]
        assert_same(again(x), small(x))


def cancelling(offset):
    """The first matrix ignores what all its inputs share, which still uses up their levels."""
    first = matrix(128, 128)
    weights = {"first": first - first.mean(0), "second": matrix(128, 130)}
    return weights, normal(6, 2, 128) + np.float32(offset)


def two_products(weights, x):
    return {"y": dense(apply("tanh", dense(x, weights["first"])), weights["second"])}


@pytest.mark.parametrize(("offset", "first"), [(0, "int8"), (20, "int16"), (2000, "float32")])
def test_samples_show_which_matrix_cannot_bear_it(offset, first):
    weights, X = cancelling(offset)
    graph = graph_of(two_products, (2, 128), **weights)
    for samples in (X, list(X), {"x": X}, X[0]):
        small = lf.quantize(graph, "int8", samples)
        assert small.precisions == {"first": first, "second": "int8"}
    assert_near(small(X[5])[0], graph(X[5])[0], ERROR["int8"])

    layers = [
        lf.Dense(*own.shape, bias=False, parameters={"weight": own.T}) for own in weights.values()
    ]
    model = lf.Sequential(layers[0], lf.Activation("tanh"), layers[1])
    assert list(lf.quantize(model, "int8", X).precisions.values()) == [first, "int8"]


def test_without_samples_a_graph_is_measured_on_noise():
    def trace(weights, x):
        return two_products(weights, apply("add", x, 10))

    graph = graph_of(trace, (2, 128), **cancelling(0)[0])
    assert lf.quantize(graph, "int8").precisions == {"first": "int16", "second": "int8"}


@pytest.mark.parametrize(("shift", "second"), [(0, "int8"), (-5, "int16")])
def test_noise_that_leads_to_nan_is_not_taken_for_a_trial(shift, second):
    def trace(weights, x, h):
        roots = apply("sqrt", apply("add", x, shift))
        y = apply("multiply_add", h, 0.5, two_products(weights, apply("add", roots, 10))["y"])
        return {"y": y, "next": y}

    function = Traced(trace, {"x": (2, 128), "h": (2, 130)}, ["y", "next"])
    graph = ImportedGraph(function, state={"next": "h"}, parameters=cancelling(0)[0])
    assert lf.quantize(graph, "int8").precisions == {"first": "int16", "second": second}
    with pytest.raises(ValueError, match="samples must not lead to NaN"):
        lf.quantize(graph, "int8", normal(2, 128))


def test_a_graph_whose_shapes_cannot_be_guessed_gets_int16():
    weights = {"first": matrix(130, 128), "second": matrix(128, 130)}
    graph, x = graph_of(two_products, (2, 130), **weights), normal(2, 130)
    graph.inputs["x"] = graph.config()["function"].inputs["x"] = Declared((2, None), x.dtype)
    small = lf.quantize(graph, "int8")
    assert small.precisions == {"first": "int16", "second": "int16"}
    assert_near(small(x)[0], graph(x)[0], ERROR["int16"])
    assert set(lf.quantize(graph, "int8", x).precisions.values()) == {"int8"}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "at least one call"),
        (np.ones((3, 2, 5)), "input 'x' must be"),
        ({"z": 1}, "'z'"),
        (np.ones(256), r"got shape \(256,\)"),
    ],
)
def test_samples_that_do_not_fit_are_refused(samples, message):
    with pytest.raises(ValueError, match=message):
        lf.quantize(graph_of(two_products, (2, 128), **cancelling(0)[0]), "int8", samples)


def test_a_matrix_stays_in_floats_if_its_scales_names_are_taken():
    def trace(weights, x):
        return {"y": apply("multiply", dense(x, weights["w"]), weights["w_row_scale"])}

    graph, x = (
        graph_of(trace, (2, 128), w=matrix(128, 128), w_row_scale=normal(128)),
        normal(2, 128),
    )
    assert_same(lf.quantize(graph, "int8")(x), graph(x))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2**62,) * 30_000, "axes"),
        ((2**64, 128), "size"),
        ((3, 5), "inputs"),
        ((256, 128), "shape"),
    ],
    ids=["axes", "size", "inputs", "shape"],
)
def test_a_layout_that_does_not_fit_is_refused(shape, message):
    small = lf.quantize(graph_of(two_products, (2, 128), **cancelling(0)[0]), "int16")
    layouts = small.config()["layouts"] | {"second": (shape, 128, True)}
    with pytest.raises(ValueError, match=message):
        ImportedGraph(**small.config() | {"layouts": layouts}, parameters=small.parameters())
