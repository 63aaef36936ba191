"""What the forecaster learns, and what it must never look at."""

import os
import pickle
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import lstmfast as lf
from lstmfast.estimators import LSTMForecaster
from lstmfast.estimators.forecasting.objective import LOSSES, Objective
from lstmfast.estimators.forecasting.seasons import find_season
from lstmfast.estimators.forecasting.windows import Shape, fill, hold_out

ROOT = Path(__file__).parents[1]


def quick(horizon=6, **options):
    settings = {"epochs": 2, "steps_per_epoch": 5, "hidden_size": 8, "random_state": 0}
    return LSTMForecaster(horizon, **settings | options)


def seasonal(steps, season=12, noise=0.1, slope=0.0, seed=0):
    t = np.arange(steps)
    errors = noise * np.random.default_rng(seed).standard_normal(steps)
    return 10 + slope * t + np.sin(2 * np.pi * t / season) + errors


def error_ratio(result, baseline="seasonal naive"):
    return result.scores["forecaster"]["mae"] / result.scores[baseline]["mae"]


@pytest.fixture(scope="module")
def fitted():
    return quick(network_weight=0.5, quantiles=[0.1, 0.9]).fit(seasonal(150))


@pytest.mark.parametrize(
    ("y", "limit"), [(seasonal(400, slope=0.05), 0.5), (seasonal(600, 24, noise=0.8), 0.9)]
)
def test_defaults_beat_the_seasonal_naive_forecast(y, limit):
    assert error_ratio(LSTMForecaster(12, random_state=0).backtest(y)) < limit


def test_the_network_takes_over_where_no_linear_forecast_works():
    y = [0.3]
    for _ in range(800):
        y.append(3.9 * y[-1] * (1 - y[-1]))
    result = LSTMForecaster(1, window=18, epochs=8, random_state=0).backtest(y)
    linear = quick(1, window=18, network_weight=0).backtest(y)
    assert result.forecaster.network_weight_ >= 0.9
    assert result.scores["forecaster"]["mae"] < 0.5 * linear.scores["forecaster"]["mae"]


@pytest.mark.parametrize("options", [{}, {"quantiles": [0.05, 0.95]}, {"strategy": "recursive"}])
def test_intervals_cover_their_share_of_stationary_data(options):
    y = lfilter([1], [1, -0.6], np.random.default_rng(1).standard_normal(8000))
    result = LSTMForecaster(4, epochs=6, random_state=0, **options).backtest(y, 6000, stride=2)
    assert 0.87 <= result.coverage <= 0.93


def test_learnt_quantiles_follow_the_noise():
    rng = np.random.default_rng(0)
    wild = rng.random(1500) < 0.5
    y = np.column_stack([rng.standard_normal(1500) * np.where(wild, 3, 0.5), wild])
    forecaster = LSTMForecaster(
        2, window=18, quantiles=[0.05, 0.95], future_columns=1, epochs=6, random_state=0
    )
    lower, upper = forecaster.fit(y).predict_interval(future=[0, 1])
    assert (upper - lower)[1, 0] > 3 * (upper - lower)[0, 0]


def test_quantiles_never_cross(fitted):
    for seed in range(5):
        history = np.random.default_rng(seed).standard_cauchy(60)
        found = fitted.predict_quantiles(history, [0.9, 0.1, 0.11, 0.09, 0.5, 0.89, 0.999])
        assert list(found) == sorted(found)
        assert (np.diff(list(found.values()), axis=0) >= 0).all()


@pytest.mark.parametrize(("gain", "shift"), [(1e-9, 0), (1e12, 3e12), (1, -1e7)])
def test_a_forecast_scales_and_shifts_with_its_own_history(fitted, gain, shift):
    history = seasonal(70, seed=1)
    history[[50, 69]] = np.nan
    for method in (fitted.predict, fitted.predict_interval):
        moved = (np.array(method(gain * history + shift)) - shift) / gain
        np.testing.assert_allclose(moved, method(history), rtol=1e-5)


@pytest.mark.parametrize("retrain_every", [None, 2])
@pytest.mark.filterwarnings("ignore:.*so far from the other values")
def test_nothing_after_a_cutoff_changes_its_forecast(retrain_every):
    y = np.column_stack([seasonal(120, seed=seed) for seed in range(3)])
    y[98:100] = np.nan
    forecaster = quick(past_columns=2, joint=True, network_weight=0.5)
    before = forecaster.backtest(y, 20, stride=4, retrain_every=retrain_every)
    for row, cutoff in [(0, 100), (2, 108)]:
        changed = y.copy()
        changed[cutoff:] = 1000 - 7 * changed[cutoff:]
        after = forecaster.backtest(changed, 20, stride=4, retrain_every=retrain_every)
        assert after.cutoffs[row] == cutoff - 1
        pairs = zip(
            *([r.lower, r.upper, *r.forecasts.values()] for r in (before, after)), strict=True
        )
        for old, new in pairs:
            np.testing.assert_array_equal(old[: row + 1], new[: row + 1])
        assert (before.lower[row + 1] != after.lower[row + 1]).all()


def test_a_backtest_equals_fitting_and_predicting_by_hand():
    y = seasonal(120)
    template = quick(14, season=12, network_weight=0.5)
    result, by_hand = template.backtest(y, 20, stride=3), clone(template).fit(y[:100])
    assert result.cutoffs == [99, 102, 105]
    for row, end in enumerate([100, 103, 106]):
        found = {name: values[row, :, 0] for name, values in result.forecasts.items()}
        np.testing.assert_allclose(found["forecaster"], by_hand.predict(y[:end]), rtol=1e-6)
        assert (found["naive"] == y[end - 1]).all()
        assert (found["seasonal naive"] == np.resize(y[end - 12 : end], 14)).all()
        assert (result.actual[row, :, 0] == y[end : end + 14]).all()
    mae = np.abs(result.actual - result.forecasts["naive"]).mean()
    assert result.scores["naive"]["mae"] == pytest.approx(mae)
    assert f"{mae:.4g}" in str(result)
    with pytest.raises(NotFittedError):
        template.predict()


def test_held_out_windows_share_no_target_with_the_others():
    earlier, later = hold_out([np.arange(100), np.arange(1000, 1050)], 0.2, 5)
    assert len(later) == 30
    assert np.abs(earlier[:, None] - later).min() == 5


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("role", ["past_columns", "future_columns", "joint"])
def test_both_parts_use_another_column(role, weight):
    cause = np.random.default_rng(0).standard_normal(900)
    y = np.column_stack([np.roll(cause, 0 if role == "future_columns" else 2), cause])
    options = {role: True if role == "joint" else 1, "network_weight": weight, "refit": False}
    result = LSTMForecaster(2, window=24, epochs=5, random_state=0, **options).backtest(y)
    assert np.abs(result.forecasts["forecaster"] - result.actual)[..., 0].mean() < 0.3


def test_a_static_column_tells_series_apart():
    rng = np.random.default_rng(0)

    def walk(drift):
        return np.column_stack([rng.normal(drift, 1, 10).cumsum(), np.full(10, drift)])

    forecaster = quick(1, window=4, static_columns=1, network_weight=0)
    forecaster.fit([walk(drift) for drift in [-1, 1] * 100])
    falls, rises = (forecaster.predict(np.c_[[0, 2, -2, 0], [drift] * 4]) for drift in (-1, 1))
    assert rises - falls > 1


def test_a_recursive_forecast_feeds_on_its_own_steps():
    y = seasonal(150)
    forecaster = quick(strategy="recursive", network_weight=0.5).fit(y)
    first = forecaster.predict()
    np.testing.assert_allclose(forecaster.predict(np.append(y, first[:2]))[:4], first[2:], 1e-6)


def test_missing_values_cost_little():
    y = seasonal(500, slope=0.02)
    holed = np.where(np.random.default_rng(1).random(500) < 0.15, np.nan, y)
    holed[:20] = holed[200:230] = np.nan
    whole, partial = (quick().backtest(values).scores["forecaster"] for values in (y, holed))
    assert partial["mae"] < 1.3 * whole["mae"]


def test_holes_are_filled_from_trend_and_season():
    y = seasonal(48, noise=0, slope=0.3)
    holed = y.copy()
    holed[:14] = holed[30:33] = holed[-2:] = np.nan
    np.testing.assert_allclose(fill(holed[None, :, None], 12).ravel(), y)


def test_a_history_may_be_shorter_than_the_window():
    y = seasonal(306, slope=0.05)
    forecaster = quick().fit(y[:300])
    assert forecaster.window_ > 26
    assert np.abs(forecaster.predict(y[274:300]) - y[300:]).mean() < 0.2
    np.testing.assert_allclose(forecaster.predict([3.0]), 3)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("level", [0, 0.1, -7e9])
def test_a_constant_series_stays_constant(level, loss):
    forecaster = quick(loss=loss).fit(np.full(40, level))
    np.testing.assert_allclose([forecaster.predict(), *forecaster.predict_interval()], level)


def test_rare_spikes_give_a_forecast_within_their_range():
    y = np.zeros(400)
    y[[90, 200, 201, 390]] = 1e-20, 50, 20, 40
    assert np.abs(quick().fit(y).predict()).max() < 50


def test_the_shortest_series_is_what_the_error_says():
    with pytest.raises(ValueError, match=r"at least 10 values.*longest has 9"):
        quick().fit(seasonal(9))
    assert np.isfinite(quick().fit(seasonal(10)).predict_interval()).all()
    assert len(quick().fit([seasonal(60), [1.0, 2.0]]).predict()) == 2


@pytest.mark.parametrize("season", [2, 4, 7, 12, 52, 168])
def test_the_season_is_found_under_a_trend(season):
    t = np.arange(12 * season + 40)
    y = seasonal(len(t), season, slope=0.3) + np.cos(2 * np.pi * t / season)
    assert abs(find_season([y[:, None]]) - season) <= season // 50


@pytest.mark.parametrize("seed", range(4))
def test_chance_dips_in_autocorrelated_noise_are_no_season(seed):
    y = lfilter([1], [1, -0.7], np.random.default_rng(seed).standard_normal(1500))
    assert find_season([y[:, None]]) == 1


def test_noise_and_lines_have_no_season():
    noise = np.random.default_rng(0).standard_normal((500, 1))
    assert [find_season([y]) for y in (noise, noise.cumsum(0), np.c_[:500] * 0.1)] == [1, 1, 1]


@pytest.mark.parametrize("loss", LOSSES)
def test_the_loss_has_the_gradient_of_finite_differences(loss):
    rng = np.random.default_rng(0)
    objective = Objective(loss, [0.2], Shape(4, 3, 3, 1, 2, 1, 0, 0, 0))
    outputs, direction = rng.standard_normal((2, 5, 4, 4))
    goals = rng.random((5, 1, 3, 1, 3))
    above, below = (objective(outputs + step * direction, goals)[0] for step in (1e-6, -1e-6))
    slope = (objective(outputs, goals)[1] * direction).sum()
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "gru", "num_layers": 2, "dropout": 0.2, "bidirectional": True},
        {"early_stopping": True, "schedule": "plateau", "dtype": "float64"},
        {"patch_size": 100, "window": 500, "season": 700},
    ],
)
def test_the_seed_fixes_the_forecast(options):
    first, again, other = (
        quick(network_weight=1, random_state=seed, **options).fit(seasonal(100)).predict()
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).all()


def test_a_pickled_or_saved_forecaster_serves_the_same(fitted, tmp_path):
    lf.save(fitted, tmp_path / "model")
    for copy in (pickle.loads(pickle.dumps(fitted)), lf.load(tmp_path / "model")):
        assert copy.get_params() == fitted.get_params()
        for history in (None, seasonal(30)):
            np.testing.assert_array_equal(
                copy.predict_interval(history), fitted.predict_interval(history)
            )


def test_windows_are_never_all_in_memory():
    y = seasonal(200_000)
    tracemalloc.start()
    quick(window=200).fit(y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * y.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon must be at least 1"),
        ({"window": 1}, "window must be at least 2"),
        ({"freq": 0}, "freq must be at least 1"),
        ({"loss": "mape"}, "loss must be one of"),
        ({"quantiles": [5, 95]}, "quantiles must be numbers between 0 and 1"),
        ({"network_weight": 2}, "network_weight must be"),
        ({"strategy": "recursive", "past_columns": 1}, "past_columns end at the cutoff"),
        ({"past_columns": 0, "future_columns": 0}, "column 0 .* named twice"),
        ({"past_columns": 0}, "must have a target"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(seasonal(50))


def test_the_example_prints_a_backtest_and_draws_a_forecast(tmp_path, monkeypatch, capsys):
    rows = [f"{2000 + t // 12}-{t % 12 + 1:02},{y}" for t, y in enumerate(seasonal(120))]
    (tmp_path / "sales.csv").write_text("\n".join(["month,sales", *rows]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["forecast.py", "sales.csv", "--quick", "--plot", "out.png"])
    runpy.run_path(str(ROOT / "examples/forecast.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "seasonal naive" in printed and "2010-12-01" in printed
    assert (tmp_path / "out.png").stat().st_size > 10_000


@pytest.mark.parametrize("task", ["airline", "sunspots", "melbourne"])
def test_defaults_hold_their_own_on_public_series(task, monkeypatch):
    if "LSTMFAST_DATA" not in os.environ:
        pytest.skip("LSTMFAST_DATA does not name the folder that holds data/")
    monkeypatch.syspath_prepend(ROOT)
    from bench.forecasts import run

    scores = run(task, Path(os.environ["LSTMFAST_DATA"], "data"), seed=0, validate=True)
    assert scores["MAE"] < scores["MAE of the value 12 steps earlier"]
    assert scores["MAE"] < 1.05 * scores["MAE of least squares on 36 lags"]


def test_a_wild_value_is_named():
    y = seasonal(60)
    y[7], y[20] = np.nan, -9999
    with pytest.warns(UserWarning, match="-9999 at y, step 20.*set it to NaN"):
        quick().fit(y)
