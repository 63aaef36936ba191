"""Search a classifier's options on a Dask cluster, through scikit-learn and joblib.

The cluster here is on this machine. For more machines, give `Client` your scheduler's address.
"""

import argparse

import dask
import joblib
import numpy as np
from distributed import Client, LocalCluster
from sklearn.model_selection import GridSearchCV

from lstmfast.estimators import LSTMClassifier


def waves(count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Noisy sine waves of their own lengths, labelled with one of three periods."""
    rng = np.random.default_rng(0)
    periods = rng.choice([8, 9, 10], count)
    steps = [np.arange(rng.integers(40, 80))[:, None] + 10 * rng.random() for _ in periods]
    clean = [np.sin(2 * np.pi * t / period) for t, period in zip(steps, periods, strict=True)]
    return [wave + rng.standard_normal(wave.shape) for wave in clean], periods


def grid_search(epochs: int) -> GridSearchCV:
    grid = {"cell": ["lstm", "gru"], "hidden_size": [32, 64], "learning_rate": [0.003, 0.01]}
    classifier = LSTMClassifier(epochs=epochs, random_state=0)
    return GridSearchCV(classifier, grid, cv=3, scoring="neg_log_loss", error_score="raise")


def local_cluster(workers: int) -> LocalCluster:
    """One process and one thread for each worker, reachable from this machine only."""
    # By default Dask has malloc hand freed memory back at once, so each batch faults it in again.
    dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None})
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    search = grid_search(arguments.epochs)
    with (
        local_cluster(arguments.workers) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        search.fit(*waves(600))
    print(f"best of {len(search.cv_results_['params'])}: {search.best_params_}")
    print(f"cross-validated log loss {-search.best_score_:.3f}")


if __name__ == "__main__":
    main()
