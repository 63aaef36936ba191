"""Score the estimators on public data: series at the defaults, text with the examples' settings."""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import StratifiedKFold

from bench.harness.arena import positive
from bench.harness.report import print_row
from examples import classify_sentences, remaining_life, tag_words
from examples.ts_files import read_ts
from lstmfast.estimators import LSTMClassifier, LSTMRegressor, LSTMTagger

SETS = (
    "JapaneseVowels",
    "ItalyPowerDemand",
    "BasicMotions",
    "Covid3Month",
    "sentence_polarity",
    "ud_english_ewt",
    "cmapss",
)


def report(title: str, runs: Iterable[tuple[Any, tuple, tuple]], scoring: Any = None) -> None:
    """Each run is an estimator, its training data and its test data."""
    scores, seconds = [], []
    for estimator, training, test in runs:
        began = time.perf_counter()
        estimator.fit(*training)
        seconds.append(time.perf_counter() - began)
        scores.append(abs(scoring(estimator, *test)) if scoring else estimator.score(*test))
    figures = (f"{value:.4f}" for value in (np.mean(scores), min(scores), max(scores)))
    print_row(title, *figures, f"{max(seconds):.1f} s", width=12)


def score(folder: Path, seeds: range) -> None:
    if folder.name == "sentence_polarity":
        X, y = (np.array(part, object) for part in classify_sentences.read_sentences(folder))
        model = LSTMClassifier(**classify_sentences.SETTINGS, random_state=0)
        folds = StratifiedKFold(10, shuffle=True, random_state=0).split(X, y)
        report(f"{folder.name}, 10 folds", ((model, (X[a], y[a]), (X[b], y[b])) for a, b in folds))
    elif folder.name == "ud_english_ewt":
        data = [tag_words.read_conllu(folder / f"en_ewt-ud-{s}.conllu.gz") for s in ("dev", "test")]
        taggers = (LSTMTagger(**tag_words.SETTINGS, random_state=seed) for seed in seeds)
        report(folder.name, ((tagger, *data) for tagger in taggers))
        print_row(
            "  most frequent tag", f"{tag_words.most_frequent_tag_accuracy(*data):.4f}", width=12
        )
    elif folder.name == "cmapss":
        errors = np.array([remaining_life.errors(folder, random_state=seed) for seed in seeds])
        for title, own in zip(("cmapss, RMSE", "  on held-out engines"), errors.T, strict=True):
            print_row(title, *(f"{v:.1f}" for v in (own.mean(), own.min(), own.max())), width=12)
    elif folder.name == "Covid3Month":
        data = [(X, y.astype(float)) for X, y in (read_ts(folder, s) for s in ("TRAIN", "TEST"))]
        runs = ((LSTMRegressor(random_state=seed), *data) for seed in seeds)
        report(f"{folder.name}, RMSE", runs, get_scorer("neg_root_mean_squared_error"))
        error = np.sqrt(np.mean((data[1][1] - data[0][1].mean()) ** 2))
        print_row("  the training mean", f"{error:.4f}", width=12)
    else:
        data = [read_ts(folder, split) for split in ("TRAIN", "TEST")]
        report(folder.name, ((LSTMClassifier(random_state=seed), *data) for seed in seeds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench accuracy", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="holds a folder for each data set")
    add("sets", nargs="*", default=SETS, help=f"any UCR or UEA set; by default {', '.join(SETS)}")
    add("--seeds", type=positive, default=5, help="fits on each fixed split (%(default)s)")
    arguments = parser.parse_args()
    print_row("test accuracy", "mean", "lowest", "highest", "longest fit", width=12)
    for name in arguments.sets:
        try:
            score(arguments.data / name, range(arguments.seeds))
        except OSError as error:
            raise SystemExit(str(error)) from None
