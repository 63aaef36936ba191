"""Threads that race through every cache of a fresh model. They matter most without the GIL."""

import contextlib
import importlib
import os
import pkgutil
import sys

import numpy as np
import pytest
from support import IS_FREE_THREADED, assert_close, generator, in_threads

import lstmfast as lf

THREADS = 6
TURNS = int(os.environ.get("LSTMFAST_EXAMPLES", 200 if IS_FREE_THREADED else 10))
X = generator("concurrency").standard_normal((8, 12, 4)).astype("f")


def chain(seed):
    layers = lf.Conv1D(4, 8, 2, padding="causal", seed=seed), lf.LSTM(8, 8, seed=seed)
    return lf.Sequential(*layers, lf.LayerNorm(8), lf.Dense(8, 2, seed=seed))


def branching(seed):
    x = lf.Input((None, 4))
    return lf.Graph(x, lf.ops.tanh(x + lf.GRU(4, 4, seed=seed)(x)))


def imported(seed):
    pytest.importorskip("onnx")
    source = lf.to_onnx(lf.GRU(4, 4, seed=seed), lengths=False, state=False)
    return lf.from_onnx(source, time={"x": 1})


def use(model, way):
    """Each way gives some of the outputs of a call on X, and where they belong."""
    x, is_imported = X[:, : 1 + way % 5], isinstance(model, lf.layers.ImportedGraph)
    first = X[:, None, :1] if is_imported else X[:, 0]
    match way % 4:
        case 0:
            return model(x)[0], np.s_[:, : x.shape[1]]
        case 1:
            return model.stream().step(first[0]).ravel(), np.s_[0, 0]
        case 2:
            y = lf.step_many([model.stream() for _ in X], first)
            return y.reshape(len(X), -1), np.s_[:, 0]
    return model.forward(x)[0], np.s_[:, : x.shape[1]]


@pytest.mark.skipif(not IS_FREE_THREADED, reason="needs free-threaded Python")
def test_each_extension_leaves_the_gil_off():
    for module in pkgutil.iter_modules(lf.__path__, "lstmfast."):
        if module.name.startswith("lstmfast._") and not module.name.endswith("__"):
            importlib.import_module(module.name)
    assert not sys._is_gil_enabled()


@pytest.mark.parametrize("make", [chain, branching, imported])
def test_each_use_beside_reloads_gives_the_old_or_the_new_outputs(make):
    model, versions = make(0), [make(0), make(1)]
    expected = [version(X)[0] for version in versions]

    def work(index):
        for turn in range(TURNS):
            if index < 2 and turn % 8 == 7:
                model.load_parameters(versions[turn // 8 % 2 ^ index].parameters())
            y, place = use(model, index + turn)
            assert any(np.allclose(y, own[place], 0, 1e-5) for own in expected), (index, turn)

    in_threads(THREADS, work)


def test_a_reload_between_the_pieces_of_a_clip_waits_for_the_next_call(monkeypatch):
    model, new, x = imported(0), imported(1), X[:, :7]
    old_outputs, stepping, reloads = imported(0)(x)[0], type(model)._stepping, []

    def reloading(*arguments):
        found = stepping(*arguments)
        reloads.append(model.load_parameters(new.parameters()))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(type(model), "_stepping", reloading)
        assert_close(model(x)[0], old_outputs, 1e-6)
    assert len(reloads) == 3
    assert_close(model(x)[0], new(x)[0], 1e-6)


def test_each_step_on_a_shared_stream_happens_whole_or_is_refused():
    counter = lf.RNN(1, 1, nonlinearity="relu")
    counter.load_parameters(
        {k: np.ones_like(x) * ("weight" in k) for k, x in counter.parameters().items()}
    )
    stream, one = counter.stream(), np.ones(1, "f")

    def work(index):
        counts = []
        for _ in range(50 * TURNS):
            with contextlib.suppress(RuntimeError):
                y = lf.step_many([stream], one[None]) if index % 2 else stream.step(one)
                counts.append(y.item())
        return counts

    counts = sorted(count for own in in_threads(THREADS, work) for count in own)
    assert counts == list(range(1, len(counts) + 1)) and stream.state.item() == len(counts) > 0


def test_gradients_and_searches_from_many_threads_match_serial_ones():
    def make():
        encoder = lf.Sequential(lf.Embedding(9, 4, seed=0), lf.GRU(4, 6, seed=0))
        return lf.Seq2Seq(encoder, lf.GRU(4, 6, seed=0), num_tokens=7, seed=0)

    def work(model, index):
        ids = generator(index).integers(7, size=(1 + index, 5))
        y, _, backward = model.forward(ids, targets=ids)
        return backward(y)[2], model.decode(ids, max_length=4, beam_width=2).scores

    expected = [work(make(), index) for index in range(THREADS)]
    for _ in range(1 + TURNS // 20):
        model = make()
        assert_close(in_threads(THREADS, lambda index, m=model: work(m, index)), expected, 2e-5)
