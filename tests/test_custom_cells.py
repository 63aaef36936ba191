"""A cell that is written as its equations does all that a built-in one does."""

import copy
import functools
import json
import pickle

import numpy as np
import pytest
from cases import cell
from own_cells import LIKE_BUILT_IN, OTHERS, linear, lstm, on_symbols, random_cell
from support import (
    BACKENDS,
    DTYPES,
    TOLERANCE,
    Problem,
    arrays,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    engine,
    generator,
    needs_openmp,
    outputs_of,
    problem,
    random_weights,
    refusing,
    taking,
)

import lstmfast as lf
from lstmfast import _planner, _runtime, ops
from lstmfast.graph.cells.phases import hoisted_counts, schedule
from lstmfast.storage.container import read_file, write_file


def like_built_in(name, inputs=3, units=7, levels=1, *, batch=3, time=5, options=(), **settings):
    """A problem for a built-in cell, and the same cell from its equations."""
    options = dict(options)
    case = problem(cell(name, inputs, units, levels, **options), batch, time, **settings)
    sizes = [h.shape[-1] for h in (case.state if isinstance(case.state, tuple) else [case.state])]
    step = on_symbols(LIKE_BUILT_IN[name])
    return case, functools.partial(
        lf.CustomRNN,
        step,
        inputs,
        sizes,
        levels,
        dtype=case.dtype,
        parameters=case.weights,
        **options,
    )


def problem_for(equations, sizes, **options):
    """Without a reference."""

    def make(library, **more):
        return lf.CustomRNN(
            on_symbols(equations), 3, sizes, 2, bidirectional=True, **options, **more
        )

    rng, shapes = generator(sizes), {k: x.shape for k, x in make(lf).parameters().items()}
    state, dstate = ([rng.standard_normal((4, 3, n)) / 2 for n in sizes] for _ in range(2))
    state, dstate = (tuple(own) if len(own) > 1 else own[0] for own in (state, dstate))
    x, dy = rng.standard_normal((3, 5, 3)), rng.standard_normal((3, 5, 2 * sizes[0]))
    weights = random_weights(shapes, rng, "float64")
    return Problem(make, "float64", weights, x, state, dy, dstate, np.array([4, 0, 5]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LIKE_BUILT_IN)
def test_it_matches_the_reference_stacked_both_ways_ragged_and_with_resets(name, dtype):
    options = {"bidirectional": True}
    case, make = like_built_in(
        name, 3, 9, 2, options=options, dtype=dtype, ragged=True, resets=True
    )
    expected, case = case.expected(), case.poisoned()
    for isa in _runtime.available_isas():
        for backend in BACKENDS:
            with engine(isa):
                layer = make(backend=backend)
                assert_close(case.train(layer), expected, TOLERANCE[dtype], f"{isa} {backend}")
                assert_close(case.infer(layer), outputs_of(expected), TOLERANCE[dtype])


@pytest.mark.parametrize("units", [1, 8, 15, 16, 33])
def test_any_width_and_checkpoints_and_truncation(units):
    case, make = like_built_in("lstm", 5, units, time=7, options={"reverse": True}, ragged=True)
    assert_close(case.train(make(), checkpoint=3, truncate=4), case.expected(truncate=4))


@needs_openmp
@pytest.mark.parametrize("split", ["rows", "units"])
@pytest.mark.parametrize("name", [*OTHERS, 1, 2, 3])
def test_threads_give_the_results_of_one(name, split):
    case = problem_for(*OTHERS.get(name) or random_cell(name))
    layer = case.layer(backend="packed")
    inferred, trained = case.infer(layer), case.train(layer)
    with engine(threads=3, split=split, divisible=layer.hidden_size > 8):
        assert_same(case.infer(layer), inferred)
        assert_close(case.train(layer), trained)


@needs_openmp
@pytest.mark.parametrize("name", LIKE_BUILT_IN)
def test_threads_share_the_units_of_every_phase(name):
    case, make = like_built_in(name, 3, 37, ragged=True)
    with engine(threads=3, split="units"):
        assert_close(case.train(make()), case.expected())


@pytest.mark.parametrize("name", [*OTHERS, *range(4, 12)])
def test_gradients_match_finite_differences(name):
    case = problem_for(*OTHERS.get(name) or random_cell(name), zoneout=0.2, dropout=0.2)
    assert_gradients_match_differences(case, case.layer(), rng=0)


@pytest.mark.parametrize(
    ("name", "gates", "phases"),
    [("lstm", [4], 1), ("lstm-diagonal", [4], 1), ("gru-reset-before", [2, 1], 2)],
)
def test_gates_are_fused_and_the_input_s_products_hoisted_however_it_is_written(
    name, gates, phases
):
    own = like_built_in(name)[1]()._cell
    assert [group.gates for group in own.groups] == gates
    assert hoisted_counts(own.groups) == [1] * len(gates) and not own.steps_read_input
    assert len(schedule(own.terms, own.groups)) == phases
    assert not any(term.kind == "route" for term in own.terms)


def test_the_steps_of_one_sequence_overlap_and_a_batch_goes_in_blocks():
    for batch, path in ((1, "overlap"), (40, "unit blocks")):
        x = generator().standard_normal((batch, 4, 3))
        built_in = lf.LSTM(3, 70, dtype="float64", backend="packed", seed=0)
        layer = lf.CustomRNN(
            on_symbols(lstm), 3, (70, 70), dtype="float64", backend="packed",
            parameters=built_in.parameters(),
        )  # fmt: skip
        expected = built_in.forward(x)[2](built_in(x)[0]), built_in(x)
        _planner.force(overlaps=batch == 1)
        try:
            with engine(), taking(path):
                assert_close((layer.forward(x)[2](layer(x)[0]), layer(x)), expected)
        finally:
            _planner.force()


def test_dropout_and_zoneout_draw_as_in_a_built_in_cell():
    case, make = like_built_in("lstm", 3, 9, 2, ragged=True)
    rates = {"dropout": 0.2, "recurrent_dropout": 0.3, "zoneout": (0.1, 0.4)}
    assert_close(case.train(make(**rates), rng=1), case.train(case.layer(**rates), rng=1))


def test_streams_go_one_step_at_a_time_and_together():
    equations, sizes = OTHERS["matrix memory"]
    layer = lf.CustomRNN(on_symbols(equations), 3, sizes, 2, dtype="float64")
    shapes = {name: array.shape for name, array in layer.parameters().items()}
    layer.load_parameters(random_weights(shapes, generator(), "float64"))
    x = generator().standard_normal((4, 6, 3))
    (y, state), streams = layer(x), [layer.stream() for _ in x]
    together = [lf.step_many(streams, x[:, step]) for step in range(3)]
    assert_close(np.stack(together, 1), y[:, :3])
    assert_close(streams[0].step(x[0, 3]), y[0, 3])
    assert_close(layer.stream(streams[0].state).run(x[0, 4:]), y[0, 4:])
    assert_close(layer.trace(x)["state_1"][:, :, -1], state[1])
    with pytest.raises(ValueError, match=r"state must be a tuple \(state_0, state_1, state_2\)"):
        layer(x, state[:2])


def gated(x, h, count):
    sums = lf.Dense(x.shape[-1], 64)(x, name="x") + lf.Dense(32, 64, bias=False)(h, name="h")
    z, candidate = ops.split(sums, 2)
    return h + ops.sigmoid(z) * (ops.tanh(lf.LayerNorm(32)(candidate)) - h), count + 1


def test_layers_inside_a_step_compute_what_they_do_outside_and_follow_the_seed():
    layer, x = lf.CustomRNN(gated, 5, (32, 1), seed=3), generator().standard_normal((2, 1, 5))
    w = {name.removesuffix("_l0"): array for name, array in layer.parameters().items()}
    assert [*w] == ["x_weight", "x_bias", "h_weight", "layer_norm_weight", "layer_norm_bias"]
    z, candidate = np.split(x @ w["x_weight"].T + w["x_bias"], 2, -1)
    expected = np.tanh(lf.LayerNorm(32)(candidate)[0]) / (1 + np.exp(-z))
    assert_close(layer(x)[0], expected, TOLERANCE["float32"])
    assert_same(lf.CustomRNN(gated, 5, (32, 1), seed=3).parameters(), layer.parameters())
    assert (lf.CustomRNN(gated, 5, (32, 1), seed=4)(x)[0] != layer(x)[0]).any()
    assert repr(layer).startswith("CustomRNN(step=<gated(x, h, count)>, input_size=5")


def test_it_stands_in_a_chain_in_a_branching_graph_and_as_a_decoder():
    case, make = like_built_in("lstm", 4, 6)
    ids, results = generator().integers(3, size=(3, 9)), []
    for rnn in (make(), case.layer()):
        embedding = lf.Embedding(3, 4, dtype="float64", seed=0)
        chain = lf.Sequential(lf.Masking(0, tokens=True), embedding, rnn, lf.LastPool())
        x = lf.Input((None, 4))
        _, state = rnn(x, return_state=True, name="rnn")
        graph = lf.Graph(x, rnn(x[:, ::-1], state=state) + state[1])
        pairs = lf.Seq2Seq(lf.GRU(4, 5, dtype="float64", seed=0), rnn, 3, seed=0)
        results.append([pairs(case.x, targets=ids)[0]])
        for model, given in ((chain, ids), (graph, case.x)):
            y, _, backward = model.forward(given)
            results[-1] += [y, backward(y)[2]]
    assert_close(*results)


def test_fit_trains_it():
    x = generator().standard_normal((64, 6, 2))
    model = lf.Sequential(lf.CustomRNN(gated, 2, (32, 1), seed=0), lf.Dense(32, 2, seed=0))
    y, optimizer = np.roll(x, 1, 1)[:, :] * (np.arange(6) > 0)[:, None], lf.Adam(model, 0.02)
    lf.fit(model, x, y, epochs=40, optimizer=optimizer, seed=0, progress=False)
    assert lf.evaluate(model, x, y) < 0.2 * y.var()


@pytest.mark.parametrize("name", [*OTHERS, 5])
def test_a_file_and_a_copy_need_none_of_the_user_s_code(name, tmp_path):
    case = problem_for(*OTHERS.get(name) or random_cell(name), zoneout=0.1)
    lf.save(layer := case.layer(), tmp_path / "model")
    expected = case.train(layer, rng=0)
    for twin in (
        lf.load(tmp_path / "model"),
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
    ):
        assert_same(case.train(twin, rng=0), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"tanh"', '"flip"'),
        ('"hidden_size": {"tuple": [32, 1]}', '"hidden_size": {"tuple": [32, 200000000]}'),
        ('"shape": [64, 5]', '"shape": [64000, 50000]'),
        ('"num_layers": 1', '"num_layers": 2'),
        ('["tanh", [', '["tanh", [900'),
    ],
)
def test_a_damaged_file_is_refused_quickly(old, new, tmp_path):
    lf.save(lf.CustomRNN(gated, 5, (32, 1)), tmp_path / "model")
    description, stored = read_file(tmp_path / "model", "model")
    text = json.dumps(description)
    assert old in text
    write_file(tmp_path / "model", "model", json.loads(text.replace(old, new)), stored)
    with refusing("damaged"):
        lf.load(tmp_path / "model")


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 2e-3), ("int8", 8e-2)])
@pytest.mark.parametrize("name", ["lstm", "lstm-diagonal", "gru"])
def test_it_quantizes(name, precision, tolerance, tmp_path):
    case, make = like_built_in(name, 128, 128, batch=1, time=2, dtype="float32")
    quantized = lf.quantize(layer := make(), precision)
    assert quantized.parameters()["weight_hh_l0"].dtype == precision
    (loop,) = quantized._traced(quantized._usual_mode()).whole.packings
    assert len(loop.integers) >= 2
    assert_close(case.infer(quantized), case.infer(layer), tolerance)
    lf.save(quantized, tmp_path / "model")
    assert_same(case.infer(lf.load(tmp_path / "model")), case.infer(quantized))


SHARED = lf.Dense(4, 4)
NOT_CELLS = {
    "must return a symbol for each state": lambda x, h, c: h,
    r"got \['float'\]": lambda x, h: 1.0,
    r"must return h with shape \(None, 4\), got \(None, 8\)": lambda x, h: ops.concatenate([h, h]),
    "must take x and then 1 to 32 states": lambda x: x,
    "With \\*states, hidden_size must list": lambda x, *states: states,
    "needs a time axis": lambda x, h: lf.GRU(4, 4)(h),
    "can be Dense and LayerNorm.* got Dropout": lambda x, h: lf.Dropout(0.5)(h),
    "step must make 'dense' itself": lambda x, h: SHARED(h),
    "not among the inputs": lambda x, h: h + lf.Input(4),
    "same equations and constants": lambda x, h: h * np.random.default_rng().random(4),
    "more stored values than a program holds": lambda x, h: functools.reduce(
        lambda y, _: ops.softmax(y), range(40), h
    ),
    "ops.where": lambda x, h: h if h > 0 else -h,
}


@pytest.mark.parametrize("cause", NOT_CELLS)
def test_what_cannot_be_a_cell_is_refused_with_its_cause(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        lf.CustomRNN(NOT_CELLS[cause], 4, 4, bidirectional=True)


def test_options_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="one for each of h, count"):
        lf.CustomRNN(gated, 5, (32, 1, 1))
    with pytest.raises(TypeError, match="takes no gate_clip"):
        lf.CustomRNN(gated, 5, (32, 1), gate_clip=1)
    with pytest.raises(ValueError, match="has no such product"):
        lf.CustomRNN(lambda x, h: x + h, 4, 4, recurrent_dropout=0.1)
    with pytest.raises(TypeError, match="step must be a function"):
        lf.CustomRNN(SHARED, 4, 4)


@pytest.mark.skipif(lf.get_config()["isa"] == "neon", reason="NEON stays in float32")
@pytest.mark.parametrize("name", ["lstm-diagonal", "gru-reset-before", "lstm-norm"])
def test_it_trains_in_mixed_precision(name):
    case, make = like_built_in(name, 64, 80, batch=24, time=3, dtype="float32")
    layer = make(backend="packed")
    with taking("mixed"):
        assert_close(case.train(layer, precision="mixed"), case.train(layer), 2e-2)


def test_a_dense_layer_in_a_step_multiplies_the_last_axis():
    def heads(x, h):
        return ops.reshape(lf.Dense(3, 3)(ops.reshape(x + h, (2, 3)), name="each"), (6,))

    layer, x = lf.CustomRNN(heads, 6, 6, seed=0), generator().standard_normal((4, 1, 6))
    weight, bias = layer.parameters().values()
    expected = (x.reshape(4, 2, 3) @ weight.T + bias).reshape(x.shape)
    assert_close(layer(x)[0], expected, TOLERANCE["float32"])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("units", [3, 7, 9, 15])
def test_nan_in_the_padding_of_a_vector_reaches_no_result(units, backend):
    def equations(op, w, x, h):
        a, b, c = op.split(linear(w, "x", x, 3 * units) + linear(w, "h", h, 3 * units), 3)
        return op.tanh(a * op.log(op.abs(b)) + c * op.log(op.abs(linear(w, "alone", h, units))))

    case = problem_for(equations, [units])
    for dtype in DTYPES:
        result = case.train(case.but(dtype=dtype).layer(backend=backend))
        assert all(np.isfinite(array).all() for array in arrays(result).values())
