"""Small fitted estimators of every kind, and raw inputs for them."""

import functools

import numpy as np
import pandas as pd

from lstmfast.estimators import LSTMClassifier, LSTMRegressor, LSTMTagger


def series(size, steps, channels=3, seed=0):
    walks = np.random.default_rng(seed).normal(size=(size, steps, channels)).cumsum(axis=1)
    return walks * [1, 50, 0.01, 1][:channels] + [0, 300, 2, 0][:channels]


def with_holes(x):
    x = x.copy()
    x[::2, :2, 0] = x[1::2, 7:15, 0] = x[::3, 3:4, -1] = np.nan
    return x


X = series(24, 50)
LABELS, AMOUNTS = np.array(list("abc") * 8), X[:, -1, 0] / 10 + 3
TEXTS = ["the dog barks", "dogs bark", "a cat sleeps here", "cats sleep"]
# Training never sees an odd id.
IDS = 2 * np.random.default_rng(0).integers(1, 5, (24, 6))
TABLE = pd.DataFrame(
    {
        "unit": np.arange(24).repeat(50),
        "cycle": np.tile(np.arange(50) + 100, 24),
        "load": X[..., 0].ravel(),
        "heat": X[..., 1].ravel(),
        "kind": np.where(np.arange(24) % 2, "old", "new").repeat(50),
    }
)
KEYS = {"id_column": "unit", "time_column": "cycle"}
CAUSAL = {"bidirectional": False, "pooling": "last", "patch_size": 1}
CASES = {
    "classifier": (LSTMClassifier, {}, X, LABELS),
    "bank": (LSTMClassifier, {"bank_size": 2}, with_holes(X), LABELS),
    "one channel": (LSTMClassifier, {"cell": "gru", "pooling": "attention"}, X[..., :1], LABELS),
    "channels first": (LSTMClassifier, {"channels_first": True}, X.swapaxes(1, 2), LABELS),
    "several labels": (LSTMClassifier, {}, X, (X[:, -1] > X[:, 0]).astype(int)),
    "holes": (LSTMClassifier, {}, with_holes(X), LABELS),
    "causal": (
        LSTMClassifier,
        CAUSAL | {"views": ("values", "differences")},
        with_holes(X),
        LABELS,
    ),
    "regressor": (LSTMRegressor, {"num_layers": 2, "dropout": 0.3}, X, AMOUNTS),
    "two targets": (LSTMRegressor, {"dtype": "float64"}, X, X[:, -1, ::2]),
    "table": (LSTMRegressor, KEYS, TABLE, AMOUNTS),
    "rows": (LSTMRegressor, KEYS, TABLE, X[..., 0].ravel() / 10),
    "row labels": (LSTMClassifier, KEYS, TABLE, X[..., 0].ravel() > 0),
    "texts": (LSTMClassifier, {"embedding_dim": 4}, TEXTS, [0, 0, 1, 1]),
    "ids": (LSTMRegressor, CAUSAL | {"embedding_dim": 4}, IDS, AMOUNTS),
    "tagger": (LSTMTagger, {"patch_size": 4}, X, X[..., 0] > 0),
    "crf": (LSTMTagger, {"embedding_dim": 4, "crf": True}, IDS, IDS % 3),
}


def fit(name, **options):
    kind, own, inputs, y = CASES[name]
    own = own if kind is LSTMTagger else {"bank_size": 0} | own
    return kind(**{"hidden_size": 6, "epochs": 3, "random_state": 0} | own | options).fit(inputs, y)


fitted = functools.cache(fit)


def answer(estimator, inputs):
    return getattr(estimator, "predict_proba", estimator.predict)(inputs)


def raw_input(estimator, size, steps):
    """As the graph takes it, and as the estimator does. Series have holes."""
    if estimator.input_kind_ == "numbers":
        x = with_holes(series(size, steps, estimator.n_channels_, seed=1))
        x = x.astype(estimator.model_.dtype)
        return x, x.swapaxes(1, 2) if estimator.channels_first else x
    ids = np.random.default_rng(1).integers(len(estimator.seen_tokens_), size=(size, steps))
    if estimator.input_kind_ == "ids":
        return ids, ids
    words = np.array(["unheard", *estimator.vocabulary_.ids_])
    return ids, [" ".join(words[own]) for own in ids]
