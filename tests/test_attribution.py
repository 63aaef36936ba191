"""Attributions of an estimator's predictions to steps and channels."""

import numpy as np
import pandas as pd
import pytest
from fitted_estimators import CASES, TABLE, TEXTS, X, answer, fit, fitted, with_holes

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor, attribution


@pytest.mark.parametrize(
    ("name", "options"),
    [("bank", {"views": ("values", "differences")}), ("regressor", {"pooling": "mean"})],
)
def test_it_is_the_integral_of_finite_differences_in_raw_units(name, options):
    estimator, x = fit(name, dtype="float64", **options), X[0, :7]
    (found,) = estimator.attribute([x], baseline=(level := np.array([1, 280, 2])))
    column = estimator.classes_.tolist().index(found.target) if name == "bank" else 0
    path = level + (np.arange(100)[:, None, None, None] + 0.5) / 100 * (x - level)
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape) * (x - level)
    above, below = (
        answer(estimator, (path + own).reshape(-1, *x.shape)).reshape(100, x.size, -1)[..., column]
        for own in (nudges, -nudges)
    )
    wanted = (above - below).mean(axis=0).reshape(x.shape) / 2e-6
    np.testing.assert_allclose(found.values, wanted, atol=0.02 * np.abs(wanted).max())


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("tagger", "crf")])
def test_the_parts_add_up_to_the_change_of_the_prediction(name, monkeypatch):
    estimator, inputs = fitted(name), CASES[name][2]
    inputs = inputs[:100] if inputs is TABLE else inputs[:2]
    target = 1 if name == "two targets" else None
    predictions = answer(estimator, inputs)
    predictions = predictions if estimator.model_.pools else predictions[49::50]
    exact = estimator.attribute(inputs, target)
    # The integral must come near by itself.
    monkeypatch.setattr(attribution, "_adding_up", lambda parts, change: parts)
    for own, bare, row in zip(exact, estimator.attribute(inputs, target), predictions, strict=True):
        assert own.prediction == pytest.approx(row.max() if target is None else row[1], abs=1e-5)
        assert own.values.sum() == pytest.approx(own.prediction - own.baseline, abs=1e-9)
        assert np.abs(own.values - bare.values).sum() < 0.005 * np.abs(own.values).sum()


def test_the_baseline_is_the_prediction_for_the_training_mean():
    estimator = fitted("classifier")
    (found,) = estimator.attribute(X[:1], "b")
    mean = np.broadcast_to(X.mean(axis=(0, 1)), X[:1].shape)
    assert found.baseline == pytest.approx(estimator.predict_proba(mean)[0, 1], abs=1e-5)


def test_it_finds_the_bump_that_made_the_label():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(120, 30, 3)), np.arange(120) % 2
    x[y == 1, 12:16, 1] += 4
    estimator = LSTMClassifier(hidden_size=16, epochs=15, bank_size=0, random_state=0).fit(
        x * [1, 1e3, 1], y
    )
    parts = np.mean([own.values for own in estimator.attribute(x[1:12:2] * [1, 1e3, 1], 1)], axis=0)
    assert parts[12:16, 1].sum() > 0.5 * parts.sum() > 0


def test_a_table_names_the_rows_and_columns_in_any_order():
    rows = TABLE[TABLE.unit.isin([3, 7])]
    found = fitted("rows").attribute(rows.sample(frac=1, random_state=0), baseline={"heat": 0})
    frame = found[1].to_frame()
    assert [own.sample for own in found] == [3, 7]
    assert [*frame.columns] == ["load", "heat", "kind"]
    assert frame.index.equals(pd.RangeIndex(100, 150)) and frame.index.name == "cycle"
    assert found[1].prediction == pytest.approx(fitted("rows").predict(rows)[-1], abs=1e-5)


def test_frames_and_texts_keep_their_names():
    frames = [pd.DataFrame(x, columns=["a", "b", "c"]) for x in with_holes(X)]
    estimator = LSTMRegressor(hidden_size=4, epochs=1, bank_size=0).fit(frames, X[:, 0, 0])
    assert estimator.attribute(frames[:1])[0].channels == ["a", "b", "c"]
    assert fitted("texts").attribute(TEXTS)[1].steps == ["dogs", "bark"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("classifier", {"target": "z"}, r"one of \['a', 'b', 'c'\]"),
        ("two targets", {}, "which of the 2 outputs"),
        ("regressor", {"baseline": [1, 2]}, "each of the 3 channels"),
        ("regressor", {"baseline": {"heat": 1}}, "'heat', which is not among"),
    ],
)
def test_a_bad_argument_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(name).attribute(X[:1], **options)


def test_a_quantized_estimator_is_refused(integers_at_any_size):
    with pytest.raises(ValueError, match="cannot give gradients"):
        lf.quantize(fitted("regressor"), "int8").attribute(X[:1])
