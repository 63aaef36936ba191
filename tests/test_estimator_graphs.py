"""A fitted estimator as one graph: predictions, streams, and staying up to date."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import saved_estimators
from fitted_estimators import AMOUNTS, CASES, IDS, LABELS, X, answer, fit, fitted, raw_input, series
from sklearn.exceptions import NotFittedError
from support import engine

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor

QUICK = {"hidden_size": 6, "epochs": 3, "bank_size": 0, "random_state": 0}


def as_in_training(estimator, inputs):
    """The network's outputs, as training computes them."""
    x = estimator._prepare(estimator._read(inputs), estimator.model_.dtype)
    rows = np.arange(len(x))
    patches, lengths = estimator._inputs(x, rows)
    outputs = estimator.model_(patches, None, lengths)[0]
    if hasattr(estimator, "bank_"):
        bank = estimator.bank_(x.padded(rows), None, x.lengths)[0]
        return estimator.network_weight_ * outputs + bank
    if not estimator.model_.pools:
        return outputs.reshape(len(x), -1, outputs.shape[2] // estimator.patch_size_)[
            :, : x.lengths.max()
        ]
    return outputs


def outputs_of(estimator, inputs):
    return np.asarray(estimator._answers(inputs, lambda outputs, lengths: outputs))


@pytest.mark.parametrize("name", CASES)
def test_the_graph_computes_what_training_did(name):
    estimator = fitted(name)
    x, inputs = raw_input(estimator, 4, 23)
    wanted = as_in_training(estimator, inputs)
    for given in (inputs, list(inputs)):
        np.testing.assert_allclose(outputs_of(estimator, given), wanted, atol=1e-5)
    if name != "crf":
        np.testing.assert_allclose(estimator.graph_(x)[0], answer(estimator, inputs), atol=1e-5)


@pytest.mark.parametrize("name", ["classifier", "holes", "channels first", "rows", "texts", "crf"])
def test_one_plain_sample_is_neither_read_nor_prepared_in_numpy(name, monkeypatch):
    estimator = fitted(name)
    _, inputs = raw_input(estimator, 3, 20)
    wanted = answer(estimator, list(inputs))[0]
    for method in ("_read", "_prepare"):
        monkeypatch.setattr(type(estimator), method, None)
    for one in (inputs[:1], [inputs[0]]):
        found = answer(estimator, one)
        np.testing.assert_allclose(found[0], wanted, atol=1e-6)
        assert isinstance(found, list) == (isinstance(one, list) and not estimator.model_.pools)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: 1e6 + x / 100,
        lambda x: x + 1e8 * np.arange(len(x))[:, None, None],
        lambda x: x + 1e7 * np.arange(x.shape[1])[:, None],
        lambda x: x * 1e-60,
        lambda x: x * 1e60,
        lambda x: np.where(np.arange(len(x))[:, None, None] == 3, 0.1, x),
        lambda x: (x * 1000).astype(np.int64) + 2**40,
    ],
    ids=["level", "own levels", "trend", "tiny", "huge", "constant", "integers"],
)
def test_float64_input_keeps_its_digits(change):
    inputs = change(X)
    estimator = LSTMClassifier(**QUICK).fit(inputs, LABELS)
    wanted = as_in_training(estimator, inputs)
    for given in (inputs, list(inputs)):
        np.testing.assert_allclose(outputs_of(estimator, given), wanted, atol=2e-5)


def reference_views(sample, first_values, flagged):
    filled = np.array(sample, np.float64)
    for step, row in enumerate(filled):
        row[np.isnan(row)] = (filled[step - 1] if step else first_values)[np.isnan(row)]
    values = np.hstack([filled, np.isnan(sample[:, flagged])])
    deviation = values.std(axis=0)
    shape = (values - values.mean(axis=0)) / np.where(deviation > 1e-9, deviation, 1)
    return np.stack([values, np.diff(values, axis=0, prepend=values[:1]), shape], axis=1)


@pytest.mark.parametrize("channels", [1, 35])
@pytest.mark.parametrize("given", ["f4", "f8", ">f8"])
def test_the_compiled_views_are_their_definitions(channels, given, dtype):
    rng = np.random.default_rng(0)
    samples = [rng.normal(3, 2, (length, channels)).astype(given) for length in (9, 1, 14, 30)]
    samples[2][:11, -1] = samples[0][4, 0] = np.nan
    estimator = LSTMClassifier(**QUICK, dtype=dtype).fit(samples, [0, 1, 0, 1])
    fills = estimator.fill_values_, estimator.flagged_channels_
    assert len(fills[1])
    views = np.concatenate([reference_views(sample, *fills) for sample in samples])
    wanted = ((views - estimator.input_mean_) / estimator.input_scale_).reshape(len(views), -1)
    with engine(threads=2, split="rows"):
        found = estimator._prepare(estimator._read(samples), dtype).values
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(estimator.input_mean_, views.mean(axis=0), atol=1e-6)
    alone = [estimator.predict_proba(sample[None])[0] for sample in samples]
    np.testing.assert_allclose(alone, estimator.predict_proba(samples), atol=1e-6)


def test_targets_on_a_large_level_keep_their_digits():
    plain, raised = (LSTMRegressor(**QUICK).fit(X, AMOUNTS + own) for own in (0, 1e8))
    np.testing.assert_allclose(raised.predict(X) - 1e8, plain.predict(X), atol=1e-4)


def test_a_graph_refuses_units_that_float32_cannot_hold():
    with pytest.raises(ValueError, match="dtype='float64'"):
        LSTMRegressor(**QUICK).fit(X * 1e60, AMOUNTS).stream()


def test_a_plain_array_with_an_infinity_is_still_refused():
    x = X[:1].copy()
    x[0, 2, 0], x[0, 5, 1] = np.nan, np.inf
    with pytest.raises(ValueError, match="inf in sample 0 at step 5, channel 1"):
        fitted("classifier").predict(x)


def test_a_large_array_gives_what_a_list_does_and_its_errors_name_the_sample(monkeypatch):
    monkeypatch.setattr("lstmfast.estimators.prediction.CHUNK_STEPS", 50)
    estimator, x = fitted("classifier"), series(7, 20)
    x[3, 4, 0] = np.nan
    wanted = estimator.predict_proba(list(x))
    np.testing.assert_allclose(estimator.predict_proba(x), wanted, atol=1e-6)
    x[6, 5, 1] = np.inf
    with pytest.raises(ValueError, match="inf in sample 6 at step 5"):
        estimator.predict(x)


def test_a_large_array_is_never_copied_whole():
    estimator, x = fitted("classifier"), series(8000, 100)
    estimator.predict(x[:400])
    tracemalloc.start()
    estimator.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("name", ["causal", "rows", "row labels", "ids"])
def test_a_stream_gives_the_prediction_for_the_sequence_so_far(name):
    estimator = fitted(name)
    x, _ = raw_input(estimator, 5, 16)
    alone, streams = estimator.stream(), [estimator.stream() for _ in x]
    for step in range(x.shape[1]):
        wanted = answer(estimator, list(x[:, : step + 1]))
        wanted = wanted if estimator.model_.pools else np.array(wanted)[:, -1]
        np.testing.assert_allclose(lf.step_many(streams, x[:, step]), wanted, atol=1e-5)
        np.testing.assert_allclose(alone.step(x[0, step]), wanted[0], atol=1e-5)
    alone.reset()
    np.testing.assert_allclose(alone.run(x[2])[-1], wanted[2], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("regressor", "bidirectional=False, pooling='last', patch_size=1"),
        (
            "classifier",
            "bidirectional=False, pooling='last', patch_size=1, views=('values', 'differences')",
        ),
        ("bank", "bidirectional=False"),
        ("crf", "bidirectional=False, crf=False"),
    ],
)
def test_a_refusal_to_stream_names_the_options_that_allow_it(name, options):
    with pytest.raises(ValueError, match="cannot stream") as refusal:
        fitted(name).stream()
    advice = str(refusal.value).partition("fit it with ")[2]
    assert advice.startswith(options)
    causal = fit(name, **eval(f"dict({advice})"))
    assert np.isfinite(causal.stream().run(raw_input(causal, 1, 5)[0][0])).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda own: own.fit(2 * X + 1, LABELS[::-1]),
        lambda own: own.set_params(warm_start=True).fit(X, LABELS[::-1]),
        lambda own: own.partial_fit(X, LABELS[::-1]),
        lambda own: lf.quantize(own, "int8"),
        lambda own: pickle.loads(pickle.dumps(own)).partial_fit(X, LABELS),
        lambda own: copy.deepcopy(own).partial_fit(X, LABELS),
        lambda own: copy.copy(own).fit(X + 1, LABELS),
    ],
    ids=["fit", "warm start", "partial_fit", "quantize", "pickle", "deepcopy", "copy"],
)
@pytest.mark.parametrize("has_bank", [False, True])
def test_no_graph_is_stale(change, has_bank, integers_at_any_size):
    estimator = fit("bank" if has_bank else "classifier")
    before = estimator.predict_proba(X), estimator.graph_(X)[0]
    changed = change(estimator)
    wanted = lf.losses.softmax(as_in_training(changed, X))
    for old, new in zip(before, (changed.predict_proba(X), changed.graph_(X)[0]), strict=True):
        assert np.abs(new - wanted).max() < np.abs(old - wanted).max() / 5


def test_a_token_counts_in_the_graph_once_training_has_seen_it():
    estimator, ids = fit("ids"), np.array([[2, 3], [2, 0]])
    assert np.ptp(estimator.graph_(ids)[0]) == 0
    estimator.partial_fit(IDS - 1, AMOUNTS)
    np.testing.assert_allclose(found := estimator.graph_(ids)[0], estimator.predict(ids), atol=1e-6)
    assert np.ptp(found) > 0


def test_the_graph_is_not_kept_with_the_estimator(tmp_path):
    estimator = fit("holes")
    size = len(pickle.dumps(estimator))
    lf.save(estimator.graph_, tmp_path / "graph.safetensors")
    assert len(pickle.dumps(estimator)) == size
    x, _ = raw_input(estimator, 2, 9)
    assert np.array_equal(lf.load(tmp_path / "graph.safetensors")(x)[0], estimator.graph_(x)[0])


def test_an_unfitted_estimator_has_no_graph():
    assert not hasattr(LSTMRegressor(), "graph_")
    for use in (LSTMRegressor.stream, lf.to_onnx):
        with pytest.raises(NotFittedError):
            use(LSTMRegressor())


@pytest.mark.parametrize("name", ["classifier", "frames"])
def test_an_estimator_saved_by_0_1_has_a_graph(name):
    estimator = lf.load(saved_estimators.FOLDER / "estimators_0.1.0" / f"{name}.safetensors")
    x = saved_estimators.X
    np.testing.assert_allclose(estimator.graph_(x)[0], answer(estimator, x), rtol=1e-5)
