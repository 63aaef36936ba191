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


def test_a_few_sales_at_once_are_no_wild_value():
    y = np.r_[np.tile([0, 0, 1, 0, 0], 10), 4, 0, 0]
    kept = LSTMForecaster(keep_outliers=True).fit(y).predict()
    np.testing.assert_array_equal(LSTMForecaster().fit(y).predict(), kept)


@pytest.mark.parametrize(("step", "column", "code"), [(50, 1, -9999), (30, 0, 9999)])
def test_a_code_in_a_covariate_or_on_a_rare_day_is_skipped(step, column, code):
    price, offer = 10 + noise(107, 1), np.isin(np.arange(107), [30, 50, 70, 103])
    table = np.column_stack([50 - 3 * price + 8 * offer + noise(107) / 2, price, offer])
    table[step, column] = code
    forecaster = LSTMForecaster(7, future_columns=[1, 2], fine_tune=False)
    with pytest.warns(UserWarning, match=f"{code} at y, step {step}, column {column}"):
        forecaster.fit(table[:100])
    assert abs(forecaster.predict(future=table[100:, 1:])[:, 0] - table[100:, 0]).mean() < 1


def test_a_network_from_random_weights_does_not_learn_a_short_series_by_heart():
    t = np.arange(126)
    y = np.stack([10 + t / 10 + np.sin(t * np.pi / 6) + noise(126, k) / 5 for k in range(40)])
    forecaster = LSTMForecaster(6, hidden_size=16, random_state=0).fit(y[0, :120])
    lower, upper = forecaster.predict_interval(y[1:, :120, None])
    assert ((lower[..., 0] < y[1:, 120:]) & (y[1:, 120:] < upper[..., 0])).mean() > 0.75


def test_a_price_of_nines_is_no_code():
    price = np.tile([129.99, 124.99, 124.99], 20)
    price[[20, 41]] = 99.99
    table = np.column_stack([200 - price + noise(60), price])
    forecaster = LSTMForecaster(future_columns=1, fine_tune=False).fit(table)
    assert forecaster.predict(future=np.array([[99.99]])).item() == pytest.approx(100, abs=5)
