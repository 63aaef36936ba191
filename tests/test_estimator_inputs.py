"""Holes, frames, labels and word vectors, and defaults that must not spoil an ordinary task."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_estimators import SMALL, X, Y, classifier, levels, texts

import lstmfast as lf
from lstmfast.estimators import LSTMRegressor, LSTMTagger, Vocabulary, holdout, inputs
from lstmfast.estimators.sequences import Sequences


@pytest.fixture(scope="module")
def clean():
    return classifier().fit(X, Y)


def test_a_hole_takes_the_last_value_or_else_the_median(clean):
    holed, filled = X[:2].copy(), X[:2].copy()
    holed[0, 4:6, 1], filled[0, 4:6, 1] = np.nan, X[0, 3, 1]
    holed[1, 0, 0], filled[1, 0, 0] = np.nan, np.median(X[..., 0])
    nullable = [pd.DataFrame(x).astype("Float64") for x in holed]
    for given in (holed, np.ma.masked_invalid(holed), nullable):
        assert_allclose(clean.predict_proba(given), clean.predict_proba(filled))


def test_that_a_value_is_missing_can_be_learnt():
    def data(seed):
        x = np.random.default_rng(seed).normal(size=X.shape)
        x[Y == 1, 3:9, 1] = np.nan
        return x, Y

    model = classifier().fit(*data(0))
    assert model.flagged_channels_.tolist() == [1] and model.score(*data(1)) > 0.95


def test_scattered_holes_are_not_flagged():
    holed = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
    model = classifier().fit(holed, Y)
    assert not len(model.flagged_channels_) and model.score(*levels(seed=1)) > 0.85


def test_a_nested_frame_equals_the_array(clean):
    nested = pd.DataFrame({name: [pd.Series(x[:, c]) for x in X] for c, name in enumerate("ab")})
    model = classifier().fit(nested, Y)
    assert_array_equal(model.predict_proba(nested[["b", "a"]]), clean.predict_proba(X))


def test_arrow_columns_are_matched_by_name(clean):
    pa = pytest.importorskip("pyarrow")
    tables = [pa.table({"a": x[:, 0], "b": x[:, 1]}) for x in X]
    swapped = [table.select(["b", "a"]) for table in tables]
    assert_allclose(classifier().fit(tables, Y).predict_proba(swapped), clean.predict_proba(X))


def test_numbers_as_text_are_numbers():
    flat = X[..., 0]
    expected = classifier().fit(flat, Y).predict_proba(flat)
    for text in (flat.astype(str), flat.astype(str).tolist()):
        assert_array_equal(classifier().fit(text, Y).predict_proba(text), expected)
    assert classifier(vocabulary=Vocabulary(), epochs=1).fit(text, Y).input_kind_ == "words"
    text[3][2] = "n/a"
    with pytest.raises(ValueError, match="'n/a' in sample 3 at step 2"):
        classifier().fit(text, Y)
    with pytest.warns(UserWarning, match="integers as text"):
        classifier(epochs=1).fit(flat.astype(int).astype(str), Y)


def test_an_array_of_text_with_channels_is_numbers():
    expected, text = classifier().fit(X, Y).predict_proba(X), X.astype(str)
    assert_array_equal(classifier().fit(text, Y).predict_proba(text), expected)


def test_a_column_of_text_in_a_list_of_frames_is_named():
    with pytest.raises(TypeError, match=r"X\[0\].*column 'kind'"):
        classifier().fit([pd.DataFrame({"v": x[:, 0], "kind": "a"}) for x in X], Y)


def test_only_a_frame_with_times_down_its_rows_gets_a_warning():
    frame = pd.DataFrame(X[:, :3, 0].round(), pd.date_range("2024", periods=64), list("abc"))
    with pytest.warns(UserWarning, match="times in its index"):
        classifier(epochs=1).fit(frame, Y)
    with warnings.catch_warnings(action="error"):
        classifier(epochs=1).fit(frame.set_axis(["lag 3", "lag 2", "lag 1"], axis=1), Y)


def test_a_sample_may_have_several_labels(tmp_path):
    def data(seed):
        rng = np.random.default_rng(seed)
        y = rng.random((96, 2)) < 0.5
        return rng.normal(size=(96, 12, 2)) + 2 * y[:, None], y

    lf.save(classifier(early_stopping=True).fit(*data(0)), tmp_path / "model")
    model, (x, y) = lf.load(tmp_path / "model"), data(1)
    assert model.score(x, y) > 0.9 and model.predict(x).dtype == bool
    assert_array_equal(model.predict_proba(x) > 0.5, model.predict(x))
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        classifier().fit(X[:2], [["a"], ["a", "b"]])


def test_word_vectors_carry_over_to_words_that_training_never_saw(tmp_path):
    vectors = {"good": [1, 0], "Fine": [0.9, 0.1], "bad": [-1, 0], "poor": [-0.9, 0.1], "a": [0, 1]}
    options = {"word_vectors": vectors, "vocabulary": Vocabulary(lowercase=True), "epochs": 30}
    lf.save(classifier(**options).fit(*texts()), tmp_path / "model")
    model = lf.load(tmp_path / "model")
    assert model.predict(["a fine", "a poor", "b c fine", "b c poor"]).tolist() == [1, 0, 1, 0]

    def good(fitted):
        return fitted.model_.parameters()["0.weight"][fitted.vocabulary_.ids_["good"]]

    assert good(model.partial_fit(*texts()))[1] == 0
    assert good(classifier(**options, tune_word_vectors=True).fit(*texts()))[1] != 0
    ids = classifier(word_vectors=np.eye(5), epochs=30).fit([[1, 2], [1, 3]] * 8, [0, 1] * 8)
    assert ids.predict([[1, 3], [1, 2]]).tolist() == [1, 0]


def test_a_large_vocabulary_gets_sparse_updates():
    ids = Vocabulary().fit_transform(texts()[0])
    for size in (inputs.LARGE_VOCABULARY, inputs.LARGE_VOCABULARY + 1):
        model = classifier(vocabulary_size=size, embedding_dim=8).fit(ids, texts()[1])
        assert model.model_.layers[0].sparse == (size > inputs.LARGE_VOCABULARY)
        assert model.score(ids, texts()[1]) > 0.9


def test_a_pipeline_may_ask_for_frames():
    tagger = make_pipeline(StandardScaler(), LSTMTagger(**SMALL)).set_output(transform="pandas")
    assert tagger.fit(X[..., 0], X[..., 0] > 0).predict(X[..., 0]).shape == (64, 12)
    words = make_pipeline(Vocabulary(), classifier()).set_output(transform="pandas")
    assert isinstance(words.fit(*texts()).transform(["a b"]), pd.DataFrame)


@pytest.mark.parametrize("step", [-1, 40])
def test_a_label_that_is_tied_to_one_step_turns_the_warp_off(step):
    walks = np.random.default_rng(0).normal(size=(100, 100)).cumsum(axis=1)
    for y, is_warped in (walks[:, step] > walks[:, step - 1], False), (walks.mean(1) > 0, True):
        on, off = (classifier(time_warp=warp, epochs=1).fit(walks, y) for warp in (0.08, 0))
        assert (on.loss_curve_ != off.loss_curve_) == is_warped


@pytest.mark.parametrize(("step", "pools_last"), [(-1, True), (0, True), (12, False)])
def test_a_label_from_an_end_of_the_series_adds_the_last_step_to_the_pooling(step, pools_last):
    X = np.random.default_rng(0).normal(size=(100, 30, 8))
    fitted = classifier(epochs=1, bank_size=0).fit(X, X[:, step, 5] > 0)
    assert fitted.model_[-3].kinds == ("last",) * pools_last + ("mean", "max")


@pytest.mark.parametrize(("wild", "count"), [(-9999, 1), (-9999, 6), (1e6, 1)])
def test_a_wild_target_is_named_and_left_out(wild, count):
    y, weights = X.mean(axis=(1, 2)), np.ones(64)
    y[3 : 3 + count], weights[3 : 3 + count] = wild, 0
    with pytest.warns(UserWarning, match=f"at index 3.*{count} in all"):
        model = LSTMRegressor(**SMALL).fit(X, y)
    assert_array_equal(model.predict(X), LSTMRegressor(**SMALL).fit(X, y, weights).predict(X))
    kept = LSTMRegressor(**SMALL, drop_wild_targets=False, early_stopping=False).fit(X, y)
    assert kept.target_scale_ > 1000


def test_heavy_tails_and_rare_events_are_not_wild():
    rng = np.random.default_rng(0)
    for y in (
        rng.lognormal(0, 2, 64),
        50.0 * (np.arange(64) == 3),
        rng.random(64) + 99 * (X[:, 0, 0] > 2),
    ):
        with warnings.catch_warnings(action="error"):
            LSTMRegressor(**SMALL | {"epochs": 1}).fit(X, y)


def windows(count, steps, stride=1):
    """Shuffled, with each one's series and start."""
    rng = np.random.default_rng(0)
    series = rng.normal(size=(count, steps, 2))
    places = rng.permutation([(n, t) for n in range(count) for t in range(0, steps - 20, stride)])
    return Sequences.from_array(np.stack([series[n, t : t + 20] for n, t in places])), *places.T


@pytest.mark.parametrize(
    ("count", "steps", "stride"), [(12, 50, 1), (12, 99, 10), (1, 400, 1), (3, 300, 7)]
)
def test_held_out_windows_share_no_step_with_training(count, steps, stride):
    x, series, starts = windows(count, steps, stride)
    kept, held = holdout.split_samples(x, 0 * series, None, 0.2, np.random.default_rng(0))
    near = np.abs(starts[kept, None] - starts[held]) < 20
    assert not (near & (series[kept, None] == series[held])).any()
    assert 0.1 < len(held) / len(x) < 0.3 and len(kept) / len(x) > 0.7


def test_samples_that_are_alike_by_chance_do_not_overlap():
    rng = np.random.default_rng(0)
    for values in (rng.integers(2, size=(200, 40, 1)), rng.random((200, 40, 1)) < 0.05, X):
        series, _ = holdout.find_overlaps(Sequences.from_array(values))
        assert len(set(series)) > 0.9 * len(series)


def test_groups_are_held_out_whole_and_validation_data_in_their_place():
    groups, y = np.arange(64) % 4, np.arange(64) % 4 * 3.0
    model = LSTMRegressor(**SMALL, validation_fraction=0.25).fit(X, y, groups=groups)
    assert model.target_mean_[0] in (3, 4, 5, 6)
    x, truth = levels(seed=1)
    model.fit(X, Y, validation_data=(x, truth))
    loss = np.mean(((model.predict(x) - truth) / model.target_scale_) ** 2)
    assert model.target_mean_ == 0.5 and min(model.validation_loss_curve_) == pytest.approx(
        loss, 1e-4
    )


@pytest.mark.parametrize(
    ("kind", "y", "builtin", "options"),
    [
        (LSTMRegressor, X[:, -1, 0], lf.losses.mse, {}),
        (type(classifier()), Y, lf.losses.cross_entropy, {"early_stopping": True}),
        (LSTMTagger, X[..., 0] > 0, lf.losses.cross_entropy, {"early_stopping": True}),
    ],
)
def test_a_loss_of_outputs_and_targets_alone_equals_the_built_in_one(kind, y, builtin, options):
    own, given = (
        kind(**SMALL | {"epochs": 2}, loss=loss, **options).fit(X, y, 1 + np.arange(64) % 3)
        for loss in (lambda outputs, targets: builtin(outputs, targets), builtin)
    )
    assert_allclose(own.validation_loss_curve_, given.validation_loss_curve_, rtol=1e-4)
