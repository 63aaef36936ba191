"""The reader of tables, on times and layouts as people have them."""

import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

from lstmfast.estimators.saving import _decode, _encode
from lstmfast.estimators.tables import Reading, Roles, Series, encode_static, read, write

V = 100.0 + np.arange(60)
MONTHS = pd.date_range("2016-05-01", periods=63, freq="MS")
DAYS = pd.date_range("2024-05-01", periods=63)
MONDAYS = pd.date_range("2020-06-01", periods=63, freq="W-MON")
QUARTERS = pd.period_range("2000Q1", periods=63, freq="Q")
SECONDS = pd.timedelta_range(0, periods=63, freq="10s")
OFFSETS = pd.offsets


def series_of(table, **options):
    return read("y", table, Reading(None, None, None)._replace(**options))[0]


def carried_on(table, **options):
    """The last value for three more steps, by way of what a model file holds."""
    series, form = read("y", table, Reading(None, None, None)._replace(**options))
    saved, form = _decode(_encode(([tuple(one.tail(1)) for one in series], form)))
    tails = [Series(*tail) for tail in saved]
    return write(
        [np.tile(np.hstack([*one.columns.values()]), (3, 1)) for one in tails], tails, form
    )


WRITTEN = [
    *((MONTHS, MONTHS.strftime(f)) for f in ["%b %Y", "%B %Y", "%b-%y", "%m/%Y", "%YM%m", "%Y%m"]),
    *((DAYS, DAYS.strftime(f)) for f in ["%d %B %Y", "%d-%b-%y", "%d/%m/%y", "%m/%d/%Y %I:%M %p"]),
    (MONTHS, MONTHS.strftime("%Y%m").astype(int)),
    (DAYS, DAYS.strftime("%Y%m%d").astype(int)),
    (DAYS, pd.CategoricalIndex(DAYS.astype(str))),
    *((QUARTERS, QUARTERS.strftime(f)) for f in ["%YQ%q", "%Y-Q%q", "Q%q %Y"]),
    *((MONDAYS, MONDAYS.strftime(f)) for f in ["%G-W%V", "%GW%V", "%G-W%V-%u"]),
    (MONDAYS, MONDAYS.strftime("%G%V").astype(int)),
    (SECONDS, SECONDS),
    (SECONDS, SECONDS.astype(str)),
    (SECONDS, (DAYS[0] + SECONDS).strftime("%H:%M:%S")),
    (np.arange(63) / 10, np.arange(63) / 10),
]


@pytest.mark.parametrize(("times", "written"), WRITTEN, ids=[str(w[0]) for _, w in WRITTEN])
def test_times_are_read_as_people_write_them(times, written):
    forecast = carried_on(pd.Series(V, written[:60]).rename_axis("when").iloc[::-1])
    assert list(forecast.index) == list(times[60:]) and (forecast == V[-1]).all()
    frame = carried_on(pd.DataFrame({"y": V, "time": written[:60]}))
    assert list(frame.columns) == ["time", "y"] and list(frame["time"]) == list(times[60:])


def test_rounded_seconds_keep_their_step_across_a_gap():
    seconds = np.arange(603) / 256
    holed = pd.Series(1.0, np.delete(seconds[:600].round(4), [7, 8]))
    with pytest.raises(ValueError, match=r"no row for 0.027"):
        series_of(holed)
    assert np.isnan(series_of(holed, freq="infer")[0].columns[0]).nonzero()[0].tolist() == [7, 8]
    np.testing.assert_allclose(carried_on(holed, freq="infer").index, seconds[600:], atol=1e-4)


def opening_hours(days):
    halves = pd.date_range("2024-03-18", periods=48 * days, freq="30min", tz="Europe/Paris")
    return halves[(halves.hour >= 8) & (halves.hour < 18) & (halves.day_of_week < 6)]


CALENDARS = {
    "skipped midnight": pd.Series(
        0, pd.date_range(end="2024-05-28", periods=24 * 70, freq="h", tz="Africa/Cairo")
    ).resample("D").sum().index,
    "month ends with a holiday": pd.date_range(
        "2020-01-01", periods=52, freq=OFFSETS.CustomBusinessMonthEnd(holidays=["2024-03-29"])
    ),
    "hours with a holiday": pd.date_range(
        "2020-01-01", periods=58, freq=OFFSETS.CustomBusinessHour(holidays=["2020-01-10"])
    ),
    "hours from 8 to 18": pd.date_range(
        "2020-01-01", periods=62, freq=OFFSETS.BusinessHour(start="08:00", end="18:00")
    ),
    "a week of opening hours": opening_hours(9)[:-18],
    "weeks of opening hours": opening_hours(29)[:-18],
    "closed on Sundays": DAYS[DAYS.day_of_week < 6],
}  # fmt: skip


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_carries_into_the_forecast(name):
    index = CALENDARS[name]
    assert list(carried_on(pd.Series(1.0, index[:-3])).index) == list(index[-3:])


@pytest.mark.parametrize("steps", [37, 38, 39, 40])
def test_a_history_may_end_on_the_day_without_a_midnight(steps):
    index = CALENDARS["skipped midnight"]
    assert index[38].hour == 1
    assert list(carried_on(pd.Series(1.0, index[:steps])).index) == list(index[steps : steps + 3])


def test_a_holiday_among_opening_hours_is_named_or_missing():
    hours = opening_hours(40)
    y = pd.Series(1.0, hours[hours.day_of_year != 92])
    with pytest.raises(ValueError, match=r"no row for 2024-04-01 08:00.*freq='infer'"):
        series_of(y)
    assert np.isnan(series_of(y, freq="infer")[0].columns[0]).sum() == 20


@pytest.mark.parametrize(
    ("index", "seasons"),
    [
        *(
            (pd.date_range("2020", periods=30, freq=freq), seasons)
            for freq, seasons in {
                "min": (60, 1440), "30min": (48, 336), "h": (24, 168), "bh": (8, 40),
                "D": (7, 365), "B": (5, 261), "W": (52,), "2W": (26,), "SME": (24,), "MS": (12,),
                "BME": (12,), "QE": (4,), "YS": (1,),
            }.items()
        ),
        (QUARTERS, (4,)),
        (MONTHS.to_period(), (12,)),
        (DAYS.to_period(), (7, 365)),
        (opening_hours(29), (20, 120)),
        (pd.RangeIndex(9), ()),
    ],
)  # fmt: skip
def test_the_calendar_tells_the_seasons(index, seasons):
    assert series_of(pd.Series(1.0, index))[0].seasons() == seasons


def test_days_without_a_row_are_missing_or_zero():
    sold = np.random.default_rng(0).poisson(0.3, (2, 63)).astype(float)
    sold[:, 0], sold[0, -1], sold[1, -9:] = 1, 1, 0
    rows = pd.DataFrame(
        {"id": np.repeat(["a", "b"], 63), "day": np.tile(DAYS, 2), "y": sold.ravel(), "price": 2}
    ).query("y > 0")
    with pytest.raises(ValueError, match=r"freq='D' if .* missing.*fill_value=0 if they are zero"):
        series_of(rows, id_column="id")
    found = series_of(rows, id_column="id", fill_value=0, covariates=("price",))
    np.testing.assert_array_equal([one.columns["y"] for one in found], sold)
    np.testing.assert_array_equal(np.isnan([one.columns["price"] for one in found]), sold == 0)


def test_series_may_have_their_own_days_of_the_week_and_their_own_ends():
    times = MONDAYS[:9].append(MONDAYS[:5] + pd.Timedelta(days=2))
    rows = pd.DataFrame({"id": ["a"] * 9 + ["b"] * 5, "day": times, "y": 1.0})
    forecast = carried_on(rows, id_column="id", freq="7D")
    assert list(forecast.day) == [*MONDAYS[9:12], *(MONDAYS[5:8] + pd.Timedelta(days=2))]


def test_a_mistyped_year_is_refused_without_filling_the_gap():
    times = pd.date_range("2024", periods=9, freq="s").insert(9, pd.Timestamp("2204"))
    with pytest.raises(ValueError, match=r"nearly all gaps.*2204"):
        series_of(pd.Series(1.0, times), freq="s")


@pytest.mark.parametrize("library", [pd, pl])
def test_a_year_column_tells_the_time(library):
    years = carried_on(library.DataFrame({"Year": np.arange(2024, 1964, -1), "y": V[::-1]}))
    assert list(years["Year"]) == [2025, 2026, 2027] and list(years["y"]) == [V[-1]] * 3
    for month in (MONTHS.month, MONTHS.strftime("%b")):
        parts = {"year": list(MONTHS.year[:60]), "month": list(month[:60]), "y": V}
        assert list(carried_on(library.DataFrame(parts))["date"]) == list(MONTHS[60:])


def test_a_column_named_like_a_time_may_be_a_value():
    frame = pd.DataFrame({"time": np.sin(V), "month": np.arange(60) % 12, "year": V})
    assert list(series_of(frame, covariates=("year",))[0].columns) == list(frame)


def test_dates_may_be_across_the_columns():
    wide = pd.DataFrame(np.outer([1, 2], V), ["a", "b"], MONTHS[:60])
    expected = pd.DataFrame(np.outer([1, 2], [V[-1]] * 3), ["a", "b"], MONTHS[60:])
    pd.testing.assert_frame_equal(carried_on(wide), expected, check_freq=False)
    text = wide.set_axis(MONTHS[:60].strftime("%b %Y"), axis=1).reset_index(names="product")
    found = carried_on(pl.DataFrame(text.to_dict("list")))
    assert found.columns == ["product", *MONTHS[60:].astype(str)]
    assert found.rows() == [("a", *[V[-1]] * 3), ("b", *[2 * V[-1]] * 3)]
    years = wide.set_axis(range(1960, 2020), axis=1)
    assert list(carried_on(years)) == [2020, 2021, 2022]
    with pytest.raises(ValueError, match="may be years or the names of series"):
        series_of(years.reset_index(drop=True))


def test_remarks_are_left_out_and_amounts_as_text_are_not():
    frame = pd.DataFrame({"day": DAYS[:60], "y": V, "notes": [None] * 59 + ["late"], "x": np.nan})
    with pytest.warns(UserWarning, match=r"\['notes', 'x'\] of y .* left out"):
        assert list(carried_on(frame)) == ["day", "y"]
    series = series_of(frame[["day", "y"]].assign(cost="1,234"))
    with pytest.raises(ValueError, match=r"'cost', got '1,234'.*thousands="):
        Roles.learn(series, None, [None] * 3, False)


def test_a_file_read_with_the_wrong_separator_is_named():
    text = pd.Series(V, DAYS[:60]).to_csv(sep=";")
    for index_col in (0, None):
        with pytest.raises(ValueError, match="sep=';'"):
            series_of(pd.read_csv(io.StringIO(text), index_col=index_col))


def test_arrow_types_equal_numpys():
    pa = pytest.importorskip("pyarrow")
    days = pd.date_range("2024-02-01", periods=63, tz="Europe/Paris")
    frame = pd.DataFrame({"t": days[:60], "y": V})
    backed = frame.convert_dtypes(dtype_backend="pyarrow")
    assert list(carried_on(backed).t) == list(carried_on(backed.set_index("t")).index)
    assert (
        list(carried_on(backed).t) == carried_on(pa.table(frame))["t"].to_pylist() == [*days[60:]]
    )
    text = pd.DataFrame({"t": DAYS[:60].strftime("%d %b %Y"), "y": V})
    assert list(carried_on(text.convert_dtypes(dtype_backend="pyarrow")).t) == list(DAYS[60:])
    coded = frame.assign(zip=pd.Categorical(["10", "20", None] * 20))
    for table in (pa.table(coded), pl.from_pandas(coded)):
        roles = Roles.learn(series_of(table, covariates=("zip",)), None, ["zip", None, None], False)
        assert roles.past == {"zip": ["10", "20"]}


def test_polars_types_are_read_without_warnings():
    frame = pl.DataFrame(
        {f"s{k}": V for k in range(130)} | {"t": SECONDS[:60].as_unit("ms").to_numpy()}
    )
    with warnings.catch_warnings(action="error"):
        forecast = carried_on(frame.with_columns(pl.col("s0").cast(pl.Float32)))
    assert forecast["t"].to_list() == list(SECONDS[60:]) and forecast.shape == (3, 131)


def test_a_static_column_is_one_row_for_each_series():
    rows = pd.DataFrame({"id": [1, 1, 2, 2], "y": 1.0, "kind": [None, "b", "a", "a"]})
    series = series_of(rows, id_column="id")
    roles = Roles.learn(series, None, [None, None, "kind"], False)
    assert [encode_static(one, roles.static).tolist() for one in series] == [[0, 1], [1, 0]]
