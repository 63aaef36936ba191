"""The estimators as scikit-learn's own checks and tools use them."""

import pickle

import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from lstmfast.estimators import LSTMClassifier, LSTMRegressor, LSTMTagger

SMALL = {"hidden_size": 8, "epochs": 8, "learning_rate": 0.03, "random_state": 0}
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "random minibatches see a weighted sample as often as a repeated one, but in another order"
    ),
}


@parametrize_with_checks(
    [kind(**SMALL, patch_size=4) for kind in (LSTMClassifier, LSTMRegressor)],
    expected_failed_checks=lambda estimator: EXCEPTIONS,
)
def test_common_checks(estimator, check):
    check(estimator)


def levels(form):
    """Series that are high or low, and which."""
    rng, y = np.random.default_rng(0), np.arange(48) % 2
    X = rng.standard_normal((48, 10, 2)) + 2 * y[:, None, None]
    ragged = [x[: rng.integers(4, 11)] for x in X]
    return {"2-D": X[..., 0], "3-D": X, "ragged": ragged}[form], y


@pytest.mark.parametrize("kind", [LSTMClassifier, LSTMRegressor, LSTMTagger])
@pytest.mark.parametrize("form", ["2-D", "3-D", "ragged"])
def test_pipelines_cross_validation_and_parallel_search_work(kind, form):
    X, y = levels(form)
    if kind is LSTMTagger:
        y = [np.full(len(x), label) for x, label in zip(X, y, strict=True)]
    pipeline = make_pipeline(FunctionTransformer(), kind(**SMALL))
    scores = cross_val_score(pipeline, X, y, cv=2, error_score="raise")
    assert scores.min() > 0.6
    grid = {f"{pipeline.steps[1][0]}__cell": ["lstm", "gru"]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, y)
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(scores.mean(), abs=1e-4)
    assert pickle.loads(pickle.dumps(search)).score(X, y) == search.score(X, y)
    assert clone(search.best_estimator_).fit(X, y).score(X, y) == search.score(X, y)


def test_parallel_workers_share_the_cores(monkeypatch):
    # joblib would hand a count that the user has set on to every worker.
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def threads(estimator, X, y):
        import lstmfast

        return lstmfast.get_num_threads()

    counts = cross_val_score(
        LSTMClassifier(**SMALL), *levels("3-D"), cv=2, n_jobs=2, scoring=threads
    )
    assert counts.sum() <= max(joblib.cpu_count(), 2)


def test_embeddings_feed_another_estimator():
    X, y = levels("ragged")
    pipeline = make_pipeline(LSTMClassifier(**SMALL), LogisticRegression()).fit(X, y)
    assert pipeline[0].transform(X).shape == (48, 32)
    assert pipeline.score(X, y) > 0.9
