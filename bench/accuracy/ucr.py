"""Score the classifier at its defaults on every set in a folder of the UCR archive.

Each set is a NAME_TRAIN.tsv and a NAME_TEST.tsv, gzipped or not, with the label first in each row.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss

import lstmfast as lf
from bench.harness.report import print_row
from lstmfast.estimators import LSTMClassifier


def read(path: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """NaN at the end of a row is the archive's padding."""
    table = np.loadtxt(path, ndmin=2)
    ends = table.shape[1] - np.isfinite(table[:, ::-1]).argmax(axis=1)
    return [row[1:end, None] for row, end in zip(table, ends, strict=True)], table[:, 0].astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench ucr", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="*", help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-bank", action="store_true", help="the trained network alone")
    arguments = parser.parse_args()
    lf.set_num_threads(1)
    rows = []
    print_row("on the test part", "accuracy", "log loss", "CPU seconds", width=13)
    for path in sorted(arguments.folder.rglob("*_TRAIN.tsv*")):
        name = path.name.partition("_TRAIN")[0]
        if arguments.sets and name not in arguments.sets:
            continue
        training, (X, y) = read(path), read(path.with_name(path.name.replace("_TRAIN", "_TEST")))
        began, size = time.process_time(), 0 if arguments.no_bank else "auto"
        model = LSTMClassifier(bank_size=size, random_state=arguments.seed).fit(*training)
        shares = model.predict_proba(X)
        seconds, accuracy = time.process_time() - began, model.classes_[shares.argmax(1)] == y
        rows.append((accuracy.mean(), log_loss(y, shares, labels=model.classes_), seconds))
        print_row(name, *(f"{figure:.3f}" for figure in rows[-1]), width=13)
    if not rows:
        raise SystemExit(f"{arguments.folder} has no such sets")
    for title, figures in (("mean", np.mean(rows, 0)), ("median", np.median(rows, 0))):
        print_row(title, *(f"{figure:.4f}" for figure in figures), width=13)
