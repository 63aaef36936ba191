"""Predict the remaining life of jet engines from a long table of their sensors.

    python examples/remaining_life.py FOLDER

FOLDER holds train_FD001.txt, test_FD001.txt and RUL_FD001.txt, plain or gzipped, from NASA's
C-MAPSS turbofan data (Saxena, Goebel, Simon and Eklund 2008).
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import root_mean_squared_error

from lstmfast.estimators import LSTMRegressor

COLUMNS = ["engine", "cycle", *(f"setting {n}" for n in range(1, 4))]
COLUMNS += [f"sensor {n}" for n in range(1, 22)]
# Wear does not show any earlier, so it is usual to count a longer life as this many cycles.
LONGEST_LIFE = 125


def read(folder: Path, part: str, names: list[str]) -> pd.DataFrame:
    plain = folder / f"{part}_FD001.txt"
    return pd.read_csv(plain if plain.exists() else f"{plain}.gz", sep=r"\s+", names=names)


def errors(folder: Path, **options: Any) -> tuple[float, float]:
    """The RMSE at the last cycle of each test engine, and over all cycles of the held-out ones."""
    train, test = read(folder, "train", COLUMNS), read(folder, "test", COLUMNS)
    life = train.groupby("engine")["cycle"].transform("max") - train["cycle"]
    model = LSTMRegressor(id_column="engine", time_column="cycle", **options)
    model.fit(train, life.clip(upper=LONGEST_LIFE))

    predicted = test.assign(life=model.predict(test)).groupby("engine")["life"].last()
    actual = read(folder, "RUL", ["life"])["life"].clip(upper=LONGEST_LIFE)
    held_out = min(model.validation_loss_curve_) ** 0.5 * model.target_scale_[0]
    return root_mean_squared_error(actual, predicted), held_out


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="train only briefly")
    arguments = parser.parse_args()
    try:
        test, held_out = errors(
            arguments.folder, epochs=5 if arguments.quick else "auto", random_state=0
        )
    except OSError as error:
        raise SystemExit(str(error)) from None
    print(f"held-out training engines: RMSE {held_out:.1f} cycles")
    print(f"test engines: RMSE {test:.1f} cycles")


if __name__ == "__main__":
    main()
