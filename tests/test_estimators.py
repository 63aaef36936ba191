"""What the classifier, the regressor and the tagger learn, accept, refuse and save."""

import json

import numpy as np
import pandas as pd
import pytest
import saved_estimators
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import lstmfast as lf
from lstmfast.estimators import (
    LSTMClassifier,
    LSTMForecaster,
    LSTMRegressor,
    LSTMTagger,
    Vocabulary,
)

SMALL = {"hidden_size": 8, "epochs": 10, "learning_rate": 0.03, "random_state": 0}


def classifier(**options):
    return LSTMClassifier(**SMALL | options)


def levels(count=64, steps=12, seed=0):
    y = np.arange(count) % 2
    return np.random.default_rng(seed).standard_normal((count, steps, 2)) + y[:, None, None], y


def texts(count=80, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    filler = [" ".join(rng.choice(list("abcdef"), rng.integers(1, 6))) for _ in y]
    return [f"{words} {('bad', 'good')[label]}" for words, label in zip(filler, y, strict=True)], y


X, Y = levels()


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "gru", "pooling": "last", "bidirectional": False},
        {"cell": "rnn", "pooling": "max", "schedule": "constant"},
        {"num_layers": 2, "dropout": 0.2, "pooling": "attention", "schedule": "plateau"},
        {"patch_size": 5, "views": "values", "scale": False, "schedule": lambda step: 0.02},
        {"loss": lf.losses.cross_entropy, "batch_size": 7, "dtype": "float64"},
    ],
    ids=lambda options: ",".join(options),
)
def test_each_option_learns(options):
    assert classifier(**options).fit(X, Y).score(*levels(seed=1)) > 0.85


@pytest.mark.parametrize("names", [[-5, 1000], ["no", "yes"], [False, True], [1.0, 3.0]])
def test_any_labels_give_the_same_probabilities(names):
    plain, named = classifier().fit(X, Y), classifier().fit(X, np.take(names, Y))
    assert_array_equal(named.predict_proba(X), plain.predict_proba(X))
    assert_array_equal(named.predict(X), np.take(names, plain.predict(X)))


def test_mixed_precision_trains_nearly_alike():
    options = {"hidden_size": 128, "epochs": 1, "batch_size": 32}
    full, mixed = (classifier(**options, precision=p).fit(X, Y) for p in (None, "mixed"))
    assert_allclose(mixed.loss_curve_, full.loss_curve_, rtol=0.05)
    with pytest.raises(ValueError, match="precision must be None for a float64"):
        classifier(precision="mixed", dtype="float64").fit(X, Y)


def test_the_seed_fixes_the_weights():
    a, b, c = (classifier(random_state=seed, dropout=0.2).fit(X, Y).model_ for seed in (0, 0, 1))
    np.testing.assert_equal(a.parameters(), b.parameters())
    assert (a.parameters()["0.weight_hh_l0"] != c.parameters()["0.weight_hh_l0"]).any()


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (list, {}),
        (np.ndarray.tolist, {}),
        (np.asfortranarray, {}),
        (lambda X: pd.Series(list(X)), {}),
        (lambda X: [pd.DataFrame(x) for x in X], {}),
        (lambda X: X.swapaxes(1, 2), {"channels_first": True}),
        (lambda X: [x.T for x in X], {"channels_first": True}),
        (lambda X: X.swapaxes(1, 2).tolist(), {"channels_first": True}),
        (lambda X: X * [1e-6, 1e6] + [100, 1e12], {}),
    ],
)
def test_any_form_and_any_units_give_the_clean_result(convert, options):
    found = classifier(**options).fit(convert(X), Y).predict_proba(convert(X))
    assert_allclose(found, classifier().fit(X, Y).predict_proba(X), atol=1e-3)


def test_a_sample_gets_the_same_answer_alone_as_among_others():
    ragged = [x[:length] for length, x in enumerate(levels(steps=64)[0])]
    model = classifier().fit(ragged, Y)
    assert model.patch_size_ > 1
    alone = [model.predict_proba([x])[0] for x in ragged]
    assert_allclose(model.predict_proba(ragged * 8), alone * 8, atol=1e-5)


def test_a_wild_value_still_gets_probabilities():
    assert_allclose(classifier().fit(X, Y).predict_proba(1e100 * X).sum(axis=1), 1)


def test_the_shape_of_a_series_shows_at_any_level():
    rng, y = np.random.default_rng(0), np.arange(128) % 2
    X = np.linspace(-1, 1, 20) * (2 * y[:, None] - 1) + rng.normal(0, 1, (128, 20))
    X += rng.normal(0, 1e4, (128, 1))
    assert classifier().fit(X[:64], y[:64]).score(X[64:], y[64:]) > 0.85


@pytest.mark.parametrize(
    ("options", "weights"),
    [({"class_weight": {1: 19}}, None), ({"class_weight": "balanced"}, None), ({}, 19)],
)
def test_weights_make_a_rare_class_count_in_full(options, weights):
    y, flat = np.arange(400) % 20 == 0, np.zeros((400, 3))
    model = classifier(**options).fit(flat, y, weights and np.where(y, weights, 1))
    assert model.predict_proba(flat[:1])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_a_sample_without_weight_changes_nothing():
    more = classifier().fit(np.r_[X, 1e6 * X], np.r_[Y, Y], np.repeat([1, 0], len(Y)))
    assert_array_equal(more.predict_proba(X), classifier().fit(X, Y).predict_proba(X))


def test_early_stopping_ends_on_noise_and_scales_without_the_held_out_samples():
    noise = np.random.default_rng(0).permutation(Y)
    model = classifier(epochs=200, early_stopping=True, patience=3).fit(X, noise)
    assert model.n_iter_ == len(model.loss_curve_) == np.argmin(model.validation_loss_curve_) + 4
    assert not np.allclose(model.input_mean_[0], X.mean(axis=(0, 1)))


def test_warm_start_goes_on_with_the_same_network_and_scales():
    model = classifier(warm_start=True).fit(X, Y)
    mean = model.input_mean_
    model.fit(X + 0.01, Y)
    assert model.n_iter_ == 20 and model.loss_curve_[10] < model.loss_curve_[0] / 2
    assert_array_equal(model.input_mean_, mean)
    with pytest.raises(ValueError, match="hidden_size must stay 8"):
        model.set_params(hidden_size=9).fit(X, Y)


def test_partial_fit_learns_from_pieces():
    model = classifier()
    for seed in range(20):
        model.partial_fit(*levels(16, seed=seed), classes=[0, 1, 2])
    assert model.score(X, Y) > 0.9
    with pytest.raises(ValueError, match=r"only the classes \[0 1 2\], got \[3\]"):
        model.partial_fit(X, 3 * Y)


def test_verbose_shows_progress_and_the_default_is_silent(capsys):
    classifier().fit(X, Y)
    assert capsys.readouterr() == ("", "")
    classifier(verbose=1).fit(X, Y)
    assert "loss" in capsys.readouterr().err


@pytest.mark.parametrize("loss", ["mse", "mae", "huber"])
def test_the_regressor_learns_several_outputs_in_their_own_units(loss):
    def data(seed):
        X = levels(200, 6, seed)[0]
        return X, np.c_[1e9 + X[:, -1, 0], 1e-6 * X[:, :, 1].mean(axis=1)]

    assert LSTMRegressor(**SMALL, loss=loss).fit(*data(0)).score(*data(1)) > 0.9


def test_texts_word_lists_and_ids_give_the_same_model():
    (X, y), (new, truth) = texts(), texts(seed=1)
    new = [f"unseen {text}" for text in new]
    model = classifier().fit(X, y)
    assert model.score(new, truth) > 0.9
    expected = model.predict_proba(new)
    assert_array_equal(classifier().fit(list(map(str.split, X)), y).predict_proba(new), expected)
    assert_array_equal(classifier().fit(pd.Series(X), y).predict_proba(pd.Series(new)), expected)
    assert_array_equal(model.predict_proba(pd.DataFrame({"text": new})), expected)
    pipeline = make_pipeline(Vocabulary(), classifier()).fit(X, y)
    assert_array_equal(pipeline.predict_proba(new), expected)
    ids, new_ids = ([row.tolist() for row in pipeline[0].transform(part)] for part in (X, new))
    new_ids = [[token or 999 for token in row] for row in new_ids]
    assert_array_equal(classifier(embedding_dim=64).fit(ids, y).predict_proba(new_ids), expected)


def test_a_word_that_was_never_trained_on_counts_as_unknown():
    X, y = texts()
    model = classifier().fit([*X, "unused"], [*y, 0], sample_weight=[1] * len(y) + [0])
    assert_array_equal(model.predict_proba(["unused"]), model.predict_proba(["unseen"]))
    assert_allclose(model.predict_proba([""]).sum(), 1)


def test_one_step_of_many_channels_gets_a_hint():
    with pytest.warns(UserWarning, match="set channels_first=True"):
        classifier().fit(X[:, None, :, 0], Y)


def test_finely_aligned_series_are_not_warped():
    rng, curve = np.random.default_rng(0), np.sin(np.arange(200) / 3)
    aligned = curve + rng.normal(0, 0.01, (20, 200))
    for X, is_warped in (aligned, False), (rng.normal(size=(20, 200)), True):
        on, off = (classifier(time_warp=warp, epochs=1).fit(X, Y[:20]) for warp in (0.1, 0))
        assert (on.loss_curve_ != off.loss_curve_) == is_warped


def test_the_regressor_by_default_invents_less_from_noise_than_without_early_stopping():
    def invented(seed, **options):
        noise = np.random.default_rng(seed).standard_normal(64)
        model = LSTMRegressor(hidden_size=16, epochs=60, random_state=seed, **options)
        return np.var(model.fit(X, noise).predict(levels(seed=9)[0]))

    # Ten held-out samples can mislead one fit.
    default = np.mean([invented(seed) for seed in range(4)])
    assert default < np.mean([invented(seed, early_stopping=False) for seed in range(4)]) / 2


def test_the_vocabulary_keeps_the_frequent_words():
    text = ["B a b c", "b A d"]
    assert Vocabulary(lowercase=True, min_count=2).fit(text).ids_ == {"b": 1, "a": 2}
    assert Vocabulary(max_size=1).fit(text).ids_ == {"b": 1}


@pytest.mark.parametrize("crf", [False, True])
@pytest.mark.parametrize("patch_size", [1, 3])
def test_the_tagger_labels_each_step_of_ragged_series(crf, patch_size):
    series = [x[: 1 + row % 12] for row, x in enumerate(X)] + [X[0, :0]]
    tags = [np.where(x[:, 0] > 0.5, "high", "low") for x in series]
    options = SMALL | {"epochs": 25, "crf": crf, "patch_size": patch_size, "early_stopping": True}
    model = LSTMTagger(**options).fit(series, tags)
    assert model.score(series, tags) > 0.9
    for method, tail in ("predict", ()), ("predict_proba", (2,)), ("transform", (16,)):
        answer = getattr(model, method)
        assert [part.shape for part in answer(series)] == [(len(x), *tail) for x in series]
        assert answer(X).shape == (64, 12, *tail)
    assert_allclose(model.predict_proba(X).sum(axis=2), 1, atol=1e-5)


def test_only_the_crf_learns_a_rule_between_tags():
    flat, tags = np.zeros((64, 6)), (np.arange(6) + Y[:, None]) % 2
    plain, crf = (LSTMTagger(**SMALL, crf=crf).fit(flat, tags) for crf in (False, True))
    assert crf.loss_curve_[-1] < 0.5 < plain.loss_curve_[-1]
    assert np.diff(crf.predict(flat)).all()


def test_the_tagger_weights_each_step_by_its_class():
    flat, tags = np.zeros((64, 6)), np.repeat(np.arange(64)[:, None] % 4 == 0, 6, axis=1)
    model = LSTMTagger(**SMALL, class_weight="balanced").fit(flat, tags)
    assert_allclose(model.predict_proba(flat), 0.5, atol=0.1)


def test_a_one_way_tagger_never_sees_later_steps():
    X = levels(4, 300)[0]
    model = LSTMTagger(**SMALL | {"epochs": 1}, bidirectional=False).fit(X, X[..., 0] > 0)
    assert_allclose(model.predict_proba(X)[:, :100], model.predict_proba(X[:, :100]), atol=1e-6)


WORDS = [text.split() for text in texts()[0]]
TABLE = pd.DataFrame(X[..., 0]).add_prefix("hour ")


@pytest.mark.parametrize(
    ("model", "X", "y"),
    [
        (classifier(class_weight={"b": 2}), TABLE, pd.Series(np.take(["a", "b"], Y))),
        (classifier(class_weight={7: 2}, random_state=np.random.RandomState(0)), X, 7 * Y),
        (classifier(vocabulary=Vocabulary(lowercase=True), pooling="attention"), *texts()),
        (LSTMRegressor(**SMALL, patch_size=5), X, 1e3 * X[:, 0]),
        (LSTMTagger(**SMALL, crf=True), WORDS, [list(map(str.upper, row)) for row in WORDS]),
    ],
)
def test_a_saved_estimator_predicts_the_same_and_trains_on(model, X, y, tmp_path):
    lf.save(model.fit(X, y), tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    assert type(loaded) is type(model) and loaded.loss_curve_ == model.loss_curve_
    np.testing.assert_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_equal(loaded.transform(X), model.transform(X))
    assert loaded.partial_fit(X, y).n_iter_ == model.n_iter_ + 1


def test_saving_names_what_it_cannot_hold(tmp_path):
    with pytest.raises(ValueError, match="not fitted"):
        lf.save(classifier(), tmp_path / "model")
    with pytest.raises(TypeError, match=r"set_params\(schedule="):
        lf.save(classifier(schedule=lambda step: 0.01).fit(X, Y), tmp_path / "model")


def with_infinity():
    broken = X.copy()
    broken[3, 5, 1] = np.inf
    return broken


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: classifier().fit(with_infinity(), Y), "inf in sample 3 at step 5, channel 1"),
        (lambda: classifier().fit([X[0], X[1].T], Y[:2]), r"X\[1\] must have shape \(time, 2\)"),
        (lambda: classifier().fit(X, Y[1:]), "each of the 64 samples, got 63"),
        (lambda: classifier().fit(X, Y).predict(X[0]), r"2 channels.*pass one sample as \[x\]"),
        (lambda: classifier().fit(X, Y).predict(["a b"]), "numbers, as in training, got words"),
        (lambda: classifier().fit(*texts()).predict("a b"), "list of texts"),
        (lambda: classifier().fit(["a", None], [0, 1]), r"X\[1\] must be a string"),
        (lambda: classifier(pooling="sum").fit(X, Y), "pooling must be one of"),
        (lambda: classifier(epochs="many").fit(X, Y), "epochs must be an integer or 'auto'"),
        (lambda: classifier(class_weight={"1": 2}).fit(X, Y), "class_weight must have the classes"),
        (lambda: classifier(embedding_dim=4).fit([[1, -1]], [0]), "-1 in sample 0 at step 1"),
        (lambda: LSTMRegressor().fit(X, X), r"y must be \(samples,\) or"),
        (lambda: LSTMTagger().fit([["a", "b"]], [["X"]]), r"y\[0\] must have a tag for each"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", np.nan], "got nan at index 1"),
        (["a", None], "got None at index 1"),
        (pd.array(["a", None], "string"), "got <NA> at index 1"),
        (["a", 1], "one type, got 'a' and 1"),
        (np.ma.masked_equal([0, -999], -999), "masked values"),
    ],
)
def test_a_missing_or_stray_label_never_becomes_a_class(labels, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit(X[:2], labels)
    with pytest.raises(ValueError, match=rf"y\[0\].*{message}"):
        LSTMTagger(**SMALL).fit(["two words"], [labels])


def test_a_masked_target_is_not_taken_as_a_number():
    with pytest.raises(ValueError, match="y has masked values"):
        LSTMRegressor(**SMALL).fit(X, np.ma.masked_equal(Y, 1))


@pytest.mark.parametrize("dtype", ["Int64", object])
def test_whole_labels_come_back_as_integers(dtype):
    assert classifier(epochs=1).fit(X, pd.Series(Y, dtype=dtype)).predict(X).dtype.kind == "i"


def test_the_columns_of_frames_are_matched_by_name(tmp_path):
    frames = [pd.DataFrame(x, columns=["speed", "heat"]) for x in X]
    mixed = [frame[["heat", "speed"]] if i % 3 == 1 else frame for i, frame in enumerate(frames)]
    lf.save(classifier().fit(mixed, Y), tmp_path / "model")
    named, plain = lf.load(tmp_path / "model"), classifier().fit(X, Y)
    assert_array_equal(named.predict_proba(mixed[1:]), plain.predict_proba(X[1:]))
    with pytest.raises(ValueError, match=r"X\[0\] must have the columns \['speed', 'heat'\]"):
        named.predict([frames[0].rename(columns={"heat": "cold"})])


def test_one_sample_of_one_channel_is_not_read_as_many():
    with pytest.raises(ValueError, match=r"pass one sample as \[x\]"):
        classifier(epochs=1).fit(X[..., :1], Y).predict(X[0, :, :1])


def test_a_tagger_takes_frames_of_one_column():
    frame = pd.DataFrame({"text": ["a b c", "b a"], "tags": [list("XYZ"), list("YX")]})
    tagger = LSTMTagger(random_state=0).fit(frame[["text"]], frame[["tags"]])
    assert [tags.tolist() for tags in tagger.predict(frame[["text"]])] == frame["tags"].tolist()
    with pytest.raises(ValueError, match="string and number"):
        tagger.score(frame["text"], [[0, 1, 2], [1, 0]])


def test_hashes_as_token_ids_get_a_message_and_no_table():
    with pytest.raises(ValueError, match="count up from 0, got 10000000000000"):
        classifier(embedding_dim=4).fit([[10**13, 1], [2, 3]], [0, 1])


def test_a_dtype_given_as_a_class_is_saved(tmp_path):
    lf.save(classifier(dtype=np.float64, epochs=1).fit(X, Y), tmp_path / "model")
    assert lf.load(tmp_path / "model").partial_fit(X, Y).model_.dtype == np.float64


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 1e-3), ("int8", 0.05)])
@pytest.mark.parametrize(
    ("estimator", "data", "method"),
    [
        (classifier(dtype="float64", pooling="attention"), (X, Y), "predict_proba"),
        (classifier(), texts(), "predict_proba"),
        (LSTMRegressor(**SMALL), (X, Y), "predict"),
        (LSTMTagger(crf=True, **SMALL), (X, X[..., 0] > 0), "predict_proba"),
        (
            LSTMForecaster(3, network_weight=0.9, steps_per_epoch=2, **SMALL),
            (np.sin(np.arange(90)),),
            "predict",
        ),
    ],
    ids=["classifier", "texts", "regressor", "tagger", "forecaster"],
)
def test_a_quantized_estimator_predicts_and_saves(
    estimator, data, method, precision, tolerance, tmp_path, integers_at_any_size
):
    exact = clone(estimator).set_params(hidden_size=16, epochs=2).fit(*data)
    expected = getattr(exact, method)(data[0])
    lf.save(small := lf.quantize(exact, precision), tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    assert (loaded.model_.quantized, exact.model_.quantized) == (precision, None)
    assert_array_equal(found := getattr(loaded, method)(data[0]), getattr(small, method)(data[0]))
    assert_allclose(found, expected, atol=tolerance)


def test_only_a_fitted_estimator_is_quantized_and_then_only_fitted_afresh():
    with pytest.raises(NotFittedError):
        lf.quantize(classifier(), "int8")
    with pytest.raises(ValueError, match="samples must be None for an estimator"):
        lf.quantize(classifier(), "int8", X)
    small = lf.quantize(classifier(epochs=1).fit(X, Y), "int8")
    with pytest.raises(ValueError, match="int8 model cannot be trained further"):
        small.partial_fit(X, Y)
    assert small.fit(X, Y).model_.quantized is None


@pytest.mark.parametrize("glitch", [1e6, -9999])
def test_one_wild_value_does_not_flatten_the_other_samples(glitch):
    spoilt, (x, y) = X.copy(), levels(seed=1)
    spoilt[5, 3] = glitch
    assert classifier().fit(spoilt, Y).score(x, y) > 0.85
    assert LSTMRegressor(**SMALL).fit(spoilt, X.mean(axis=1)).score(x, x.mean(axis=1)) > 0.8


def test_spikes_in_many_samples_count_in_the_scale():
    spiky = X.copy()
    spiky[::4, 3] = 1e4
    assert_allclose(classifier(epochs=1).fit(spiky, Y).input_scale_[0], spiky.std(axis=(0, 1)))


@pytest.mark.parametrize("name", saved_estimators.CASES)
def test_an_estimator_saved_by_the_first_release_predicts_as_it_did(name):
    folder = saved_estimators.FOLDER / "estimators_0.1.0"
    estimator = lf.load(folder / f"{name}.safetensors")
    *_, inputs, y = saved_estimators.CASES[name]
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert_allclose(saved_estimators.answer(estimator, inputs), expected, rtol=1e-5)
    assert estimator.partial_fit(inputs, y).n_iter_ == 4
