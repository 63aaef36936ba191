"""Predict a number from each time series, beside the guess that ignores the series.

The folder is a data set of the Monash, UEA and UCR regression archive (tseregression.org), such as
Covid3Month with its Covid3Month_TRAIN.ts and Covid3Month_TEST.ts.
"""

import argparse
from pathlib import Path

from sklearn.dummy import DummyRegressor
from sklearn.metrics import root_mean_squared_error
from ts_files import read_ts

from lstmfast.estimators import LSTMRegressor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="train for three epochs only")
    arguments = parser.parse_args()
    X, y = read_ts(arguments.folder, "TRAIN")
    X_test, y_test = read_ts(arguments.folder, "TEST")

    regressor = LSTMRegressor(epochs=3 if arguments.quick else "auto", random_state=0)
    for name, model in ("the training mean", DummyRegressor()), ("LSTMRegressor", regressor):
        predicted = model.fit(X, y.astype(float)).predict(X_test)
        print(f"{name}: RMSE {root_mean_squared_error(y_test.astype(float), predicted):.4f}")


if __name__ == "__main__":
    main()
