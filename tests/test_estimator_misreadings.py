"""Input that could pass for something else is read as it was meant, or gets a message."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor

QUICK = {"hidden_size": 8, "epochs": 2, "random_state": 0}
KEYS = ["firm", "year"]
LIBRARIES = [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas]
rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"firm": np.arange(60) // 10, "year": 2000 + np.arange(60) % 10})
ROWS = ROWS.assign(sales=rng.normal(size=60), debt=rng.normal(50, 9, 60), kind=[*"abc"] * 20)
ROWS.loc[3, "sales"] = np.nan
Y = rng.normal(size=60)


def fitted(X=ROWS, y=Y):
    return LSTMRegressor(id_column="firm", time_column="year", **QUICK).fit(X, y)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_stream_matches_the_columns_of_a_frame_by_name(library):
    model, turned = fitted(), ROWS[ROWS.columns[::-1]]
    wanted = model.predict(ROWS)
    assert_allclose(model.stream().run(library(turned[:10])).ravel(), wanted[:10], atol=1e-5)
    streams = [model.stream() for _ in range(6)]
    for step in range(3):
        got = lf.step_many(streams, library(turned[step::10]))
        assert_allclose(got.ravel(), wanted[step::10], atol=1e-5)


@pytest.mark.parametrize("form", [pd.Series, dict])
def test_a_stream_and_its_copies_match_a_row_by_name(form):
    numbers = ROWS[[*KEYS, "sales", "debt"]]
    model = fitted(numbers)
    stream = model.stream()
    for step, wanted in enumerate(model.predict(numbers[:10])):
        got = stream.step(form(numbers[["debt", "sales"]].iloc[step]))
        assert_allclose(got, wanted, atol=1e-5)
        stream = {4: stream.copy(), 7: pickle.loads(pickle.dumps(stream))}.get(step, stream)
    with pytest.raises(ValueError, match=r"lacks the columns \['debt'\]"):
        stream.step(form({"sales": 1.0, "dept": 2.0}))


def test_a_frame_without_names_streams_by_position():
    model, x = fitted(), rng.normal(size=(4, 5))
    assert_allclose(model.stream().run(pd.DataFrame(x)), model.stream().run(x))


def test_the_index_level_with_the_name_of_a_time_is_the_time():
    X = ROWS.set_index(["year", "firm"])
    assert_allclose(LSTMRegressor(**QUICK).fit(X, Y).predict(X), fitted().predict(ROWS))


def test_an_estimator_fitted_on_an_index_asks_for_it():
    with pytest.raises(ValueError, match=r"must have an \(id, time\) index"):
        LSTMRegressor(**QUICK).fit(ROWS.set_index(KEYS), Y).predict(ROWS)


def test_an_index_of_three_levels_gets_a_warning():
    with pytest.warns(UserWarning, match="index levels .* read as the time steps"):
        LSTMRegressor(**QUICK).fit(ROWS.set_index(["kind", *KEYS]), Y)


@pytest.mark.parametrize("form", [*LIBRARIES, lambda y: y.set_index(["year", "firm"])["y"]])
def test_a_y_with_its_own_keys_is_matched_by_them(form):
    y = ROWS[KEYS].assign(y=Y).sample(frac=1, random_state=0).reset_index(drop=True)
    assert_allclose(fitted(y=form(y)).predict(ROWS), fitted().predict(ROWS))
    with pytest.raises(ValueError, match=r"no value for the row \(0, 2000\)"):
        fitted(y=form(y.assign(year=y["year"] + 1)))


@pytest.mark.parametrize("library", LIBRARIES)
def test_durations_count_in_seconds(library):
    seconds = ROWS.assign(wait=np.arange(60.0))
    durations = library(ROWS.assign(wait=pd.to_timedelta(np.arange(60), "s")))
    assert_allclose(fitted(durations).predict(durations), fitted(seconds).predict(seconds))


@pytest.mark.parametrize("form", ["{},5", "{}%", "${}.50", "1,{:03}.5", "1.{:03},5 €"])
def test_written_amounts_are_not_categories(form):
    with pytest.raises(ValueError, match=r"expected a number .* column 'price'.* decimal="):
        fitted(ROWS.assign(price=[*map(form.format, range(60))]))


@pytest.mark.parametrize("values", [pd.date_range("2020", periods=60), [*np.ones((60, 2))]])
def test_dates_and_lists_are_not_categories(values):
    with pytest.raises(ValueError, match="column 'other' must have a number or a category"):
        fitted(ROWS.assign(other=values))


def test_samples_with_the_newest_row_first_get_a_warning():
    X = [pd.Series(x, pd.date_range("2020", periods=10)) for x in Y.reshape(6, 10)]
    model = LSTMClassifier(**QUICK).fit(X, [0, 1] * 3)
    with pytest.warns(UserWarning, match=r"X\[1\] are out of order"):
        model.predict([X[0], X[1][::-1]])


def test_word_vectors_for_none_of_the_words_get_a_warning():
    with pytest.warns(UserWarning, match="no vector for any word"):
        LSTMClassifier(word_vectors={"GOOD": np.ones(3)}, **QUICK).fit(["good", "bad"], [1, 0])


def test_a_stray_target_does_not_hide_a_code_for_missing_ones():
    y = np.r_[-9999, -9999, 1e6, Y[3:]]
    with pytest.warns(UserWarning, match="3 in all"):
        assert fitted(y=y).target_scale_ < 2
