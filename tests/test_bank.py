"""The bank of untrained LSTMs beside an estimator's network, and its head."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from support import assert_close, assert_same, generator

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor, bank, blending, ridge
from lstmfast.graph import windows

QUICK = {"hidden_size": 8, "epochs": 2, "random_state": 0}


def bursts(count, steps=300, channels=1, name="bursts"):
    """A short burst anywhere in noise on a random level. Its period is the label."""
    rng = generator(name, count)
    periods = rng.choice([4, 6, 9], count)
    time = np.arange(steps) - rng.integers(30, steps - 30, (count, 1))
    X = rng.normal(size=(count, steps, channels)) / 3 + rng.normal(size=(count, 1, 1)) * 5
    X[:, :, -1] += np.sin(2 * np.pi * time / periods[:, None]) * (np.abs(time) < 25)
    return X, periods


@pytest.mark.parametrize("channels", [1, 3])
def test_the_bank_finds_a_fine_pattern_in_long_series_and_is_calibrated(channels):
    (X, y), (unseen, truth) = bursts(45, channels=channels), bursts(90, channels=channels)
    model = LSTMClassifier(**QUICK).fit(X, y)
    assert model.score(unseen, truth) > 0.9
    assert log_loss(truth, model.predict_proba(unseen)) < 0.3
    assert LSTMClassifier(bank_size=0, **QUICK).fit(X, y).score(unseen, truth) < 0.6


def test_it_helps_the_regressor_too():
    (X, y), unseen = bursts(80), bursts(60)
    assert LSTMRegressor(bank_size=8, **QUICK).fit(X, y).score(*unseen) > 0.7


def test_a_bank_that_knows_nothing_leaves_the_answer_to_the_network():
    rng = generator()
    X, y = rng.normal(size=(400, 30, 1)), rng.random(400) < 0.1
    model = LSTMClassifier(bank_size=4, **QUICK).fit(X, y)
    assert model.network_weight_ > 0.8
    network = LSTMClassifier(bank_size=0, **QUICK).fit(X, y)
    unseen = rng.normal(size=X.shape)
    assert np.abs(model.predict_proba(unseen) - network.predict_proba(unseen)).mean() < 0.03


def test_one_sample_of_each_class_is_enough():
    X, y = bursts(40)
    first = np.unique(y, return_index=True)[1]
    X = X + 3 * np.sin(np.arange(300)[:, None] / y[:, None, None])
    assert LSTMClassifier(bank_size=8, **QUICK).fit(X[first], y[first]).score(X, y) > 0.9


def test_ragged_series_get_what_they_would_alone_and_survive_a_file(tmp_path):
    X, y = bursts(30, 100)
    ragged = [series[:length] for series, length in zip(X, [0, 1, 2, *range(73, 100)], strict=True)]
    model = LSTMClassifier(bank_size=5, **QUICK).fit(ragged, y)
    shares = model.predict_proba(ragged)
    assert_close(np.vstack([model.predict_proba([one]) for one in ragged[:5]]), shares[:5], 1e-5)
    lf.save(model, tmp_path / "model")
    assert_same(lf.load(tmp_path / "model").predict_proba(ragged), shares)


def test_a_large_graph_is_cut_between_its_sequences(monkeypatch):
    X, y = bursts(9, 100)
    graph = LSTMClassifier(bank_size=12, **QUICK).fit(X, y).bank_
    x, lengths = generator().normal(size=(7, 60, 3)).astype("f"), [60, 3, 0, 41, 60, 7, 59]
    whole, sizes, cut = graph(x, None, lengths), [], windows.infer_by_sequences
    monkeypatch.setattr(windows, "WINDOW_ELEMENTS", 1)
    monkeypatch.setattr(windows, "MIN_WINDOW_ROWS", 180)
    monkeypatch.setattr(windows, "infer_by_sequences", lambda *a: (sizes.append(a[3]), cut(*a)))
    assert_same(lf.Graph._from_saved_fields(graph._saved_fields())(x, None, lengths), whole)
    assert sizes == [3]


def test_copies_of_a_sample_do_not_vouch_for_each_other():
    rng = generator()
    X, y = rng.normal(size=(260, 40)), rng.integers(2, size=260)
    model = LSTMClassifier(bank_size=4, **QUICK).fit(X[:60].repeat(3, axis=0), y[:60].repeat(3))
    assert log_loss(y[60:], model.predict_proba(X[60:])) < 0.85


def test_a_rare_class_reaches_a_head_that_cannot_take_every_sample(monkeypatch):
    monkeypatch.setattr(blending, "MAX_SAMPLES", 30)
    y = np.r_[np.arange(297) % 2, 2, 2, 2]
    X = np.sin(np.arange(40) * (0.3 + y[:, None])) + generator().normal(size=(300, 40)) / 9
    heads, blend = [], LSTMClassifier._blend
    monkeypatch.setattr(LSTMClassifier, "_blend", lambda *a: (heads.append(a[1]), blend(*a))[1])
    model = LSTMClassifier(bank_size=2, class_weight="balanced", **QUICK).fit(X, y)
    assert len(heads[0].data.y) == 30
    assert_close(np.bincount(heads[0].data.y, heads[0].data.weights), np.full(3, 100.0), 1e-9)
    assert model.score(X, y) == 1


def test_one_glitch_does_not_set_the_scale_of_the_bank():
    rng, y = generator(), np.arange(100) % 2
    X = np.sin(np.arange(64) * (0.3 + 0.1 * y[:, None]) + rng.uniform(0, 6, (100, 1)))
    X[3, 10] = 1e9
    assert LSTMClassifier(bank_size=6, **QUICK).fit(X[:12], y[:12]).score(X[12:], y[12:]) > 0.9


def test_one_long_series_does_not_pad_the_samples_that_set_the_scales(monkeypatch):
    X, shapes = [*generator().normal(size=(11, 20)), generator().normal(size=2000)], []
    through = bank.Sample.through
    monkeypatch.setattr(
        bank.Sample, "through", lambda *a: (shapes.append(a[0].values.shape), through(*a))[1]
    )
    LSTMClassifier(bank_size=2, **QUICK).fit(X, np.arange(12) % 2)
    assert max(shape[1] for shape in shapes) < 800


def test_a_wide_mean_is_taken_in_stages():
    values = generator().normal(size=(1, 3000, 1))
    source = bank.Sample(lf.Input((None, 1), dtype="float64"), values, np.array([3000]))
    found = bank._smoothed(source, 2048).values[0, 1500, 0]
    means = np.convolve(values[0, :, 0], np.full(2048, 1 / 2048), "valid")
    assert np.abs(means[1500 - 1024 - 2 : 1500 - 1024 + 3] - found).min() < 1e-12


def test_a_float64_estimator_predicts_after_quantizing():
    X, y = bursts(20, 70)
    model = LSTMClassifier(bank_size=2, dtype="float64", **QUICK).fit(X, y)
    assert_close(lf.quantize(model, "int16").predict_proba(X), model.predict_proba(X), 1e-3)


def has_bank(X, y, options=(), **fitting):
    return hasattr(LSTMClassifier(**QUICK | dict(options)).fit(X, y, **fitting), "bank_")


def test_auto_has_no_bank_where_it_would_mislead_or_keep_a_model_from_streaming():
    X, y = bursts(20, 70)
    overlapping = np.lib.stride_tricks.sliding_window_view(X[0, :, 0], 51)[..., None]
    assert has_bank(X, y)
    assert not has_bank(X[:, :10], y)
    assert not has_bank(overlapping, y)
    assert not has_bank(X, y, groups=np.arange(20) % 4)
    assert not has_bank(X, y, {"bidirectional": False})
    assert has_bank(X, y, {"bidirectional": False, "bank_size": 1})


def test_training_further_drops_a_bank_that_would_be_stale():
    X, y = bursts(20, 70)
    model = LSTMClassifier(bank_size=2, **QUICK).fit(X, y)
    assert not hasattr(model.partial_fit(X, y), "bank_")
    assert hasattr(model.set_params(warm_start=True).fit(X, y), "bank_")


@pytest.mark.parametrize("size", [-1, 1.5, "many"])
def test_a_bad_size_is_refused(size):
    with pytest.raises((TypeError, ValueError), match="bank_size"):
        LSTMClassifier(bank_size=size).fit(*bursts(5, 70))


def test_left_out_predictions_are_those_of_fits_without_each_sample(monkeypatch):
    monkeypatch.setattr(ridge, "PENALTIES", [0.3])
    rng = generator()
    features, targets, weights = rng.normal(size=(9, 20)), rng.normal(size=(9, 2)), rng.random(9)
    found = ridge.fit_ridge(features, targets, weights, np.ones(9, bool), []).left_out
    shares = weights / weights.mean()
    scaled = features * (9 / (shares @ features**2).sum()) ** 0.5
    design = np.hstack([scaled, np.full((9, 1), ridge.CONSTANT**0.5)])
    for row in range(9):
        weighted = design.T * np.where(np.arange(9) == row, 0, shares)
        solution = np.linalg.solve(weighted @ design + 0.3 * np.eye(21), weighted @ targets)
        assert_close(found[row], design[row] @ solution, 1e-9)
