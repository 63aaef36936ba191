"""The forecaster's accuracy on public data: python -m bench.forecasts DATA

docs/forecasting.md lists the files that the folder DATA must hold, and each task's protocol.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

from bench.report import print_row
from lstmfast.estimators import LSTMForecaster

SINGLE = {
    "airline": "airline/airline-passengers.csv",
    "sunspots": "sunspots/monthly-sunspots.csv",
    "melbourne": "melbourne_temperatures/daily-min-temperatures.csv",
}
LARGE = {"hidden_size": 128, "batch_size": 64}
SETTINGS: dict[str, dict[str, Any]] = {
    "m4": LARGE
    | {"window": 192, "patch_size": 12, "epochs": 150, "learning_rate": 1e-2, "loss": "smape"},
    "etth1": LARGE | {"window": 336, "patch_size": 24, "epochs": 15, "learning_rate": 1e-3},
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

    The validation part sets the blend, and is not trained on.
    """
    y = (y - y[: ends[0]].mean(axis=0)) / y[: ends[0]].std(axis=0)
    train, held_out, end = (2 * ends[0] - ends[1], *ends[:2]) if validate else ends
    share = (held_out - train) / (held_out - own.get("window", 512) - 96)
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
    settings = SETTINGS[task] | changes | {"random_state": seed}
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
    tasks = [*SINGLE, "stationary", *SETTINGS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="score before the test part")
    parser.add_argument("--network-alone", action="store_true", help="leave out the regression")
    arguments = parser.parse_args()
    changes = {"network_weight": 1} if arguments.network_alone else {}
    for task in arguments.tasks:
        runs = pd.DataFrame(
            timed(task, arguments.data, arguments.seeds, arguments.validate, **changes)
        )
        print_row(task, "mean", "least", "most")
        for name, values in runs.items():
            print_row(f"  {name}", *(f"{x:.4g}" for x in values.agg(["mean", "min", "max"])))


if __name__ == "__main__":
    main()
