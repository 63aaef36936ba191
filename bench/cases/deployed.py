"""Fitted estimators on raw input, beside the files that `to_onnx` writes for them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import lstmfast as lf
from bench.cases.files import FileCase

_SAMPLES, _CLASSES, _WORDS = 64, 4, 500
CAUSAL = {"bidirectional": False, "pooling": "last", "patch_size": 1}


def _exported(title: str, estimator: Any, folder: Path, **options: Any) -> FileCase:
    folder = Path(tempfile.mkdtemp(dir=folder))
    lf.save(estimator, saved := folder / "estimator.safetensors")
    lf.to_onnx(estimator, file := folder / "estimator.onnx", **options)
    return FileCase(title, file, folder, {}, "predict", estimator=saved)


def _fitted(kind: str, X: Any, y: Any, **options: Any) -> Any:
    from lstmfast import estimators  # Only here, so that other commands do not load scikit-learn.

    return getattr(estimators, f"LSTM{kind}")(epochs=1, random_state=0, **options).fit(X, y)


def _series(steps: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    X = np.random.default_rng(0).standard_normal((_SAMPLES, steps, channels), np.float32)
    return X.cumsum(axis=1), np.arange(_SAMPLES) % _CLASSES


def series_case(
    kind: str, samples: int, steps: int, channels: int, folder: Path, **options: Any
) -> FileCase:
    X, y = _series(steps, channels)
    estimator = _fitted(kind, X, X[..., 0] > 0 if kind == "Tagger" else y, **options)
    title = f"LSTM{kind} {samples},{steps},{channels}"
    title += " with its bank" * (getattr(estimator, "bank_", None) is not None)
    return _exported(title, estimator, folder).prepared({"x": X[:samples]})


def text_case(samples: int, words: int, folder: Path) -> FileCase:
    """lstmfast starts from the texts, and the peers from their ids."""
    ids = np.random.default_rng(0).integers(_WORDS, size=(_SAMPLES, words))
    texts = [" ".join(f"w{word}" for word in row) for row in ids]
    estimator = _fitted("Classifier", texts, np.arange(_SAMPLES) % _CLASSES)
    case = _exported(f"LSTMClassifier {samples},{words} words", estimator, folder)
    (case.folder / "texts.txt").write_text("\n".join(texts[:samples]))
    return case.prepared({"x": np.array(estimator.vocabulary_.transform(texts[:samples]))})


def stream_cases(channels: int, hidden: int, streams: int, folder: Path) -> list[FileCase]:
    """The peers get a file that takes and gives the state."""
    X, y = _series(12, channels)
    estimator = _fitted("Regressor", X, y, hidden_size=hidden, **CAUSAL)
    case = _exported(f"LSTMRegressor {channels},{hidden}", estimator, folder, state=True)
    inputs = {"x": X[:1, :1]}
    for declared in lf.onnx.InferenceSession(case.file).get_inputs()[1:]:
        shape = [size if isinstance(size, int) else 1 for size in declared.shape]
        inputs[declared.name] = np.zeros(shape, np.float32)
    ways = replace(case, interface="step"), replace(case, interface="step_many", streams=streams)
    return [way.prepared(inputs) for way in ways]
