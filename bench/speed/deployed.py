"""Time an estimator's prediction for one sample beside ONNX Runtime on its exported file.

Both get raw input and one thread. The times are CPU times, the best of interleaved rounds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

import lstmfast as lf
from lstmfast.estimators import LSTMClassifier, LSTMRegressor, LSTMTagger

ROUNDS, CALLS, SAMPLES = 15, 20, 64
SERIES = [
    (LSTMClassifier, 24, 1, {}),
    (LSTMClassifier, 1000, 1, {}),
    (LSTMClassifier, 24, 1, {"bank_size": 0}),
    (LSTMClassifier, 1000, 1, {"bank_size": 0}),
    (LSTMRegressor, 30, 14, {}),
    (LSTMTagger, 100, 3, {}),
]


def cases() -> Iterator[tuple[str, Any, Any, np.ndarray]]:
    """A name, an estimator, and a sample as that takes it and as its file does."""
    rng, labels = np.random.default_rng(0), np.arange(SAMPLES) % 4
    for kind, steps, channels, options in SERIES:
        X = rng.standard_normal((SAMPLES, steps, channels)).cumsum(axis=1)
        y = X[..., 0] > 0 if kind is LSTMTagger else labels
        estimator = kind(epochs=2, random_state=0, **options).fit(X, y)
        name = f"{kind.__name__}, {steps} × {channels}{', no bank' * bool(options)}"
        yield name, estimator, X[:1], X[:1].astype(np.float32)
    texts = [" ".join(f"w{word}" for word in rng.integers(500, size=20)) for _ in labels]
    estimator = LSTMClassifier(epochs=2, random_state=0).fit(texts, labels)
    ids = np.array(estimator.vocabulary_.transform(texts[:1]))
    yield "LSTMClassifier, 20 words", estimator, texts[:1], ids


def microseconds(*calls: Callable[[], Any]) -> list[float]:
    best = [np.inf] * len(calls)
    for _ in range(ROUNDS):
        for index, call in enumerate(calls):
            start = time.thread_time()
            for _ in range(CALLS):
                call()
            best[index] = min(best[index], (time.thread_time() - start) / CALLS * 1e6)
    return best


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench deployed", description=__doc__).parse_args()
    lf.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print(f"ONNX Runtime {onnxruntime.__version__}")
    print("| estimator | lstmfast, µs | ONNX Runtime, µs | largest difference |")
    for name, estimator, sample, x in cases():
        session = onnxruntime.InferenceSession(lf.to_onnx(estimator).SerializeToString(), options)
        ours = partial(getattr(estimator, "predict_proba", estimator.predict), sample)
        theirs = partial(session.run, None, {"x": x})
        own, peer = microseconds(ours, theirs)
        print(f"| {name} | {own:.0f} | {peer:.0f} | {np.abs(ours() - theirs()[0]).max():.0e} |")
