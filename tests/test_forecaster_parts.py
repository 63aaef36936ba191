"""The forecaster's features, gradients, seasons and pretraining."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import lognorm, norm
from test_forecaster import ROOT, quick, seasonal, trained

import lstmfast as lf
from lstmfast.estimators.forecasting.distribution import summarise
from lstmfast.estimators.forecasting.features import STEP_FEATURES, Features
from lstmfast.estimators.forecasting.inputs import follow
from lstmfast.estimators.forecasting.network import LEVELS, Network
from lstmfast.estimators.forecasting.scales import combine
from lstmfast.estimators.forecasting.seasons import find_seasons
from lstmfast.estimators.forecasting.smoothing import accumulate


@pytest.mark.parametrize("lag", [1, 12])
def test_running_sums_are_those_of_a_linear_filter(lag):
    x = np.random.default_rng(0).standard_normal((2, 500))
    expected = lfilter([1], np.r_[1, np.zeros(lag - 1), -0.9], x)
    np.testing.assert_allclose(accumulate(x, 0.9, lag), expected, atol=1e-3)


@pytest.mark.parametrize("seasons", [(), (12,), (7, 28)])
def test_features_at_a_cutoff_are_those_of_the_history_that_ends_there(seasons):
    y = np.stack([seasonal(120, slope=0.1)] * 2 + [np.random.default_rng(0).poisson(0.5, 120)])
    ahead, logged = np.tile(np.arange(1, 40), (3, 1, 1)), [False, True, False]
    whole, part = follow(y, seasons, 60, logged), follow(y[:, :80], seasons, 80, logged)
    np.testing.assert_allclose(whole.steps(0)[:, 30:80], part.steps(0)[:, 30:], atol=2e-3)
    for long, short in zip(*(f.leads(slice(79, 80), ahead) for f in (whole, part)), strict=True):
        np.testing.assert_allclose(long, short, atol=2e-3)


def test_the_network_has_the_gradient_of_finite_differences():
    rng = np.random.default_rng(0)
    network = Network.around(lf.LSTM(STEP_FEATURES, 5, dtype="float64", seed=0), rng)
    weights = [{k: rng.normal(0, 0.1, w.shape) for k, w in p.parameters().items()} for p in network]
    directions = [{k: rng.normal(size=w.shape) for k, w in own.items()} for own in weights]
    features, cutoffs = follow(seasonal(30)[None], (4,), 28), slice(-3, None)
    leads = features.leads(cutoffs, rng.integers(1, 9, (1, 3, 2)))
    gradient = rng.normal(size=(1, 3, 2, 1 + len(LEVELS)))

    def run(step):
        for part, own, direction in zip(network, weights, directions, strict=True):
            part.load_parameters({name: own[name] + step * direction[name] for name in own})
        return network.forward(features.steps(0), cutoffs, leads, rng)

    change = ((run(1e-7)[0] - run(-1e-7)[0]) * gradient).sum() / 2e-7
    pairs = zip(run(0)[2](gradient), directions, strict=True)
    assert sum((own[k] * d[k]).sum() for own, d in pairs for k in d) == pytest.approx(change, 1e-5)


def test_points_and_quantiles_are_those_of_a_known_law():
    law = lognorm(0.5)
    forecast = np.r_[law.mean(), law.ppf(LEVELS)][None]
    points = {
        loss: summarise(forecast, np.zeros(1), loss, [0.01, 0.3, 0.85])[:, 0]
        for loss in ("mse", "mae", "huber", "smape")
    }
    np.testing.assert_allclose(points["mse"], [law.mean(), *law.ppf([0.01, 0.3, 0.85])], 0.02)
    assert points["mae"][0] == points["smape"][0] == pytest.approx(1)
    assert 1 < points["huber"][0] < law.mean()


def test_the_surer_of_the_two_scales_decides():
    laws = lognorm(0.5), norm(0, 0.5), norm(1, 50), norm(1, 0.005)
    grown, logarithms, vague, sure = (np.r_[law.mean(), law.ppf(LEVELS)] for law in laws)
    np.testing.assert_allclose(combine(vague, logarithms), grown, 1e-5)
    np.testing.assert_allclose(combine(sure, logarithms), sure, 1e-5)
    np.testing.assert_allclose(combine(grown + 1, logarithms), grown + 0.5, 1e-5)


def test_values_near_zero_spoil_neither_the_total_nor_the_top_quantile():
    y = np.random.default_rng(0).poisson(0.5, (60, 40))
    forecaster = quick(12, season=1, network_weight=1).fit(y + 1e-3)
    assert forecaster.predict().sum() == pytest.approx(forecaster.predict(y).sum(), rel=0.1)
    assert forecaster.predict_quantiles(quantiles=[0.995])[0.995].max() < 20


@pytest.mark.filterwarnings("ignore:these are so far")
@pytest.mark.parametrize("step", [5, 110])
def test_a_code_before_a_backtests_window_is_no_negative_value(step):
    y = np.random.default_rng(0).exponential(size=200)
    results = []
    for value in (-9999, np.nan, -0.1):
        y[step] = value
        results.append(quick(season=1, window=40).backtest(y, 100, stride=30, coverage=0.999))
    coded, holed, signed = results
    np.testing.assert_array_equal(coded.lower, holed.lower)
    assert signed.lower[-1].min() < 0 <= coded.lower.min()


@pytest.mark.parametrize("every", [2, 3])
def test_a_walk_without_adjacent_values_goes_on_from_its_last(every):
    y = np.random.default_rng(0).standard_normal((126, 30)).cumsum(axis=0)
    holed = np.where(np.arange(1, 121)[:, None] % every, np.nan, y[:120])
    forecast = quick(season=1, network_weight=1).fit(holed).predict()
    assert abs(forecast - y[120:]).mean() < 1.15 * abs(y[119] - y[120:]).mean()


@pytest.mark.parametrize("allow_negative", [False, True])
def test_a_fit_learns_and_chooses_on_the_scales_that_it_forecasts_on(allow_negative, monkeypatch):
    logged = []

    def spy(*arguments):
        logged.append(arguments[-1].any())
        return Features(*arguments)

    monkeypatch.setattr("lstmfast.estimators.forecasting.inputs.Features", spy)
    forecaster = trained(allow_negative=allow_negative).fit(seasonal(60))
    assert logged and any(logged) != allow_negative
    # The option may still change after the fit.
    forecaster.set_params(allow_negative=False).predict()
    assert logged[-1]


@pytest.mark.parametrize("season", [2, 4, 7, 10, 12, 30, 52, 168])
def test_the_season_is_found_under_a_trend(season):
    t = np.arange(20 * season + 40)
    assert find_seasons([seasonal(len(t), season, slope=0.3) + np.cos(2 * np.pi * t / season)]) == (
        season,
    )


def test_two_seasons_are_found_at_once():
    hours = seasonal(1500, 24, noise=0.3) + (np.arange(1500) % 168 > 120)
    days = seasonal(1500, 7, noise=0.5) + 2 * seasonal(1500, 365.25, noise=0)
    assert (find_seasons([hours]), find_seasons([days])) == ((24, 168), (7, 365))


def test_a_panel_shows_a_season_that_few_of_its_series_do():
    panel = [seasonal(40, noise=1.5, seed=seed) for seed in range(100)]
    assert sum(find_seasons([y]) == (12,) for y in panel) < 50
    assert find_seasons(panel) == (12,)


@pytest.mark.parametrize("memory", [0, 0.7, 1])
def test_noise_and_lines_have_no_season(memory):
    panel = lfilter([1], [1, -memory], np.random.default_rng(0).standard_normal((30, 600)))
    assert find_seasons(list(panel)) == find_seasons(panel[:1]) == ()
    assert find_seasons([0.1 * np.arange(500)]) == ()


@pytest.mark.parametrize(
    ("freq", "steps", "season", "expected"),
    [
        ("MS", 30, 1e9, (12,)),
        ("30min", 800, 48, (48, 336)),
        ("D", 100, 1e9, (7,)),
        ("D", 800, 1e9, (7, 364)),
        ("YS", 40, 1e9, ()),
        ("D", 300, 10, (10,)),
    ],
)
def test_the_calendar_gives_the_seasons_unless_the_data_clearly_has_another(
    freq, steps, season, expected
):
    y = pd.Series(seasonal(steps, season), pd.date_range("1980", periods=steps, freq=freq))
    assert quick().fit(y).seasons_ == expected


def test_the_pretraining_optimiser_is_not_slowed_by_correlated_inputs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from tools.pretraining.soap import Soap

    rng = np.random.default_rng(0)
    x = (rng.normal(size=(256, 8)) + 10 * rng.normal(size=(256, 1))).astype(np.float32)
    y = x @ rng.normal(size=(8, 4)).astype(np.float32)
    ours, plain = lf.Dense(8, 4, seed=0), lf.Dense(8, 4, seed=0)
    soap, adam = Soap(ours, 0, 2), lf.Adam(plain, lr=0.03)

    def gradients(layer):
        found, _, back = layer.forward(x)
        return back((found - y) / len(x))[2]

    for _ in range(300):
        soap.step(gradients(ours), 0.03)
        adam.step(gradients(plain))
    assert abs(ours(x)[0] - y).mean() < 0.2 * abs(plain(x)[0] - y).mean()


def test_pretraining_follows_its_seed_and_resumes_exactly(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    from tools.pretraining import __main__ as script

    monkeypatch.setattr(script, "REPORT_EVERY", 2)
    whole, resumed, other = (
        script.pretrain(3, seed, path).encoder.parameters()
        for seed, path in [(0, tmp_path / "run"), (1, tmp_path / "run"), (1, None)]
    )
    assert all((whole[k] == resumed[k]).all() and (whole[k] != other[k]).any() for k in whole)
