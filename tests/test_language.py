"""Tied embeddings, perplexity and generation."""

import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support import assert_close, assert_same, engine, generator

import lstmfast as lf


def language_model(tokens=11, dtype="float64", backend="auto", bias=True, **options):
    shared = {"dtype": dtype, "backend": backend}
    return lf.Sequential(
        lf.Embedding(tokens, 8, std=2, dtype=dtype, seed=0),
        lf.LSTM(8, 8, 2, init="glorot", seed=1, **shared, **options),
        lf.Dropout(0.1),
        lf.TiedDense(8, tokens, bias=bias, **shared),
    )


def constant_model(logits):
    bias = {"weight": np.zeros((len(logits), 1)), "bias": logits}
    return lf.Sequential(lf.Embedding(len(logits), 1), lf.Dense(1, len(logits), parameters=bias))


def by_hand(model, prompt, count, temperature=1.0, top_k=None, top_p=1.0, seed=0):
    tokens, (logits, state) = [], model(prompt)
    for draw in np.random.default_rng(seed).random(count):
        order = np.argsort(-logits[-1], kind="stable")[:top_k]
        ranked = softmax(logits[-1][order].astype(float) / temperature)
        kept = np.zeros(logits.shape[1])
        kept[order] = ranked * (ranked.cumsum() - ranked < top_p)
        tokens.append(np.searchsorted(kept.cumsum(), draw * kept.sum(), "right"))
        logits, state = model(tokens[-1:], state)
    return tokens


# 2 steps leave the embedding as it is, and 30 fold it into the cell.
@pytest.mark.parametrize("steps", [2, 30])
@pytest.mark.parametrize("options", [{}, {"checkpoint": 4}, {"lengths": [2, 0, 1]}])
def test_a_tied_table_gets_the_sum_of_both_gradients(steps, options, backend):
    model, rng = language_model(backend=backend), generator(steps)
    tokens, dy = rng.integers(11, size=(3, steps)), rng.standard_normal((3, steps, 11))
    (y, _, backward), (plain_y, _, plain_backward) = (
        each.forward(tokens, rng=0, **options) for each in (model, model.untied())
    )
    expected = plain_backward(dy)[2]
    expected["0.weight"] += expected.pop("3.weight")
    assert_close((y, backward(dy)[2]), (plain_y, expected))
    assert list(backward(dy)[2]) == list(model.parameters())
    for frozen in (["0.weight"], ["3.bias"], ["0.weight", "3.bias"]):
        rest = {name: expected[name] for name in expected if name not in frozen}
        assert_close(backward(dy, frozen=frozen)[2], rest)


@pytest.mark.parametrize("bias", [True, False])
def test_a_tied_model_stays_tied_through_training_saving_and_streaming(bias, tmp_path):
    inner, text = language_model(bias=bias), np.arange(200).reshape(4, 50) % 7
    model = lf.Sequential(lf.Sequential(*list(inner)[:2]), inner[3])
    stream = model.stream()
    stream.step(0)
    options = {"optimizer": lf.Adam(model, 0.05), "epochs": 40, "progress": False}
    lf.fit(model, text[:, :-1], text[:, 1:], loss="cross_entropy", **options)
    assert lf.perplexity(model, text) < 1.1
    assert lf.generate(model, [0, 1, 2], 6, temperature=0).tolist() == [3, 4, 5, 6, 0, 1]

    lf.save(model, tmp_path / "model")
    stream.reset()
    assert_close(np.array([stream.step(token) for token in text[0]]), model(text[0])[0])
    for copy in (lf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same(copy.parameters(), model.parameters())
        copy[0][0].load_parameters({"weight": (table := np.eye(11, 8))})
        expected = copy[0](text)[0] @ table.T + copy.parameters().get("1.bias", 0)
        assert_close(copy(text)[0], expected)
    assert lf.plots.gradient_sizes(model, text).shape == (50,)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lf.TiedDense(3, 5)(np.ones(3)), "after the Embedding"),
        (lambda: lf.TiedDense(3, 5).stream(), "after the Embedding"),
        (lambda: lf.Sequential(lf.GRU(3, 3), lf.TiedDense(3, 5)), "layer 1 .* after the Embedding"),
        (lambda: lf.Sequential(lf.Embedding(6, 3), lf.TiedDense(3, 5)), r"\(3, 6\), got \(3, 5\)"),
    ],
)
def test_a_tied_layer_needs_an_embedding_of_its_size(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("batch_first", [True, False])
def test_perplexity_counts_each_token_once_in_any_form(batch_first, monkeypatch):
    monkeypatch.setattr("lstmfast.language.WINDOW_LOGITS", 1)
    model = language_model(batch_first=batch_first)
    padded, lengths = generator("texts").integers(11, size=(4, 50)), [50, 1, 20, 0]
    texts = [row[:length] for row, length in zip(padded, lengths, strict=True)]
    scores = [log_softmax(model(t[:-1])[0], axis=1)[range(len(t) - 1), t[1:]] for t in texts[::2]]
    expected = pytest.approx(np.exp(-np.concatenate(scores).mean()))
    assert lf.perplexity(model, texts) == expected
    assert lf.perplexity(model, padded if batch_first else padded.T, lengths) == expected
    assert lf.perplexity(lf.Sequential(model, lf.Softmax()), texts) == expected
    assert lf.perplexity(model, texts[0].tolist()) == pytest.approx(np.exp(-scores[0].mean()))
    with pytest.raises(ValueError, match="at least 2 tokens"):
        lf.perplexity(model, [3])


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3}, {"top_k": 2}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.9}],
    ids=str,
)
def test_generation_draws_what_a_loop_with_a_full_sort_draws(tokens, options, dtype, each_isa):
    model = language_model(tokens, dtype)
    found = lf.generate(model, [2, 0, 1], 40, seed=0, **options)
    assert found.tolist() == by_hand(model, [2, 0, 1], 40, **options)


@pytest.mark.parametrize("top_k", [None, 1, 31, 33, 200, 332])
@pytest.mark.parametrize("top_p", [1.0, 0.97, 1e-9])
def test_ties_and_banned_tokens_are_ranked_as_by_a_stable_sort(top_k, top_p, each_isa):
    logits = generator("ties").integers(-12, 3, 333).astype(float)
    logits[::7], logits[-1] = -np.inf, 3
    model, options = constant_model(logits), {"top_k": top_k, "top_p": top_p}
    assert lf.generate(model, [0], 30, seed=0, **options).tolist() == by_hand(
        model, [0], 30, **options
    )


@pytest.mark.parametrize("place", [0, 40, 69])
@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_is_found_in_any_place(place, wrong):
    model = constant_model(np.where(np.arange(70) == place, wrong, 0))
    with pytest.raises(FloatingPointError, match="not finite"):
        lf.generate(model, [0], 3, top_k=2)


def test_generation_is_the_same_on_a_team(backend):
    # Its output layer has several vectors of units to share.
    model = language_model(40, backend=backend)
    expected = by_hand(model, [4], 30)
    with engine(threads=2, split="units"):
        assert lf.generate(model, 4, 30, seed=0).tolist() == expected


def test_generation_is_the_same_on_any_path_through_the_engine(backend):
    model = language_model(backend=backend)
    expected = by_hand(model, [4], 30)
    for same in (
        lf.Sequential(model, lf.Softmax()),
        lf.Sequential(lf.Masking(-1, tokens=True), model),
    ):
        assert lf.generate(same, 4, 30, seed=0).tolist() == expected


def test_streams_give_the_same_outputs_after_generation_has_folded_the_embedding():
    model, tokens = language_model(), [3, 10, 0]
    stream, expected = model.stream(), model(tokens)[0]
    first = stream.step(3)
    lf.generate(model, 1, 5)
    assert_close(np.array([first, lf.step_many([stream], [10])[0], stream.run([0])[0]]), expected)
    with pytest.raises(ValueError, match="from 0 to 10, got 11"):
        stream.step(11)


def test_tokens_come_as_often_as_their_probability_says():
    model = constant_model([*np.log([0.1, 0.4, 0.2, 0.3]), -np.inf])
    for options, expected in [
        ({}, [1, 4, 2, 3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"top_p": 0.75}, [0, 4, 2, 3, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 1, "temperature": 1e30}, [0, 1, 0, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
    ]:
        counts = np.bincount(lf.generate(model, 0, 20_000, seed=0, **options), minlength=5)
        assert counts / 20_000 == pytest.approx(np.divide(expected, sum(expected)), 0.06), options
    assert set(lf.generate(constant_model([0.0] * 50), 0, 200, top_k=3)) == {0, 1, 2}


def test_generation_ends_with_a_stop_token_and_a_stream_goes_on_from_there():
    model, rng = language_model(), np.random.default_rng(5)
    whole, stream = lf.generate(model, [1, 2], 10_000, seed=5), model.stream()
    first = lf.generate(stream, [1, 2], sys.maxsize, stop={3, 7}, seed=rng)
    assert len(first) == 1 + np.isin(whole, [3, 7]).argmax()
    rest = lf.generate(stream, first[-1], 10_000 - len(first), seed=rng)
    assert_same(np.r_[first, rest], whole)


def test_ctrl_c_from_another_thread_ends_generation_and_leaves_the_stream_as_it_was():
    stream = language_model().stream()
    stream.step(3)
    before = stream.state
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            # Without the GIL released, the timer could not fire before this ends.
            lf.generate(stream, [1, 2], 10**8)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, handler)
    assert_same(stream.state, before)
    assert len(lf.generate(stream, 1, 5)) == 5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": []}, "prompt must hold at least one token"),
        ({"prompt": [1, 11]}, "prompt must hold .* 0 to 10, got 11"),
        ({"prompt": [[1, 2]]}, "prompt must be a token id or a list"),
        ({"prompt": "To be"}, "prompt must hold real numbers"),
        ({"count": -1}, "count must be at least"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_p": 90}, "top_p must be at most 1"),
        ({"stop": -1}, "stop must hold"),
        ({"model": lf.GRU(3, 3)}, "must start with an Embedding"),
        ({"model": lf.Sequential(lf.Embedding(3, 4))}, "3 rows and 4 outputs"),
        ({"model": language_model(reverse=True)}, "only run forward"),
        ({"model": constant_model([0, np.nan, 1])}, "logits of token 1 are not finite"),
        ({"model": constant_model([np.nan, 0, 1])}, "not finite"),
        ({"model": constant_model([-np.inf, -np.inf])}, "not finite"),
    ],
)
def test_generation_says_what_is_wrong(given, message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        lf.generate(**{"model": language_model(), "prompt": [1], "count": 3} | given)
