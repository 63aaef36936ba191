import copy
import pickle

import numpy as np
import pytest
from cases import CELLS, cell
from support import TEAMS, arrays, assert_close, assert_same, engine, generator, problem, taking

import lstmfast as lf
from lstmfast import _runtime

pytestmark = pytest.mark.usefixtures("integers_at_any_size")
# Of the whole output, by its Euclidean norm.
ERROR = {"int16": 4e-4, "int8": 3e-2}


@pytest.fixture(params=ERROR)
def precision(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["dot", "no-dot"])
def each_instruction(request, each_isa):
    _runtime.allow_dot_products(request.param)
    yield
    _runtime.allow_dot_products(True)


def assert_near(actual, expected, limit):
    actual = arrays(actual)
    for path, wanted in arrays(expected).items():
        assert actual[path].dtype == np.float32
        assert np.linalg.norm(actual[path] - wanted) <= limit * np.linalg.norm(wanted), path


def normal(*shape):
    return generator(shape).standard_normal(shape).astype(np.float32)


def stack(**options):
    return lf.Sequential(
        lf.Embedding(20, 24, seed=0),
        lf.LSTM(24, 40, 2, seed=1, **options),
        lf.GRU(40, 33, seed=2, **options),
        lf.Dense(33, 21, seed=3),
    )


@pytest.mark.parametrize("name", CELLS)
def test_every_cell_is_near_the_reference(name, precision, each_instruction):
    make = cell(name, 19, 37, 2, bidirectional=True)
    case = problem(make, 7, 6, dtype="float32", ragged=True, resets=True)
    layer = lf.quantize(case.layer(), precision)
    assert layer.parameters()["weight_hh_l1_reverse"].dtype == precision
    assert_near(case.poisoned().infer(layer), case.infer(case.reference()), ERROR[precision])


@pytest.mark.parametrize("inputs", [16, 17, 18, 31, 48, 81, 130, 1100])
def test_every_tile_is_near_the_float_product(inputs, precision, each_instruction):
    for outputs in (16, 21, 50, 143):
        dense = lf.Dense(inputs, outputs, seed=0)
        weights, rounded = dense.parameters(), lf.quantize(dense, precision)
        x = normal(20, inputs)
        y = rounded(x)[0]
        assert_near(y, x @ weights["weight"].T + weights["bias"], ERROR[precision])
        for rows in range(1, 10):
            assert_same(rounded(x[:rows])[0], y[:rows])


def test_dot_instructions_give_the_same_bits(precision, each_isa):
    layer, x = lf.quantize(lf.LSTM(50, 70, seed=0), precision), normal(9, 5, 50)
    expected = layer(x)
    _runtime.allow_dot_products(False)
    try:
        assert_same(layer(x), expected)
    finally:
        _runtime.allow_dot_products(True)


@pytest.mark.parametrize("inputs", [16, 64, 1000, 65536])
def test_extreme_weights_and_inputs_cannot_overflow_a_sum(inputs, precision, each_instruction):
    """Each input is parallel to a row of weights, which gives the largest sum there is."""
    weight = np.ones((16, inputs), np.float32)
    weight[1::2] *= -1
    weight[2:] *= generator().choice([-1, 1], (14, inputs))
    dense = lf.Dense(inputs, 16, bias=False, quantized=precision, parameters={"weight": weight})
    limit = max(ERROR[precision], inputs**0.5 / 46000)
    for size in (1e-30, 1e-16, 1.0, 1e16, 1e30):
        expected = weight.astype(float) @ weight.T * size
        assert_close(dense(weight * np.float32(size))[0], expected, limit)


def test_the_largest_int8_levels_are_summed_exactly(each_instruction):
    levels = np.tile(np.int8([[127, 127], [-128, -128], [-128, 127], [0, 1]]), (4, 8))
    scales = {"weight_row_scale": np.ones(16), "weight_column_scale": np.ones(16)}
    dense = lf.Dense(16, 16, bias=False, quantized="int8", parameters={"weight": levels} | scales)
    x = 127.0 * np.tile([[1, 0], [-1, 0], [1, -1], [-1, 1], [1, 1], [-1, -1]], 8)
    assert_close(dense(x)[0], x @ levels.T, 1e-7)


def test_int8_inputs_keep_all_their_levels(each_instruction):
    """One block is not rotated, so whole numbers up to 127 are their own levels."""
    rng = generator()
    levels = rng.integers(-128, 128, (70, 16), np.int8)
    scales = {"weight_row_scale": np.ones(70), "weight_column_scale": np.ones(16)}
    dense = lf.Dense(16, 70, bias=False, quantized="int8", parameters={"weight": levels} | scales)
    x = rng.integers(-127, 128, (23, 16)).astype(np.float32)
    x[:, 5] = rng.choice([-127, 127], 23)
    for rows in (1, 2, 3, 23):
        assert_same(dense(x[:rows])[0], x[:rows] @ levels.T)


def test_int16_levels_that_could_overflow_are_refused():
    weights = lf.Dense(32, 16, quantized="int16").parameters()
    weights["weight"] = np.full((16, 32), 8192, np.int16)
    with pytest.raises(ValueError, match="weight could overflow"):
        lf.Dense(32, 16, quantized="int16", parameters=weights)


@pytest.mark.parametrize("kind", [lf.LSTM, lf.GRU, lf.RNN])
def test_features_in_very_different_units_keep_their_accuracy(kind, precision):
    units = 10.0 ** generator().uniform(-6, 6, 40)
    weights = kind(40, 64, seed=0).parameters()
    layer = kind(40, 64, parameters=weights | {"weight_ih_l0": weights["weight_ih_l0"] / units})
    x = normal(3, 20, 40) * units
    assert_near(lf.quantize(layer, precision)(x), layer(x), ERROR[precision])


def test_a_few_large_features_do_not_drown_the_rest():
    """As in a spectrum: rounded as they are, all the small ones would become zero."""
    weight = generator().uniform(0.5, 1.5, (32, 256))
    weight[:, 0] *= generator().choice([-1, 1], 32)
    dense = lf.Dense(256, 32, bias=False, parameters={"weight": weight})
    x = generator().uniform(0, 1, (8, 256))
    x[:, 0] = 300
    assert_near(lf.quantize(dense, "int8")(x)[0], dense(x)[0], ERROR["int8"])


def test_a_state_far_outside_one_is_taken(precision):
    layer, x = lf.RNN(20, 48, nonlinearity="relu", seed=0), normal(2, 4, 20)
    state = 1e4 * normal(1, 2, 48)
    assert_near(lf.quantize(layer, precision)(x, state), layer(x, state), ERROR[precision])


def test_zero_weights_and_zero_inputs_give_the_bias(precision):
    weights = {"weight": np.zeros((16, 32)), "bias": np.arange(16.0)}
    assert_same(lf.Dense(32, 16, quantized=precision, parameters=weights)(normal(32))[0], range(16))
    dense = lf.quantize(lf.Dense(32, 16, seed=0), precision)
    assert_same(dense(np.zeros(32))[0], dense.parameters()["bias"])


@pytest.mark.parametrize("neighbour", [1e6, np.nan, np.inf])
def test_a_rows_answer_does_not_depend_on_its_batch(neighbour, precision, each_instruction):
    layer, x = lf.quantize(lf.LSTM(21, 50, 2, seed=0), precision), normal(11, 6, 21)
    x[4, 0, 3] = neighbour
    y = layer(x)[0]
    assert np.isfinite(y[4]).all() if neighbour == 1e6 else np.isnan(y[4]).all()
    for row in (0, 3, 5, 10):
        assert_same(layer(x[row])[0], y[row])


@pytest.mark.parametrize(("threads", "split"), TEAMS)
def test_threads_give_the_same_bits(threads, split, precision):
    layer = lf.quantize(lf.LSTM(30, 70, 2, peephole="full", bidirectional=True, seed=0), precision)
    x, lengths = normal(5, 9, 30), [9, 0, 4, 9, 1]
    with engine():
        expected = layer(x, lengths=lengths)
    with engine(None, threads, split):
        assert_same(layer(x, lengths=lengths), expected)


def test_streams_and_folded_embeddings_give_the_same_bits(precision, backend):
    model = lf.quantize(stack(backend=backend), precision)
    tokens = generator().integers(20, size=(3, 30))
    with taking("look-up"):
        y = model(tokens)[0]
    stream, streams = model.stream(), [model.stream() for _ in tokens]
    assert_same(np.array([stream.step(token) for token in tokens[0]]), y[0])
    assert_same(np.stack([lf.step_many(streams, step) for step in tokens.T], 1), y)
    assert_near(y, stack()(tokens)[0], ERROR[precision])


def test_a_tied_table_is_stored_once_and_multiplied_in_integers(precision):
    model = lf.Sequential(
        lf.Embedding(50, 32, seed=0), lf.GRU(32, 32, seed=0), lf.TiedDense(32, 50)
    )
    rounded, tokens = lf.quantize(model, precision), [3, 1, 4, 1, 5]
    assert list(rounded[2].parameters()) == ["bias"]
    assert_same(rounded(tokens)[0], lf.quantize(model.untied(), precision)(tokens)[0])
    assert_near(rounded(tokens)[0], model(tokens)[0], ERROR[precision])


def test_seq2seq_is_quantized_whole(precision, tmp_path):
    encoder = lf.Sequential(lf.Embedding(26, 16, seed=0), lf.LSTM(16, 24, seed=0))
    model = lf.Seq2Seq(encoder, lf.GRU(16, 32, seed=0), num_tokens=20, seed=0)
    rounded, call = lf.quantize(model, precision), {"x": [[2, 0, 19]], "targets": [[7, 1]]}
    assert rounded.parameters()["output_weight"].dtype == precision
    assert_near(rounded(**call)[0], model(**call)[0], ERROR[precision])
    lf.save(rounded, tmp_path / "model")
    assert_same(lf.load(tmp_path / "model")(**call)[0], rounded(**call)[0])


@pytest.mark.parametrize(("precision", "share"), [("int16", 0.52), ("int8", 0.27)])
def test_files_shrink_and_come_back_exactly(precision, share, tmp_path):
    model = lf.Sequential(lf.LSTM(256, 256, seed=0), lf.Dense(256, 100, seed=0))
    rounded, x = lf.quantize(model, precision), normal(2, 3, 256)
    lf.save(model, tmp_path / "float")
    lf.save(rounded, tmp_path / "rounded")
    assert (tmp_path / "rounded").stat().st_size < share * (tmp_path / "float").stat().st_size
    copies = lf.load(tmp_path / "rounded"), pickle.loads(pickle.dumps(rounded)), copy.copy(rounded)
    for again in (*copies, lf.quantize(rounded, precision)):
        assert again.quantized == precision
        assert_same(again(x), rounded(x))


def test_the_original_is_left_alone_and_float64_becomes_float32(precision):
    model = lf.Sequential(
        lf.ConvLSTM((3, 3, 2), 4, dtype="float64", seed=0),
        lf.Flatten((3, 3, 4)),
        lf.Dense(36, 16, dtype="float64", seed=0),
        lf.AttentionPool(16, dtype="float64"),
    )
    x, before = normal(2, 4, 3, 3, 2), model.parameters()
    rounded = lf.quantize(model, precision)
    assert_near(rounded(x)[0], model(x)[0], ERROR[precision])
    assert_same(model.parameters(), before)
    assert (model.quantized, rounded[0].quantized, rounded[2].quantized) == (None, None, precision)


def test_narrow_matrices_stay_in_floats(precision):
    weights = lf.quantize(lf.Sequential(lf.LSTM(15, 16), lf.Dense(16, 15)), precision).parameters()
    assert [name for name in weights if weights[name].dtype == precision] == ["0.weight_hh_l0"]


def test_new_weights_load_as_floats_or_as_levels(precision):
    model, other = (lf.quantize(lf.Sequential(lf.GRU(20, 20, seed=0)), precision) for _ in "ab")
    newer, x = lf.Sequential(lf.GRU(20, 20, seed=1)), normal(4, 20)
    stream = model.stream()
    model.load_parameters(newer.parameters())
    other.load_parameters(model.parameters())
    assert_same([stream.run(x), other(x)[0]], [lf.quantize(newer, precision)(x)[0]] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"weight": w.astype(np.int32)}, "must be floats, or int"),
        (lambda w: {"weight": w.astype(np.float32)}, "must be floats, or int"),
        (lambda w: {"weight": w[:, 1:]}, "weight must have shape"),
        (lambda w: {"weight_row_scale": np.full(16, np.nan)}, "weight_row_scale must be finite"),
        (lambda w: {"weight_column_scale": np.ones(3)}, "weight_column_scale must have shape"),
    ],
)
def test_levels_that_do_not_fit_are_refused(change, message, precision):
    dense = lf.quantize(lf.Dense(32, 16, seed=0), precision)
    before = dense.parameters()
    with pytest.raises(ValueError, match=message):
        dense.load_parameters(before | change(before["weight"]))
    assert_same(dense.parameters(), before)


def test_what_cannot_be_done_is_refused():
    model, tokens = lf.quantize(stack(), "int8"), np.zeros((2, 3), int)
    broken = lf.Dense(16, 16, bias=False, parameters={"weight": np.full((16, 16), np.inf)})
    for action, message in [
        (lambda: model.forward(tokens), "int8 model cannot be trained"),
        (lambda: lf.Adam(model), "int8 model cannot be trained"),
        (lambda: lf.fit(model, tokens, tokens, loss="cross_entropy"), "cannot be trained"),
        (lambda: lf.to_torch_state_dict(model), "cannot be exported"),
        (lambda: lf.quantize(model, "int16"), "already in int8"),
        (lambda: lf.quantize(stack(), "int4"), "precision must be"),
        (lambda: lf.quantize(lf.ConvLSTM((3, 3, 2), 4), "int8"), "must have an LSTM"),
        (lambda: lf.quantize(lf.Conv1D(4, 4, 3, groups=2), "int8"), "Conv1D without groups"),
        (lambda: lf.ConvLSTM((3, 3, 2), 4, quantized="int8"), "has only floats"),
        (lambda: lf.GRU(16, 16, dtype="float64", quantized="int8"), "dtype must be float32"),
        (lambda: lf.quantize(broken, "int8"), "weight must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(TypeError, match="model must be an lstmfast"):
        lf.quantize("model.safetensors", "int8")


def test_evaluating_and_tracing_work(precision):
    model, tokens = stack(), generator().integers(20, size=(4, 9))
    rounded = lf.quantize(model, precision)
    losses = [lf.evaluate(m, tokens, tokens, loss="cross_entropy") for m in (rounded, model)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    x = normal(2, 5, 24)
    assert_near(rounded[1].trace(x), model[1].trace(x), ERROR[precision])
