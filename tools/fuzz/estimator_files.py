"""`lf.load` on files of fitted estimators."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

import lstmfast as lf
from lstmfast import estimators

from .containers import mutate as mutate
from .trials import may_refuse

SMALL = {"hidden_size": 3, "epochs": 1, "random_state": 0}
SERIES = np.random.default_rng(0).normal(size=(6, 40, 2))
WORDS = [["a", "b"], ["b", "c", "a"], ["c"]] * 2
LABELS = ["x", "y"] * 3
# Each estimator with the arguments of its fit, the first of which it then predicts.
SAMPLES = {
    "classifier": (estimators.LSTMClassifier(**SMALL), SERIES, LABELS),
    "texts": (
        estimators.LSTMClassifier(vocabulary=estimators.Vocabulary(), **SMALL), WORDS, LABELS
    ),
    "regressor": (estimators.LSTMRegressor(patch_size=4, **SMALL), SERIES, SERIES[:, 0]),
    "tagger": (estimators.LSTMTagger(crf=True, **SMALL), WORDS, WORDS),
    "forecaster": (estimators.LSTMForecaster(3, network_weight=0.5, **SMALL), SERIES.ravel()),
}  # fmt: skip


def write_samples(folder: Path) -> Iterator[Path]:
    for name, (estimator, *data) in SAMPLES.items():
        lf.save(estimator.fit(*data), path := folder / f"{name}.safetensors")
        yield path


def attempt(sample: Path, path: Path, rng: Random) -> None:
    with may_refuse(naming="cannot load"):
        estimator = lf.load(path)
    # A changed file may well describe an estimator of other data, or one of its parts.
    with may_refuse():
        if hasattr(estimator, "predict"):
            estimator.predict(SAMPLES[sample.stem][1])
