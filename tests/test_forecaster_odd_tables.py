"""Tables that have been through other tools, and panels whose series start late."""

import numpy as np
import pandas as pd
import pytest

import lstmfast as lf
from lstmfast.estimators import LSTMForecaster

DAYS = pd.date_range("2024-01-01", periods=60)
SALES = 20 + np.random.default_rng(0).normal(size=(60, 2))


def test_the_row_numbers_that_pandas_gives_to_arrow_are_no_target():
    arrow = pytest.importorskip("pyarrow")
    rows = pd.concat(pd.DataFrame({"shop": k, "day": DAYS, "sales": SALES[:, k]}) for k in (0, 1))
    table = arrow.Table.from_pandas(rows)
    assert "__index_level_0__" in table.column_names
    forecast = LSTMForecaster(id_column="shop").fit(table).predict()
    assert forecast.column_names == ["shop", "day", "sales"]


@pytest.mark.parametrize("kind", [int, str])
def test_years_across_the_columns_stay_years(kind):
    table = pd.DataFrame(SALES.T, ["north", "south"], map(kind, range(1960, 2020)))
    assert list(LSTMForecaster(2).fit(table).predict()) == [kind(2020), kind(2021)]


@pytest.mark.parametrize("options", [{}, {"network_weight": 0.5}])
def test_a_backtest_scores_a_column_from_when_it_starts(options):
    table = pd.DataFrame(SALES, DAYS, ["old", "new"], copy=True)
    table.loc[: DAYS[52], "new"] = np.nan
    result = LSTMForecaster(**options).backtest(table, test_size=12)
    assert (~np.isnan(result.actual)).sum(axis=(0, 1)).tolist() == [12, 6]
    assert result.scores["forecaster"]["mae"] < 2


@pytest.mark.parametrize(
    "freq",
    [pd.offsets.MonthBegin(), pd.Timedelta(hours=6), pd.offsets.CDay(holidays=["2024-03-26"])],
)
def test_a_forecaster_with_an_offset_for_freq_is_saved(freq, tmp_path):
    y = pd.Series(SALES[:, 0], pd.date_range("2024-01-01", periods=60, freq=freq).to_numpy())
    forecaster = LSTMForecaster(3, freq=freq).fit(y)
    lf.save(forecaster, tmp_path / "forecaster")
    opened = lf.load(tmp_path / "forecaster")
    pd.testing.assert_series_equal(opened.predict(y), forecaster.predict())
