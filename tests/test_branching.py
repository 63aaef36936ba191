"""Models written on symbols follow the layer protocol."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support import engine, generator

import lstmfast as lf
from lstmfast import ops
from lstmfast.graph import windows

F64 = {"dtype": "float64"}
LENGTHS = np.array([7, 3, 0, 5])


def residual(**options):
    x = lf.Input((None, 3))
    shared, scale = lf.GRU(3, 3, seed=0, **options), lf.Parameter([0.5, -1, 2], **options)
    h = x + shared(x)
    return lf.Graph(x, ops.sigmoid(h + scale * shared(h)))


def two_heads(**options):
    x, s = lf.Input((None, 3), name="x"), lf.Input(2, name="s")
    shop = lf.Input((), name="shop", dtype="int64")
    static = ops.concatenate([s, lf.Embedding(5, 2, seed=1, **options)(shop)])
    first = ops.tanh(lf.Dense(4, 4, seed=2, **options)(static))
    h = lf.LSTM(7, 4, seed=3, **options)(ops.concatenate([x, static]), state=(first, first))
    matrix = lf.Parameter(generator("matrix").normal(size=(4, 2)), **options)
    return lf.Graph([x, s, shop], {"steps": h @ matrix @ matrix.T, "last": h[:, -1] * first})


def translator(**options):
    source = lf.Input((None,), name="source", dtype="int64")
    target = lf.Input((None, 3), name="target")
    embedded = lf.Embedding(5, 3, seed=0, **options)(source)
    memory, state = lf.GRU(3, 4, 2, seed=1, **options)(embedded, return_state=True)
    h = lf.GRU(3, 4, 2, seed=2, **options)(target, state=state)
    return lf.Graph([source, target], ops.concatenate([h, ops.attention(h, memory)]))


def pooled(**options):
    x = lf.Input((None, 3))
    h = lf.LSTM(3, 2, bidirectional=True, seed=0, **options)(x)
    weights = ops.softmax(lf.Dense(4, 1, seed=1, **options)(h), axis=1)
    summary = ops.sum(weights * h, axis=1) + lf.LastPool()(h)
    decoded = lf.RNN(4, 3, seed=2, **options)(ops.repeat(summary, like=x))
    return lf.Graph(x, {"summary": summary, "error": (decoded[:, ::-1] - x) ** 2})


def static(**options):
    s = lf.Input(3)
    return lf.Graph(s, s * ops.gelu(lf.Dense(3, 3, seed=0, **options)(s)))


MODELS = [residual, two_heads, translator, pooled, static]
CAUSAL = [residual, two_heads]
each_model = pytest.mark.parametrize("make", MODELS)


def inputs_for(model, batch=4, steps=7):
    rng, arrays = generator("inputs", batch, steps), {}
    for name, (shape, dtype) in model.inputs.items():
        sizes = [{"batch": batch, "time": steps + (name == "target")}.get(n, n) for n in shape]
        arrays[name] = rng.integers(5, size=sizes) if dtype.kind == "i" else rng.normal(size=sizes)
        arrays[name] = arrays[name].astype(dtype)
    return arrays


def lengths_for(model):
    if "target" in model.inputs:
        return {"source": LENGTHS, "target": LENGTHS[::-1] + 1}
    return LENGTHS if model.uses_time else None


def named(model, y):
    return y if isinstance(y, dict) else dict.fromkeys(model.outputs, y)


def flat(tree):
    if isinstance(tree, dict):
        tree = [tree[name] for name in sorted(tree)]
    if isinstance(tree, list | tuple):
        return [array for part in tree for array in flat(part)]
    return [] if tree is None else [np.asarray(tree)]


def assert_same(got, expected, tolerance=1e-11):
    for a, b in zip(flat(got), flat(expected), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def like(tree, rng):
    if isinstance(tree, dict):
        return {name: like(part, rng) for name, part in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(like(part, rng) for part in tree)
    return None if tree is None else rng.normal(size=tree.shape)


def trained(model, x, lengths, **options):
    y, state, backward = model.forward(x, None, lengths, **options)
    rng = generator("gradients")
    return y, state, backward(like(y, rng), like(state, rng))


def test_a_graph_gives_what_its_layers_give_one_by_one():
    model = two_heads(**F64)
    x, layers = inputs_for(model), model.layers
    static = np.concatenate([x["s"], layers["embedding"](x["shop"])[0]], 1)
    first = np.tanh(layers["dense"](static)[0])
    joined = np.concatenate([x["x"], static[:, None].repeat(7, 1)], 2)
    h, state = layers["lstm"](joined, (first[None], first[None]))
    matrix = model.parameters()["parameter.weight"]
    y, ((own, started),) = model(x)
    assert_same(y, {"steps": h @ matrix @ matrix.T, "last": h[:, -1] * first})
    assert_same(own, state)
    assert started.all()


@each_model
def test_gradients_match_finite_differences(make):
    model, rng = make(**F64), generator("differences")
    x, lengths, weights = inputs_for(model), lengths_for(model), model.parameters()
    y, state, backward = model.forward(x, None, lengths)
    dy, dstate = like(y, rng), like(state, rng)
    dx, _, grads = backward(dy, dstate)
    dx = dx if isinstance(dx, dict) else dict.fromkeys(x, dx)

    def loss(name, change):
        model.load_parameters({k: w + change if k == name else w for k, w in weights.items()})
        results = model({k: v + change if k == name else v for k, v in x.items()}, None, lengths)
        return sum((a * b).sum() for a, b in zip(flat(results), flat([dy, dstate]), strict=True))

    assert grads.keys() == weights.keys()
    for name, gradient in (grads | dx).items():
        assert (gradient is None) == (name in x and x[name].dtype.kind == "i")
        if gradient is not None:
            way = rng.normal(size=gradient.shape)
            slope = (loss(name, 1e-6 * way) - loss(name, -1e-6 * way)) / 2e-6
            assert (gradient * way).sum() == pytest.approx(slope, rel=1e-6, abs=1e-7), name


@pytest.mark.parametrize("make", MODELS[:-1])
def test_padding_is_never_read_and_gives_zeros(make):
    model = make(**F64)
    x, lengths = inputs_for(model), lengths_for(model)
    own = lengths if isinstance(lengths, dict) else {n: lengths for n in x if x[n].ndim == 3}
    expected = trained(model, x, lengths)
    for name, counts in own.items():
        x[name][np.arange(x[name].shape[1]) >= counts[:, None]] = (
            -9 if x[name].ndim == 2 else np.nan
        )
    assert_same(trained(model, x, lengths), expected, 0)
    y = named(model, model(x, None, lengths)[0])
    assert_same(y, named(model, expected[0]))
    assert_same(model({n: [r[:k] for r, k in zip(x[n], own[n], strict=True)] if n in own else x[n]
                       for n in x})[0], expected[0])  # fmt: skip
    for row in (0, 1, 3):
        alone = {n: x[n][row, : own[n][row]] if n in own else x[n][row] for n in x}
        for name, result in named(model, model(alone)[0]).items():
            assert_same(y[name][row, : len(result)], result)
            assert not y[name][row, len(result) :].any()


@each_model
def test_calls_of_any_size_run_one_plan_without_python(make, dtype):
    model = make(dtype=dtype)
    x, lengths = inputs_for(model), lengths_for(model)
    if "source" in x:
        # More steps would fold the embedding, which takes a plan of its own.
        x, lengths = inputs_for(model, 2, 3), {"source": [3, 1], "target": [0, 4]}
    x = x if len(x) > 1 else x.popitem()[1]
    first = model(x, None, lengths)
    second = model.forward(x, first[1], lengths)[:2]
    other = inputs_for(model, 1, 5)
    other = [*other.values()] if len(other) > 1 else other.popitem()[1]
    with mock.patch.object(lf.Graph, "_read_batch", side_effect=AssertionError):
        assert_same(model(x, None, lengths), first, 0)
        assert_same(model(x, first[1], lengths), second, 1e-6)
        batched = model(other)[0]
        single = model([own[0, ...] for own in other] if type(other) is list else other[0])[0]
    assert_same(single, [own[0] for own in flat(batched)], 0)


@each_model
@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (2, 0)])
def test_an_empty_call_has_empty_outputs_and_finite_gradients(make, batch, steps):
    model = make()
    x = inputs_for(model, batch, steps)
    y, state, gradients = trained(model, x, None)
    assert_same(model(x), (y, state), 1e-6)
    assert all(len(own) == batch for own in flat(y))
    assert all(np.isfinite(own).all() for own in flat(gradients))


@each_model
def test_windows_and_checkpoints_change_nothing(make):
    model = make(**F64)
    x, lengths = inputs_for(model, steps=40), lengths_for(model)
    lengths = lengths if lengths is None or isinstance(lengths, dict) else lengths * 5
    expected = trained(model, x, lengths)
    assert_same(trained(model, x, lengths, checkpoint=3), expected)
    with mock.patch.multiple(windows, WINDOW_ELEMENTS=1, MIN_WINDOW_ROWS=1):
        assert_same(model(x, None, lengths), expected[:2])
    assert not model.uses_time or any(
        ("", True) in g._sections for g in model._cache.graphs.values()
    )


def test_long_inference_holds_only_a_window_of_what_passes_between_branches():
    x, s = lf.Input((None, 2)), lf.Input(2)
    h = lf.GRU(4, 32)(ops.concatenate([x, s]))
    h = h * lf.Parameter(np.ones(32)) + lf.GRU(32, 32)(h, state=lf.Dense(2, 32)(s))
    model = lf.Graph([x, s], lf.Dense(34, 1)(ops.concatenate([h, x])))
    steps = np.ones((1, 200_000, 2), np.float32)
    model([steps[:, :20_000], steps[:, 0]])
    tracemalloc.start()
    model([steps, steps[:, 0]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * 32 * 4 / 3


@pytest.mark.parametrize("make", CAUSAL)
def test_chunks_and_streams_go_on_from_the_state(make):
    model = make(**F64)
    x = inputs_for(model)
    whole, state = model(x)
    steps = named(model, whole)[next(iter(model.outputs))]

    def part(rows, times):
        return {name: own[rows, times] if own.ndim == 3 else own[rows] for name, own in x.items()}

    def of_steps(y):
        return y["steps"] if isinstance(y, dict) else y

    halfway = model(part(slice(None), slice(3)))[1]
    y, after = model(part(slice(None), slice(3, None)), halfway)
    assert_same([of_steps(y), after], [steps[:, 3:], state])
    streams = [model.stream() for _ in range(4)]
    for row, stream in enumerate(streams):
        assert len(of_steps(stream.run(part(row, slice(0))))) == 0
        assert_same(of_steps(stream.run(part(row, slice(3)))), steps[row, :3])
        assert_same(of_steps(stream.step(part(row, 3))), steps[row, 3])
    streams[1] = pickle.loads(pickle.dumps(streams[1])).model.stream(streams[1].state)
    streams[1] = model.stream(streams[1].state)
    for step in range(4, 7):
        y = lf.step_many(streams, part(slice(None), step))
        assert_same(of_steps(y), steps[:, step])
    if isinstance(y, dict):
        assert_same(y["last"], whole["last"])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x: x - x[:, -1], "summary of the whole sequence"),
        (lambda x: lf.GRU(3, 3)(x, return_state=True)[1], "final state"),
        (lambda x: x + lf.GRU(3, 3, reverse=True)(x), "reverse"),
        (lambda x: ops.softmax(x, axis=1), "pools or reorders"),
        (lambda x: ops.attention(x, x), "pools or reorders"),
    ],
)
def test_a_model_that_is_not_causal_says_why_it_cannot_stream(write, cause):
    x = lf.Input((None, 3))
    model = lf.Graph(x, write(x))
    for own in (model, lf.Sequential(lf.Dense(3, 3), model)):
        with pytest.raises(ValueError, match=cause):
            own.stream()


@each_model
def test_saved_copied_and_pickled_graphs_are_the_same(make, tmp_path):
    model = make()
    x, lengths = inputs_for(model), lengths_for(model)
    lf.save(model, tmp_path / "model")
    twins = lf.load(tmp_path / "model"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = trained(model, x, lengths)
    assert_same(trained(lf.Graph(**model.config()), x, lengths), expected, 0)
    assert_same(trained(copy.copy(model), x, lengths), expected, 0)
    model.load_parameters({name: 0 * own for name, own in model.parameters().items()})
    for twin in twins:
        assert (repr(twin), [*twin.parameters()]) == (repr(model), [*model.parameters()])
        assert_same(trained(twin, x, lengths), expected, 0)


def test_a_quantized_graph_is_close_and_saves(tmp_path):
    x, s = lf.Input((None, 64), name="x"), lf.Input(64, name="s")
    shared, scale = lf.GRU(64, 64, seed=0, **F64), lf.Parameter(np.ones(64), **F64)
    model = lf.Graph([x, s], {"once": (h := shared(x + s)), "twice": shared(h) * scale})
    x, small = inputs_for(model), lf.quantize(model, "int16")
    assert small.quantized == "int16"
    assert any(own.dtype == np.int16 for own in small.parameters().values())
    assert_same(small(x), model(x), 2e-3)
    lf.save(small, tmp_path / "model")
    assert_same(lf.load(tmp_path / "model")(x), small(x), 0)


@each_model
def test_teams_and_concurrent_callers_get_the_same(make):
    model = make(**F64)
    x, lengths = inputs_for(model), lengths_for(model)
    expected = trained(model, x, lengths)
    with engine(threads=3, split="rows"):
        assert_same(trained(model, x, lengths), expected)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: model(x, None, lengths), range(30)):
            assert_same(results, expected[:2])


def test_models_nest_both_ways_and_keep_sharing_their_weights(tmp_path):
    inner, head = residual(**F64), lf.Dense(3, 3, seed=1, **F64)
    chain, x = (
        lf.Sequential(lf.Embedding(5, 3, seed=0, **F64), inner, head),
        lf.Input((None,), dtype=int),
    )
    outer = lf.Graph(x, inner(head(chain(x, name="chain"))))
    assert len(outer.parameters()) == len(chain.parameters())
    assert "chain.1.gru.weight_hh_l0" in outer.parameters()
    ids = generator("ids").integers(5, size=(4, 7))
    lf.save(outer, tmp_path / "outer")
    lf.save(chain, tmp_path / "chain")
    first = head(inner(chain[0](ids)[0], None, LENGTHS)[0], None, LENGTHS)[0]
    assert_same(lf.load(tmp_path / "chain")(ids, None, LENGTHS)[0], first)
    assert_same(chain.stream().run(ids[0]), first[0])
    expected = inner(head(first)[0], None, LENGTHS)[0]
    assert_same(lf.load(tmp_path / "outer")(ids, None, LENGTHS)[0], expected)
    assert_same(trained(lf.load(tmp_path / "outer"), ids, None), trained(outer, ids, None), 0)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [
            lf.Masking(),
            lf.GRU(3, 4, **F64),
            lf.LastPool(),
            lf.Repeat(),
            lf.GRU(4, 2, **F64),
        ],
        lambda: [
            lf.Conv1D(3, 4, 2, stride=2, **F64),
            lf.MeanPool(),
            lf.Repeat(3),
            lf.Reshape([12]),
        ],
        lambda: [lf.GRU(3, 2, bidirectional=True, **F64), lf.BatchNorm(4, **F64), lf.LastPool()],
        lambda: [lf.Conv1D(3, 2, 3, padding="causal", **F64), lf.Upsample1D(), lf.CRF(2, **F64)],
    ],
)
def test_a_chain_gives_the_same_on_symbols_and_with_a_part_as_a_graph(layers):
    *first, last = own = layers()
    chain, x = lf.Sequential(own), lf.Input((None, 3))
    steps = generator("steps").normal(size=(4, 7, 3))
    steps[:, 1] = 0

    def results(model):
        y, state, (dx, dstate, grads) = trained(model, steps, LENGTHS)
        return y, state, dx, dstate, [*grads.values()]

    h = lf.Sequential(first)(x)
    rest = lf.Input(h.shape[1:])
    twins = [
        lf.Graph(x, chain(x)),
        lf.Sequential(lf.Graph(x, h), last),
        lf.Sequential(*first, lf.Graph(rest, last(rest))),
    ]
    for twin in twins:
        assert_same(results(twin), results(chain))
        if not chain.pools:
            assert_same(twin.output_lengths(LENGTHS), chain.output_lengths(LENGTHS))


def test_a_graph_is_a_language_model_and_an_encoder():
    ids, embedding, gru = lf.Input((None,), dtype=int), lf.Embedding(5, 4), lf.GRU(4, 4)
    h = embedding(ids)
    logits = lf.TiedDense(4, 5)(h + gru(h))
    plain, soft = lf.Graph(ids, logits), lf.Graph(ids, ops.softmax(logits))
    text = lf.generate(plain, [1], 6, temperature=0)
    assert (plain(np.r_[1, text[:-1]])[0].argmax(1) == text).all()
    assert lf.perplexity(soft, text) == lf.perplexity(plain, text)
    chains = lf.Sequential(embedding, gru), lf.Graph(ids, gru(h))
    models = [lf.Seq2Seq(own, lf.GRU(3, 4, seed=0), 5, seed=0) for own in chains]
    assert_same(*[model([text], targets=[[1, 2]]) for model in models], 0)


def test_a_mask_follows_its_own_branch():
    x, gru = lf.Input((None, 3)), lf.GRU(3, 2, seed=0, **F64)
    masked = lf.Masking(0.0)(x)
    by_hand = ops.with_mask(x, ops.max(abs(x), -1) > 0)
    outputs = {
        "masked": ops.mean(gru(2 * masked - x), 1),
        "by hand": ops.mean(gru(by_hand), 1),
        "plain": ops.mean(gru(x), 1),
        "unmasked": ops.mean(gru(ops.with_mask(masked, None)), 1),
        "count": ops.sum(ops.mask_of(masked), 1),
    }
    steps = generator("steps").normal(size=(6, 3))
    steps[[0, 3]] = 0
    y = lf.Graph(x, outputs)(steps)[0]
    skipping, plain = gru(steps[[1, 2, 4, 5]])[0].mean(0), gru(steps)[0].mean(0)
    assert_same([*y.values()], [skipping, skipping, plain, plain, np.float64(4)])


def test_each_use_of_a_dropout_layer_draws_its_own_mask():
    x, drop = lf.Input((None, 50)), lf.Dropout(0.5)
    model, ones = lf.Graph(x, {"a": drop(x), "b": drop(x)}), np.ones((2, 3, 50))
    y = model.forward(ones, rng=0)[0]
    assert (y["a"] != y["b"]).any()
    assert_same(model.forward(ones, rng=0)[0], y, 0)
    assert_same(model(ones)[0], [ones, ones], 0)


def test_each_embedding_is_folded_and_tied_by_itself():
    a, b = lf.Input((None,), dtype=int, name="a"), lf.Input((None,), dtype=int, name="b")
    chains = [
        [lf.Embedding(n, 3, seed=n, **F64), lf.GRU(3, 3, seed=n, **F64), lf.TiedDense(3, n, **F64)]
        for n in (5, 6)
    ]
    values = [a, b]
    for layers in zip(*chains, strict=True):
        values = [layer(x) for layer, x in zip(layers, values, strict=True)]
    model = lf.Graph([a, b], values)
    x = inputs_for(model)
    expected = [lf.Sequential(own)(ids)[0] for own, ids in zip(chains, x.values(), strict=True)]
    assert_same(model(x)[0], expected)
    assert any(mode.folded for mode in model._cache.graphs)


def test_resets_and_truncation_reach_the_layers():
    x, gru = lf.Input((None, 3)), lf.GRU(3, 3, seed=0, **F64)
    model, steps = lf.Graph(x, gru(x) * 1), generator("steps").normal(size=(4, 7, 3))
    options = {"resets": steps[..., 0] > 0.5, "truncate": 3}
    assert_same(trained(model, steps, LENGTHS, **options), trained(gru, steps, LENGTHS, **options))


def test_a_graph_of_one_input_and_output_fits():
    model, x = residual(), generator("fit").normal(size=(32, 6, 3))
    y = (x > 0).astype(float)
    before = lf.evaluate(model, x, y, loss="mse")
    lf.fit(model, x, y, loss="mse", optimizer=lf.Adam(model, 0.05), epochs=30, seed=0)
    assert lf.evaluate(model, x, y, loss="mse") < before / 2
