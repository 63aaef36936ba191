"""Series that look wild and are not, or the reverse. A warning that is not expected is an error."""

import numpy as np
import pytest

from lstmfast.estimators import LSTMForecaster

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noise(steps, seed=0):
    return np.random.default_rng(seed).normal(size=steps)


@pytest.mark.parametrize(
    "later", [[0] * 8, [0, 0, 0, np.nan, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0, 0], [250] * 8]
)
def test_a_level_that_lasts_is_followed_though_its_values_are_equal(later):
    forecast = LSTMForecaster(3).fit(np.r_[100 + 2 * noise(80), later]).predict()
    assert (abs(forecast - later[0]) < abs(forecast - 100) / 2).all()


@pytest.mark.parametrize("code", [-9999, -1, 999, 1e20])
def test_a_code_that_lasts_is_no_level(code):
    with pytest.warns(UserWarning, match="count as missing"):
        forecaster = LSTMForecaster(3).fit(np.r_[100 + 2 * noise(80), [code] * 5])
    np.testing.assert_allclose(forecaster.predict(), 100, atol=2)


@pytest.mark.parametrize(("place", "value"), [(40, 9999), (0, 9999), (-1, -9999), (40, 30)])
def test_a_wild_value_in_a_constant_is_skipped(place, value):
    y = np.full(60, 3.0)
    y[place] = value
    with pytest.warns(UserWarning, match=f"{value} at y"):
        np.testing.assert_allclose(LSTMForecaster(3).fit(y).predict(), 3)


@pytest.mark.parametrize("y", [[3] * 30 + [4], [0] * 30 + [500] + [0] * 9])
def test_a_new_price_and_a_lone_sale_count(y):
    assert (LSTMForecaster(3).fit(y).predict() > min(y)).all()


def test_the_same_payment_in_each_cycle_is_forecast():
    y = 10 + noise(130)
    y[3::30] = 110
    forecast = LSTMForecaster(30).fit(y).predict()
    assert forecast.argmax() == 153 - 130
    assert forecast.max() > 80


def test_a_code_in_each_cycle_is_skipped():
    y = 10 + noise(130)
    y[3::7] = -9999
    with pytest.warns(UserWarning, match="-9999"):
        np.testing.assert_allclose(LSTMForecaster(7).fit(y).predict(), 10, atol=1)


def test_two_yearly_peaks_show_their_season():
    panel = [10 + noise(130, seed) for seed in range(7)]
    for seed, y in enumerate(panel):
        y[50::52] += 50 + 3 * noise(2, seed)
    forecaster = LSTMForecaster(52).fit(panel)
    assert forecaster.seasons_ == (52,)
    assert {int(forecast.argmax()) for forecast in forecaster.predict()} == {154 - 130}


def test_a_season_is_found_on_a_high_level():
    y = 1e12 + np.sin(np.arange(120) * np.pi / 6) + 0.2 * noise(120)
    assert LSTMForecaster().fit(y).seasons_ == (12,)
