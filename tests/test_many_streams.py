"""`step_many` on graphs made for one stream: each gets what it would get alone."""

import numpy as np
import pytest
from support import assert_close, assert_same, engine, generator, taking
from test_graph_streams import counter
from test_plans import EXAMPLES, RandomGraph, assert_matches, random_case

import lstmfast as lf
from lstmfast import _runtime
from lstmfast.graph import moves, tracing
from lstmfast.graph.primitives import apply, product, recur
from lstmfast.graph.tracing import Declared
from lstmfast.layers import ImportedGraph

FLOAT32 = np.dtype(np.float32)


class Traced:
    """A function from its `trace`, with inputs of these shapes."""

    fixed = ()

    def __init__(self, trace, inputs, outputs):
        self.trace = trace
        self.inputs = {name: Declared(shape, FLOAT32) for name, shape in inputs.items()}
        self.outputs = dict.fromkeys(outputs, Declared(None, FLOAT32))

    def bind(self, weights):
        return lambda inputs: self.trace(weights, **inputs)


def dense(x, matrix):
    y = product(moves.reshape(x, (*x.shape[:-1], 1, -1)), moves.reshape(matrix, (1, *matrix.shape)))
    return moves.reshape(y, (*x.shape[:-1], -1))


def suppressor(bands, channels, units):
    """A convolution over time with its history, a GRU for each band, and a mask."""
    layer, rng = lf.GRU(channels, units, seed=0), generator("suppressor")
    names = list(layer._cell.shapes(channels))
    parameters = {name: layer.parameters()[f"{name}_l0"] for name in names}
    parameters["taps"] = rng.normal(size=(3 * channels, channels)) / channels
    parameters["head"] = rng.normal(size=(units, channels)) / units

    def trace(weights, x, history, h):
        window = moves.concat([history, x], 1)
        mixed = moves.reshape(apply("tanh", dense(window, weights["taps"])), (bands, 1, channels))
        y, (h,) = recur(layer._cell, mixed, [{n: weights[n] for n in names}], [False], [h])
        mask = apply("sigmoid", dense(moves.reshape(y, (bands, units)), weights["head"]))
        later = moves.sliced(window, {1: slice(channels, None)})
        return {"y": apply("multiply", x, mask), "later": later, "next": h}

    shapes = {"x": (bands, channels), "history": (bands, 2 * channels), "h": (1, bands, units)}
    function = Traced(trace, shapes, ["y", "later", "next"])
    state = {"later": "history", "next": "h"}
    return ImportedGraph(function, state=state, backend="packed", parameters=parameters)


FORMS = {"in lanes": (9, 4, 6), "as rows": (1, 40, 48)}


def inputs_for(form, streams, steps=3):
    return generator(form).normal(size=(steps, streams, *FORMS[form][:2])).astype("f")


def together(graph, X):
    streams = [graph.stream() for _ in X[0]]
    Y = np.stack([lf.step_many(streams, x) for x in X])
    return Y, [stream.state for stream in streams]


def width_of(stream):
    return stream._latest.together().width


@pytest.mark.parametrize("streams", [1, 5, 17, 130])
@pytest.mark.parametrize("form", FORMS)
def test_each_stream_gets_what_it_would_alone(each_isa, form, streams):
    graph, X = suppressor(*FORMS[form]), inputs_for(form, streams)
    Y, states = together(graph, X)
    for row in {0, streams // 2, streams - 1}:
        alone = graph.stream()
        assert_close(Y[:, row], np.stack([alone.step(x) for x in X[:, row]]), 1e-6)
        assert_close(states[row], alone.state, 1e-6)
    assert bool(width_of(alone)) == (form == "in lanes")


@pytest.mark.parametrize("form", FORMS)
def test_no_bit_depends_on_the_neighbours_or_their_count(each_isa, form):
    graph, X = suppressor(*FORMS[form]), inputs_for(form, 130)
    Y, states = together(graph, X)
    for rows in ([77], [3, 77], [129, *range(20, 60), 77]):
        found, own = together(graph, X[:, rows])
        assert_same([found, own], [Y[:, rows], [states[row] for row in rows]])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("form", FORMS)
def test_a_nan_stays_in_its_own_stream(form, bad):
    graph, X = suppressor(*FORMS[form]), inputs_for(form, 35)
    clean, spoiled = together(graph, X)[0], [0, 12, 34]
    X[0, spoiled] = bad
    Y = together(graph, X)[0]
    assert np.isnan(Y[-1, spoiled]).all()
    assert_same(np.delete(Y, spoiled, 1), np.delete(clean, spoiled, 1))


@pytest.mark.skipif(not _runtime.HAS_OPENMP, reason="a serial build")
@pytest.mark.parametrize("form", FORMS)
def test_threads_take_whole_groups_and_give_the_same_bits(form):
    graph, X = suppressor(*FORMS[form]), inputs_for(form, 300)
    with engine(threads=1):
        alone = together(graph, X)
    with engine(threads=3, split="rows"), taking("ranges"):
        assert_same(together(graph, X), alone)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_error_in_the_last_group_moves_no_stream(threads):
    graph, ids = counter(), np.ones((500, 1), np.int64)
    streams = [graph.stream() for _ in ids]
    lf.step_many(streams, ids)
    ids[-1] = 7
    with engine(threads=threads), pytest.raises(ValueError, match="an index"):
        lf.step_many(streams, ids)
    assert {stream.state.item() for stream in streams} == {1}


@pytest.mark.parametrize("in_lanes", [False, True])
def test_random_graphs_match_numpy(backend, in_lanes, monkeypatch):
    monkeypatch.setattr(tracing, "gains_from_lanes", lambda outputs: in_lanes)
    scales, widths = np.linspace(1, -1, 19, dtype="f"), set()
    for seed in range(start := 500 * (backend == "blas"), start + EXAMPLES):
        build, (a, b) = random_case(seed, "float32")
        names = [f"y{k}" for k in range(len(RandomGraph(seed, [a, b]).outputs))]

        def trace(_, a, b, build=build, names=names):
            return dict(zip(names, build(a, b), strict=True))

        function = Traced(trace, {"a": a.shape, "b": b.shape}, names)
        graph = ImportedGraph(function, backend=backend, parameters={})
        streams = [graph.stream() for _ in scales]
        stacked = {"a": np.multiply.outer(scales, a), "b": np.multiply.outer(scales, b)}
        found = lf.step_many(streams, stacked)
        outputs = list(found.values()) if len(names) > 1 else [found]
        for row in (0, 18):
            arrays = [a * scales[row], b * scales[row]]
            assert_matches([y[row] for y in outputs], build, arrays, seed)
        widths.add(width_of(streams[0]))
    assert any(widths) == in_lanes


def filter_bank(kind, taps=128):
    phases = 2 * np.pi * np.outer(np.arange(taps), np.arange(taps // 2 + 1)) / taps
    window = np.hanning(taps + 1)[:-1, None]
    half = generator("bank").normal(size=(taps // 2, 40))
    return {
        "Fourier": np.hstack([np.cos(phases), -np.sin(phases)]),
        "windowed": window * np.hstack([np.cos(phases), -np.sin(phases)]),
        "interleaved": np.stack([np.cos(phases), np.sin(phases)], -1).reshape(taps, -1),
        "linear phase": np.vstack([half, half[:1], half[::-1]]),
        "nearly": np.vstack([half, half[::-1] + 1e-4 * (np.arange(40) == 39)]),
    }[kind]


@pytest.mark.parametrize("kind", ["Fourier", "windowed", "interleaved", "linear phase", "nearly"])
def test_a_symmetric_bank_of_filters_takes_half_the_terms(kind):
    bank = filter_bank(kind)
    x = generator(kind).normal(size=(3, len(bank))).astype("f")
    function = Traced(lambda weights, x: {"y": dense(x, weights["bank"])}, {"x": x.shape}, ["y"])
    graph = ImportedGraph(function, parameters={"bank": bank})
    assert_close(graph(x)[0], (x @ bank).astype("f"), 2e-6)
    assert (f"3 × {len(bank)} ×" in str(graph.plan(x))) == (kind == "nearly")


@pytest.mark.parametrize(("terms", "huge"), [(slice(None), -1e30), (3, np.inf)])
def test_a_huge_column_does_not_make_the_others_seem_symmetric(terms, huge):
    matrix, x = generator("huge").normal(size=(2, 64, 64)).astype("f")
    matrix[terms, 0] = huge
    function = Traced(lambda weights, x: {"y": dense(x, weights["m"])}, {"x": x.shape}, ["y"])
    y, _ = ImportedGraph(function, parameters={"m": matrix})(x)
    assert_close(y[:, 1:], x @ matrix[:, 1:], 2e-6)
