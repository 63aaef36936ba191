"""A model plans once. Plain arrays then reach the plan without Python, and others through it."""

import copy
import gc
import weakref

import numpy as np
import pytest
import scipy.special
from support import IS_FREE_THREADED, arrays, assert_same, generator

import lstmfast as lf


class Subclass(np.ndarray):
    """Takes the general path."""


def models(**layout):
    yield lf.GRU(3, 5, **layout)
    yield lf.LSTM(3, 5, 3, bidirectional=True, dropout=0.5, proj_size=2, **layout)
    yield lf.LSTM(3, 5, 2, bidirectional=True, return_sequences=False, **layout)
    yield lf.Sequential(lf.Dense(3, 4), lf.Sequential(lf.RNN(4, 4, 2, **layout), lf.Softmax()))
    yield lf.Sequential(lf.GRU(3, 4, **layout), lf.Flip(**layout), lf.Dense(4, 2))
    yield lf.Sequential(lf.LSTM(3, 4, **layout), lf.MeanPool(**layout), lf.Dense(4, 2))
    yield from (lf.MaxPool(**layout), lf.MeanPool(**layout), lf.Softmax(), lf.Dropout(0.5))
    yield lf.Sequential(lf.Masking(), lf.GRU(3, 4, bidirectional=True, **layout), lf.Merge(4))
    for tokens in (4, 400):
        yield lf.Sequential(lf.Embedding(tokens, 3), lf.LSTM(3, 4, **layout), lf.Dense(4, 2))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("leading", [(6,), (1,), (2, 6), (1, 6), (6, 1)])
def test_a_compiled_call_gives_the_bits_of_the_general_path(leading, batch_first):
    for model in models(batch_first=batch_first):
        rng, state = generator(), None
        x = rng.integers(4, size=leading) if model.takes_tokens else rng.random((*leading, 3), "f")
        batch, time = (
            (1, *leading) if len(leading) == 1 else leading[:: 1 if model.batch_first else -1]
        )
        ragged = rng.integers(time + 1, size=batch)
        for lengths in (None, None, ragged, ragged.tolist(), ragged.astype(np.int32)):
            given = {path: array.copy() for path, array in arrays(state).items()}
            general = model(x.view(Subclass), state, lengths)
            short = model._cache.calls.call(x, state, lengths)
            assert_same(short, general, repr(model))
            assert type(short[1]) is type(general[1])
            assert short[0].flags.writeable and not np.shares_memory(short[0], x)
            assert short[0].flags.c_contiguous >= general[0].flags.c_contiguous
            assert_same(list(arrays(state).values()), list(given.values()))
            state = short[1]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("leading", [(6,), (2, 6), (6, 1)])
def test_compiled_training_gives_the_bits_of_the_general_path(leading, batch_first):
    for model in models(batch_first=batch_first):
        rng, state = generator(), None
        x = rng.integers(4, size=leading) if model.takes_tokens else rng.random((*leading, 3), "f")
        batch, time = (
            (1, *leading) if len(leading) == 1 else leading[:: 1 if model.batch_first else -1]
        )
        for lengths in (None, rng.integers(time + 1, size=batch), [time - 1] * batch):
            *general, general_backward = model.forward(x.view(Subclass), state, lengths, 5)
            dy, dstate = rng.random(general[0].shape, "f"), state
            expected = general_backward(dy.view(Subclass), dstate)
            own_x, own_lengths = x.copy(), copy.copy(lengths)
            *short, backward = model._cache.trainer.call(model, own_x, state, own_lengths, 5)
            assert_same(short, general, repr(model))
            # Backward reads nothing that the caller gave or got.
            own_x[...] = short[0][...] = 0
            if lengths is not None:
                own_lengths[0] = 0
            assert_same(backward(dy, dstate), expected, repr(model))
            state = short[1]


def test_compiled_training_follows_updates_and_leaves_the_rest_to_python(monkeypatch):
    model = lf.Sequential(lf.Embedding(9, 4), lf.GRU(4, 4), lf.BatchNorm(4), lf.Dense(4, 2))
    few, many = np.ones((2, 2), int), np.ones((9, 9), int)
    for x, other in [(few, many), (many, few)]:
        model.forward(x)
        # One of the two has its embedding folded.
        assert model._cache.trainer.call(model, other, None, None, None) is None
    with pytest.raises(ValueError, match="from 0 to 8, got 9 in sequence 0 at step 0"):
        model.forward(9 * many)
    with pytest.raises(ValueError, match="lengths must be from 0 to 9"):
        model.forward(many, None, [10] * 9)
    twin, x = copy.deepcopy(model), generator().integers(9, size=(9, 9))
    for own, given in [(twin, x.tolist()), (model, x)]:
        optimizer = lf.SGD(own, 0.001)
        for _ in range(3):
            y, _, backward = own.forward(given)
            optimizer.step(backward(np.tanh(y))[2])
        monkeypatch.setattr(lf.Sequential, "_train", None)
    assert_same(model.parameters(), twin.parameters())


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("lengths", [[4, 0, 6], [3, 3, 3], [2]])
def test_a_list_of_plain_sequences_is_padded_without_python(lengths, batch_first):
    for model in models(batch_first=batch_first):
        rng = generator()
        x = [
            rng.integers(4, size=n) if model.takes_tokens else rng.random((n, 3), "f")
            for n in lengths
        ]
        general = model([own.view(Subclass) for own in x])
        assert_same(model._cache.calls.call(x, None, None), general, repr(model))


def test_a_list_of_unlike_sequences_is_converted_or_refused():
    gru, x = lf.GRU(3, 4), [np.ones((2, 3), "f"), np.ones((5, 3), "f")]
    expected = gru(x)
    for other in (np.ones((5, 3)), np.ones((5, 6), "f")[:, ::2], np.ones((5, 3), ">f4")):
        assert_same([gru([x[0], other]), gru([other, x[0]])[0][::-1]], [expected, expected[0]])
    with pytest.raises(ValueError, match=r"x\[1\] must be a sequence with steps of shape \(3,\)"):
        gru([x[0], np.ones((5, 2), "f")])
    with pytest.raises(ValueError, match="lengths must be None"):
        gru(x, None, [1, 1])


@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (2, 3, 4)])
def test_a_dense_layer_takes_any_leading_axes(leading):
    dense, x = lf.Dense(3, 2), generator().random((*leading, 3), "f")
    assert_same(dense(x), dense(x.tolist()))


def test_a_call_follows_the_weights_of_an_inner_layer():
    model, x = lf.Sequential(lf.GRU(3, 4), lf.Dense(4, 2)), np.ones((5, 3), "f")
    model(x)
    model[1].load_parameters({"weight": np.zeros((2, 4)), "bias": [1, 2]})
    assert_same(model(x)[0], np.tile([1, 2], (5, 1)))


def test_a_model_that_was_called_is_freed_at_once():
    model = lf.LSTM(3, 4)
    model(np.ones((5, 3), "f"))
    alive = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def use_in_every_way(model, batch, time):
    x, stream = generator().integers(9, size=(batch, time)), model.stream()
    model(x), model(x, None, [time] * batch), stream.step(1), stream.run(x[0])
    lf.step_many([model.stream() for _ in x], x[:, 0]), lf.generate(model, x[0], 3)
    y, _, backward = model.forward(x)
    return backward(y)[2]


def test_new_shapes_and_new_weights_need_no_new_plan(monkeypatch):
    model = lf.Sequential(lf.Embedding(9, 4), lf.LSTM(4, 4, 2), lf.Dropout(), lf.TiedDense(4, 9))
    optimizer = lf.Adam(model)
    # The embedding is folded for the second.
    for batch, time in [(1, 2), (5, 6)]:
        optimizer.step(use_in_every_way(model, batch, time))
    monkeypatch.setattr("lstmfast.graph.sections.plan", None)
    for batch, time in [(2, 3), (7, 1), (3, 40)]:
        optimizer.step(use_in_every_way(model, batch, time))


def test_an_update_of_one_model_leaves_the_streams_of_another_compiled(monkeypatch):
    ours, other, x = lf.GRU(3, 4), lf.GRU(3, 4), np.ones(3, "f")
    (stream := ours.stream()).step(x)
    monkeypatch.setattr(lf.Stream, "_step_in_general", None)
    other.load_parameters(other.parameters())
    assert_same(stream.step(x), ours(np.stack([x, x]))[0][1])


def test_an_update_of_one_layer_leaves_the_others_packed():
    model, x = lf.Sequential(lf.GRU(3, 4), lf.Dense(4, 2)), np.ones((5, 3), "f")
    model(x)
    (before,) = model[0]._weights.made.values()
    model[1].load_parameters(model[1].parameters())
    model(x)
    (after,) = model[0]._weights.made.values()
    assert after is before


def test_replaced_weights_are_freed_at_once():
    model = lf.Sequential(lf.Embedding(9, 4), lf.GRU(4, 4), lf.Dense(4, 9), lf.Softmax())
    use_in_every_way(model, 5, 6)
    alive = [weakref.ref(array.base) for array in model.parameters().values()]
    gc.disable()
    try:
        model.load_parameters(model.parameters())
        assert not any(array() is not None for array in alive)
    finally:
        gc.enable()


def test_results_in_the_pools_memory_are_not_reused_while_a_view_lives():
    softmax, x = lf.Softmax(), generator().normal(size=(6, 4, 300, 19)).astype("f")
    views = []
    for own in x:
        y, _, backward = softmax.forward(own)
        assert not y.flags.owndata and y.flags.writeable and y.ctypes.data % 64 == 0
        views.append((y[1:], backward(own)[0][1:]))
    for own, (y, dx) in zip(x[:, 1:], views, strict=True):
        exact = scipy.special.softmax(own.astype("d"), -1)
        np.testing.assert_allclose(y, exact, atol=1e-6)
        np.testing.assert_allclose(dx, exact * (own - (own * exact).sum(-1)[..., None]), atol=1e-5)


def test_a_result_in_the_pools_memory_can_be_made_writeable_again():
    y = lf.Softmax()(np.zeros((4, 300, 19), "f"))[0]
    assert not y.flags.owndata
    y.setflags(write=False)
    y.setflags(write=True)


def test_a_plan_lists_its_jobs():
    def kinds(plan):
        return [" ".join(line.split()[1:3]) for line in str(plan).splitlines()]

    model = lf.Sequential(lf.Embedding(9, 4), lf.GRU(4, 4), lf.Dropout(), lf.MaxPool())
    assert kinds(model.plan()) == ["move look-up", "recur gru", "reduce max"]
    assert kinds(model.plan(np.ones((4, 9), int)))[0] == "map cast"
    assert "[5] to [5]" in str(lf.Softmax().plan(np.ones(5)))
    translator = lf.Seq2Seq(lf.GRU(3, 4), lf.GRU(2, 4), 5)
    for plan in (translator.plan(), translator.plan(np.ones((2, 3)))):
        assert "product attention" in kinds(plan)


def test_a_step_never_writes_to_a_result_that_is_still_in_use():
    model, x = lf.GRU(3, 4, seed=0), generator().normal(size=(40, 3)).astype("f")
    wanted, stream, kept, addresses = model(x)[0], model.stream(), {}, []
    for step, row in enumerate(x):
        y = stream.step(row)
        assert y.flags.writeable
        np.testing.assert_allclose(y, wanted[step], atol=1e-6, strict=True)
        addresses.append(y.ctypes.data)
        if step < 30 and step % 5 == 0:
            kept[step] = [y, y[:], memoryview(y)][step % 3]
        elif step == 11:
            weak = weakref.ref(y)
        elif step == 12:
            y.setflags(write=False)
        elif step == 13:
            y.resize(2, 2)
    # Only with a GIL is a dropped result used again.
    assert weak() is None and (IS_FREE_THREADED or addresses[-1] == addresses[-3])
    for step, y in kept.items():
        np.testing.assert_allclose(y, wanted[step], atol=1e-6)


def test_compiled_training_takes_the_precision_of_each_call():
    layer, x = lf.LSTM(64, 64, backend="packed"), generator().random((8, 16, 64), "f")
    general = {way: layer.forward(x.view(Subclass), precision=way)[0] for way in (None, "mixed")}
    for way in ("mixed", None, "mixed"):
        short = layer._cache.trainer.call(layer, x, None, None, None, way == "mixed")[0]
        assert_same([short, layer.forward(x, precision=way)[0]], [general[way]] * 2)
