"""Series that leave their old range: shifts in level, and compound growth."""

import numpy as np
import pytest

from lstmfast.estimators import LSTMForecaster
from lstmfast.estimators.forecasting.regimes import is_compound, level_with_the_present

pytestmark = pytest.mark.filterwarnings("error")
TIME = np.arange(132)


def noise(deviation, shape=132):
    return np.random.default_rng(0).normal(0, deviation, shape)


def check_forecast(y, tolerance):
    """Of one series, or of a row for each."""
    histories, actual = np.split(np.atleast_2d(y), [-12], axis=1)
    forecaster = LSTMForecaster(12).fit(histories[0])
    assert np.abs(forecaster.predict(list(histories)) / actual - 1).mean() < tolerance
    lower, upper = forecaster.predict_interval(list(histories))
    assert ((lower < actual) & (actual < upper)).mean() >= 0.75


@pytest.mark.parametrize("steps", [3, 6, 10, 40])
@pytest.mark.parametrize(
    ("factor", "offset"), [(2, 0), (1000, 0), (0.001, 0), (1, 900), (1, -50), (1, -300)]
)
def test_a_clear_shift_is_the_new_level(factor, offset, steps):
    y = 100 + noise(2, (20, 132))
    y[:, 120 - steps :] = y[:, 120 - steps :] * factor + offset
    check_forecast(y, 0.05)


def test_a_season_grows_with_a_shift_that_multiplies():
    y = (100 + 10 * np.sin(TIME * np.pi / 6)) * np.exp(noise(0.01))
    y[112:] *= 5
    check_forecast(y, 0.02)


def test_bursts_standstills_and_seasons_are_no_shifts():
    rows = 100 + noise(2, (5, 132))
    rows[0, -6:] += 500 * 0.7 ** np.arange(6)
    rows[1, -6:] = 0
    rows[2] += 500 * (TIME % 12 > 7)
    rows[3] = rows[3].cumsum()
    rows[4, -2:] += 500
    np.testing.assert_array_equal(level_with_the_present(rows, (12,)), rows)


def test_the_first_value_of_a_new_level_is_not_wild():
    y = np.r_[100 + noise(2), 103_000, 98_000]
    assert LSTMForecaster().fit(y).predict() > 100


@pytest.mark.parametrize("rate", [1.1, 1.2])
def test_steep_growth_goes_on(rate):
    check_forecast(100 * rate**TIME * np.exp(noise(0.03)), 0.15)


def test_only_steady_growth_over_a_wide_range_is_compound():
    growth = 1.1**TIME
    holed = np.where(TIME % 5, growth, np.nan)
    rows = [growth, 1 / growth, holed, 1.01**TIME, 1.0 + TIME**2, np.ones(132), np.nan * growth]
    assert is_compound(np.array(rows)).tolist() == [True] * 3 + [False] * 4


def test_levels_in_the_place_of_the_history_are_refused():
    forecaster = LSTMForecaster(2).fit(noise(1))
    with pytest.raises(ValueError, match="pass them as quantiles="):
        forecaster.predict_quantiles([0.1, 0.5, 0.9])
    assert list(forecaster.predict_quantiles(np.array([0.1, 0.5, 0.9]))) == [0.05, 0.5, 0.95]
    assert list(forecaster.predict_quantiles([0.1, 0.5, 0.9], [0.2])) == [0.2]
