"""What the forecaster learns, and what it must never look at."""

import os
import pickle
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit

import lstmfast as lf
from lstmfast.estimators import LSTMForecaster
from lstmfast.estimators.forecasting import pretrained
from lstmfast.estimators.forecasting.distribution import LOSSES
from lstmfast.estimators.forecasting.holes import fill

ROOT = Path(__file__).parents[1]


def quick(horizon=6, **options):
    return LSTMForecaster(horizon, **{"fine_tune": False, "random_state": 0} | options)


def trained(horizon=6, **options):
    settings = {"fine_tune": True, "epochs": 1, "steps_per_epoch": 2, "batch_size": 2}
    return quick(horizon, **settings | options)


def seasonal(steps, season=12, noise=0.1, slope=0.0, seed=0):
    t = np.arange(steps)
    errors = noise * np.random.default_rng(seed).standard_normal(steps)
    return 10 + slope * t + np.sin(2 * np.pi * t / season) + errors


def error_ratio(result, baseline="seasonal naive"):
    return result.scores["forecaster"]["mae"] / result.scores[baseline]["mae"]


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(seasonal(150))


@pytest.mark.parametrize(
    ("y", "limit"), [(seasonal(400, slope=0.05), 0.5), (seasonal(600, 24, noise=0.8), 0.9)]
)
def test_defaults_beat_the_seasonal_naive_forecast(y, limit):
    assert error_ratio(LSTMForecaster(12, random_state=0).backtest(y)) < limit


def test_a_short_series_is_forecast_by_the_packaged_network_alone(fitted):
    assert (fitted.fine_tuned_, fitted.n_iter_, fitted.network_weight_) == (False, 0, 1)
    at_once = LSTMForecaster(6).fit(seasonal(150))
    assert at_once.n_iter_ == 0 and (at_once.predict() == fitted.predict()).all()
    assert pretrained.WEIGHTS.stat().st_size < 3e6


def test_changing_one_forecasters_network_leaves_the_others_alone(fitted):
    network = quick().fit(seasonal(150)).model_
    network.load_parameters({name: 0 * weight for name, weight in network.parameters().items()})
    assert (quick().fit(seasonal(150)).predict() == fitted.predict()).all()


def test_training_is_kept_where_it_gains_and_only_there():
    y = [0.3]
    for _ in range(600):
        y.append(3.9 * y[-1] * (1 - y[-1]))
    options = {"window": 24, "epochs": 2, "batch_size": 16, "network_weight": 1, "refit": False}
    chaos = LSTMForecaster(1, random_state=0, **options).backtest(y, 60)
    assert chaos.forecaster.fine_tuned_
    untrained = quick(1, window=24).backtest(y, 60)
    assert chaos.scores["forecaster"]["mae"] < 0.7 * untrained.scores["forecaster"]["mae"]

    walk = np.random.default_rng(0).standard_normal(200).cumsum()
    tried = LSTMForecaster(
        4, random_state=0, **options | {"steps_per_epoch": 3, "learning_rate": 1}
    ).fit(walk)
    assert (tried.n_iter_, tried.fine_tuned_) == (2, False)
    assert (tried.predict() == quick(4, window=24).fit(walk).predict()).all()


def test_each_series_of_a_panel_gets_its_own_share_of_coverage():
    shocks = np.random.default_rng(1).standard_normal((3, 150, 66))
    kinds = shocks[0], shocks[1].cumsum(axis=1), lfilter([1], [1, -0.6], shocks[2])
    y = 100 + np.concatenate(kinds)
    lower, upper = quick(network_weight=1).fit(y[:, :60].T).predict_interval()
    inside = (y[:, 60:] >= lower.T) & (y[:, 60:] <= upper.T)
    assert (abs(inside.reshape(3, -1).mean(axis=1) - 0.9) < 0.07).all()


def test_sparse_sales_add_up_and_are_never_negative():
    rng = np.random.default_rng(0)
    y = rng.poisson(rng.uniform(0.1, 0.8, 300), (60, 300)).astype(float)
    forecaster = quick(12, network_weight=1).fit(y[:48])
    forecast, (lower, upper) = forecaster.predict(), forecaster.predict_interval()
    assert forecast.sum() == pytest.approx(y[48:].sum(), rel=0.2)
    assert min(forecast.min(), lower.min()) >= 0
    assert ((lower <= y[48:]) & (y[48:] <= upper)).mean() > 0.87
    median = forecaster.predict_quantiles()[0.5]
    assert median.sum() < 0.6 * forecast.sum()
    assert (forecaster.set_params(loss="mae").predict() == median).all()


def test_only_a_negative_value_or_the_option_allows_negative_forecasts():
    falling = np.arange(60.0, 0, -1)
    assert quick(20).fit(falling).predict_interval()[0].min() == 0
    assert quick(20, allow_negative=True).fit(falling).predict_interval()[0].min() < 0
    # Even one that the window no longer holds.
    assert quick(20, window=40).fit(np.r_[-1, falling]).predict_interval()[0].min() < 0


def test_a_series_of_shares_is_forecast_better_with_its_logarithm():
    rng, t = np.random.default_rng(0), np.arange(264)
    moves = 0.03 * rng.standard_normal((12, 264)).cumsum(axis=1)
    y = np.exp(moves + 2 * np.sin(t * np.pi / 12) + rng.normal(0, 0.1, moves.shape))[..., None]
    forecaster = quick(24, season=24, network_weight=1).fit(y[:, :240])
    both = forecaster.predict()
    # A series that may turn negative is read only as it is.
    plain = forecaster.set_params(allow_negative=True).predict()
    assert abs(both / y[:, 240:] - 1).mean() < 0.9 * abs(plain / y[:, 240:] - 1).mean()


def test_the_horizon_may_change_after_a_fit():
    forecaster = quick(network_weight=0.5).fit(seasonal(150))
    first = forecaster.predict()
    longer = forecaster.set_params(horizon=30).predict()
    np.testing.assert_allclose(longer[:6], first, rtol=1e-6)
    assert np.abs(longer - seasonal(180, noise=0)[150:]).mean() < 0.2


def test_score_is_the_error_on_what_follows_and_serves_a_search():
    y = seasonal(130, slope=0.02)
    forecaster = quick().fit(y[:120])
    by_hand = np.r_[forecaster.predict(), forecaster.predict(y[:126])[:4]]
    assert forecaster.score(y[120:]) == pytest.approx(-np.abs(by_hand - y[120:]).mean())
    search = GridSearchCV(quick(), {"season": [5, 12]}, cv=TimeSeriesSplit(2, test_size=12))
    assert search.fit(y).best_params_ == {"season": 12}


def test_score_follows_the_times_and_ids():
    y = pd.Series(seasonal(130), pd.period_range("2000-01", periods=130, freq="M"), name="y")
    forecaster = quick().fit(y[:120])
    assert -0.2 < forecaster.score(y[123:]) < 0
    with pytest.raises(ValueError, match="must follow the training data, which ends at 2009-12"):
        forecaster.score(y)
    early, late = (pd.concat({"a": part, "b": 100 * part}) for part in (y[:120], y[120:]))
    assert quick().fit(early).score(late[["b"]]) == pytest.approx(
        100 * forecaster.score(y[120:]), 1e-3
    )


@pytest.mark.filterwarnings("ignore:.*so far from the other values")
def test_quantiles_never_cross(fitted):
    for seed in range(5):
        history = np.random.default_rng(seed).standard_cauchy(60)
        found = fitted.predict_quantiles(history, [0.9, 0.1, 0.11, 0.09, 0.5, 0.89, 0.999])
        assert list(found) == sorted(found)
        assert (np.diff(list(found.values()), axis=0) >= 0).all()


@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_a_forecast_scales_with_its_own_history(fitted, gain):
    history = seasonal(70, seed=1)
    history[[50, 69]] = np.nan
    for method in (fitted.predict, fitted.predict_interval):
        moved = np.array(method(gain * history)) / gain
        np.testing.assert_allclose(moved, method(history), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*so far from the other values")
def test_nothing_after_a_cutoff_changes_its_forecast():
    y = np.column_stack([seasonal(120, seed=seed) for seed in range(3)])
    y[98:100] = np.nan
    forecaster = trained(past_columns=2, joint=True, network_weight=0.5, refit=False)
    before = forecaster.backtest(y, 20, stride=4, retrain_every=2)
    for row, cutoff in [(0, 100), (2, 108)]:
        changed = y.copy()
        changed[cutoff:] = 1000 - 7 * changed[cutoff:]
        after = forecaster.backtest(changed, 20, stride=4, retrain_every=2)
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


@pytest.mark.parametrize("role", ["past_columns", "future_columns", "joint"])
def test_another_column_is_used(role):
    cause = np.random.default_rng(0).standard_normal(400)
    y = np.column_stack([np.roll(cause, 0 if role == "future_columns" else 2), cause])
    result = quick(2, window=48, **{role: True if role == "joint" else 1}).backtest(y)
    assert np.abs(result.forecasts["forecaster"] - result.actual)[..., 0].mean() < 0.3


def test_each_series_has_its_own_effect_of_an_offer():
    rng = np.random.default_rng(0)
    offers, lifts = rng.random((4, 90)) < 0.2, [2, 5, 10, 40]
    y = [np.c_[seasonal(90, 7) + lift * own, own] for lift, own in zip(lifts, offers, strict=True)]
    forecaster = quick(1, future_columns=1).fit(y)
    found = np.subtract(forecaster.predict(future=[1]), forecaster.predict(future=[0]))
    np.testing.assert_allclose(found.ravel(), lifts, rtol=0.1)


def test_training_teaches_the_quantiles_to_follow_a_covariate():
    rng = np.random.default_rng(0)
    rough = rng.random(1000) < 0.5
    y = np.column_stack([rng.standard_normal(1000) * np.where(rough, 3, 0.5), rough])
    forecaster = LSTMForecaster(2, window=24, future_columns=1, network_weight=1, random_state=0)
    lower, upper = forecaster.fit(y).predict_interval(future=[0, 1])
    assert forecaster.fine_tuned_ and (upper - lower)[1, 0] > 2 * (upper - lower)[0, 0]


def test_a_static_column_tells_series_apart():
    rng = np.random.default_rng(0)

    def walk(drift):
        return np.column_stack([rng.normal(drift, 1, 10).cumsum(), np.full(10, drift)])

    forecaster = quick(1, window=4, static_columns=1, network_weight=0)
    forecaster.fit([walk(drift) for drift in [-1, 1] * 100])
    falls, rises = (forecaster.predict(np.c_[[0, 2, -2, 0], [drift] * 4]) for drift in (-1, 1))
    assert rises - falls > 1


def test_a_static_category_costs_memory_for_each_series_not_each_step():
    ids = np.arange(200).repeat(500)
    frame = pd.DataFrame(
        {"id": ids, "y": np.sin(np.arange(len(ids))), "store": pd.Categorical(ids)}
    )
    tracemalloc.start()
    quick(window=8, season=1, id_column="id", static_columns="store", network_weight=1).fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(ids) * 200 * 4 / 2


def test_a_discontinued_series_is_named_and_spoils_no_other(fitted):
    y = np.column_stack([seasonal(150), seasonal(150)])
    y[90:, 1] = np.nan
    with pytest.warns(UserWarning, match="column 1 is missing in all of its last 48 steps"):
        forecast = quick().fit(y).predict()
    assert np.isnan(forecast[:, 1]).all()
    np.testing.assert_allclose(forecast[:, 0], fitted.predict())


def test_missing_values_at_the_end_keep_the_phase(fitted):
    history = np.r_[seasonal(100), np.full(5, np.nan)]
    assert np.abs(fitted.predict(history) - seasonal(111, noise=0)[105:]).mean() < 0.15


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
    assert np.abs(forecaster.predict(y[274:300]) - y[300:]).mean() < 0.25
    np.testing.assert_allclose(forecaster.predict([3.0]), 3)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("level", [0, 0.1, -7e9])
def test_a_constant_series_stays_constant(level, loss):
    forecaster = quick(loss=loss).fit(np.full(40, level))
    np.testing.assert_allclose([forecaster.predict(), *forecaster.predict_interval()], level)


@pytest.mark.filterwarnings("ignore:.*so far from the other values")
def test_rare_spikes_give_a_forecast_within_their_range():
    y = np.zeros(400)
    y[[90, 200, 201, 390]] = 1e-20, 50, 20, 40
    assert np.abs(quick().fit(y).predict()).max() < 50


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_the_shortest_series_are_forecast(steps):
    for forecaster in (quick(), trained()):
        assert np.isfinite(forecaster.fit(seasonal(steps)).predict_interval()).all()
    assert len(trained().fit([seasonal(60), seasonal(steps)]).predict()) == 2
    with pytest.raises(ValueError, match="a series of at least 9 values"):
        quick(network_weight=0.5).fit(seasonal(steps))


@pytest.mark.parametrize("y", [seasonal(130, noise=0, slope=0.1), np.arange(130.0)])
def test_a_series_without_noise_goes_on_exactly(y):
    np.testing.assert_allclose(quick(30).fit(y[:100]).predict(), y[100:])


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "gru", "num_layers": 2, "dropout": 0.2, "hidden_size": 8},
        {"early_stopping": True, "schedule": "plateau", "dtype": "float64", "dropout": 0.1},
        {"window": 500, "season": 700},
    ],
)
def test_the_seed_fixes_the_forecast(options):
    first, again, other = (
        trained(network_weight=1, random_state=seed, **options).fit(seasonal(100)).predict()
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).all()


def test_mixed_precision_reaches_the_training():
    exact, mixed = (trained(precision=own).fit(seasonal(100)).predict() for own in (None, "mixed"))
    assert 0 < np.abs(exact - mixed).max() < 0.01


def test_a_pickled_or_saved_forecaster_serves_the_same(tmp_path):
    fitted = trained(network_weight=0.5, season=(4, 12)).fit(seasonal(150))
    lf.save(fitted, tmp_path / "model")
    for copy in (pickle.loads(pickle.dumps(fitted)), lf.load(tmp_path / "model")):
        assert copy.get_params() == fitted.get_params()
        for history in (None, seasonal(30)):
            np.testing.assert_array_equal(
                copy.predict_interval(history), fitted.predict_interval(history)
            )


def test_windows_are_never_all_in_memory():
    y = seasonal(100_000)
    tracemalloc.start()
    trained(window=200, season=12).fit(y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * y.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon must be at least 1"),
        ({"window": 1}, "window must be at least 2"),
        ({"freq": 0}, "freq must be"),
        ({"season": (2, 4, 8)}, "season must be one length or two"),
        ({"loss": "mape"}, "loss must be one of"),
        ({"quantiles": [5, 95]}, "quantiles must be numbers between 0 and 1"),
        ({"network_weight": 2}, "network_weight must be"),
        ({"patch_size": 12}, "leave out bidirectional and patch_size"),
        ({"hidden_size": 8}, "fine_tune=False needs the default"),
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


@pytest.mark.parametrize("task", ["airline", "sunspots"])
def test_defaults_hold_their_own_on_public_series(task, monkeypatch):
    if "LSTMFAST_DATA" not in os.environ:
        pytest.skip("LSTMFAST_DATA does not name the folder that holds data/")
    monkeypatch.syspath_prepend(ROOT)
    from bench.accuracy.forecasts import run

    scores = run(
        task, Path(os.environ["LSTMFAST_DATA"], "data"), seed=0, validate=True, fine_tune=False
    )
    assert scores["MAE"] < scores["MAE of the value 12 steps earlier"]
    assert scores["MAE"] < 1.05 * scores["MAE of least squares on 36 lags"]


@pytest.mark.parametrize(
    ("step", "value"), [(20, -9999), (115, 0), (118, 130), (119, 1e6), (119, 5)]
)
def test_a_wild_value_is_named_and_skipped(step, value):
    y = seasonal(132, slope=0.05)
    spoilt, holed = y[:120].copy(), y[:120].copy()
    spoilt[step], holed[step] = value, np.nan
    clean = quick(12).fit(y[:120])
    with pytest.warns(UserWarning, match=f"at y, step {step}.*keep_outliers=True"):
        from_fit = quick(12).fit(spoilt).predict()
    with pytest.warns(UserWarning, match=f"at history, step {step}"):
        assert (clean.predict(spoilt) == from_fit).all()
    assert (from_fit == clean.predict(holed)).all()
    assert np.abs(from_fit - y[120:]).mean() < 1.1 * np.abs(clean.predict() - y[120:]).mean()
    assert (clean.set_params(keep_outliers=True).predict(spoilt) != from_fit).all()

    # One forecast's error is mostly its own noise, so twenty must hold too.
    panel = np.stack([seasonal(132, slope=0.05, seed=seed) for seed in range(20)])[..., None]
    histories, forecaster = panel[:, :120].copy(), quick(12).fit(y[:120])
    error = np.abs(forecaster.predict(histories) - panel[:, 120:]).mean()
    histories[:, step] = value
    with pytest.warns(UserWarning, match="keep_outliers=True"):
        assert np.abs(forecaster.predict(histories) - panel[:, 120:]).mean() < 1.1 * error


def test_a_wild_last_value_costs_only_what_that_value_would_have_told():
    y = seasonal(120, slope=0.05)
    with pytest.warns(UserWarning, match="step 120"):
        forecast = quick(12).fit(np.r_[y, 500]).predict()
    np.testing.assert_allclose(forecast, quick(13).fit(y).predict()[1:], 1e-6)


@pytest.mark.filterwarnings("error")
def test_peaks_lumps_and_new_levels_are_not_wild():
    rng = np.random.default_rng(0)
    december = seasonal(60) + 30 * (np.arange(60) % 12 == 11)
    lumps = rng.poisson(0.2, 60) * rng.integers(1, 9, 60)
    shifted = seasonal(60) + 50 * (np.arange(60) > 56)
    quick(season=12).fit([december, december[:30], lumps, shifted, 1.5 ** np.arange(30.0)])
