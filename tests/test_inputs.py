"""Input as people have it gives the result of a clean array. Bad input is refused by name."""

import numpy as np
import pytest
from cases import cell, label, model, part
from reference import map_state
from support import assert_close, assert_same, problem

import lstmfast as lf


class Table:
    """What NumPy sees of a DataFrame, whose iteration and indexing go by column name."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype, order="F")

    def __iter__(self):
        return iter("abc")

    def __len__(self):
        return len(self.values)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


FORMS = {
    "int64": lambda a: a.astype(np.int64),
    "int8": lambda a: a.astype(np.int8),
    "fortran": np.asfortranarray,
    "slice": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "row-slice": lambda a: np.concatenate([a, a], axis=-1)[..., : a.shape[-1]],
    "negative-strides": lambda a: np.flip(np.flip(a).copy()),
    "read-only": read_only,
    "unaligned": unaligned,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "nested-lists": lambda a: a.tolist(),
    "table": Table,
}
FLOAT_FORMS = FORMS | {
    name: lambda a, name=name: a.astype(name) for name in ("float16", "float32", "float64")
}
LAYERS = [
    cell("lstm", 3, 4, 2, bidirectional=True),
    cell("gru", 3, 4),
    model(part("Dense", 3, 4)),
    model(part("Dense", 3, 3), part("RNN", 3, 4), part("MeanPool")),
]


def transformed(case, form):
    return case.but(
        x=form(case.x),
        dy=form(case.dy),
        state=map_state(form, case.state),
        dstate=map_state(form, case.dstate),
    )


@pytest.mark.parametrize("form", FLOAT_FORMS.values(), ids=FLOAT_FORMS)
@pytest.mark.parametrize("make", LAYERS, ids=label)
def test_any_form_of_numbers_gives_the_clean_result(make, form, dtype):
    case = transformed(problem(make, dtype=dtype), lambda a: np.round(2 * a))
    layer, given = case.layer(), transformed(case, form)
    rounding = 4 * np.finfo(dtype).eps  # strides may change the order of a sum
    assert_close(given.infer(layer), case.infer(layer), rounding)
    assert_close(given.train(layer), case.train(layer), rounding)
    assert given.infer(layer)["y"].dtype == dtype


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_tokens_and_lengths_gives_the_clean_result(form):
    case = problem(model(part("Embedding", 9, 3), part("GRU", 3, 4)), ragged=True)
    given = case.but(x=form(case.x), lengths=form(case.lengths))
    assert_same(given.train(case.layer()), case.train(case.layer()))


@pytest.mark.parametrize("form", FLOAT_FORMS.values(), ids=FLOAT_FORMS)
def test_any_form_of_weights_loads(form):
    layer = lf.LSTM(3, 4, seed=0)
    weights = {name: np.round(9 * weight) for name, weight in layer.parameters().items()}
    layer.load_parameters({name: form(weight) for name, weight in weights.items()})
    assert_same(layer.parameters(), weights)


def test_memory_mapped_and_broadcast_arrays_give_the_clean_result(tmp_path):
    case = problem(cell("lstm"), dtype="float32")
    case.dy = np.ones_like(case.dy)
    np.save(tmp_path / "x.npy", case.x)
    given = case.but(
        x=np.load(tmp_path / "x.npy", mmap_mode="r"),
        dy=np.broadcast_to(np.float32(1), case.dy.shape),
    )
    assert_same(given.train(case.layer()), case.train(case.layer()))


def test_one_hot_booleans_are_numbers():
    x, gru = np.eye(3, dtype=bool)[[[0, 2, 1]]], lf.GRU(3, 4)
    assert_same(gru(x), gru(x.astype(np.float32)))


@pytest.mark.parametrize("form", [np.asfortranarray, read_only, lambda a: a.tolist(), Table])
def test_any_form_of_resets_gives_the_clean_result(form):
    case = problem(cell("lstm"), resets=True)
    assert_same(case.but(resets=form(case.resets)).train(case.layer()), case.train(case.layer()))


def test_ragged_nested_lists_and_tables_are_sequences():
    gru, x = lf.GRU(2, 3), np.arange(12.0).reshape(2, 3, 2)
    expected = gru(x, lengths=[3, 1])
    assert_same(gru([x[0].tolist(), x[1, :1].tolist()]), expected)
    assert_same(gru((Table(x[0]), Table(x[1, :1]))), expected)
    assert_same(gru([x[0].tolist(), []]), gru(x, lengths=[3, 0]))


def test_a_dataframe_is_one_sequence():
    pandas = pytest.importorskip("pandas")
    frame, gru = pandas.DataFrame({"count": [1, 2, 3], "level": [0.5, 0.25, 1.0]}), lf.GRU(2, 3)
    assert_same(gru(frame), gru(np.array([[1, 0.5], [2, 0.25], [3, 1]])))


def test_a_dataframe_may_mix_flags_and_nullable_columns_with_numbers():
    pandas = pytest.importorskip("pandas")
    frame, gru = pandas.DataFrame({"level": [0.5, 2.0], "holiday": [True, False]}), lf.GRU(2, 3)
    clean = np.array([[0.5, 1], [2, 0]])
    assert_same(gru(frame), gru(clean))
    assert_same(gru([frame.convert_dtypes(), frame]), gru([clean, clean]))
    assert_refused(lambda: gru(frame.convert_dtypes().shift()), "x")
    assert_refused(lambda: gru(frame.astype(str)), "x")


def test_masked_values_are_refused_at_any_depth_of_lists():
    row, gru = np.ma.array([1.0, 2.0], mask=[False, True]), lf.GRU(2, 3)
    assert_refused(lambda: gru([[row, row]]), "x", "masked")
    assert_refused(lambda: gru([[list(row)]]), "x", "masked")


def assert_refused(call, *words):
    """`call` raises, and the message holds each of `words`: the argument, and sizes or values."""
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    for word in words:
        caught.match(rf"(?<![A-Za-z0-9_]){word}(?![0-9])")


X = np.ones((2, 5, 3), np.float32)
H = np.zeros((1, 2, 4), np.float32)
NOT_NUMBERS = {
    "complex": lambda a: a * 1j,
    "text": lambda a: a.astype(str),
    "object": lambda a: np.full(a.shape, None),
    "masked": lambda a: np.ma.masked_array(a, np.ones(a.shape)),
    "datetime": lambda a: a.astype(int).astype("datetime64[s]"),
}


@pytest.mark.parametrize("kind", NOT_NUMBERS)
def test_values_that_are_not_real_numbers_are_refused_wherever_they_come(kind):
    spoil, lstm = NOT_NUMBERS[kind], lf.LSTM(3, 4)
    y, _, backward = lstm.forward(X)
    others = [lf.Dense(3, 4), lf.Activation("tanh"), lf.Dropout(0.5), lf.MeanPool()]
    for layer in [lstm, lf.Sequential(lstm), *others]:
        assert_refused(lambda layer=layer: layer(spoil(X)), "x")
        assert_refused(lambda layer=layer: layer.forward(spoil(X)), "x")
    assert_refused(lambda: lstm([X[0], spoil(X[1, :2])]), "x")
    assert_refused(lambda: lstm([spoil(X[0]), spoil(X[1])]), "x")
    assert_refused(lambda: lstm(X, (H, spoil(H))), "state")
    assert_refused(lambda: lstm(X, lengths=spoil(np.array([1, 2]))), "lengths")
    assert_refused(lambda: backward(spoil(y)), "dy")
    assert_refused(lambda: backward(y, (spoil(H), H)), "dstate")
    assert_refused(lambda: lf.Embedding(5, 2)(spoil(np.ones((2, 3), int))), "(x|tokens)")


BAD_CALLS = {
    "rank-0": ({"x": 1.0}, ["x"]),
    "rank-1": ({"x": np.ones(7)}, ["x", "7"]),
    "rank-4": ({"x": np.ones((2, 5, 7, 3))}, ["x", "7"]),
    "none": ({"x": None}, ["x"]),
    "width": ({"x": np.ones((2, 5, 7))}, ["x", "3", "7"]),
    "width-in-list": ({"x": [np.ones((2, 3)), np.ones((4, 7))]}, ["x", "3", "7"]),
    "width-1-in-list": ({"x": [np.ones((2, 3)), np.ones((4, 1))]}, ["x", "3", "1"]),
    "lengths-with-list": ({"x": [X[0], X[1, :2]], "lengths": [5, 4]}, ["lengths"]),
    "length-too-long": ({"lengths": [2, 6]}, ["lengths", "5", "6"]),
    "length-negative": ({"lengths": [-1, 2]}, ["lengths", "-1"]),
    "length-beyond-32-bits": ({"lengths": [2**32 + 1, 2]}, ["lengths", str(2**32 + 1)]),
    "length-fractional": ({"lengths": [1.5, 2]}, ["lengths"]),
    "length-nan": ({"lengths": [np.nan, 2]}, ["lengths"]),
    "lengths-count": ({"lengths": [1, 1, 1]}, ["lengths", "2", "3"]),
    "lengths-as-mask": ({"lengths": np.ones((2, 5), bool)}, ["lengths"]),
    "state-alone": ({"state": H}, ["state"]),
    "state-stacked-layers": ({"state": np.zeros((2, 2, 4))}, ["state"]),
    "state-of-three": ({"state": (H, H, H)}, ["state"]),
    "state-batch": ({"state": (H[:, :1], H[:, :1])}, ["state", "2", "1"]),
    "state-width": ({"state": (H, np.zeros((1, 2, 7)))}, ["state", "4", "7"]),
    "state-rank": ({"state": (H[0], H[0])}, ["state"]),
    "resets-transposed": ({"resets": np.zeros((5, 2), bool)}, ["resets", "2", "5"]),
    "resets-as-indices": ({"resets": np.full((2, 5), 3)}, ["resets"]),
}


@pytest.mark.parametrize(("arguments", "words"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_names_the_argument_and_leaves_the_layer_usable(arguments, words):
    lstm = lf.LSTM(3, 4)
    before = lstm(X)
    for call in (lstm, lstm.forward, lstm.trace):
        assert_refused(lambda call=call: call(**{"x": X} | arguments), *words)
    assert_same(lstm(X), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("truncate", value) for value in (0, -2, 1.5)),
        *(("checkpoint", value) for value in (-2, 1.5, "yes")),
        *(("rng", value) for value in ("seed", 0.5)),
    ],
)
def test_a_bad_training_option_is_refused(name, value):
    assert_refused(lambda: lf.LSTM(3, 4, 2, dropout=0.5).forward(X, **{name: value}), name)


def test_windows_longer_than_any_sequence_change_nothing():
    case = problem(cell("lstm"))
    layer = case.layer()
    assert_close(case.train(layer, truncate=2**32 + 2, checkpoint=2**40), case.train(layer))


@pytest.mark.parametrize(
    "layer",
    [lf.GRU(3, 4), lf.Dense(3, 4), lf.Activation("tanh"), lf.Dropout(0.5), lf.MeanPool()],
    ids=lambda layer: type(layer).__name__,
)
def test_gradients_of_the_wrong_shape_are_refused_and_never_broadcast(layer):
    y, _, backward = layer.forward(X)
    for dy in (y[:1], y[..., :1], y[0], y.swapaxes(0, 1)):
        assert_refused(lambda dy=dy: backward(dy), "dy")


def test_a_state_of_the_wrong_kind_is_refused():
    gru = lf.GRU(3, 4)
    y, _, backward = gru.forward(X)
    assert_refused(lambda: gru(X, (H, H)), "state")
    assert_refused(lambda: backward(y, H[:, :1]), "dstate")
    assert_refused(lambda: lf.Dense(3, 4)(X, H), "state")
    assert_refused(lambda: lf.Sequential(gru, lf.Dense(4, 1))(X, [H]), "state", "2", "1")


@pytest.mark.parametrize("token", [-1, 5, 2**32, 2**32 + 1])
def test_a_token_out_of_range_is_refused(token):
    embedding = lf.Embedding(5, 2)
    for call in (embedding, embedding.forward, lf.Sequential(embedding, lf.LSTM(2, 3))):
        assert_refused(lambda call=call: call([[0, token]]), "(x|tokens)", str(token), "[45]")


def test_fractional_tokens_are_refused():
    assert_refused(lambda: lf.Embedding(5, 2)([[0, 1.5]]), "(x|tokens)")


def test_other_layers_refuse_a_wrong_width_or_length():
    assert_refused(lambda: lf.Dense(7, 4)(X), "x", "7", "3")
    for layer in (lf.Dense(3, 4), lf.LastPool(), lf.MeanPool(), lf.MaxPool()):
        assert_refused(lambda layer=layer: layer(X, lengths=[2, 6]), "lengths", "5", "6")


BAD_OPTIONS = [
    *(
        (lf.LSTM, {name: value})
        for name in ("input_size", "hidden_size", "num_layers")
        for value in (0, -1, 2.5, "3")
    ),
    *(
        (lf.LSTM, {name: value})
        for name in ("dropout", "recurrent_dropout")
        for value in (-0.1, 1.5, np.nan)
    ),
    *((lf.LSTM, {name: value}) for name in ("gate_clip", "cell_clip") for value in (-1.0, np.nan)),
    *((lf.LSTM, {"dtype": value}) for value in ("float16", "int32", "text")),
    *(
        (lf.LSTM, {"activation": value})
        for value in ("swish", ("leaky_relu", 1, 2, 3), ("scaled_tanh", "a", "b"))
    ),
    (lf.LSTM, {"backend": "gpu"}),
    (lf.LSTM, {"seed": -1}),
    (lf.LSTM, {"init": "zeros"}),
    (lf.LSTM, {"chrono_steps": None, "init": "chrono"}),
    (lf.LSTM, {"proj_size": -1}),
    (lf.LSTM, {"forget_gate": "tied"}),
    (lf.LSTM, {"peephole": "dense"}),
    (lf.LSTM, {"peephole_gates": "ig", "peephole": "diagonal"}),
    (lf.LSTM, {"layer_norm": "input"}),
    (lf.LSTM, {"gate_activation": "swish"}),
    (lf.LSTM, {"output_activation": "swish"}),
    (lf.LSTM, {"reverse": True, "bidirectional": True}),
    (lf.GRU, {"proj_size": 2}),
    (lf.GRU, {"peephole": "diagonal"}),
    (lf.RNN, {"nonlinearity": "swish"}),
]


@pytest.mark.parametrize(
    ("kind", "options"), BAD_OPTIONS, ids=lambda v: getattr(v, "__name__", str(v))
)
def test_a_bad_option_is_refused_by_name(kind, options):
    arguments = {"input_size": 3, "hidden_size": 4, "num_layers": 2} | options
    assert_refused(lambda: kind(**arguments), next(iter(options)))


def test_other_layers_refuse_bad_options_by_name():
    assert_refused(lambda: lf.Dense(3, 0), "output_size")
    assert_refused(lambda: lf.Embedding(0, 3), "num_embeddings")
    assert_refused(lambda: lf.Dropout(1.5), "p")
    assert_refused(lambda: lf.Activation("swish"), "swish")
    assert_refused(lambda: lf.Sequential(lf.Dense(3, 4), np.tanh), "layers?")


def test_numpy_integers_serve_as_sizes():
    assert lf.LSTM(np.int64(3), np.int32(4), np.uint8(1))(X)[0].shape == (2, 5, 4)


@pytest.mark.parametrize("missing", [None, np.nan])
@pytest.mark.parametrize("index", [0, 2])
def test_a_missing_sequence_in_a_list_is_named(missing, index):
    x = [np.zeros((steps, 3)) for steps in (4, 2, 5)]
    x[index] = missing
    with pytest.raises(ValueError, match=rf"x\[{index}\] is {missing}, where others are sequences"):
        lf.GRU(3, 2)(x)
