"""The forms that series come in, and their times."""

import datetime

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from test_forecaster import quick, seasonal, trained

import lstmfast as lf
from lstmfast.estimators.tables import calendars

Y, OTHER = seasonal(60), seasonal(60, 6, seed=1)
DAYS = pd.date_range("2021-01-01", periods=66)


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(Y)


def shops(steps=60):
    """A long frame with every kind of column."""
    parts = [
        pd.DataFrame(
            {"shop": shop, "day": DAYS[:steps], "sales": np.resize(y, steps), "size": size}
        )
        for shop, y, size in [("b", Y, "small"), ("a", OTHER, "large")]
    ]
    frame = pd.concat(parts, ignore_index=True)
    return frame.assign(offer=frame.day.dt.day % 5 == 0, visits=frame.sales**2)


def shop_forecaster():
    return trained(
        id_column="shop", past_columns="visits", future_columns=["offer"], static_columns="size",
        network_weight=0.5,
    )  # fmt: skip


def to_polars(frame):
    return pl.DataFrame(frame.to_dict("list"))


def test_each_form_gets_the_same_numbers_in_its_own_form(fitted):
    own, other = fitted.predict(), fitted.predict(OTHER)
    both = np.column_stack([own, other])
    assert own.shape == (6,)
    for history, expected in [
        (list(Y), own),
        (Y[:, None], own[:, None]),
        (np.column_stack([Y, OTHER]), both),
        (np.stack([Y, OTHER])[..., None], both.T[..., None]),
        ([Y, OTHER[10:]], [own, fitted.predict(OTHER[10:])]),
        (pd.Series(Y, dtype="Float64"), pd.Series(own)),
        (pd.Series(Y.astype(str)), pd.Series(own)),
        (pl.Series("y", Y), pl.Series(own)),
        (pd.DataFrame({"a": Y, "b": OTHER}), pd.DataFrame(both)),
        (pl.LazyFrame({"a": Y, "b": OTHER}), pl.DataFrame(both)),
    ]:
        found = fitted.predict(history)
        assert type(found) is type(expected) and np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(np.array(found), np.array(expected), rtol=1e-6)


def test_each_kind_of_missing_value_is_nan(fitted):
    missing = np.arange(60) == 57
    listed = [None if gap else value for gap, value in zip(missing, Y, strict=True)]
    expected = fitted.predict(np.where(missing, np.nan, Y))
    for history in (
        listed,
        np.ma.array(Y, mask=missing),
        pd.Series(listed, dtype="Float64"),
        pl.Series(listed),
    ):
        np.testing.assert_array_equal(np.array(fitted.predict(history)), expected)


@pytest.mark.parametrize(
    "index",
    [
        *(pd.date_range("2020-01-01", periods=66, freq=f) for f in ["B", "ME", "MS", "QE", "W"]),
        pd.date_range("2020-01-15", periods=66, freq=pd.DateOffset(months=1)),
        pd.date_range("2021-01-25", periods=66, tz="Europe/Berlin"),
        pd.date_range("2021-10-28 12:00", periods=66, freq="h", tz="Europe/Berlin"),
        pd.date_range("2021-10-30", periods=66, freq="h", tz="Europe/Berlin"),
        pd.date_range("1500", periods=66, freq="YS", unit="s"),
        pd.period_range("2020-01", periods=66, freq="M"),
        pd.period_range("2020Q1", periods=66, freq="Q"),
        pd.Index(range(1700, 2030, 5)),
    ],
    ids=lambda index: f"{index.dtype} {getattr(index, 'freqstr', '')}",
)
def test_a_shuffled_time_index_carries_into_the_forecast(fitted, index):
    history = pd.Series(Y, index[:60].rename("when"), name="y").sample(frac=1, random_state=0)
    forecast = fitted.predict(history)
    assert forecast.index.equals(index[60:]) and forecast.index.dtype == index.dtype
    assert (forecast.name, forecast.index.name) == ("y", "when")
    np.testing.assert_array_equal(forecast, fitted.predict())


def test_a_short_history_keeps_the_fitted_frequency():
    forecaster = quick().fit(pd.Series(Y, pd.bdate_range("2021-01-04", periods=60)))
    for days in (["2021-06-04"], ["2021-06-02", "2021-06-03", "2021-06-04"]):
        assert forecaster.predict(pd.Series(1.0, days)).index[0] == pd.Timestamp("2021-06-07")


@pytest.mark.parametrize("style", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%Y/%m/%d"])
def test_dates_may_be_text(fitted, style):
    frame = pd.DataFrame({"y": Y, "day": DAYS[:60].strftime(style)})
    for history in (frame, to_polars(frame)):
        assert list(fitted.predict(history)["day"]) == list(DAYS[60:])


def test_ambiguous_dates_need_a_format():
    months = pd.date_range("2000-01-01", periods=61, freq="MS")
    y = pd.Series(Y, months[:60].strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match=r"ambiguous dates: '01/02/2000'.*date_format="):
        quick().fit(y)
    assert quick(date_format="%d/%m/%Y").fit(y).predict().index[0] == months[60]


@pytest.mark.parametrize(
    "times",
    [
        pl.Series(DAYS.date.tolist()),
        pl.Series(DAYS.to_numpy()).dt.replace_time_zone("America/New_York"),
    ],
)
def test_polars_times_keep_their_type(fitted, times):
    forecast = fitted.predict(pl.DataFrame({"t": times[:60], "y": Y}))
    assert forecast["t"].dtype == times.dtype and forecast["t"].to_list() == times[60:].to_list()


@pytest.mark.parametrize("freq", ["D", "B", "ME", "h"])
def test_gaps_are_named_or_become_missing_values(freq):
    whole = pd.Series(Y, pd.date_range("2021-01-01", periods=60, freq=freq))
    holed = whole.drop(whole.index[[1, 50]])
    with pytest.raises(
        ValueError, match=f"gaps: no row for {whole.index[1].date()}.*freq='{freq}'"
    ):
        quick().fit(holed)
    expected = quick().fit(holed.reindex(whole.index)).predict()
    pd.testing.assert_series_equal(quick(freq=freq).fit(holed).predict(), expected)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (pd.Series(1.0, DAYS[[0, 1, 1, 2]]), "duplicate times: 2021-01-02"),
        (shops()[["day", "sales"]], "duplicate times: 2021-01-01.*id_column"),
        (pd.Series(1.0, DAYS.insert(0, "2021-01-09 07:00")), "off its frequency.*01-09 07:00"),
        (pd.Series(1.0, pd.PeriodIndex(["2020-01", "2020-03"], freq="M")), "no row for 2020-02"),
        (pd.Series([1, np.nan, 2, 3]).dropna(), "gaps: no row for 1;"),
        (pd.Series([1, 2, 3], [2, 0, 1]), "integer index that is out of order"),
        (pd.Series(1.0, ["2021-01-01", "2021-02-30"]), "got '2021-02-30' in row 1"),
        (pd.Series(1.0, DAYS.insert(2, pd.NaT)), "no time in row 2"),
        (pd.DataFrame({"a": DAYS, "b": DAYS, "y": 1}), r"\['a', 'b'\]: set time_column"),
        (pd.DataFrame({"y": ["1", "?0.2"]}, DAYS[:2]), r"step 1 \(2021-01-02.*'y', got '\?0.2'"),
        ([Y, [1, np.inf]], r"history\[1\], step 1, column 0, got inf"),
        (np.append(Y, np.full(50, np.nan)), "nothing to forecast from: column 0"),
        (pd.DataFrame([[1, 2]], columns=["y", "y"]), "'y' 2 times"),
        ([], r"history must be .* got shape \(0,\)"),
        ("sales.csv", "history must be .* got str"),
    ],
)
def test_a_fault_in_the_input_is_named(fitted, history, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(history)


def test_a_long_frame_equals_the_wide_one(fitted):
    wide = fitted.predict(pd.DataFrame({"b": Y, "a": OTHER}, DAYS[:60]))
    frame = shops()[["shop", "day", "sales"]].sample(frac=1, random_state=0)
    long = quick(id_column="shop", season=12).fit(frame[frame.shop == "b"]).predict(frame)
    indexed = fitted.predict(frame.set_index(["shop", "day"])["sales"])
    assert list(long.columns) == ["shop", "day", "sales"]
    for found in (long.pivot(index="day", columns="shop", values="sales"), indexed.unstack(0)):
        assert found.index.equals(wide.index)
        np.testing.assert_allclose(found[["b", "a"]], wide, rtol=1e-6)


def test_joint_targets_are_matched_by_name():
    frame = pd.DataFrame({"a": Y, "b": OTHER})
    forecaster = quick(joint=True).fit(frame)
    pd.testing.assert_frame_equal(forecaster.predict(frame[["b", "a"]]), forecaster.predict())
    np.testing.assert_array_equal(forecaster.predict(frame.to_numpy()), forecaster.predict())
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        forecaster.predict(frame.rename(columns={"b": "c"}))


def test_covariates_are_matched_by_series_and_time_also_in_a_saved_model(tmp_path):
    future = shops(66)[["shop", "day", "offer"]].iloc[::-1]
    forecaster = shop_forecaster().fit(shops())
    expected = forecaster.predict(future=future)
    assert list(expected.columns) == ["shop", "day", "sales"]
    offers = DAYS[60:].day % 5 == 0
    pd.testing.assert_frame_equal(forecaster.predict(future=offers), expected)
    assert (forecaster.predict(future=~offers).sales != expected.sales).all()

    lf.save(shop_forecaster().fit(to_polars(shops())), tmp_path / "model")
    found = lf.load(tmp_path / "model").predict(future=to_polars(future))
    assert found.to_dict(as_series=False) == expected.to_dict("list")


def test_faults_in_covariates_are_named():
    forecaster, ahead = shop_forecaster().fit(shops()), shops(66)
    for future, message in [
        (None, r"future must have the columns \['offer'\]"),
        (shops(65), "series 'b' of future has no row for the time 2021-03-07"),
        (ahead[ahead.shop == "b"], r"no rows for the series \['a'\]"),
        (ahead.assign(offer=np.nan), "missing at series 'b' of future.*03-02.*'offer'"),
        (np.ones(5), "must have 6 rows, got 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            forecaster.predict(future=future)
    with pytest.raises(ValueError, match=r"must not change.*series 'b' of y, step 1 .*'size'"):
        shop_forecaster().fit(shops().assign(size=np.arange(120)))


def test_a_backtest_never_trains_on_one_series_past_the_cutoff_of_another():
    frame = shops()[["shop", "day", "sales"]]
    frame = frame[(frame.shop == "b") | (frame.day < DAYS[55])]
    changed = frame.assign(sales=frame.sales.where(frame.day < DAYS[45], 0))
    before, after = (quick(id_column="shop").backtest(y, 15, stride=20) for y in (frame, changed))
    assert (before.series, before.cutoffs) == (["b", "a"], [DAYS[44]] * 2)
    np.testing.assert_array_equal(before.forecasts["forecaster"], after.forecasts["forecaster"])


def test_the_plot_shows_the_chosen_target(fitted):
    history = pd.DataFrame({"a": Y, "b": OTHER}, pd.period_range("2000-01", periods=60, freq="M"))
    past, forecast = fitted.plot(history, target="b", ax=Figure().subplots()).lines
    np.testing.assert_array_equal(past.get_ydata(), OTHER[-fitted.window_ :])
    np.testing.assert_array_equal(forecast.get_ydata(), fitted.predict(history)["b"])
    assert pd.Timestamp(forecast.get_xdata()[0]) == datetime.datetime(2005, 1, 1)


@pytest.mark.parametrize(
    "index",
    [
        DAYS.tz_localize(dateutil.tz.tzutc()),
        DAYS.tz_localize(datetime.timezone(datetime.timedelta(hours=2), "CEST")),
        pd.bdate_range("2024-01-01", periods=66, freq="C", holidays=["2024-03-26"]),
        pd.bdate_range("2024-01-01", periods=66, freq="C", weekmask="Sun Mon Tue Wed Thu"),
    ],
    ids=["dateutil", "named offset", "holiday", "week"],
)
def test_custom_zones_and_working_days_carry_into_a_saved_forecast(index, tmp_path):
    lf.save(quick().fit(pd.Series(Y, index[:60])), tmp_path / "model")
    times = lf.load(tmp_path / "model").predict().index
    assert len(times) > 1 and (times == index[60:][: len(times)]).all()


def test_a_zone_without_a_name_is_refused():
    with pytest.raises(ValueError, match="named zone"):
        calendars._zone_name(dateutil.tz.tzstr("CET-1CEST"))


def test_shuffled_rows_without_times_are_refused_in_a_long_frame():
    frame = shops()[["shop", "sales"]]
    interleaved = frame.iloc[np.arange(120).reshape(2, 60).T.ravel()]
    forecaster = quick(id_column="shop").fit(interleaved)
    pd.testing.assert_frame_equal(forecaster.predict(), forecaster.predict(frame))
    with pytest.raises(ValueError, match="out of order"):
        forecaster.predict(frame.sample(frac=1, random_state=0))


def test_a_categorical_of_numbers_is_categories():
    codes = np.arange(66) % 3 * 10
    numbered = pd.DataFrame({"y": Y, "kind": pd.Categorical(codes[:60])})
    named = numbered.assign(kind=[f"k{code}" for code in codes[:60]])
    first, second = (quick(future_columns="kind").fit(frame) for frame in (numbered, named))
    ahead = codes[60:][: first.horizon]
    expected = second.predict(future=pd.DataFrame({"kind": [f"k{code}" for code in ahead]}))
    pd.testing.assert_frame_equal(first.predict(future=ahead * 1.0), expected)
    with pytest.warns(UserWarning, match="category 1 at future, step 0"):
        first.predict(future=ahead + 1)


def test_a_transposed_history_is_refused(fitted):
    with pytest.raises(ValueError, match="1 steps of 60 columns"):
        fitted.predict(Y[None])
    table = np.column_stack([Y, OTHER])
    with pytest.raises(ValueError, match="60 series of 2 steps"):
        quick().fit(table).predict(table.tolist())


def test_an_id_must_be_one_column():
    with pytest.raises(TypeError, match="id_column must name one column"):
        quick(id_column=["shop", "size"]).fit(shops())


def test_keys_named_in_the_index_and_blank_rows_give_the_plain_forecast():
    frame = shops()[["shop", "day", "sales"]]
    forecaster = quick(id_column="shop", time_column="day").fit(frame)
    expected = forecaster.predict()
    pd.testing.assert_frame_equal(forecaster.predict(frame.reindex(range(123))), expected)
    indexed = forecaster.predict(frame.set_index(["shop", "day"]))
    pd.testing.assert_frame_equal(indexed.reset_index(), expected)
    assert list(forecaster.predict_quantiles()) == [0.05, 0.5, 0.95]
