"""Forecast a series from a CSV file, after a backtest against naive forecasts.

    python examples/forecast.py airline-passengers.csv --horizon 12 --plot forecast.png

The file has a header, a column of times and columns of numbers. Public ones to try are
airline-passengers.csv, monthly-sunspots.csv and daily-min-temperatures.csv (which lacks two days,
so needs --freq D) in https://github.com/jbrownlee/Datasets.
"""

import argparse
import csv
import sys

import pandas as pd

from lstmfast.estimators import LSTMForecaster

HEADER = "The first line must be the only header: --skip-rows leaves out titles above it"


def frequency(text: str) -> str | float:
    try:
        return float(text) if "." in text else int(text)
    except ValueError:
        return text


def read_table(arguments: argparse.Namespace) -> pd.DataFrame:
    try:
        table = pd.read_csv(
            arguments.data, sep=None, engine="python", skipinitialspace=True,
            skiprows=arguments.skip_rows, encoding=arguments.encoding, decimal=arguments.decimal,
            thousands=arguments.thousands,
        )  # fmt: skip
    except UnicodeError as error:
        raise ValueError(f"it is not in {arguments.encoding}; set --encoding") from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{error}. {HEADER}") from error
    if not isinstance(table.index, pd.RangeIndex) or table.shape[1] < 2:
        raise ValueError(HEADER)
    if len(table) and table.select_dtypes("number").dropna(axis=1, how="all").columns.empty:
        print(f"No column holds only numbers. {HEADER}.", file=sys.stderr)
    return table.rename(columns=str.strip)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a CSV file with a header")
    parser.add_argument("--horizon", type=int, default=12, help="how many steps to forecast")
    parser.add_argument("--time-column", help="by default the one with dates, or named like year")
    parser.add_argument("--id-column", help="the column that tells several series apart")
    parser.add_argument("--freq", type=frequency, help="such as D or 1; gaps then count as missing")
    parser.add_argument("--fill-value", type=float, help="such as 0, for times without a row")
    parser.add_argument("--decimal", default=".", help="the decimal mark, such as a comma")
    parser.add_argument("--thousands", help="the mark between groups of digits")
    parser.add_argument("--skip-rows", type=int, default=0, help="lines above the header")
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
    parser.add_argument("--date-format", help="such as %%d/%%m/%%Y, for ambiguous dates")
    parser.add_argument("--plot", help="an image file to write")
    parser.add_argument("--quick", action="store_true", help="do not train the network further")
    arguments = parser.parse_args()

    forecaster = LSTMForecaster(
        arguments.horizon,
        time_column=arguments.time_column,
        id_column=arguments.id_column,
        freq=arguments.freq,
        fill_value=arguments.fill_value,
        date_format=arguments.date_format,
        fine_tune=False if arguments.quick else "auto",
        random_state=0,
    )
    try:
        table = read_table(arguments)
        print(forecaster.backtest(table), end="\n\n")
        forecaster.fit(table)
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.data}: {error}")

    lower, upper = forecaster.predict_interval(coverage=0.9)
    parts = {"forecast": forecaster.predict(), "5%": lower, "95%": upper}
    if keys := list(lower.select_dtypes(exclude="float")):
        parts = {name: part.set_index(keys) for name, part in parts.items()}
    print(pd.concat(parts, axis=1).round(2))
    if arguments.plot:
        forecaster.plot().figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
