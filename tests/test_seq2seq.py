import copy
import itertools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
from autodiff import Value, backpropagate, concatenate
from support import TOLERANCE, assert_close, assert_same, engine, generator

import lstmfast as lf
from lstmfast.graph import search

ATTENTIONS = ("additive", "dot", "bilinear", None)
SOURCES, TARGETS = [5, 0, 19, 1, 7], [3, 4, 0, 9, 1]
each_attention = pytest.mark.parametrize("attention", ATTENTIONS)


def halves(library, tokens=True, cell="LSTM", **options):
    """Widths of 18 have a whole vector and a part of one on every instruction set."""
    dtype = {"dtype": options["dtype"]} if options else {}
    first = library.Embedding(6, 3, **dtype) if tokens else library.Dense(4, 3, **options)
    encoder = library.Sequential(first, library.LSTM(3, 9, bidirectional=True, **options))
    return encoder, getattr(library, cell)(5, 18, 2, **options)


def make(attention="bilinear", tokens=True, cell="LSTM", dtype="float64", backend="auto", **more):
    more = {"num_tokens": 4} | ({"attention_size": 21} if attention == "additive" else {}) | more
    model = lf.Seq2Seq(
        *halves(lf, tokens, cell, dtype=dtype, backend=backend), attention=attention, **more
    )
    rng = generator("seq2seq")
    model.load_parameters(
        {
            name: rng.uniform(-2, 2, array.shape) * array.shape[-1] ** -0.5
            for name, array in model.parameters().items()
        }
    )
    return model


def data(model, sources=SOURCES, targets=TARGETS):
    rng = generator("pairs")
    x = [
        rng.integers(6, size=n) if model.takes_tokens else rng.standard_normal((n, 4), np.float32)
        for n in sources
    ]
    return x, [rng.integers(model.end_token, size=n) for n in targets]


def padded(sequences, fill):
    array = np.full((len(sequences), max(map(len, sequences)), *sequences[0].shape[1:]), fill)
    for row, sequence in zip(array, sequences, strict=True):
        row[: len(sequence)] = sequence
    return array, [len(sequence) for sequence in sequences]


def plain_logits(model, p, steps, target, mask):
    """One pair, by the equations of the docs. Gives each label's logits and weights."""
    encoder, decoder = halves(reference, model.takes_tokens, type(model.decoder).__name__)

    def own(prefix):
        return {k.removeprefix(prefix): v for k, v in p.items() if k.startswith(prefix)}

    def dense(name, v):
        return p[f"{name}_weight"] @ v + p.get(f"{name}_bias", 0.0)

    def tanh(v):
        return reference.activate("tanh", v)

    def score(h, m):
        if model.attention == "additive":
            return dense("score", tanh(dense("query", h) + dense("key", m)))
        return (h * (m if model.attention == "dot" else dense("key", m))).mean()[:1] * 18

    def unreset(layer, p, steps, state):
        return layer.run(p, steps, state, [False] * len(steps), None)[0]

    zeros = tuple(dict.fromkeys(range(2), Value(np.zeros(9))) for _ in "hc")
    memory = unreset(encoder.layers[0], own("encoder.0."), steps, None)
    memory = unreset(encoder.layers[1], own("encoder.1."), memory, zeros)
    first = dense("bridge", concatenate([memory[0], memory[-1]]) if memory else Value(np.zeros(36)))
    count, pieces = len(decoder.state_sizes), np.arange(len(first.data)).reshape(2, -1, 18)
    state = tuple({k: first[pieces[k, part]] for k in range(2)} for part in range(count))
    inputs = [p["embedding_weight"][token] for token in [model.end_token, *target]]
    logits, weights = [], np.zeros((len(inputs), len(memory)))
    for t, h in enumerate(
        unreset(decoder, own("decoder."), inputs, state[0] if count == 1 else state)
    ):
        mixed = dense("mix", h)
        if model.attention and (seen := np.flatnonzero(mask)).size:
            scores = concatenate([score(h, memory[s]) for s in seen])
            powers = scores.pointwise(np.exp(scores.data), np.exp(scores.data))
            shares = powers * (powers.mean() * len(seen)) ** -1
            weights[t, seen] = shares.data
            context = sum(
                concatenate([shares[k : k + 1]] * 18) * memory[s] for k, s in enumerate(seen)
            )
            mixed = mixed + dense("value", context)
        logits.append(dense("output", tanh(mixed)))
    return logits, weights


def expected(model, x, y, masks, dy):
    p = {name: Value(array) for name, array in model.parameters().items()}
    logits, weights = np.zeros(dy.shape), np.zeros((*dy.shape[:2], max(map(len, x))))
    inputs, seeds = [[Value(step) for step in source] for source in x], []
    for b, (steps, target, mask) in enumerate(zip(inputs, y, masks, strict=True)):
        own, shares = plain_logits(model, p, steps, target, mask)
        logits[b, : len(own)], weights[b, : len(own), : len(steps)] = [v.data for v in own], shares
        seeds += zip(own, dy[b], strict=False)
    gradient, dx = backpropagate(seeds), None
    if not model.takes_tokens:
        dx = padded([np.reshape([gradient(v) for v in steps], (-1, 4)) for steps in inputs], 0.0)[0]
    grads = {name: gradient(value) for name, value in p.items()}
    return {"y": logits, "dx": dx, "grads": grads, "weights": weights if model.attention else None}


def train(model, x, y, dy, lengths=None, target_lengths=None, mask=None, **options):
    given = {"target_lengths": target_lengths, "mask": mask}
    logits, _, backward = model.forward(x, None, lengths, targets=y, **given, **options)
    dx, _, grads = backward(dy)
    weights = model.attention and model.attention_weights(x, y, lengths, **given)
    return {"y": logits, "dx": dx, "grads": grads, "weights": weights}


def some_dy():
    return generator("dy").standard_normal((5, 10, 5), np.float32)


def log_probabilities(model, source, outputs, **options):
    logits = model([source] * len(outputs), targets=outputs, **options)[0].astype(float)
    labels, counts = model.labels(outputs)
    each = np.log(np.take_along_axis(lf.losses.softmax(logits), labels[..., None], 2))[..., 0]
    return np.where(np.arange(labels.shape[1]) < counts[:, None], each, 0).sum(axis=1)


@each_attention
@pytest.mark.parametrize(("tokens", "cell"), [(True, "LSTM"), (False, "GRU")])
def test_results_and_gradients_match_the_reference(attention, tokens, cell, dtype):
    model = make(attention, tokens, cell, dtype)
    (x, y), dy = data(model), some_dy()
    masks = [(np.arange(n) % 3 > 0) | (attention is None) for n in SOURCES]
    wanted, mask = expected(model, x, y, masks, dy), attention and masks
    for isa, backend in itertools.product(lf.get_config()["available_isas"], ("packed", "blas")):
        with engine(isa):
            model = make(attention, tokens, cell, dtype, backend)
            found = train(model, x, y, dy, mask=mask)
            assert_close(found, wanted, 3 * TOLERANCE[dtype], f"{isa} {backend}")
            assert_close(model(x, targets=y, mask=mask)[0], wanted["y"], TOLERANCE[dtype])


@each_attention
def test_gradients_with_dropout_match_finite_differences(attention):
    model = make(attention, dropout=0.3)
    (x, y), dy, weights = data(model), some_dy(), model.parameters()
    found = train(model, x, y, dy, rng=1)
    assert not np.allclose(found["y"], model(x, targets=y)[0])
    assert_close(train(model, x, y, dy, rng=1, checkpoint=2), found)
    for name, gradient in found["grads"].items():
        direction, losses = generator(name).standard_normal(gradient.shape), []
        for step in (1e-6, -1e-6):
            model.load_parameters(weights | {name: weights[name] + step * direction})
            losses.append(np.vdot(model.forward(x, rng=1, targets=y)[0], dy))
        slope = (losses[0] - losses[1]) / 2e-6
        assert slope == pytest.approx(np.vdot(gradient, direction), rel=1e-5, abs=1e-7), name


@each_attention
def test_padding_is_never_read_and_each_pair_equals_its_solo_run(attention):
    model = make(attention, tokens=False)
    (x, y), dy = data(model), some_dy()
    clean = train(model, x, y, dy)
    (frames, lengths), (targets, counts) = padded(x, np.nan), padded(y, -7)
    dy[np.arange(10) > np.array(counts)[:, None]] = np.nan
    assert_same(train(model, frames, targets, dy, lengths, counts), clean)
    decoded = model.decode(frames, lengths, max_length=6, beam_width=3, length_penalty=2)
    for b, (source, target) in enumerate(zip(x, y, strict=True)):
        solo = train(model, source, target, dy[b, : len(target) + 1])
        assert_close(solo["y"], clean["y"][b, : len(target) + 1])
        assert_close(solo["dx"], clean["dx"][b, : len(source)])
        alone = model.decode(source, max_length=6, beam_width=3, length_penalty=2)
        assert_close(tuple(alone), (decoded.tokens[b], decoded.scores[b]))


@each_attention
def test_threads_and_chunks_do_not_change_the_results(attention, monkeypatch):
    model = make(attention)
    (x, y), dy = data(model), some_dy()

    def results():
        return train(model, x, y, dy), model.decode(
            x, max_length=40, beam_width=4, length_penalty=3
        )

    with engine():
        serial = results()
    monkeypatch.setattr(search, "SEARCH_SEQUENCES", 3)
    for split in ("rows", "units"):
        with engine(threads=2, split=split):
            assert_close(results(), serial)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda _: results(), range(4))), [serial] * 4)


@each_attention
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
def test_empty_batches_and_sequences_work(attention, shape):
    model, x = make(attention, tokens=False), np.zeros((*shape, 4))
    found = train(model, x, np.zeros(shape, int), np.ones((shape[0], shape[1] + 1, 5)))
    assert found["dx"].shape == x.shape
    assert not found["grads"]["encoder.0.weight"].any()
    assert found["grads"]["output_bias"].tolist() == [shape[0]] * 5
    assert np.isfinite(model.decode(x, max_length=3).scores).sum() == shape[0]


def test_nan_shows_in_its_own_sequence_only():
    model = make(tokens=False)
    x, y = data(model)
    x[2][4, 0] = np.nan
    assert np.isnan(model(x, targets=y)[0]).any(axis=(1, 2)).tolist() == [0, 0, 1, 0, 0]
    assert np.isnan(model.decode(x, max_length=5, beam_width=2).scores).tolist() == [0, 0, 1, 0, 0]


def test_steps_that_the_encoder_masks_are_left_out():
    plain = make()
    encoder = lf.Sequential(lf.Masking(0, tokens=True), *plain.encoder)
    own = {name: array for name, array in plain.parameters().items() if "." not in name}
    masking = lf.Seq2Seq(encoder, plain.decoder, 4, attention=plain.attention, parameters=own)
    assert_close(masking([0, 3, 0, 2, 5, 0], targets=[1, 2]), plain([3, 2, 5], targets=[1, 2]))


def test_a_convolutional_encoder_takes_frames_and_gives_their_gradient():
    encoder = lf.Sequential(
        lf.ConvLSTM((3, 4, 2), 2, dtype="float64", seed=0), lf.Flatten((3, 4, 2))
    )
    model = lf.Seq2Seq(encoder, lf.GRU(3, 5, dtype="float64", seed=0), 4, seed=0)
    x, direction = generator("frames").standard_normal((2, 2, 6, 3, 4, 2))
    y, dy = [[1, 2], [3]], some_dy()[:2, :3]
    above, below = (np.vdot(model(x + s * direction, targets=y)[0], dy) for s in (1e-6, -1e-6))
    dx = train(model, x, y, dy)["dx"]
    assert dx.shape == x.shape
    assert np.vdot(dx, direction) == pytest.approx((above - below) / 2e-6, rel=1e-5)
    history = lf.fit(model, x, y, loss="cross_entropy", sample_weight=[0, 1], progress=False)
    assert lf.evaluate(model, x[1:], y[1:], loss="cross_entropy") < history["loss"][0]


def test_frozen_parameters_are_left_out_and_backward_can_run_again():
    model = make("additive")
    (x, y), dy = data(model), some_dy()
    backward = model.forward(x, targets=y)[2]
    grads = backward(dy)[2]
    model.load_parameters({name: 0 * array for name, array in grads.items()})
    for start in ("encoder", "embedding", "decoder", "score"):
        frozen = {name for name in grads if name.startswith(start)}
        rest = {name: grads[name] for name in grads.keys() - frozen}
        assert_same(backward(dy, frozen=frozen)[2], rest)


@each_attention
@pytest.mark.parametrize("penalty", [0, 0.7, 2])
def test_a_wide_beam_equals_exhaustive_search(attention, penalty, dtype, backend):
    model = make(attention, dtype=dtype, backend=backend, num_tokens=3)
    x = data(model, [5, 0, 9])[0]
    outputs = [list(o) for n in range(5) for o in itertools.product(range(3), repeat=n)]
    options = {"max_length": 4, "beam_width": 4 * 27, "length_penalty": penalty}
    best, ranked = model.decode(x, **options), model.decode(x, n_best=7, **options)
    for b, source in enumerate(x):
        scores = log_probabilities(model, source, outputs)
        scores /= np.array([len(output) + 1.0 for output in outputs]) ** penalty
        order = np.argsort(-scores)[:7]
        assert [tokens.tolist() for tokens in ranked.tokens[b]] == [outputs[k] for k in order]
        assert_close(ranked.scores[b], scores[order], TOLERANCE[dtype])
        assert best.tokens[b].tolist() == outputs[order[0]]


@pytest.mark.parametrize("width", [1, 3])
def test_a_narrow_beam_equals_a_plain_search_that_never_stops_early(width):
    model = make(cell="GRU")
    x = data(model)[0]
    masks = [np.arange(n) % 2 == 0 for n in SOURCES]
    found = model.decode(x, max_length=7, beam_width=width, length_penalty=1.5, mask=masks)
    for source, mask, tokens, score in zip(x, masks, *found, strict=True):
        beam, finished = [(0, [])], []
        for length in range(8):
            candidates = []
            for before, prefix in beam:
                last = np.log(lf.losses.softmax(model(source, targets=prefix, mask=mask)[0][-1]))
                candidates += [
                    (before + last[k], [*prefix, k]) for k in range(4 * (length == 7), 5)
                ]
            chosen = sorted(candidates, reverse=True)[:width]
            finished += [(total / len(o) ** 1.5, o[:-1]) for total, o in chosen if o[-1] == 4]
            beam = [(total, output) for total, output in chosen if output[-1] != 4]
        assert max(finished) == (pytest.approx(score), tokens.tolist())


def test_fit_learns_to_reverse_sequences_and_attends_to_the_mirrored_step():
    rng = generator("reverse")
    x = [rng.integers(6, size=n) for n in rng.integers(0, 7, 1100)]
    y = [source[::-1] for source in x]
    encoder = lf.Sequential(lf.Embedding(6, 8, seed=0), lf.LSTM(8, 16, bidirectional=True, seed=0))
    model = lf.Seq2Seq(encoder, lf.LSTM(8, 32, seed=0), 6, seed=0)
    history = lf.fit(
        model, x[100:], y[100:], loss="cross_entropy", validation_data=(x[:100], y[:100]),
        optimizer=lf.Adam(model, lr=lf.schedules.Cosine(0.02, 640)), epochs=20, bucket=True, seed=0,
        progress=False,
    )  # fmt: skip
    loss = lf.losses.cross_entropy(model(x[:100], targets=y[:100])[0], *model.labels(y[:100]))[0]
    assert history["val_loss"][-1] == pytest.approx(loss, rel=1e-4)
    assert sum(map(np.array_equal, model.decode(x[:100], max_length=9).tokens, y[:100])) >= 95
    weights = model.attention_weights([0, 1, 2, 3, 4], [4, 3, 2, 1, 0])
    assert (weights[:-1].argmax(axis=1) == [4, 3, 2, 1, 0]).sum() >= 4


@each_attention
def test_saving_pickling_and_copying_keep_the_model(attention, tmp_path):
    model = make(attention, dropout=0.1)
    (x, y), dy = data(model), some_dy()
    lf.save(model, tmp_path / "model")
    for other in (
        lf.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert repr(other) == repr(model)
        assert_same(train(other, x, y, dy, rng=0), train(model, x, y, dy, rng=0))
        other.load_parameters({name: 0 * array for name, array in model.parameters().items()})
        assert not other(x, targets=y)[0].any()
        assert model(x, targets=y)[0].any()


def test_the_plot_shows_the_weights_with_their_names():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    weights = make().attention_weights([1, 2, 3], [0, 1])
    figure = lf.plots.attention(weights, "cat", ["K", "AE"])
    axes = figure.axes[0]
    assert_same(axes.images[0].get_array().data, weights)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["K", "AE", "(end)"]
    pyplot.close(figure)


BAD_CALLS = {
    "targets must be given": lambda m: m([[1]]),
    "state must be None.*targets=": lambda m: m([[1]], [[1]]),
    "truncate must be None": lambda m: m.forward([[1]], targets=[[1]], truncate=2),
    "targets must hold token ids from 0 to 3, got 4": lambda m: m([[1]], targets=[[0, 4]]),
    "targets must hold token ids from 0 to 3, got -1": lambda m: m([[1]], targets=[[-1]]),
    "targets must hold whole": lambda m: m([[1]], targets=[[0.5]]),
    "targets must be 2 sequences": lambda m: m([[1], [2]], targets=[1, 2]),
    "targets must be one sequence": lambda m: m([1], targets=[[1]]),
    "target_lengths must be from 0 to 1": lambda m: m([[1]], targets=[[1]], target_lengths=[2]),
    "x must hold token ids from 0 to 5": lambda m: m.decode([[6]], max_length=3),
    "mask must have shape": lambda m: m.decode([[1, 2]], max_length=3, mask=[[1]]),
    "mask must have the lengths": lambda m: m.decode([[1], []], max_length=3, mask=[[], [1]]),
    "dy must have shape": lambda m: m.forward([1], targets=[1])[2](np.ones((1, 5))),
    "beam_width must be at least 1": lambda m: m.decode([1], max_length=3, beam_width=0),
    "n_best must be at most 2": lambda m: m.decode([1], max_length=3, beam_width=2, n_best=3),
    "length_penalty must be": lambda m: m.decode([1], max_length=3, length_penalty=-1),
    "max_length must be at least 0": lambda m: m.decode([1], max_length=-1),
    "cannot stream": lambda m: m.stream(),
    "layer 0 must have one input": lambda m: lf.Sequential(m),
    'loss must be "cross_entropy"': lambda m: lf.fit(m, [[1]], [[1]]),
    "stateful must be off": lambda m: lf.fit(m, [[1]], [[1]], loss="cross_entropy", truncate=2),
    "outputs must name the 3 steps": lambda m: lf.plots.attention(np.eye(3), "abc", "a"),
    "as wide as the decoder": lambda m: lf.Seq2Seq(lf.GRU(2, 3), lf.GRU(2, 4), 5, attention="dot"),
    "forward only": lambda m: lf.Seq2Seq(lf.GRU(2, 3), lf.GRU(2, 4, bidirectional=True), 5),
    "not pool": lambda m: lf.Seq2Seq(lf.GRU(2, 3, return_sequences=False), lf.GRU(2, 4), 5),
    "encoder must be float32": lambda m: lf.Seq2Seq(m.encoder, lf.GRU(2, 4), 5),
    "cannot be shared": lambda m: lf.Seq2Seq(m.decoder, m.decoder, 5),
    "attention must be one of": lambda m: lf.Seq2Seq(m.encoder, m.decoder, 5, attention="luong"),
    "missing": lambda m: lf.Seq2Seq(m.encoder, m.decoder, 5, parameters={}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_gets_an_error_that_names_it(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](make())


def test_the_example_runs_in_quick_mode(tmp_path):
    pytest.importorskip("matplotlib")
    words = map("".join, itertools.product("bdt", "aeiou", "mnp"))
    lines = [f"{word} {word[0].upper()} AH1 {word[2].upper()} # a note" for word in words]
    (tmp_path / "words").write_text("\n".join([*lines, "bam(2) B AE1 M", "a.m. EY2 EH1 M"]))
    root = Path(__file__).parent.parent
    command = [root / "examples/pronunciation.py", tmp_path / "words", "--quick", "--test"]
    printed = subprocess.check_output(
        [sys.executable, *command, "--output", tmp_path],
        env=os.environ | {"PYTHONPATH": str(Path(lf.__file__).parent.parent), "MPLBACKEND": "Agg"},
        text=True,
    )
    assert "39 words to train on, 2 to validate, 4 to test" in printed
    assert printed.count("test word error") == 2
    assert (tmp_path / "pronunciation_additive.png").stat().st_size


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("banned", [-1e9, -np.inf])
def test_a_beam_finds_the_best_among_many_tokens_of_which_some_are_banned(dtype, banned):
    model = make(dtype=dtype, num_tokens=150)
    bias = model.parameters()["output_bias"].copy()
    bias[:70:2], bias[-1] = banned, -3
    model.load_parameters(model.parameters() | {"output_bias": bias})
    logits = model([[1, 2]] * 150, targets=np.arange(150)[:, None])[0].astype(float)
    first, second = (logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)).swapaxes(0, 1)
    likeliest = np.argsort(-first[0])[:6]
    expected = {(token,): first[0, token] + second[token, -1] for token in likeliest}
    tokens, scores = model.decode([1, 2], max_length=1, beam_width=6, n_best=6)
    assert dict(zip(map(tuple, tokens), scores, strict=True)) == pytest.approx(expected, abs=1e-5)


def test_a_column_of_sequences_is_told_to_become_a_list():
    with pytest.raises(TypeError, match=r"list\(column\)"):
        make().decode(np.array([[1], [2, 3]], object), max_length=2)
