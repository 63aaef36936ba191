"""Convolutions, pools and reshapes along time, in each way that a model can be used."""

import copy
import pickle

import numpy as np
import pytest
from cases import CAUSAL_WINDOWS, OTHER_WINDOWS, SAME_WINDOWS, label, model, part
from support import arrays, assert_close, assert_same, generator, problem, refusing

import lstmfast as lf
from lstmfast.graph import windows

ALL = SAME_WINDOWS + OTHER_WINDOWS
FREE = [make for make in ALL if "Reshape-(3" not in make.label]


def normal(*shape):
    return generator(shape).standard_normal(shape)


@pytest.mark.parametrize("make", FREE, ids=label)
def test_a_sequence_gives_the_same_alone_as_in_a_padded_batch(make):
    case = problem(make, 5, 12, ragged=True).poisoned()
    layer = case.layer()
    together = layer(case.x, lengths=case.lengths)[0]
    assert_same(layer(case.x, lengths=case.lengths)[0], together)
    for row, length in enumerate(case.lengths):
        alone = layer(case.x[row, :length])[0]
        if not layer.pools:
            assert len(alone) == layer.output_lengths(length)
            assert not together[row, len(alone) :].any()
        assert_close(alone, together[row, : len(alone)])


@pytest.mark.parametrize("make", ALL, ids=label)
def test_checkpoints_and_long_calls_change_no_result(make, monkeypatch):
    case = problem(make, 3, 53, ragged=True)
    layer = case.layer()
    whole = case.train(layer)
    assert_close(case.train(layer, checkpoint=5), whole)
    monkeypatch.setattr(windows, "WINDOW_ELEMENTS", 1)
    monkeypatch.setattr(windows, "MIN_WINDOW_ROWS", 1)
    assert_close(case.infer(case.layer()), {"y": whole["y"], "state": whole["state"]})


@pytest.mark.parametrize("make", SAME_WINDOWS, ids=label)
def test_truncation_and_resets_match_the_reference(make):
    case = problem(make, 3, 11, ragged=True, resets=True)
    for own in (case, case.but(resets=None)):
        for checkpoint in (False, 3):
            found = own.train(own.layer(), truncate=4, checkpoint=checkpoint)
            assert_close(found, own.expected(truncate=4))


@pytest.mark.parametrize("make", CAUSAL_WINDOWS, ids=label)
def test_a_causal_convolution_streams_in_any_chunks(make):
    case = problem(make, 3, 23)
    layer = case.layer()
    y, state = layer(case.x)
    stream = layer.stream()
    x = case.x[0]
    pieces = [stream.run(x[:1]), stream.run(x[1:1]), [stream.step(x[1])], stream.run(x[2:19])]
    pieces.append(pickle.loads(pickle.dumps(stream)).run(x[19:]))
    assert_close(np.concatenate(pieces), y[0])
    streams = [layer.stream() for _ in case.x]
    assert_close(np.stack([lf.step_many(streams, case.x[:, t]) for t in range(23)], 1), y)
    first, between = layer(case.x[:, :2])
    rest, last = layer(case.x[:, 2:], between)
    assert_close([np.concatenate([first, rest], 1), last], [y, state])


def resampling_graph(library, **options):
    x = lf.Input((None, 3))
    strided = lf.Conv1D(3, 4, 3, stride=2, padding="causal", seed=0, **options)(x)
    h = strided + lf.GRU(3, 4, seed=0, **options)(x[:, ::2])
    return lf.Graph(x, {"slow": h, "fast": lf.Upsample1D(3)(h)})


RESAMPLING = [
    model(part("Conv1D", 3, 4, 4)),
    model(part("Conv1D", 3, 3, 2, stride=5, groups=3, padding=(3, 0))),
    model(part("Conv1D", 3, 4, 3, stride=2, dilation=3, padding="causal"), part("Upsample1D")),
    model(part("Crop1D", 3), part("Reshape", (-1, 4), input_size=3), part("LSTM", 4, 2)),
    model(part("Pad1D", 4), part("Conv1D", 3, 4, 3, dilation=2), part("GRU", 4, 2)),
    model(part("Dense", 3, 4), part("AveragePool1D", 4, stride=1, padding="causal")),
    model(
        part("Conv1D", 3, 5, 3),
        part("MaxPool1D", 3, stride=2, padding="causal"),
        part("GRU", 5, 4),
        part("Conv1D", 4, 2, 2, padding="causal"),
    ),
    resampling_graph,
]


@pytest.mark.parametrize("make", RESAMPLING, ids=range(len(RESAMPLING)))
def test_a_stream_gives_each_step_as_soon_as_it_is_complete(make, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ELEMENTS", 1)
    monkeypatch.setattr(windows, "MIN_WINDOW_ROWS", 1)
    layer, x = make(lf, dtype="float64"), normal(3, 60, 3)
    keeps_pace = make in RESAMPLING[4:6]
    streams, found = [layer.stream() for _ in x], [[] for _ in x]

    def check(row, steps):
        given = [arrays(piece) for piece in found[row]]
        joined = {name: np.concatenate([piece[name] for piece in given]) for name in given[0]}
        assert_close(joined, arrays(layer(x[row, :steps])[0]))

    # The streams get out of step with each other, and are then advanced together.
    for row, start in enumerate([1, 2, 37]):
        found[row] += [streams[row].run(x[row, :0]), streams[row].run(x[row, :start])]
        check(row, start)
    for t in range(9):
        y = lf.step_many(streams, x[range(3), [1 + t, 2 + t, 37 + t]])
        for row in range(3):
            found[row].append(y[row : row + 1] if keeps_pace else y[row])
    check(1, 11)
    check(2, 46)
    stream = pickle.loads(pickle.dumps(streams[0]))
    y = stream.step(x[0, 10])
    found[0] += [y[None] if keeps_pace else y, layer.stream(stream.state).copy().run(x[0, 11:])]
    check(0, 60)
    stream.reset()
    assert_close(stream.run(x[1]), layer(x[1])[0])


def test_a_stream_of_a_classifier_ends_on_its_result():
    network = lf.Sequential(
        lf.Embedding(9, 3), lf.Conv1D(3, 4, 3), lf.MaxPool1D(), lf.GRU(4, 2, return_sequences=False)
    )
    ids, stream = generator("ids").integers(9, size=21), network.stream()
    with refusing("9"):
        stream.run([1, 2, 3, 9])
    with refusing("windows"):
        stream.state = {"steps": 1}
    assert_close(stream.run(ids)[-1], network(ids)[0], 1e-6)


@pytest.mark.parametrize("make", ALL[::2], ids=label)
def test_saved_and_copied_models_give_the_same(make, tmp_path):
    case = problem(make, 2, 9)
    layer = case.layer()
    lf.save(layer, tmp_path / "model")
    for twin in (lf.load(tmp_path / "model"), copy.deepcopy(layer)):
        assert repr(twin) == repr(layer)
        assert_same(case.infer(twin), case.infer(layer))


def test_time_can_be_the_first_axis():
    def make(**layout):
        conv = lf.Conv1D(3, 4, 3, stride=2, seed=0)
        return lf.Sequential(conv, lf.MaxPool1D(), lf.GRU(4, 5, seed=0, **layout), lf.Upsample1D())

    x, lengths = normal(3, 15, 3), [15, 2, 9]
    y, _, backward = make().forward(x, lengths=lengths)
    other = make(batch_first=False)
    z, _, other_backward = other.forward(x.swapaxes(0, 1), lengths=lengths)
    assert_same(z.swapaxes(0, 1), y)
    for _ in range(2):
        assert_same(other(x.swapaxes(0, 1).astype("f", order="C"), lengths=lengths)[0], z)
    assert_close(other_backward(z)[0].swapaxes(0, 1), backward(y)[0], 1e-6)


@pytest.mark.parametrize("precision, tolerance", [("int16", 1e-3), ("int8", 5e-2)])
def test_a_quantized_convolution_multiplies_integers(precision, tolerance, tmp_path):
    network = lf.Sequential(
        lf.Conv1D(24, 128, 9, padding="causal", seed=0),
        lf.BatchNorm(128),
        lf.Conv1D(128, 64, 3, groups=2, padding="causal", seed=1),
        lf.LayerNorm(64),
    )
    x, small = normal(2, 20, 24), lf.quantize(network, precision)
    assert small.parameters()["0.weight"].dtype == precision
    assert_close(small(x)[0], network(x)[0], tolerance)
    assert_close(small.stream().run(x[0]), small(x)[0][0], 1e-6)
    lf.save(small, tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    assert_same(loaded(x), small(x))
    loaded.load_parameters(network.parameters())
    assert_same(loaded(x), small(x))


@pytest.mark.parametrize(
    "layer",
    [
        part("Conv1D", 3, 4, 3, padding="causal"),
        part("Conv1D", 3, 3, 4, groups=3, padding="same"),
        part("Conv1D", 3, 4, 1),
        part("AveragePool1D", 3, stride=1, padding="same"),
    ],
    ids=str,
)
def test_windows_skip_masked_steps(layer):
    inner, x = model(layer)(lf, dtype="float64"), normal(1, 9, 3)
    live = np.array([0, 1, 1, 0, 0, 1, 1, 1, 0], bool)
    x[0, ~live] = 0
    y, _, backward = lf.Sequential(lf.Masking(), inner).forward(x)
    short, _, short_backward = inner.forward(x[:, live])
    assert_close(y[:, live], short)
    assert not y[:, ~live].any()
    (dx, _, grads), (short_dx, _, short_grads) = backward(y + 1), short_backward(short + 1)
    assert_close([dx[:, live], *grads.values()], [short_dx, *short_grads.values()])


def test_a_mask_that_is_not_everywhere_ends_at_a_window():
    x, rest = normal(2, 9, 3), [lf.MaxPool1D(), lf.GRU(3, 4)]
    x[:, 2:6] = 0
    masked = lf.Sequential(lf.Masking(everywhere=False), *rest)
    assert_same(masked(x)[0], lf.Sequential(rest)(x)[0])
    with refusing("MaxPool1D changes the count of steps"):
        lf.Sequential(lf.Masking(), *rest)(x)


def test_a_maximum_keeps_nan_and_gives_a_tie_to_the_first_step():
    x = np.array([[1.0], [1.0], [np.nan], [5.0], [-np.inf], [-np.inf]])
    y, _, backward = lf.MaxPool1D().forward(x)
    np.testing.assert_array_equal(y.ravel(), [1, np.nan, -np.inf])
    assert backward(np.ones((3, 1)))[0].ravel().tolist() == [1, 0, 1, 0, 1, 0]


def test_reshapes_keep_the_order_of_the_numbers():
    x = normal(2, 6, 4)
    for shape in [(24,), (6, 4), (3, 8), (8, 3), (-1, 3), (6, 2, 1, 2), (2, 3, 2, 2)]:
        assert_same(lf.Reshape(shape)(x)[0], x.reshape(2, *shape))
    assert_same(lf.Flatten((6, 4))(x)[0], x.reshape(2, 24))
    assert_same(lf.Flatten((6, 4))(x[:, :5], lengths=[5, 5])[0][:, 20:], np.zeros((2, 4)))
    for steps in (5, 7):
        with refusing(f"needs 6 steps .* has {steps}"):
            lf.Flatten((6, 4))(normal(2, steps, 4))
    with refusing("needs 6 steps .* sequence 1 has 7"):
        lf.Flatten((6, 4))(normal(2, 7, 4), lengths=[6, 7])


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: lf.Conv1D(4, 6, 3, groups=4), "groups must divide"),
        (lambda: lf.Conv1D(4, 6, 0), "kernel_size"),
        (lambda: lf.Conv1D(4, 6, 3, padding="full"), "padding must be"),
        (lambda: lf.Conv1D(4, 6, 3, padding=(1, 2, 3)), "padding must be"),
        (lambda: lf.Conv1D(4, 6, 3, padding=-1), "padding must be"),
        (lambda: lf.Conv1D(4, 6, 3, dilation=2**28), "must span at most"),
        (lambda: lf.MaxPool1D(2, padding=2), "less than the size"),
        (lambda: lf.Reshape((3, -1)), "shape's size"),
        (lambda: lf.Reshape((0, 2)), "shape must have"),
        (lambda: lf.Reshape((7,))(normal(2, 3, 2)), "cannot reshape steps of 2"),
        (lambda: lf.Repeat(3)(normal(2, 3)), "Repeat takes a vector"),
        (lambda: lf.Sequential(lf.MeanPool(), lf.MaxPool1D()), "needs a time axis"),
        (lambda: lf.MaxPool1D()(normal(4, 2), resets=[0, 0, 1, 0]), "resets and truncate"),
        (
            lambda: lf.Sequential(lf.MaxPool1D(), lf.GRU(2, 2)).forward(normal(8, 2), truncate=2),
            "resets and truncate",
        ),
        (lambda: lf.Conv1D(2, 2, 3, padding="same").stream(), "cannot stream"),
        (lambda: lf.LSTM(2, 2, activation="gelu"), "activation must be"),
    ],
)
def test_what_cannot_work_is_refused(make, cause):
    with refusing(cause):
        make()
