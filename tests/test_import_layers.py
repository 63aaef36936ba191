"""Masking, Merge, Flip and Softmax: the layers that imported models need."""

import copy

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support import (
    Problem,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    generator,
    map_state,
    random_weights,
)

import lstmfast as lf
from lstmfast.layers.joined_pooling import POOLINGS

F64 = {"dtype": "float64"}
WAYS = [{}, {"reverse": True}, {"bidirectional": True}]
MODELS = {
    "softmax": lambda: [lf.GRU(3, 4, **F64), lf.Softmax()],
    "log softmax": lambda: [lf.Softmax(log=True), lf.GRU(3, 4, **F64)],
    "flip": lambda: [lf.Flip(), lf.GRU(3, 4, **F64), lf.Flip()],
    **{
        mode: lambda mode=mode: [lf.GRU(3, 4, bidirectional=True, **F64), lf.Merge(4, mode)]
        for mode in ("sum", "mean", "product")
    },
}
MASKED = {
    **{
        f"{fill} {way}": lambda fill=fill, way=way: [
            lf.Masking(tokens=True, fill=fill),
            lf.Embedding(3, 3, **F64),
            lf.LSTM(3, 4, 2, **way, **F64),
        ]
        for fill in ("previous", "zeros")
        for way in WAYS
    },
    **{
        name: lambda first_only=first_only, last=last: [
            lf.Masking(tokens=True, first_only=first_only),
            lf.Embedding(3, 3, **F64),
            lf.GRU(3, 4, **F64),
            last(),
        ]
        for name, first_only, last in [
            ("mean", False, lf.MeanPool),
            ("max", False, lf.MaxPool),
            ("joined", False, lambda: lf.JoinedPool(4, POOLINGS, direction="forward", **F64)),
            ("flipped", False, lambda: lf.Sequential(lf.Flip(), lf.RNN(4, 2, **F64))),
            ("pooled", False, lambda: lf.RNN(4, 2, return_sequences=False, **F64)),
            ("first only", True, lambda: lf.RNN(4, 2, **F64)),
        ]
    },
}


def case_of(layers, time=6):
    model, rng = lf.Sequential(*layers), generator(time)
    shapes = {name: array.shape for name, array in model.parameters().items()}
    model.load_parameters(weights := random_weights(shapes, rng, "float64"))
    x = rng.integers(3, size=(4, time)) if model.takes_tokens else rng.normal(size=(4, time, 3))
    y, state = model(x)
    state, dstate = (map_state(lambda a: rng.normal(size=a.shape), state) for _ in range(2))
    lengths = np.array([time, 0, time - 2, time])
    return Problem(None, "float64", weights, x, state, rng.normal(size=y.shape), dstate, lengths)


@pytest.mark.parametrize("make", [*MODELS.values(), *MASKED.values()], ids=[*MODELS, *MASKED])
def test_gradients_padding_checkpoints_and_files(make, tmp_path):
    model = lf.Sequential(*make())
    case = case_of(model)
    result = case.train(model)
    assert_same(case.poisoned().train(model), result)
    assert_close(case.train(model, checkpoint=2), result)
    if not model.pools:
        assert not result["y"][case.padding()].any()
    lf.save(model, tmp_path / "model")
    assert_same(case.infer(lf.load(tmp_path / "model")), case.infer(model))
    assert_gradients_match_differences(case, model)


@pytest.mark.parametrize("make", MASKED.values(), ids=MASKED)
def test_masks_hold_across_the_windows_of_long_inference(make, monkeypatch):
    model = lf.Sequential(*make())
    case = case_of(model, time=50)
    whole = case.infer(model)
    monkeypatch.setattr("lstmfast.graph.windows.WINDOW_ELEMENTS", 1)
    monkeypatch.setattr("lstmfast.graph.windows.MIN_WINDOW_ROWS", 1)
    # A copy has not yet learnt that calls of this size need no windows.
    assert_close(case.infer(copy.deepcopy(model)), whole)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("batch_first", [True, False])
def test_masked_steps_are_as_if_removed(way, batch_first):
    rnn = lf.LSTM(2, 3, batch_first=batch_first, seed=0, **way, **F64)
    x, live = generator().normal(size=(6, 2)), np.array([0, 1, 1, 0, 1, 0], bool)
    x[~live] = -1
    y, (_, state), backward = lf.Sequential(lf.Masking(-1, fill="zeros"), rnn).forward(x)
    alone, alone_state, alone_backward = rnn.forward(x[live])
    dx = backward(np.ones_like(y))[0]
    assert_close([y[live], state, dx[live]], [alone, alone_state, alone_backward(1 + 0 * alone)[0]])
    assert not y[~live].any() and not dx[~live].any()


@pytest.mark.parametrize("fill", ["previous", "zeros"])
@pytest.mark.parametrize("flips", [0, 1])
def test_every_pooling_skips_masked_steps(fill, flips):
    query = {"query": np.linspace(-2, 2, 6)}
    layers = [
        *[lf.Flip()] * flips,
        lf.LSTM(2, 3, bidirectional=True, seed=0, **F64),
        lf.JoinedPool(6, POOLINGS, direction="both", parameters=query, **F64),
    ]
    x, live = generator().normal(size=(7, 2)), np.array([0, 0, 1, 1, 0, 1, 0], bool)
    masked = lf.Sequential(lf.Masking(fill=fill), *layers)(x * live[:, None])[0]
    assert_close(masked, lf.Sequential(*layers)(x[live])[0])


def test_a_file_without_everywhere_keeps_its_results(tmp_path):
    model = lf.Sequential(masking := lf.Masking(), lf.MaxPool())
    assert model([[-2.0], [0.0]])[0] == -2
    del masking._config["everywhere"]
    lf.save(model, tmp_path / "model")
    assert lf.load(tmp_path / "model")([[-2.0], [0.0]])[0] == 0


def test_a_masked_step_repeats_the_output_before_it():
    model = lf.Sequential(lf.Masking(), lf.GRU(1, 2, seed=0))
    y, _ = model([[0], [1], [0], [0], [2]], [None, [[5, 6]]])
    assert_same([y[0], y[2], y[3]], [np.array([5.0, 6.0]), y[1], y[1]])


def test_a_stream_holds_its_state_over_masked_steps():
    model = lf.Sequential(*MASKED["previous {}"](), lf.Merge(2), lf.Softmax())
    tokens, stream = [0, 1, 0, 0, 2, 1, 0], model.stream()
    assert_close(np.array([stream.step(token) for token in tokens]), model(tokens)[0])


@pytest.mark.parametrize("width", [1, 3])
def test_time_major_batches_give_the_same_results(width):
    x, results = generator().normal(size=(2, 5, 3)), []
    for batch_first in (True, False):
        rnn = lf.GRU(3, width, bidirectional=True, batch_first=batch_first, seed=0, **F64)
        head = lf.Dense(width, 2, seed=0, **F64)
        model = lf.Sequential(lf.Masking(), rnn, lf.Merge(width), lf.Softmax(), lf.Flip(), head)
        order = (0, 1, 2) if batch_first else (1, 0, 2)
        y, _, backward = model.forward(x.transpose(order))
        dx, _, grads = backward(y)
        results.append([y.transpose(order), dx.transpose(order), grads])
    assert_close(*results)


def test_outputs_are_those_of_the_definitions():
    x = generator().normal(size=(2, 3, 4)) * 400
    assert_close(lf.Softmax()(x)[0], softmax(x, -1))
    assert_close(lf.Softmax(log=True)(x)[0], log_softmax(x, -1))
    assert_same(lf.Flip()(x)[0], x[:, ::-1])
    assert_same(lf.Flip(batch_first=False)(x)[0], x[::-1])
    halves = x.reshape(2, 3, 2, 2)
    for mode, expected in {"sum": np.sum, "mean": np.mean, "product": np.prod}.items():
        assert_close(lf.Merge(2, mode)(x)[0], expected(halves, 2))


def test_last_pool_follows_a_flip():
    rnn, x = lf.GRU(3, 4, seed=0), generator().normal(size=(2, 5, 3))
    assert_same(lf.Sequential(rnn, lf.Flip(), lf.LastPool())(x)[0], rnn(x)[1][0])


def test_what_has_no_meaning_is_refused():
    with pytest.raises(ValueError, match="must come before"):
        lf.Sequential(lf.GRU(2, 2), lf.Masking())
    with pytest.raises(ValueError, match="gets token ids"):
        lf.Sequential(lf.Masking(tokens=True), lf.GRU(2, 2))
    for layer in (lf.Masking(), lf.Flip()):
        with pytest.raises(ValueError, match="resets"):
            lf.Sequential(layer, lf.GRU(1, 2))([[1.0], [2.0]], resets=[False, True])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "at least one layer"),
        ([lf.Dropout(), lf.Embedding(3, 2)], r"1 \(Embedding\) takes token ids"),
        ([lf.MeanPool(), lf.GRU(2, 2)], r"1 \(GRU\) needs a time axis"),
        ([lf.GRU(2, 3), lf.Dense(2, 2)], r"1 \(Dense\) takes 2 features, but gets 3"),
        ([lf.Dense(2, 2)] * 2, r"1 \(Dense\) is already in the model"),
        ([lf.Softmax(), lf.Flatten((2, 2, 1))], r"0 \(Softmax\) gets frames"),
        (
            [lf.GRU(2, 2, bidirectional=True), lf.Merge(2), lf.LastPool()],
            r"2 \(LastPool\) gets features that mix both directions",
        ),
    ],
)
def test_a_layer_that_does_not_fit_its_place_is_named(layers, message):
    with pytest.raises(ValueError, match=message):
        lf.Sequential(*layers)
