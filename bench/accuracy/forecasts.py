"""The forecaster's accuracy on public data: python -m bench forecasts DATA

docs/forecasting.md lists the files that the folder DATA must hold, and each task's protocol.
"""

import argparse
import gzip
import json
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

import lstmfast as lf
from bench.harness.report import print_row
from lstmfast.estimators import LSTMForecaster

SINGLE = {
    "airline": "airline/airline-passengers.csv",
    "sunspots": "sunspots/monthly-sunspots.csv",
    "melbourne": "melbourne_temperatures/daily-min-temperatures.csv",
}
M3 = {"monthly": 12, "quarterly": 4, "yearly": 1}
SETTINGS: dict[str, dict[str, Any]] = {
    "m4": {"loss": "smape", "fine_tune": True, "epochs": 12, "learning_rate": 2e-3, "window": 600},
    "etth1": {},
    "exchange": {},
}
Scores = dict[str, float]


def single(path: Path, validate: bool, **settings: Any) -> Scores:
    """Defaults; the mean absolute error 12 steps ahead, from each cutoff in the last fifth."""
    y = pd.read_csv(path).iloc[:, -1].to_numpy(float)
    y = y[: int(0.8 * len(y))] if validate else y
    result = LSTMForecaster(12, **settings).backtest(y, 0.2)
    spans, count = sliding_window_view(y, 36 + 12), len(result.actual)
    lags, ahead = np.column_stack([spans[:, :36], np.ones(len(spans))]), spans[:, 36:]
    train = slice(-count - 11)
    linear = lags[-count:] @ np.linalg.lstsq(lags[train], ahead[train])[0]
    return {
        "MAE": result.scores["forecaster"]["mae"],
        "MAE of the value 12 steps earlier": np.abs(lags[-count:, 24:36] - ahead[-count:]).mean(),
        "MAE of least squares on 36 lags": np.abs(linear - ahead[-count:]).mean(),
        "share within the 90% interval": result.coverage,
        "network's weight": result.forecaster.network_weight_,
    }


def read_m3(data: Path, period: str, validate: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """The histories, and what followed them."""
    with gzip.open(data / "m3/m3_data.json.gz") as file:
        rows = [row for row in json.load(file).values() if row["period"] == [period.upper()]]
    horizon = len(rows[0]["xx"])
    whole = [np.array(row["x"] + ([] if validate else row["xx"]), float) for row in rows]
    return [y[:-horizon] for y in whole], np.array([y[-horizon:] for y in whole])


def scaled_scores(
    histories: Sequence[np.ndarray], actual: np.ndarray, lines: Any, season: int
) -> Scores:
    """`lines` are the forecasts, and their 90% intervals' lower and upper bounds."""
    forecast, lower, upper = np.array(lines)
    scales = np.array([[np.abs(y[season:] - y[:-season]).mean()] for y in histories])
    misses = np.maximum(lower - actual, 0) + np.maximum(actual - upper, 0)
    roughness = [np.diff(y[-38:]).std() / y[-38:].std() for y in histories]
    quarters = [(misses[rows] == 0).mean() for rows in np.array_split(np.argsort(roughness), 4)]
    return {
        "MASE": (np.abs(forecast - actual) / scales).mean(),
        "scaled interval score": ((upper - lower + 20 * misses) / scales).mean(),
        "share within the 90% interval": (misses == 0).mean(),
        "  in the worst quarter by roughness": min(quarters),
        "  in the best quarter": max(quarters),
    }


def m3(data: Path, period: str, validate: bool, **settings: Any) -> Scores:
    """The competition's protocol, with a period's series as one panel and no season given."""
    histories, actual = read_m3(data, period, validate)
    began = time.process_time()
    forecaster = LSTMForecaster(actual.shape[1], **settings).fit(histories)
    forecast, seconds = forecaster.predict(), time.process_time() - began
    return scaled_scores(
        histories, actual, [forecast, *forecaster.predict_interval()], M3[period]
    ) | {
        "trained further": forecaster.fine_tuned_,
        "network's weight": forecaster.network_weight_,
        "CPU seconds to fit and predict": seconds,
    }


def m3_alone(data: Path, period: str, validate: bool, **settings: Any) -> Scores:
    """The same, one series at a time, and told the season."""
    histories, actual = read_m3(data, period, validate)
    lines, seconds = [], []
    for y in histories:
        began = time.process_time()
        forecaster = LSTMForecaster(actual.shape[1], season=M3[period], **settings).fit(y)
        forecast = forecaster.predict()
        seconds.append(time.process_time() - began)
        lines.append([forecast, *forecaster.predict_interval()])
    scores = scaled_scores(histories, actual, np.swapaxes(lines, 0, 1), M3[period])
    return scores | {"median ms to fit and predict": 1000 * float(np.median(seconds))}


def taylor(data: Path, validate: bool, **settings: Any) -> Scores:
    """Half-hourly demand: each day of the last week, from the midnight before."""
    y = pd.read_csv(data / "taylor/taylor.csv", index_col=0, parse_dates=True)["megawatts"]
    result = LSTMForecaster(48, **settings).backtest(y[:-336] if validate else y, 336, stride=48)
    return {
        "MAE": result.scores["forecaster"]["mae"],
        "MAE of the value a week earlier": result.scores["long seasonal naive"]["mae"],
        "share within the 90% interval": result.coverage,
    }


def car_parts(data: Path, validate: bool, **settings: Any) -> Scores:
    """Intermittent sales: the last 12 months of the series that have no missing value."""
    y = (
        pd.read_csv(data / "carparts/carparts.csv")
        .dropna(axis=1)
        .select_dtypes("number")
        .to_numpy()
    )
    result = LSTMForecaster(12, **settings).backtest(y[:-12] if validate else y, 12)
    return {
        "units forecast": result.forecasts["forecaster"].sum(),
        "units sold": result.actual.sum(),
        "RMSE": result.scores["forecaster"]["rmse"],
        "share within the 90% interval": result.coverage,
    }


def growth(count: int, **settings: Any) -> Scores:
    """The time for a tenth of `count` short series, and for all."""
    scores = {}
    for size in (count // 10, count):
        noise = np.random.default_rng(0).standard_normal((size, 48, 1))
        y = 100 + noise.cumsum(axis=1) + 3 * np.sin(np.arange(48) * np.pi / 6)[:, None]
        began = time.process_time()
        LSTMForecaster(12, **settings).fit(y).predict()
        scores[f"CPU seconds for {size:,} series"] = time.process_time() - began
    return scores


def stationary(seed: int, **settings: Any) -> Scores:
    """Defaults, fitted on 1,500 steps of an AR(1) process or a noisy wave and scored on 6,000."""
    noise = np.random.default_rng(seed).standard_normal((2, 7500))
    series = {
        "AR(1)": lfilter([1], [1, -0.7], noise[0]),
        "wave": np.sin(np.arange(7500) * np.pi / 12) + 0.5 * noise[1],
    }
    forecaster = LSTMForecaster(12, random_state=seed, **settings)
    return {
        f"{name}: share within the 90% interval": forecaster.backtest(y, 6000, stride=5).coverage
        for name, y in series.items()
    }


def m4(data: Path, validate: bool, **settings: Any) -> Scores:
    """The competition's protocol: one forecast of 48 hours for each series."""
    train, test = (
        pd.read_csv(data / f"m4_hourly/Hourly-{part}.csv", index_col=0).to_numpy()
        for part in ("train", "test")
    )
    series = [row[~np.isnan(row)] for row in train]
    if not validate:
        series = [np.concatenate(parts) for parts in zip(series, test, strict=True)]
    result = LSTMForecaster(48, **settings).backtest(series, 48)
    return {
        "sMAPE": result.scores["forecaster"]["smape"],
        "sMAPE of seasonal naive": result.scores["seasonal naive"]["smape"],
        "network's weight": result.forecaster.network_weight_,
    }


def standardised(y: np.ndarray, ends: tuple[int, int, int], validate: bool, **own: Any) -> Scores:
    """The long-horizon protocol: scale by the training part, and forecast 96 steps at each cutoff.

    The validation part chooses what is kept, and is not trained on.
    """
    y = (y - y[: ends[0]].mean(axis=0)) / y[: ends[0]].std(axis=0)
    train, held_out, end = (2 * ends[0] - ends[1], *ends[:2]) if validate else ends
    share = (held_out - train) / held_out
    forecaster = LSTMForecaster(96, refit=False, validation_fraction=share, **own)
    result = forecaster.backtest(y[:end], end - held_out)
    ours, naive = result.scores["forecaster"], result.scores["naive"]
    return {
        "MSE": ours["rmse"] ** 2,
        "MAE": ours["mae"],
        "MSE of the random walk": naive["rmse"] ** 2,
        "MAE of the random walk": naive["mae"],
        "network's weight": result.forecaster.network_weight_,
    }


def run(task: str, data: Path, seed: int, validate: bool, **changes: Any) -> Scores:
    if task in SINGLE:
        return single(data / SINGLE[task], validate, random_state=seed, **changes)
    if task == "stationary":
        return stationary(seed, **changes)
    settings = SETTINGS.get(task, {}) | changes | {"random_state": seed}
    if task.removesuffix("-alone") in M3:
        return (m3 if task in M3 else m3_alone)(
            data, task.removesuffix("-alone"), validate, **settings
        )
    if task in ("taylor", "carparts"):
        return (taylor if task == "taylor" else car_parts)(data, validate, **settings)
    if task == "growth":
        return growth(100_000, **settings)
    if task == "m4":
        return m4(data, validate, **settings)
    if task == "etth1":
        y = pd.read_csv(data / "etth1/ETTh1.csv", index_col=0).to_numpy()
        return standardised(y, (8640, 11520, 14400), validate, **settings)
    y = np.loadtxt(data / "exchange_rate/exchange_rate.txt.gz", delimiter=",")
    ends = int(0.7 * len(y)), len(y) - int(0.2 * len(y)), len(y)
    return standardised(y, ends, validate, **settings)


def timed(task: str, data: Path, seeds: int, validate: bool, **changes: Any) -> Iterator[Scores]:
    for seed in range(seeds):
        began = time.process_time()
        yield run(task, data, seed, validate, **changes) | {
            "CPU seconds": time.process_time() - began
        }


def main() -> None:
    tasks = [*M3, *(f"{period}-alone" for period in M3), "taylor", "carparts", *SINGLE]
    tasks += ["stationary", *SETTINGS, "growth"]
    parser = argparse.ArgumentParser(prog="python -m bench forecasts", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--validate", action="store_true", help="score before the test part")
    parser.add_argument("--pretrained", action="store_true", help="do not train the network")
    parser.add_argument("--network-alone", action="store_true", help="leave out the regression")
    arguments = parser.parse_args()
    changes: dict[str, Any] = {"network_weight": 1} if arguments.network_alone else {}
    changes |= {"fine_tune": False} if arguments.pretrained else {}
    lf.set_num_threads(1)
    warnings.filterwarnings("ignore", "these are so far from the other values")
    for task in arguments.tasks:
        runs = pd.DataFrame(
            timed(task, arguments.data, arguments.seeds, arguments.validate, **changes)
        ).astype(float)
        print_row(task, "mean", "least", "most")
        for name, values in runs.items():
            print_row(f"  {name}", *(f"{x:.4g}" for x in values.agg(["mean", "min", "max"])))
