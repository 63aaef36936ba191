"""Fitted estimators and their inputs. Run as a script, this writes tests/saved/estimators_VERSION.

Run it once for each release, and never change the files of an old one.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor, LSTMTagger

FOLDER = Path(__file__).parent / "saved"
X = np.sin(np.arange(12 * 30 * 2).reshape(12, 30, 2) ** 1.1) * [1, 50] + [0, 300]
TEXTS = ["the dog barks", "dogs bark", "a cat sleeps here", "cats sleep"]
FRAMES = [pd.DataFrame(x[: 10 + n], columns=["a", "b"]) for n, x in enumerate(X)]
CASES = {
    "classifier": (LSTMClassifier, {}, X, list("abc") * 4),
    "table": (LSTMClassifier, {}, pd.DataFrame(X[..., 0]).add_prefix("t"), [0, 1] * 6),
    "frames": (LSTMRegressor, {}, FRAMES, X[:, 0]),
    "texts": (LSTMClassifier, {"embedding_dim": 3}, TEXTS, [0, 0, 1, 1]),
    "tagger": (LSTMTagger, {"crf": True}, X, X[..., 0] > 0),
}


def answer(estimator, inputs):
    return np.asarray(getattr(estimator, "predict_proba", estimator.predict)(inputs[:2]))


if __name__ == "__main__":
    folder, expected = FOLDER / f"estimators_{lf.__version__}", {}
    folder.mkdir(exist_ok=True)
    for name, (kind, options, inputs, y) in CASES.items():
        estimator = kind(hidden_size=2, epochs=3, random_state=0, **options).fit(inputs, y)
        lf.save(estimator, folder / f"{name}.safetensors")
        expected[name] = answer(estimator, inputs).tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
