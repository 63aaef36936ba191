"""Forecast a series from a CSV file, after a backtest against naive forecasts.

    python examples/forecast.py airline-passengers.csv --horizon 12 --plot forecast.png

The file's first column holds times, and the others numbers. Public ones to try are
airline-passengers.csv, monthly-sunspots.csv and daily-min-temperatures.csv (which lacks two days,
so needs --freq D) in https://github.com/jbrownlee/Datasets.
"""

import argparse
import sys

import pandas as pd

from lstmfast.estimators import LSTMForecaster


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a CSV file with a header")
    parser.add_argument("--horizon", type=int, default=12, help="how many steps to forecast")
    parser.add_argument("--freq", help="such as D; times without a row then count as missing")
    parser.add_argument("--date-format", help="such as %%d/%%m/%%Y, for ambiguous dates")
    parser.add_argument("--plot", help="an image file to write")
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    arguments = parser.parse_args()

    forecaster = LSTMForecaster(
        arguments.horizon,
        freq=arguments.freq,
        date_format=arguments.date_format,
        epochs=1 if arguments.quick else "auto",
        random_state=0,
    )
    try:
        table = pd.read_csv(arguments.data, index_col=0)
        print(forecaster.backtest(table), end="\n\n")
        forecaster.fit(table)
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.data}: {error}")

    lower, upper = forecaster.predict_interval(coverage=0.9)
    parts = {"forecast": forecaster.predict(), "5%": lower, "95%": upper}
    print(pd.concat(parts, axis=1).round(2))
    if arguments.plot:
        forecaster.plot().figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
